"""A pattern, and what flows along it, summed over the sources that have one owner."""

from collections.abc import Iterator

from jaxtyping import Float, Int
from torch import Tensor

from ..trace import ALL, Attention, Reads
from . import cpu
from .buffers import moved
from .reduction import chosen_kernel
from .work import chunk_elements

Sums = Float[Tensor, "2 head owner query"]
_TILE = 32  # queries that the fused kernel takes at once


def by_owner(
    attention: Attention, reads: Reads, owners: Int[Tensor, " src"], count: int
) -> Iterator[tuple[slice, Sums]]:
    """Of one causal row, whose last positions are the queries, for a band of those at a time.

    `owners` may end before the sources do. Each band's sums last until the next are made.
    """
    _, queries, heads, _ = reads.shape
    fused = cpu.owner_kernel() if reads.is_cpu and chosen_kernel() == "fused" else None
    height = max(1, chunk_elements(reads) // (2 * heads * count * _TILE)) * _TILE
    for top in range(0, queries, height):
        band = slice(top, min(top + height, queries))
        sums = fused and fused(attention, reads, owners, count, band)
        yield band, _in_torch(attention, reads, owners, count, band) if sums is None else sums


def _in_torch(
    attention: Attention, reads: Reads, owners: Int[Tensor, " src"], count: int, band: slice
) -> Sums:
    (_, queries, heads, _), height = reads.shape, band.stop - band.start
    owners, sums = moved(owners, reads.device), reads.new_zeros(2, heads, count, height)
    before = attention.pattern.shape[3] - queries
    run = max(1, chunk_elements(reads) // (heads * height))
    seen = min(len(owners), before + band.stop)
    for first in range(0, seen, run):
        some = slice(first, min(first + run, seen))
        seeing = slice(max(band.start, first - before), band.stop)
        pattern = attention.pattern.block(ALL, seeing, some, fleeting=True).float()
        edges = attention.sent(reads[:, seeing], some).mul_(pattern)
        for total, terms in zip(
            sums[..., seeing.start - band.start :], (pattern, edges), strict=True
        ):
            total.index_add_(1, owners[some], terms[0].mT)  # Transposed, as both lie in memory.
    return sums
