"""The result of `al.graph`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .. import files
from ..errors import AltiError, check_count
from . import neuronpedia
from .base import Result, axes
from .objectives import ObjectiveLabel, objective_name

if TYPE_CHECKING:
    from networkx import DiGraph
    from pandas import DataFrame

UNITS = ("neuron", "feature")
_UNIT = re.compile(r"L[\d.]+[NF]\d+@\d+")  # The name of a neuron or a feature.


class NodeRow(NamedTuple):
    """One row of `Graph.nodes`. A layer, position or unit that the node lacks is -1."""

    name: str
    kind: str
    layer: int = -1
    position: int = -1
    unit: int = -1
    activation: float = nan
    score: float = nan
    effect: float = nan
    label: str = ""


def _columns(rows: Sequence[NodeRow]) -> dict[str, Any]:
    """Return the fields of a graph that hold these rows."""
    names, kinds, layers, positions, units, *numbers, labels = zip(*rows, strict=True)
    activations, scores, effects = torch.tensor(numbers, dtype=torch.float32, device="cpu")
    return {
        "names": names,
        "_kinds": kinds,
        "_layers": layers,
        "_positions": positions,
        "_units": units,
        "_labels": labels,
        "activations": activations,
        "scores": scores,
        "effects": effects,
    }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph(Result):
    """The graph of one prompt: from its tokens, through neurons and features, to the objective.

    The edges into each neuron, each feature and the objective sum to its activation. A `score` is
    an estimate, and an `effect` is measured. The nodes are no sufficient circuit: the rest matters.

    >>> graph = al.graph(al.load("gpt2"), "Michael Jordan plays", nodes=10, trials=3)
    >>> int(graph.nodes.effect.count())
    3
    """

    # The neurons and features come first, then the objective, the tokens and the rest.
    names: tuple[str, ...]
    activations: Float[Tensor, " node"]
    scores: Float[Tensor, " node"]
    effects: Float[Tensor, " node"]
    removed: Float[Tensor, ""]  # What the objective loses without all measured nodes together.
    answer: str | None
    incorrect: str | None
    at: str | None
    metric: str | None
    probability: float | None  # That of the answer's first token.
    _kinds: tuple[str, ...]
    _layers: tuple[int, ...]
    _positions: tuple[int, ...]
    _units: tuple[int, ...]
    _matrix: Float[Tensor, "receiver node"]
    _labels: tuple[str, ...] = ()
    _by_head: Float[Tensor, "pair layer head"] | None = None  # For the edges of `_pairs`.

    _KIND = "graph"
    _ALIGNED = ("names",)
    _AXES = axes(activations="node", scores="node", effects="node")

    @classmethod
    def _of(
        cls,
        rows: Sequence[NodeRow],
        matrix: Float[Tensor, "receiver node"],
        by_head: Float[Tensor, "receiver sender layer head"] | None,
        **fields: Any,
    ) -> "Graph":
        """Return a graph. The senders of `by_head` are the neurons, features and tokens."""
        graph = cls(**_columns(rows), _matrix=matrix, **fields)
        if by_head is None:
            return graph
        senders = [k for k, row in enumerate(rows) if row.kind in (*UNITS, "token")]
        return replace(graph, _by_head=by_head[graph._pairs[:, senders]])

    @property
    def _rows(self) -> list[NodeRow]:
        numbers = (values.tolist() for values in (self.activations, self.scores, self.effects))
        places = self._layers, self._positions, self._units
        labels = self._labels or [""] * len(self.names)
        return list(map(NodeRow, self.names, self._kinds, *places, *numbers, labels))

    @property
    def _measured(self) -> set[str]:
        return {row.name for row in self._rows if not isnan(row.effect)}

    @property
    def _groups(self) -> list[int]:
        """The indices of the nodes that the user named with `group`."""
        rows = self._rows[: len(self._matrix) - 1]
        return [k for k, row in enumerate(rows) if row.unit < 0 or not _UNIT.fullmatch(row.name)]

    @property
    def _pairs(self) -> Bool[Tensor, "receiver node"]:
        """Mark the edges that heads can carry: from a token or a unit that is not later."""
        places = torch.tensor([self._layers, self._positions], device="cpu")
        is_earlier = (places[:, None, :] <= places[:, : len(self._matrix), None]).all(0)
        is_sender = [kind in (*UNITS, "token") for kind in self._kinds]
        return is_earlier & torch.tensor(is_sender, device="cpu")

    @property
    def _explains(self) -> ObjectiveLabel:
        return ObjectiveLabel(objective_name(self.metric, self.incorrect is not None), self.at)

    def _axis_names(self, axis: str) -> Sequence[str]:
        return self.names

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise AltiError(f"This graph has no node {name!r}. graph.nodes lists its names.")
        return self.names.index(name)

    def _receiver(self, name: str) -> int:
        index = self._index(name)
        if index >= len(self._matrix):
            raise AltiError(f"{name} has no inputs. Name a neuron, a feature or 'objective'.")
        return index

    def _into_objective(self, *kinds: str) -> float:
        return float(self._matrix[-1, [kind in kinds for kind in self._kinds]].sum())

    @property
    def objective(self) -> float:
        """The objective's value. A lone logit is measured from the mean logit."""
        return float(self.activations[len(self._matrix) - 1])

    @property
    def explained(self) -> float:
        """The part of the objective that the graph's neurons and features write directly."""
        return self._into_objective(*UNITS)

    @property
    def rest(self) -> float:
        """The part of the objective that the rest nodes write directly, the biases among them."""
        return self._into_objective("rest")

    @property
    def nodes(self) -> "DataFrame":
        """A table of each node's name, kind, layer, position, unit, numbers and label."""
        import pandas

        return pandas.DataFrame(self._rows)

    @property
    def edges(self) -> "DataFrame":
        """A table of each edge's sender, receiver and score. Edges of zero are left out."""
        import pandas

        names = pandas.Series(self.names).to_numpy()
        receivers, senders = self._matrix.nonzero().T.numpy()
        scores = self._matrix[self._matrix != 0].numpy()
        return pandas.DataFrame(
            {"sender": names[senders], "receiver": names[receivers], "score": scores}
        )

    def to_frame(self, field: str | None = None) -> "DataFrame":
        """Return the nodes or the edges as a table.

        Args:
            field: "nodes", which is the default, "edges", or the name of one tensor.
        """
        if field in (None, "nodes", "edges"):
            return self.edges if field == "edges" else self.nodes
        return super().to_frame(field)

    def _ranked(self) -> list[int]:
        """Return the neurons and features: the measured by effect, then the others by score."""
        rows = self._rows

        def rank(index: int) -> tuple[bool, float]:
            row = rows[index]
            if isnan(row.effect):
                return True, -row.score
            return False, -row.effect

        return sorted(range(len(self._matrix) - 1), key=rank)

    def top(self, k: int = 10) -> "DataFrame":
        """Return the rows of the neurons and features that help the objective most.

        Measured nodes come first, by their effect. The others follow by their score.

        Args:
            k: how many to return.
        """
        check_count("k", k)
        return self.nodes.iloc[self._ranked()[:k]].reset_index(drop=True)

    def upstream(self, name: str, k: int | None = None) -> "DataFrame":
        """Return the edges into a node with their senders' labels, largest in magnitude first.

        Args:
            name: a neuron, a feature, a group or "objective".
            k: how many to return. By default all, which sum to the node's activation.
        """
        return self._edges_of(name, self._matrix[self._receiver(name)], "sender", k)

    def downstream(self, name: str, k: int | None = None) -> "DataFrame":
        """Return the edges out of a node with their receivers' labels, largest in magnitude first.

        Args:
            name: any node.
            k: how many to return. By default all.
        """
        return self._edges_of(name, self._matrix[:, self._index(name)], "receiver", k)

    def _edges_of(
        self, name: str, scores: Float[Tensor, " other"], other_end: str, k: int | None
    ) -> "DataFrame":
        """Return a node's edges, given their scores and the column that holds their other end."""
        import pandas

        if k is not None:
            check_count("k", k)
        order = scores.abs().argsort(descending=True, stable=True)
        others = order[scores[order] != 0][:k].tolist()
        columns: dict[str, object] = {"sender": name, "receiver": name}
        columns[other_end] = [self.names[index] for index in others]
        columns["score"] = scores[others].numpy()
        columns["label"] = [self._labels[index] if self._labels else "" for index in others]
        return pandas.DataFrame(columns)

    def heads_of(self, sender: str, receiver: str) -> dict[str, float]:
        """Split an edge by the first head that each of its paths enters.

        Args:
            sender: a token, a neuron or a feature.
            receiver: a neuron, a feature or "objective".

        Returns:
            The parts by head, such as "L9H9", largest in magnitude first. "stream" is the part
            that passes no head. They sum to the edge.

        Raises:
            AltiError: for an edge from a rest node, or if the graph kept no heads.
        """
        row, column = self._receiver(receiver), self._index(sender)
        if self._by_head is None:
            raise AltiError(
                "This graph kept no heads. Use one that al.graph returned, with heads=True."
            )
        pairs, edge = self._pairs, float(self._matrix[row, column])
        if edge == 0:
            return {}
        if not pairs[row, column]:
            raise AltiError(
                f"The edge from {sender} is not split by heads. Name a token, a neuron or a "
                "feature that is not after the receiver."
            )
        by_head = self._by_head[int(pairs[:row].sum() + pairs[row, :column].sum())]
        parts = {
            f"L{layer}H{head}": float(by_head[layer, head])
            for layer, head in by_head.nonzero().tolist()
        }
        if self._positions[row] == self._positions[column]:
            parts["stream"] = edge - float(by_head.sum())
        return dict(sorted(parts.items(), key=lambda part: -abs(part[1])))

    def group(self, groups: Mapping[str, Sequence[str]]) -> "Graph":
        """Return the graph with some neurons and features merged into named nodes.

        A group's activation, score and edges are its members' sums, and edges among its members
        lead from the group to itself. Effects do not add, so a group of several has none.

        Args:
            groups: for each new name, the names of its members.

        Raises:
            AltiError: if a member is no neuron or feature of this graph, or is in two groups.
        """
        rows, new_names = self._rows, {}
        for name, members in groups.items():
            if name in self.names or isinstance(members, str) or not len(members):
                raise AltiError(f"The group {name!r} needs a new name, and a list of members.")
            for member in members:
                if rows[self._index(member)].kind not in UNITS or member in new_names:
                    raise AltiError(
                        f"{member} cannot join {name!r}. Group only neurons and features, once."
                    )
                new_names[member] = name
        merged: dict[str, list[NodeRow]] = {}
        for row in rows:
            merged.setdefault(new_names.get(row.name, row.name), []).append(row)
        new_rows = [_joined(name, members) for name, members in merged.items()]
        targets = self._targets(new_names, list(merged))
        matrix = _summed(_summed(self._matrix, 1, targets), 0, targets[: len(self._matrix)])
        return self._derive("group", **_columns(new_rows), _matrix=matrix, _by_head=None)

    def _targets(self, new_names: Mapping[str, str], names: Sequence[str]) -> Tensor:
        """Return each node's index in `names`, after some nodes are given new names."""
        index = {name: k for k, name in enumerate(names)}
        return torch.tensor([index[new_names.get(name, name)] for name in self.names], device="cpu")

    def _keeping(self, names: set[str]) -> "Graph":
        """Return the graph with each neuron or feature that is not named moved into its rest."""
        rows = self._rows
        moved = {row.name for row in rows if row.kind in UNITS} - names
        rests = {name: re.sub(r"\d+@", "*@", name) for name in moved}
        kept = [row for row in rows if row.name not in moved]
        if not set(rests.values()) <= {row.name for row in kept}:
            raise AltiError("A difference needs the same groups. Subtract first, and then group.")
        targets = self._targets(rests, [row.name for row in kept])
        receivers = [k for k in range(len(self._matrix)) if self.names[k] not in moved]
        matrix = _summed(self._matrix[receivers], 1, targets)
        fields = _columns(kept)
        fields["scores"] = _summed(self.scores, 0, targets)
        return replace(self, **fields, _matrix=matrix, _by_head=None)

    def _with_sender(self, row: NodeRow) -> "Graph":
        """Return the graph with one more rest node, whose edges are zero."""
        rows = self._rows
        index = len(rows) - (self.names[-1] == "answer" and row.name == "edits")
        before, after = self._matrix.tensor_split([index], 1)
        matrix = torch.cat([before, torch.zeros_like(before[:, :1]), after], 1)
        return replace(self, **_columns([*rows[:index], row, *rows[index:]]), _matrix=matrix)

    def __sub__(self, other: "Graph") -> "Graph":
        """Subtract node by node. A node that only one graph has first joins its rest."""
        if not isinstance(other, Graph):
            return super().__sub__(other)
        if len(self._tokens) != len(other._tokens):
            raise AltiError("A difference of graphs needs prompts of one length. Align them.")
        first, second = self._beside(other), other._beside(self)
        difference = Result.__sub__(first, second)
        if self._measured != other._measured:
            return replace(difference, removed=difference.removed * nan)
        return difference

    def _beside(self, other: "Graph") -> "Graph":
        """Return the graph with the units that it shares with another, and the rests of both."""
        graph = self
        if self.names[: len(self._matrix)] != other.names[: len(other._matrix)]:
            graph = self._keeping(set(other.names))
        for row in other._rows:
            if row.name in ("edits", "answer") and row.name not in graph.names:
                graph = graph._with_sender(row)
        return graph

    @property
    def _read_position(self) -> int | None:
        return self._positions[len(self._matrix) - 1]

    def _influence(self) -> Float[Tensor, " node"]:
        """Return each node's share of the paths into the objective, by the edges' magnitudes."""
        sizes = self._matrix.abs().fill_diagonal_(0)
        shares = sizes / sizes.sum(1, keepdim=True).clamp_min(1e-30)
        identity = torch.eye(len(shares), dtype=shares.dtype, device="cpu")
        reach = torch.linalg.solve((identity - shares[:, : len(shares)]).T, identity[-1])
        influence = reach @ shares
        influence[len(shares) - 1] = 1
        return influence

    def to_networkx(self) -> "DiGraph":
        """Return a NetworkX graph. Nodes have the columns of `nodes`, and edges a `weight`."""
        import networkx

        graph = networkx.DiGraph()
        graph.add_nodes_from((row.name, row._asdict()) for row in self._rows)
        graph.add_weighted_edges_from(self.edges.itertuples(index=False))
        return graph

    def to_neuronpedia(self, path: files.PathLike, scan: str | None = None) -> None:
        """Write the graph as the JSON file that Neuronpedia's graph viewer reads.

        Args:
            path: the file.
            scan: Neuronpedia's id of the model, such as "gpt2-small". By default the model's name.

        Raises:
            AltiError: if the objective has no probability, which the viewer needs.
        """
        if self.probability is None:
            raise AltiError(
                "Neuronpedia's viewer needs the probability of one answer token, which a metric, "
                "a set, at= or a difference lacks. Use to_networkx()."
            )
        files.write(path, json.dumps(neuronpedia.described(self, scan), allow_nan=False))


def _summed(values: Tensor, axis: int, targets: Tensor) -> Tensor:
    """Add up the entries along an axis that have the same target."""
    shape = list(values.shape)
    shape[axis] = int(targets.max()) + 1
    return values.new_zeros(shape).index_add_(axis, targets, values)


def _joined(name: str, members: Sequence[NodeRow]) -> NodeRow:
    """Return the row of a group, which stands where its last member does."""
    if len(members) == 1:
        return members[0]._replace(name=name)
    return NodeRow(
        name,
        members[0].kind,
        max(member.layer for member in members),
        max(member.position for member in members),
        activation=sum(member.activation for member in members),
        score=sum(member.score for member in members),
        label=", ".join(member.name for member in members),
    )
