"""Differentiate many questions. Those about one input, such as a target's tokens, share a pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from ..host.linear.run import LinearisedRun, Pulled
from ..text.positions import ModelInputs
from . import readings
from .memory import MemoryNeeds
from .questions import Question
from .request import Request, in_order

T = TypeVar("T")


class Backward(NamedTuple):
    """One backward pass through a batch, for one question about each row."""

    model_inputs: ModelInputs
    run: LinearisedRun
    questions: Sequence[Question]
    values: Float[Tensor, " batch"]
    pulled: Pulled


def for_each(
    request: Request,
    questions: Sequence[Question],
    needs: MemoryNeeds,
    linearise: Callable[[ModelInputs, Sequence[Question]], LinearisedRun],
    read: Callable[[Backward], Sequence[T]],
) -> list[T]:
    """Return what `read` makes of each question's gradients. It returns an item for each row."""
    by_input = defaultdict[tuple[int, int], list[int]](list)
    for index, question in enumerate(questions):
        by_input[id(question.row), id(question.source)].append(index)
    sharers = list(by_input.values())
    joined = [_joined([questions[index] for index in indices]) for indices in sharers]
    by_index: dict[int, T] = {}
    for group, model_inputs, batch in readings.batches(request, joined, "differentiating", needs):
        by_row = [[questions[index] for index in sharers[k]] for k in group]
        # The run has no name here, so that it is freed before the next one is made.
        items = _pull_all(request, model_inputs, linearise(model_inputs, batch), by_row, read)
        for k, of_row in zip(group, zip(*items, strict=True), strict=True):
            by_index |= dict(zip(sharers[k], of_row, strict=False))
    return in_order(by_index)


def _joined(questions: Sequence[Question]) -> Question:
    """Return one question that reads every position that these read."""
    objectives = [objective for question in questions for objective in question.objectives]
    return replace(questions[0], objectives=objectives)


def _pull_all(
    request: Request,
    model_inputs: ModelInputs,
    run: LinearisedRun,
    by_row: Sequence[Sequence[Question]],
    read: Callable[[Backward], Sequence[T]],
) -> list[Sequence[T]]:
    """Pull each row's first question, then its second, and so on. A short row repeats its last."""
    n_turns = max(map(len, by_row))
    queries = [_queries(of_row) for of_row in by_row]
    items = []
    for turn in request.one_by_one(range(n_turns), "differentiating"):
        values, asked = [], []
        direction = torch.zeros_like(run.output)
        for row, of_row in enumerate(by_row):
            k = min(turn, len(of_row) - 1)
            where = slice(row, row + 1), queries[row][k]
            value, direction[where] = readings.objective(request, run.output[where], [of_row[k]])
            values.append(value)
            asked.append(of_row[k])
        pulled = run.pull(direction, again=turn < n_turns - 1)
        items.append(read(Backward(model_inputs, run, asked, torch.cat(values), pulled)))
    return items


def _queries(questions: Sequence[Question]) -> list[slice]:
    """Return where each question's objectives lie among those of `_joined(questions)`."""
    bounds = accumulate((len(question.objectives) for question in questions), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]
