"""Watch an attention module for the pattern and the values that it really mixes.

Under sdpa, those are the arguments of that function. Eager attention is made lazy, so that it too
never holds a whole pattern, and gives the same numbers.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ... import compat
from ...kernels.patterns import ComputedPattern
from ...trace import Pattern, StoredPattern
from ..adapters import Host
from ..intercept import operators
from ..intercept.hooks import intercept
from ..intercept.lazy import Lazy, State, by_head, computed, stage

# A pattern of fewer elements is quicker to make once and keep.
SMALL = 2**20
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_BIASED = {torch.baddbmm, Tensor.baddbmm}
SOFTMAX = {torch.softmax, Tensor.softmax, nn.functional.softmax}
_CPU_GROUPS = torch.__version__ >= "2.9"  # whether its fused attention lets heads share keys


@dataclass(frozen=True)
class Mixed:
    pattern: Pattern
    value: Float[Tensor, "batch src group d_head"]
    output: Tensor  # their product, as the model goes on with it


def needs_pattern(host: Host) -> bool:
    """Tell whether a user's hook reads or edits scores or patterns."""
    return any(re.search("pattern|scores|attn_drop|attention_drop", name) for name in host.hooks)


def stays_eager(elements: int, like: Tensor) -> bool:
    """Tell whether eager attention stays as it is. In float32 it never does: ours rounds less."""
    return elements < SMALL and like.dtype != torch.float32


class Watch(TorchFunctionMode):
    """One for a whole run. `shape` is `[batch, dest, src]` of the attention that is running."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.may_defer, self.paused = not needs_pattern(host), False
        self.shape, self.has_softmax, self.is_hooked = (0, 0, 0), False, bool(host.hooks)
        self.report: Callable[[Mixed], None] | None = None
        self._mask: tuple[Tensor, bool] | None = None  # the last one, and whether it is causal

    @contextmanager
    def on(
        self,
        module: nn.Module,
        end: nn.Module,
        shape: tuple[int, int, int],
        report: Callable[[Mixed], None],
    ) -> Iterator[None]:
        """Watch attention from the module's input to that of `end`, which takes the
        heads' outputs.
        """

        def start(_: Tensor) -> None:
            stop()
            self.shape, self.has_softmax, self.report = shape, False, report
            self.__enter__()

        def stop(_: Tensor | None = None) -> None:
            if self.report is not None:
                self.report = None
                self.__exit__(None, None, None)

        with intercept(module, "in", start), intercept(end, "in", stop, first=True):
            try:
                yield
            finally:
                stop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if self.paused:
            pass
        elif func is scaled_dot_product_attention:
            given: Any = operators.sdpa_arguments(args, kwargs)
            result = self._sdpa(lambda key: func(**given | {"key": key}), **given)
        elif func in SOFTMAX:
            self.has_softmax = True
        elif func in _PRODUCTS and len(args) == 2 and self.has_softmax:
            result = self._mix(*args)
        elif func in _PRODUCTS or func in _BIASED:
            result = self._score(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _fits(self, u: Tensor, *last: int) -> bool:
        rows = len(u) % self.shape[0] == 0 if u.ndim == 3 else u.shape[:-3] == self.shape[:1]
        return (
            u.ndim > 2
            and rows
            and all(n in (-1, m) for n, m in zip(last, u.shape[-2:], strict=True))
        )

    def _score(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        batch, dests, sources = self.shape
        *bias, query, key = (u for u in (*args, *kwargs.values()) if isinstance(u, Tensor))
        if not (self.may_defer and self._fits(query, dests, -1) and self._fits(key, -1, sources)):
            return None
        shape = (*query.shape[:-1], sources)
        if key.ndim != query.ndim or stays_eager(math.prod(shape), query) or stage(query):
            return None
        query, key = map(_as_autocast_would, (query, key))
        biases = [(by_head(u, batch), kwargs.get("beta", 1)) for u in bias]
        form = ComputedPattern(
            by_head(query, batch),
            by_head(key, batch).mT,
            kwargs.get("alpha", 1),
            biases=tuple(both for both in biases if both[1]),
        )
        return Lazy.of(State(form, "scores", partial(func, *args, **kwargs)), shape, query)

    def _mix(self, weights: Tensor, value: Tensor) -> Tensor | None:
        batch, dests, sources = self.shape
        if not (self._fits(weights, dests, sources) and self._fits(value, sources, -1)):
            return None
        values = by_head(value, batch)
        if isinstance(weights, Lazy) and stage(weights) == "weights":
            form = self._simplified(weights.state.form)
            return self._attend(form, values).reshape(*weights.shape[:-1], -1)
        weights = computed(weights)
        return self._reported(StoredPattern(by_head(weights, batch)), values, weights @ value)

    def _reported(self, pattern: Pattern, value: Tensor, z: Tensor) -> Tensor:
        assert self.report is not None
        self.report(Mixed(pattern, value.transpose(1, 2), z))
        return z.clone() if self.is_hooked else z  # A hook may edit it in place.

    def _sdpa(
        self,
        with_key: Callable[[Tensor], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor | None:
        _batch, dests, sources = self.shape
        if query.ndim != 4 or not (self._fits(query, dests, -1) and self._fits(key, sources, -1)):
            return None
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        query, key, value = map(_as_autocast_would, (query, key, value))
        form = ComputedPattern(query, key, scale, causal=bool(is_causal))
        if attn_mask is not None:
            mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
            is_bias = mask.is_floating_point()
            form = replace(form, biases=((mask, 1),)) if is_bias else replace(form, allowed=(mask,))
        if query.is_cpu:
            return self._attend(self._simplified(form), value)
        form = form.centred()
        return self._reported(form, value, with_key(form.key))

    def _attend(self, form: ComputedPattern, value: Tensor) -> Tensor:
        """Compute attention, fused where torch can, which on a CPU also gives the rows' totals."""
        z, form = None, form.centred()
        masks = [*(u if factor == 1 else factor * u for u, factor in form.biases), *form.allowed]
        if _is_fusable(form):
            query, mask = form.query.to(value), next(iter(masks), None)
            key, shared = form.key.to(value), value
            if not (_CPU_GROUPS and query.is_cpu and key.shape[1::2] == value.shape[1::2]):
                key, shared = (_per_head(u, form.shape[1]) for u in (key, value))
            if mask is not None and (mask.is_floating_point() or query.is_cpu):
                mask = _unbroken(
                    (mask if mask.is_floating_point() else mask.float().log()).to(value)
                )
            options: Any = {"is_causal": form.causal, "attn_mask": mask, "scale": form.scale}
            with_totals = compat.cpu_attention_with_totals()
            if with_totals and query.is_cpu and key.shape[-1] == value.shape[-1]:
                terms: Any = map(_unbroken, (query, key, shared))
                z, totals = with_totals(*terms, **options)
                if form.sinks is not None:
                    with_sinks = torch.logaddexp(totals, form.sinks[..., 0].to(totals))
                    z, totals = z * (totals - with_sinks).exp()[..., None].to(z), with_sinks
                form = replace(form, known_totals=totals)
            elif form.sinks is None:
                key, shared = (_per_head(u, form.shape[1]) for u in (key, shared))
                z = scaled_dot_product_attention(query, key, shared, **options)
        return self._reported(form, value, form.times(value) if z is None else z)

    def _simplified(self, form: ComputedPattern) -> ComputedPattern:
        """Drop masks that are merely causal. Only on a CPU are their values looked at."""
        if (
            not (form.query.is_cpu and (form.biases or form.allowed))
            or form.shape[2] != form.shape[3]
        ):
            return form
        biases = tuple(both for both in form.biases if not self._is_causal(both[0]))
        allowed = tuple(mask for mask in form.allowed if not self._is_causal(mask))
        causal = form.causal or len(biases + allowed) < len(form.biases + form.allowed)
        return replace(form, biases=biases, allowed=allowed, causal=causal)

    def _is_causal(self, mask: Tensor) -> bool:
        if mask.shape[1] != 1 or mask.shape[2] != mask.shape[3]:
            return False
        if self._mask is None or not self._mask[0].is_set_to(mask):
            past = torch.ones(mask.shape[2:], dtype=torch.bool, device="cpu").tril_()
            fits = (
                torch.where(past, mask == 0, mask < -1e9)
                if mask.is_floating_point()
                else mask == past
            )
            self._mask = mask, bool(fits.all())
        return self._mask[1]


def _as_autocast_would(u: Tensor) -> Tensor:
    """Round a factor as autocast does inside the product, so that we see the real pattern."""
    kind = u.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return u.to(torch.get_autocast_dtype(kind)) if is_cast else u


def _unbroken(u: Tensor) -> Tensor:
    """Make the last axis contiguous, as fused attention assumes, in torch 2.6 also of a mask."""
    return u if u.stride(-1) == 1 else u.contiguous()


def _per_head(u: Tensor, heads: int) -> Tensor:
    return u if u.shape[1] == heads else u.repeat_interleave(heads // u.shape[1], 1)


def _is_fusable(form: ComputedPattern) -> bool:
    return form.cap is None and len(form.biases + form.allowed) + form.causal < 2
