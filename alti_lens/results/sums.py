"""Add up results of ALTI-Logit or `attribute`, for a prediction that is made of several logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from . import edits
from .base import Scored
from .logit import LogitResult

S = TypeVar("S", bound=Scored)

_BY_TOKEN = ("scores", "by_layer", "direct")
_TERMS = ("mlp", "patched", "embed", "bias", "_sink", "_constants", "from_answer")
_TOTALS = ("logit", "centred_logit")


def add_results(results: Sequence[S], *, side_by_side: bool = False, **changes: Any) -> S:
    """Return the sum of results on one input, with `changes` to its other fields.

    With `side_by_side`, the results are on different inputs, whose tokens are concatenated.
    """
    first = results[0]
    for name in (*_BY_TOKEN, *_TERMS, *_TOTALS):
        if getattr(first, name, None) is None:
            continue
        parts = [getattr(result, name) for result in results]
        if side_by_side and name in _BY_TOKEN:
            changes[name] = torch.cat(parts, -1)
        else:
            changes[name] = _total(parts)
    if side_by_side:
        changes["_tokens"] = sum((result._tokens for result in results[1:]), first._tokens)
    summed_edits = edits.combined([result.edits for result in results], _total)
    return replace(first, edits=summed_edits, **changes)


def _total(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(parts).sum(0)


def of_entities(results: Sequence[LogitResult]) -> LogitResult:
    """Add the results for a text's entities. The sum gets the lowest of their probabilities."""
    answer = "; ".join(result.answer for result in results)
    probabilities = [result.probability for result in results if result.probability is not None]
    return add_results(
        results, answer=answer, probability=min(probabilities, key=float, default=None)
    )
