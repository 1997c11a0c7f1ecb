"""Panels as SVG with no script, style sheet or outside reference.

Text is monospaced, so that its width is known without a font. It lies on its own white card, so
that it reads the same under every theme.
"""

import base64
import math
import struct
import textwrap
import zlib
from dataclasses import dataclass
from html import escape

import torch
from rich.cells import cell_len
from torch import Tensor
from torch.nn.functional import max_pool2d

from ..text.boxes import Image
from . import graphviz, text
from .colours import BAND, INK, PAPER, RULE, Scale, ink, of_kind
from .network import Network
from .panels import (
    Bars,
    Diagram,
    FigureSpec,
    Heatmap,
    Multiples,
    Panel,
    Point,
    Scatter,
    Strip,
    thickness,
)

FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
# In pixels: a character's width, a line's height, the text's width, and the gap between panels.
_CHAR, _LINE, _WIDTH, _GAP = 7.3, 18, 760, 14
# A larger matrix is drawn as a bitmap, with one tooltip for each band of rows.
_MOST_VECTOR_CELLS = 6000


@dataclass(frozen=True)
class Drawing:
    """SVG elements, with their size in pixels."""

    body: str
    width: float
    height: float

    def at(self, x: float, y: float) -> str:
        """Return the elements, moved to (x, y)."""
        return f'<g transform="translate({x:.1f} {y:.1f})">{self.body}</g>'

    def document(self) -> str:
        width, height = round(self.width + 2), round(self.height + 2)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{FONT}" font-size="12" fill="{INK}">'
            f'<rect width="{width}" height="{height}" fill="{PAPER}"/>{self.at(1, 1)}</svg>'
        )


def draw(spec: FigureSpec) -> str:
    """Return a figure as an SVG document."""
    parts = []
    if spec.heading:
        parts.append(_paragraph(text.visible(f"{spec.heading.question} {spec.heading.answer}")))
        parts += map(_paragraph, spec.heading.details)
    for shown in filter(can_draw, spec.panels):
        parts += [_paragraph(shown.title, bold=True), panel(shown)]
    parts.append(_paragraph(spec.caption))
    column = _column(parts)
    return Drawing(column.at(10, 10), column.width + 20, column.height + 20).document()


def can_draw(shown: Panel) -> bool:
    """Tell whether a panel can be static. A scatter cannot, as the reader chooses its axes."""
    return not isinstance(shown, Scatter)


def panel(shown: Panel) -> Drawing:
    """Draw a panel without its title."""
    assert not isinstance(shown, Scatter)
    if isinstance(shown, Diagram):
        return _diagram(shown)
    if isinstance(shown, Network):
        return _network(shown)
    if isinstance(shown, Bars):
        return _bars(shown)
    if isinstance(shown, Strip):
        body = _strip(shown.by_character())
    elif isinstance(shown, Heatmap):
        body = _heatmap(shown)
    else:
        body = _multiples(shown)
    return _column([body, colour_bar(shown.scale)], 6)


def colour_bar(scale: Scale) -> Drawing:
    low, high = f"{scale.low:.3g}", f"{scale.high:.3g}"
    if scale.clipped:
        high += " or beyond"
    left = _width(low) + 6
    levels = torch.linspace(scale.low, scale.high, 25, dtype=torch.float32, device="cpu")
    steps = "".join(
        f'<rect x="{left + 5 * k:.1f}" y="3" width="5.5" height="10" fill="{colour}"/>'
        for k, colour in enumerate(scale.colours(levels))
    )
    frame = f'<rect x="{left:.1f}" y="3" width="125.5" height="10" fill="none" stroke="{RULE}"/>'
    body = _text(0, 12, low) + steps + frame + _text(left + 132, 12, high)
    return Drawing(body, left + 132 + _width(high), _LINE)


def _width(label: str) -> float:
    return cell_len(label) * _CHAR


def _text(x: float, y: float, label: str, attributes: str = "") -> str:
    # No-break spaces, because SVG drops ordinary ones at the ends.
    shown = escape(label).replace(" ", "\u00a0")
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{shown}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, hover: str) -> str:
    return (
        f'<rect x="{x:.4g}" y="{y:.5g}" width="{width:.4g}" height="{height:.4g}" fill="{fill}">'
        f"<title>{escape(hover)}</title></rect>"
    )


def _paragraph(label: str, bold: bool = False) -> Drawing:
    lines = textwrap.wrap(label, 110) or [""]
    style = 'font-weight="bold"' if bold else ""
    body = "".join(_text(0, 13 + 16 * k, line, style) for k, line in enumerate(lines))
    return Drawing(body, max(map(_width, lines)), 16 * len(lines) - 6)


def _column(drawings: list[Drawing], gap: float = _GAP) -> Drawing:
    """Stack drawings from top to bottom."""
    body, y = [], 0.0
    for drawing in drawings:
        body.append(drawing.at(0, y))
        y += drawing.height + gap
    return Drawing("".join(body), max(d.width for d in drawings), y - gap + 8)


def flow(strip: Strip, limit: float) -> list[tuple[float, int, float, str]]:
    """Wrap text at `limit` characters, and return each token's start, line, width and label."""
    placed, x, line = [], 0.0, 0
    shown = text.running(strip.tokens)
    for label, piece in zip(shown, strip.tokens.pieces, strict=True):
        width = cell_len(label) + 0.6
        if x and x + width > limit:
            x, line = 0, line + 1
        placed.append((x, line, width, label))
        x += width
        if piece.endswith("\n"):
            x, line = 0, line + 1
    if text.direction(strip.tokens) == "rtl":
        right = max(x + width for x, _, width, _ in placed)
        return [(right - x - width, line, width, label.strip()) for x, line, width, label in placed]
    return placed


def _strip(strip: Strip) -> Drawing:
    placed, body = flow(strip, _WIDTH / _CHAR), []
    cells = zip(placed, strip.scale.colours(strip.values), strip.values.tolist(), strict=True)
    for k, ((x, line, width, label), colour, value) in enumerate(cells):
        x, y, width = x * _CHAR, line * (_LINE + 3), width * _CHAR
        hover = f"{strip.positions[k]} {label.strip()}: {value:.4g}"
        body.append(_box(x, y, width - 1, _LINE, colour, hover))
        style = f'fill="{ink(colour)}" text-anchor="middle" pointer-events="none"'
        body.append(_text(x + width / 2, y + 13, label, style))
    right = max(x + width for x, _, width, _ in placed) * _CHAR
    return Drawing("".join(body), right, (placed[-1][1] + 1) * (_LINE + 3))


def _cells(
    values: Tensor,
    rows: list[str],
    columns: list[str],
    scale: Scale,
    size: tuple[float, float],
    budget: int,
) -> str:
    """Draw a matrix as rectangles, or as a bitmap if it has more than `budget` cells."""
    width, height = size[0] / len(columns), size[1] / len(rows)
    if values.numel() <= budget:
        body = []
        for i, row_values in enumerate(values):
            cells = zip(scale.colours(row_values), row_values.tolist(), strict=True)
            for j, (colour, value) in enumerate(cells):
                hover = f"{rows[i]}, {columns[j]}: {value:.4g}"
                body.append(_box(j * width, i * height, width, height, colour, hover))
    else:
        body = [_bitmap(values, scale, size)]
        step = math.ceil(len(rows) / max(1, budget // 8))
        for i in range(0, len(rows), step):
            band = values[i : i + step]
            row, j = divmod(int(band.abs().argmax()), len(columns))
            hover = f"largest here: {rows[i + row]}, {columns[j]}: {band[row, j]:.4g}"
            body.append(_box(0, i * height, size[0], len(band) * height, "transparent", hover))
    frame = f'<rect width="{size[0]:.1f}" height="{size[1]:.1f}" fill="none" stroke="{RULE}"/>'
    return f'<g shape-rendering="crispEdges">{"".join(body)}</g>{frame}'


def shrunk(values: Tensor, rows: float, columns: float) -> Tensor:
    """Shrink a matrix to at most `rows` by `columns` cells.

    Each cell keeps the value of largest magnitude that it covers, so that no peak is lost.
    """
    kernel = tuple(
        int(-(-have // want)) for have, want in zip(values.shape, (rows, columns), strict=True)
    )
    high = max_pool2d(values[None], kernel, ceil_mode=True)[0]
    low = max_pool2d(-values[None], kernel, ceil_mode=True)[0]
    return high.where(high >= low, -low)


def _bitmap(values: Tensor, scale: Scale, size: tuple[float, float]) -> str:
    levels = scale.levels(shrunk(values, size[1], size[0])).to(torch.uint8)
    palette = bytes.fromhex("".join(colour[1:] for colour in scale.palette))
    return _image(_png(levels, palette), size)


def preview_url(image: Image) -> str:
    """Return a data URL of an image's preview, or of a white pixel if there is no preview."""
    if not image.preview:
        return _png(torch.zeros(1, 1, dtype=torch.uint8, device="cpu"), b"\xff" * 3)
    # Decode and encode again, so that an untrusted file can put nothing but base64 on a page.
    return f"data:image/jpeg;base64,{base64.b64encode(base64.b64decode(image.preview)).decode()}"


def _png(pixels: Tensor, palette: bytes) -> str:
    """Return a data URL of a PNG whose pixels are indices into an RGB palette."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 8, 3, 0, 0, 0)
    lines = torch.nn.functional.pad(pixels.flatten(1), (1, 0))
    chunks = {
        b"IHDR": header,
        b"PLTE": palette,
        b"IDAT": zlib.compress(lines.numpy().tobytes()),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n"
    for kind, data in chunks.items():
        check = struct.pack(">I", zlib.crc32(kind + data))
        png += struct.pack(">I", len(data)) + kind + data + check
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _image(address: str, size: tuple[float, float]) -> str:
    return (
        f'<image width="{size[0]:.1f}" height="{size[1]:.1f}" preserveAspectRatio="none" '
        f'style="image-rendering:pixelated" href="{address}"/>'
    )


def ticks(labels: list[str], room: float) -> list[tuple[int, str]]:
    """Choose at most `room` evenly spaced labels. If some are left out, add the positions."""
    step = max(1, int(-(-len(labels) // room)))
    chosen = []
    for k in range(0, len(labels), step):
        label = labels[k]
        if step > 1 and label != str(k):
            label += f" ({k})"
        chosen.append((k, label))
    return chosen


def _framed(
    body: str, size: tuple[float, float], rows: list[str], columns: list[str], axes: tuple[str, str]
) -> Drawing:
    """Add tick labels and axis titles around a drawn matrix."""
    width, height = size
    left_ticks, low_ticks = ticks(rows, height / 13), ticks(columns, width / 13)
    left = max(_width(label) for _, label in left_ticks) + 6
    if axes[0]:
        left += 18
    parts = [body]
    for k, label in left_ticks:
        parts.append(_text(-5, (k + 0.5) * height / len(rows) + 4, label, 'text-anchor="end"'))
    longest = max(_width(label) for _, label in low_ticks)
    upright = longest + 2 <= width / len(low_ticks)
    for k, label in low_ticks:
        x = (k + 0.5) * width / len(columns)
        if upright:
            parts.append(_text(x, height + 14, label, 'text-anchor="middle"'))
        else:
            parts.append(_vertical_text(x + 4, height + 5, label, "end"))
    bottom = height + (18 if upright else longest + 8)
    if axes[1]:
        bottom += 16
    parts += [_vertical_text(11 - left, height / 2, axes[0], "middle")]
    parts += [_text(width / 2, bottom - 3, axes[1], 'text-anchor="middle"')]
    moved = Drawing("".join(parts), 0, 0).at(left, 0)
    return Drawing(moved, left + max(width, _width(axes[1])), bottom)


def _vertical_text(x: float, y: float, label: str, anchor: str) -> str:
    return _text(x, y, label, f'text-anchor="{anchor}" transform="rotate(-90 {x:.1f} {y:.1f})"')


def _heatmap(heatmap: Heatmap) -> Drawing:
    rows, columns = heatmap.values.shape
    image = heatmap.background
    if image:
        sides = image.width, image.height
        size = 380 * image.width / max(sides), 380 * image.height / max(sides)
        cells = _cells(heatmap.values, heatmap.rows, heatmap.columns, heatmap.scale, size, 0)
        return Drawing(f'{_image(preview_url(image), size)}<g opacity="0.6">{cells}</g>', *size)
    cell = (44, 24) if heatmap.numbers else (22, 18)
    size = min(640, columns * cell[0]), min(640, rows * cell[1])
    body = _cells(
        heatmap.values, heatmap.rows, heatmap.columns, heatmap.scale, size, _MOST_VECTOR_CELLS
    )
    if heatmap.divider:
        body += f'<path d="M{heatmap.divider * size[0] / columns:.1f} 0v{size[1]}" stroke="{INK}"/>'
    for row, column, number, colour in heatmap.cell_numbers():
        style = f'text-anchor="middle" fill="{colour}" pointer-events="none"'
        x, y = (column + 0.5) * size[0] / columns, (row + 0.5) * size[1] / rows + 4
        body += _text(x, y, number, style)
    return _framed(body, size, heatmap.rows, heatmap.columns, heatmap.axes)


def _multiples(multiples: Multiples) -> Drawing:
    side, across = 112, 6
    body = []
    for k, (name, values) in enumerate(zip(multiples.names, multiples.values, strict=True)):
        budget = _MOST_VECTOR_CELLS // len(multiples.names)
        cells = _cells(
            values, multiples.rows, multiples.columns, multiples.scale, (side, side), budget
        )
        x, y = k % across * (side + 12), k // across * (side + 26)
        body += [_text(x, y + 12, name), Drawing(cells, 0, 0).at(x, y + 17)]
    lines = math.ceil(len(multiples.names) / across)
    width = min(across, len(multiples.names)) * (side + 12)
    return Drawing("".join(body), width, lines * (side + 26))


def _diagram(diagram: Diagram) -> Drawing:
    (x0, x1, columns), (y0, y1, rows) = diagram.across, diagram.up
    width, height = 640, max(260, min(620, 30 * len(rows)))

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        return (x - x0) / (x1 - x0) * width, (y1 - y) / (y1 - y0) * height

    body = []
    for line in reversed(diagram.lines):
        path = "L".join("{:.1f} {:.1f}".format(*to_pixels(*point)) for point in line.points)
        hover = line.label
        if line.value is not None:
            hover += f": {line.value:.3g}"
        dashes = ' stroke-dasharray="5 5"' if line.weight < 0 else ""
        body.append(
            f'<path d="M{path}" fill="none" stroke="{of_kind(line.kind)}" stroke-linecap="round" '
            f'stroke-width="{thickness(line.weight):.1f}"{dashes}><title>{escape(hover)}</title></path>'
        )
    longest = max(_width(label) for _, label in columns)
    is_turned = longest * len(columns) > width
    for x, label in columns:
        x = to_pixels(x, 0)[0]
        if is_turned:
            body.append(_vertical_text(x + 4, height + 5, label, "end"))
        else:
            body.append(_text(x, height + 14, label, 'text-anchor="middle"'))
    body += [_text(-5, to_pixels(0, y)[1] + 4, label, 'text-anchor="end"') for y, label in rows]
    left = 26 + max(_width(label) for _, label in rows)
    bottom = height + 24 + (longest if is_turned else 10)
    body.append(_vertical_text(11 - left, height / 2, diagram.axes[0], "middle"))
    body.append(_text(width / 2, bottom - 3, diagram.axes[1], 'text-anchor="middle"'))
    plot = Drawing(Drawing("".join(body), 0, 0).at(left, 0), left + width + 20, bottom)
    return _column([plot, _legend(diagram.kinds)], 6)


def _legend(kinds: list[str]) -> Drawing:
    names = (_text(130 * k, 12, kind, f'fill="{of_kind(kind)}"') for k, kind in enumerate(kinds))
    return Drawing("".join(names), 130 * len(kinds), _LINE)


def _network(network: Network) -> Drawing:
    placed = graphviz.place(network)
    body = [_rounded(frame, f'fill="{BAND}"') for frame in placed.frames]
    body += [
        f'<path d="{path(line, "C")}" fill="none" stroke="{RULE}"/>' for line in placed.streams
    ]
    for curve in reversed(placed.curves):
        arrow, colour = curve.arrow, of_kind(curve.arrow.kind)
        dashes = ' stroke-dasharray="7 4"' if arrow.weight < 0 else ""
        body.append(
            f"<g><title>{escape(text.visible(arrow.label))}: {arrow.value:.3g}</title>"
            f'<path class="edge" d="{path(curve.points, "C")}" fill="none" stroke="{colour}" '
            f'stroke-width="{thickness(arrow.weight):.1f}"{dashes}/>'
            f'<path d="{path(curve.head, "L")}" fill="{colour}"/></g>'
        )
    for node, box in placed.boxes:
        border = f'stroke="{INK}" stroke-width="{2 if node.is_group else 0.7}"'
        body.append(_rounded(box, f'class="node" fill="{node.fill}" {border}'))
    outlined = f'text-anchor="middle" stroke="{PAPER}" stroke-width="3" paint-order="stroke"'
    body += [_text(x, y + 4, words, outlined) for (x, y), words in placed.texts]
    for (x, y), words in placed.node_texts():
        body.append(_text(x, y + 4, words, 'text-anchor="middle"'))
    kinds = placed.kinds
    if placed.has_unexplained_dashes:
        kinds.append("dashed: negative")
    return _column([Drawing("".join(body), placed.width, placed.height), _legend(kinds)], 6)


def path(points: list[Point], command: str) -> str:
    """Return the SVG path through points: "L" for straight lines, or "C" for Bézier curves."""
    start, *others = (f"{x:g} {y:g}" for x, y in points)
    return f"M{start}{command}{' '.join(others)}"


def _rounded(box: graphviz.Rectangle, attributes: str) -> str:
    x, y, width, height = box
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="5" {attributes}/>'


def _bars(bars: Bars) -> Drawing:
    labels = [text.clipped(label, 70) for label in bars.labels]
    left, top = max(map(_width, labels)) + 8, float(bars.values.abs().max()) or 1.0
    colours, body = Scale(-1.3, 1.3).colours(bars.values.sign()), []
    for k, (label, value) in enumerate(zip(labels, bars.values.tolist(), strict=True)):
        body.append(_text(0, _LINE * k + 13, label))
        body.append(_text(left + 60, _LINE * k + 13, f"{value:.3f}", 'text-anchor="end"'))
        body.append(_box(left + 68, _LINE * k + 3, 140 * abs(value) / top, 12, colours[k], label))
    return Drawing("".join(body), left + 210, _LINE * len(labels))
