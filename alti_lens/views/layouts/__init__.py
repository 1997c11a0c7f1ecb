"""Turn a result or a batch into panels. Each kind of result has its layout in a module here."""

from dataclasses import replace
from typing import Any

import torch

from ...errors import AltiError, check_choice
from ...results.base import Result
from ...results.batch import Batch
from ...text.tokens import Tokens
from .. import scenes, text
from ..colours import Scale
from ..images import on_images
from ..network import Network, check_edges
from ..panels import FigureSpec, Heading, Panel, SelectionLink, Strip, spelled_out
from . import alti, attribute, circuit, circuit_test, cite, compare, graph, logit, plus, qk, routes
from .common import Layout, Page, caption, excerpt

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
    """Return a result's static figure, in which each sum has its rest and its total as bars.

    `brief` keeps only the first view that is not empty. `edges` is how many its graph draws.
    """
    if edges is not None:
        check_edges(edges)
    spec = _figure(result, view, brief, edges)
    return replace(spec, panels=[shown for panel in spec.panels for shown in spelled_out(panel)])


def _figure(result: Drawable, view: str | None, brief: bool, edges: int | None) -> FigureSpec:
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
    return FigureSpec(panels, caption(result), heading(result))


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
        return _figure(batch[0], view, brief, edges)
    if batch._is_one_answer:
        parts = batch.on_prompt()
        spec = _figure(parts.sum(), view, brief, edges)
        return spec if view or brief else replace(spec, panels=[_answer(batch), *spec.panels])
    specs = [_figure(result, view, True, edges) for result in batch[:_MOST_STATIC]]
    panels: list[Panel] = []
    for k, spec in enumerate(specs):
        panels += [replace(panel, title=f"[{k}] {panel.title}") for panel in spec.panels]
    count = f"{len(batch)} results"
    if len(batch) > _MOST_STATIC:
        count = f"the first {_MOST_STATIC} of {count}"
    return FigureSpec(panels, f"{specs[0].caption} · {count}")


def scene(result: Drawable, view: str | None, room: int, edges: int | None = None) -> scenes.Scene:
    """Return the data of the interactive page. Its matrices may take `room` bytes."""
    if isinstance(result, Batch) and not result._is_one_answer:
        return _batch_scene(result, view, room, edges)
    if isinstance(result, Batch):
        result, page = _answer_page(result)
    else:
        page = _page(result)
    panels, links = on_images(*page)
    if view is not None:
        still = _figure(result, view, False, None).panels
        titles = {panel.title for panel in still}
        panels = [panel for panel in panels if panel.title in titles] or still
    spec = FigureSpec(_with_edges(panels, edges), caption(result), heading(result), links)
    return scenes.of_figure(spec, room)


def _page(result: Result) -> Page:
    """Return the panels of a result's page, and the links between them."""
    layout = _LAYOUTS[result._KIND]
    if layout.page:
        return layout.page(result)
    panels = (panel for view in layout.views.values() for panel in view(result))
    return [*filter(scenes.can_draw, panels)], []


def _answer(batch: Batch[Any]) -> Strip:
    """Return the answer whose tokens a batch explains, coloured by what the prompt gives each."""
    parts, pieces = batch.on_prompt(), []
    scores, rest = parts.stack().sum(1), parts.sum().answer
    # The input lacks the last token, so it may end in a part of a character.
    for piece in batch[0]._tokens.pieces[1 - len(batch) :]:
        pieces.append(piece if rest.startswith(piece) else rest)
        rest = rest.removeprefix(pieces[-1])
    spelled, no = (*pieces, rest), (False,) * len(batch)
    tokens = Tokens((-1,) * len(batch), spelled, spelled, special=no, named=no)
    note = "The sum of the prompt's scores for each token of the answer."
    return Strip("Answer", tokens, scores, Scale.of(scores, True), note=note, has_total=True)


def _answer_page(batch: Batch[Any]) -> tuple[Result, Page]:
    """Return the sum over an answer's tokens, and its page, with that answer to select from."""
    parts, answer = batch.on_prompt(), _answer(batch)
    whole = parts.sum()
    (panels, own_links), links = _page(whole), []
    by_part: list[list[Any]] = [_page(part)[0] for part in parts]
    for panel, versions in zip(panels, zip(*by_part, strict=True), strict=True):
        matrix = torch.stack([version.values.flatten() for version in versions])
        others = {
            name: matrix.new_tensor([version.others[name] for version in versions])
            for name in getattr(panel, "others", ())
        }
        says = "For {} alone"
        links.append(
            SelectionLink(answer, panel, matrix, says, False, versions[0].has_total, others)
        )
        if isinstance(panel, Strip):
            links.append(SelectionLink(panel, answer, matrix.T, "The score of {} for each token"))
    # The answer's links come first, so that a long input has room for them.
    return whole, ([answer, *panels], [*links, *own_links])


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
        return _row_name(result.on_prompt().sum() if result._is_one_answer else result[0])
    answer = getattr(result, "answer", None)
    if answer:
        return f"{excerpt(result)[-48:]} \u2192 {answer}"
    return excerpt(result)


def heading(result: Result) -> Heading:
    """Return the question that a result answers, with its answer."""
    return _LAYOUTS[result._KIND].heading(_with_distinct_answers(result))


def _with_distinct_answers(result: Result) -> Result:
    """Spell out the spaces of two answers that differ in nothing else, since quotes drop them."""
    for names in (("answer", "incorrect"), ("_answer", "_incorrect")):
        first, second = (vars(result).get(name) for name in names)
        if first and second and first.split() == second.split():
            spelled: dict[str, Any] = {
                name: text.visible(words).replace(" ", "\u2423")
                for name, words in zip(names, (first, second), strict=True)
            }
            return replace(result, **spelled)
    return result


def title(result: Drawable) -> str:
    """Return a page's title, which is the question that the result answers."""
    if not isinstance(result, Batch):
        return text.visible(heading(result).question)
    if len(result) == 1:
        return title(result[0])
    if result._is_one_answer:
        return title(result.on_prompt().sum())
    return f"{len(result)} results: {title(result[0])}"


def captions(result: Drawable) -> str:
    """Return the different captions of a batch's results, on one line."""
    if not isinstance(result, Batch):
        return caption(result)
    return " | ".join(dict.fromkeys(map(captions, result[:_MOST_INTERACTIVE])))
