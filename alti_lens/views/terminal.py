"""A result's tokens in colour, with their scores as a table that also reads without colour."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..results.cite import Citations
from . import text
from .colours import ink
from .layouts.cite import footnotes
from .layouts.common import caption
from .panels import Bars, FigureSpec, Heatmap, Strip

_ROWS, _BAR = 24, 20


def show(picture: FigureSpec, console: Console) -> None:
    if heading := picture.heading:
        opening = (text.visible(heading.question), "bold"), " ", text.visible(heading.answer)
        console.print(Text.assemble(*opening), end="\n\n")
    for strip in picture.panels:
        if isinstance(strip, Bars):
            pairs = zip(strip.labels, strip.values.tolist(), strict=True)
            line = ", ".join(f"{label} {value:.3f}" for label, value in pairs)
            console.print(Text(line), end="\n\n")
        if isinstance(strip, Heatmap) and strip.background:
            _show_map(strip, console)
        if not isinstance(strip, Strip):
            continue
        strip = strip.by_character()
        colours = strip.scale.colours(strip.values)
        pieces = zip(text.running(strip.tokens), colours, strict=True)
        console.print(Text(strip.title, "bold"), end="\n\n")
        console.print(Text.assemble(*((p, f"{ink(c)} on {c}") for p, c in pieces)), end="\n\n")

        columns = Column("pos", justify="right"), "token", Column("score", justify="right"), ""
        table = Table(*columns, box=None, pad_edge=False)
        labels, peak = text.labels(strip.tokens), float(strip.values.abs().max()) or 1.0
        for k in sorted(strip.values.abs().argsort(descending=True)[:_ROWS].tolist()):
            value = float(strip.values[k])
            bar = ("█" if value > 0 else "░") * round(_BAR * abs(value) / peak)
            shade = strip.scale.palette[-40 if value > 0 else 40]
            position = str(strip.positions[k])
            table.add_row(position, Text(labels[k]), f"{value:.3f}", Text(bar, shade))
        console.print(table)
        if len(labels) > _ROWS:
            console.print(f"The {_ROWS} largest of {len(labels)}; --json has all.", highlight=False)
        console.print()
    console.print(Text(picture.caption, "dim"))


def _show_map(heatmap: Heatmap, console: Console) -> None:
    """Print a picture's cells as coloured blocks, and name the largest."""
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
        console.print(Text.assemble((_line(statement), "bold"), (support, "dim")))
        table = Table(Column(justify="right"), "", "", box=None, show_header=False)
        for one in footnotes(cited, k):
            score = f"{one.score:.2f}" if one.measured else f"{one.score:.2f} (estimate)"
            table.add_row(score, Text(f"[{_line(one.name)}]"), Text(_line(one.source)))
        console.print(table if table.row_count else "  No source raises it.", end="\n\n")
    console.print(Text(caption(cited), "dim"))


def _line(sentence: str) -> str:
    return " ".join(map(text.visible, sentence.split()))
