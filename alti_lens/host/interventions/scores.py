"""One attention score of a run, and its slopes at the query and the key."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.positions import ModelInputs
from ..adapters.base import Host
from ..intercept import operators
from ..intercept.stopping import EarlyStop
from ..linear.held_linear import HeldLinear
from ..linear.rules import PRODUCTS, Function, Kwargs
from ..linear.run import linearise
from .reading import Layer, refusal

_MASKED = -1e9


class _Scores(HeldLinear):
    """Stops at the first softmax. Before that, any norm or cap is held linear."""

    adds_up = False  # A score is the product of its query and its key, and each gets all of it.
    scores: Tensor

    def __init__(self, stop: EarlyStop) -> None:
        super().__init__()
        self.stop = stop

    def _rule(self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]) -> Any:
        name = operators.parse(func).name
        if name == "scaled_dot_product_attention":
            given = operators.sdpa_arguments(args, kwargs)
            query, key = given["query"], given["key"]
            key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            args, name = [operators.sdpa_scores(query @ key.mT, query, given)], "softmax"
        if name == "softmax":
            self.scores = args[0]
            self.stop.now()
        if name in PRODUCTS:  # A query's slope is the whole key, and not half of it.
            return func(*args, **kwargs)
        return super()._rule(func, args, kwargs, live)


def score_and_directions(
    host: Host,
    model_inputs: ModelInputs,
    layer: int,
    head: int,
    dest: int,
    weights: Mapping[int, float],
) -> tuple[Float[Tensor, ""], Float[Tensor, "dest d_model"], Float[Tensor, "src d_model"]]:
    """Give a weighted sum of one head's scores from `dest`, by the weights of some sources.

    With it come the directions in which its query and its keys read the stream at each position.
    """
    own, stop = Layer(host, layer), EarlyStop()
    rules = _Scores(stop)

    def forward() -> Float[Tensor, " source"]:
        with stop:
            host.forward(model_inputs)
            raise refusal(host, "its attention uses no softmax of torch's")
        by_head = rules.scores.reshape(host.n_heads, *rules.scores.shape[-2:])
        return by_head[head, dest, list(weights)]

    sites = [projection.site for projection in own.projections[:2]]
    run = linearise(host, forward, rules, inputs=[own.site(own.wiring.input)], keep=sites)
    scores, stream = run.output.detach().float(), run.inputs[0].detach().float()
    if (scores <= max(_MASKED, torch.finfo(run.output.dtype).min / 2)).any():
        raise AltiError(
            f"The model's mask hides that source from position {dest} in layer {layer}. Choose one "
            "that it can see."
        )
    direction = scores.new_tensor(list(weights.values()))
    gradients = run.pull(direction).kept
    with torch.no_grad():
        norm, directions = own.reading(stream, run.kept).norm, []
        for projection, gradient in zip(own.projections, gradients, strict=False):
            at_heads = projection.of(gradient, stream.shape[:2]).flatten(2).float()
            directions.append(norm.pull(at_heads @ projection.weight.flatten(1).T.float())[0])
    query, key = directions
    return (scores @ direction).cpu(), query, key
