"""Panels as a matplotlib figure, for PDF and PNG. It leaves pyplot and its settings alone."""

import io
from typing import Any

from ..errors import AltiError
from . import svg
from .colours import EDGES, Scale, ink
from .panels import Graph, Heatmap, Multiples, Panel, Picture, Strip

try:
    from matplotlib import cm, colors, font_manager, patches
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure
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


def draw(picture: Picture) -> Figure:
    if not (panels := picture.panels):
        raise AltiError('This result has no layers. Call al.alti without keep="rollout".')
    heights = [_height(panel) for panel in panels]
    figure = NotebookFigure(figsize=(_WIDTH, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(panels), 1, height_ratios=heights, squeeze=False)[:, 0]
    for part, panel in zip(parts, panels, strict=True):
        part.suptitle(panel.title, x=0.01, ha="left", **style(9), weight="bold")
        _DRAW[type(panel)](part, panel)
    return figure


def style(size: float, family: str = "DejaVu Sans") -> dict[str, Any]:
    """Tokens are never maths or TeX. CJK comes from whichever font the machine has."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    families = dict.fromkeys([family, "DejaVu Sans", *(f for f in _FALLBACKS if f in installed)])
    return {"parse_math": False, "usetex": False, "size": size, "family": list(families)}


def _height(panel: Panel) -> float:
    if isinstance(panel, Strip):
        return 0.85 + 0.24 * (svg.flow(panel, _CHARACTERS)[-1][1] + 1)
    if isinstance(panel, Multiples):
        return 0.4 + 1.3 * -(-len(panel.names) // _ACROSS)
    rows = 1.6 * panel.layers if isinstance(panel, Graph) else len(panel.rows)
    return 0.9 + 0.065 * max(map(len, panel.columns)) + min(6, 0.2 * max(rows, 4))


def _mappable(scale: Scale) -> Any:
    return cm.ScalarMappable(
        colors.Normalize(scale.low, scale.high), colors.ListedColormap(scale.palette)
    )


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


def _bar(part: Any, axes: Any, scale: Scale) -> None:
    part.colorbar(_mappable(scale), ax=axes, fraction=0.03, pad=0.02).ax.tick_params(labelsize=7)


def _label(axes: Any, rows: list[str], columns: list[str], names: tuple[str, str]) -> None:
    turned = 90 if max(map(len, columns)) > 2 or len(columns) > 40 else 0
    axes.set_xticks(*zip(*svg.ticks(columns, 48), strict=True), rotation=turned, **style(8))
    axes.set_yticks(*zip(*svg.ticks(rows, 40), strict=True), **style(8))
    axes.set_ylabel(names[0], **style(8))
    axes.set_xlabel(names[1], **style(8))


def _strip(part: Any, strip: Strip) -> None:
    placed = svg.flow(strip, _CHARACTERS)
    lines = placed[-1][1] + 1
    axes = part.subplots()
    axes.set(xlim=(0, _CHARACTERS), ylim=(lines + 1.1, 0))
    axes.axis("off")
    font = style(9, "DejaVu Sans Mono")
    for (x, line, width, label), colour in zip(
        placed, strip.scale.colours(strip.values), strict=True
    ):
        axes.add_patch(patches.Rectangle((x, line), width - 0.1, 0.88, facecolor=colour))
        axes.text(
            x + width / 2, line + 0.46, label, ha="center", va="center", color=ink(colour), **font
        )
    place = axes.inset_axes((2, lines + 0.3, 24, 0.35), transform=axes.transData)
    part.colorbar(_mappable(strip.scale), cax=place, orientation="horizontal")
    place.tick_params(labelsize=7)


def _heatmap(part: Any, heatmap: Heatmap) -> None:
    axes = part.subplots()
    _image(axes, heatmap.values, heatmap.scale, 512, "auto")
    _label(axes, heatmap.rows, heatmap.columns, heatmap.axes)
    if heatmap.divider:
        axes.axvline(heatmap.divider - 0.5, color="black", linewidth=1)
    for i, line in enumerate(heatmap.values if heatmap.numbers else ()):
        for j, colour in enumerate(heatmap.scale.colours(line)):
            axes.text(j, i, f"{line[j]:.2f}", ha="center", va="center", color=ink(colour), size=8)
    _bar(part, axes, heatmap.scale)


def _multiples(part: Any, multiples: Multiples) -> None:
    grid = part.subplots(-(-len(multiples.names) // _ACROSS), _ACROSS, squeeze=False)
    for axes, name, values in zip(grid.flat, multiples.names, multiples.values, strict=False):
        _image(axes, values, multiples.scale, 128, "equal")
        axes.set(xticks=[], yticks=[])
        axes.set_title(name, **style(8))
    for axes in grid.flat[len(multiples.names) :]:
        axes.axis("off")
    _bar(part, grid, multiples.scale)


def _graph(part: Any, graph: Graph) -> None:
    axes, edges = part.subplots(), svg.strongest(graph)
    for kind, colour in reversed(EDGES.items()):
        chosen = [edge for edge in edges if edge.kind == kind]
        lines = [[(x, y - 0.5) for x, y in map(graph.place, edge[:2])] for edge in chosen]
        widths = [0.75 * svg.thickness(kind, edge.weight) for edge in chosen] or [1]
        axes.add_collection(LineCollection(lines, colors=colour, linewidths=widths, label=kind))
    axes.set(xlim=(-0.5, len(graph.columns) - 0.5), ylim=(-0.6, graph.layers - 0.4))
    _label(axes, [str(k) for k in range(graph.layers)], graph.columns, ("layer", "token"))
    axes.legend(fontsize=8, frameon=False, loc="upper left")


_DRAW: dict[type, Any] = {Strip: _strip, Heatmap: _heatmap, Multiples: _multiples, Graph: _graph}
