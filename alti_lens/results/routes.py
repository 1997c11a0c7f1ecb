"""The result of `al.routes`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.routes import RouteEdge, edges
from ..errors import AltiError
from .base import Result, axes
from .grouping import top_heads

if TYPE_CHECKING:
    from networkx import MultiDiGraph


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteResult(Result):
    """The information flow routes that lead to one prediction.

    At each layer and destination, `attention` and `residual` together sum to 1.

    >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
    >>> graph.attention.shape
    torch.Size([12, 12, 6, 6])
    """

    attention: Float[Tensor, "layer head dest src"]
    residual: Float[Tensor, "layer dest"]
    mlp: Float[Tensor, "layer dest"]  # the MLP's share of its own step
    pos: int
    threshold: float

    _ALIGNED = ("pos", "threshold")
    _KIND = "routes"
    _TABLE = "heads"
    _AXES = axes(
        heads="layer head", attention="layer head dest src", residual="layer dest", mlp="layer dest"
    )

    def edges(self) -> list[RouteEdge]:
        """Return the edges above the threshold that reach the prediction.

        Returns:
            The `start`, `end`, `kind` and `weight` of each.

        Raises:
            AltiError: for a difference of two results, which has no shares.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> graph.edges()[0].end
        ('resid', 11, 5)
        """
        self._require_shares("the graph")
        return list(edges(self.attention.sum(1), self.residual, self.mlp, self.pos, self.threshold))

    def heads_of(self, edge: RouteEdge) -> dict[str, float]:
        """Split an attention edge by the heads that carry it.

        Args:
            edge: one of `edges()`.

        Returns:
            Each head's own share of the step, largest first. They sum to the edge's weight.

        Raises:
            AltiError: for an edge of another kind.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> len(graph.heads_of(next(e for e in graph.edges() if e.kind == "attention")))
        12
        """
        if edge.kind != "attention":
            raise AltiError(f"No head carries this {edge.kind} edge. Pass an attention edge.")
        (*_, src), (_, layer, dest) = edge.start, edge.end
        shares, heads = self.attention[layer, :, dest, src].sort(descending=True, stable=True)
        names = (f"L{layer}H{head}" for head in heads.tolist())
        return dict(zip(names, shares.tolist(), strict=True))

    @property
    def _has_sink(self) -> bool:
        return not self.info.paper and self.info.kind == "decoder"

    def _between_tokens(self) -> list[tuple[RouteEdge, float]]:
        """Return the attention edges from one token to another, but for those from the sink.

        Each comes with the threshold at which it leaves the graph, which is the least share on its
        strongest path to the prediction. Those that stay longest come first.
        """
        lasts = {("resid", len(self.mlp) - 1, self.pos): math.inf}
        moving = []
        for edge in self.edges():  # From the top down, so each end comes before its own inputs.
            threshold = min(edge.weight, lasts.get(edge.end, 0.0))
            lasts[edge.start] = max(threshold, lasts.get(edge.start, 0.0))
            src, dest = edge.start[2], edge.end[2]
            if src != dest and not (self._has_sink and src == 0):
                moving.append((edge, threshold))
        return sorted(moving, key=lambda pair: -pair[1])

    @property
    def _from_other_tokens(self) -> Float[Tensor, "layer head"]:
        """Each head's share at the prediction, without the token's own and the sink's."""
        is_other = torch.arange(len(self._tokens), device="cpu") != self.pos
        is_other[0] &= not self._has_sink
        return self.attention[:, :, self.pos, is_other].sum(-1)

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's importance: the sum of its parts in the graph's edges."""
        importance = torch.zeros(self.attention.shape[:2], dtype=torch.float32, device="cpu")
        for (*_, src), (_, layer, dest), kind, _ in self.edges():
            if kind == "attention":
                importance[layer] += self.attention[layer, :, dest, src]
        return importance

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """Return the most important heads.

        Args:
            k: how many to return.

        Returns:
            The label and importance of each.

        Raises:
            AltiError: for a difference of two results, which has no shares.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> len(graph.top_heads(3))
        3
        """
        return top_heads(self.heads, k)

    def to_networkx(self) -> "MultiDiGraph":
        """Return the routes as a NetworkX graph.

        Returns:
            A MultiDiGraph whose nodes are `(kind, layer, position)`. An edge's key is its kind.

        Raises:
            AltiError: for a difference of two results, which has no shares.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> graph.to_networkx().graph["prediction"]
        ('resid', 11, 5)
        """
        import networkx

        graph = networkx.MultiDiGraph(prediction=("resid", len(self.mlp) - 1, self.pos))
        graph.add_node(graph.graph["prediction"])
        for start, end, kind, weight in self.edges():
            graph.add_edge(start, end, kind, weight=weight)
            if kind == "attention":
                (*_, src), (_, layer, dest) = start, end
                heads = self.attention[layer, :, dest, src]
                graph.edges[start, end, kind]["heads"] = heads.tolist()
        for node, data in graph.nodes(data=True):
            data["token"] = self._tokens.strings[node[2]]
        return graph
