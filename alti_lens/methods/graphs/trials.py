"""Measure nodes: run the real model with them set to zero.

Trials of nearby layers share a pass, which starts at the first of those layers.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.patches import Reach, trials_from
from ...host.interventions.shortcuts import Shortcuts
from ...host.interventions.units import Activations, Node, Units
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import Padded
from ...trace import Stream

Trial = Sequence[Node]  # The nodes that are set to zero together.
# More trials in a pass read the weights less often, but most of them then start too early.
_PER_PASS = 26


def effects(
    request: Request, question: Question, trials: Sequence[Trial]
) -> Float[Tensor, " trial"]:
    """Return what the objective loses in each trial."""
    order = sorted(range(len(trials)), key=lambda k: _first_layer(trials[k]))
    lost = torch.zeros(len(trials), dtype=torch.float32, device="cpu")
    shortcuts = Shortcuts(request.host)
    for forced in question.runs:
        rows_per_pass = request.tokens_per_pass // len(forced.row.ids)
        if request.host.hooks:  # They expect one row.
            rows_per_pass = 1
        # A larger batch rounds differently, so it gets an unchanged trial of its own.
        size = max(1, min(_PER_PASS, rows_per_pass - 1))
        streams, whole = _unchanged(request, shortcuts, forced)
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        for group in request.track(groups, "measuring"):
            rows = [trials[k] for k in group]
            if rows_per_pass == 1:
                lost[group] += whole - _values(request, shortcuts, forced, rows, streams)
            else:
                values = _values(request, shortcuts, forced, [[], *rows], streams)
                lost[group] += values[0] - values[1:]
    return lost


def _first_layer(nodes: Sequence[Node]) -> int:
    return min(node.units.layer for node in nodes)


def _unchanged(
    request: Request, shortcuts: Shortcuts, question: Question
) -> tuple[list[Stream], Float[Tensor, " 1"]]:
    """Return the input of each block that runs, and the objective."""
    streams: list[Stream] = []
    sites = (f"{layer.block}.{layer.input}" for layer in request.host.layers())
    changes = dict.fromkeys(sites, lambda stream: streams.append(stream.clone()))
    with shortcuts.watching():
        model_inputs = {request.last: Padded.of([question.row])}
        return streams, readings.values(request, model_inputs, [question], changes=changes).cpu()


def _values(
    request: Request,
    shortcuts: Shortcuts,
    question: Question,
    rows: Sequence[Trial],
    streams: Sequence[Stream],
) -> Float[Tensor, " trial"]:
    """Return the objective in each trial, from one pass."""
    nodes = [node for row in rows for node in row]
    layer, length = _first_layer(nodes), len(question.row.ids)
    model_inputs = {request.last: Padded.of([question.row] * len(rows))}
    questions = [question] * len(rows)
    read = readings.read_columns(request, model_inputs, questions)
    with ExitStack() as hooks:
        passing = trials_from(shortcuts, layer, streams[layer], (len(rows), 1, length), read)
        reach = hooks.enter_context(passing)
        for units in dict.fromkeys(node.units for node in nodes):
            zeroed = partial(_zeroed, units, rows, reach)
            for site, change in units.editing(zeroed, lambda: (len(rows), length)):
                hooks.enter_context(request.host.intercept(site, change))
        return readings.values(request, model_inputs, questions).cpu()


def _zeroed(
    units: Units, rows: Sequence[Trial], reach: Reach, activations: Activations
) -> Activations:
    edited = activations.clone()
    is_changed = torch.zeros(len(rows), 1, edited.shape[1], dtype=torch.bool, device="cpu")
    for index, row in enumerate(rows):
        for node in row:
            if node.units is units:
                edited[index, node.position, node.unit] = 0
                is_changed[index, 0, node.position] = True
    reach.spread_from(is_changed)
    return edited
