"""Run code with its own values, but with the gradients of a model that is linear at this run.

Patterns, routers and norms' scales are constants. An activation is its input times the constant
`act(a) / a`, and a product of two branches is half each's. The output is then affine in the
input, so gradient x input splits it exactly, up to what the constants add. That is summed on the
way back, so the split can be checked.
"""

from typing import Any, ClassVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..intercept import operators
from .rules import PRODUCTS, GradientRules, frozen_norm, is_live, with_gradient

# By name, which a function, its method and its operator share.
_CONSTANT = {
    "softmax",
    "sigmoid",
    "rsqrt",
    "sqrt",
    "softplus",
    "exp",
    "var",
    "std",
    "norm",
    "vector_norm",
    "linalg_vector_norm",
}
_ELEMENTWISE = {"gelu", "silu", "mish", "elu", "tanh", "pow", "square", "clamp", "clip", "hardtanh"}
_BIAS_ARGUMENT = {"linear": 2, "addmm": 0, "conv1d": 2}


def by_ratio(source: Tensor, value: Tensor) -> Tensor:
    if not is_live(source):
        return value
    ratio = value.detach() / source.detach().where(source != 0, 1)
    return with_gradient(source, value, lambda g: g * ratio)


class HeldLinear(GradientRules):
    """With `patterns`, gradients also go through the attention's softmax, as in AttnLRP."""

    rewritten: ClassVar = {*_CONSTANT, *_ELEMENTWISE, "mul"}

    def __init__(self, patterns: bool = False) -> None:
        super().__init__()
        self.patterns = patterns
        self.constants: list[Tensor] = []  # what each added, once the gradient has passed it
        self._gates = WeakIdKeyDictionary()  # the `1 + tanh(...)` of a GELU that is written out

    def _rule(self, func: Any, args: list[Any], kwargs: dict[str, Any], live: list[Tensor]) -> Any:
        name, in_place = operators.parse(func)
        if name == "softmax" and self.patterns and args[0].ndim > 2:
            return func(*args, **kwargs)
        if name in _CONSTANT:
            return func(args[0].detach(), *args[1:], **kwargs)
        if name in _ELEMENTWISE:
            return self._elementwise(func, args, kwargs)
        if name == "normalize":
            return by_ratio(args[0], func(args[0].detach(), *args[1:], **kwargs))
        if name in ("layer_norm", "rms_norm"):
            return self._norm(func, args, kwargs)
        if name == "scaled_dot_product_attention":
            return self._attention(func, args, kwargs)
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
            output.register_hook(
                lambda g: self.constants.append((g.float() * constant).sum().cpu())
            )

    def _elementwise(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        output = by_ratio(args[0], func(args[0].detach().clone(), *args[1:], **kwargs))
        if operators.parse(func).name == "tanh":
            self._gates[output] = True
        return output

    def _norm(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        x = args[0].detach()
        norm = frozen_norm(func, args, kwargs, x.float())
        value = func(x, *args[1:], **kwargs)
        output = with_gradient(args[0], value, lambda g: norm.pull(g.float()).to(args[0].dtype))
        self._count(output, norm.bias)
        return output

    def _attention(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        query, key, value = (
            args.pop(0) if args else kwargs.pop(n) for n in ("query", "key", "value")
        )
        if not self.patterns:
            return func(query.detach(), key.detach(), value, *args, **kwargs)
        shares = zip((query, key, value), (0.25, 0.25, 0.5), strict=True)
        return func(*(_part(u, share) for u, share in shares), *args, **kwargs)

    def _product(
        self, func: Any, args: list[Any], kwargs: dict[str, Any], live: list[Tensor]
    ) -> Tensor:
        if len(live) == 2 and (gates := [u for u in live if u in self._gates]):
            args = [u.detach() if u is gates[0] else u for u in args]
        elif len(live) == 2:
            args = [_part(u, 0.5) if is_live(u) else u for u in args]
            kwargs = {name: _part(u, 0.5) if is_live(u) else u for name, u in kwargs.items()}
        output = func(*args, **kwargs)
        if (
            len(live) == 1
            and live[0] in self._gates
            and not all(isinstance(u, Tensor) for u in args)
        ):
            self._gates[output] = True
        return output


def _part(u: Tensor, share: float) -> Tensor:
    return with_gradient(u, u, lambda g: g * share) if is_live(u) else u
