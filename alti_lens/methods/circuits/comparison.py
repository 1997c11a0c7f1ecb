"""Score the same heads and tokens by any method, for `al.compare`."""

from collections.abc import Sequence
from itertools import islice

import torch

from ...request.pairs import Pair
from ...request.request import Request
from .. import choice
from ..registry import Method
from ..tokens import attribution
from .heads import HeadScores


def score(request: Request, pairs: Sequence[Pair], method: Method) -> HeadScores:
    """Return a method's scores, with a first axis for the pairs. Heads that it lacks are NaN."""
    host = request.host
    choice.require_usable(host, method, "heads")
    if method.heads is None:
        request.require_one_row_under_hooks(len(pairs), f"{method.name} runs rows one by one")
        scores = attribution.score(request, [pair.question for pair in pairs], method)
        tokens = torch.stack([*map(Pair.by_group, pairs, scores)])
        heads = tokens.new_full((len(pairs), host.n_layers, host.n_heads), torch.nan)
        return HeadScores(heads, tokens)
    runs = [
        pair.runs(method.options.get("patching")) if method.needs_answer else [pair]
        for pair in pairs
    ]
    found = iter(method.function("heads")(request, [run for own in runs for run in own]))
    by_pair = [_stacked(list(islice(found, len(own)))) for own in runs]
    return _stacked([HeadScores(heads.sum(0), tokens.sum(0)) for heads, tokens in by_pair])


def _stacked(rows: list[HeadScores]) -> HeadScores:
    return HeadScores(*map(torch.stack, zip(*rows, strict=True)))
