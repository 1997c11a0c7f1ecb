"""A pattern's blocks, laid out as the fused GPU kernel reads them."""

import functools
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern
from ..trace import ALL, Columns, Pattern


def height(dests: int) -> int:
    """Destinations with their padding, which aligns each head's run for wide loads."""
    return -(-dests // 16) * 16


@dataclass(frozen=True)
class PackedPattern:
    """Each block is a view of `[batch, src, head, height]`, with zeros in the padding."""

    pattern: Pattern
    dtype: torch.dtype
    device: torch.device

    @property
    def shape(self) -> torch.Size:
        return self.pattern.shape

    def at(self, columns: Columns) -> Tensor:
        return self.pattern.at(columns)

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Float[Tensor, "batch head dest src"]:
        batch, heads, count, run = (
            len(range(size)[part])
            for size, part in zip(self.shape, (rows, ALL, dests, sources), strict=True)
        )
        packed = torch.empty(batch, run, heads, height(count), dtype=self.dtype, device=self.device)
        block = packed[..., :count].permute(0, 2, 3, 1)
        if self._fused:
            _weigh(*self._fused, packed, rows, dests, sources)
            return block
        packed[..., count:] = 0
        return block.copy_(self.pattern.block(rows, dests, sources, fleeting=True))

    @functools.cached_property
    def _fused(self) -> tuple[ComputedPattern, Float[Tensor, "batch head dest"]] | None:
        """The pattern and its totals, unless torch has to make it."""
        pattern = self.pattern
        if not (
            isinstance(pattern, ComputedPattern)
            and pattern.cap is None
            and pattern.sinks is None
            and len(pattern.biases) + len(pattern.allowed) <= 1
            and all(
                (u.dtype, u.device, u.stride(-1)) == (self.dtype, self.device, 1)
                for u in (pattern.query, pattern.key)
            )
        ):
            return None
        totals = pattern.query.new_empty(self.shape[:3], dtype=torch.float32)
        _weigh(pattern, totals, None, ALL, ALL, ALL)
        return pattern, totals


def _weigh(
    pattern: ComputedPattern,
    totals: Float[Tensor, "batch head dest"],
    out: Float[Tensor, "rows src head height"] | None,
    rows: slice,
    dests: slice,
    sources: slice,
) -> None:
    from . import triton_weigh

    query, key = pattern.query[rows, :, dests], pattern.key[rows, :, sources]
    (batch, heads, count, depth), (_, groups, run, _) = query.shape, key.shape
    masks = [*pattern.biases, *((allowed, 0.0) for allowed in pattern.allowed)]
    mask, factor = masks[0] if masks else (None, 0.0)
    if mask is not None:
        mask = mask.to(query.device).expand(pattern.shape)[rows, :, dests, sources]
    tall, wide, deep, warps = (128, 64, 64, 8) if query.element_size() == 2 else (32, 32, 32, 4)
    triton_weigh.weigh[-(-count // tall), heads, batch](
        *(query, key, totals[rows, :, dests], mask, out),
        *(*query.stride()[:3], *key.stride()[:3], *totals.stride()[:2]),
        *((0, 0, 0, 0) if mask is None else mask.stride()),
        *(float(pattern.scale) * BITS, float(factor) * BITS),
        *(count, height(count), run, (sources.start or 0) - (dests.start or 0)),
        *(heads // groups, depth, pattern.causal),
        DESTS=tall,
        SOURCES=wide,
        DEPTH=deep,
        num_warps=warps,
        num_stages=2,
    )
