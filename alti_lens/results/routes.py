"""The result of `al.routes`."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.routes import Edge, edges
from ..views import text
from ..views.panels import Diagram, Heading, Line, Link, Panel, head_map
from .base import Result, axes, quoted
from .grouping import top_heads

_COLUMNS, _DRAWN = 40, 500  # The most tokens, and the most edges, in a picture.
_AT_FIRST = 40  # The edges that it shows until a reader asks for more.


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
        """Give the edges above the threshold that reach the prediction.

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
        """Give the most important heads.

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
        """Give the graph, for your own analysis.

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
        """Name the heads that carry most of an edge, with their parts."""
        if edge.kind != "attention":
            return ""
        parts = self.attention[edge.end[1], :, edge.end[2], edge.start[2]].tolist()
        order = sorted(range(len(parts)), key=lambda head: -parts[head])[:3]
        leading = [h for h in order if h == order[0] or parts[h] > 0.15 * edge.weight]
        return ", ".join(f"L{edge.end[1]}H{h} {parts[h] / edge.weight:.0%}" for h in leading)

    def _leading_edges(self) -> list[Edge]:
        """Rank the attention edges by how much of the prediction passes through each."""
        reach, flows = torch.zeros_like(self.residual[0]), list[list[float]]()
        reach[self.pos] = 1
        for attention, residual in zip(
            self.attention.sum(1).flip(0), self.residual.flip(0), strict=True
        ):
            flows.insert(0, reach.tolist())
            reach = reach @ attention + reach * residual
        moving = [e for e in self.edges() if e.kind == "attention" and e.start[2] != e.end[2]]
        is_sink = not self.info.paper and self.info.kind == "decoder"

        def rank(edge: Edge) -> tuple:
            flow = flows[edge.end[1]][edge.end[2]] * edge.weight
            return is_sink and edge.start[2] == 0, edge.end[1] == 0, edge.end[2] != self.pos, -flow

        return sorted(moving, key=rank)

    def _heading(self) -> Heading:
        labels = text.labels(self._tokens)
        question = f"By which heads does information reach {quoted(labels[self.pos])}?"
        if self._is_difference:
            answer = "The map shows how each head's share there differs between the two."
        elif edges := self._leading_edges():
            head, source = self._heads_of(edges[0]).split()[0], quoted(labels[edges[0].start[2]])
            answer = f"Most passes from {source} through {head}: {edges[0].weight:.2f} of its step."
        else:
            answer = f"No edge from another token has a share above {self.threshold:g}."
        return Heading(question, answer, self._excerpt, "share of a step")

    def _view_graph(self) -> list[Panel]:
        if self._is_difference:
            return []
        every, labels = self._leading_edges(), text.numbered_labels(self._tokens)
        ends = dict.fromkeys([self.pos, *(node[2] for edge in every for node in edge[:2])])
        column = {position: k for k, position in enumerate(sorted(islice(ends, _COLUMNS)))}
        shown = [e for e in every if e.start[2] in column and e.end[2] in column][:_DRAWN]
        lines, heaviest = [], max((edge.weight for edge in shown), default=1.0)
        for edge in shown:
            (*_, src), (_, layer, dest), heads = edge.start, edge.end, self._heads_of(edge)
            lines.append(
                Line(
                    points=((column[src], layer - 0.5), (column[dest], layer + 0.5)),
                    kind="attention",
                    weight=edge.weight / heaviest,
                    label=f"{labels[src]} \u2192 {labels[dest]}: {heads}",
                    value=edge.weight,
                    mark=heads.split()[0],
                )
            )
        layers = len(self.mlp)
        count = len(every) if len(shown) == len(every) else f"{len(shown)} of the {len(every)}"
        return [
            Diagram(
                title=f"Routes: {count} edges between tokens with a share above {self.threshold:g}",
                lines=lines,
                across=(-0.5, len(column) - 0.5, [(k, labels[at]) for at, k in column.items()]),
                up=(-0.7, layers - 0.3, [(k, str(k)) for k in range(layers)]),
                axes=("layer", "token"),
                shown=min(len(lines), _AT_FIRST),
                note="Edges into the prediction come first. Each is named for its leading head.",
            )
        ]

    def _view_heads(self) -> list[Panel]:
        if self._is_difference:
            return [
                head_map(
                    "Each head's share at the prediction",
                    self.attention[:, :, self.pos].sum(-1),
                    True,
                )
            ]
        return [
            head_map(
                "Heads", self.heads, False, "Each head's parts, summed over the graph's edges."
            )
        ]

    def _page(self) -> tuple[list[Panel], list[Link]]:
        if self._is_difference:
            return self._view_heads(), []
        # `heads` sums over all tokens, and so is led by layer 0, which mixes each with itself.
        others = torch.arange(len(self._tokens), device="cpu") != self.pos
        others[0] &= self.info.paper or self.info.kind != "decoder"
        carried = self.attention[:, :, self.pos, others].sum(-1)
        note = "Each head's share of its step at the prediction, from other tokens than the sink."
        return [*self._view_graph(), head_map("Heads at the prediction", carried, False, note)], []
