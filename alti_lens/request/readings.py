"""Run the model, with or without interventions, and read the objectives' values and gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..axes import centre
from ..host.edits.metrics import linearised, value_of
from ..host.interventions import outputs
from ..host.linear import run
from ..host.linear.rules import Rules
from ..text.positions import ModelInputs
from ..trace import Columns
from .memory import MemoryNeeds
from .questions import Question, answered
from .request import Request

# The logits, or the activation at `at=`, at the position of each of a question's objectives.
Activation = Float[Tensor, "batch query width"]


class Reading(NamedTuple):
    """Each question's value, and the direction along which it reads the activation."""

    values: Float[Tensor, " batch"]
    direction: Activation


def batches(
    request: Request, questions: Sequence[Question], doing: str, needs: MemoryNeeds | None = None
) -> Iterator[tuple[list[int], ModelInputs, list[Question]]]:
    """Yield each batch's indices, model inputs and questions."""
    examples = [question.example(request) for question in questions]
    for group, model_inputs in request.trials(examples, doing, needs):
        yield group, model_inputs, [questions[k] for k in group]


def read(
    request: Request, model_inputs: ModelInputs, questions: Sequence[Question], **change: Any
) -> Activation:
    """Run the model, and return the activation that the questions read.

    `change` holds the keyword arguments of `outputs.activation` that intervene in the run.
    """
    positions = _positions(questions)
    return outputs.activation(request.host, model_inputs, positions, request.place, **change)


def read_columns(
    request: Request, model_inputs: ModelInputs, questions: Sequence[Question]
) -> Columns | None:
    """Return the only columns of the final residual stream that are read, if that is known."""
    host = request.host
    if request.place or not (host.task.has_vocabulary and host.has_stock_head):
        return None
    return model_inputs[request.last].columns(_positions(questions))


def _positions(questions: Sequence[Question]) -> list[list[int]]:
    return [[term.pos for term in question.objectives] for question in questions]


def linearise(
    request: Request,
    model_inputs: ModelInputs,
    asked: Sequence[Question],
    rules: Rules,
    **sites: Any,
) -> run.LinearisedRun:
    """Run the model with modified gradient rules, up to the activation that the questions read."""
    return run.linearise(request.host, partial(read, request, model_inputs, asked), rules, **sites)


def objective(
    request: Request,
    activation: Activation,
    questions: Sequence[Question],
    across_runs: bool = False,
) -> Reading:
    """Return each question's value and its real gradient, however a metric is written.

    The gradient leaves out the mean logit if the request says so. A value that is compared
    `across_runs` leaves it out too, since the mean logit differs between runs.
    """
    if across_runs:
        activation = _comparable(request, activation, questions)
    if callable(questions[0].first_objective.metric):
        by_objective, direction = linearised(
            activation.detach(), [question.objectives for question in questions]
        )
        values = by_objective.sum(1)
    else:
        with run.with_gradients():
            point = activation.detach().clone().requires_grad_()
            values = _values(point, questions)
            (direction,) = torch.autograd.grad(values.sum(), point)
    if request.centres_gradients:
        direction = centre(direction)
    return Reading(values.detach(), direction)


def values(
    request: Request, model_inputs: ModelInputs, questions: Sequence[Question], **change: Any
) -> Float[Tensor, " batch"]:
    """Run the model, and return each question's value, comparable with that of another run."""
    return values_of(request, read(request, model_inputs, questions, **change), questions)


def values_of(
    request: Request, activation: Activation, questions: Sequence[Question]
) -> Float[Tensor, " batch"]:
    """Return each question's value on an activation, comparable with that of another run."""
    if callable(questions[0].first_objective.metric):
        rows = zip(questions, activation.detach(), strict=True)
        by_row = [list(map(value_of, question.objectives, row)) for question, row in rows]
        return torch.stack([torch.stack(terms).sum() for terms in by_row])
    return _values(_comparable(request, activation.detach(), questions), questions)


def _values(activation: Activation, questions: Sequence[Question]) -> Float[Tensor, " batch"]:
    rows = zip(questions, activation, strict=True)
    return torch.stack([question.value(row) for question, row in rows])


def _comparable(
    request: Request, activation: Activation, questions: Sequence[Question]
) -> Activation:
    """Subtract the mean logit, which differs between runs and which a softmax ignores."""
    if request.centres_gradients and not callable(questions[0].first_objective.metric):
        return centre(activation)
    return activation


@torch.no_grad()
def with_answers(
    request: Request, questions: Sequence[Question], runner_up: bool = False
) -> list[Question]:
    """Return the questions with the model's top prediction wherever they have no answer.

    With `runner_up`, the second likeliest prediction becomes such a question's incorrect answer.
    """
    filled = list(questions)
    open_indices = [k for k, question in enumerate(questions) if question.first_objective.is_open]
    open_questions = [questions[k] for k in open_indices]
    for group, model_inputs, batch in batches(request, open_questions, "predicting"):
        logits = read(request, model_inputs, batch)[:, 0]
        top_two = logits.topk(min(2, logits.shape[1])).indices.tolist()
        for k, question, (top, *rest) in zip(group, batch, top_two, strict=True):
            term = question.first_objective
            if runner_up and rest:
                term = replace(term, incorrect=rest[0])
            filled[open_indices[k]] = replace(question, objectives=[answered(request, term, top)])
    return filled


def secant(
    request: Request, end: Activation, start: Activation, questions: Sequence[Question]
) -> Reading:
    """Return the objective's change between two runs, and a direction that reads that change.

    It is the mean gradient along the line between the two, corrected along that line to be exact.
    """
    start, change = start.detach(), end.detach() - start.detach()
    gaps = values_of(request, start + change, questions) - values_of(request, start, questions)

    def gradient(fraction: float) -> Activation:
        return objective(request, start + fraction * change, questions, across_runs=True).direction

    direction = gradient(0.5)
    is_linear = torch.allclose((direction * change).sum((1, 2)), gaps, rtol=1e-4, atol=1e-5)
    if not is_linear:
        direction = torch.stack([weight * gradient(at) for at, weight in path_points(3)]).sum(0)
    missing = gaps - (direction * change).sum((1, 2))
    step = missing / change.square().sum((1, 2)).clamp_min(1e-30)
    return Reading(gaps, direction + step[:, None, None] * change)


def path_points(count: int) -> list[tuple[float, float]]:
    """Return the points and weights of Gauss-Legendre quadrature from 0 to 1."""
    nodes, weights = numpy.polynomial.legendre.leggauss(count)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
