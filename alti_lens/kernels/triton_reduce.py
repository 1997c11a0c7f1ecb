"""The fused GPU kernel. For each source it is a product of `[dest, head]` with `[head, d_model]`,
on tensor cores, which is reduced in registers while a tile of `y` stays resident."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["dests", "sources"])  # Or a new length would compile it again.
def reduce(
    pattern: tl.tensor,  # [batch, src, head, height], with zeros after the last destination
    sent: tl.tensor,  # [head, batch, src, width]
    whole: tl.tensor,  # [batch, dest, width]
    scale: tl.tensor,  # [batch, dest]
    out: tl.tensor,  # [batch, src, dest], in float32
    dests: int,
    height: int,
    sources: int,
    heads: tl.constexpr,
    width: tl.constexpr,
    causal: tl.constexpr,
    squares: tl.constexpr,
    HEADS: tl.constexpr,
    DESTS: tl.constexpr,
    SOURCES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, top = tl.program_id(2).to(tl.int64), tl.program_id(0) * DESTS
    first = tl.program_id(1) * SOURCES
    stop = tl.minimum(first + SOURCES, sources)
    if causal:
        stop = tl.minimum(stop, top + DESTS)
    # Within a row, offsets fit 32 bits.
    pattern += row * sources * heads * height
    sent += row * sources * width
    out += row * sources * dests
    i, h = top + tl.arange(0, DESTS), tl.arange(0, HEADS)
    has_i, has_h = i < dests, h < heads
    scales = tl.load(scale + row * dests + i, has_i, 0.0)[:, None]

    for start in range(0, width * (first < stop), WIDTH):
        d = start + tl.arange(0, WIDTH)
        has_d = d < width
        y = tl.load(
            whole + (row * dests + i[:, None]) * width + d[None, :],
            has_i[:, None] & has_d[None, :],
            0.0,
        )
        for j in range(first, stop):
            weights = tl.load(
                pattern + (j * heads + h[None, :]) * height + i[:, None],
                (i[:, None] < height) & has_h[None, :],
                0.0,
            )
            values = tl.load(
                sent + (h[:, None] * tl.num_programs(2) * sources + j) * width + d[None, :],
                has_h[:, None] & has_d[None, :],
                0.0,
            )
            if values.dtype == tl.float32:
                # Three products of TF32 halves keep float32's accuracy on tensor cores.
                t = tl.dot(weights, values, input_precision="tf32x3")
                t *= tl.where(y < 0, -scales, scales)
                terms = tl.minimum(t, 2 * tl.abs(y) - t)
            else:
                # Shorter, and what it cancels is far below the factors' own rounding.
                t = tl.dot(weights, values) * scales
                terms = tl.abs(y) - tl.abs(y - t)
            if squares:
                terms = t * t
            # Only this program adds to these places, and in order, so the sum is repeatable.
            tl.atomic_add(out + j * dests + i, tl.sum(terms, 1), has_i, sem="relaxed")
