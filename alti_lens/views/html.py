"""Draw panels as static HTML. The browser lays out running text, so any writing system works."""

from html import escape
from typing import Protocol

from . import svg, text
from .colours import INK, PAPER, ink
from .panels import FigureSpec, Strip


class _PrettyPrinter(Protocol):
    """The part of IPython's printer that we use."""

    def text(self, obj: str) -> None: ...


class Html(str):
    """A string that a notebook displays."""

    def _repr_html_(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: _PrettyPrinter, cycle: bool) -> None:
        printer.text("<view>")  # Otherwise a saved notebook would hold the HTML twice.


def draw(spec: FigureSpec) -> Html:
    """Return a figure as an HTML fragment without a script."""
    parts = []
    if spec.heading:
        question = escape(text.visible(spec.heading.question))
        answer = escape(text.visible(spec.heading.answer))
        parts.append(f'<p style="font-size:14px"><strong>{question}</strong> {answer}</p>')
        parts += [f"<p>{escape(line)}</p>" for line in spec.heading.details]
    for panel in filter(svg.can_draw, spec.panels):
        if isinstance(panel, Strip):
            body = strip(panel) + svg.colour_bar(panel.scale).document()
        else:
            body = svg.panel(panel).document()
        title = f'<div style="font-weight:bold;margin-bottom:6px">{escape(panel.title)}</div>'
        note = getattr(panel, "note", "")
        if note:
            title += f"<p>{escape(note)}</p>"
        parts.append(f'<div style="margin-bottom:14px;overflow-x:auto">{title}{body}</div>')
    return card("".join(parts) + f"<div>{escape(spec.caption)}</div>")


def card(body: str) -> Html:
    """Put HTML on a white card, so that it reads the same under every theme."""
    # The classes keep a notebook from typesetting tokens such as $x$.
    return Html(
        f'<div class="tex2jax_ignore mathjax_ignore" style="background:{PAPER};color:{INK};'
        f"font:12px "
        f'{svg.FONT};padding:12px;border-radius:4px;text-align:left">{_in_ascii(body)}</div>'
    )


def page(body: str, title: str = "alti-lens") -> str:
    """Return a whole HTML document around a fragment."""
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{escape(title)}</title>\n{body}\n'
    )


def strip(panel: Strip) -> str:
    """Return running text in which each token has its score's colour."""
    panel, spans = panel.by_character(), []
    tokens, colours = panel.tokens, panel.scale.colours(panel.values)
    for k, (label, colour) in enumerate(zip(text.running(tokens), colours, strict=True)):
        isolate = ' dir="ltr"' if tokens.special[k] else ""
        hover = f"{panel.positions[k]} {label.strip()}: {panel.values[k]:.4g}"
        spans.append(
            f'<span{isolate} title="{escape(hover)}" '
            f'style="background:{colour};color:{ink(colour)};padding:2px 0;'
            f'box-shadow:inset 1px 0 {PAPER}">{escape(label)}</span>'
        )
        if tokens.pieces[k].endswith("\n"):
            spans.append("<br>")
    direction = text.direction(tokens)
    return (
        f'<div dir="{direction}" style="font-size:14px;line-height:1.8;white-space:pre-wrap;'
        f'overflow-wrap:anywhere;width:fit-content;margin-bottom:4px">{"".join(spans)}</div>'
    )


def _in_ascii(markup: str) -> str:
    return markup.encode("ascii", "xmlcharrefreplace").decode()
