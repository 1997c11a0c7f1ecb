"""What a result of `al.qk` shows."""

from ...results.qk import QKResult
from .. import text
from ..panels import Bars, Heading, Panel
from .common import Layout, excerpt, quoted, token_strip

_SHOWN = 8


def _heading(result: QKResult) -> Heading:
    names: dict[int | None, str] = dict(enumerate(map(quoted, text.labels(result._tokens))))
    names[None] = "different positions"
    path = f"from {names[result.dest]} to {names[result.src]}"
    if result.against is not None:
        path += f", and not to {names[result.against]}"
    question = f"Why does {result.head} attend {path}?"
    query = result._senders[int(result._query.argmax())]
    key = result._senders[int(result._key.argmax())]
    answer = "The scores differ by" if result._is_difference else "The score is"
    answer += f" {result.score:.2f}. {query} adds most to the query, and {key} to the key."
    return Heading(question, answer, excerpt(result), "attention score, before the softmax")


def _senders(result: QKResult) -> list[Panel]:
    sides = {"What wrote the query": result._query, "What wrote the key": result._key}
    return [Bars.largest(title, result._senders, parts, _SHOWN) for title, parts in sides.items()]


def _tokens(result: QKResult) -> list[Panel]:
    query = token_strip(result, "The query's parts, by input token", result.query_tokens, True)
    return [query, token_strip(result, "The key's parts, by input token", result.key_tokens, True)]


LAYOUT = Layout(_heading, {"senders": _senders, "tokens": _tokens})
