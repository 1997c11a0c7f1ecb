"""The gradient rules of a model that is held linear at one run. The values do not change.

1. Attention patterns, routers and the scales of norms are constants.
2. An activation function is its input times the constant `act(a) / a`.
3. A product of two branches gives half of its gradient to each.

The output is then affine in the input, so gradient x input splits it exactly, apart from what
constants such as biases add. The backward pass sums those, so that the split can be checked.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...kernels import nonzero
from ...trace import Edits
from ..adapters import Host
from ..edits.changes import HookChange, watching
from ..intercept import operators
from ..intercept.operators import Args, Kwargs, TorchFunction
from .frozen_attention import FrozenAttention
from .rules import (
    NORM_SCALES,
    PRODUCTS,
    Elementwise,
    Freeze,
    OperatorRules,
    needs_gradient,
    with_derivatives,
    with_gradient,
)

T = TypeVar("T")
# Operators by the names that `operators.parse` returns.
_CONSTANT = {*NORM_SCALES, "softmax", "sigmoid", "softplus", "exp", "var"}
_ELEMENTWISE = {"gelu", "silu", "mish", "elu", "tanh", "pow", "square", "clamp", "clip", "hardtanh"}
_BIAS_ARGUMENT = {"linear": 2, "addmm": 0, "conv1d": 2}
_INPUT_ARGUMENT = {"linear": 0, "addmm": 1}  # The weight follows it.


class _Ratio(NamedTuple):
    """How an activation function's output depends on its input."""

    node: object  # The output's place in the graph, which an edit in place would change.
    source: Tensor
    ratio: Tensor


class HeldLinear(OperatorRules):
    """The rules of the model held linear. The user's hooks count as their edits."""

    rewritten: ClassVar = {*_CONSTANT, *_ELEMENTWISE, "mul"}
    follows_hooks = True
    freezes_patterns: ClassVar[bool] = True  # If not, attention's operations meet `_rule` too.
    refusal = (
        "The scores and biases miss the objective by {error:.3g}, so the model has a step that "
        "could not be held linear, such as a fused kernel. Use alti-logit, or "
        "integrated-gradients-signed."
    )

    def __init__(self) -> None:
        super().__init__()
        self._gates = WeakIdKeyDictionary()  # The `1 + tanh(...)` of a written-out GELU.
        self._ratios = WeakIdKeyDictionary()  # By the output of an activation function.
        self.attention = FrozenAttention()

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        lent: list[Tensor] = []  # The activations that the user's hooks are working on.

        def lend(activation: Tensor) -> Tensor:
            self.paused = True
            lent.append(activation)
            return activation.detach().clone()

        def report(change: HookChange | None, result: Tensor) -> Tensor:
            source = lent.pop()
            try:
                if change is None:
                    return source
                return self._edited(source, change)
            finally:
                self.paused = bool(lent)

        with super().on(host), ExitStack() as hooks:
            if host.hooks:
                hooks.enter_context(watching(host, report, lend))
            if self.freezes_patterns:
                hooks.enter_context(self.attention.on(host))
            yield

    def _edited(self, source: Tensor, change: HookChange) -> Tensor:
        """Return the result of a user's hook, with the gradient of its linearised edit."""
        output = change.after
        if needs_gradient(source) and "scores" not in change.name:
            like = source if source.ndim > 2 else source[None]
            with torch.no_grad():
                edits, _ = change.as_edit(like.detach().float())
            pull = partial(_pull_edits, self.constants, self.edits, edits, like.shape)
            output = with_gradient(source, output, pull)
        if change.in_place:  # Such an edit reaches all that shares the tensor.
            return source.copy_(output)
        return output

    def _rule(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Any:
        name, in_place = operators.parse(func)
        if name in _CONSTANT:
            return func(args[0].detach(), *args[1:], **kwargs)
        if name in _ELEMENTWISE:
            return self._elementwise(func, args, kwargs)
        if name == "normalize":
            return self._by_ratio(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name == "scaled_dot_product_attention":
            arguments = operators.sdpa_arguments(args, kwargs)
            frozen = {role: arguments[role].detach() for role in ("query", "key")}
            return func(**arguments | frozen)
        if name in ("mul", "rmul") or name in PRODUCTS:
            return self._product(func, args, kwargs, variables)
        if name == "div" and needs_gradient(args[1]):
            args = [args[0], args[1].detach(), *args[2:]]
        if name == "add" and in_place and len(variables) == 1 and not needs_gradient(args[0]):
            before = args[0].clone()
            output = func(*args, **kwargs)
            self._book_constant(output, before)
            return output
        output = _call_skipping_zeros(name, func, args, kwargs)
        if name in ("add", "radd", "sub", "rsub") and len(variables) == 1:
            self._book_summand(name, args, output, variables[0])
        elif name == "cat" and len(variables) < len(args[0]):  # Such as scores and learned sinks.
            constants = [
                torch.zeros_like(operand) if needs_gradient(operand) else operand
                for operand in args[0]
            ]
            self._book_constant(output, func(constants, *args[1:], **kwargs))
        elif name in _BIAS_ARGUMENT:
            bias = kwargs.get("bias", (*args, None, None)[_BIAS_ARGUMENT[name]])
            if bias is not None and name == "conv1d":
                bias = bias[:, None]
            self._book_constant(output, bias)
        return output

    def _book_summand(self, name: str, args: Args, output: Tensor, variable: Tensor) -> None:
        """Book the constant operand of an addition or a subtraction, with its sign."""
        if args[0] is variable:
            constant, is_subtracted = args[1], name == "sub"
        else:
            constant, is_subtracted = args[0], name == "rsub"
        sign = -1 if is_subtracted else 1
        self._book_constant(output, sign * constant)
        if variable in self._gates:
            self._gates[output] = True

    def _book_constant(self, output: Tensor, constant: Tensor | float | None) -> None:
        """Make the backward pass record gradient x `constant`, which is a term of `output`."""
        if constant is None:
            return
        constants = self.constants

        def book(gradient: Tensor | None) -> None:
            if gradient is not None:
                total = gradient.float().sum_to_size(getattr(constant, "shape", ()))
                # A mask adds minus infinity where the gradient is zero.
                constants.append((total * constant).nansum())

        output.register_hook(book)

    def _elementwise(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor:
        output = self._by_ratio(args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
        if operators.parse(func).name == "tanh":
            self._gates[output] = True
        return output

    def _through_activation(self, function: Elementwise, x: Tensor, value: Tensor) -> Tensor:
        return self._by_ratio(x, value)

    def _by_ratio(self, source: Tensor, value: Tensor) -> Tensor:
        """Return `value`, with the constant ratio `value / source` as its derivative."""
        if not needs_gradient(source):
            return value
        ratio = (value.detach() / source.detach()).nan_to_num_(0, 0, 0)
        output = with_derivatives(value, (source, ratio))
        self._ratios[output] = _Ratio(output.grad_fn, source, ratio)
        return output

    def _through_norm(self, x: Tensor, value: Tensor, freeze: Freeze) -> Tensor:
        norm = freeze(x.detach().float())
        output = with_gradient(x, value, lambda grad: norm.pull(grad.float()).to(x.dtype))
        self._book_constant(output, norm.bias)
        return output

    def _product(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Tensor:
        """Return a product whose two variables share its gradient. A GELU's gate is constant."""
        if len(variables) == 2:
            gates = [operand for operand in variables if operand in self._gates]
            if gates:
                args = [operand.detach() if operand is gates[0] else operand for operand in args]
            elif operators.parse(func).name == "mul" and len(args) == 2:
                value = args[0].detach() * args[1].detach()
                return with_derivatives(
                    value, self._half_derivative(*args), self._half_derivative(*args[::-1])
                )
            else:
                args = [with_share(operand, 0.5) for operand in args]
                kwargs = {name: with_share(operand, 0.5) for name, operand in kwargs.items()}
        output = func(*args, **kwargs)
        scales_gate = len(variables) == 1 and variables[0] in self._gates
        if scales_gate and not all(isinstance(operand, Tensor) for operand in args):
            self._gates[output] = True
        return output

    def _half_derivative(self, operand: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Return where an operand's half of a product's gradient goes, and the derivative there.

        An activation's output is passed over, so that a gated MLP keeps two tensors and not three.
        """
        derivative = other.detach() / 2
        known = self._ratios.get(operand)
        if known is None or known.node is not operand.grad_fn:
            return operand, derivative
        return known.source, derivative * known.ratio


def _pull_edits(
    constants: list[Tensor],
    booked: list[tuple[str, Tensor]],
    edits: Edits,
    shape: torch.Size,
    gradient: Tensor,
) -> Tensor:
    """Return the gradient before the edits, and book what their offsets add."""
    pulled = gradient.float().reshape(shape)
    for edit in edits:
        by_row = (pulled * edit.offset).flatten(1).sum(1).cpu()
        booked.append((edit.name, by_row))
        constants.append(by_row.sum())
        pulled = edit.pull(pulled)
    return pulled.to(gradient.dtype).reshape(gradient.shape)


def _call_skipping_zeros(name: str, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Return `func(*args, **kwargs)`. A linear layer's backward pass then skips zeros."""
    index = _INPUT_ARGUMENT.get(name)
    if index is None or kwargs or not nonzero.pays(args[index + 1]):
        return func(*args, **kwargs)
    x, weight = args[index : index + 2]
    if any(needs_gradient(operand) for operand in args if operand is not x):
        return func(*args)
    value = func(*args[:index], x.detach(), *args[index + 1 :])
    matrix = weight if name == "linear" else weight.T
    return with_gradient(x, value, partial(nonzero.times, matrix=matrix))


def with_share(operand: T, share: float) -> T | Tensor:
    """Return the same values, which pass on only `share` of their gradient, if they have one."""
    if isinstance(operand, Tensor) and operand.requires_grad:
        return with_gradient(operand, operand, lambda grad: grad * share)
    return operand
