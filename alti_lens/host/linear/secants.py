"""Gradient rules that replace each operation's derivative by its secant between two runs.

This is DeepLIFT's idea (Shrikumar et al. 2017), carried through attention.

1. The first run records the operands of each nonlinear operation.
2. The second run builds the graph, with secants in the place of the derivatives.

A secant is a linear map that takes the two runs' difference of inputs exactly to their difference
of outputs. With `m()` the mean of the two runs, and `d` their difference:

    product      d(ab) = m(a) db + m(b) da
    activation   d act = (act(x) - act(x')) / (x - x') * dx
    norm         see `FrozenNorm.pull_between_`
    softmax      dp = L * (ds - sum(L ds) / sum(L))        L = (p - p') / (log p - log p')
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from ...errors import AltiError, advice
from ..adapters import Host
from ..intercept import operators
from ..intercept.operators import Args, Kwargs, TorchFunction
from ..rounding import tolerance_at_score
from .rules import (
    PRODUCTS,
    Elementwise,
    Freeze,
    OperatorRules,
    needs_gradient,
    with_gradient,
)

_ELEMENTWISE = {
    *("gelu", "silu", "relu", "leaky_relu", "mish", "elu", "tanh", "sigmoid", "softplus", "erf"),
    *("pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "clamp", "clip", "hardtanh"),
}


class Secants(OperatorRules):
    """The secant rules. Use one instance for the other run, then for the run to differentiate."""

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

    def _other_run(self, *operands: Tensor) -> tuple[Tensor, ...] | None:
        """Return these operands as the first run had them. In that run, record and return None."""
        if self._is_recording:
            self._operands.append(tuple(operand.detach().clone() for operand in operands))
            return None
        other = self._operands.popleft() if self._operands else ()
        if [operand.shape for operand in other] != [operand.shape for operand in operands]:
            method = advice('method="eap-ig"', "--method eap-ig")
            raise AltiError(
                "The model takes another path for the corrupted input, as a mixture of experts "
                f"does, so no secant joins the two runs. Use {method}."
            )
        return other

    def _rule(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Any:
        name = operators.parse(func).name
        if name in _ELEMENTWISE:
            settings = [*args[1:], *kwargs.values()]
            return self._elementwise(
                lambda operand: func(operand.clone(), *args[1:], **kwargs),
                args[0],
                is_uniform=not any(isinstance(setting, Tensor) for setting in settings),
            )
        if name == "softmax":
            return self._softmax(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name == "scaled_dot_product_attention":
            return self._attention(**operators.sdpa_arguments(args, kwargs))
        if name == "div" and needs_gradient(args[1]):
            inverse = self._elementwise(torch.reciprocal, args[1])
            return self._product(torch.mul, [args[0], inverse], {})
        if name in ("mul", "rmul") or name in PRODUCTS:
            return self._product(func, args, kwargs)
        return func(*args, **kwargs)

    def _through_activation(self, function: Elementwise, x: Tensor, value: Tensor) -> Tensor:
        module = getattr(function, "__self__", None)
        is_uniform = isinstance(module, nn.Module) and not [*module.parameters(), *module.buffers()]
        return self._elementwise(lambda operand: function(operand.clone()), x, value, is_uniform)

    def _elementwise(
        self, function: Elementwise, x: Tensor, y: Tensor | None = None, is_uniform: bool = True
    ) -> Tensor:
        """Return `y = function(x)`, with the secant's slope as its derivative.

        A function that `is_uniform` treats all elements alike, so it can run on a few of them.
        """
        y = function(x.detach()) if y is None else y.detach()
        other = self._other_run(x, y)
        if other is None:
            return y.requires_grad_().clone()
        other_x, other_y = other  # These are our own copies, which nothing else will read.
        change = x.detach() - other_x
        slope = other_y.neg_().add_(y).div_(change)
        middle = other_x.add_(x.detach()).div_(2)
        # For close inputs, rounding would decide the ratio, and the derivative is as good.
        is_close = change.abs_() <= middle.abs().mul_(_closeness(x))
        if is_uniform and x.ndim:
            close = is_close.nonzero(as_tuple=True)
            slope[close] = _derivative(function, middle[close]).to(slope)
        else:
            slope = torch.where(is_close, _derivative(function, middle), slope)
        return with_gradient(x, y, lambda grad: grad * slope)

    def _product(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
        variables = [operand for operand in (*args, *kwargs.values()) if needs_gradient(operand)]
        if len(variables) < 2:
            return func(*args, **kwargs)
        other = self._other_run(*variables)
        if other is None:
            return func(*args, **kwargs)
        # A product's gradient at the mean of the two runs is its secant.
        means = {
            id(operand): operand + other_input.sub_(operand.detach()).div_(2)
            for operand, other_input in zip(variables, other, strict=True)
        }
        mean_args, mean_kwargs = operators.map_leaves(
            lambda operand: means.get(id(operand), operand), (args, kwargs)
        )
        with torch.no_grad():
            value = func(*args, **kwargs)
        return with_gradient(func(*mean_args, **mean_kwargs), value, lambda grad: grad)

    def _through_norm(self, x: Tensor, value: Tensor, freeze: Freeze) -> Tensor:
        other = self._other_run(x)
        if other is None:
            return value.detach().requires_grad_().clone()
        this_input, other_input = x.detach().float(), other[0].float()
        norm, other_norm = freeze(this_input), freeze(other_input)
        sigma = cast(Tensor, other_norm.sigma)

        def pull(grad: Tensor) -> Tensor:
            direction = grad.to(torch.float32, copy=True)
            return norm.pull_between_(direction, this_input, other_input, sigma).to(grad)

        return with_gradient(x, value, pull)

    def _softmax(self, scores: Tensor, pattern: Tensor) -> Tensor:
        log_pattern = scores.detach().float().log_softmax(-1)
        largest = float(scores.detach()[..., -1, :].amax(-1).abs().max())
        self.tolerance = max(self.tolerance, tolerance_at_score(largest))
        other = self._other_run(log_pattern)
        if other is None:
            return pattern.requires_grad_().clone()
        # The logarithmic mean, written so that it neither overflows nor divides zero by zero.
        # A long input's patterns are large, so the steps work in place.
        (other_log,) = other
        larger = torch.maximum(log_pattern, other_log).exp_()
        minus_gap = other_log.sub_(log_pattern).abs_().nan_to_num_(0).clamp_min_(1e-10).neg_()
        means = larger.mul_(torch.expm1(minus_gap, out=log_pattern)).div_(minus_gap)

        def pull(grad: Tensor) -> Tensor:
            weighted = means * grad
            level = weighted.sum(-1, keepdim=True) / means.sum(-1, keepdim=True)
            return weighted.addcmul_(means, level, value=-1).to(scores.dtype)

        return with_gradient(scores, pattern, pull)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
        """Take torch's fused attention apart, since each of its steps has a rule of its own."""
        key, value = (
            operand.repeat_interleave(query.shape[1] // operand.shape[1], 1)
            for operand in (key, value)
        )
        scores = operators.sdpa_scores(
            self._product(torch.matmul, [query, key.mT], {}), query, options
        )
        pattern = self._softmax(scores, scores.detach().softmax(-1))
        return self._product(torch.matmul, [pattern, value], {})


def _derivative(function: Elementwise, x: Tensor) -> Tensor:
    point = x.requires_grad_()
    return torch.autograd.grad(function(point).sum(), point)[0]


def _closeness(x: Tensor) -> float:
    """Return the relative distance within which two inputs count as equal, for this dtype."""
    return 1e-3 if x.element_size() > 2 else 3e-2
