"""Scores from attention weights alone, averaged over heads."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations.parts import edited_pattern
from ...equations.rollout import route
from ...request.memory import Kept
from ...request.questions import Question
from ...request.request import Example, Request, cut, in_order
from ...trace import Step
from ...trace.steps import AttentionStep
from .terms import Terms


def patterns(
    request: Request, examples: Sequence[Example], *, cross: bool = False
) -> list[Float[Tensor, "layer dest src"]]:
    by_example: dict[int, Tensor] = {}
    layers: list[Tensor] = []

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep) and step.attention.cross == cross:
            layers.append(edited_pattern(step.attention).block().float().mean(1).cpu())

    for group, model_inputs in request.batches(
        examples, Kept(request.host.n_layers, request.host.n_layers)
    ):
        layers.clear()
        request.capture(model_inputs, consume)
        dests, sources = (
            model_inputs[request.last],
            model_inputs["encoder" if cross else request.last],
        )
        for b, k in enumerate(group):
            by_example[k] = cut(torch.stack([u[b] for u in layers]), dests.real(b), sources.real(b))
    return in_order(by_example)


def rollout(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Roll out the attention, with the residual counting as much (Abnar and Zuidema 2020)."""
    found = []
    examples = [{request.last: question.row} for question in asked]
    for question, layers in zip(asked, patterns(request, examples), strict=True):
        identity = torch.eye(layers.shape[-1], dtype=torch.float32, device="cpu")
        mixed = layers[: request.attended] + identity
        mixed /= mixed.sum(-1, keepdim=True)
        found.append(Terms(route(identity[question.goal.pos], reversed(mixed.unbind()))))
    return found
