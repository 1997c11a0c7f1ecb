"""A result's tokens in colour, with their scores as a table that also reads without colour."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from . import text
from .colours import ink
from .panels import Picture, Strip

_ROWS, _BAR = 24, 20


def show(picture: Picture, console: Console) -> None:
    for strip in picture.panels:
        assert isinstance(strip, Strip)
        colours = strip.scale.colours(strip.values)
        pieces = zip(text.running(strip.tokens), colours, strict=True)
        console.print(Text(strip.title, "bold"), end="\n\n")
        console.print(Text.assemble(*((p, f"{ink(c)} on {c}") for p, c in pieces)), end="\n\n")

        columns = Column("pos", justify="right"), "token", Column("score", justify="right"), ""
        table = Table(*columns, box=None, pad_edge=False)
        labels = text.labels(strip.tokens)
        for k in sorted(strip.values.abs().argsort(descending=True)[:_ROWS].tolist()):
            value = float(strip.values[k])
            bar = ("█" if value > 0 else "░") * round(_BAR * abs(value) / strip.scale.high)
            shade = strip.scale.palette[-40 if value > 0 else 40]
            table.add_row(str(k), Text(labels[k]), f"{value:.3f}", Text(bar, shade))
        console.print(table)
        if len(labels) > _ROWS:
            console.print(f"The {_ROWS} largest of {len(labels)}; --json has all.", highlight=False)
        console.print()
    console.print(Text(picture.caption, "dim"))
