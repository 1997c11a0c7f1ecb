"""Several explained logits as one: the parts of a prediction add, and those of two texts join."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from . import edits

_BY_TOKEN = ("scores", "by_layer", "direct")
_OTHERS = ("mlp", "patched", "embed", "bias", "logit", "_sink", "_constants", "from_answer")


def added(results: Sequence[Any], *, side_by_side: bool = False, **changes: Any) -> Any:
    """Add results on one input; or, `side_by_side`, on two."""
    first = results[0]

    def total(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(parts).sum(0)

    for name in (*_BY_TOKEN, *_OTHERS):
        if (parts := [getattr(result, name, None) for result in results])[0] is not None:
            joins = side_by_side and name in _BY_TOKEN
            changes[name] = torch.cat(parts, -1) if joins else total(parts)  # type: ignore[arg-type]
    if side_by_side:
        changes["_tokens"] = sum((result._tokens for result in results[1:]), first._tokens)
    return replace(first, edits=edits.combined([r.edits for r in results], total), **changes)


def of_entities(results: Sequence[Any]) -> Any:
    """Add a text's entities into one result, which is as sure as the least sure of them."""
    answer, chance = "; ".join(why.answer for why in results), min(w.probability for w in results)
    return added(results, answer=answer, probability=chance)
