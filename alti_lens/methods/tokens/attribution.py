"""Run any method that scores tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...equations.support import support
from ...errors import AltiError
from ...host.adapters.base import Host
from ...kernels.reduction import Measure
from ...request import questions, readings
from ...request.questions import Question
from ...request.request import Request, in_order
from ...results import Attribution, Batch, sums
from ...results.grouping import zero_first
from ..alti import logit, shares
from ..baselines import BASELINES, Method

# A name, or function(model, ids, answer_id, incorrect_id) that gives a score for each id.
Chosen = str | Callable[[Any, Tensor, int, int | None], Any]


def require_usable(request: Request, method: Chosen) -> None:
    if request.host.kind == "encoder-decoder" and (
        callable(method) or not METHODS[method].translates
    ):
        usable = ", ".join(label for label, known in METHODS.items() if known.translates)
        raise AltiError(f"For an encoder-decoder, the methods are {usable}. Or use al.alti_plus.")


def explain(request: Request, asked: Sequence[Question], method: Chosen) -> list[Any]:
    """Give an `Attribution` for each question, or a `Batch` for one with many goals."""
    halves = [[question, *filter(None, [question.second])] for question in asked]
    each = [Question(q.row, [goal], q.source) for line in halves for q in line for goal in q.goals]
    if callable(method) or METHODS[method].needs_answer:
        each = readings.with_answers(request, each)
    found = _fields(request, each, method)
    if callable(method) or METHODS[method].needs_answer:
        described = (questions.describe(request, question.goal) for question in each)
        found = [
            one | {k: names[k] for k in ("answer", "incorrect")}
            for one, names in zip(found, described, strict=True)
        ]
    fields = iter(found)
    results: list[Any] = []
    for question, line in zip(asked, halves, strict=True):
        own = []
        for half in line:
            about = request.about(half.source, half.row)
            own += [Attribution(**next(fields), method=name(method), **about) for _ in half.goals]
        if question.second:
            own = [sums.added(own, side_by_side=True)]
        elif question.wholes:
            parts = iter(own)
            own = [
                sums.added([next(parts) for _ in whole.picks], answer=whole.label)
                for whole in question.wholes
            ]
        results.append(Batch(own) if question.many else own[0])
    return results


def best(host: Host) -> str:
    """Name the method that did best for this kind of model (docs/evaluation.md)."""
    if host.kind == "encoder":
        return "frozen-linear"
    has_plain_layers = all(len(layer.attention) == 1 for layer in host.layers())
    is_suited = host.kind == "decoder" and has_plain_layers and not host.has_mixers
    return "value-support" if is_suited else "alti-logit"


def name(method: Chosen) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "your method")


def score(request: Request, asked: Sequence[Question], method: Chosen) -> list[Tensor]:
    """Give a score for each token of each question."""
    return [fields["scores"] for fields in _fields(request, asked, method)]


def _fields(request: Request, asked: Sequence[Question], method: Chosen) -> list[dict[str, Any]]:
    if callable(method):
        each = request.one_by_one(asked, name(method))
        return [{"scores": _theirs(request, question, method)} for question in each]
    tokens = METHODS[method].tokens
    assert tokens is not None
    return [one if isinstance(one, dict) else {"scores": one} for one in tokens(request, asked)]


def _rollout(measure: Measure, request: Request, asked: Sequence[Question]) -> list[Tensor]:
    rows = shares.rolled_out(
        replace(request, measure=measure), [question.row for question in asked]
    )
    if request.host.pools(request.place):
        return [matrix.mean(0) for matrix in rows]
    found = [matrix[q.goal.pos].clone() for matrix, q in zip(rows, asked, strict=True)]
    return [*map(zero_first, found)] if request.has_sink else found


def _logit(field: str, request: Request, asked: Sequence[Question]) -> list[Tensor]:
    whys = logit.explain(replace(request, routes=field != "unrouted"), asked)
    return [getattr(why, field) for why in whys]


def _support(request: Request, asked: Sequence[Question]) -> list[Tensor]:
    scores = {}
    for k, one in logit.each(request, asked, with_layers=True):
        if (why := one.result).pos is None:
            raise AltiError("This model pools its positions, so use alti-logit.")
        scores[k] = support(why.direct.sum(1), why.mlp, why.embed, one.layers, why.pos)
    return in_order(scores)


def _theirs(request: Request, question: Question, method: Callable[..., Any]) -> Tensor:
    ids = torch.tensor(question.row.shown, device=request.host.device)
    given = method(request.host.model, ids, question.goal.answer, question.goal.incorrect)
    try:
        scores = (
            torch.as_tensor(getattr(given, "scores", given), device="cpu").detach().float().cpu()
        )
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0, dtype=torch.float32, device="cpu")
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(given)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores


METHODS = {
    "alti": Method(partial(_rollout, "l1"), needs_answer=False),
    "alti-logit": Method(partial(_logit, "scores"), translates=True),
    "alti-logit-support": Method(_support),
    "logit": Method(partial(_logit, "unrouted"), translates=True),
    "l2-norm": Method(partial(_rollout, "l2_norm"), needs_answer=False),
    **{label: method for label, method in BASELINES.items() if method.tokens},
}
