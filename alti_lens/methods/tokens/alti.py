"""ALTI and ALTI-Logit as methods of `al.attribute`.

Their steps and papers are in `methods/alti/shares.py` and `methods/alti/logit.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...equations.support import support_scores, support_terms
from ...errors import AltiError
from ...request.questions import Question
from ...request.request import Request, in_order
from ...results.grouping import zero_first
from ..alti import logit
from ..alti.shares import rolled_out
from .terms import Terms


def shares(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the row of ALTI's rollout at each explained position."""
    rollouts = rolled_out(request, [question.row for question in asked])
    if request.host.pools(request.place):
        return [Terms(matrix.mean(0)) for matrix in rollouts]
    terms = []
    for matrix, question in zip(rollouts, asked, strict=True):
        row = matrix[question.first_objective.pos].clone()
        if request.has_sink:
            row = zero_first(row)
        terms.append(Terms(row))
    return terms


def l2_shares(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the same as `shares`, with each part measured by its L2 norm."""
    return shares(replace(request, measure="l2_norm"), asked)


def routed(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return ALTI-Logit's scores."""
    return [Terms(result.scores) for result in logit.explain(request, asked)]


def unrouted(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return what the heads read from each position, without routing it to the input tokens."""
    results = logit.explain(replace(request, routes=False), asked)
    return [Terms(result.unrouted) for result in results]


def support(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the evidence for each objective, as `equations/support.py` defines it."""
    if request.host.pools(request.place):
        raise AltiError("This model pools its positions, so use alti-logit.")
    # Each objective is routed from its own position, so each needs a result of its own.
    unsummed = [replace(question, many=True) for question in asked]
    by_index = {}
    for k, explained in logit.explain_each(request, unsummed, with_layers=True):
        first, *others = (
            support_terms(
                result.direct.sum(1), result.mlp, result.embed, explained.layers, result.pos
            )
            for result in explained.result
        )
        by_index[k] = Terms(sum(others, first), support_scores)
    return in_order(by_index)
