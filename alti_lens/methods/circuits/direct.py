"""The heads and tokens of `al.compare`, by the methods that need no corrupted prompt."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ...request.pairs import Pair
from ...request.questions import Question
from ...request.request import Request, in_order
from ..alti import logit, routes
from ..tokens import alti as alti_tokens
from ..tokens.attribution import without_constant_tokens
from .heads import HeadScores

_ROUTED_AT_ONCE = 64  # Rows, since routes hold every head's whole pattern.
_last_parts = WeakKeyDictionary[Request, tuple[list[Question], list[logit.Explained]]]()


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
    """Return each head's direct effect, and ALTI-Logit's scores."""
    both = zip(pairs, _explained(request, pairs), strict=True)
    return [HeadScores(one.result.heads, pair.by_group(one.result.scores)) for pair, one in both]


def direct_logit_attribution(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return what each head's real output adds, and what the heads read from each token."""
    found = []
    for pair, one in zip(pairs, _explained(request, pairs), strict=True):
        tokens = without_constant_tokens(request, pair.question, one.result.unrouted)
        found.append(HeadScores(one.by_output, pair.by_group(tokens)))
    return found


def _explained(request: Request, pairs: Sequence[Pair]) -> list[logit.Explained]:
    """Return ALTI-Logit's parts. Two methods read them, so a request computes them once."""
    asked = [pair.question for pair in pairs]
    known, parts = _last_parts.get(request, (None, []))
    if known != asked:
        parts = in_order(dict(logit.each(request, asked)))
        _last_parts[request] = asked, parts
    return parts
