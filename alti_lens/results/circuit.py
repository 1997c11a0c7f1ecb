"""The result of `al.circuit`."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from .. import files
from ..errors import AltiError, check_choice, check_count
from ..trace.graph import ROLES, Graph, head_name, mib_name
from .base import Result, axes
from .intervals import with_bounds
from .objectives import Explains


class Edge(NamedTuple):
    sender: str
    receiver: str
    score: float


def heads_of(graph: Graph, scores: Float[Tensor, "*any sender receiver"]) -> Tensor:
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
    gap: Float[Tensor, ""]  # The clean objective less the corrupted one.
    # A causal trace: the effect of the stream before each layer, at each position or span.
    by_position: Float[Tensor, "layer src"] | None = None
    neurons: Float[Tensor, "layer neuron"] | None = None
    method: str
    objective: str
    at: str | None = None  # Where the objective was read, if not at the logits.
    n_rows: int | None  # None in a mean or difference of results that disagree on it.
    _shape: tuple[Any, ...]  # The fields of its `Graph`.
    _d_model: int
    _prompt: str  # The first of the clean ones.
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
        """Each head's whole effect: the sum of the edges that leave it.

        >>> al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").heads.shape
        torch.Size([12, 12])
        """
        return heads_of(self._graph, self.scores)

    def top(self, k: int = 20) -> list[Edge]:
        """Rank the edges by their absolute scores.

        Args:
            k: how many.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: if `k` is below 1.

        >>> len(al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is").top(3))
        3
        """
        return self._ranked(self._graph.edges, k)

    def upstream(self, receiver: Any, k: int = 10) -> list[Edge]:
        """Rank the edges into a receiver by their absolute scores.

        Args:
            receiver: such as "L9H9.q" or "MLP3". A head, also as `(9, 9)`, means all its inputs.
            k: how many.

        Returns:
            The `sender`, `receiver` and `score` of each.

        Raises:
            AltiError: for a name that the model does not have.

        >>> graph = al.circuit(al.load("gpt2"), "The keys", "The key", " are", " is")
        >>> graph.upstream("L0H0.q")[0].sender
        'embed'
        """
        name, chosen = head_name(receiver), torch.zeros_like(self._graph.edges)
        is_head = re.fullmatch(r"L\d+H\d+", str(name))
        for one in [f"{name}.{role}" for role in ROLES] if is_head else [name]:
            chosen[:, self._graph.receiver(one)] = True
        return self._ranked(chosen & self._graph.edges, k)

    def _ranked(self, among: Tensor, k: int) -> list[Edge]:
        check_count("k", k)
        places = (among & ~self.scores.isnan()).nonzero()
        scores, graph = self.scores[places[:, 0], places[:, 1]], self._graph
        order = scores.abs().argsort(descending=True, stable=True)[:k]
        ranked = zip(places[order].tolist(), scores[order].tolist(), strict=True)
        return [Edge(graph.senders[i], graph.receivers[j], score) for (i, j), score in ranked]

    def intervals(self, field: str = "scores") -> Any:
        """Give 95% intervals of a field's mean over the prompts.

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
        is_by_edge = field == "scores" and error is not None
        return with_bounds(self.to_frame(field), error[self._graph.edges] if is_by_edge else error)

    def table(self, *others: "Circuit", k: int = 20) -> Any:
        """Set other methods' scores beside this one's, for this one's top edges.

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
        top, each = self.top(k), (self, *others)
        rows = [[float(one.scores[self._graph.edge(edge)]) for one in each] for edge in top]
        index = pandas.Index([f"{edge.sender}->{edge.receiver}" for edge in top], name="edge")
        return pandas.DataFrame(rows, index, [one.method for one in each])

    def to_mib(self, path: files.PathLike) -> None:
        """Write the scores as the Mechanistic Interpretability Benchmark reads them.

        Args:
            path: the file, usually importances.json.

        Returns:
            Nothing.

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

    def to_networkx(self, k: int | None = None) -> Any:
        """Give the graph, for your own analysis.

        Args:
            k: keep only so many of the top edges.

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
        for sender, receiver, score in self.top(self.scores.numel() if k is None else k):
            node, _, role = receiver.partition(".")
            graph.add_edge(sender, node, role or "in", weight=score)
        return graph

    def _axis_names(self, axis: str) -> list[str] | None:
        return {"sender": self._graph.senders, "receiver": self._graph.receivers}.get(axis)

    @property
    def _explains(self) -> Explains:
        return Explains(self.objective, self.at)
