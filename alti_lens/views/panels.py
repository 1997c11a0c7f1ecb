"""The plain description of a picture, which a result gives and any renderer can draw."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ..methods.routes import Edge
from ..text.tokens import Tokens
from . import text
from .colours import Scale


@dataclass(frozen=True)
class Strip:
    """Running text, each token on its score's colour."""

    title: str
    tokens: Tokens
    values: Float[Tensor, " src"]
    scale: Scale
    is_rate: bool = False  # whether a word has its tokens' mean, and not their sum


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Float[Tensor, "row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale
    axes: tuple[str, str]  # what the rows are, and the columns
    divider: int = 0  # a line before this column
    numbers: bool = False


@dataclass(frozen=True)
class Multiples:
    """Small matrices with the same axes and one scale."""

    title: str
    names: list[str]
    values: Float[Tensor, "name row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale


@dataclass(frozen=True)
class Graph:
    title: str
    # In the order of drawing, each with its heads' names. Their positions count `columns`.
    edges: list[tuple[Edge, str]]
    columns: list[str]
    layers: int

    def names(self, width: float) -> list[tuple[float, float, str]]:
        """Where the heavier edges' leading heads can stand, `width` columns apart."""
        placed: list[tuple[float, float, str]] = []
        for edge, heads in reversed(self.edges):
            x, y = (edge.start[2] + edge.end[2]) / 2, edge.end[1] + 0.3
            if heads and all(y != b or abs(x - a) > width for a, b, _ in placed):
                placed.append((x, y, heads.split()[0]))
        return placed

    @staticmethod
    def place(node: tuple[str, int, int]) -> tuple[float, float]:
        """Across in positions, and up in layers."""
        kind, layer, position = node
        return position + 0.3 * (kind == "mlp"), layer + {"attn": 0.55, "mlp": 0.78}.get(kind, 1)


Point = tuple[float, float]
Axis = tuple[float, float, list[tuple[float, str]]]  # Its ends, and its ticks with their labels.


@dataclass(frozen=True, kw_only=True)
class Line:
    points: tuple[Point, ...]
    kind: str  # It chooses the colour, and stands in the legend.
    weight: float  # From -1 to 1. Its size is the thickness, and a negative line is dashed.
    label: str = ""
    value: float | None = None
    ends: tuple[str, ...] = ()  # The names to write at its points.


@dataclass(frozen=True, kw_only=True)
class Diagram:
    """Lines on two axes: a graph, or a curve. The first lines matter most."""

    title: str
    lines: list[Line]
    across: Axis
    up: Axis
    axes: tuple[str, str]  # What the height is, and the width.

    @property
    def nodes(self) -> dict[str, Point]:
        return {
            name: at
            for line in self.lines
            for name, at in zip(line.ends, line.points, strict=False)
        }


@dataclass(frozen=True)
class Bars:
    """Named numbers, perhaps with the half widths of their intervals."""

    title: str
    labels: list[str]
    values: Float[Tensor, " bar"]
    errors: Float[Tensor, " bar"] | None = None

    @classmethod
    def largest(
        cls,
        title: str,
        labels: Sequence[str],
        values: Tensor,
        count: int,
        errors: Tensor | None = None,
    ) -> "Bars":
        order = values.abs().argsort(descending=True, stable=True)[:count]
        names = [text.visible(labels[k]) for k in order]
        return cls(title, names, values[order], None if errors is None else errors[order])


Panel = Strip | Heatmap | Multiples | Graph | Diagram | Bars


@dataclass(frozen=True)
class Picture:
    panels: list[Panel]
    caption: str


def numbered(count: int) -> list[str]:
    return [str(k) for k in range(count)]


def head_map(title: str, values: Tensor, signed: bool) -> Heatmap:
    layers, heads = map(numbered, values.shape)
    return Heatmap(title, values, layers, heads, Scale.of(values, signed), ("layer", "head"))
