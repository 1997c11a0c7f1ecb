"""A result's tokens in colour, with their scores as a table that also reads without colour."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..results.cite import Citations
from . import text
from .colours import ink
from .layouts.common import caption
from .panels import Bars, FigureSpec, Heatmap, Strip

_ROWS = 24  # The most rows of a table.
_BAR = 20  # The length of the longest bar, in characters.


def show(spec: FigureSpec, console: Console) -> None:
    """Print a figure's heading, text, bars and image heatmaps. Other panels are skipped."""
    if spec.heading:
        question, answer = text.visible(spec.heading.question), text.visible(spec.heading.answer)
        console.print(Text.assemble((question, "bold"), " ", answer), end="\n\n")
        console.print(Text("\n".join(spec.heading.details), "dim"), end="\n\n")
    for panel in spec.panels:
        if isinstance(panel, Bars):
            pairs = zip(panel.labels, panel.values.tolist(), strict=True)
            line = ", ".join(f"{label} {value:.3f}" for label, value in pairs)
            console.print(Text(line), end="\n\n")
        elif isinstance(panel, Heatmap) and panel.background:
            _show_map(panel, console)
        elif isinstance(panel, Strip):
            _show_strip(panel.by_character(), console)
    console.print(Text(spec.caption, "dim"))


def _show_strip(strip: Strip, console: Console) -> None:
    """Print the coloured text, and a table of the tokens with the largest scores."""
    pieces = zip(text.running(strip.tokens), strip.scale.colours(strip.values), strict=True)
    styled = [(piece, f"{ink(colour)} on {colour}") for piece, colour in pieces]
    console.print(Text(strip.title, "bold"), end="\n\n")
    console.print(Text.assemble(*styled), end="\n\n")

    columns = Column("pos", justify="right"), "token", Column("score", justify="right"), ""
    table = Table(*columns, box=None, pad_edge=False)
    labels = text.labels(strip.tokens)
    peak = float(strip.values.abs().max()) or 1.0
    for k in sorted(strip.values.abs().argsort(descending=True)[:_ROWS].tolist()):
        value = float(strip.values[k])
        if value > 0:
            block, shade = "█", strip.scale.palette[-40]
        else:
            block, shade = "░", strip.scale.palette[40]
        bar = Text(block * round(_BAR * abs(value) / peak), shade)
        table.add_row(str(strip.positions[k]), Text(labels[k]), f"{value:.3f}", bar)
    console.print(table)
    if len(labels) > _ROWS:
        console.print(f"The {_ROWS} largest of {len(labels)}; --json has all.", highlight=False)
    console.print()


def _show_map(heatmap: Heatmap, console: Console) -> None:
    """Print an image's cells as coloured blocks, and name the largest."""
    console.print(Text(heatmap.title, "bold"), end="\n\n")
    for row in heatmap.values:
        console.print(Text.assemble(*(("  ", f"on {c}") for c in heatmap.scale.colours(row))))
    rows, columns = heatmap.values.shape
    row, column = divmod(int(heatmap.values.argmax()), columns)
    where = f"row {row} of {rows} and column {column} of {columns}, counted from 0"
    console.print(Text(f"Most is in {where}: {heatmap.values.max():.3f}"), end="\n\n")


def show_citations(cited: Citations, console: Console) -> None:
    """Print each statement, and under it the sources that it rests on most."""
    for k, statement in enumerate(cited.statements):
        support = f"  support {cited.support[k]:.2f}"
        console.print(Text.assemble((_single_line(statement), "bold"), (support, "dim")))
        table = Table(Column(justify="right"), "", "", box=None, show_header=False)
        for citation in cited.footnotes(k):
            score = f"{citation.score:.2f}"
            if not citation.measured:
                score += " (estimate)"
            table.add_row(
                score, Text(f"[{_single_line(citation.name)}]"), Text(_single_line(citation.source))
            )
        console.print(table if table.row_count else "  No source raises it.", end="\n\n")
    console.print(Text(caption(cited), "dim"))


def _single_line(sentence: str) -> str:
    return " ".join(map(text.visible, sentence.split()))
