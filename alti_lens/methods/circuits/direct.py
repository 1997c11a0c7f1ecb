"""The heads and tokens of `al.compare`, by the methods that need no corrupted prompt."""

from collections.abc import Sequence
from dataclasses import replace

from ...request.pairs import Pair
from ...request.request import Request, in_order
from ..alti import logit, routes
from ..tokens import alti as alti_tokens
from ..tokens.attribution import without_constant_tokens
from .heads import HeadScores

_ROUTED_AT_ONCE = 64  # Rows, since routes hold every head's whole pattern.


def alti(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return each head's share of its step at the prediction, and the rollout's row."""
    found, size = [], len(pairs) if request.as_given else _ROUTED_AT_ONCE
    for start in range(0, len(pairs), size):
        chunk = pairs[start : start + size]
        asked = [pair.question for pair in chunk]
        graphs = routes.explain(request, [q.row for q in asked], [q.goal.pos for q in asked], 0)
        shares = alti_tokens.shares(request, asked)
        for pair, graph, tokens in zip(chunk, graphs, shares, strict=True):
            read = slice(None) if request.host.pools(request.place) else [graph.pos]
            heads = graph.attention[:, :, read].sum(-1).mean(-1)
            heads[request.attended :] = 0
            found.append(HeadScores(heads, pair.by_group(tokens.values)))
    return found


def alti_logit(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    whys = logit.explain(request, [pair.question for pair in pairs])
    both = zip(pairs, whys, strict=True)
    return [HeadScores(why.heads, pair.by_group(why.scores)) for pair, why in both]


def direct_logit_attribution(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return what each head's real output adds, and what the heads read from each token."""
    found = {}
    for k, one in logit.each(replace(request, routes=False), [pair.question for pair in pairs]):
        tokens = without_constant_tokens(request, pairs[k].question, one.result.unrouted)
        found[k] = HeadScores(one.by_output, pairs[k].by_group(tokens))
    return in_order(found)
