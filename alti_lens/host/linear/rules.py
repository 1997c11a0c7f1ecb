"""Run code with its own values, but with gradients that follow rules of our choosing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import compat
from ...trace import FrozenNorm, centre
from ..adapters import Host
from ..intercept import operators
from ..intercept.hooks import intercept
from ..structure import norms

PRODUCTS = {"matmul", "bmm", "einsum", "baddbmm"}
NORM_SCALES = {"rsqrt", "sqrt", "std", "norm", "vector_norm", "linalg_vector_norm"}
_SCALES = {*NORM_SCALES, "layer_norm", "rms_norm", "normalize"}

Function = Callable[..., Any]  # One of torch's.
Kwargs = dict[str, Any]
Elementwise = Callable[[Tensor], Tensor]
Freeze = Callable[[Tensor], FrozenNorm]  # Holds a norm at the scale that it has for an input.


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


def _frozen_norm(func: Function, args: list[Any], kwargs: Kwargs, u: Tensor) -> FrozenNorm:
    """Read a call of torch's `layer_norm` or `rms_norm`, and hold it at its scale for `u`."""
    centres = operators.parse(func).name == "layer_norm"
    names = ("normalized_shape", "weight", *(["bias"] if centres else []), "eps")
    given = dict(zip(names, args[1:], strict=False)) | kwargs
    eps = given.get("eps") or (1e-5 if centres else torch.finfo(args[0].dtype).eps)
    sigma = ((centre(u) if centres else u).square().mean(-1, keepdim=True) + eps).sqrt()
    return FrozenNorm(centres, given.get("weight"), given.get("bias"), sigma)


class Rules:
    """The rules of a linearised run. These are the plain gradient's, which others change."""

    # Whether gradient x input and the `constants` sum to the output, and what to say if not.
    adds_up: ClassVar[bool] = False
    refusal: ClassVar[str] = ""
    # Whether a user's hook counts as an edit, and not as a part of the model.
    follows_hooks: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        # A backward pass fills these: what each bias added, and what each edit added to each row.
        self.constants: list[Float[Tensor, ""]] = []
        self.edits: list[tuple[str, Float[Tensor, " batch"]]] = []

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        """Apply the rules to the forward pass inside."""
        yield


class OperatorRules(Rules, TorchFunctionMode):
    """Hands each operation on a tensor that depends on the input to `_rule`.

    A fused kernel hides its operations, so activations and norms also have rules as whole modules.
    """

    adds_up = True
    rewritten: ClassVar[set[str]]  # The operators whose rule cannot work in place.
    paused = False
    _scales_seen = 0  # How many operations have computed a norm's scale.

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in (host.inner or host.model).modules():
                if _is_activation(module):
                    self._hook_activation(module, hooks)
                elif norms.is_norm(module):
                    self._hook_norm(module, hooks)
            with self:
                yield

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.paused or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        name, in_place = operators.parse(func)
        # Without the weights' own gradients, whatever requires one comes from the input.
        args = [u.detach() if isinstance(u, nn.Parameter) and name != "set" else u for u in args]
        kwargs = {k: u.detach() if isinstance(u, nn.Parameter) else u for k, u in kwargs.items()}
        operands = args[0] if name == "cat" and args else (*args, *kwargs.values())
        live = [u for u in operands if is_live(u)]
        if not live:
            return func(*args, **kwargs)
        self._scales_seen += name in _SCALES
        if name in ("layer_norm", "rms_norm"):
            value = func(args[0].detach(), *args[1:], **kwargs)
            return self._through_norm(args[0], value, partial(_frozen_norm, func, args, kwargs))
        if (in_place or kwargs.get("inplace")) and name in self.rewritten:
            # The rules work on copies, and the model goes on with the tensor that it gave.
            target, args[0] = args[0], args[0].clone()
            live = [args[0] if u is target else u for u in live]
            return target.copy_(self._rule(func, args, kwargs, live))
        return self._rule(func, args, kwargs, live)

    def _rule(self, func: Function, args: list[Any], kwargs: Kwargs, live: list[Tensor]) -> Any:
        """Return `func(*args, **kwargs)`, with these rules' gradient. `live` need gradients."""
        raise NotImplementedError

    def _through_activation(self, function: Elementwise, x: Tensor, value: Tensor) -> Tensor:
        """Return `value`, which is `function(x)`, with these rules' gradient."""
        raise NotImplementedError

    def _through_norm(self, x: Tensor, value: Tensor, freeze: Freeze) -> Tensor:
        """Return `value`, which is a norm of `x`, with these rules' gradient."""
        raise NotImplementedError

    @contextmanager
    def _pause(self) -> Iterator[None]:
        was_paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = was_paused

    def _hook_activation(self, module: nn.Module, hooks: ExitStack) -> None:
        inputs: list[Tensor] = []

        def before(x: Tensor) -> Tensor:
            inputs.append(x)
            return x.detach().clone() if getattr(module, "inplace", False) else x.detach()

        def after(value: Tensor) -> Tensor:
            x = inputs.pop()
            with self._pause():
                return self._through_activation(module.forward, x, value) if is_live(x) else value

        hooks.enter_context(intercept(module, "in", before))
        hooks.enter_context(intercept(module, "", after, first=True))

    def _hook_norm(self, module: nn.Module, hooks: ExitStack) -> None:
        """Give a norm its gradient from outside, if it runs without showing its scale."""
        calls: list[tuple[Tensor, int]] = []

        def after(value: Tensor) -> Tensor | None:
            x, scales_before = calls.pop()
            if self._scales_seen > scales_before or self.paused or not is_live(x):
                return None
            with self._pause():
                if norms.fitted(module, x.detach(), value.detach()) is None:
                    return None  # It does more than a norm, so the run's sum has to judge it.
                self._scales_seen += 1
                return self._through_norm(x, value, partial(norms.measured, module, dtype=x.dtype))

        hooks.enter_context(intercept(module, "in", lambda x: calls.append((x, self._scales_seen))))
        hooks.enter_context(intercept(module, "", after, first=True))


def _is_activation(module: nn.Module) -> bool:
    name, home = type(module).__name__.lower(), type(module).__module__
    is_known = "gelu" in name or "silu" in name or home == "transformers.activations"
    return is_known and not compat.children(module)
