"""Estimate what the objective loses without each unit, and choose the nodes by that."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.units import Node, Units
from ...host.linear.held_linear import HeldLinear
from ...host.linear.rules import Rules
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from .runs import TOKENS, by_position, record


class Estimates(NamedTuple):
    """The scores of everything that the prompt's positions write, by the units' prefix."""

    activations: dict[str, Float[Tensor, "dest unit"]]
    scores: dict[str, Float[Tensor, "dest unit"]]
    # The plain score or the held-linear one, whichever is larger in magnitude.
    priorities: dict[str, Float[Tensor, "dest unit"]]
    errors: dict[str, Float[Tensor, " dest"]]  # The score of a dictionary's error.
    tokens: Float[Tensor, " dest"]


def estimate(request: Request, question: Question, all_units: Sequence[Units]) -> Estimates:
    """Return gradient x activation, which estimates the effect of setting a unit to zero.

    The plain gradient predicts effects best, so it gives the scores. It misses some units that the
    model held linear finds, so both choose the nodes.
    """
    length = len(question.row.ids)
    plain, activations, written = _gradients(request, question, all_units, Rules)
    held, _, _ = _gradients(request, question, all_units, HeldLinear)
    tokens = (plain[TOKENS] * written.pop(TOKENS)).sum(-1).cpu()
    estimates = Estimates({}, {}, {}, {}, tokens)
    by_prefix = {units.prefix: units for units in all_units}
    for prefix, output in written.items():
        units, active = by_prefix[prefix], activations[prefix][:length].float()
        decoder = units.decoder.float()
        gradients = torch.stack([plain[prefix], held[prefix]]).to(decoder)
        by_plain, by_held = gradients @ decoder.T * active
        estimates.scores[prefix] = by_plain.cpu()
        estimates.priorities[prefix] = by_plain.where(by_plain.abs() > by_held.abs(), by_held).cpu()
        estimates.activations[prefix] = active.cpu()
        total = (gradients[0] * (output.to(decoder) - units.bias)).sum(-1)
        estimates.errors[prefix] = (total - by_plain.sum(-1)).cpu()
    return estimates


def _gradients(
    request: Request, question: Question, all_units: Sequence[Units], rules: type[Rules]
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """Return the objective's gradient where units write, their activations, and what they wrote."""
    length = len(question.row.ids)
    totals = defaultdict[str, Any](float)
    for forced in question.runs:
        run, recorded = record(request, forced, all_units, rules(), cut="nothing")
        pulled = run.pull(readings.objective(request, run.output, [forced]).direction)
        written = {TOKENS: run.inputs[0], **recorded.written}
        for key, gradient in zip(written, [*pulled.inputs, *pulled.kept], strict=True):
            totals[key] += by_position(gradient[None], len(forced.row.ids))[0, :length]
    for units in all_units:
        if rules is Rules and units.prefix in written:
            units.check(recorded.activations[units.prefix], written[units.prefix].detach())
    activations = {key: active[0].detach() for key, active in recorded.activations.items()}
    outputs = {
        key: by_position(output[None], len(forced.row.ids))[0, :length]
        for key, output in written.items()
    }
    return totals, activations, outputs


def strongest(estimates: Estimates, all_units: Sequence[Units], count: int) -> list[Node]:
    """Return the nodes whose priorities are largest in magnitude.

    The first position is the attention sink. Its few huge activations keep every head working,
    whatever the prompt says, so they stay in its rest.
    """
    candidates = []
    for units in all_units:
        sizes = estimates.priorities[units.prefix].abs()
        if len(sizes) > 1:
            sizes[0] = 0
        top = sizes.flatten().topk(min(count, sizes.numel()))
        for size, index in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            position, unit = divmod(index, sizes.shape[1])
            if size > 0:
                candidates.append((size, Node(units, unit, position)))
    candidates.sort(key=lambda candidate: -candidate[0])
    return [node for _, node in candidates[:count]]
