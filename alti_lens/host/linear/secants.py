"""Give each operation its secant between two runs, in the place of its gradient.

A secant is a linear map that takes the two runs' difference of inputs exactly to their difference
of outputs. With `m()` the mean of the two runs, and `d` their difference:

    product      d(ab) = m(a) db + m(b) da
    activation   d act = (act(x) - act(x')) / (x - x') * dx
    norm         see `FrozenNorm.pull_between`
    softmax      dp = L * (ds - sum(L ds) / sum(L))        L = (p - p') / (log p - log p')

This is DeepLIFT's idea (Shrikumar et al. 2017), carried through attention. The first run only
records its operands, and the second builds the graph.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from ...errors import AltiError
from ..adapters import Host
from ..intercept import operators
from .rules import (
    PRODUCTS,
    Elementwise,
    Freeze,
    Function,
    Kwargs,
    OperatorRules,
    is_live,
    with_gradient,
)

_ELEMENTWISE = {
    *("gelu", "silu", "relu", "leaky_relu", "mish", "elu", "tanh", "sigmoid", "softplus", "erf"),
    *("pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "clamp", "clip", "hardtanh"),
}


class Secants(OperatorRules):
    """Use it for two runs: for the other run, and then for the run to differentiate."""

    rewritten: ClassVar = {*_ELEMENTWISE, "mul", "div", "softmax"}
    refusal = (
        "The scores miss the gap between the two runs by {error:.3g}, so the model has a step "
        "without a secant. Use float32, or another method such as eap-ig."
    )

    def __init__(self) -> None:
        super().__init__()
        self._operands: deque[tuple[Tensor, ...]] = deque()
        self._is_recording = True

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        with super().on(host):
            yield
        self._is_recording = False

    def _other(self, *operands: Tensor) -> tuple[Tensor, ...] | None:
        """Give these operands as the other run had them; or in that run, record them."""
        if self._is_recording:
            self._operands.append(tuple(u.detach().clone() for u in operands))
            return None
        other = self._operands.popleft() if self._operands else ()
        if [u.shape for u in other] != [u.shape for u in operands]:
            raise AltiError(
                "The model takes another path for the corrupted input, as a mixture of experts "
                'does, so no secant joins the two runs. Use method="eap-ig".'
            )
        return other

    def _rule(self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]) -> Any:
        name = operators.parse(func).name
        if name in _ELEMENTWISE:
            return self._elementwise(lambda u: func(u.clone(), *args[1:], **kwargs), args[0])
        if name == "softmax":
            return self._softmax(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name == "scaled_dot_product_attention":
            return self._attention(**operators.sdpa_arguments(args, kwargs))
        if name == "div" and is_live(args[1]):
            inverse = self._elementwise(torch.reciprocal, args[1])
            return self._product(torch.mul, [args[0], inverse], {})
        if name in ("mul", "rmul") or name in PRODUCTS:
            return self._product(func, args, kwargs)
        return func(*args, **kwargs)

    def _through_activation(self, function: Elementwise, x: Tensor, value: Tensor) -> Tensor:
        return self._elementwise(lambda u: function(u.clone()), x, value)

    def _elementwise(
        self, function: Callable[[Tensor], Tensor], x: Tensor, y: Tensor | None = None
    ) -> Tensor:
        y = function(x.detach()) if y is None else y.detach()
        if (other := self._other(x, y)) is None:
            return y.requires_grad_().clone()
        middle = ((x.detach() + other[0]) / 2).requires_grad_()
        change = x.detach() - other[0]
        # Where the two are close, rounding would decide their ratio, and the derivative is as good.
        is_close = change.abs() <= _closeness(x) * middle.detach().abs()
        (derivative,) = torch.autograd.grad(function(middle).sum(), middle)
        slope = torch.where(is_close, derivative, (y - other[1]) / change)
        return with_gradient(x, y, lambda g: g * slope)

    def _product(self, func: Function, args: list[Any], kwargs: Kwargs) -> Tensor:
        live = [u for u in (*args, *kwargs.values()) if is_live(u)]
        if len(live) < 2 or (other := self._other(*live)) is None:
            return func(*args, **kwargs)
        # A product's gradient at the mean of the two runs is its secant.
        means = {id(u): u + (then - u.detach()) / 2 for u, then in zip(live, other, strict=True)}
        at_means = operators.map_leaves(lambda u: means.get(id(u), u), (args, kwargs))
        with torch.no_grad():
            value = func(*args, **kwargs)
        return with_gradient(func(*at_means[0], **at_means[1]), value, lambda g: g)

    def _through_norm(self, x: Tensor, value: Tensor, freeze: Freeze) -> Tensor:
        if (other := self._other(x)) is None:
            return value.detach().requires_grad_().clone()
        now, then = x.detach().float(), other[0].float()
        norm, other_norm = freeze(now), freeze(then)
        sigma = cast(Tensor, other_norm.sigma)
        return with_gradient(
            x, value, lambda g: norm.pull_between(g.float(), now, then, sigma).to(g)
        )

    def _softmax(self, scores: Tensor, pattern: Tensor) -> Tensor:
        logs = scores.detach().float().log_softmax(-1)
        if (other := self._other(logs)) is None:
            return pattern.requires_grad_().clone()
        # The logarithmic mean, written so that it neither overflows nor divides zero by zero.
        apart = (logs - other[0]).abs().nan_to_num(0).clamp_min(1e-10)
        means = torch.maximum(logs, other[0]).exp() * -(-apart).expm1() / apart

        def pull(g: Tensor) -> Tensor:
            level = (means * g).sum(-1, keepdim=True) / means.sum(-1, keepdim=True)
            return (means * (g - level)).to(scores.dtype)

        return with_gradient(scores, pattern, pull)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Take torch's fused attention apart, since each of its steps has a rule of its own."""
        key, value = (u.repeat_interleave(query.shape[1] // u.shape[1], 1) for u in (key, value))
        scores = operators.sdpa_scores(
            self._product(torch.matmul, [query, key.mT], {}), query, options
        )
        pattern = self._softmax(scores, scores.detach().softmax(-1))
        return self._product(torch.matmul, [pattern, value], {})


def _closeness(u: Tensor) -> float:
    return 1e-3 if u.element_size() > 2 else 3e-2
