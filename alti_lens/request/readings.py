"""What the model itself answers to questions, in runs that a baseline may have changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..axes import centre
from ..host.edits.metrics import linearised
from ..host.interventions import outputs
from ..text.positions import Feed
from .questions import Question, answered
from .request import Request, in_order


def batches(
    request: Request, asked: Sequence[Question], doing: str
) -> Iterator[tuple[list[int], Feed, list[Question]]]:
    for group, feed in request.trials([question.example(request) for question in asked], doing):
        yield group, feed, [asked[k] for k in group]


def read(
    request: Request, feed: Feed, asked: Sequence[Question], **change: Any
) -> Float[Tensor, "batch width"]:
    return outputs.activation(
        request.host, feed, [q.goal.pos for q in asked], request.place, **change
    )


def objective(
    request: Request, activation: Float[Tensor, "batch width"], asked: Sequence[Question]
) -> Float[Tensor, " batch"]:
    """Give each question's value. Its gradient is the real one, however a metric is written.

    The value is the model's own, and the gradient leaves out the mean logit where the call does.
    """
    goals = [question.goal for question in asked]
    if request.centres_gradients:
        mean = activation.mean(-1, keepdim=True)
        activation = activation - (mean - mean.detach())
    if not callable(goals[0].metric):
        return torch.stack([goal(row) for goal, row in zip(goals, activation, strict=True)])
    values, slopes = linearised(activation.detach()[:, None], [[goal] for goal in goals])
    return values[:, 0] + (slopes[:, 0] * (activation - activation.detach())).sum(-1)


def comparable(request: Request, activation: Tensor, asked: Sequence[Question]) -> Tensor:
    """Prepare logits to be compared with another run's, whose mean logit may be another."""
    is_centred = request.centres_gradients and not asked[0].goal.metric
    return centre(activation) if is_centred else activation


def comparable_objective(
    request: Request, asked: Sequence[Question], activation: Float[Tensor, "batch width"]
) -> Float[Tensor, " batch"]:
    """Give each question's value in a form that can be subtracted from another run's."""
    return objective(request, comparable(request, activation, asked), asked)


def values(
    request: Request, feed: Feed, asked: Sequence[Question], **change: Any
) -> Float[Tensor, " batch"]:
    return comparable_objective(request, asked, read(request, feed, asked, **change))


@torch.no_grad()
def with_answers(
    request: Request, asked: Sequence[Question], runner_up: bool = False
) -> list[Question]:
    """Give each open question the model's likeliest answer, perhaps against its next likeliest."""
    filled = dict(enumerate(asked))
    blank = [k for k, question in filled.items() if question.goal.is_open]
    for group, feed, chosen in batches(request, [asked[k] for k in blank], "predicting"):
        logits = read(request, feed, chosen)
        best = logits.topk(min(2, logits.shape[1]))[1].tolist()
        for k, question, (top, *rest) in zip(group, chosen, best, strict=True):
            goal = (
                replace(question.goal, incorrect=rest[0]) if runner_up and rest else question.goal
            )
            filled[blank[k]] = replace(question, goals=[answered(request, goal, top)])
    return in_order(filled)


@torch.enable_grad()
def secant(
    values: Callable[[Tensor], Tensor], end: Float[Tensor, "batch width"], start: Tensor
) -> tuple[Float[Tensor, "batch width"], Float[Tensor, " batch"]]:
    """Give a slope that takes the change of an activation to that of its objective, and the latter.

    It is the mean gradient along the line between the two, corrected along that line to be exact.
    """
    start, change = start.detach(), end.detach() - start.detach()
    gaps = (values(start + change) - values(start)).detach()

    def gradient(at: float) -> Tensor:
        point = (start + at * change).requires_grad_()
        return torch.autograd.grad(values(point).sum(), point)[0]

    slope = gradient(0.5)
    if not torch.allclose((slope * change).sum(-1), gaps, 1e-4, 1e-5):  # It is not linear.
        slope = sum(weight * gradient(at) for at, weight in path_points(3))  # type: ignore[assignment]
    missing = (gaps - (slope * change).sum(-1)) / change.square().sum(-1).clamp_min(1e-30)
    return slope + missing[:, None] * change, gaps


def path_points(count: int) -> list[tuple[float, float]]:
    """Give the points from 0 to 1, and their weights, of Gauss and Legendre's rule."""
    nodes, weights = numpy.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
