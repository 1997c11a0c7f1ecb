"""One attention score of a run, and its slopes at the query and the key."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.positions import Feed
from ..adapters.base import Host
from ..intercept import operators
from ..intercept.hooks import Change
from ..intercept.stopping import EarlyStop
from ..linear.held_linear import HeldLinear
from ..linear.rules import PRODUCTS
from .reading import Layer, refusal

_MASKED = -1e9


class _Scores(HeldLinear):
    """Stops at the first softmax. Before that, any norm or cap is held linear."""

    scores: Tensor

    def __init__(self, stop: EarlyStop) -> None:
        super().__init__()
        self.stop = stop

    def _rule(self, func: Any, args: list[Any], kwargs: dict[str, Any], live: list[Tensor]) -> Any:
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


@torch.inference_mode(False)
@torch.enable_grad()
def score_and_directions(
    host: Host, feed: Feed, layer: int, head: int, dest: int, weights: Mapping[int, float]
) -> tuple[Float[Tensor, ""], Float[Tensor, "dest d_model"], Float[Tensor, "src d_model"]]:
    """Give a weighted sum of one head's scores from `dest`, by the weights of some sources.

    With it come the directions in which its query and its keys read the stream at each position.
    """
    own, stop = Layer(host, layer), EarlyStop()
    mode, streams, shown = _Scores(stop), list[Tensor](), list[Tensor]()

    def show(output: Tensor) -> Tensor:
        shown.append(output)
        return output.clone()  # Some models clip it in place.

    def begin(stream: Tensor) -> Tensor:
        streams.append(stream.detach())
        hooks.enter_context(torch.enable_grad())
        hooks.enter_context(mode)
        return streams[0].clone().requires_grad_().clone()

    with torch.no_grad(), host.running(), ExitStack() as hooks, stop:
        sites: list[tuple[str, Change]] = [(own.site(own.wiring.input), begin)]
        sites += [(projection.site, show) for projection in own.projections[:2]]
        for site, change in sites:
            hooks.enter_context(host.intercept(site, change))
        host.forward(feed)
        raise refusal(host, "its attention uses no softmax of torch's")
    scores = mode.scores.reshape(host.n_heads, *mode.scores.shape[-2:])[
        head, dest, list(weights)
    ].float()
    if (scores < _MASKED).any() or (scores <= torch.finfo(mode.scores.dtype).min / 2).any():
        raise AltiError(
            f"The model's mask hides that source from position {dest} in layer {layer}. Choose one "
            "that it can see."
        )
    score = scores @ scores.new_tensor(list(weights.values()))
    slopes = torch.autograd.grad(score, shown)
    reading, directions = own.reading(streams[0].float(), shown), []
    for projection, slope in zip(own.projections, slopes, strict=False):
        at_heads = projection.of(slope, streams[0].shape[:2]).flatten(2).float()
        directions.append(
            reading.norm.pull(at_heads @ projection.weight.flatten(1).T.float())[0].detach()
        )
    return score.detach().cpu(), *directions  # type: ignore[return-value]
