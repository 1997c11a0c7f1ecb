"""Turn a result or a batch into panels. Each kind of result has its layout in a module here."""

from dataclasses import replace
from typing import Any

from ...errors import AltiError, check_choice
from ...results.base import Result
from ...results.batch import Batch
from .. import scenes, text
from ..images import on_images
from ..panels import FigureSpec
from . import alti, attribute, circuit, circuit_test, cite, compare, logit, plus, qk, routes
from .common import Layout, caption, excerpt

Drawable = Result | Batch[Any]
_SHOWN, _STEPPED = 8, 100  # The most results of a batch in a still picture, and on a page.
_LAYOUTS: dict[str, Layout[Any]] = {
    "alti": alti.LAYOUT,
    "alti_logit": logit.LAYOUT,
    "alti_plus": plus.LAYOUT,
    "attribution": attribute.LAYOUT,
    "circuit": circuit.LAYOUT,
    "circuit_test": circuit_test.LAYOUT,
    "citations": cite.LAYOUT,
    "comparison": compare.LAYOUT,
    "qk": qk.LAYOUT,
    "routes": routes.LAYOUT,
}
_WHY_EMPTY = {
    "graph": 'A difference of routes has no shares. Draw its "heads".',
    "heads": "It needs every head's score. Leave out edges=, or draw it before merge().",
    "layers": 'It kept no layers. Call al.alti without keep="rollout".',
    "positions": "Its method scores no positions. Call al.circuit with the default method.",
}


def picture(result: Drawable, view: str | None, brief: bool = False) -> FigureSpec:
    """Describe the still picture. `brief` keeps to the first view that shows anything."""
    if isinstance(result, Batch):
        return _batch_picture(result, view, brief)
    layout = _LAYOUTS[result._KIND]
    names = layout.views if view is None else [check_choice("view", view, layout.views)]
    filled = filter(None, (layout.views[name](result) for name in names))
    panels = next(filled, []) if brief else [panel for some in filled for panel in some]
    if view is not None and not panels:
        raise AltiError(f"This result has no view {view!r}. {_WHY_EMPTY[view]}")
    return FigureSpec(on_images(panels, [])[0], caption(result), layout.heading(result))


def _batch_picture(batch: Batch[Any], view: str | None, brief: bool) -> FigureSpec:
    batch._require_results()
    if len(batch) == 1:
        return picture(batch[0], view, brief)
    each = [picture(result, view, brief=True) for result in batch[:_SHOWN]]
    panels = [
        replace(p, title=f"[{k}] {p.title}") for k, one in enumerate(each) for p in one.panels
    ]
    shown = f"the first {_SHOWN} of " if len(batch) > _SHOWN else ""
    return FigureSpec(panels, f"{each[0].caption} · {shown}{len(batch)} results")


def scene(result: Drawable, view: str | None, room: int) -> scenes.Scene:
    """Describe the interactive page. `room` is the bytes that its matrices may take."""
    if isinstance(result, Batch):
        return _batch_scene(result, view, room)
    layout = _LAYOUTS[result._KIND]
    if layout.page:
        panels, links = on_images(*layout.page(result))
    else:
        panels, links = on_images([*filter(scenes.can_draw, picture(result, None).panels)], [])
    if view is not None:
        still = picture(result, view).panels
        titles = {panel.title for panel in still}
        panels = [panel for panel in panels if panel.title in titles] or still
    return scenes.of_picture(
        FigureSpec(panels, caption(result), layout.heading(result), links), room
    )


def _batch_scene(batch: Batch[Any], view: str | None, room: int) -> scenes.Scene:
    if len(batch) == 1:
        return scene(batch[0], view, room)
    results = batch[:_STEPPED]
    each = [scene(result, view, room // len(results)) for result in results]
    names = [text.clipped(_row_name(result), 70) for result in results]
    return {"kind": "batch", "scenes": each, "names": names, "count": len(batch)}


def _row_name(result: Drawable) -> str:
    """Tell a result from the others of its batch."""
    if isinstance(result, Batch):
        return _row_name(result[0])
    answer = getattr(result, "answer", None)
    return f"{excerpt(result)[-48:]} \u2192 {answer}" if answer else excerpt(result)


def title(result: Drawable) -> str:
    if not isinstance(result, Batch):
        return text.visible(_LAYOUTS[result._KIND].heading(result).question)
    return title(result[0]) if len(result) == 1 else f"{len(result)} results: {title(result[0])}"


def captions(result: Drawable) -> str:
    """Return the different captions of a batch's results, on one line."""
    if not isinstance(result, Batch):
        return caption(result)
    return " | ".join(dict.fromkeys(map(captions, result[:_STEPPED])))
