"""Capture the pattern and the values that an attention module really multiplies.

Under sdpa, both follow from the arguments of that function. Eager attention gets lazy scores, so
that it never holds a whole pattern either, and gives the same numbers as sdpa.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .. import compat
from ..kernels.patterns import ComputedPattern
from ..trace import StoredPattern
from .adapters import Host
from .intercept import operators
from .intercept.hooks import intercept
from .intercept.lazy import Lazy, State, as_4d, by_head, computed, stage
from .intercept.operators import Args, Kwargs, TorchFunction

# A pattern of fewer elements is quicker to make once and keep.
SMALL = 2**20
# The end of the error for an attention that `Watch` does not recognise.
NO_PATTERN = (
    "exposes no pattern: it uses neither a softmax nor torch's sdpa. Load the model with "
    "attn_implementation='sdpa' or 'eager'."
)
_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_BIASED = {torch.baddbmm, Tensor.baddbmm}
SOFTMAX = {torch.softmax, Tensor.softmax, nn.functional.softmax}
_CPU_GROUPS = torch.__version__ >= "2.9"  # Whether fused CPU attention lets heads share keys.


@dataclass(frozen=True)
class Mixed:
    """The pattern and the values of one attention call."""

    pattern: ComputedPattern | StoredPattern
    value: Float[Tensor, "batch src group d_head"]
    output: Tensor  # Their product, which the model continues with.


# Receives an attention, and may return another tensor to stand for its output.
Report = Callable[[Mixed], Tensor | None]


class _SdpaOptions(TypedDict):
    is_causal: bool
    attn_mask: Tensor | None
    scale: float


def needs_pattern(host: Host) -> bool:
    """Tell whether a user's hook reads or edits scores or patterns."""
    return any(re.search("pattern|scores|attn_drop|attention_drop", name) for name in host.hooks)


def stays_eager(elements: int, like: Tensor) -> bool:
    """Tell whether eager attention with a pattern of this many elements is left as it is.

    In float32 it never is, because our computation rounds less.
    """
    return elements < SMALL and like.dtype != torch.float32


class Watch(TorchFunctionMode):
    """A function mode that captures attention. One instance serves a whole run."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.may_defer = not needs_pattern(host)  # Whether scores may be lazy.
        self.is_hooked = bool(host.hooks)
        self.paused = False
        self.shape = (0, 0, 0)  # The `[batch, dest, src]` of the attention that is running.
        self.has_softmax = False  # Whether that attention has reached its softmax.
        self.report: Report | None = None
        self._mask: tuple[Tensor, bool] | None = None  # The last mask, and whether it is causal.

    @contextmanager
    def on(
        self,
        module: nn.Module,
        end: nn.Module,
        shape: tuple[int, int, int] | None,
        report: Report,
    ) -> Iterator[None]:
        """Call `report` with each attention of this `[batch, dest, src]` shape in `module`.

        The mode is active from the input of `module` to the input of `end`, which takes the heads'
        outputs. With no shape, the module attends over the positions of its own input.
        """

        def start(x: Tensor) -> None:
            stop()
            self.shape = shape or (x.shape[0], x.shape[1], x.shape[1])
            self.has_softmax, self.report = False, report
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

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        result = None
        if func is scaled_dot_product_attention:
            arguments = operators.sdpa_arguments(args, kwargs)
            result = self._sdpa(lambda key: func(**arguments | {"key": key}), **arguments)
        elif func in SOFTMAX:
            self.has_softmax = True
        elif func in _PRODUCTS and len(args) == 2 and self.has_softmax:
            result = self._times_values(*args)
        elif func in _PRODUCTS or func in _BIASED:
            result = self._lazy_scores(func, args, kwargs)
        if result is None:
            return func(*args, **kwargs)
        return result

    def _fits(self, tensor: Tensor, rows: int, columns: int) -> bool:
        """Tell whether a tensor has this batch and these last two sizes, where -1 is any size."""
        if tensor.ndim < 3:
            return False
        if tensor.ndim == 3:  # The heads are folded into the batch.
            has_batch = len(tensor) % self.shape[0] == 0
        else:
            has_batch = tensor.shape[:-3] == self.shape[:1]
        return has_batch and rows in (-1, tensor.shape[-2]) and columns in (-1, tensor.shape[-1])

    def _lazy_scores(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Tensor | None:
        """Return lazy scores if this is the product of queries and keys, and else None."""
        batch, dests, sources = self.shape
        *bias, query, key = (
            operand for operand in (*args, *kwargs.values()) if isinstance(operand, Tensor)
        )
        if not (self.may_defer and self._fits(query, dests, -1) and self._fits(key, -1, sources)):
            return None
        shape = (*query.shape[:-1], sources)
        if key.ndim != query.ndim or stays_eager(math.prod(shape), query) or stage(query):
            return None
        # The pattern is a constant, also if the real scores have to be computed after all.
        args, kwargs = operators.map_leaves(_detached, (args, kwargs))
        query, key = (_as_autocast_would(factor.detach()) for factor in (query, key))
        beta = kwargs.get("beta", 1)
        biases = tuple((by_head(operand.detach(), batch), beta) for operand in bias if beta)
        form = ComputedPattern(
            by_head(query, batch),
            by_head(key, batch).mT,
            kwargs.get("alpha", 1),
            biases=biases,
        )
        return Lazy.of(State(form, "scores", partial(func, *args, **kwargs)), shape, query)

    def _times_values(self, weights: Tensor, value: Tensor) -> Tensor | None:
        """Return and report `weights @ value`, or return None if the shapes are not attention's."""
        batch, dests, sources = self.shape
        if not (self._fits(weights, dests, sources) and self._fits(value, sources, -1)):
            return None
        values = by_head(value, batch)
        if isinstance(weights, Lazy) and stage(weights) == "weights":
            form = self._simplified(weights.state.form)
            return self._attend(form, values).reshape(*weights.shape[:-1], -1)
        weights = computed(weights).detach()
        z = weights @ value.detach()
        return self._reported(StoredPattern(by_head(weights, batch)), values, z)

    def _reported(
        self, pattern: ComputedPattern | StoredPattern, value: Tensor, z: Tensor
    ) -> Tensor:
        """Report an attention, and return the heads' outputs for the model to continue with."""
        assert self.report is not None
        replacement = self.report(Mixed(pattern, value.transpose(1, 2), z))
        if replacement is not None:
            z = replacement
        if self.is_hooked:  # A hook may edit the output in place.
            return z.clone()
        return z

    def _sdpa(
        self,
        with_key: Callable[[Tensor], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        **_: object,
    ) -> Tensor | None:
        """Return and report an sdpa call's output, or return None if its shapes do not fit.

        `with_key` makes the original call with other keys.
        """
        _batch, dests, sources = self.shape
        if query.ndim != 4 or not (self._fits(query, dests, -1) and self._fits(key, sources, -1)):
            return None
        if scale is None:
            scale = query.shape[-1] ** -0.5
        query, key, value = map(_as_autocast_would, (query, key, value))
        form = ComputedPattern(query.detach(), key.detach(), scale, causal=bool(is_causal))
        if attn_mask is not None:
            mask = as_4d(attn_mask.detach())
            if mask.is_floating_point():
                form = replace(form, biases=((mask, 1),))
            else:
                form = replace(form, allowed=(mask,))
        if query.is_cpu:
            return self._attend(self._simplified(form), value)
        form = form.centred()
        with torch.no_grad():
            z = with_key(form.key)
        return self._reported(form, value, z)

    def _attend(self, form: ComputedPattern, value: Tensor) -> Tensor:
        """Compute attention, fused where torch can, report it, and return the heads' outputs."""
        z = None
        with torch.no_grad():
            form = form.centred()
            if _is_fusable(form):
                form, z = _fused_attention(form, value)
            if z is None:
                z = form.times(value)
        return self._reported(form, value, z)

    def _simplified(self, form: ComputedPattern) -> ComputedPattern:
        """Replace masks that are merely causal by a flag. Their values are read only on a CPU."""
        is_square = form.shape[2] == form.shape[3]
        if not (form.query.is_cpu and is_square and (form.biases or form.allowed)):
            return form
        biases = tuple((bias, factor) for bias, factor in form.biases if not self._is_causal(bias))
        allowed = tuple(mask for mask in form.allowed if not self._is_causal(mask))
        causal = form.causal or len(biases + allowed) < len(form.biases + form.allowed)
        return replace(form, biases=biases, allowed=allowed, causal=causal)

    def _is_causal(self, mask: Tensor) -> bool:
        if mask.shape[1] != 1 or mask.shape[2] != mask.shape[3]:
            return False
        if self._mask is None or not self._mask[0].is_set_to(mask):
            past = torch.ones(mask.shape[2:], dtype=torch.bool, device="cpu").tril_()
            if mask.is_floating_point():
                fits = torch.where(past, mask == 0, mask < -1e9)
            else:
                fits = mask == past
            self._mask = mask, bool(fits.all())
        return self._mask[1]


def _fused_attention(form: ComputedPattern, value: Tensor) -> tuple[ComputedPattern, Tensor | None]:
    """Return the pattern and the heads' outputs, which are None if no fused kernel fits.

    The CPU kernel also computes each row's logsumexp, which the returned pattern then holds.
    """
    heads = form.shape[1]
    query, key = form.query.to(value), form.key.to(value)
    if not (_CPU_GROUPS and query.is_cpu and key.shape[1::2] == value.shape[1::2]):
        key, value = _per_head(key, heads), _per_head(value, heads)
    options = _SdpaOptions(
        is_causal=form.causal, attn_mask=_fused_mask(form, query), scale=form.scale
    )
    with_totals = compat.cpu_attention_with_totals()
    if with_totals and query.is_cpu and key.shape[-1] == value.shape[-1]:
        z, totals = with_totals(*map(_contiguous_rows, (query, key, value)), **options)
        if form.sinks is not None:
            with_sinks = torch.logaddexp(totals, form.sinks[..., 0].to(totals))
            z = z * (totals - with_sinks).exp()[..., None].to(z)
            totals = with_sinks
        return replace(form, known_totals=totals), z
    if form.sinks is not None:
        return form, None
    key, value = _per_head(key, heads), _per_head(value, heads)
    return form, scaled_dot_product_attention(query, key, value, **options)


def _fused_mask(form: ComputedPattern, like: Tensor) -> Tensor | None:
    """Return the pattern's only bias or mask, as a fused kernel on the device of `like` needs."""
    if form.biases:
        mask, factor = form.biases[0]
        if factor != 1:
            mask = factor * mask
    elif form.allowed:
        mask = form.allowed[0]
    else:
        return None
    if not mask.is_floating_point():
        if not like.is_cpu:
            return mask
        mask = mask.float().log()
    return _contiguous_rows(mask.to(like))


def _detached(operand: object) -> object:
    return operand.detach() if isinstance(operand, Tensor) else operand


def _as_autocast_would(tensor: Tensor) -> Tensor:
    """Round a factor as autocast does inside the product, so that we see the real pattern."""
    device_type = tensor.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def _contiguous_rows(tensor: Tensor) -> Tensor:
    """Make the last axis contiguous. Fused attention assumes that, in torch 2.6 also of a mask."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _per_head(tensor: Tensor, heads: int) -> Tensor:
    """Repeat grouped keys or values, so that each head has its own."""
    if tensor.shape[1] == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _is_fusable(form: ComputedPattern) -> bool:
    """Tell whether a fused kernel can apply: it takes no cap, and at most one bias or mask."""
    return form.cap is None and len(form.biases + form.allowed) + form.causal < 2
