"""The result of `al.circuit`."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from .. import files
from ..errors import AltiError, check_choice, check_count
from ..trace.graph import Graph, head_name, mib_name, place_index, without_place
from .base import Result, axes
from .grouping import head_labels
from .intervals import with_bounds
from .objectives import ObjectiveLabel

if TYPE_CHECKING:
    from networkx import MultiDiGraph
    from pandas import DataFrame

ANSWER = "(answer)"  # The place of the tokens of a forced answer.
KL_DIVERGENCE = "KL divergence"


class Edge(NamedTuple):
    """An edge of the model's graph, with its score."""

    sender: str
    receiver: str
    score: float


class _Block(NamedTuple):
    """Some of a circuit's edges: those from these senders to these receivers, at these places."""

    senders: slice = slice(None)
    receivers: slice = slice(None)
    places: slice = slice(None)


def sum_edges_by_head(graph: Graph, scores: Float[Tensor, "*any sender receiver"]) -> Tensor:
    """Sum the edges that leave each head, as `[layer, head]`."""
    return scores[..., 1:, :].sum(-1).unflatten(-1, (graph.layers, -1))[..., :-1]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit(Result):
    """A score for each edge of a decoder's graph, as a mean over the prompts.

    >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
    >>> round(float(graph.scores[0].sum() / graph.gap), 2)
    1.0
    """

    # 0 where there is no edge, and NaN for an edge that activation patching left out.
    scores: Float[Tensor, "sender receiver"]
    # With `positions=True`: each edge at each of `places`. Summed over those, it is `scores`.
    scores_by_place: Float[Tensor, "sender receiver place"] | None = None
    places: tuple[str, ...] = ()  # Positions, or the names of spans.
    gap: Float[Tensor, ""]  # The clean objective minus the corrupted or wholly ablated one.
    # The residual stream before each layer, by position or span, scored as the method scores an
    # edge. For the secants it is each position's part of the gap, and for activation patching it is
    # a causal trace.
    by_position: Float[Tensor, "layer src"] | None = None
    neurons: Float[Tensor, "layer neuron"] | None = None
    method: str
    ablate: str = "counterfactual"
    objective: str
    at: str | None = None  # Where the objective was read, if not at the logits.
    n_rows: int | None  # None in a mean or difference of results that disagree on it.
    _shape: tuple[Any, ...]  # The fields of its `Graph`.
    _d_model: int
    _prompt: str  # The first clean prompt.
    # That prompt's corrupted twin and its answers, if it has them and its file recorded them.
    _corrupted: str | None = None
    _answer: str | None = None
    _incorrect: str | None = None
    _groups: tuple[str, ...] = ()  # The name of each sender's group, or "" if it has none.
    # Half the width of each field's 95% confidence interval.
    _scores_error: Tensor | None = None
    _scores_by_place_error: Tensor | None = None
    _heads_error: Tensor | None = None
    _by_position_error: Tensor | None = None

    _ALIGNED = ("_shape", "places")
    _KIND = "circuit"
    _AXES = axes(
        scores="sender receiver",
        scores_by_place="sender receiver place",
        heads="layer head",
        mlps="layer",
        by_position="layer src",
        neurons="layer neuron",
    )

    @functools.cached_property
    def _graph(self) -> Graph:
        names = ("layers", "heads", "is_parallel", "has_mlps", "depth")
        return Graph(**dict(zip(names, self._shape, strict=True)))

    @property
    def senders(self) -> list[str]:
        """The rows of `scores`: the embedding, and then each layer's heads and MLP.

        >>> al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").senders[:2]
        ['embed', 'L0H0']
        """
        return list(self._graph.senders)

    @property
    def receivers(self) -> list[str]:
        """The columns of `scores`: each head's query, key and value, each MLP, and "logits".

        >>> al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").receivers[:2]
        ['L0H0.q', 'L0H0.k']
        """
        return list(self._graph.receivers)

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's total effect: the sum of the edges that leave it."""
        return sum_edges_by_head(self._graph, self.scores)

    @property
    def mlps(self) -> Float[Tensor, " layer"]:
        """Each MLP's total effect: the sum of the edges that leave it."""
        return self.scores[1:].sum(-1).view(self._graph.layers, -1)[:, -1]

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """Rank the heads by their total effects.

        Args:
            k: how many to return. A negative `k` returns those with the lowest effects.

        Returns:
            The name and the effect of each. `al.evaluate_circuit` takes this list.

        >>> pair = "The keys to the cabinet", "The key to the cabinet", " are", " is"
        >>> al.circuit(al.load("gpt2"), *pair).top_heads(1)[0][0]
        'L8H5'
        """
        if self.heads.isnan().any():
            raise AltiError("A head's total needs all its edges. Use the default method.")
        labels = head_labels(*self.heads.shape)
        return [(labels[index], score) for index, score in _extremes(self.heads, k)]

    def top_neurons(self, k: int = 5) -> list[tuple[str, float]]:
        """Rank the MLPs' neurons by their effects.

        Args:
            k: how many to return. A negative `k` returns those with the lowest effects.

        Returns:
            The name, such as "L10N1085", and the effect of each. `al.evaluate_circuit` takes this
            list.

        Raises:
            AltiError: if the method or the model gave no scores for neurons.
        """
        if self.neurons is None:
            raise AltiError(
                "This circuit has no scores for neurons. They need a method with a gradient, such "
                "as the default, and dense MLPs of one width."
            )
        width = self.neurons.shape[1]
        return [(f"L{i // width}N{i % width}", score) for i, score in _extremes(self.neurons, k)]

    @property
    def _by_place(self) -> Float[Tensor, "sender receiver place"]:
        """The scores, with one place for all tokens if the edges have no positions."""
        return self.scores[..., None] if self.scores_by_place is None else self.scores_by_place

    def top(self, k: int = 20) -> list[Edge]:
        """Rank the edges by their absolute scores.

        With `positions=True`, each end names its position or span, as in "L9H9.q@14".

        Args:
            k: how many to return.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: if `k` is below 1.

        >>> len(al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").top(3))
        3
        """
        return self._ranked(_Block(), k)

    def upstream(self, receiver: str | tuple[int, int], k: int = 10) -> list[Edge]:
        """Rank the edges into a receiver by their absolute scores.

        Args:
            receiver: such as "L9H9.q" or "MLP3". A head, also as `(9, 9)`, means all its inputs.
                With `positions=True`, "L9H9.q@14" means that position alone.
            k: how many to return.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: for a name that the model does not have.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.upstream("L0H0.q")[0].sender
        'embed'
        """
        return self._ranked(self._into(receiver), k)

    def downstream(self, sender: str | tuple[int, int], k: int = 10) -> list[Edge]:
        """Rank the edges out of a sender by their absolute scores.

        Args:
            sender: such as "L9H9", `(9, 9)`, "MLP3" or "embed". With `positions=True`, "L9H9@14"
                means that position alone.
            k: how many to return.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: for a name that the model does not have.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.downstream("MLP11")[0].receiver
        'logits'
        """
        return self._ranked(self._out_of(sender), k)

    def group(self, groups: Mapping[str, Sequence[str | tuple[int, int]]]) -> "Circuit":
        """Return the circuit with named groups of heads and MLPs, which its graph draws as boxes.

        No score changes. The groups replace any that were named before.

        Args:
            groups: for each name, its members, such as "L9H9", `(9, 9)` or "MLP0".

        Raises:
            AltiError: if a member is no node of the model, or is in two groups.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.group({"the last MLPs": ["MLP10", "MLP11"]}).save("circuit.dot")
        """
        if not isinstance(groups, Mapping):
            raise AltiError('Pass the groups as a dict, such as {"name movers": ["L9H9"]}.')
        names = [""] * len(self._graph.senders)
        for name, members in groups.items():
            is_named = isinstance(name, str) and name.strip()
            if not is_named or isinstance(members, str) or not len(members):
                raise AltiError(f"The group {name!r} needs a name in words, and a list of members.")
            for member in members:
                index = self._graph.sender(member)
                if names[index] not in ("", name):
                    raise AltiError(f"{member} is in {names[index]!r} and in {name!r}. Choose one.")
                names[index] = name
        return replace(self, _groups=tuple(names))

    def _split_place(self, node: str | tuple[int, int]) -> tuple[str, slice]:
        """Split a name such as "L9H9@14" into its node and the places that it means."""
        name, place = without_place(str(head_name(node)))
        if place is None:
            return name, slice(None)
        if not self.places:
            raise AltiError("These edges have no positions. Pass positions=True to al.circuit.")
        index = place_index(self.places, place)
        return name, slice(index, index + 1)

    def _into(self, receiver: str | tuple[int, int]) -> _Block:
        name, places = self._split_place(receiver)
        inputs = self._graph.inputs(name)
        return _Block(receivers=slice(inputs[0], inputs[-1] + 1), places=places)

    def _out_of(self, sender: str | tuple[int, int]) -> _Block:
        name, places = self._split_place(sender)
        index = self._graph.sender(name)
        return _Block(senders=slice(index, index + 1), places=places)

    def _scored(self, block: _Block) -> Int[Tensor, "edge 3"]:
        """Return the sender, receiver and place of each edge of a block that has a score."""
        exists = self._graph.edges[block.senders, block.receivers, None]
        corner = torch.tensor([axis.start or 0 for axis in block], device="cpu")
        return (exists & ~self._by_place[tuple(block)].isnan()).nonzero() + corner

    def _count_and_sum(self, block: _Block) -> tuple[int, float]:
        """Return how many edges of a block have a score, and the sum of those scores."""
        scores = self._by_place[self._scored(block).unbind(1)]
        return len(scores), float(scores.sum())

    def _ranked(self, block: _Block, k: int) -> list[Edge]:
        """Return the `k` edges of a block with the largest absolute scores."""
        indices = self._top_indices(block, k)
        scores = self._by_place[indices.unbind(1)].tolist()
        marks = [f"@{place}" for place in self.places] or [""]
        senders, receivers = self._graph.senders, self._graph.receivers
        return [
            Edge(senders[i] + marks[place], receivers[j] + marks[place], score)
            for (i, j, place), score in zip(indices.tolist(), scores, strict=True)
        ]

    def _top_indices(self, block: _Block, k: int) -> Int[Tensor, "k 3"]:
        check_count("k", k)
        indices = self._scored(block)
        sizes = self._by_place[indices.unbind(1)].abs()
        return indices[sizes.argsort(descending=True, stable=True)[:k]]

    def _without_places(self) -> "Circuit":
        """Return the circuit with each edge summed over its places."""
        return replace(self, scores_by_place=None, places=(), _scores_by_place_error=None)

    def intervals(self, field: str = "scores") -> "DataFrame":
        """Return 95% confidence intervals of a field's mean over the prompts.

        Args:
            field: "scores", "scores_by_place", "heads" or "by_position".

        Returns:
            The table of `to_frame`, with the columns `low` and `high`.

        Raises:
            AltiError: for another field, for one prompt, or for a difference.

        >>> prompts = ["The keys", "The dogs"], ["The key", "The dog"]
        >>> list(al.circuit(al.load("gpt2"), *prompts, " are", " is").intervals("heads"))[-2:]
        ['low', 'high']
        """
        field = check_choice("field", field, ("scores", "scores_by_place", "heads", "by_position"))
        error = getattr(self, f"_{field}_error")
        if field.startswith("scores") and error is not None:
            error = error[self._graph.edges]  # The table has rows only for edges that exist.
        return with_bounds(self.to_frame(field), error)

    def table(self, *others: "Circuit", k: int = 20) -> "DataFrame":
        """Return this circuit's top edges, with their scores in this and in other circuits.

        Args:
            others: circuits of the same model, or of models of the same shape.
            k: how many edges.

        Returns:
            A DataFrame with a row for each edge, and a column for each circuit. The columns are
            named by their methods, or by their models where the methods are the same.

        Raises:
            AltiError: for a circuit of another graph.

        >>> pair = al.load("gpt2"), "The keys", "The key", " are", " is"
        >>> list(al.circuit(*pair).table(al.circuit(*pair, method="routes")))
        ['secants', 'routes']
        """
        import pandas

        if any(other._shape != self._shape for other in others):
            raise AltiError("These circuits are of different graphs. Use one model, and one at=.")
        circuits = [self, *others]
        if any(other.places != self.places for other in others):
            circuits = [circuit._without_places() for circuit in circuits]
        indices = circuits[0]._top_indices(_Block(), k).unbind(1)
        scores = torch.stack([circuit._by_place[indices] for circuit in circuits], 1)
        names = [f"{edge.sender}->{edge.receiver}" for edge in circuits[0].top(k)]
        index = pandas.Index(names, name="edge")
        return pandas.DataFrame(scores.tolist(), index, _column_names(circuits))

    def to_mib(self, path: files.PathLike) -> None:
        """Write the scores as the Mechanistic Interpretability Benchmark reads them.

        Args:
            path: the file to write, usually importances.json.

        Raises:
            AltiError: if the file cannot be written.

        >>> al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").to_mib("edges.json")
        """
        graph = self._graph
        config = {"n_layers": graph.layers, "n_heads": graph.heads, "d_model": self._d_model}
        edges = self._without_places().top(graph.edges.numel())
        content = {
            "cfg": config | {"parallel_attn_mlp": graph.is_parallel},
            "nodes": {mib_name(name): {"in_graph": False} for name in (*graph.senders, "logits")},
            "edges": {
                f"{mib_name(sender)}->{mib_name(receiver)}": {"score": score, "in_graph": False}
                for sender, receiver, score in edges
            },
        }
        files.write(path, json.dumps(content))

    def to_networkx(self, k: int | None = None) -> "MultiDiGraph":
        """Return the circuit as a NetworkX graph.

        Args:
            k: how many of the top edges to keep. By default all.

        Returns:
            A MultiDiGraph of heads and MLPs. An edge has its `weight`, and its key is "q", "k" or
            "v" for a head and otherwise "in". With positions, the key ends in one, as in "q@14".

        Raises:
            AltiError: if `k` is below 1.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.to_networkx(5).number_of_edges()
        5
        """
        import networkx

        graph = networkx.MultiDiGraph()
        if k is None:
            k = self._by_place.numel()
        for sender, receiver, score in self.top(k):
            name, place = without_place(receiver)
            node, _, role = name.partition(".")
            key = role or "in"
            if place is not None:
                key = f"{key}@{place}"
            graph.add_edge(without_place(sender)[0], node, key, weight=score)
        return graph

    def _axis_names(self, axis: str) -> list[str] | None:
        graph = self._graph
        return {"sender": graph.senders, "receiver": graph.receivers, "place": [*self.places]}.get(
            axis
        )

    @property
    def _explains(self) -> ObjectiveLabel:
        return ObjectiveLabel(self.objective, self.at)


def _extremes(scores: Tensor, k: int) -> list[tuple[int, float]]:
    """Return the flat index and value of the `k` highest scores, or of the lowest for `k < 0`."""
    check_count("k", abs(k) if isinstance(k, int) else k)
    values, indices = scores.flatten().topk(min(abs(k), scores.numel()), largest=k > 0)
    return list(zip(indices.tolist(), values.tolist(), strict=True))


def _column_names(circuits: list[Circuit]) -> list[str]:
    """Name each circuit by the settings in which they differ, and number any that remain alike."""
    settings = [(c.method, c.info.model, c.ablate, c.objective) for c in circuits]
    differing = [k for k, values in enumerate(zip(*settings, strict=True)) if len(set(values)) > 1]
    names = [", ".join(own[k] for k in differing or [0]) for own in settings]
    return [
        f"{name} ({names[: k + 1].count(name)})" if names.count(name) > 1 else name
        for k, name in enumerate(names)
    ]
