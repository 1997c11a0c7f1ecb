"""Estimate what the objective loses without each unit, and choose the nodes by that."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.units import Node, Units
from ...host.linear.rules import Rules
from ...kernels.matmul import times
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from .runs import TOKENS, Recorded, by_position, record


class Estimates(NamedTuple):
    """The scores of everything that the prompt's positions write, by the units' prefix."""

    activations: dict[str, Float[Tensor, "dest unit"]]
    scores: dict[str, Float[Tensor, "dest unit"]]
    # The plain score or the held-linear one, whichever is larger in magnitude.
    priorities: dict[str, Float[Tensor, "dest unit"]]
    errors: dict[str, Float[Tensor, " dest"]]  # The score of a dictionary's error.
    tokens: Float[Tensor, " dest"]


def plain_gradients(
    request: Request, question: Question, all_units: Sequence[Units]
) -> dict[str, Float[Tensor, "dest width"]]:
    """Return the objective's plain gradient where the tokens and the units write."""
    runs = (record(request, forced, all_units, Rules()) for forced in question.runs)
    return _gradients(request, runs)


def estimate(
    request: Request,
    plain: dict[str, Float[Tensor, "dest width"]],
    runs: Sequence[Recorded],
    all_units: Sequence[Units],
) -> Estimates:
    """Return gradient x activation, which estimates the effect of setting a unit to zero.

    The plain gradient predicts effects best, so it gives the scores. It misses some units that the
    model held linear finds in `runs`, so both choose the nodes.
    """
    held, recorded = _gradients(request, runs), runs[0]
    length = recorded.question.length
    written = {key: _of_prompt(recorded, output) for key, output in recorded.written.items()}
    estimates = Estimates({}, {}, {}, {}, (plain[TOKENS] * written.pop(TOKENS)).sum(-1).cpu())
    by_prefix = {units.prefix: units for units in all_units}
    for prefix, output in written.items():
        units, activations = by_prefix[prefix], recorded.activations[prefix].detach()
        units.check(activations, recorded.written[prefix].detach())
        active, decoder = activations[0, :length].float(), units.decoder.float()
        gradients = torch.stack([plain[prefix], held[prefix]]).to(decoder)
        by_plain, by_held = times(gradients, decoder.T) * active
        estimates.scores[prefix] = by_plain.cpu()
        estimates.priorities[prefix] = by_plain.where(by_plain.abs() > by_held.abs(), by_held).cpu()
        estimates.activations[prefix] = active.cpu()
        total = (gradients[0] * (output.to(decoder) - units.bias)).sum(-1)
        estimates.errors[prefix] = (total - by_plain.sum(-1)).cpu()
    return estimates


def _gradients(request: Request, runs: Iterable[Recorded]) -> dict[str, Tensor]:
    """Return the objective's gradient where the prompt's positions write, summed over the runs."""
    totals = defaultdict[str, Any](float)
    for recorded in runs:
        direction = readings.objective(request, recorded.run.output, [recorded.question]).direction
        pulled = recorded.run.pull(direction, again=True)
        for key, gradient in zip(recorded.written, [*pulled.inputs, *pulled.kept], strict=True):
            totals[key] += _of_prompt(recorded, gradient)
    return totals


def _of_prompt(recorded: Recorded, tensor: Tensor) -> Float[Tensor, "dest width"]:
    """Return a site's tensor without the positions of a long answer's own tokens."""
    question = recorded.question
    return by_position(tensor[None], len(question.row.ids))[0, : question.length]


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
