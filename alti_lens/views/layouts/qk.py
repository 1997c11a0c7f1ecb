"""What a result of `al.qk` shows."""

from dataclasses import replace

from ...results.qk import QKResult
from .. import text
from ..panels import Bars, Heading, Panel
from .common import (
    HEAD_NOTE,
    SIGN_NOTE,
    Layout,
    excerpt,
    figure,
    listed,
    named_inputs,
    quoted,
    token_strip,
)

_SHOWN = 8
_EXPLANATION = (
    "An attention score is a query times a key, before the softmax, so only the differences "
    "between one query's scores matter. It is split in two ways, each of which sums to it: by what "
    f"wrote the query, and by what wrote the key. {SIGN_NOTE} {HEAD_NOTE} The embedding is embed, "
    "and bias holds the constants."
)


def _heading(result: QKResult) -> Heading:
    labels = ((k, text.label_at(result._tokens, k)) for k in range(len(result._tokens)))
    names: dict[int | None, str] = {k: f"{quoted(label)} ({k})" for k, label in labels}
    names[None] = "different positions"
    path = f"from {names[result.dest]} to {names[result.src]}"
    answer = "The scores differ by" if result._is_difference else "The score is"
    answer += f" {figure(result.score)}."
    if result.against is not None:
        path += f", minus that to {names[result.against]}"
        if result.score and not result._is_difference:
            winner = result.src if result.score > 0 else result.against
            answer += f" So the head prefers {names[winner]}."
    answer += f" Its largest part in the query comes from {_largest(result.by_query)},"
    answer += f" and in the key from {_largest(result.by_key)}."
    question = f"What sets the attention score of {result.head} {path}?"
    return Heading(question, answer, "attention score", _EXPLANATION, named_inputs(excerpt(result)))


def _largest(parts: dict[str, float]) -> str:
    """Name the part of largest magnitude, with its value."""
    value = max(parts.values(), key=abs)
    return f"{listed([name for name in parts if parts[name] == value])} ({figure(value)})"


def _senders(result: QKResult) -> list[Panel]:
    sides = {"What wrote the query": result.by_query, "What wrote the key": result.by_key}
    return [
        replace(Bars.of_terms(title, parts), is_ranked=True, most=_SHOWN)
        for title, parts in sides.items()
    ]


def _tokens(result: QKResult) -> list[Panel]:
    note = "The same parts, traced back through the lower layers to the input tokens."
    sides = {
        "The query's parts, by input token": (result.query_tokens, result.by_query["bias"]),
        "The key's parts, by input token": (result.key_tokens, result.by_key["bias"]),
    }
    return [
        token_strip(result, title, parts, True, note, {"bias": bias})
        for title, (parts, bias) in sides.items()
    ]


LAYOUT = Layout(_heading, {"senders": _senders, "tokens": _tokens})
