"""The objective by input token, through the whole model held linear at the real run."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..calls.call import Call, in_order
from ..calls.questions import Question
from ..errors import AltiError
from ..host.capture.checks import tolerance
from ..host.frozen import Frozen
from ..host.hooks import intercept
from ..results.edits import ByHook
from ..text.positions import Feed
from . import trials


def frozen_linear(call: Call, asked: Sequence[Question]) -> list[Any]:
    """For each question, the fields of its `Attribution`."""
    results = {}
    for group, feed, chosen in trials.batches(call, asked, "differentiating"):
        mode = Frozen()
        scores, values, rest = backward(call, feed, chosen, mode)
        _check(call, scores, values - rest, mode)
        edits: dict[str, Any] = defaultdict(int)
        for name, parts in mode.edits:
            edits[name] += parts if len(parts) == len(group) else parts.sum(0, keepdim=True)
        real = torch.cat([padded.mask for padded in feed.values()], 1)
        for b, k in enumerate(group):
            own = {"scores": scores[b, real[b]], "logit": values[b].clone()}
            own["bias"] = own["logit"] - own["scores"].sum()
            results[k] = own | {
                "edits": ByHook({name: parts[b].clone() for name, parts in edits.items()})
            }
    return in_order(results)


@torch.inference_mode(False)
@torch.enable_grad()
def backward(
    call: Call, feed: Feed, asked: Sequence[Question], mode: Frozen
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradient x input at the stacks' inputs, the objective, and what its slope leaves of it."""
    host, streams = call.host, []

    def start(stream: Tensor) -> Tensor:
        streams.append(stream.detach().requires_grad_())
        return streams[-1].clone()

    with host.running(), mode.on(host), ExitStack() as hooks:
        for stack in host.wiring.stacks:
            path, _, part = f"{stack.blocks}.0.{stack.input}".partition(":")
            hooks.enter_context(intercept(host.find(path), part, start, first=True))
        activation = trials.read(call, feed, asked)
    values = trials.objective(activation, asked)
    slope, *slopes = torch.autograd.grad(
        values.sum(), [activation, *streams], materialize_grads=True
    )
    scores = [(g.float() * u.detach()).sum(-1).cpu() for g, u in zip(slopes, streams, strict=True)]
    rest = values.detach() - (slope * activation.detach()).sum(-1)
    return torch.cat(scores, 1), values.detach().cpu(), rest.cpu()


def _check(call: Call, scores: Tensor, linear: Tensor, mode: Frozen) -> None:
    constants = torch.stack([torch.zeros(()), *mode.constants])
    size = scores.abs().sum() + constants.abs().sum() + linear.abs().sum()
    error = (scores.sum() + constants.sum() - linear.sum()).abs()
    if not error <= 5 * tolerance(call.host.weight) * size:
        raise AltiError(
            f"The scores and biases miss the objective by {error:.3g}, so the model has a step "
            "that could not be held linear. Use alti-logit, or integrated-gradients-signed."
        )
