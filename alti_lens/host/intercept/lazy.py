"""Lazy tensors that stand in for the scores and the pattern of eager attention.

A lazy tensor records the usual steps (scale, cap, bias, mask, sink, softmax) in a
`ComputedPattern`, so the whole pattern is never held in memory. Any other operation computes the
real tensor first, so a lazy tensor always behaves as the real one would.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import torch
from torch import Tensor

from ... import compat
from ...kernels.patterns import ComputedPattern
from . import operators
from .operators import Args, Kwargs, TorchFunction, map_leaves

T = TypeVar("T")
# What a lazy tensor stands for. Code for numerical safety makes the last three: a row's maximum, a
# flag for fully masked rows, and the zeros that fill those rows. They change no other row.
Stage = Literal["scores", "weights", "maximum", "flag", "zeros"]
_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "requires_grad", "layout"}
_METADATA |= {"size", "dim", "numel", "is_floating_point", "element_size", "len"}
_CASTS = {"to", "float", "type", "type_as", "half", "bfloat16"}
_MASKED = -1e9  # A score of at most this counts as masked.


@dataclass(frozen=True)
class State:
    """The steps that the model's own code has applied to the scores so far."""

    form: ComputedPattern  # The queries and keys, with the steps that were taken so far.
    stage: Stage
    compute: Callable[[], Tensor]  # Computes the real tensor, in case it is needed.


class Lazy(Tensor):
    """A tensor with a shape and no values, which records the operations applied to it."""

    state: State
    computed: Tensor | None

    @classmethod
    def of(cls, state: State, shape: tuple[int, ...], like: Tensor) -> "Lazy":
        """Return a lazy tensor with the dtype and the device of `like`."""
        # NaN, so that code which bypasses torch's functions gives no plausible result.
        filler = like.new_full((), torch.nan if like.is_floating_point() else 0)
        lazy = filler.expand(shape).as_subclass(cls)
        lazy.state, lazy.computed = state, None
        return lazy

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = operators.parse(func).name
        with compat.without_subclass_dispatch():
            if name in _METADATA or (name == "expand_as" and not isinstance(args[0], Lazy)):
                return func(*args, **kwargs)
            result = _record_step(func, name, args, kwargs)
            if result is not None:
                return result
        real_args, real_kwargs = map_leaves(computed, (args, kwargs))
        return func(*real_args, **real_kwargs)


def stage(value: object) -> Stage | None:
    """Return what a lazy tensor stands for, or None if `value` is not lazy or is computed."""
    if isinstance(value, Lazy) and value.computed is None:
        return value.state.stage
    return None


def computed(value: T) -> T | Tensor:
    """Return the real tensor behind a lazy one. Any other value is returned as it is."""
    if not isinstance(value, Lazy):
        return value
    if value.computed is None:
        value.computed = value.state.compute()
    return value.computed


def by_head(tensor: Tensor, batch: int) -> Tensor:
    """Return a 4-D view with an axis for the heads, which some models fold into the batch."""
    if tensor.ndim == 3 and len(tensor) > 1:
        return tensor.unflatten(0, (batch, -1))
    return as_4d(tensor)


def as_4d(tensor: Tensor) -> Tensor:
    """Add leading axes of size 1 until the tensor has four."""
    return tensor[(None,) * (4 - tensor.ndim)]


def _record_step(
    func: TorchFunction, name: str, args: Args, kwargs: Kwargs
) -> Lazy | tuple[Tensor, ...] | None:
    """Return this call's lazy result, or None if the call is not one of the usual steps."""
    operands = [*args, *kwargs.values()]
    if name == "cat":
        operands = [*operands[0], *operands[1:]]
    lazies = [operand for operand in operands if isinstance(operand, Lazy)]
    if not lazies or not all(map(stage, lazies)):
        return None
    lazy = lazies[-1] if name == "where" else lazies[0]
    is_first = operands[0] is lazy
    rest = [operand for operand in operands if operand is not lazy]

    # These describe the result. Each kind of step changes some of them.
    form, kind, shape = lazy.state.form, lazy.state.stage, tuple(lazy.shape)
    like = lazy.new_empty(())  # Carries the dtype and the device.
    if name in _CASTS and is_first:
        like = func(like, *args[1:], **kwargs)
    elif name in ("view", "reshape") and is_first:
        shape = func(*args, **kwargs).shape
    elif name in ("max", "amax") and rest == [-1, True]:
        kind, shape = "maximum", (*shape[:-1], 1)
    elif name == "all" and rest == [-1, True]:
        kind, shape = "flag", (*shape[:-1], 1)
    elif name == "zeros_like" and not rest:
        kind = "zeros"
    elif name in ("isnan", "isneginf") and not rest:
        kind, like = "flag", like.bool()
    elif name == "softmax" and kind == "scores" and rest[0] in (-1, len(shape) - 1):
        dtypes = (operand for operand in rest if type(operand) is torch.dtype)
        kind, like = "weights", like.to(next(dtypes, like))
    elif name == "getitem" and kind == "weights" and rest[0] == (..., slice(-1)):  # Drops a sink.
        shape = (*shape[:-1], shape[-1] - 1)
    elif name == "cat" and kind == "scores" and is_first and rest[1:] == [-1]:  # Adds a sink.
        if form.sinks is not None or rest[0].shape[-1] != 1:
            return None
        form, shape = replace(form, sinks=rest[0]), (*shape[:-1], shape[-1] + 1)
    elif not _changes_nothing(name, kind, rest):
        if kind != "scores" or len(lazies) > 1 or form.sinks is not None or kwargs:
            return None
        rescored = _rescored(form, name, lazy, operands)
        if rescored is None:
            return None
        form = rescored

    if like.device != lazy.device or not _has_pattern_shape(shape, form, kind):
        return None
    in_place = operators.parse(func).in_place
    # Take the operands' states now, since a later step may change them in place.
    states = map_leaves(_state_of, (args, kwargs))

    def compute() -> Tensor:
        real_args, real_kwargs = map_leaves(_compute_state, states)
        return func(*real_args, **real_kwargs)

    if in_place and args[0] is lazy:
        lazy.state = State(form, kind, compute)
        return lazy
    if name == "max":
        values = Lazy.of(State(form, kind, lambda: compute()[0]), shape, like)
        indices = Lazy.of(State(form, kind, lambda: compute()[1]), shape, like.long())
        return torch.return_types.max((values, indices))
    if in_place:
        return None
    return Lazy.of(State(form, kind, compute), shape, like)


def _state_of(value: object) -> object:
    return value.state if isinstance(value, Lazy) else value


def _compute_state(value: object) -> object:
    return value.compute() if isinstance(value, State) else value


def _has_pattern_shape(shape: tuple[int, ...], form: ComputedPattern, kind: Stage) -> bool:
    """Tell whether a shape still has the pattern's rows, and a width that suits `kind`."""
    batch, heads, dests, sources = form.shape
    widths = [sources]
    if kind in ("maximum", "flag"):
        widths.append(1)
    elif form.sinks is not None:
        widths.append(sources + 1)
    rows = (batch, heads, dests), (batch * heads, dests)
    return shape[-1] in widths and tuple(shape[:-1]) in rows


def _changes_nothing(name: str, kind: Stage, rest: Args) -> bool:
    """Tell whether an operation leaves the pattern as it is. `rest` are its other operands."""
    other_stages = [stage(operand) for operand in rest]
    return (
        (name in ("contiguous", "clone", "detach") and not rest)
        or (name == "dropout" and (rest[0] == 0 or rest[1] is False))
        or (name == "sub" and kind == "scores" and other_stages == ["maximum"])
        or (name == "masked_fill" and other_stages[0] == "flag")
        or (name == "where" and kind == "weights" and other_stages == ["flag", "zeros"])
    )


def _rescored(
    form: ComputedPattern, name: str, lazy: Lazy, operands: Args
) -> ComputedPattern | None:
    """Return `form` with one more cap, bias, mask or scale, or None for any other operation."""
    rest = [operand for operand in operands if operand is not lazy]
    is_first = operands[0] is lazy

    def broadcasts(value: object) -> bool:
        if not isinstance(value, Tensor) or value.ndim > lazy.ndim:
            return False
        sizes = zip(value.shape[::-1], lazy.shape[::-1], strict=False)
        return all(size in (1, full_size) for size, full_size in sizes)

    def aligned(tensor: Tensor) -> Tensor:
        if lazy.ndim == 3:
            return by_head(tensor, form.shape[0])
        return as_4d(tensor)

    if name == "tanh" and not (form.biases or form.allowed) and form.cap is None:
        return replace(form, cap=1.0)
    if name in ("add", "radd") and broadcasts(rest[0]) and rest[0].is_floating_point():
        return replace(form, biases=(*form.biases, (aligned(rest[0]), 1.0)))
    if name in ("masked_fill", "where") and broadcasts(rest[0]) and _scalar(rest[1]) <= _MASKED:
        # `scores.where(mask, ...)` and `where(mask, scores, ...)` keep scores where `mask` is true.
        keeps_true = name == "where" and (is_first or operands[1] is lazy)
        allowed = rest[0] if keeps_true else ~rest[0]
        return replace(form, allowed=(*form.allowed, aligned(allowed)))
    if not (name in ("mul", "rmul") or (name == "div" and is_first)):
        return None
    factor = _scalar(rest[0])
    if not factor > 0:
        return None
    if name == "div":
        factor = 1 / factor
    form = replace(form, biases=tuple((bias, weight * factor) for bias, weight in form.biases))
    if form.cap is None:
        return replace(form, scale=form.scale * factor)
    return replace(form, cap=form.cap * factor)


def _scalar(value: object) -> float:
    """Return the value of a number or of a tensor with one element, and else zero."""
    if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    return 0
