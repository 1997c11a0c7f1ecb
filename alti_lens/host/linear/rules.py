"""Base classes for rules that keep a forward pass's values and change its gradients."""

from collections.abc import Callable, Iterator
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
from ..intercept.operators import Args, Kwargs, TorchFunction
from ..structure import norms

PRODUCTS = {"matmul", "bmm", "einsum", "baddbmm"}
NORM_SCALES = {"rsqrt", "sqrt", "std", "norm", "vector_norm", "linalg_vector_norm"}
_SCALES = {*NORM_SCALES, "layer_norm", "rms_norm", "normalize"}

Elementwise = Callable[[Tensor], Tensor]
Freeze = Callable[[Tensor], FrozenNorm]  # Freezes a norm at its scale for an input.
# Maps the gradient at an output to the gradient at the input. None stands for zeros.
Pull = Callable[[Tensor], Tensor | None]


class _CustomGradient(torch.autograd.Function):
    """The autograd function behind `with_gradient`."""

    @staticmethod
    def forward(context: Any, value: list[Tensor], pull: Pull, _source: Tensor) -> Tensor:
        # The value comes in a list, since autograd forbids in-place edits of a returned input.
        context.pull = pull
        context.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None, Tensor | None]:
        return None, None, None if gradient is None else context.pull(gradient)


def with_gradient(source: Tensor, value: Tensor, pull: Pull) -> Tensor:
    """Return `value`, with a gradient that reaches `source` as `pull(gradient)`."""
    return _CustomGradient.apply([value], pull, source)


class _ConstantDerivatives(torch.autograd.Function):
    """The autograd function behind `with_derivatives`. A last backward pass frees its factors."""

    @staticmethod
    def forward(context: Any, value: list[Tensor], factors: list[Tensor], *_: Tensor) -> Tensor:
        context.save_for_backward(*factors)
        context.set_materialize_grads(False)
        return value[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        factors = context.saved_tensors
        return None, None, *(None if gradient is None else gradient * one for one in factors)


def with_derivatives(value: Tensor, *derivatives: tuple[Tensor, Tensor]) -> Tensor:
    """Return `value`, with a constant elementwise derivative for each (source, factor) pair."""
    sources, factors = zip(*derivatives, strict=True)
    return _ConstantDerivatives.apply([value], list(factors), *sources)


def needs_gradient(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad


def _detached_if_weight(operand: object) -> object:
    return operand.detach() if isinstance(operand, nn.Parameter) else operand


def _frozen_norm(func: TorchFunction, args: Args, kwargs: Kwargs, x: Tensor) -> FrozenNorm:
    """Return the norm of a `layer_norm` or `rms_norm` call, frozen at its scale for `x`."""
    centres = operators.parse(func).name == "layer_norm"
    if centres:
        names = ["normalized_shape", "weight", "bias", "eps"]
        default_eps = 1e-5
        x = centre(x)
    else:
        names = ["normalized_shape", "weight", "eps"]
        default_eps = torch.finfo(args[0].dtype).eps
    arguments = dict(zip(names, args[1:], strict=False)) | kwargs
    eps = arguments.get("eps") or default_eps
    sigma = (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return FrozenNorm(centres, arguments.get("weight"), arguments.get("bias"), sigma)


class Rules:
    """The gradient rules of a linearised run. This base class keeps the plain gradient."""

    # Whether gradient x input and the `constants` must sum to the output, and the error if not.
    adds_up: ClassVar[bool] = False
    refusal: ClassVar[str] = ""
    # Whether a user's hook counts as an edit, and not as a part of the model.
    follows_hooks: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.tolerance = 0.0  # The relative error that these rules have seen the model make.
        # A backward pass fills these: what each bias added, and what each edit added to each row.
        # Its hooks must hold only these lists. The rules hold tensors of the graph, so a hook that
        # held the rules would close a cycle which Python cannot collect.
        self.constants: list[Float[Tensor, ""]] = []
        self.edits: list[tuple[str, Float[Tensor, " batch"]]] = []

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        """Return a context within which forward passes follow these rules."""
        yield


class OperatorRules(Rules, TorchFunctionMode):
    """Rules that apply `_rule` to each operation on a tensor that depends on the input.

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
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.paused or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        name, in_place = operators.parse(func)
        # With the weights detached, a tensor requires a gradient only if it depends on the input.
        if name != "set":
            args = [_detached_if_weight(operand) for operand in args]
        kwargs = {key: _detached_if_weight(operand) for key, operand in kwargs.items()}
        operands = (*args, *kwargs.values())
        if name == "cat" and args:
            operands = args[0]
        variables = [operand for operand in operands if needs_gradient(operand)]
        if not variables:
            return func(*args, **kwargs)
        if name in _SCALES:
            self._scales_seen += 1
        if name in ("layer_norm", "rms_norm"):
            value = func(args[0].detach(), *args[1:], **kwargs)
            return self._through_norm(args[0], value, partial(_frozen_norm, func, args, kwargs))
        if (in_place or kwargs.get("inplace")) and name in self.rewritten:
            # The rules work on copies, and the model continues with its own tensor.
            target = args[0]
            args = [target.clone(), *args[1:]]
            variables = [args[0] if operand is target else operand for operand in variables]
            return target.copy_(self._rule(func, args, kwargs, variables))
        return self._rule(func, args, kwargs, variables)

    def _rule(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, variables: list[Tensor]
    ) -> Any:
        """Return `func(*args, **kwargs)`, with the gradient of these rules.

        `variables` are the operands that depend on the input.
        """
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
        """Run an activation module outside the graph, then attach the gradient of these rules."""
        inputs: list[Tensor] = []

        def before(x: Tensor) -> Tensor:
            inputs.append(x)
            if getattr(module, "inplace", False):
                return x.detach().clone()
            return x.detach()

        def after(value: Tensor) -> Tensor:
            x = inputs.pop()
            with self._pause():
                if not needs_gradient(x):
                    return value
                return self._through_activation(module.forward, x, value)

        hooks.enter_context(intercept(module, "in", before))
        hooks.enter_context(intercept(module, "", after, first=True))

    def _hook_norm(self, module: nn.Module, hooks: ExitStack) -> None:
        """Attach a gradient to a norm module whose scale came from no visible operation."""
        calls: list[tuple[Tensor, int]] = []

        def after(value: Tensor) -> Tensor | None:
            x, scales_before = calls.pop()
            if self._scales_seen > scales_before or self.paused or not needs_gradient(x):
                return None
            with self._pause():
                if norms.fitted(module, x.detach(), value.detach()) is None:
                    return None  # The module is more than a norm. The run's sum will check it.
                self._scales_seen += 1
                return self._through_norm(x, value, partial(norms.measured, module, dtype=x.dtype))

        hooks.enter_context(intercept(module, "in", lambda x: calls.append((x, self._scales_seen))))
        hooks.enter_context(intercept(module, "", after, first=True))


def _is_activation(module: nn.Module) -> bool:
    """Tell whether a module is an elementwise activation function, such as GELU."""
    name, package = type(module).__name__.lower(), type(module).__module__
    is_known = "gelu" in name or "silu" in name or package == "transformers.activations"
    return is_known and not compat.children(module)
