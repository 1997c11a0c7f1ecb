"""What the model itself answers to questions, in runs that a method may have changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..axes import centre
from ..host.edits.metrics import linearised
from ..host.interventions import outputs
from ..host.linear import run
from ..host.linear.rules import Rules
from ..text.positions import ModelInputs
from .memory import Kept
from .questions import Question, answered
from .request import Request, in_order

# The logits, or the activation at `at=`, at the position of each of a question's goals.
Activation = Float[Tensor, "batch query width"]


class Reading(NamedTuple):
    """Each question's value, and the direction along which it reads the activation."""

    values: Float[Tensor, " batch"]
    direction: Activation


def batches(
    request: Request, asked: Sequence[Question], doing: str, needs: Kept | None = None
) -> Iterator[tuple[list[int], ModelInputs, list[Question]]]:
    """Yield each batch's indices, model inputs and questions."""
    for group, model_inputs in request.trials([q.example(request) for q in asked], doing, needs):
        yield group, model_inputs, [asked[k] for k in group]


def read(
    request: Request, model_inputs: ModelInputs, asked: Sequence[Question], **change: Any
) -> Activation:
    """Run the model, and return the activation that the questions read."""
    positions = [[goal.pos for goal in question.objectives] for question in asked]
    return outputs.activation(request.host, model_inputs, positions, request.place, **change)


def linearise(
    request: Request,
    model_inputs: ModelInputs,
    asked: Sequence[Question],
    rules: Rules,
    **sites: Any,
) -> run.LinearisedRun:
    """Run the model under some rules of gradients, up to the activation that the questions read."""
    return run.linearise(request.host, partial(read, request, model_inputs, asked), rules, **sites)


def objective(
    request: Request, activation: Activation, asked: Sequence[Question], across_runs: bool = False
) -> Reading:
    """Return each question's value and its real gradient, however a metric is written.

    The gradient leaves out the mean logit where the request does. A value that is compared
    `across_runs` leaves it out too, since each run has another.
    """
    activation = _comparable(request, activation, asked) if across_runs else activation
    if callable(asked[0].goal.metric):
        by_goal, direction = linearised(activation.detach(), [q.objectives for q in asked])
        values = by_goal.sum(1)
    else:
        with run.with_gradients():
            point = activation.detach().clone().requires_grad_()
            values = _values(point, asked)
            (direction,) = torch.autograd.grad(values.sum(), point)
    return Reading(values.detach(), centre(direction) if request.centres_gradients else direction)


def values(
    request: Request, model_inputs: ModelInputs, asked: Sequence[Question], **change: Any
) -> Float[Tensor, " batch"]:
    """Run the model, and return each question's value in a form that another run's can meet."""
    return values_of(request, read(request, model_inputs, asked, **change), asked)


def values_of(
    request: Request, activation: Activation, asked: Sequence[Question]
) -> Float[Tensor, " batch"]:
    if callable(asked[0].goal.metric):  # The user's function is checked as it is differentiated.
        return objective(request, activation, asked).values
    return _values(_comparable(request, activation.detach(), asked), asked)


def _values(activation: Activation, asked: Sequence[Question]) -> Float[Tensor, " batch"]:
    rows = zip(asked, activation, strict=True)
    return torch.stack([question.value(row) for question, row in rows])


def _comparable(request: Request, activation: Activation, asked: Sequence[Question]) -> Activation:
    is_centred = request.centres_gradients and not callable(asked[0].goal.metric)
    return centre(activation) if is_centred else activation


@torch.no_grad()
def with_answers(
    request: Request, asked: Sequence[Question], runner_up: bool = False
) -> list[Question]:
    """Give each open question the model's likeliest answer, perhaps against its next likeliest."""
    filled = dict(enumerate(asked))
    blank = [k for k, question in filled.items() if question.goal.is_open]
    for group, model_inputs, batch in batches(request, [asked[k] for k in blank], "predicting"):
        logits = read(request, model_inputs, batch)[:, 0]
        best = logits.topk(min(2, logits.shape[1])).indices.tolist()
        for k, question, (top, *rest) in zip(group, batch, best, strict=True):
            goal = question.goal
            if runner_up and rest:
                goal = replace(goal, incorrect=rest[0])
            filled[blank[k]] = replace(question, objectives=[answered(request, goal, top)])
    return in_order(filled)


def secant(
    request: Request, end: Activation, start: Activation, asked: Sequence[Question]
) -> Reading:
    """Return the objective's change between two runs, and a direction that reads that change.

    It is the mean gradient along the line between the two, corrected along that line to be exact.
    """
    start, change = start.detach(), end.detach() - start.detach()
    gaps = values_of(request, start + change, asked) - values_of(request, start, asked)

    def gradient(fraction: float) -> Activation:
        return objective(request, start + fraction * change, asked, across_runs=True).direction

    direction = gradient(0.5)
    if not torch.allclose((direction * change).sum((1, 2)), gaps, 1e-4, 1e-5):  # It is not linear.
        direction = torch.stack([weight * gradient(at) for at, weight in path_points(3)]).sum(0)
    missing = gaps - (direction * change).sum((1, 2))
    step = missing / change.square().sum((1, 2)).clamp_min(1e-30)
    return Reading(gaps, direction + step[:, None, None] * change)


def path_points(count: int) -> list[tuple[float, float]]:
    """Return the points from 0 to 1, and their weights, of Gauss and Legendre's rule."""
    nodes, weights = numpy.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
