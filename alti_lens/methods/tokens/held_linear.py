"""Scores from the gradient of the whole model, held linear at the real run.

Attention patterns and the norms' scales are constants, so gradient x input splits the objective
exactly (docs/methods.md). AttnLRP (Achtibat et al. 2024) also goes through the patterns.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations import value_support as equations
from ...host.linear.attnlrp import AttnLRP
from ...host.linear.held_linear import HeldLinear
from ...request import memory, readings
from ...request.questions import Question
from ...request.request import Request, in_order
from ...text.positions import ModelInputs
from ...trace.steps import AttentionStep, Step
from .terms import Terms


def frozen_linear(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return gradient x input, with the objective that it sums to."""
    return _gradient_x_input(request, asked, HeldLinear)


def attnlrp(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return AttnLRP's relevance, which does not sum to the objective."""
    return [Terms(terms.values) for terms in _gradient_x_input(request, asked, AttnLRP)]


def _gradient_x_input(
    request: Request, asked: Sequence[Question], rules: type[HeldLinear]
) -> list[Terms]:
    found, needs = {}, memory.for_gradients(request.host)
    for group, model_inputs, batch in readings.batches(request, asked, "differentiating", needs):
        run = readings.linearise(request, model_inputs, batch, rules())
        values, direction = readings.objective(request, run.output, batch)
        back = run.pull(direction)
        is_real = torch.cat([padded.mask for padded in model_inputs.values()], 1)
        for b, k in enumerate(group):
            edits = {name: parts[b].clone() for name, parts in back.edits.items()}
            scores = back.by_position[b, is_real[b]]
            found[k] = Terms(scores, objective=values[b].cpu().clone(), edits=edits)
    return in_order(found)


def value_support(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the terms of `equations/value_support.py`, from two forward passes and one back."""
    found, needs = {}, memory.for_gradients(request.host)
    for group, model_inputs, batch in readings.batches(request, asked, "differentiating", needs):
        terms = _value_support(request, model_inputs, batch)
        for b, k in enumerate(group):
            found[k] = Terms(terms[b, model_inputs[request.last].real(b)], equations.scores)
    return in_order(found)


def _value_support(
    request: Request, model_inputs: ModelInputs, asked: Sequence[Question]
) -> Float[Tensor, "batch src term"]:
    sites = (f"{layer.block}.{layer.attention[0].z}" for layer in request.host.layers())
    run = readings.linearise(
        request, model_inputs, asked, HeldLinear(), keep=[*dict.fromkeys(sites)]
    )
    back = run.pull(readings.objective(request, run.output, asked).direction)
    del run
    is_explained = model_inputs[request.last].marks([question.goal.pos for question in asked])
    terms = [equations.own_term(back.by_position, is_explained)]

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep) and step.layer < len(back.kept):
            assert step.attention.z is not None
            at_heads = back.kept[step.layer].float().reshape(step.attention.z.shape)
            terms.append(equations.sent(step.attention, at_heads).cpu())

    request.capture(model_inputs, consume)
    return torch.cat(terms, -1)
