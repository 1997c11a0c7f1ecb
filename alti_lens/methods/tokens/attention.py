"""Attention rollout: scores from the attention weights alone.

1. Average each layer's attention pattern over the heads.
2. Add the identity for the residual connection, and scale each row to sum to 1.
3. Multiply the layers' matrices, and read the row of the explained position.

Abnar and Zuidema (2020), "Quantifying Attention Flow in Transformers".
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations.parts import edited_pattern
from ...equations.rollout import route
from ...request.memory import MemoryNeeds
from ...request.questions import Question
from ...request.request import Example, Request, cut, in_order
from ...trace import Step
from ...trace.steps import AttentionStep
from .terms import Terms


def patterns(
    request: Request, examples: Sequence[Example], *, cross: bool = False
) -> list[Float[Tensor, "layer dest src"]]:
    """Return each example's self-attention or cross-attention patterns, averaged over heads."""
    by_example: dict[int, Tensor] = {}
    layers: list[Tensor] = []

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep) and step.attention.cross == cross:
            layers.append(edited_pattern(step.attention).block().float().mean(1).cpu())

    kept = MemoryNeeds(while_running=request.host.n_layers, in_result=request.host.n_layers)
    for group, model_inputs in request.batches(examples, kept):
        layers.clear()
        request.capture(model_inputs, consume)
        dests = model_inputs[request.last]
        sources = model_inputs["encoder"] if cross else dests
        for b, k in enumerate(group):
            stacked = torch.stack([pattern[b] for pattern in layers])
            by_example[k] = cut(stacked, dests.real(b), sources.real(b))
    return in_order(by_example)


def rollout(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the row of the attention rollout at each explained position."""
    terms = []
    examples = [{request.last: question.row} for question in asked]
    for question, layers in zip(asked, patterns(request, examples), strict=True):
        identity = torch.eye(layers.shape[-1], dtype=torch.float32, device="cpu")
        mixed = layers[: request.n_attention_layers] + identity
        mixed /= mixed.sum(-1, keepdim=True)
        terms.append(Terms(route(identity[question.first_objective.pos], reversed(mixed.unbind()))))
    return terms
