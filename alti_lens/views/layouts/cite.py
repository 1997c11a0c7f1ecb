"""What a result of `al.cite` shows."""

from functools import partial

from jaxtyping import Float
from torch import Tensor

from ...results.cite import Citations, Cited
from ...text.tokens import Tokens
from .. import images, text
from ..colours import Scale
from ..panels import Bars, Heading, Heatmap, Panel, SelectionLink, Strip
from .common import Layout, Page, excerpt, figure, listed, named_inputs, quoted

_WITHOUT_ALL = "All but the question, together"


def _is_loss(result: Citations) -> bool:
    return result.method.startswith(("removal", "delete"))


def _heading(result: Citations) -> Heading:
    statements = " ".join(result.statements)
    subject = quoted(statements)
    if result.incorrect is not None:
        subject += f" over {quoted(result.incorrect)}"
    unit = f"{result.method} score"
    meaning = f"A source's score is what {result.method} gives its tokens for the answer."
    if _is_loss(result):
        unit = "log-probability lost"
        meaning = "A source's score is the log-probability that the answer loses without it."
    if result._is_difference:
        meaning += " Here each is one result's minus another's."
    explanation = (
        f"{meaning} Red is positive: the source supports the answer. Blue is negative: the source "
        "speaks against it. After each statement stand the sources that it rests on most."
    )
    given = named_inputs(excerpt(result), statements, result.incorrect)
    if result._asked and result._asked != given.get("Prompt"):
        given = {"Question": result._asked} | given
    return Heading(
        f"What does the answer {subject} rest on?", _finding(result), unit, explanation, given
    )


def _finding(result: Citations) -> str:
    """Name the source with the highest score, and the next one that is cited."""
    cited = result.footnotes()
    if not cited:
        return "No source has a positive score."
    tied = [one for one in cited if one.score == cited[0].score]
    sentence = f"The highest score comes from {_described(tied)}."
    if len(tied) < len(cited):
        sentence += f" Then comes {_described([cited[len(tied)]])}."
    return sentence


def _described(tied: list[Cited]) -> str:
    names = [one.source if one.position < 0 else quoted(one.source) for one in tied]
    words = f"{listed(names)}: {figure(tied[0].score)}"
    return words if all(one.measured for one in tied) else f"{words}, an estimate"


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
    for k, statement in enumerate(result.statements):
        marks = (one.name if one.position < 0 else one.position for one in result.footnotes(k))
        lines.append(f"{statement} {''.join(f'[{mark}]' for mark in marks)}".strip())
    values = result._support
    note = (
        "Each statement's support: the log-probability that it loses per token without its sources."
    )
    if values is None:
        values = result.scores.amax(1)
        note = "The score of each statement's top source. Its support needs question=."
    statements = Strip(
        "Statements", Tokens.of_names(lines), values, Scale.of(values, True), True, note
    )
    note = f"Each source's score, by {result.method}."
    if _is_loss(result):
        note += " They do not add up, since one source can stand in for another."
    others = {name: float(lost.sum()) for name, lost in _together(result).items()}
    labels, scores = _source_labels(result), result.scores.sum(0)
    return [
        statements,
        Bars("Sources", labels, scores, note=note, is_ranked=True, others=others),
        *(heatmap for heatmap, _ in _maps(result)),
        *_earlier_steps(result),
    ]


def _together(result: Citations) -> dict[str, Float[Tensor, " statement"]]:
    """Return the row for deleting all sources at once, if that was measured."""
    return {} if result.without_all is None else {_WITHOUT_ALL: result.without_all}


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
    return images.source_maps(result._tokens, result._source_of_token, result.scores.sum(0))


def _statements(result: Citations) -> list[Panel]:
    rows = [text.clipped(statement, 32) for statement in result._statements]
    columns = [text.clipped(label, 28) for label in _source_labels(result)]
    scale, axes = Scale.of(result.scores, True), ("statement", "source")
    return [Heatmap("By statement", result.scores, rows, columns, scale, axes)]


def _page(result: Citations) -> Page:
    """Link the statements and the answer's words to the sources and to any images."""
    statements, sources, *others = _sources(result)
    heatmaps = [panel for panel in others if isinstance(panel, Heatmap)]
    steps = [panel for panel in others if isinstance(panel, Bars)]
    by_token = result._by_token
    losses = by_token.sum(1)
    note = "Each token's scores, summed over the sources."
    words = Strip("Words of the answer", result._target, losses, Scale.of(losses, True), note=note)
    link = partial(SelectionLink, has_total=False)
    says = "Each source's score for {}"
    unsaid = {}
    if len(result._said) < len(by_token):  # A source's score leaves out any reasoning.
        unsaid["minus what is in no statement"] = result.scores.sum(0) - by_token.sum(0)
    links = [
        link(statements, sources, result.scores, says, others=_together(result)),
        link(words, sources, by_token, says),
        SelectionLink(sources, words, by_token.T, "The score of {} for each token", others=unsaid),
    ]
    for heatmap, (_, to_cells) in zip(heatmaps, _maps(result), strict=True):
        links.append(link(statements, heatmap, result.scores @ to_cells, says))
        links.append(link(words, heatmap, by_token @ to_cells, says))
    for bars in steps:
        links.append(link(statements, bars, _by_step(result), "What {} loses without each step"))
    return [statements, *heatmaps, sources, *steps, words], links


LAYOUT = Layout(_heading, {"sources": _sources, "statements": _statements}, _page)
