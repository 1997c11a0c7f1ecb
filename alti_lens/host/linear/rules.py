"""Run code with its own values, but with gradients that follow rules of our choosing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import compat
from ...trace import FrozenNorm, centre
from ..intercept import operators
from ..intercept.hooks import intercept

PRODUCTS = {"matmul", "bmm", "einsum", "baddbmm"}


class _Gradient(torch.autograd.Function):
    """`value`, whose gradient goes to `source` through `pull`."""

    @staticmethod
    def forward(context: Any, source: Tensor, value: Tensor, pull: Any) -> Tensor:
        context.pull = pull
        return value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.pull(gradient), None, None


def with_gradient(source: Tensor, value: Tensor, pull: Any) -> Tensor:
    # A copy, since autograd forbids edits in place of what a function merely hands on.
    return _Gradient.apply(source, value.detach(), pull).clone()


def is_live(u: Any) -> bool:
    return isinstance(u, Tensor) and u.requires_grad


def frozen_norm(func: Any, args: list[Any], kwargs: dict[str, Any], u: Tensor) -> FrozenNorm:
    """Read a call of torch's `layer_norm` or `rms_norm`, and hold it at its scale for `u`."""
    centres = operators.parse(func).name == "layer_norm"
    names = ("normalized_shape", "weight", *(["bias"] if centres else []), "eps")
    given = dict(zip(names, args[1:], strict=False)) | kwargs
    eps = given.get("eps") or (1e-5 if centres else torch.finfo(args[0].dtype).eps)
    sigma = ((centre(u) if centres else u).square().mean(-1, keepdim=True) + eps).sqrt()
    return FrozenNorm(centres, given.get("weight"), given.get("bias"), sigma)


class GradientRules(TorchFunctionMode):
    """Hands each operation on a tensor that depends on the input to `_rule`."""

    rewritten: ClassVar[set[str]]  # The operators whose rule cannot work in place.
    paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        # Without the weights' own gradients, whatever requires one comes from the input.
        args = [
            u.detach() if isinstance(u, nn.Parameter) and operators.parse(func).name != "set" else u
            for u in args
        ]
        kwargs = {k: u.detach() if isinstance(u, nn.Parameter) else u for k, u in kwargs.items()}
        if not (live := [u for u in (*args, *kwargs.values()) if is_live(u)]):
            return func(*args, **kwargs)
        name, in_place = operators.parse(func)
        if (in_place or kwargs.get("inplace")) and name in self.rewritten:
            # The rules work on copies, and the model goes on with the tensor that it gave.
            target, args[0] = args[0], args[0].clone()
            live = [args[0] if u is target else u for u in live]
            return target.copy_(self._rule(func, args, kwargs, live))
        return self._rule(func, args, kwargs, live)

    def _rule(self, func: Any, args: list[Any], kwargs: dict[str, Any], live: list[Tensor]) -> Any:
        raise NotImplementedError


@contextmanager
def gelus_as_wholes(
    model: nn.Module, rule: Callable[[nn.Module, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Let `rule(module, input, output)` give each GELU module's output its gradient.

    Some have a backward pass of their own, which no rule for an operator would meet.
    """
    inputs: list[Tensor] = []

    def before(given: Tensor) -> Tensor:
        inputs.append(given)
        return given.detach()

    def after(module: nn.Module, value: Tensor) -> Tensor:
        return rule(module, inputs.pop(), value)

    with ExitStack() as hooks:
        for module in model.modules():
            if "gelu" in type(module).__name__.lower() and not compat.children(module):
                hooks.enter_context(intercept(module, "in", before))
                hooks.enter_context(intercept(module, "", partial(after, module), first=True))
        yield
