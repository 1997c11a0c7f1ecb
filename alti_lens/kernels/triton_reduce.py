"""The fused GPU kernel. For each source it is a product of `[dest, head]` with `[head, d_model]`,
on tensor cores, which is reduced in registers while a tile of `y` stays resident."""

import triton
import triton.language as tl


@triton.jit
def reduce(
    pattern: tl.tensor,  # [batch, src, head, dest]
    sent: tl.tensor,  # [batch, src, head, width]
    whole: tl.tensor,  # [batch, dest, width]
    scale: tl.tensor,  # [batch, dest]
    out: tl.tensor,  # [batch, src, dest], in float32
    heads: int,
    dests: int,
    sources: int,
    width: int,
    causal: tl.constexpr,
    squares: tl.constexpr,
    precision: tl.constexpr,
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
    i, h = top + tl.arange(0, DESTS), tl.arange(0, HEADS)
    has_i, has_h = i < dests, h < heads
    scales = tl.load(scale + row * dests + i, has_i, 0.0)

    for start in range(0, width * (first < stop), WIDTH):
        d = start + tl.arange(0, WIDTH)
        has_d = d < width
        y = tl.load(
            whole + (row * dests + i[:, None]) * width + d[None, :],
            has_i[:, None] & has_d[None, :],
            0.0,
        )
        signs, bounds = tl.where(y < 0, -scales[:, None], scales[:, None]), 2 * tl.abs(y)
        for j in range(first, stop):
            at = row * sources + j
            weights = tl.load(
                pattern + (at * heads + h[None, :]) * dests + i[:, None],
                has_i[:, None] & has_h[None, :],
                0.0,
            )
            values = tl.load(
                sent + (at * heads + h[:, None]) * width + d[None, :],
                has_h[:, None] & has_d[None, :],
                0.0,
            )
            t = tl.dot(weights, values, input_precision=precision) * signs
            terms = t * t if squares else tl.minimum(t, bounds - t)
            # Only this program adds to these places, and in order, so the sum is repeatable.
            tl.atomic_add(out + at * dests + i, tl.sum(terms, 1), has_i, sem="relaxed")
