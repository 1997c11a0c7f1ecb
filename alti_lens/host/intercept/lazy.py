"""Stand-ins for the scores and the pattern of eager attention, which are never computed.

Each follows the usual steps (scale, cap, bias, mask, sink, softmax) as a `ComputedPattern`.
Whatever else is asked of one computes it after all, so it behaves as the tensor would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ... import compat
from ...kernels.patterns import ComputedPattern
from . import operators
from .operators import map_leaves

# The last three are what code for numerical safety makes: a row's maximum, a flag for rows that
# see nothing, and the zeros that go there. None changes a row that sees something.
Stage = Literal["scores", "weights", "maximum", "flag", "zeros"]
_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "requires_grad", "layout"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "element_size", "len"}
_CASTS = {"to", "float", "type", "type_as", "half", "bfloat16"}
_MASKED = -1e9


@dataclass(frozen=True)
class State:
    """How far the model's own code has come with a pattern."""

    form: ComputedPattern  # The queries and keys, with the steps that were taken so far.
    stage: Stage
    compute: Callable[[], Tensor]  # It makes the real tensor, if that is needed after all.


class Lazy(Tensor):
    """A tensor with a shape and no numbers, which notes the operations on it."""

    state: State
    computed: Tensor | None

    @classmethod
    def of(cls, state: State, shape: tuple[int, ...], like: Tensor) -> "Lazy":
        # NaN, so that code which went round torch's functions could not pass for right.
        filler = like.new_full((), torch.nan if like.is_floating_point() else 0)
        lazy = filler.expand(shape).as_subclass(cls)
        lazy.state, lazy.computed = state, None
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operators.parse(func).name
        with compat.without_subclass_dispatch():
            if name in _METADATA or (name == "expand_as" and not isinstance(args[0], Lazy)):
                return func(*args, **kwargs)
            if (result := _follow(func, name, args, kwargs)) is not None:
                return result
        args, kwargs = map_leaves(computed, (args, kwargs))
        return func(*args, **kwargs)


def stage(u: Any) -> Stage | None:
    return u.state.stage if isinstance(u, Lazy) and u.computed is None else None


def computed(u: Any) -> Any:
    if isinstance(u, Lazy) and u.computed is None:
        u.computed = u.state.compute()
    return u.computed if isinstance(u, Lazy) else u


def by_head(u: Tensor, batch: int) -> Tensor:
    """Give a tensor an axis for the heads, which some models fold into the batch."""
    return u.unflatten(0, (batch, -1)) if u.ndim == 3 and len(u) > 1 else u[(None,) * (4 - u.ndim)]


def _follow(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Give the stand-in for this call's result, or None if it is not one of the usual steps."""
    given = [*args, *kwargs.values()]
    given = [*given[0], *given[1:]] if name == "cat" else given
    lazies = [u for u in given if isinstance(u, Lazy)]
    if not lazies or not all(map(stage, lazies)):
        return None
    lazy = lazies[-1] if name == "where" else lazies[0]
    form, now, shape, like = lazy.state.form, lazy.state.stage, (*lazy.shape,), lazy.new_empty(())
    rest = [u for u in given if u is not lazy]
    if name in _CASTS and given[0] is lazy:
        like = func(like, *args[1:], **kwargs)
    elif name in ("view", "reshape") and given[0] is lazy:
        shape = func(*args, **kwargs).shape
    elif name in ("max", "amax", "all") and rest == [-1, True]:
        now, shape = "flag" if name == "all" else "maximum", (*shape[:-1], 1)
    elif name in ("isnan", "isneginf", "zeros_like") and not rest:
        now, like = ("zeros", like) if name == "zeros_like" else ("flag", like.bool())
    elif name == "softmax" and now == "scores" and rest[0] in (-1, len(shape) - 1):
        now, like = "weights", like.to(next((u for u in rest if type(u) is torch.dtype), like))
    elif name == "getitem" and now == "weights" and rest[0] == (..., slice(-1)):
        shape = (*shape[:-1], shape[-1] - 1)
    elif name == "cat" and now == "scores" and given[0] is lazy and rest[1:] == [-1]:
        if form.sinks is not None or rest[0].shape[-1] != 1:
            return None
        form, shape = replace(form, sinks=rest[0]), (*shape[:-1], shape[-1] + 1)
    elif not _changes_nothing(name, now, rest):
        if now != "scores" or len(lazies) > 1 or form.sinks is not None:
            return None
        if (rescored := _rescored(form, name, lazy, given, kwargs)) is None:
            return None
        form = rescored

    batch, heads, dests, sources = form.shape
    widths = (sources, 1 if now in ("maximum", "flag") else sources + (form.sinks is not None))
    fits = shape[-1] in widths and like.device == lazy.device
    if not fits or tuple(shape[:-1]) not in ((batch, heads, dests), (batch * heads, dests)):
        return None
    in_place = operators.parse(func).in_place
    # As they are now, since a later step may be in place.
    states = map_leaves(lambda u: u.state if isinstance(u, Lazy) else u, (args, kwargs))

    def compute() -> Tensor:
        args, kwargs = map_leaves(lambda u: u.compute() if isinstance(u, State) else u, states)
        return func(*args, **kwargs)

    if in_place and args[0] is lazy:
        lazy.state = State(form, now, compute)
        return lazy
    if name == "max":
        values = Lazy.of(State(form, now, lambda: compute()[0]), shape, like)
        indices = Lazy.of(State(form, now, lambda: compute()[1]), shape, like.long())
        return torch.return_types.max((values, indices))
    return None if in_place else Lazy.of(State(form, now, compute), shape, like)


def _changes_nothing(name: str, now: Stage, rest: list[Any]) -> bool:
    others = [*map(stage, rest)]
    return (
        (name in ("contiguous", "clone", "detach") and not rest)
        or (name == "dropout" and (rest[0] == 0 or rest[1] is False))
        or (name == "sub" and now == "scores" and others == ["maximum"])
        or (name == "masked_fill" and others[0] == "flag")
        or (name == "where" and now == "weights" and others == ["flag", "zeros"])
    )


def _rescored(
    form: ComputedPattern, name: str, lazy: Lazy, given: list[Any], kwargs: dict[str, Any]
) -> ComputedPattern | None:
    rest, is_bare = [u for u in given if u is not lazy], not (form.biases or form.allowed)

    def spread(u: Any) -> bool:
        if not isinstance(u, Tensor) or u.ndim > lazy.ndim:
            return False
        return all(n in (1, m) for n, m in zip(u.shape[::-1], lazy.shape[::-1], strict=False))

    def aligned(u: Tensor) -> Tensor:
        return by_head(u, form.shape[0]) if lazy.ndim == 3 else u[(None,) * (4 - u.ndim)]

    if kwargs:
        return None
    if name == "tanh" and is_bare and form.cap is None:
        return replace(form, cap=1.0)
    if name in ("add", "radd") and spread(rest[0]) and rest[0].is_floating_point():
        return replace(form, biases=(*form.biases, (aligned(rest[0]), 1.0)))
    if name == "masked_fill" and spread(rest[0]) and (_number(rest[1]) or 0) <= _MASKED:
        return replace(form, allowed=(*form.allowed, ~aligned(rest[0])))
    if name == "where" and spread(rest[0]) and (_number(rest[1]) or 0) <= _MASKED:
        mask = rest[0] if given[1] is lazy else ~rest[0]
        is_method = given[0] is lazy
        return replace(form, allowed=(*form.allowed, aligned(rest[0] if is_method else mask)))
    scales = name in ("mul", "rmul") or (name == "div" and given[0] is lazy)
    if scales and (factor := _number(rest[0]) or 0) > 0:
        factor = 1 / factor if name == "div" else factor
        form = replace(form, biases=tuple((u, f * factor) for u, f in form.biases))
        if form.cap is None:
            return replace(form, scale=form.scale * factor)
        return replace(form, cap=form.cap * factor)
    return None


def _number(u: Any) -> float | None:
    is_one = u.numel() == 1 if isinstance(u, Tensor) else isinstance(u, int | float)
    return float(u) if is_one else None
