"""Measure nodes: run the real model with them set to zero."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.units import Activations, Node, Units
from ...request import readings
from ...request.questions import Question
from ...request.request import Request


def effects(
    request: Request, question: Question, trials: Sequence[Sequence[Node]]
) -> Float[Tensor, " trial"]:
    """Return what the objective loses in each trial, which sets its nodes to zero together."""
    trials = [[], *trials]  # The baseline takes the same path, and so has the same rounding.
    values = torch.zeros(len(trials), dtype=torch.float32, device="cpu")
    for forced in question.runs:
        batches = readings.batches(request, [forced] * len(trials), "measuring")
        for group, model_inputs, batch in batches:
            rows = [trials[k] for k in group]
            shape = partial(tuple, model_inputs[request.last].ids.shape)
            with ExitStack() as hooks:
                for units in dict.fromkeys(node.units for row in rows for node in row):
                    for site, change in units.editing(partial(_zeroed, units, rows), shape):
                        hooks.enter_context(request.host.intercept(site, change))
                values[group] += readings.values(request, model_inputs, batch).cpu()
    return values[0] - values[1:]


def _zeroed(units: Units, rows: Sequence[Sequence[Node]], activations: Activations) -> Activations:
    edited = activations.clone()
    for index, row in enumerate(rows):
        for node in row:
            if node.units is units:
                edited[index, node.position, node.unit] = 0
    return edited
