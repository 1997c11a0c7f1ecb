"""Run code with its own values, but with the gradients of a model that is linear at this run.

Patterns, routers and norms' scales are constants. An activation is its input times the constant
`act(a) / a`, and a product of two branches is half each's. The output is then affine in the
input, so gradient x input splits it exactly, up to what the constants add. That is summed on the
way back, so the split can be checked.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...trace import Edits
from ..adapters import Host
from ..edits.changes import Change, watching
from ..intercept import operators
from .rules import (
    NORM_SCALES,
    PRODUCTS,
    Elementwise,
    Freeze,
    Function,
    Kwargs,
    OperatorRules,
    is_live,
    with_gradient,
)

# By name, which a function, its method and its operator share.
_CONSTANT = {*NORM_SCALES, "softmax", "sigmoid", "softplus", "exp", "var"}
_ELEMENTWISE = {"gelu", "silu", "mish", "elu", "tanh", "pow", "square", "clamp", "clip", "hardtanh"}
_BIAS_ARGUMENT = {"linear": 2, "addmm": 0, "conv1d": 2}


def by_ratio(source: Tensor, value: Tensor) -> Tensor:
    if not is_live(source):
        return value
    ratio = value.detach() / source.detach().where(source != 0, 1)
    return with_gradient(source, value, lambda g: g * ratio)


class HeldLinear(OperatorRules):
    """The rules of the model held linear. The user's hooks count as their edits."""

    rewritten: ClassVar = {*_CONSTANT, *_ELEMENTWISE, "mul"}
    follows_hooks = True
    refusal = (
        "The scores and biases miss the objective by {error:.3g}, so the model has a step that "
        "could not be held linear, such as a fused kernel. Use alti-logit, or "
        "integrated-gradients-signed."
    )

    def __init__(self) -> None:
        super().__init__()
        self._gates = WeakIdKeyDictionary()  # the `1 + tanh(...)` of a GELU that is written out

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        lent: list[Tensor] = []  # The activations that the user's hooks are working on.

        def given(activation: Tensor) -> Tensor:
            self.paused = True
            lent.append(activation)
            return activation.detach().clone()

        def report(change: Change | None, result: Tensor) -> Tensor:
            source = lent.pop()
            try:
                return source if change is None else self._edited(source, change)
            finally:
                self.paused = bool(lent)

        with super().on(host), ExitStack() as hooks:
            if host.hooks:
                hooks.enter_context(watching(host, report, given))
            yield

    def _edited(self, source: Tensor, change: Change) -> Tensor:
        output = change.after
        if is_live(source) and "scores" not in change.name:
            like = source if source.ndim > 2 else source[None]
            with torch.no_grad():
                edits, _ = change.as_edit(like.detach().float())
            output = with_gradient(source, output, lambda g: self._pull_edits(edits, g, like))
        # An edit in place reaches all that shares the tensor.
        return source.copy_(output) if change.in_place else output

    def _pull_edits(self, edits: Edits, gradient: Tensor, like: Tensor) -> Tensor:
        w = gradient.float().reshape(like.shape)
        for edit in edits:
            by_row = (w * edit.offset).flatten(1).sum(1).cpu()
            self.edits.append((edit.name, by_row))
            self.constants.append(by_row.sum())
            w = edit.pull(w)
        return w.to(gradient.dtype).reshape(gradient.shape)

    def _rule(self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]) -> Any:
        name, in_place = operators.parse(func)
        if name in _CONSTANT:
            return func(args[0].detach(), *args[1:], **kwargs)
        if name in _ELEMENTWISE:
            return self._elementwise(func, args, kwargs)
        if name == "normalize":
            return by_ratio(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name == "scaled_dot_product_attention":
            given = operators.sdpa_arguments(args, kwargs)
            return func(**given | {name: given[name].detach() for name in ("query", "key")})
        if name in ("mul", "rmul") or name in PRODUCTS:
            return self._product(func, args, kwargs, live)
        if name == "div" and is_live(args[1]):
            args[1] = args[1].detach()
        if name == "add" and in_place and len(live) == 1 and not is_live(args[0]):
            before = args[0].clone()
            self._count(output := func(*args, **kwargs), before)
            return output
        output = func(*args, **kwargs)
        if name in ("add", "radd", "sub", "rsub") and len(live) == 1:
            self._added(name, args, output, live[0])
        elif name == "cat" and len(live) < len(args[0]):  # As of scores and learned sinks.
            constants = [torch.zeros_like(u) if is_live(u) else u for u in args[0]]
            self._count(output, func(constants, *args[1:], **kwargs))
        elif name in _BIAS_ARGUMENT:
            bias = kwargs.get("bias", (*args, None, None)[_BIAS_ARGUMENT[name]])
            self._count(output, bias if bias is None or name != "conv1d" else bias[:, None])
        return output

    def _added(self, name: str, args: list[Any], output: Tensor, live: Tensor) -> None:
        first = args[0] is live
        sign = -1 if "sub" in name and first != (name == "rsub") else 1
        self._count(output, sign * args[first])
        if live in self._gates:
            self._gates[output] = True

    def _count(self, output: Tensor, constant: Any) -> None:
        if constant is not None:
            # A mask adds minus infinity where the gradient is zero.
            output.register_hook(lambda g: self.constants.append((g.float() * constant).nansum()))

    def _elementwise(self, func: Function, args: list[Any], kwargs: Kwargs) -> Tensor:
        output = by_ratio(args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
        if operators.parse(func).name == "tanh":
            self._gates[output] = True
        return output

    def _through_activation(self, function: Elementwise, x: Tensor, value: Tensor) -> Tensor:
        return by_ratio(x, value)

    def _through_norm(self, x: Tensor, value: Tensor, freeze: Freeze) -> Tensor:
        norm = freeze(x.detach().float())
        output = with_gradient(x, value, lambda g: norm.pull(g.float()).to(x.dtype))
        self._count(output, norm.bias)
        return output

    def _product(
        self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]
    ) -> Tensor:
        if len(live) == 2 and (gates := [u for u in live if u in self._gates]):
            args = [u.detach() if u is gates[0] else u for u in args]
        elif len(live) == 2:
            args = [with_share(u, 0.5) if is_live(u) else u for u in args]
            kwargs = {name: with_share(u, 0.5) if is_live(u) else u for name, u in kwargs.items()}
        output = func(*args, **kwargs)
        if (
            len(live) == 1
            and live[0] in self._gates
            and not all(isinstance(u, Tensor) for u in args)
        ):
            self._gates[output] = True
        return output


def with_share(u: Tensor, share: float) -> Tensor:
    """Return `u`, which passes on only a share of its gradient."""
    return with_gradient(u, u, lambda g: g * share) if is_live(u) else u
