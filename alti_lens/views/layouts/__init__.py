"""Turn a result or a batch into panels. Each kind of result has its layout in a module here."""

from dataclasses import replace
from typing import Any

from ...errors import AltiError, check_choice
from ...results.base import Result
from ...results.batch import Batch
from .. import scenes, text
from ..images import on_images
from ..network import Network, check_edges
from ..panels import FigureSpec, Panel
from . import alti, attribute, circuit, circuit_test, cite, compare, graph, logit, plus, qk, routes
from .common import Layout, caption, excerpt

Drawable = Result | Batch[Any]
_MOST_STATIC, _MOST_INTERACTIVE = 8, 100  # How many of a batch's results are drawn.
_LAYOUTS: dict[str, Layout[Any]] = {
    "alti": alti.LAYOUT,
    "alti_logit": logit.LAYOUT,
    "alti_plus": plus.LAYOUT,
    "attribution": attribute.LAYOUT,
    "circuit": circuit.LAYOUT,
    "circuit_test": circuit_test.LAYOUT,
    "citations": cite.LAYOUT,
    "comparison": compare.LAYOUT,
    "graph": graph.LAYOUT,
    "qk": qk.LAYOUT,
    "routes": routes.LAYOUT,
}
_WHY_EMPTY = {
    "graph": 'A difference of routes has no shares. Draw its "heads".',
    "heads": "It needs every head's score. Leave out edges=, or draw it before merge().",
    "layers": 'It kept no layers. Call al.alti without keep="rollout".',
    "positions": "Its method scores no positions. Call al.circuit with the default method.",
}


def static_figure(
    result: Drawable, view: str | None, brief: bool = False, edges: int | None = None
) -> FigureSpec:
    """Return a result's static figure.

    `brief` keeps only the first view that is not empty. `edges` is how many its graph draws.
    """
    if edges is not None:
        check_edges(edges)
    if isinstance(result, Batch):
        return _batch_figure(result, view, brief, edges)
    layout = _LAYOUTS[result._KIND]
    names = layout.views if view is None else [check_choice("view", view, layout.views)]
    panels: list[Panel] = []
    for name in names:
        panels += layout.views[name](result)
        if brief and panels:
            break
    if view is not None and not panels:
        raise AltiError(f"This result has no view {view!r}. {_WHY_EMPTY[view]}")
    panels = _with_edges(on_images(panels, [])[0], edges)
    return FigureSpec(panels, caption(result), layout.heading(result))


def _with_edges(panels: list[Panel], edges: int | None) -> list[Panel]:
    """Return the panels with their graph set to draw this many edges."""
    if edges is None:
        return panels
    if not any(isinstance(panel, Network) for panel in panels):
        raise AltiError("k= counts the edges of a graph, and this figure has none. Leave it out.")
    return [panel.with_edges(edges) if isinstance(panel, Network) else panel for panel in panels]


def _batch_figure(
    batch: Batch[Any], view: str | None, brief: bool, edges: int | None
) -> FigureSpec:
    batch._require_results()
    if len(batch) == 1:
        return static_figure(batch[0], view, brief, edges)
    specs = [static_figure(result, view, True, edges) for result in batch[:_MOST_STATIC]]
    panels: list[Panel] = []
    for k, spec in enumerate(specs):
        panels += [replace(panel, title=f"[{k}] {panel.title}") for panel in spec.panels]
    count = f"{len(batch)} results"
    if len(batch) > _MOST_STATIC:
        count = f"the first {_MOST_STATIC} of {count}"
    return FigureSpec(panels, f"{specs[0].caption} · {count}")


def scene(result: Drawable, view: str | None, room: int, edges: int | None = None) -> scenes.Scene:
    """Return the data of the interactive page. Its matrices may take `room` bytes."""
    if isinstance(result, Batch):
        return _batch_scene(result, view, room, edges)
    layout = _LAYOUTS[result._KIND]
    if layout.page:
        panels, links = on_images(*layout.page(result))
    else:
        panels, links = on_images(
            [*filter(scenes.can_draw, static_figure(result, None).panels)], []
        )
    if view is not None:
        still = static_figure(result, view).panels
        titles = {panel.title for panel in still}
        panels = [panel for panel in panels if panel.title in titles] or still
    return scenes.of_figure(
        FigureSpec(_with_edges(panels, edges), caption(result), layout.heading(result), links), room
    )


def _batch_scene(batch: Batch[Any], view: str | None, room: int, edges: int | None) -> scenes.Scene:
    if len(batch) == 1:
        return scene(batch[0], view, room, edges)
    results = batch[:_MOST_INTERACTIVE]
    row_scenes = [scene(result, view, room // len(results), edges) for result in results]
    names = [text.clipped(_row_name(result), 70) for result in results]
    return {"kind": "batch", "scenes": row_scenes, "names": names, "count": len(batch)}


def _row_name(result: Drawable) -> str:
    """Return a name that tells a result from the others of its batch."""
    if isinstance(result, Batch):
        return _row_name(result[0])
    answer = getattr(result, "answer", None)
    if answer:
        return f"{excerpt(result)[-48:]} \u2192 {answer}"
    return excerpt(result)


def title(result: Drawable) -> str:
    """Return a page's title, which is the question that the result answers."""
    if not isinstance(result, Batch):
        return text.visible(_LAYOUTS[result._KIND].heading(result).question)
    if len(result) == 1:
        return title(result[0])
    return f"{len(result)} results: {title(result[0])}"


def captions(result: Drawable) -> str:
    """Return the different captions of a batch's results, on one line."""
    if not isinstance(result, Batch):
        return caption(result)
    return " | ".join(dict.fromkeys(map(captions, result[:_MOST_INTERACTIVE])))
