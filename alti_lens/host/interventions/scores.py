"""Compute one head's attention score, and its gradients through the query and the keys."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.positions import ModelInputs
from ..adapters.base import Host
from ..intercept import operators
from ..intercept.operators import Args, Kwargs, TorchFunction
from ..intercept.stopping import EarlyStop
from ..linear.held_linear import HeldLinear
from ..linear.rules import PRODUCTS
from ..linear.run import linearise
from .reading import Layer, refusal

_MASKED = -1e9


class _StopAtScores(HeldLinear):
    """Rules that hold any norm or cap linear, and stop the pass at the first softmax."""

    adds_up = False  # A score is the product of its query and its key, and each gets all of it.
    freezes_patterns = False
    scores: Tensor

    def __init__(self, stop: EarlyStop) -> None:
        super().__init__()
        self.stop = stop

    def _rule(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Any:
        name = operators.parse(func).name
        if name == "scaled_dot_product_attention":
            arguments = operators.sdpa_arguments(args, kwargs)
            query, key = arguments["query"], arguments["key"]
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            args, name = [operators.sdpa_scores(query @ key.mT, query, arguments)], "softmax"
        if name in ("max", "amax") and args[0].ndim == 4:
            # GPT-OSS subtracts each row's maximum before the softmax, which ignores that shift.
            return func(torch.zeros_like(args[0]), *args[1:], **kwargs)
        if name == "softmax":
            self.scores = args[0]
            self.stop.now()
        if name in PRODUCTS:  # A query's gradient is the whole key, and not half of it.
            return func(*args, **kwargs)
        return super()._rule(func, args, kwargs, variables)


def score_and_directions(
    host: Host,
    model_inputs: ModelInputs,
    layer: int,
    head: int,
    dest: int,
    weights: Mapping[int, float],
) -> tuple[Float[Tensor, ""], Float[Tensor, "dest d_model"], Float[Tensor, "src d_model"]]:
    """Return a weighted sum of one head's scores from `dest`, and two gradients of that sum.

    `weights` maps source positions to their weights. The gradients are with respect to the residual
    stream at each position: one through the query, and one through the keys.
    """
    block, stop = Layer(host, layer), EarlyStop()
    rules = _StopAtScores(stop)

    def forward() -> Float[Tensor, " source"]:
        with stop:
            host.forward(model_inputs)
            raise refusal(host, "its attention uses no softmax of torch's")
        by_head = rules.scores.reshape(host.n_heads, *rules.scores.shape[-2:])
        return by_head[head, dest, list(weights)]

    sites = [projection.site for projection in block.projections[:2]]
    run = linearise(host, forward, rules, inputs=[block.site(block.wiring.input)], keep=sites)
    scores, stream = run.output.detach().float(), run.inputs[0].detach().float()
    if (scores <= max(_MASKED, torch.finfo(run.output.dtype).min / 2)).any():
        raise AltiError(
            f"The model's mask hides that source from position {dest} in layer {layer}. Choose one "
            "that it can see."
        )
    direction = scores.new_tensor(list(weights.values()))
    gradients = run.pull(direction).kept
    with torch.no_grad():
        norm = block.reading(stream, run.kept).norm
        directions = []
        for projection, gradient in zip(block.projections, gradients, strict=False):
            at_heads = projection.of(gradient, stream.shape[:2]).flatten(2).float()
            directions.append(norm.pull(at_heads @ projection.weight.flatten(1).T.float())[0])
    query, key = directions
    return (scores @ direction).cpu(), query, key
