"""What a result of `al.qk` shows."""

from ...results.qk import QKResult
from .. import text
from ..panels import Bars, Heading, Panel, Strip
from .common import Layout, excerpt, quoted, scale_for

_SHOWN = 8


def _heading(result: QKResult) -> Heading:
    names = [quoted(label) for label in text.labels(result._tokens)]
    rival = "" if result.against is None else f", and not to {names[result.against]}"
    question = (
        f"Why does {result.head} attend from {names[result.dest]} to {names[result.src]}{rival}?"
    )
    query, key = (result._senders[int(u.argmax())] for u in (result._query, result._key))
    answer = (
        f"The score is {result.score:.2f}. {query} adds most to the query, and {key} to the key."
    )
    return Heading(question, answer, excerpt(result), "attention score, before the softmax")


def _senders(result: QKResult) -> list[Panel]:
    sides = {"query": result._query, "key": result._key}
    return [
        Bars.largest(f"What wrote the {side}", result._senders, u, _SHOWN)
        for side, u in sides.items()
    ]


def _tokens(result: QKResult) -> list[Panel]:
    sides = {"query": result.query_tokens, "key": result.key_tokens}
    return [
        Strip(f"The {side}'s parts, by input token", result._tokens, u, scale_for(result, u, True))
        for side, u in sides.items()
    ]


LAYOUT = Layout(_heading, {"senders": _senders, "tokens": _tokens})
