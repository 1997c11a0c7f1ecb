"""The result of `al.circuit`."""

import functools
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .. import files
from ..errors import AltiError, check_choice, check_count
from ..trace.graph import ROLES, Graph, head_name, mib_name
from .base import Result, axes
from .intervals import with_bounds
from .objectives import ObjectiveLabel

if TYPE_CHECKING:
    from networkx import MultiDiGraph
    from pandas import DataFrame


class Edge(NamedTuple):
    """An edge of the model's graph, with its score."""

    sender: str
    receiver: str
    score: float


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
    gap: Float[Tensor, ""]  # The clean objective minus the corrupted one.
    # A causal trace: the effect of each layer's incoming residual stream, by position or span.
    by_position: Float[Tensor, "layer src"] | None = None
    neurons: Float[Tensor, "layer neuron"] | None = None
    method: str
    objective: str
    at: str | None = None  # Where the objective was read, if not at the logits.
    n_rows: int | None  # None in a mean or difference of results that disagree on it.
    _shape: tuple[Any, ...]  # The fields of its `Graph`.
    _d_model: int
    _prompt: str  # The first clean prompt.
    # Half the width of each field's 95% confidence interval.
    _scores_error: Tensor | None = None
    _heads_error: Tensor | None = None
    _by_position_error: Tensor | None = None

    _ALIGNED = ("_shape",)
    _KIND = "circuit"
    _AXES = axes(
        scores="sender receiver",
        heads="layer head",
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

    def top(self, k: int = 20) -> list[Edge]:
        """Rank the edges by their absolute scores.

        Args:
            k: how many to return.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: if `k` is below 1.

        >>> len(al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").top(3))
        3
        """
        return self._ranked(self._graph.edges, k)

    def upstream(self, receiver: str | tuple[int, int], k: int = 10) -> list[Edge]:
        """Rank the edges into a receiver by their absolute scores.

        Args:
            receiver: such as "L9H9.q" or "MLP3". A head, also as `(9, 9)`, means all its inputs.
            k: how many to return.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: for a name that the model does not have.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.upstream("L0H0.q")[0].sender
        'embed'
        """
        name = str(head_name(receiver))
        is_upstream = torch.zeros_like(self._graph.edges)
        if re.fullmatch(r"L\d+H\d+", name):
            columns = [self._graph.receiver(f"{name}.{role}") for role in ROLES]
        else:
            columns = [self._graph.receiver(head_name(receiver))]
        is_upstream[:, columns] = True
        return self._ranked(is_upstream & self._graph.edges, k)

    def _ranked(self, among: Bool[Tensor, "sender receiver"], k: int) -> list[Edge]:
        """Return the `k` edges of a mask with the largest absolute scores."""
        check_count("k", k)
        indices = (among & ~self.scores.isnan()).nonzero()
        scores = self.scores[indices[:, 0], indices[:, 1]]
        order = scores.abs().argsort(descending=True, stable=True)[:k]
        ranked = zip(indices[order].tolist(), scores[order].tolist(), strict=True)
        senders, receivers = self._graph.senders, self._graph.receivers
        return [Edge(senders[i], receivers[j], score) for (i, j), score in ranked]

    def intervals(self, field: str = "scores") -> "DataFrame":
        """Return 95% confidence intervals of a field's mean over the prompts.

        Args:
            field: "scores", "heads" or "by_position".

        Returns:
            The table of `to_frame`, with the columns `low` and `high`.

        Raises:
            AltiError: for another field, for one prompt, or for a difference.

        >>> prompts = ["The keys", "The dogs"], ["The key", "The dog"]
        >>> list(al.circuit(al.load("gpt2"), *prompts, " are", " is").intervals("heads"))[-2:]
        ['low', 'high']
        """
        field = check_choice("field", field, ("scores", "heads", "by_position"))
        error = getattr(self, f"_{field}_error")
        if field == "scores" and error is not None:
            error = error[self._graph.edges]  # The table has rows only for edges that exist.
        return with_bounds(self.to_frame(field), error)

    def table(self, *others: "Circuit", k: int = 20) -> "DataFrame":
        """Return this circuit's top edges, with their scores in this and in other circuits.

        Args:
            others: circuits of the same model.
            k: how many edges.

        Returns:
            A DataFrame with a row for each edge, and a column for each method.

        Raises:
            AltiError: for a circuit of another graph.

        >>> pair = al.load("gpt2"), "The keys", "The key", " are", " is"
        >>> list(al.circuit(*pair).table(al.circuit(*pair, method="routes")))
        ['secants', 'routes']
        """
        import pandas

        if any(other._shape != self._shape for other in others):
            raise AltiError("These circuits are of different graphs. Use one model, and one at=.")
        top = self.top(k)
        circuits = (self, *others)
        rows = [
            [float(circuit.scores[self._graph.edge(edge)]) for circuit in circuits] for edge in top
        ]
        index = pandas.Index([f"{edge.sender}->{edge.receiver}" for edge in top], name="edge")
        return pandas.DataFrame(rows, index, [circuit.method for circuit in circuits])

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
        edges = self.top(graph.edges.numel())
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
            "v" for a head and otherwise "in".

        Raises:
            AltiError: if `k` is below 1.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.to_networkx(5).number_of_edges()
        5
        """
        import networkx

        graph = networkx.MultiDiGraph()
        if k is None:
            k = self.scores.numel()
        for sender, receiver, score in self.top(k):
            node, _, role = receiver.partition(".")
            graph.add_edge(sender, node, role or "in", weight=score)
        return graph

    def _axis_names(self, axis: str) -> list[str] | None:
        return {"sender": self._graph.senders, "receiver": self._graph.receivers}.get(axis)

    @property
    def _explains(self) -> ObjectiveLabel:
        return ObjectiveLabel(self.objective, self.at)
