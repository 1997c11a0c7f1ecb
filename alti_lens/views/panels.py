"""The one description of a result's picture, which a layout gives and every renderer draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..text.boxes import Image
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
    is_rate: bool = False  # Whether a word has its tokens' mean, and not their sum.
    note: str = ""  # What its numbers mean, for a newcomer.
    starts: tuple[int, ...] = ()  # Where tokens were joined: each one's first position before that.

    @property
    def positions(self) -> Sequence[int]:
        """Give each token's position in the result."""
        return self.starts or range(len(self.tokens))

    def by_character(self) -> "Strip":
        """Join the tokens that share a character, since only the whole can be drawn."""
        groups: list[list[int]] = []
        for k, piece in enumerate(self.tokens.pieces):
            if piece or not groups:
                groups.append([])
            groups[-1].append(k)
        if len(groups) == len(self.tokens):
            return self
        join = torch.mean if self.is_rate else torch.sum
        values = torch.stack([join(self.values[group]) for group in groups])
        starts = tuple(self.positions[group[0]] for group in groups)
        return replace(self, tokens=self.tokens.merged(groups, {}), values=values, starts=starts)


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Float[Tensor, "row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale
    axes: tuple[str, str]  # What the rows are, and the columns.
    divider: int = 0  # A line stands before this column.
    numbers: bool = False  # Whether each cell shows its number.
    note: str = ""
    cell_name: str = "{row}, {column}"
    background: Image | None = None  # A picture that the cells lie on.


@dataclass(frozen=True)
class Multiples:
    """Small matrices with the same axes and one scale."""

    title: str
    names: list[str]
    values: Float[Tensor, "name row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale


Point = tuple[float, float]
# Its ends, and its ticks with their labels.
Axis = tuple[float, float, Sequence[tuple[float, str]]]


@dataclass(frozen=True)
class Line:
    points: tuple[Point, ...]
    kind: str  # It chooses the colour, and stands in the legend.
    weight: float  # From -1 to 1. Its size is the thickness, and a negative line is dashed.
    label: str = ""
    value: float | None = None
    ends: tuple[str, ...] = ()  # The names to write at its points.
    mark: str = ""  # A short name to write at its middle, where there is room.


@dataclass(frozen=True)
class Diagram:
    """Lines on two axes: a graph, or a curve. The first lines matter most."""

    title: str
    lines: list[Line]
    across: Axis
    up: Axis
    axes: tuple[str, str]  # What the height is, and the width.

    shown: int | None = None  # How many of the lines to draw at first. A page can show more.
    note: str = ""

    @property
    def kinds(self) -> list[str]:
        return sorted({line.kind for line in self.lines})

    def marks(self) -> list[tuple[int, Point, str]]:
        """Place the lines' names so that none covers another. Each is given with its line."""
        width, height = (self.across[1] - self.across[0]) / 13, (self.up[1] - self.up[0]) / 30
        placed: list[tuple[int, Point, str]] = []
        for k, line in enumerate(self.lines):
            x, y = (sum(both) / len(both) for both in zip(*line.points, strict=True))
            is_free = all(abs(x - a) > width or abs(y - b) > height for _, (a, b), _ in placed)
            if line.mark and is_free:
                placed.append((k, (x, y), line.mark))
        return placed

    def names(self) -> list[tuple[Point, str]]:
        """Give the names that a still picture writes: on the shown lines, and at their ends."""
        lines = self.lines[: self.shown]
        ends = {
            name: at for line in lines for name, at in zip(line.ends, line.points, strict=False)
        }
        marks = [(at, name) for k, at, name in self.marks() if k < len(lines)]
        return [*marks, *((at, name) for name, at in ends.items())]


@dataclass(frozen=True)
class Bars:
    """Named numbers, perhaps with the half widths of their intervals."""

    title: str
    labels: list[str]
    values: Float[Tensor, " bar"]
    errors: Float[Tensor, " bar"] | None = None

    note: str = ""
    is_ranked: bool = False  # Whether a page sorts them, and at first shows only the largest.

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


@dataclass(frozen=True)
class Scatter:
    """Several methods' scores for the same things. A page sets any two against each other."""

    title: str
    labels: list[str]
    methods: list[str]
    values: Float[Tensor, "method label"]


Panel = Strip | Heatmap | Multiples | Diagram | Bars | Scatter


@dataclass(frozen=True)
class SelectionLink:
    """When cells of `source` are selected, `target` shows the sum of their rows of `matrix`."""

    source: Panel
    target: Panel
    matrix: Float[Tensor, "source target"]
    says: str  # What the target then shows. The selection's name takes the place of {}.
    averages: bool = False
    # Where the matrix is a rollout: its layers, for any window of them, if they mean that.
    layers: Float[Tensor, "layer dest src"] | None = None
    rest: Panel | None = None  # For a rollout: bars of the sink's share, and that of any edits.
    has_sink: bool = False


@dataclass(frozen=True)
class Heading:
    """What a picture opens with."""

    question: str
    answer: str = ""
    prompt: str = ""
    unit: str = ""  # Of its numbers.


@dataclass(frozen=True)
class FigureSpec:
    panels: list[Panel]
    caption: str
    heading: Heading | None = None
    links: list[SelectionLink] = field(default_factory=list)


def numbered(count: int) -> list[str]:
    return [str(k) for k in range(count)]


def head_map(title: str, values: Tensor, signed: bool, note: str = "") -> Heatmap:
    layers, heads = map(numbered, values.shape)
    scale, axes = Scale.of(values, signed), ("layer", "head")
    return Heatmap(
        title, values, layers, heads, scale, axes, note=note, cell_name="L{row}H{column}"
    )
