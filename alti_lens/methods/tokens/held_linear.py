"""Scores from the gradient of the whole model, held linear at the real run.

1. Run the model with its attention patterns, routers and norm scales as constants, and each
   activation function as its input times the constant `act(a) / a`.
2. Take the objective's gradient through that affine model.
3. For frozen-linear, multiply the gradient by the first layer's input. With the biases' terms,
   these scores sum to the objective exactly (docs/methods.md).

AttnLRP also passes relevance through the attention patterns: Achtibat et al. (2024), "AttnLRP:
Attention-Aware Layer-Wise Relevance Propagation for Transformers".

Value support replaces step 3. It multiplies each head's value at each token by the gradient there.
"""

from collections.abc import Sequence

import torch
from einops import rearrange

from ...equations import value_support as equations
from ...host.capture.heads import split_value_bias
from ...host.linear.attnlrp import AttnLRP
from ...host.linear.held_linear import HeldLinear
from ...host.linear.run import LinearisedRun
from ...request import memory, pulls, readings
from ...request.pulls import Backward
from ...request.questions import Question
from ...request.request import Request, in_order
from ...text.positions import ModelInputs
from .terms import Terms

_BY_HEAD = "batch group head src d_head -> batch src (group head) d_head"


def frozen_linear(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return gradient x input, with the objective that it sums to."""
    return _gradient_x_input(request, asked, HeldLinear, memory.for_held_linear(request.host))


def attnlrp(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return AttnLRP's relevance, which does not sum to the objective."""
    needs = memory.for_gradients(request.host)
    return [Terms(terms.values) for terms in _gradient_x_input(request, asked, AttnLRP, needs)]


def _gradient_x_input(
    request: Request, asked: Sequence[Question], rules: type[HeldLinear], needs: memory.MemoryNeeds
) -> list[Terms]:
    by_index = {}

    def linearise(model_inputs: ModelInputs, batch: Sequence[Question], _: object) -> LinearisedRun:
        return readings.linearise(request, model_inputs, batch, rules())

    def read(backward: Backward) -> None:
        is_real = torch.cat([padded.mask for padded in backward.model_inputs.values()], 1)
        for b, k in backward.indices.items():
            edits = {name: parts[b].clone() for name, parts in backward.pulled.edits.items()}
            scores = backward.pulled.by_position[b, is_real[b]]
            by_index[k] = Terms(scores, objective=backward.values[b].cpu().clone(), edits=edits)

    pulls.for_each(request, asked, needs, linearise, read)
    return in_order(by_index)


def value_support(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the terms of `equations/value_support.py`: the position's own, then each head's."""
    by_index = {}

    def linearise(model_inputs: ModelInputs, batch: Sequence[Question], _: object) -> LinearisedRun:
        rules = HeldLinear()
        run = readings.linearise(request, model_inputs, batch, rules, kept=rules.attention.values)
        rules.attention.require_every_layer()
        return run

    def read(backward: Backward) -> None:
        rules, padded = backward.run.rules, backward.model_inputs[request.last]
        assert isinstance(rules, HeldLinear)
        is_explained = padded.marks([one.first_objective.pos for one in backward.questions])
        terms = [equations.own_term(backward.pulled.by_position, is_explained)]
        attentions = zip(
            rules.attention.layers, backward.run.kept, backward.pulled.kept, strict=True
        )
        for layer, values, gradients in attentions:
            values = rearrange(values.detach(), _BY_HEAD)
            if request.invariant:
                values, _ = split_value_bias(
                    request.host, layer, layer.attention[0], values, values.shape[2]
                )
            terms.append(equations.sent(values, rearrange(gradients, _BY_HEAD)).cpu())
        table = torch.cat(terms, -1)
        for b, k in backward.indices.items():
            by_index[k] = Terms(table[b, padded.real(b)], equations.scores)

    pulls.for_each(request, asked, memory.for_held_linear(request.host), linearise, read)
    return in_order(by_index)
