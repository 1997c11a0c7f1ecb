"""Run the fused GPU kernel, once it has agreed with the torch path on this device."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch

from ..errors import warn
from . import tiled
from .tile import Tile

_DESTS, _SOURCES, _WIDTH = 64, 64, 64


def reduce(tile: Tile, squares: bool) -> None:
    from . import triton_reduce

    batch, heads, dests, sources = tile.pattern.shape
    sent = (tile.sent if tile.sent.element_size() <= 4 else tile.sent.float()).contiguous()
    pattern = sent.new_empty(batch, sources, heads, dests).copy_(tile.pattern.permute(0, 3, 1, 2))
    out = tile.out.new_zeros(batch, sources, dests)
    with torch.cuda.device(sent.device) if sent.is_cuda else nullcontext():
        triton_reduce.reduce[-(-dests // _DESTS), -(-sources // _SOURCES), batch](
            *(pattern, sent, tile.whole.contiguous(), tile.scale.contiguous(), out),
            *(heads, dests, sources, sent.shape[-1], tile.causal, squares),
            # Three products of TF32 halves keep float32's accuracy on tensor cores.
            precision="tf32x3" if sent.dtype == torch.float32 else "tf32",
            HEADS=max(16, 1 << (heads - 1).bit_length()),
            DESTS=_DESTS,
            SOURCES=_SOURCES,
            WIDTH=_WIDTH,
        )
    tile.out.add_(out.mT)


@functools.cache
def kernel(
    heads: int, squares: bool, dtype: torch.dtype, device: torch.device
) -> Callable[[Tile], None] | None:
    """None where the torch path has to serve."""
    generator, size, width = torch.Generator().manual_seed(0), _DESTS + 3, _WIDTH + 8

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    pattern, sent = random(1, heads, size, 5).tril().to(dtype), random(1, 5, heads, width).to(dtype)
    whole, scale, out = random(1, size, width), random(1, size).abs(), 0 * random(1, size, 5)
    tile = Tile(pattern, sent, whole, scale, out, True)
    expected = replace(tile, pattern=pattern.float(), sent=sent.float(), out=out.clone())
    tiled.reduce(expected, squares)
    try:
        reduce(tile, squares)
        error = float((tile.out - expected.out).norm() / expected.out.norm())
        if error < 1e-3:  # The torch path itself may use TF32.
            return functools.partial(reduce, squares=squares)
        reason = f"it differs from the torch path by {error:.2g}"
    except Exception as error:  # Triton's compiler and its drivers raise errors of their own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
    warn(
        f"The Triton kernel is not used ({reason}). The torch path gives the numbers more slowly. "
        "Install a triton that fits your torch, or set ALTI_LENS_KERNEL=torch."
    )
    return None
