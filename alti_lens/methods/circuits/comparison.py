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
    """Return a method's scores, with a first axis for the pairs.

    A method that scores only tokens gets NaN for the heads.
    """
    host = request.host
    choice.require_usable(host, method, "heads")
    if method.heads is None:
        request.require_one_row_under_hooks(len(pairs), f"{method.name} runs rows one by one")
        scores = attribution.score(request, [pair.question for pair in pairs], method)
        tokens = torch.stack(list(map(Pair.by_group, pairs, scores)))
        heads = tokens.new_full((len(pairs), host.n_layers, host.n_heads), torch.nan)
        return HeadScores(heads, tokens)
    # An answer of several tokens takes several runs, whose scores add up.
    if method.needs_answer:
        runs = [pair.runs(method.options.get("patching")) for pair in pairs]
    else:
        runs = [[pair] for pair in pairs]
    all_runs = [run for of_pair in runs for run in of_pair]
    by_run = iter(method.function("heads")(request, all_runs))
    by_pair = [_stacked(list(islice(by_run, len(of_pair)))) for of_pair in runs]
    return _stacked([HeadScores(heads.sum(0), tokens.sum(0)) for heads, tokens in by_pair])


def _stacked(rows: list[HeadScores]) -> HeadScores:
    """Stack several scores along a new first axis."""
    return HeadScores(
        heads=torch.stack([row.heads for row in rows]),
        tokens=torch.stack([row.tokens for row in rows]),
    )
