"""What a result of `al.cite` shows."""

from ...results.cite import Citations, Cited
from ...text.tokens import Tokens
from .. import images, text
from ..colours import Scale
from ..panels import Bars, Heading, Heatmap, Panel, SelectionLink, Strip
from .common import Layout, excerpt, quoted

_FOOTNOTES, _MINOR = 3, 0.1  # The most for a statement, and the least part of its best score.


def _heading(result: Citations) -> Heading:
    (best,) = result.top(1)
    subject = quoted(" ".join(result._statements))
    subject += "" if result.incorrect is None else f" over {quoted(result.incorrect)}"
    answer = f"Mostly on {quoted(best.source)}, with {best.score:.2f}"
    answer += "." if best.measured else ", an estimate."
    answer = answer if best.score > 0 else "On no source."
    is_loss = result.method.startswith(("removal", "delete"))
    unit = "log-probability lost" if is_loss else f"{result.method} score"
    question = f"What does the answer {subject} rest on?"
    return Heading(question, answer, result._asked or excerpt(result), unit)


def footnotes(result: Citations, statement: int) -> list[Cited]:
    """Give the few sources that a statement rests on most, without any minor ones."""
    ranked = result.top(_FOOTNOTES, statement)
    return [one for one in ranked if one.score > _MINOR * ranked[0].score > 0]


def _source_labels(result: Citations) -> list[str]:
    """Number the sources as footnotes, each with its file's name."""
    labels, is_measured = [], result.measured.all(0)
    for k, source in enumerate(result._sources):
        estimate = "" if is_measured[k] else " (estimate)"
        name = f" {result._names[k]}:" if result._names else ""
        labels.append(text.visible(f"[{k}]{estimate}{name} {' '.join(source.split())}"))
    return labels


def _sources(result: Citations) -> list[Panel]:
    lines = []
    for k, statement in enumerate(result._statements):
        cited = footnotes(result, k)
        lines.append(f"{statement} {''.join(f'[{one.position}]' for one in cited)}".strip())
    support = "Each statement's support: what it loses, for each token, without its sources."
    lost = f"What the answer loses without each source, by {result.method}."
    scale = Scale.of(result.support, True)
    return [
        Strip("Statements", Tokens.of_names(lines), result.support, scale, True, support),
        Bars("Sources", _source_labels(result), result.scores.sum(0), note=lost, is_ranked=True),
        *(picture for picture, _ in _maps(result)),
    ]


def _maps(result: Citations) -> list[images.Part]:
    """Give a map of each picture, with how much of each source goes into each cell."""
    if not result._source_of_token:
        return []
    to_tokens = result._to_tokens()
    parts = images.maps(result._tokens, result.scores.sum(0) @ to_tokens, True)
    return [(picture, to_tokens @ into) for picture, into in parts]


def _statements(result: Citations) -> list[Panel]:
    rows = [text.clipped(statement, 32) for statement in result._statements]
    columns = [text.clipped(label, 28) for label in _source_labels(result)]
    scale, axes = Scale.of(result.scores, True), ("statement", "source")
    return [Heatmap("By statement", result.scores, rows, columns, scale, axes)]


def _page(result: Citations) -> tuple[list[Panel], list[SelectionLink]]:
    statements, sources, *pictures = _sources(result)
    along, note = result._by_token.sum(1), "What each token loses, summed over the sources."
    words = Strip("Words of the answer", result._target, along, Scale.of(along, True), note=note)
    return [statements, *pictures, sources, words], [
        *(
            SelectionLink(text, picture, scores @ into, "What {} loses without each place")
            for picture, (_, into) in zip(pictures, _maps(result), strict=True)
            for text, scores in ((statements, result.scores), (words, result._by_token))
        ),
        SelectionLink(statements, sources, result.scores, "What {} loses without each source"),
        SelectionLink(words, sources, result._by_token, "What {} loses without each source"),
        SelectionLink(sources, words, result._by_token.T, "What each token loses without {}"),
    ]


LAYOUT = Layout(_heading, {"sources": _sources, "statements": _statements}, _page)
