"""Describe a graph of nodes and edges as plain data. `graphviz.py` decides where each goes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..errors import AltiError, check_count
from .colours import Scale

MOST_EDGES = 300  # Past this, a layout takes long and nobody can read it.
EDGES_AT_FIRST = 30
SIZES = (10, 20, 30, 50, 80, 150)  # The numbers of edges that a page's slider offers.
_MOST_CELLS = 600  # Layers times positions. A larger layout takes seconds, so no slider offers it.
_SHADES = Scale(-1.8, 1.8)  # Only its pale middle is used, so that text on a node stays legible.


@dataclass(frozen=True)
class Node:
    """A box of text."""

    name: str
    lines: tuple[str, ...]
    shade: float = 0.0  # From -1 to 1, on the signed colour scale.
    group: str = ""  # The nodes of one group stand in one frame, which has this title.
    is_group: bool = False  # Whether the node itself stands for several.
    # In a network with columns, the node's layer and position. Tokens are in layer -1.
    layer: int = 0
    position: int = 0

    @property
    def fill(self) -> str:
        """Its colour on white paper."""
        return _SHADES.colours(torch.tensor([self.shade], device="cpu"))[0]


@dataclass(frozen=True)
class Arrow:
    """An edge between two named nodes."""

    sender: str
    receiver: str
    kind: str  # It chooses the colour, and stands in the legend.
    weight: float  # From -1 to 1. The magnitude sets the thickness, and a negative edge is dashed.
    label: str
    value: float
    mark: str = ""  # A short text to write beside it.


class Part(NamedTuple):
    """One row of a breakdown."""

    label: str
    value: float
    node: str = ""  # The node that a click on the row selects.


@dataclass(frozen=True)
class Breakdown:
    """The largest parts of a sum. A page adds a row for the rest, and one for the total."""

    title: str
    parts: Sequence[Part]
    count: int  # How many parts the whole sum has.
    total: float

    LISTED = 8  # How many parts to list.


@dataclass(frozen=True)
class NodeDetails:
    """What a page shows of a selected node. It comes from the whole result."""

    title: str
    facts: Mapping[str, str]
    breakdowns: Sequence[Breakdown]


@dataclass(frozen=True)
class Network:
    """A graph that is drawn from the bottom up. Its first arrows matter most."""

    title: str
    nodes: Mapping[str, Node]
    arrows: Sequence[Arrow]
    note: str
    describe: Callable[[Node], NodeDetails]  # Only a page calls it, for the nodes that it draws.
    shown: int = EDGES_AT_FIRST  # How many arrows a figure has, and a page has at first.
    # If there are columns, positions go across and layers up. Each token heads its position's.
    tokens: Mapping[int, Node] = field(default_factory=dict)
    has_streams: bool = False  # Whether a line joins the nodes of each column.
    always: tuple[str, ...] = ()  # The nodes to draw even if no arrow joins them.
    # The slider's numbers of arrows, with what each means. By default they are round numbers.
    cuts: Mapping[int, str] = field(default_factory=dict)

    @property
    def sizes(self) -> list[int]:
        """The numbers of arrows that a page lays out."""
        quick = [count for count in self.cuts or SIZES if self._count_cells(count) <= _MOST_CELLS]
        return sorted({min(count, len(self.arrows)) for count in (*quick, self.shown)})

    def _count_cells(self, edges: int) -> int:
        nodes = self.with_edges(edges).drawn_nodes()
        return len({node.layer for node in nodes}) * len({node.position for node in nodes})

    def with_edges(self, count: int) -> "Network":
        return replace(self, shown=count)

    def drawn_nodes(self) -> list[Node]:
        """Return the nodes that the shown arrows join, and the tokens of their columns."""
        ends = (name for a in self.arrows[: self.shown] for name in (a.sender, a.receiver))
        nodes = [self.nodes[name] for name in (*self.always, *ends)]
        if self.tokens:
            nodes += [self.tokens[node.position] for node in nodes]
        return list({node.name: node for node in nodes}.values())


def check_edges(count: int) -> None:
    """Refuse a number of edges that cannot be drawn."""
    check_count("k", count)
    if count > MOST_EDGES:
        raise AltiError(
            f"A figure has at most {MOST_EDGES} edges, and {count} were asked for. Draw fewer, or "
            "export the graph with to_networkx()."
        )
