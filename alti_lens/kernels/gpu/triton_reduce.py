"""The fused GPU kernel that scores ALTI's parts, as `Work` defines the scores.

1. Load a tile of the wholes `y`, which stays in registers.
2. For each source, multiply its weights `[dest, head]` with its `value @ W_O`, `[head, d_model]`,
   on tensor cores. The product is a tile of parts.
3. Reduce the parts to scores in registers, so that no part reaches memory.
"""

import triton
import triton.language as tl


# If Triton specialised on these arguments, a new length could compile the kernel again.
@triton.jit(do_not_specialize=["dests", "sources", "run", "first_row", "first_dest", "first_src"])
def reduce(
    pattern: tl.tensor,  # [rows, run, head, height], with zeros after the last destination
    sent: tl.tensor,  # [head, rows, run, width]
    whole: tl.tensor,  # [batch, dest, width]
    scale: tl.tensor,  # [batch, dest]
    out: tl.tensor,  # [batch, dest, src], in float32
    dests: int,
    sources: int,
    height: int,
    run: int,
    first_row: int,  # where the chunk starts
    first_dest: int,
    first_src: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    causal: tl.constexpr,
    squares: tl.constexpr,
    HEADS: tl.constexpr,
    DESTS: tl.constexpr,
    SOURCES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Score `DESTS` destinations by `SOURCES` sources of one row of a chunk."""
    top, first, row = tl.program_id(0) * DESTS, tl.program_id(1) * SOURCES, tl.program_id(2)
    if causal and first >= top + DESTS:
        return
    # Within a chunk, offsets fit 32 bits.
    pattern += row * run * heads * height
    sent += row * run * width
    i, h, s = top + tl.arange(0, DESTS), tl.arange(0, HEADS), tl.arange(0, SOURCES)
    has_i, has_h = first_dest + i < dests, h < heads
    place = (first_row + row).to(tl.int64) * dests + first_dest + i
    scales = tl.load(scale + place, has_i, 0.0)[:, None]
    sums = tl.zeros([DESTS, SOURCES], tl.float32)

    for start in range(0, width, WIDTH):
        d = start + tl.arange(0, WIDTH)
        has_d = d < width
        y = tl.load(whole + place[:, None] * width + d, has_i[:, None] & has_d, 0.0)
        for k in range(SOURCES):
            j = tl.minimum(first + k, run - 1)
            weights = tl.load(
                pattern + (j * heads + h) * height + i[:, None], (i[:, None] < height) & has_h, 0.0
            )
            values = tl.load(
                sent + (h[:, None] * tl.num_programs(2) * run + j) * width + d,
                has_h[:, None] & has_d,
                0.0,
            )
            if values.dtype == tl.float32:
                # Three products of TF32 halves keep float32's accuracy on tensor cores.
                t = tl.dot(weights, values, input_precision="tf32x3")
                t *= tl.where(y < 0, -scales, scales)
                terms = tl.minimum(t, 2 * tl.abs(y) - t)
            else:
                # This takes fewer operations. Its cancellation error is far below the rounding
                # error of the half-precision factors.
                t = tl.dot(weights, values) * scales
                terms = tl.abs(y) - tl.abs(t - y)
            if squares:
                terms = t * t
            sums += tl.where(s == k, tl.sum(terms, 1)[:, None], 0.0)

    j = first + s
    tl.store(out + place[:, None] * sources + first_src + j, sums, has_i[:, None] & (j < run))
