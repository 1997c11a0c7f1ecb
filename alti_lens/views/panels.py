"""Describe a figure as plain data. A layout builds these panels, and every renderer draws them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..results.grouping import Grouping
from ..text.boxes import Image
from ..text.tokens import Tokens
from . import text
from .colours import Scale, ink
from .network import Network


@dataclass(frozen=True)
class Strip:
    """Running text, each token on its score's colour."""

    title: str
    tokens: Tokens
    values: Float[Tensor, " src"]
    scale: Scale
    is_rate: bool = False  # Whether a word has its tokens' mean, and not their sum.
    note: str = ""  # What its numbers mean, for a newcomer.
    starts: tuple[int, ...] = ()  # If tokens were merged, each merged token's first position.
    has_total: bool = False  # Whether its numbers are the parts of a sum.
    others: Mapping[str, float] = field(default_factory=dict)  # That sum's other parts, by name.

    @property
    def positions(self) -> Sequence[int]:
        """Each token's position in the result."""
        return self.starts or range(len(self.tokens))

    def by_character(self) -> "Strip":
        """Merge the tokens that share a character, since half a character cannot be drawn."""
        return self.grouped(Grouping.by_character(self.tokens))

    def grouped(self, groups: Grouping) -> "Strip":
        """Merge runs of tokens. Rates are averaged, and other scores are summed."""
        if self.is_rate:
            values = groups.average(self.values[:, None])[:, 0]
        else:
            values = groups.add(self.values)
        starts = tuple(self.positions[k] for k in groups.starts)
        return replace(self, tokens=groups.tokens, values=values, starts=starts)


@dataclass(frozen=True)
class Heatmap:
    """A matrix of coloured cells."""

    title: str
    values: Float[Tensor, "row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale
    axes: tuple[str, str]  # The titles of the rows and of the columns.
    divider: int = 0  # A line stands before this column.
    numbers: bool = False  # Whether each cell shows its number.
    note: str = ""
    cell_name: str = "{row}, {column}"
    background: Image | None = None  # An input image to draw under the cells.
    has_total: bool = False  # Whether its numbers are the parts of a sum.
    is_listed: bool = True  # Whether a page lists its largest cells beside it.

    def cell_numbers(self) -> Iterator[tuple[int, int, str, str]]:
        """Yield the row, column, text and text colour of each number to write in a cell."""
        if not self.numbers:
            return
        for row, values in enumerate(self.values):
            for column, background in enumerate(self.scale.colours(values)):
                yield row, column, f"{values[column]:.2f}", ink(background)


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
# An axis's two ends, and its ticks with their labels.
Axis = tuple[float, float, Sequence[tuple[float, str]]]


def thickness(weight: float) -> float:
    """Return the width in pixels of a line or an edge whose weight is between -1 and 1."""
    return 0.8 + 5 * abs(weight)


@dataclass(frozen=True)
class Line:
    """A line of a diagram, such as a curve or an interval."""

    points: tuple[Point, ...]
    kind: str  # It chooses the colour, and stands in the legend.
    weight: float  # From -1 to 1. The magnitude sets the thickness, and a negative line is dashed.
    label: str = ""
    value: float | None = None


@dataclass(frozen=True)
class Diagram:
    """Lines on two axes. The first lines lie on top."""

    title: str
    lines: list[Line]
    across: Axis
    up: Axis
    axes: tuple[str, str]  # The titles of the vertical and the horizontal axis.
    note: str = ""

    @property
    def kinds(self) -> list[str]:
        return sorted({line.kind for line in self.lines})


@dataclass(frozen=True)
class Bars:
    """Named numbers, perhaps with the half widths of their intervals."""

    title: str
    labels: list[str]
    values: Float[Tensor, " bar"]
    errors: Float[Tensor, " bar"] | None = None

    note: str = ""
    is_ranked: bool = False  # Whether a page sorts them, and at first shows only the largest.
    has_total: bool = False  # Whether they are the parts of a sum.
    others: Mapping[str, float] = field(default_factory=dict)  # Named rows that always come last.
    most: int | None = None  # If ranked, how many a static figure shows. By default all.

    @classmethod
    def of_terms(cls, title: str, terms: Mapping[str, float], note: str = "") -> "Bars":
        """Return bars of the parts of a sum."""
        values = torch.tensor(list(terms.values()), dtype=torch.float32, device="cpu")
        return cls(title, [*map(text.visible, terms)], values, note=note, has_total=True)

    def spelled_out(self) -> "Bars":
        """Return the bars for a static figure, with the rest, the others and the total as bars."""
        shown, last = self, dict(self.others)
        if self.most is not None:
            shown = Bars.largest(self.title, self.labels, self.values, self.most)
        hidden = len(self.labels) - len(shown.labels)
        # A ranking that is shown whole has no rest, and its total would dwarf its bars.
        if self.has_total and (hidden or not self.is_ranked):
            if hidden:
                last = {
                    f"The other {hidden:,}": float(self.values.sum() - shown.values.sum())
                } | last
            last["Total"] = float(self.values.sum()) + sum(self.others.values())
        values = torch.cat([shown.values, self.values.new_tensor(list(last.values()))])
        return Bars(self.title, [*shown.labels, *last], values, self.errors, self.note)

    @classmethod
    def largest(
        cls,
        title: str,
        labels: Sequence[str],
        values: Tensor,
        count: int,
        errors: Tensor | None = None,
    ) -> "Bars":
        """Return bars of the `count` values that are largest in magnitude, largest first."""
        order = values.abs().argsort(descending=True, stable=True)[:count]
        names = [text.visible(labels[k]) for k in order]
        if errors is not None:
            errors = errors[order]
        return cls(title, names, values[order], errors)


@dataclass(frozen=True)
class Scatter:
    """Several methods' scores for the same things. A page sets any two against each other."""

    title: str
    labels: list[str]
    methods: list[str]
    values: Float[Tensor, "method label"]
    # For each pair of methods: the index of each label on which they differ most, and by how much.
    outliers: list[list[list[tuple[int, float]]]]
    note: str = ""


Panel = Strip | Heatmap | Multiples | Diagram | Network | Bars | Scatter


@dataclass(frozen=True)
class SelectionLink:
    """When cells of `source` are selected, `target` shows the sum of their rows of `matrix`."""

    source: Panel
    target: Panel
    matrix: Float[Tensor, "source target"]
    says: str  # What the target then shows. The selection's name takes the place of {}.
    averages: bool = False
    has_total: bool = True  # Whether the target's numbers are then the parts of a sum.
    # Further rows for the target's list, such as the parts of that sum that have no cell.
    others: Mapping[str, Float[Tensor, " source"]] = field(default_factory=dict)
    # If the matrix is a rollout, its layers, from which a page can roll out any range of layers.
    layers: Float[Tensor, "layer dest src"] | None = None
    has_sink: bool = False  # Whether a rollout's first column is the sink.
    # For a rollout whose rows lack a part: that part's name, and what a row sums to with it.
    remainder: tuple[str, float] | None = None


@dataclass(frozen=True)
class Heading:
    """The question that a figure answers, with the answer and the inputs."""

    question: str
    answer: str = ""
    unit: str = ""  # The unit of the figure's numbers.
    explanation: str = ""  # What the unit, the colours and the names mean, for a newcomer.
    given: Mapping[str, str] = field(default_factory=dict)  # The prompts and answers, by name.

    @property
    def details(self) -> list[str]:
        """The lines that a static figure has under its question and answer."""
        lines = [*(f"{name}: {words}" for name, words in self.given.items()), self.explanation]
        return [text.visible(line) for line in lines if line]


@dataclass(frozen=True)
class FigureSpec:
    """Everything that a renderer needs to draw a figure."""

    panels: list[Panel]
    caption: str
    heading: Heading | None = None
    links: list[SelectionLink] = field(default_factory=list)


def spelled_out(panel: Panel) -> list[Panel]:
    """Return the panels that show statically what a page lists under this one."""
    if isinstance(panel, Bars):
        return [panel.spelled_out()]
    if isinstance(panel, Strip) and panel.others:
        terms = {"tokens": float(panel.values.sum()), **panel.others}
        return [panel, Bars.of_terms(f"{panel.title}, and the rest", terms).spelled_out()]
    return [panel]


def numbered(count: int) -> list[str]:
    return [str(k) for k in range(count)]


def head_map(title: str, values: Tensor, signed: bool, note: str = "") -> Heatmap:
    """Return a heatmap with a row for each layer and a column for each head."""
    layers, heads = map(numbered, values.shape)
    scale, axes = Scale.of(values, signed), ("layer", "head")
    return Heatmap(
        title, values, layers, heads, scale, axes, note=note, cell_name="L{row}H{column}"
    )
