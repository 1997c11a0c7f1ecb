"""What a result of `al.cite` shows."""

from jaxtyping import Float
from torch import Tensor

from ...results.cite import Citations, Cited
from ...text.tokens import Tokens
from .. import images, text
from ..colours import Scale
from ..panels import Bars, Heading, Heatmap, Panel, SelectionLink, Strip
from .common import Layout, excerpt, quoted

_FOOTNOTES = 3  # The most sources that are cited for a statement.
_MINOR = 0.1  # A cited source must score more than this fraction of the statement's best.


def _heading(result: Citations) -> Heading:
    (best,) = result.top(1)
    subject = quoted(" ".join(result._statements))
    if result.incorrect is not None:
        subject += f" over {quoted(result.incorrect)}"
    answer = "On no source."
    if best.score > 0:
        answer = f"Mostly on {quoted(best.source)}, with {best.score:.2f}"
        answer += "." if best.measured else ", an estimate."
    is_loss = result.method.startswith(("removal", "delete"))
    unit = "log-probability lost" if is_loss else f"{result.method} score"
    question = f"What does the answer {subject} rest on?"
    return Heading(question, answer, result._asked or excerpt(result), unit)


def footnotes(result: Citations, statement: int) -> list[Cited]:
    """Return the few sources that a statement rests on most, without any minor ones."""
    ranked = result.top(_FOOTNOTES, statement)
    return [cited for cited in ranked if cited.score > _MINOR * ranked[0].score > 0]


def _source_labels(result: Citations) -> list[str]:
    """Number the sources as footnotes, each with its file's name."""
    labels, is_measured = [], result.measured.all(0)
    for k, source in enumerate(result._sources):
        label = f"[{k}]"
        if not is_measured[k]:
            label += " (estimate)"
        if result._names:
            label += f" {result._names[k]}:"
        labels.append(text.visible(f"{label} {' '.join(source.split())}"))
    return labels


def _sources(result: Citations) -> list[Panel]:
    lines = []
    for k, statement in enumerate(result._statements):
        marks = "".join(f"[{cited.position}]" for cited in footnotes(result, k))
        lines.append(f"{statement} {marks}".strip())
    values = result._support
    note = "Each statement's support: what it loses, for each token, without its sources."
    if values is None:
        values = result.scores.amax(1)
        note = "The score of each statement's top source. Its support needs question=."
    lost = f"What the answer loses without each source, by {result.method}."
    scale = Scale.of(values, True)
    return [
        Strip("Statements", Tokens.of_names(lines), values, scale, True, note),
        Bars("Sources", _source_labels(result), result.scores.sum(0), note=lost, is_ranked=True),
        *(heatmap for heatmap, _ in _maps(result)),
        *_earlier_steps(result),
    ]


def _earlier_steps(result: Citations) -> list[Bars]:
    """Return bars of what the statements lose without each earlier step, if there is one."""
    if result.between is None or len(result.steps) < 2:
        return []
    labels = [
        text.visible(f"({k}) {' '.join(step.split())}") for k, step in enumerate(result.steps[:-1])
    ]
    note = "What the later statements lose without each sentence of the answer or its reasoning."
    return [Bars("Earlier steps", labels, _by_step(result).sum(0), note=note, is_ranked=True)]


def _by_step(result: Citations) -> Float[Tensor, "statement earlier"]:
    assert result.between is not None
    return result.between[len(result._reasoning) :, :-1]


def _maps(result: Citations) -> list[images.Part]:
    """Return a heatmap of each image, with the matrix that maps source scores to its cells."""
    if not result._source_of_token:
        return []
    to_tokens = result._to_tokens()
    parts = images.maps(result._tokens, result.scores.sum(0) @ to_tokens, True)
    return [(heatmap, to_tokens @ to_cells) for heatmap, to_cells in parts]


def _statements(result: Citations) -> list[Panel]:
    rows = [text.clipped(statement, 32) for statement in result._statements]
    columns = [text.clipped(label, 28) for label in _source_labels(result)]
    scale, axes = Scale.of(result.scores, True), ("statement", "source")
    return [Heatmap("By statement", result.scores, rows, columns, scale, axes)]


def _page(result: Citations) -> tuple[list[Panel], list[SelectionLink]]:
    """Link the statements and the answer's words to the sources and to any images."""
    statements, sources, *others = _sources(result)
    heatmaps = [panel for panel in others if isinstance(panel, Heatmap)]
    steps = [panel for panel in others if isinstance(panel, Bars)]
    by_token = result._by_token
    losses = by_token.sum(1)
    note = "What each token loses, summed over the sources."
    words = Strip("Words of the answer", result._target, losses, Scale.of(losses, True), note=note)
    links = []
    for heatmap, (_, to_cells) in zip(heatmaps, _maps(result), strict=True):
        says = "What {} loses without each place"
        links.append(SelectionLink(statements, heatmap, result.scores @ to_cells, says))
        links.append(SelectionLink(words, heatmap, by_token @ to_cells, says))
    links += [
        SelectionLink(statements, sources, result.scores, "What {} loses without each source"),
        SelectionLink(words, sources, by_token, "What {} loses without each source"),
        SelectionLink(sources, words, by_token.T, "What each token loses without {}"),
    ]
    for bars in steps:
        says = "What {} loses without each earlier step"
        links.append(SelectionLink(statements, bars, _by_step(result), says))
    return [statements, *heatmaps, sources, *steps, words], links


LAYOUT = Layout(_heading, {"sources": _sources, "statements": _statements}, _page)
