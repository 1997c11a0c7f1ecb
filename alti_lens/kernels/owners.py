"""A pattern, and what flows along it, summed over the sources that have one owner."""

from jaxtyping import Float, Int
from torch import Tensor

from ..scratch import moved
from ..trace import ALL, Attention, Reads
from . import llvm
from .reduction import chosen_kernel
from .tile import CHUNK

Sums = Float[Tensor, "2 head owner query"]


def by_owner(attention: Attention, reads: Reads, owners: Int[Tensor, " src"], count: int) -> Sums:
    """Of one row, whose last positions are the queries. `owners` may end before the sources do.

    The result lasts until the next call.
    """
    fused = llvm.owner_kernel() if reads.is_cpu and chosen_kernel() == "fused" else None
    sums = fused and fused(attention.pattern, attention.value, reads, owners, count)
    return _in_torch(attention, reads, owners, count) if sums is None else sums


def _in_torch(attention: Attention, reads: Reads, owners: Int[Tensor, " src"], count: int) -> Sums:
    _, queries, heads, _ = reads.shape
    owners, sums = moved(owners, reads.device), reads.new_zeros(2, heads, count, queries)
    before = attention.pattern.shape[3] - queries
    run = max(1, CHUNK["cpu" if reads.is_cpu else "other"] // (heads * queries))
    for first in range(0, len(owners), run):
        some = slice(first, min(first + run, len(owners)))
        seeing = slice(max(0, first - before), None)
        pattern = attention.pattern.block(ALL, seeing, some, fleeting=True).float()
        edges = attention.sent(reads[:, seeing], some).mul_(pattern)
        for total, terms in zip(sums, (pattern, edges), strict=True):
            # Transposed, as both lie in memory.
            total[..., seeing].index_add_(1, owners[some], terms[0].mT)
    return sums
