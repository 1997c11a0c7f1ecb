"""The result of `al.routes`."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..methods.routes import Edge, edges
from ..views import scenes, text
from ..views.panels import Graph, Panel, head_map
from .base import Result, axes
from .grouping import top_heads

_COLUMNS, _DRAWN = 48, 6000  # the most that a still picture shows
_EDGE_BYTES = 60


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteResult(Result):
    """At each layer and destination, `attention` and `residual` together sum to 1.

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
    _VIEWS = ("graph", "heads")
    _AXES = axes(
        heads="layer head", attention="layer head dest src", residual="layer dest", mlp="layer dest"
    )

    def edges(self) -> list[Edge]:
        """The edges above the threshold that reach the prediction.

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

    @property
    def heads(self) -> Float[Tensor, "layer head"]:
        """Each head's importance: the sum of its parts in the graph's edges.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> graph.heads.shape
        torch.Size([12, 12])
        """
        importance = torch.zeros(self.attention.shape[:2], dtype=torch.float32, device="cpu")
        for (*_, src), (_, layer, dest), kind, _ in self.edges():
            if kind == "attention":
                importance[layer] += self.attention[layer, :, dest, src]
        return importance

    def top_heads(self, k: int = 5) -> list[tuple[str, float]]:
        """The most important heads.

        Args:
            k: how many.

        Returns:
            The label and importance of each.

        Raises:
            AltiError: for a difference of two results, which has no shares.

        >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
        >>> len(graph.top_heads(3))
        3
        """
        return top_heads(self.heads, k)

    def to_networkx(self) -> Any:
        """The graph, for your own analysis.

        Returns:
            A MultiDiGraph whose nodes are `(kind, layer, position)`, and edge keys their kinds.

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
                heads = self.attention[end[1], :, end[2], start[2]]
                graph.edges[start, end, kind]["heads"] = heads.tolist()
        for node, data in graph.nodes(data=True):
            data["token"] = self._tokens.strings[node[2]]
        return graph

    def _heads_of(self, edge: Edge) -> str:
        """Those that carry most of it, with their parts."""
        if edge.kind != "attention":
            return ""
        parts = self.attention[edge.end[1], :, edge.end[2], edge.start[2]].tolist()
        order = sorted(range(len(parts)), key=lambda head: -parts[head])[:3]
        leading = [h for h in order if h == order[0] or parts[h] > 0.15 * edge.weight]
        return ", ".join(f"L{edge.end[1]}H{h} {parts[h] / edge.weight:.0%}" for h in leading)

    def _view_graph(self) -> list[Panel]:
        every = sorted(self.edges(), key=lambda edge: (edge.kind != "attention", -edge.weight))
        ends = dict.fromkeys([self.pos, *(node[2] for edge in every for node in edge[:2])])
        column = {position: k for k, position in enumerate(sorted(islice(ends, _COLUMNS)))}
        shown = [e for e in every if e.start[2] in column and e.end[2] in column][:_DRAWN]
        title = f"Information flow routes above {self.threshold:g}"
        title += f": the heaviest {len(shown)} of {len(every)} edges" * (len(shown) < len(every))
        placed = [
            (Edge(*((*n[:2], column[n[2]]) for n in e[:2]), *e[2:]), self._heads_of(e))  # type: ignore[arg-type,call-arg]
            for e in reversed(shown)
        ]
        labels = text.numbered_labels(self._tokens)
        return [Graph(title, placed, [labels[position] for position in column], len(self.mlp))]

    def _scene(self, room: int) -> scenes.Scene:
        terms, most = (self.attention.sum(1), self.residual, self.mlp), room // _EDGE_BYTES
        lowest = self.threshold / 4
        while len(kept := list(islice(edges(*terms, self.pos, lowest), most + 1))) > most:
            lowest = max(1.5 * lowest, 1e-3)

        def row(edge: Edge) -> tuple:
            kind = "skip" if edge.kind == "residual" and edge.end[0] == "resid" else edge.kind
            return edge.end[1], edge.start[2], edge.end[2], kind, edge.weight, self._heads_of(edge)

        return {
            "kind": "routes",
            "labels": text.numbered_labels(self._tokens),
            "layers": len(self.mlp),
            "pos": self.pos,
            "threshold": max(self.threshold, lowest),
            "lowest": lowest,
            "edges": [row(edge) for edge in kept if edge.end[0] != "mlp"],
        }

    def _view_heads(self) -> list[Panel]:
        return [head_map("Head importance", self.heads, False)]
