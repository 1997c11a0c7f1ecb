"""Differentiate many questions. Those about one input, such as a target's tokens, share a pass."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..host.linear.run import LinearisedRun, Pulled
from ..text.positions import ModelInputs
from . import readings
from .memory import MemoryNeeds
from .questions import Question
from .request import Request


class Backward(NamedTuple):
    """One backward pass through a batch, for one question about each row."""

    model_inputs: ModelInputs
    run: LinearisedRun
    questions: Sequence[Question]
    values: Float[Tensor, " batch"]
    pulled: Pulled
    # The index of each row's question. A row that has run out of questions has no entry.
    indices: dict[int, int]


# Makes the run of a batch. It also receives the index of one question about each row.
Linearise = Callable[[ModelInputs, Sequence[Question], Sequence[int]], LinearisedRun]


def for_each(
    request: Request,
    questions: Sequence[Question],
    needs: MemoryNeeds,
    linearise: Linearise,
    read: Callable[[Backward], None],
    variants: Sequence[Hashable] | None = None,
) -> None:
    """Call `read` with backward passes, until each question has been in one.

    Questions about one input share a row only if their `variants` are equal too.
    """
    by_input = defaultdict[Hashable, list[int]](list)
    for index, question in enumerate(questions):
        by_input[id(question.row), id(question.source), variants and variants[index]].append(index)
    sharers = list(by_input.values())
    joined = [_joined([questions[index] for index in indices]) for indices in sharers]
    for group, model_inputs, batch in readings.batches(request, joined, "differentiating", needs):
        by_row = [sharers[k] for k in group]
        run = linearise(model_inputs, batch, [indices[0] for indices in by_row])
        _pull_all(request, questions, model_inputs, run, by_row, read)
        del run  # Free its graph before the next one is made.


def _joined(questions: Sequence[Question]) -> Question:
    """Return one question that reads every position that these read."""
    objectives = [objective for question in questions for objective in question.objectives]
    return replace(questions[0], objectives=objectives)


def _pull_all(
    request: Request,
    questions: Sequence[Question],
    model_inputs: ModelInputs,
    run: LinearisedRun,
    by_row: Sequence[Sequence[int]],
    read: Callable[[Backward], None],
) -> None:
    """Pull each row's first question, then its second, and so on. A short row repeats its last."""
    n_turns = max(map(len, by_row))
    queries = [_queries([questions[index] for index in indices]) for indices in by_row]
    for turn in request.one_by_one(range(n_turns), "differentiating"):
        values, asked = [], []
        direction = torch.zeros_like(run.output)
        for row, indices in enumerate(by_row):
            k = min(turn, len(indices) - 1)
            asked.append(questions[indices[k]])
            where = slice(row, row + 1), queries[row][k]
            value, direction[where] = readings.objective(request, run.output[where], asked[-1:])
            values.append(value)
        pulled = run.pull(direction, again=turn < n_turns - 1)
        fresh = {row: indices[turn] for row, indices in enumerate(by_row) if turn < len(indices)}
        with torch.no_grad():
            read(Backward(model_inputs, run, asked, torch.cat(values), pulled, fresh))


def _queries(questions: Sequence[Question]) -> list[slice]:
    """Return where each question's objectives lie among those of `_joined(questions)`."""
    bounds = accumulate((len(question.objectives) for question in questions), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]
