"""Sum attention weights, and the values that they carry, over each group of source tokens."""

from collections.abc import Callable, Iterator

from jaxtyping import Float, Int
from torch import Tensor

from ..axes import Reads
from .buffers import moved
from .indexing import ALL
from .patterns import transient_block
from .stored_pattern import Pattern
from .work import chunk_elements

# The pattern's weights, and those weights times what each source sends.
Sums = Float[Tensor, "2 head group query"]


def sums_by_group(
    whole_pattern: Pattern,
    sent: Callable[[Reads, slice], Float[Tensor, "batch head query src"]],
    reads: Reads,
    group_of_token: Int[Tensor, " src"],
    groups: int,
) -> Iterator[tuple[slice, Sums]]:
    """Yield each band of queries with its sums, so that the whole pattern is never held.

    The pattern is causal and has a batch of one, whose last positions are the queries. `sent`
    returns the dot products of some sources' values with `reads`. `group_of_token` may end before
    the sources do.
    """
    _, queries, heads, _ = reads.shape
    group_of_token, budget = moved(group_of_token, reads.device), chunk_elements(reads)
    first_query = whole_pattern.shape[3] - queries
    height = max(1, budget // (2 * heads * groups))
    for top in range(0, queries, height):
        bottom = min(top + height, queries)
        sums = reads.new_zeros(2, heads, groups, bottom - top)
        width = max(1, budget // (heads * (bottom - top)))
        visible = min(len(group_of_token), first_query + bottom)
        for left in range(0, visible, width):
            sources = slice(left, min(left + width, visible))
            later_queries = slice(max(top, left - first_query), bottom)
            pattern = transient_block(whole_pattern, ALL, later_queries, sources).float()
            edges = sent(reads[:, later_queries], sources).mul_(pattern)
            for total, terms in zip(
                sums[..., later_queries.start - top :], (pattern, edges), strict=True
            ):
                total.index_add_(1, group_of_token[sources], terms[0].mT)
        yield slice(top, bottom), sums
