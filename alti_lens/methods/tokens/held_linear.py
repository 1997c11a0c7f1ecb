"""Scores from the gradient of the whole model, held linear at the real run.

1. Run the model with its attention patterns, routers and norm scales as constants, and each
   activation function as its input times the constant `act(a) / a`.
2. Take the objective's gradient through that affine model.
3. For frozen-linear, multiply the gradient by the first layer's input. With the biases' terms,
   these scores sum to the objective exactly (docs/methods.md).

AttnLRP also passes relevance through the attention patterns: Achtibat et al. (2024), "AttnLRP:
Attention-Aware Layer-Wise Relevance Propagation for Transformers".

Value support replaces step 3. It reads the gradient at each head's output, and in a second forward
pass splits its product with that output among the source tokens.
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
    needs = memory.for_gradients(request.host)
    by_index = {}
    for group, model_inputs, batch in readings.batches(request, asked, "differentiating", needs):
        run = readings.linearise(request, model_inputs, batch, rules())
        values, direction = readings.objective(request, run.output, batch)
        backward = run.pull(direction)
        is_real = torch.cat([padded.mask for padded in model_inputs.values()], 1)
        for b, k in enumerate(group):
            edits = {name: parts[b].clone() for name, parts in backward.edits.items()}
            scores = backward.by_position[b, is_real[b]]
            by_index[k] = Terms(scores, objective=values[b].cpu().clone(), edits=edits)
    return in_order(by_index)


def value_support(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the terms of `equations/value_support.py`, from two forward passes and one back."""
    needs = memory.for_gradients(request.host)
    by_index = {}
    for group, model_inputs, batch in readings.batches(request, asked, "differentiating", needs):
        terms = _value_support(request, model_inputs, batch)
        for b, k in enumerate(group):
            by_index[k] = Terms(terms[b, model_inputs[request.last].real(b)], equations.scores)
    return in_order(by_index)


def _value_support(
    request: Request, model_inputs: ModelInputs, asked: Sequence[Question]
) -> Float[Tensor, "batch src term"]:
    """Return the terms of one batch: the explained position's own, then each head's."""
    sites = (f"{layer.block}.{layer.attention[0].z}" for layer in request.host.layers())
    run = readings.linearise(
        request, model_inputs, asked, HeldLinear(), keep=[*dict.fromkeys(sites)]
    )
    backward = run.pull(readings.objective(request, run.output, asked).direction)
    del run  # Free its graph before the second forward pass.
    is_explained = model_inputs[request.last].marks(
        [question.first_objective.pos for question in asked]
    )
    terms = [equations.own_term(backward.by_position, is_explained)]

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep) and step.layer < len(backward.kept):
            assert step.attention.z is not None
            head_gradients = backward.kept[step.layer].float().reshape(step.attention.z.shape)
            terms.append(equations.sent(step.attention, head_gradients).cpu())

    request.capture(model_inputs, consume)
    return torch.cat(terms, -1)
