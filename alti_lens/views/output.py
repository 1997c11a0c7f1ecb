"""The work behind the results' drawing methods. matplotlib is imported only for a figure."""

from typing import TYPE_CHECKING, Any

import torch

from ..errors import AltiError
from ..results.batch import Batch
from ..results.cite import Citations
from . import graphviz, html, interactive, layouts, scenes, svg, text
from .layouts import Drawable
from .network import Network
from .panels import Bars, FigureSpec

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure


def to_html(
    result: Drawable, view: str | None, is_interactive: bool, edges: int | None
) -> html.Html:
    """Return a result as HTML. A chosen view that the script cannot draw stays static."""
    spec = layouts.static_figure(result, view, edges=edges)
    if not is_interactive or (view and not all(map(scenes.can_draw, spec.panels))):
        return html.draw(spec)
    return interactive.draw(layouts.scene(result, view, scenes.ROOM, edges), html.draw(spec))


def to_page(result: Drawable, edges: int | None) -> str:
    """Return a result as an interactive HTML document."""
    return html.page(to_html(result, None, True, edges), layouts.title(result))


def to_svg(result: Drawable, view: str | None, edges: int | None) -> str:
    return svg.draw(layouts.static_figure(result, view, edges=edges))


def to_dot(result: Drawable, edges: int | None) -> str:
    """Return a result's graph in Graphviz's DOT language."""
    first, *others = layouts.static_figure(result, None, True, edges).panels
    if others or not isinstance(first, Network):
        raise AltiError(
            "A .dot file holds one graph, as al.circuit, al.routes and al.graph give for one "
            "input. Save this result as .safetensors, .html or .svg."
        )
    return graphviz.to_dot(first)


def plot(
    result: Drawable,
    view: str | None,
    ax: "Axes | None",
    vmax: float | None,
    cmap: "Colormap | str | None",
    edges: int | None,
) -> "Figure":
    from . import figure

    spec = layouts.static_figure(result, view, brief=ax is not None, edges=edges)
    return figure.draw(spec, ax, vmax, cmap)


def plot_intervals(batch: Batch[Any], name: str, k: int, ax: "Axes | None") -> "Figure":
    """Plot the `k` largest means of a batch's field `name`, with their 95% intervals."""
    from . import figure

    table = batch.intervals(name)
    keys = [key for key in table if key not in ("score", "low", "high")]
    if "label" in keys:
        keys = ["label"]
    labels = [" ".join(row) or name for row in table[keys].astype(str).to_numpy()]
    means = torch.tensor(table.score.to_numpy(), device="cpu")
    errors = torch.tensor((table.high - table.score).to_numpy(), device="cpu")
    bars = Bars.largest(f"The mean of {name}, with 95% intervals", labels, means, k, errors)
    return figure.draw(FigureSpec([bars], layouts.captions(batch)), ax)


def list_citations(cited: Citations) -> str:
    """Return plain text that lists each statement with its three best sources."""
    lines = [f"Citations({cited.info.model!r}, {len(cited.sources)} sources, by {cited.method})"]
    for k, statement in enumerate(cited.statements):
        lines.append(text.clipped(statement, 80))
        if cited._support is not None:
            lines[-1] += f"  (support {cited.support[k]:.2f})"
        for citation in cited.top(3, k):
            score = f"{citation.score:7.2f}"
            if not citation.measured:
                score += " (estimate)"
            source = text.clipped(citation.source, 80)
            lines.append(f"  {score}  [{text.visible(citation.name)}] {source}")
    return "\n".join(lines)
