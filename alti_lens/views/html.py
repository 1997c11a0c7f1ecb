"""Panels as an HTML fragment. The browser lays out running text, so every script reads right."""

from html import escape
from itertools import pairwise
from typing import Any

from . import svg, text
from .colours import INK, PAPER, ink
from .panels import Picture, Strip


class Html(str):
    """A string that a notebook displays."""

    def _repr_html_(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<view>")  # Or a saved notebook would hold all of it twice.


def draw(picture: Picture) -> Html:
    parts = []
    for panel in picture.panels:
        if isinstance(panel, Strip):
            body = strip(panel) + svg.colour_bar(panel.scale).document()
        else:
            body = svg.panel(panel).document()
        title = f'<div style="font-weight:bold;margin-bottom:6px">{escape(panel.title)}</div>'
        parts.append(f'<div style="margin-bottom:14px;overflow-x:auto">{title}{body}</div>')
    return card("".join(parts) + f"<div>{escape(picture.caption)}</div>")


def card(body: str) -> Html:
    # The classes keep a notebook from typesetting tokens such as $x$.
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore" style="background:{PAPER};color:{INK};'
        f'font:12px {svg.FONT};padding:12px;border-radius:4px;text-align:left">{body}</div>'
    )


def page(body: str, title: str = "alti-lens") -> str:
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n'
        f'<link rel="icon" href="data:,">\n<title>{escape(title)}</title>\n{body}\n'
    )


def strip(panel: Strip) -> str:
    shown, colours, spans = text.running(panel.tokens), panel.scale.colours(panel.values), []
    starts = [k for k, label in enumerate(shown) if label or k == 0]
    for start, stop in pairwise([*starts, len(shown)]):
        # A character split over tokens is drawn once, on a stripe for each of them.
        label, width = shown[start], 100 / (stop - start)
        stripes = ",".join(
            f"{colour} {k * width:.0f}% {(k + 1) * width:.0f}%"
            for k, colour in enumerate(colours[start:stop])
        )
        fill = colours[start] if stop == start + 1 else f"linear-gradient(90deg,{stripes})"
        values = ", ".join(f"{value:.4g}" for value in panel.values[start:stop].tolist())
        isolate = ' dir="ltr"' if panel.tokens.special[start] else ""
        spans.append(
            f'<span{isolate} title="{escape(f"{start} {label.strip()}: {values}")}" '
            f'style="background:{fill};color:{ink(colours[start])};padding:2px 0;'
            f'box-shadow:inset 1px 0 {PAPER}">{escape(label)}</span>'
            + "<br>"
            * panel.tokens.pieces[start].endswith("\n")
        )
    direction = "rtl" if text.is_right_to_left(panel.tokens) else "ltr"
    return (
        f'<div dir="{direction}" style="font-size:14px;line-height:1.8;white-space:pre-wrap;'
        f'overflow-wrap:anywhere;width:fit-content;margin-bottom:4px">{"".join(spans)}</div>'
    )
