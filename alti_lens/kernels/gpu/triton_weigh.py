"""The GPU kernel that computes attention weights, with the scores held in registers.

It makes two passes over the sources:

1. In a row's first chunk only, sweep all sources to find the softmax's denominator.
2. Write the weights of the chunk's own sources.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["dests", "sources", "run", "first_row", "first_dest", "first_src"])
def weigh(
    query: tl.tensor,  # [batch, head, dest, depth]
    key: tl.tensor,  # [batch, group, src, depth]
    totals: tl.tensor,  # [batch, head, dest]: the denominators' logarithms, in bits
    mask: "tl.tensor | None",  # [batch, head, dest, src]: what is allowed, or a bias
    out: tl.tensor,  # [rows, run, head, height]
    query_row: int,  # the strides
    query_head: int,
    query_dest: int,
    key_row: int,
    key_group: int,
    key_src: int,
    mask_row: int,
    mask_head: int,
    mask_dest: int,
    mask_src: int,
    scale: float,  # of the products, in bits
    factor: float,  # of a bias, in bits
    dests: int,
    sources: int,
    height: int,
    run: int,
    first_row: int,  # where the chunk starts
    first_dest: int,
    first_src: int,
    share: tl.constexpr,  # heads in a group
    depth: tl.constexpr,
    causal: tl.constexpr,
    reach: tl.constexpr,  # Squares of this side above the diagonal are never read. 0 for none.
    DESTS: tl.constexpr,
    SOURCES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write one head's weights for `DESTS` destinations of one row of a chunk."""
    # The last destinations see the most sources, so they start first.
    top, heads = (tl.num_programs(1) - 1 - tl.program_id(1)) * DESTS, tl.num_programs(0)
    head, row = tl.program_id(0).to(tl.int64), (first_row + tl.program_id(2)).to(tl.int64)
    places = top + tl.arange(0, DESTS)[:, None]
    i = (first_dest + places).to(tl.int64)
    query += row * query_row + head * query_head + i * query_dest
    key += row * key_row + head // share * key_group
    totals += (row * heads + head) * dests + i
    if mask is not None:
        mask += row * mask_row + head * mask_head + i * mask_dest
    out += (tl.program_id(2) * run * heads + tl.program_id(0)) * height + places
    has_i = i < dests
    # Finite, since a row may see nothing.
    largest, total = tl.full([DESTS, 1], -3e38, tl.float32), tl.zeros([DESTS, 1], tl.float32)

    for writes in tl.static_range(2):
        if writes:
            if first_src == 0:
                total = largest + tl.log2(tl.maximum(total, 1.0))
                tl.store(totals, total, has_i)
            else:
                total = tl.load(totals, has_i)
            total = tl.where(has_i, total, float("inf"))  # The padding's weights are zero.
            stop = tl.minimum(run, tl.cdiv(top + DESTS, reach) * reach) if reach else run
        else:
            stop = (tl.minimum(sources, top + DESTS) if causal else sources) * (first_src == 0)
        for first in range(0, stop, SOURCES):
            k = first + tl.arange(0, SOURCES)[None, :]
            j = (first_src + k).to(tl.int64)
            is_visible, scores = j < sources, tl.zeros([DESTS, SOURCES], tl.float32)
            for start in range(0, depth, DEPTH):  # Unrolled, a deep head would fill shared memory.
                d = start + tl.arange(0, DEPTH)
                queries = tl.load(query + d[None, :], has_i & (d[None, :] < depth), 0.0)
                keys = tl.load(
                    key + j * key_src + d[:, None], is_visible & (d[:, None] < depth), 0.0
                )
                scores = tl.dot(queries, keys, scores, input_precision="ieee")
            scores *= scale
            if mask is not None:
                mask_values = tl.load(mask + j * mask_src, has_i & is_visible, 0)
                if mask.dtype.element_ty.is_floating():
                    scores += mask_values.to(tl.float32) * factor
                else:
                    is_visible &= mask_values != 0
            if causal:
                is_visible &= j <= i
            scores = tl.where(is_visible, scores, -float("inf"))
            if writes:
                weights = tl.exp2(scores - total)
                tl.store(out + k * heads * height, weights, (k < run) & (places < height))
            else:
                before, largest = largest, tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
                total *= tl.exp2(before - largest)
                total += tl.sum(tl.exp2(scores - largest), 1, keep_dims=True)
