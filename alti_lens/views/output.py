"""The work behind the results' drawing methods. matplotlib is imported only for a figure."""

from typing import TYPE_CHECKING, Any

import torch

from ..results.batch import Batch
from ..results.cite import Citations
from . import html, interactive, layouts, scenes, svg, text
from .layouts import Drawable
from .panels import Bars, FigureSpec

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure


def to_html(result: Drawable, view: str | None, is_interactive: bool) -> html.Html:
    """Return a result as HTML. A chosen view that the script cannot draw stays static."""
    spec = layouts.static_figure(result, view)
    if not is_interactive or (view and not all(map(scenes.can_draw, spec.panels))):
        return html.draw(spec)
    return interactive.draw(layouts.scene(result, view, scenes.ROOM), html.draw(spec))


def to_page(result: Drawable) -> str:
    """Return a result as an interactive HTML document."""
    return html.page(to_html(result, None, True), layouts.title(result))


def to_svg(result: Drawable, view: str | None) -> str:
    return svg.draw(layouts.static_figure(result, view))


def plot(
    result: Drawable,
    view: str | None,
    ax: "Axes | None",
    vmax: float | None,
    cmap: "Colormap | str | None",
) -> "Figure":
    from . import figure

    return figure.draw(layouts.static_figure(result, view, brief=ax is not None), ax, vmax, cmap)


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
