"""ALTI and ALTI-Logit as methods of `al.attribute`."""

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
    rows = (matrix[q.goal.pos].clone() for matrix, q in zip(rollouts, asked, strict=True))
    return [Terms(zero_first(row) if request.has_sink else row) for row in rows]


def l2_shares(request: Request, asked: Sequence[Question]) -> list[Terms]:
    return shares(replace(request, measure="l2_norm"), asked)


def routed(request: Request, asked: Sequence[Question]) -> list[Terms]:
    return [Terms(why.scores) for why in logit.explain(request, asked)]


def unrouted(request: Request, asked: Sequence[Question]) -> list[Terms]:
    return [Terms(why.unrouted) for why in logit.explain(replace(request, routes=False), asked)]


def support(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the evidence for each objective, as `equations/support.py` defines it."""
    if request.host.pools(request.place):
        raise AltiError("This model pools its positions, so use alti-logit.")
    found, by_goal = {}, [replace(question, many=True) for question in asked]
    for k, one in logit.each(request, by_goal, with_layers=True):
        each = [
            support_terms(why.direct.sum(1), why.mlp, why.embed, one.layers, why.pos)
            for why in one.result
        ]
        found[k] = Terms(sum(each[1:], each[0]), support_scores)
    return in_order(found)
