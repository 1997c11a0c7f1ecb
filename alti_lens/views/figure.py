"""Panels as a matplotlib figure, for PDF and PNG. It leaves pyplot and its settings alone."""

import base64
import io
import math
import textwrap
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy

from ..errors import AltiError
from . import svg, text
from .colours import LEVELS, Scale, ink, of_kind
from .panels import Bars, Diagram, FigureSpec, Heatmap, Multiples, Panel, Strip

try:
    from matplotlib import cm, colormaps, colors, font_manager, patches
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.image import imread
except ImportError as error:
    raise AltiError(
        "Figures need matplotlib: pip install matplotlib. SVG and HTML do not need it."
    ) from error

_WIDTH, _CHARACTERS, _ACROSS = 7.5, 92, 6
_FALLBACKS = ["Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei"]
_FALLBACKS += ["Arial Unicode MS"]


class NotebookFigure(Figure):
    """Shows itself in a notebook, also where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def draw(
    picture: FigureSpec, ax: Any = None, vmax: float | None = None, cmap: Any = None
) -> Figure:
    panels = [_restyled(panel, vmax, cmap) for panel in picture.panels if svg.can_draw(panel)]
    heights = [_height(panel) for panel in panels]
    if ax is None:
        figure: Figure = NotebookFigure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), 1, height_ratios=heights, squeeze=False)[:, 0]
        places = [part.subplots() for part in parts]
    elif isinstance(ax, Axes):
        figure, places = ax.figure.figure, [ax] if len(panels) == 1 else _grid(ax, len(panels), 1)
    else:
        raise AltiError(f"ax= must be one matplotlib Axes, not a {type(ax).__name__}. Index it.")
    for axes, panel in zip(places, panels, strict=True):
        room = 11 * axes.get_position().width * figure.get_figwidth() if ax else 84
        title = textwrap.fill(panel.title, max(20, int(room)))
        axes.set_title(title, loc="left", **style(9), weight="bold")
        _DRAW[type(panel)](axes, panel)
    return figure


def _restyled(panel: Panel, vmax: float | None, cmap: Any) -> Panel:
    if vmax is not None and not (isinstance(vmax, Real) and 0 < float(vmax) < math.inf):
        raise AltiError(f"vmax={vmax!r} must be a number above 0.")
    if not isinstance(panel, Strip | Heatmap | Multiples):
        return panel
    panel = panel.by_character() if isinstance(panel, Strip) else panel
    scale = panel.scale
    if vmax is not None:
        is_clipped = bool(panel.values.abs().gt(vmax).any())
        scale = Scale(-vmax if scale.low < 0 else 0.0, vmax, is_clipped)
    if cmap is not None:
        try:
            shades = colormaps.get_cmap(cmap)(numpy.linspace(0, 1, LEVELS))
        except (TypeError, ValueError):
            message = f"cmap={cmap!r} is no colour map of matplotlib. Try 'viridis'."
            raise AltiError(message) from None
        scale = replace(scale, own_palette=tuple(map(colors.to_hex, shades)))
    return replace(panel, scale=scale)


def _grid(axes: Any, rows: int, columns: int) -> list[Any]:
    """Put smaller axes in the place of these."""
    axes.axis("off")
    corners = ((j / columns, 1 - (i + 1) / rows) for i in range(rows) for j in range(columns))
    return [axes.inset_axes((*corner, 0.92 / columns, 0.78 / rows)) for corner in corners]


def style(size: float, family: str = "DejaVu Sans") -> dict[str, Any]:
    """Set matplotlib's style.

    Tokens are never maths or TeX. CJK comes from whichever font the machine has.
    """
    installed = {font.name for font in font_manager.fontManager.ttflist}
    families = dict.fromkeys([family, "DejaVu Sans", *(f for f in _FALLBACKS if f in installed)])
    return {"parse_math": False, "usetex": False, "size": size, "family": list(families)}


def _height(panel: Panel) -> float:
    if isinstance(panel, Strip):
        return 0.85 + 0.24 * (svg.flow(panel, _CHARACTERS)[-1][1] + 1)
    if isinstance(panel, Multiples):
        return 0.4 + 1.3 * -(-len(panel.names) // _ACROSS)
    if isinstance(panel, Diagram):
        return 1.6 + min(5.5, 0.3 * len(panel.up[2]))
    if isinstance(panel, Bars):
        return 0.8 + 0.2 * len(panel.labels)
    assert isinstance(panel, Heatmap)
    if panel.background is not None:
        return 4.5
    return 0.9 + 0.065 * max(map(len, panel.columns)) + min(6, 0.2 * max(len(panel.rows), 4))


def _mappable(scale: Scale) -> Any:
    norm = colors.Normalize(scale.low, scale.high)
    return cm.ScalarMappable(norm, colors.ListedColormap(list(scale.palette)))


def _image(axes: Any, values: Any, scale: Scale, pixels: int, aspect: str) -> None:
    mappable, (rows, columns) = _mappable(scale), values.shape
    axes.imshow(
        svg.shrunk(values, pixels, pixels).numpy(),
        cmap=mappable.cmap,
        norm=mappable.norm,
        aspect=aspect,
        interpolation="none",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )


def _bar(axes: Any, scale: Scale, **place: Any) -> None:
    extend = "neither" if not scale.clipped else "both" if scale.low < 0 else "max"
    place = place or {"ax": axes, "fraction": 0.03, "pad": 0.02}
    axes.figure.colorbar(_mappable(scale), extend=extend, **place).ax.tick_params(labelsize=7)


def _label(axes: Any, rows: list[str], columns: list[str], names: tuple[str, str]) -> None:
    turned = 90 if max(map(len, columns)) > 2 or len(columns) > 40 else 0
    axes.set_xticks(*zip(*svg.ticks(columns, 48), strict=True), rotation=turned, **style(8))
    axes.set_yticks(*zip(*svg.ticks(rows, 40), strict=True), **style(8))
    axes.set_ylabel(names[0], **style(8))
    axes.set_xlabel(names[1], **style(8))


def _strip(axes: Any, strip: Strip) -> None:
    inches = axes.get_position().width * axes.figure.figure.get_figwidth()
    characters = _CHARACTERS if isinstance(axes.figure.figure, NotebookFigure) else 12 * inches
    placed = svg.flow(strip, characters)
    lines = placed[-1][1] + 1
    axes.set(xlim=(0, characters), ylim=(lines + 1.1, 0))
    axes.axis("off")
    font = style(9, "DejaVu Sans Mono") | {"ha": "center", "va": "center"}
    colours = strip.scale.colours(strip.values)
    for (x, line, width, label), colour in zip(placed, colours, strict=True):
        axes.add_patch(patches.Rectangle((x, line), width - 0.1, 0.88, facecolor=colour))
        axes.text(x + width / 2, line + 0.46, label, color=ink(colour), **font)
    place = axes.inset_axes((2, lines + 0.3, 24, 0.35), transform=axes.transData)
    _bar(axes, strip.scale, cax=place, orientation="horizontal")


def _heatmap(axes: Any, heatmap: Heatmap) -> None:
    _image(axes, heatmap.values, heatmap.scale, 512, "auto")
    if image := heatmap.background:
        cells, (rows, columns) = axes.images[0], heatmap.values.shape
        if image.preview:
            pixels = imread(io.BytesIO(base64.b64decode(image.preview)), "jpeg")
            axes.imshow(pixels, extent=cells.get_extent(), zorder=-1)
        axes.set_aspect(image.height / image.width * columns / rows)
        cells.set_alpha(0.6)
        axes.set(xticks=[], yticks=[])
        return _bar(axes, heatmap.scale)
    _label(axes, heatmap.rows, heatmap.columns, heatmap.axes)
    if heatmap.divider:
        axes.axvline(heatmap.divider - 0.5, color="black", linewidth=1)
    for i, line in enumerate(heatmap.values if heatmap.numbers else ()):
        for j, colour in enumerate(heatmap.scale.colours(line)):
            axes.text(j, i, f"{line[j]:.2f}", ha="center", va="center", color=ink(colour), size=8)
    _bar(axes, heatmap.scale)


def _multiples(axes: Any, multiples: Multiples) -> None:
    grid = _grid(axes, -(-len(multiples.names) // _ACROSS), _ACROSS)
    for small, name, values in zip(grid, multiples.names, multiples.values, strict=False):
        _image(small, values, multiples.scale, 128, "equal")
        small.set(xticks=[], yticks=[])
        small.set_title(name, **style(8))
    for small in grid[len(multiples.names) :]:
        small.remove()
    _bar(axes, multiples.scale)


def _diagram(axes: Any, diagram: Diagram) -> None:
    lines = diagram.lines[: diagram.shown]
    for kind in diagram.kinds:
        chosen = [line for line in reversed(lines) if line.kind == kind]
        look: Any = {
            "linewidths": [0.6 * svg.thickness(line) for line in chosen] or [1],
            "linestyles": ["dashed" if line.weight < 0 else "solid" for line in chosen] or "solid",
        }
        paths = [line.points for line in chosen]
        axes.add_collection(LineCollection(paths, colors=of_kind(kind), capstyle="round", **look))
        axes.plot([], [], color=of_kind(kind), label=kind)
    card = {"facecolor": "white", "edgecolor": "#b0b0b0", "pad": 1, "linewidth": 0.4}
    for at, name in diagram.names():
        axes.text(*at, name, ha="center", va="center", bbox=card, **style(6))
    axes.set(xlim=diagram.across[:2], ylim=diagram.up[:2])
    columns, rows = diagram.across[2], diagram.up[2]
    turned = 90 if sum(len(label) for _, label in columns) > 70 else 0
    axes.set_xticks(*zip(*columns, strict=True), rotation=turned, **style(8))
    axes.set_yticks(*zip(*rows, strict=True), **style(8))
    axes.set_ylabel(diagram.axes[0], **style(8))
    axes.set_xlabel(diagram.axes[1], **style(8))
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _bars(axes: Any, bars: Bars) -> None:
    places, errors = range(len(bars.labels)), None if bars.errors is None else bars.errors.numpy()
    colours = Scale(-1.3, 1.3).colours(bars.values.sign())
    axes.barh(places, bars.values.numpy(), xerr=errors, color=colours)
    axes.set_yticks(places, [text.clipped(label, 48) for label in bars.labels], **style(8))
    axes.tick_params(axis="x", labelsize=8)
    axes.invert_yaxis()


_DRAW: dict[type, Any] = {
    Strip: _strip,
    Heatmap: _heatmap,
    Multiples: _multiples,
    Diagram: _diagram,
    Bars: _bars,
}
