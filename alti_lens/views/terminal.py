"""A result's tokens in colour, with their scores as a table that also reads without colour."""

from jaxtyping import Float
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from . import text
from .colours import ink
from .panels import Picture, Strip

_ROWS, _BAR = 24, 20
_CITED, _MINOR = 3, 0.1  # the most sources of a statement, and the least part of its best score


def show(picture: Picture, console: Console) -> None:
    for strip in picture.panels:
        assert isinstance(strip, Strip)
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
            table.add_row(str(k), Text(labels[k]), f"{value:.3f}", Text(bar, shade))
        console.print(table)
        if len(labels) > _ROWS:
            console.print(f"The {_ROWS} largest of {len(labels)}; --json has all.", highlight=False)
        console.print()
    console.print(Text(picture.caption, "dim"))


def show_citations(
    statements: list[str],
    sources: list[str],
    scores: Float[Tensor, "statement source"],
    support: Float[Tensor, " statement"],
    caption: str,
    console: Console,
) -> None:
    """Each statement, and under it the sources that it rests on most."""
    for statement, line, held in zip(statements, scores, support.tolist(), strict=True):
        console.print(Text.assemble((_line(statement), "bold"), (f"  support {held:.2f}", "dim")))
        table = Table(Column(justify="right"), "", "", box=None, show_header=False)
        for k in line.argsort(descending=True, stable=True)[:_CITED].tolist():
            if line[k] > _MINOR * line.max() > 0:
                table.add_row(f"{line[k]:.2f}", Text(f"[{k}]"), Text(_line(sources[k])))
        console.print(table if table.row_count else "  No source raises it.", end="\n\n")
    console.print(Text(caption, "dim"))


def _line(sentence: str) -> str:
    return " ".join(map(text.visible, sentence.split()))
