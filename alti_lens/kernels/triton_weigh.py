"""The GPU kernel that makes a pattern from its queries and keys, with the scores in registers.

One sweep finds each row's softmax denominator. Later ones write blocks of weights.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["dests", "sources", "shift", "totals_row", "totals_head"])
def weigh(
    query: tl.tensor,  # [batch, head, dest, depth]
    key: tl.tensor,  # [batch, group, src, depth]
    totals: tl.tensor,  # [batch, head, dest]: the denominators' logarithms, in bits
    mask: tl.tensor | None,  # [batch, head, dest, src]: what is allowed, or a bias
    out: tl.tensor | None,  # [batch, src, head, height]. Without it, `totals` is written.
    query_row: int,  # the strides
    query_head: int,
    query_dest: int,
    key_row: int,
    key_group: int,
    key_src: int,
    totals_row: int,
    totals_head: int,
    mask_row: int,
    mask_head: int,
    mask_dest: int,
    mask_src: int,
    scale: float,  # of the products, in bits
    factor: float,  # of a bias, in bits
    dests: int,
    height: int,
    sources: int,
    shift: int,  # Source j is destination j + shift.
    share: tl.constexpr,  # heads in a group
    depth: tl.constexpr,
    causal: tl.constexpr,
    DESTS: tl.constexpr,
    SOURCES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    top, heads = tl.program_id(0) * DESTS, tl.num_programs(1)
    head, row = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    i = top + tl.arange(0, DESTS)
    has_i, far_i = i < dests, i[:, None].to(tl.int64)
    query += row * query_row + head * query_head
    key += row * key_row + head // share * key_group
    totals += row * totals_row + head * totals_head
    stop = sources
    if out is None:
        # Finite, since a row may see nothing.
        largest, total = tl.full([DESTS], -3e38, tl.float32), tl.zeros([DESTS], tl.float32)
        if causal:
            stop = tl.minimum(stop, top + DESTS - shift)
    else:
        out += (row * sources * heads + head) * height
        total = tl.load(totals + i, has_i, float("inf"))  # The padding's weights are zero.

    for first in range(0, stop, SOURCES):
        j = first + tl.arange(0, SOURCES)[None, :]
        has_j, far_j = j < sources, j.to(tl.int64)
        scores = tl.zeros([DESTS, SOURCES], tl.float32)
        for start in range(0, depth, DEPTH):  # Unrolled, a deep head would fill shared memory.
            d = start + tl.arange(0, DEPTH)
            q = tl.load(
                query + far_i * query_dest + d[None, :], has_i[:, None] & (d[None, :] < depth), 0.0
            )
            k = tl.load(key + far_j * key_src + d[:, None], has_j & (d[:, None] < depth), 0.0)
            scores = tl.dot(q, k, scores, input_precision="ieee")
        scores *= scale
        seen = has_j
        if causal:
            seen &= j + shift <= i[:, None]
        if mask is not None:
            place = row * mask_row + head * mask_head + far_i * mask_dest + far_j * mask_src
            given = tl.load(mask + place, has_i[:, None] & has_j, 0)
            if mask.dtype.element_ty.is_floating():
                scores += given.to(tl.float32) * factor
            else:
                seen &= given != 0
        scores = tl.where(seen, scores, -float("inf"))
        if out is None:
            before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            total *= tl.exp2(before - largest)
            total += tl.sum(tl.exp2(scores - largest[:, None]), 1)
        else:
            weights = tl.exp2(scores - total[:, None])
            tl.store(out + j * heads * height + i[:, None], weights, has_j & (i[:, None] < height))

    if out is None:
        tl.store(totals + i, largest + tl.log2(tl.maximum(total, 1.0)), has_i)
