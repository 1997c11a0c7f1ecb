"""The work behind the results' drawing methods. matplotlib is imported only for a figure."""

from typing import Any

import torch

from ..results.batch import Batch
from ..results.cite import Citations
from . import html, interactive, layouts, scenes, svg, text
from .layouts import Drawable
from .panels import Bars, FigureSpec


def to_html(result: Drawable, view: str | None, is_interactive: bool) -> html.Html:
    picture = layouts.picture(result, view)
    if not is_interactive or (view and not all(map(scenes.can_draw, picture.panels))):
        return html.draw(picture)
    return interactive.draw(layouts.scene(result, view, scenes.ROOM), html.draw(picture))


def to_page(result: Drawable) -> str:
    return html.page(to_html(result, None, True), layouts.title(result))


def to_svg(result: Drawable, view: str | None) -> str:
    return svg.draw(layouts.picture(result, view))


def plot(result: Drawable, view: str | None, ax: Any, vmax: float | None, cmap: Any) -> Any:
    from . import figure

    return figure.draw(layouts.picture(result, view, brief=ax is not None), ax, vmax, cmap)


def plot_intervals(batch: Batch[Any], name: str, k: int, ax: Any) -> Any:
    from . import figure

    table = batch.intervals(name)
    keys = [key for key in table if key not in ("score", "low", "high")]
    shown = table[["label"] if "label" in keys else keys].astype(str)
    labels = [" ".join(row) or name for row in shown.to_numpy()]
    means = torch.tensor(table.score.to_numpy(), device="cpu")
    errors = torch.tensor((table.high - table.score).to_numpy(), device="cpu")
    bars = Bars.largest(f"The mean of {name}, with 95% intervals", labels, means, k, errors)
    return figure.draw(FigureSpec([bars], layouts.captions(batch)), ax)


def list_citations(cited: Citations) -> str:
    lines = [f"Citations({cited.info.model!r}, {len(cited.sources)} sources, by {cited.method})"]
    for k, statement in enumerate(cited.statements):
        lines.append(f"{text.clipped(statement, 80)}  (support {cited.support[k]:.2f})")
        lines += [
            f"  {one.score:7.2f}{'' if one.measured else ' (estimate)'}  "
            f"[{text.visible(one.name)}] {text.clipped(one.source, 80)}"
            for one in cited.top(3, k)
        ]
    return "\n".join(lines)
