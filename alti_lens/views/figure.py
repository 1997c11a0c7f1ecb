"""Draw panels as a matplotlib figure, for PDF and PNG, without touching pyplot or its settings."""

import base64
import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from . import dot, graphviz, svg, text
from .colours import BAND, INK, LEVELS, PAPER, RULE, Scale, ink, of_kind
from .network import Network
from .panels import Bars, Diagram, FigureSpec, Heatmap, Multiples, Panel, Point, Strip, thickness

try:
    from matplotlib import cm, colormaps, colors, font_manager, patches
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
    from matplotlib.image import imread
    from matplotlib.path import Path
except ImportError as error:
    raise AltiError(
        "Figures need matplotlib: pip install matplotlib. SVG and HTML do not need it."
    ) from error

_WIDTH = 7.5  # inches
_PIXELS_PER_INCH = 108  # of a network, whose text then has 8 points
_CHARACTERS = 92  # in a line of running text
_MULTIPLES_PER_ROW = 6
_FALLBACK_FONTS = ["Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei"]
_FALLBACK_FONTS += ["Arial Unicode MS"]


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw(
    spec: FigureSpec,
    ax: Axes | None = None,
    vmax: float | None = None,
    cmap: colors.Colormap | str | None = None,
) -> Figure:
    """Draw the panels one below another, in `ax` or in a new figure, and return the figure."""
    panels = [_restyled(panel, vmax, cmap) for panel in spec.panels if svg.can_draw(panel)]
    heights = [_height(panel) for panel in panels]
    if ax is None:
        size = max(map(_width, panels)), sum(heights)
        figure: Figure = NotebookFigure(figsize=size, layout="constrained")
        parts = figure.subfigures(len(panels), 1, height_ratios=heights, squeeze=False)[:, 0]
        all_axes = [part.subplots() for part in parts]
    elif isinstance(ax, Axes):
        figure = ax.figure.figure  # `ax.figure` may be a subfigure.
        all_axes = [ax] if len(panels) == 1 else _grid(ax, len(panels), 1)
    else:
        raise AltiError(f"ax= must be one matplotlib Axes, not a {type(ax).__name__}. Index it.")
    for axes, panel in zip(all_axes, panels, strict=True):
        title_characters = 84
        if ax is not None:
            title_characters = int(11 * axes.get_position().width * figure.get_figwidth())
        title = textwrap.fill(panel.title, max(20, title_characters))
        axes.set_title(title, loc="left", **style(9), weight="bold")
        _DRAW[type(panel)](axes, panel)
    return figure


def _restyled(panel: Panel, vmax: float | None, cmap: colors.Colormap | str | None) -> Panel:
    """Return a panel with the user's top of the scale and colour map."""
    if vmax is not None and not (isinstance(vmax, Real) and 0 < float(vmax) < math.inf):
        raise AltiError(f"vmax={vmax!r} must be a number above 0.")
    if not isinstance(panel, Strip | Heatmap | Multiples):
        return panel
    if isinstance(panel, Strip):
        panel = panel.by_character()
    scale = panel.scale
    if vmax is not None:
        is_clipped = bool(panel.values.abs().gt(vmax).any())
        scale = Scale.up_to(vmax, scale.low < 0, is_clipped)
    if cmap is not None:
        try:
            shades = colormaps.get_cmap(cmap)(numpy.linspace(0, 1, LEVELS))
        except (TypeError, ValueError):
            message = f"cmap={cmap!r} is no colour map of matplotlib. Try 'viridis'."
            raise AltiError(message) from None
        scale = replace(scale, own_palette=tuple(map(colors.to_hex, shades)))
    return replace(panel, scale=scale)


def _grid(axes: Axes, rows: int, columns: int) -> list[Axes]:
    """Hide `axes`, and return a grid of smaller axes in its place, row by row."""
    axes.axis("off")
    corners = ((j / columns, 1 - (i + 1) / rows) for i in range(rows) for j in range(columns))
    return [axes.inset_axes((*corner, 0.92 / columns, 0.78 / rows)) for corner in corners]


def style(size: float, family: str = "DejaVu Sans") -> dict[str, Any]:
    """Return the keyword arguments for matplotlib text.

    Tokens are never parsed as maths or TeX. CJK comes from whichever font the machine has.
    """
    installed = {font.name for font in font_manager.fontManager.ttflist}
    families = dict.fromkeys(
        [family, "DejaVu Sans", *(f for f in _FALLBACK_FONTS if f in installed)]
    )
    return {"parse_math": False, "usetex": False, "size": size, "family": list(families)}


def _width(panel: Panel) -> float:
    """Return a panel's width in inches. A large network widens the figure, to stay legible."""
    if isinstance(panel, Network):
        return max(_WIDTH, 0.2 + graphviz.place(panel).width / _PIXELS_PER_INCH)
    return _WIDTH


def _height(panel: Panel) -> float:
    """Return a panel's height in inches."""
    if isinstance(panel, Strip):
        return 0.85 + 0.24 * (svg.flow(panel, _CHARACTERS)[-1][1] + 1)
    if isinstance(panel, Multiples):
        return 0.4 + 1.3 * math.ceil(len(panel.names) / _MULTIPLES_PER_ROW)
    if isinstance(panel, Diagram):
        return 1.6 + min(5.5, 0.3 * len(panel.up[2]))
    if isinstance(panel, Network):
        return 0.7 + graphviz.place(panel).height / _PIXELS_PER_INCH
    if isinstance(panel, Bars):
        return 0.8 + 0.2 * len(panel.labels)
    assert isinstance(panel, Heatmap)
    if panel.background is not None:
        return 4.5
    return 0.9 + 0.065 * max(map(len, panel.columns)) + min(6, 0.2 * max(len(panel.rows), 4))


def _norm(scale: Scale) -> colors.Normalize:
    return colors.Normalize(scale.low, scale.high)


def _colour_map(scale: Scale) -> colors.Colormap:
    return colors.ListedColormap(list(scale.palette))


def _show_matrix(
    axes: Axes,
    values: Float[Tensor, "row column"],
    scale: Scale,
    pixels: int,
    aspect: Literal["auto", "equal"],
) -> None:
    rows, columns = values.shape
    axes.imshow(
        svg.shrunk(values, pixels, pixels).numpy(),
        cmap=_colour_map(scale),
        norm=_norm(scale),
        aspect=aspect,
        interpolation="none",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )


def _colour_bar(axes: Axes, scale: Scale, inset: Axes | None = None) -> None:
    """Draw a colour bar beside `axes`, or horizontally in `inset`. Arrows mark a clipped scale."""
    extend = "neither"
    if scale.clipped:
        extend = "both" if scale.low < 0 else "max"
    mappable = cm.ScalarMappable(_norm(scale), _colour_map(scale))
    if inset is None:
        bar = axes.figure.colorbar(mappable, extend=extend, ax=axes, fraction=0.03, pad=0.02)
    else:
        bar = axes.figure.colorbar(mappable, extend=extend, cax=inset, orientation="horizontal")
    bar.ax.tick_params(labelsize=7)


def _set_ticks(axis: Axis, ticks: Sequence[tuple[float, str]], rotation: int = 0) -> None:
    places, labels = zip(*ticks, strict=True)
    axis.set_ticks(places, labels, rotation=rotation, **style(8))


def _label_axes(axes: Axes, rows: list[str], columns: list[str], names: tuple[str, str]) -> None:
    rotation = 90 if max(map(len, columns)) > 2 or len(columns) > 40 else 0
    _set_ticks(axes.xaxis, svg.ticks(columns, 48), rotation)
    _set_ticks(axes.yaxis, svg.ticks(rows, 40))
    axes.set_ylabel(names[0], **style(8))
    axes.set_xlabel(names[1], **style(8))


def _strip(axes: Axes, strip: Strip) -> None:
    figure = axes.figure.figure
    characters: float = _CHARACTERS
    if not isinstance(figure, NotebookFigure):  # The user's own axes may have any width.
        inches = axes.get_position().width * figure.get_figwidth()
        characters = 12 * inches
    placed = svg.flow(strip, characters)
    lines = placed[-1][1] + 1
    axes.set(xlim=(0, characters), ylim=(lines + 1.1, 0))
    axes.axis("off")
    font = style(9, "DejaVu Sans Mono")
    colours = strip.scale.colours(strip.values)
    for (x, line, width, label), colour in zip(placed, colours, strict=True):
        axes.add_patch(patches.Rectangle((x, line), width - 0.1, 0.88, facecolor=colour))
        axes.text(
            x + width / 2, line + 0.46, label, color=ink(colour), ha="center", va="center", **font
        )
    inset = axes.inset_axes((2, lines + 0.3, 24, 0.35), transform=axes.transData)
    _colour_bar(axes, strip.scale, inset)


def _heatmap(axes: Axes, heatmap: Heatmap) -> None:
    _show_matrix(axes, heatmap.values, heatmap.scale, 512, "auto")
    image = heatmap.background
    if image:
        cells, (rows, columns) = axes.images[0], heatmap.values.shape
        if image.preview:
            pixels = imread(io.BytesIO(base64.b64decode(image.preview)), "jpeg")
            axes.imshow(pixels, extent=cells.get_extent(), zorder=-1)
        axes.set_aspect(image.height / image.width * columns / rows)
        cells.set_alpha(0.6)
        axes.set(xticks=[], yticks=[])
        _colour_bar(axes, heatmap.scale)
        return
    _label_axes(axes, heatmap.rows, heatmap.columns, heatmap.axes)
    if heatmap.divider:
        axes.axvline(heatmap.divider - 0.5, color="black", linewidth=1)
    for row, column, number, colour in heatmap.cell_numbers():
        axes.text(column, row, number, ha="center", va="center", color=colour, size=8)
    _colour_bar(axes, heatmap.scale)


def _multiples(axes: Axes, multiples: Multiples) -> None:
    grid = _grid(axes, math.ceil(len(multiples.names) / _MULTIPLES_PER_ROW), _MULTIPLES_PER_ROW)
    for small, name, values in zip(grid, multiples.names, multiples.values, strict=False):
        _show_matrix(small, values, multiples.scale, 128, "equal")
        small.set(xticks=[], yticks=[])
        small.set_title(name, **style(8))
    for small in grid[len(multiples.names) :]:
        small.remove()
    _colour_bar(axes, multiples.scale)


def _diagram(axes: Axes, diagram: Diagram) -> None:
    for kind in diagram.kinds:
        chosen = [line for line in reversed(diagram.lines) if line.kind == kind]
        widths = [0.6 * thickness(line.weight) for line in chosen]
        dashes = ["dashed" if line.weight < 0 else "solid" for line in chosen]
        collection = LineCollection(
            [line.points for line in chosen],
            colors=of_kind(kind),
            capstyle="round",
            linewidths=widths,
            linestyles=dashes,
        )
        axes.add_collection(collection)
        axes.plot([], [], color=of_kind(kind), label=kind)  # This only adds to the legend.
    axes.set(xlim=diagram.across[:2], ylim=diagram.up[:2])
    columns, rows = diagram.across[2], diagram.up[2]
    rotation = 90 if sum(len(label) for _, label in columns) > 70 else 0
    _set_ticks(axes.xaxis, columns, rotation)
    _set_ticks(axes.yaxis, rows)
    axes.set_ylabel(diagram.axes[0], **style(8))
    axes.set_xlabel(diagram.axes[1], **style(8))
    axes.legend(fontsize=8, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _network(axes: Axes, network: Network) -> None:
    placed = graphviz.place(network)
    axes.set(xlim=(0, placed.width), ylim=(placed.height, 0), aspect="equal")
    axes.axis("off")
    figure = axes.figure.figure
    points = 72 / _PIXELS_PER_INCH  # How many of them a pixel of the layout takes.
    if not isinstance(figure, NotebookFigure):  # The user's own axes may have any size.
        room = axes.get_window_extent()
        points = 72 / figure.dpi * min(room.width / placed.width, room.height / placed.height)

    def add_box(box: graphviz.Rectangle, **look: Any) -> None:
        rounded = patches.BoxStyle("round", pad=0, rounding_size=5)
        axes.add_patch(patches.FancyBboxPatch(box[:2], *box[2:], boxstyle=rounded, **look))

    def add_curve(controls: list[Point], width: float, **look: Any) -> None:
        path = Path(controls, [Path.MOVETO, *[Path.CURVE4] * (len(controls) - 1)])
        axes.add_patch(patches.PathPatch(path, fill=False, linewidth=points * width, **look))

    for frame in placed.frames:
        add_box(frame, facecolor=BAND, linewidth=0)
    for stream in placed.streams:
        add_curve(stream, 1, edgecolor=RULE)
    for curve in reversed(placed.curves):
        colour, weight = of_kind(curve.arrow.kind), curve.arrow.weight
        dashes = (0, (7 / thickness(weight), 4 / thickness(weight))) if weight < 0 else "solid"
        add_curve(curve.points, thickness(weight), edgecolor=colour, linestyle=dashes)
        axes.add_patch(patches.Polygon(curve.head, facecolor=colour, linewidth=0))
    for node, box in placed.boxes:
        border = points * (2 if node.is_group else 0.7)
        add_box(box, facecolor=node.fill, edgecolor=INK, linewidth=border)
    font = style(points * dot.FONT_SIZE, "DejaVu Sans Mono")
    card = {"facecolor": PAPER, "alpha": 0.8, "pad": 0, "linewidth": 0}
    for centre, words in placed.texts:  # A card keeps a word legible where an edge crosses it.
        axes.text(*centre, words, ha="center", va="center", bbox=card, **font)
    for centre, words in placed.node_texts():
        axes.text(*centre, words, ha="center", va="center", **font)
    for kind in placed.kinds:
        axes.plot([], [], color=of_kind(kind), label=kind)  # This only adds to the legend.
    if placed.has_unexplained_dashes:
        axes.plot([], [], color=INK, linestyle="dashed", label="negative")
    if placed.kinds:
        axes.legend(fontsize=8, frameon=False, ncols=5, loc="upper center", bbox_to_anchor=(0.5, 0))


def _bars(axes: Axes, bars: Bars) -> None:
    places = range(len(bars.labels))
    errors = None if bars.errors is None else bars.errors.numpy()
    colours = Scale(-1.3, 1.3).colours(bars.values.sign())
    axes.barh(places, bars.values.numpy(), xerr=errors, color=colours)
    axes.set_yticks(places, [text.clipped(label, 48) for label in bars.labels], **style(8))
    axes.tick_params(axis="x", labelsize=8)
    axes.invert_yaxis()


_DRAW: dict[type, Callable[..., None]] = {
    Strip: _strip,
    Heatmap: _heatmap,
    Multiples: _multiples,
    Diagram: _diagram,
    Network: _network,
    Bars: _bars,
}
