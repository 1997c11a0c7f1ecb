"""Score heads and tokens for `al.compare`, by the methods that need no corrupted prompt.

The scores come from ALTI, Information Flow Routes and ALTI-Logit, which are in `methods/alti/`.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ...request.pairs import Pair
from ...request.questions import Question
from ...request.request import Request, in_order
from ..alti import logit, routes
from ..tokens import alti as alti_tokens
from ..tokens.attribution import without_constant_tokens
from .heads import HeadScores

_ROUTED_AT_ONCE = 64  # The most rows at once, since routes hold every head's whole pattern.
# For each live request, the questions that ALTI-Logit explained last, and their explanations.
_last_parts = WeakKeyDictionary[Request, tuple[list[Question], list[logit.Explained]]]()


def alti(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return each head's share of its layer's output at the prediction, and ALTI's token scores."""
    size = len(pairs) if request.keeps_user_batch else _ROUTED_AT_ONCE
    scores = []
    for start in range(0, len(pairs), size):
        chunk = pairs[start : start + size]
        asked = [pair.question for pair in chunk]
        rows = [question.row for question in asked]
        positions = [question.first_objective.pos for question in asked]
        graphs = routes.explain(request, rows, positions, threshold=0)
        shares = alti_tokens.shares(request, asked)
        for pair, graph, tokens in zip(chunk, graphs, shares, strict=True):
            queries = slice(None) if request.host.pools(request.place) else [graph.pos]
            heads = graph.attention[:, :, queries].sum(-1).mean(-1)
            heads[request.n_attention_layers :] = 0
            scores.append(HeadScores(heads, pair.by_group(tokens.values)))
    return scores


def alti_logit(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return each head's direct effect, and ALTI-Logit's scores."""
    return [
        HeadScores(explained.result.heads, pair.by_group(explained.result.scores))
        for pair, explained in zip(pairs, _explain_once(request, pairs), strict=True)
    ]


def direct_logit_attribution(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Return what each head's real output adds, and what the heads read from each token."""
    scores = []
    for pair, explained in zip(pairs, _explain_once(request, pairs), strict=True):
        tokens = without_constant_tokens(request, pair.question, explained.result.unrouted)
        scores.append(HeadScores(explained.by_output, pair.by_group(tokens)))
    return scores


def _explain_once(request: Request, pairs: Sequence[Pair]) -> list[logit.Explained]:
    """Return ALTI-Logit's parts. Two methods read them, so a request computes them once."""
    asked = [pair.question for pair in pairs]
    last_asked, parts = _last_parts.get(request, (None, []))
    if last_asked != asked:
        parts = in_order(dict(logit.explain_each(request, asked)))
        _last_parts[request] = asked, parts
    return parts
