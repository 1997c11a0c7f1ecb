"""Scores from attention weights alone, averaged over heads."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ..calls.call import Call, Example, cut, real
from ..calls.memory import Kept
from ..host.capture.run import capture
from ..methods.rollout import route
from ..trace import Step

Patterns = Float[Tensor, "layer dest src"]


def patterns(call: Call, examples: Sequence[Example], *, cross: bool = False) -> list[Patterns]:
    found: dict[int, Tensor] = {}
    layers: list[Tensor] = []

    def consume(step: Step) -> None:
        if step.attention and step.attention.cross == cross:
            layers.append(step.attention.pattern.mean(1).cpu())

    for group, feed in call.batches(examples, Kept(call.host.n_layers, call.host.n_layers)):
        layers.clear()
        capture(call.host, feed, consume)
        dests, sources = feed[call.last].mask, feed["encoder" if cross else call.last].mask
        for b, k in enumerate(group):
            found[k] = cut(torch.stack([u[b] for u in layers]), real(dests[b]), real(sources[b]))
    return [found[k] for k in range(len(examples))]


def rollout(layers: Patterns, pos: int) -> Float[Tensor, " src"]:
    """Abnar and Zuidema (2020): the residual counts as much as the attention."""
    mixed = layers + torch.eye(layers.shape[-1])
    mixed /= mixed.sum(-1, keepdim=True)
    return route(mixed[-1, pos], mixed[:-1])
