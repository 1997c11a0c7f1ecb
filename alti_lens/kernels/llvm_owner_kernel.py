"""The side in torch of `SumByOwner`: its buffers, and everything that its code assumes."""

import functools

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..patterns import ComputedPattern
from ..scratch import derived, scratch
from ..trace import Attention, Reads
from .llvm import Compiled
from .llvm_inputs import LIKE, Plain, fits_the_stack, in_rows
from .llvm_owners import SumByOwner


class OwnerKernel:
    def __init__(self, cpu: str | None = None) -> None:
        self._sum = Compiled(SumByOwner, cpu)

    def __call__(
        self,
        attention: Attention,
        reads: Reads,
        owners: Int[Tensor, " src"],
        count: int,
        band: slice,
    ) -> Float[Tensor, "2 head owner query"] | None:
        """None for a pattern that it cannot make."""
        pattern, value = attention.pattern, attention.value
        (batch, heads, dests, sources), d_head = pattern.shape, value.shape[-1]
        if not isinstance(pattern, ComputedPattern) or pattern.causal or not pattern.allowed:
            return None
        is_shared = all(mask.shape[1] == 1 for mask in pattern.allowed)
        plain = (
            Plain.of(pattern, but_for_masks=True) if is_shared and fits_the_stack(d_head) else None
        )
        if plain is None or plain.key.shape[1] != value.shape[2]:
            return None
        if not (
            reads.shape == (batch, dests, heads, d_head)
            and value.shape[:2] == (batch, sources)
            and batch == 1
            and 0 <= band.start < band.stop <= dests
            and 0 < len(owners) <= sources
            and 0 <= owners.min() <= owners.max() < count
        ):
            raise ValueError("The fused kernel got tensors that do not fit together.")

        height = band.stop - band.start
        width = height + -height % self._sum.tile
        mask = functools.reduce(torch.logical_and, pattern.allowed)

        def by_source() -> Tensor:
            whole = mask[:, 0].expand(1, dests, sources)[:, band, : len(owners)]
            return pad(whole.mT, (0, width - height)).contiguous()

        sums = scratch("sums", (2, 1, heads, count, width), LIKE).zero_()
        self._sum(
            torch.get_num_threads(),
            **plain.arguments(dest=band.start),
            batch=1,
            dests=height,
            sources=len(owners),
            d_head=d_head,
            reads=in_rows(reads[:, band]).transpose(1, 2),
            value=in_rows(value).transpose(1, 2),
            allowed=derived(mask, ("by source", band.start, height, width, len(owners)), by_source),
            owners=owners.to(torch.int64).contiguous(),
            weights=sums[0],
            parts=sums[1],
        )
        return sums[:, 0, ..., :height]
