"""Panels as an HTML fragment. The browser lays out running text, so every script reads right."""

from html import escape
from typing import Any

from . import svg, text
from .colours import INK, PAPER, ink
from .panels import FigureSpec, Strip


class Html(str):
    """A string that a notebook displays."""

    def _repr_html_(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<view>")  # Or a saved notebook would hold all of it twice.


def draw(picture: FigureSpec) -> Html:
    parts = []
    if heading := picture.heading:
        question, answer = (
            escape(text.visible(words)) for words in (heading.question, heading.answer)
        )
        parts.append(f'<p style="font-size:14px"><strong>{question}</strong> {answer}</p>')
    for panel in filter(svg.can_draw, picture.panels):
        if isinstance(panel, Strip):
            body = strip(panel) + svg.colour_bar(panel.scale).document()
        else:
            body = svg.panel(panel).document()
        title = f'<div style="font-weight:bold;margin-bottom:6px">{escape(panel.title)}</div>'
        title += f"<p>{escape(note)}</p>" if (note := getattr(panel, "note", "")) else ""
        parts.append(f'<div style="margin-bottom:14px;overflow-x:auto">{title}{body}</div>')
    return card("".join(parts) + f"<div>{escape(picture.caption)}</div>")


def card(body: str) -> Html:
    # The classes keep a notebook from typesetting tokens such as $x$.
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore" style="background:{PAPER};color:{INK};'
        f"font:12px "
        f'{svg.FONT};padding:12px;border-radius:4px;text-align:left">{_in_ascii(body)}</div>'
    )


def page(body: str, title: str = "alti-lens") -> str:
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{escape(title)}</title>\n{body}\n'
    )


def strip(panel: Strip) -> str:
    panel, spans = panel.by_character(), []
    tokens, colours = panel.tokens, panel.scale.colours(panel.values)
    for k, (label, colour) in enumerate(zip(text.running(tokens), colours, strict=True)):
        isolate = ' dir="ltr"' if tokens.special[k] else ""
        spans.append(
            f"<span{isolate} "
            f'title="{escape(f"{panel.positions[k]} {label.strip()}: {panel.values[k]:.4g}")}" '
            f'style="background:{colour};color:{ink(colour)};padding:2px 0;'
            f'box-shadow:inset 1px 0 {PAPER}">{escape(label)}</span>'
        )
        if tokens.pieces[k].endswith("\n"):
            spans.append("<br>")
    direction = "rtl" if text.is_right_to_left(panel.tokens) else "ltr"
    return (
        f'<div dir="{direction}" style="font-size:14px;line-height:1.8;white-space:pre-wrap;'
        f'overflow-wrap:anywhere;width:fit-content;margin-bottom:4px">{"".join(spans)}</div>'
    )


def _in_ascii(markup: str) -> str:
    return markup.encode("ascii", "xmlcharrefreplace").decode()
