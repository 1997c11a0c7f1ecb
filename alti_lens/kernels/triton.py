"""Run the fused GPU kernels, once they have agreed with the torch path on this device."""

import functools
from collections.abc import Callable
from contextlib import nullcontext

import torch

from ..errors import warn
from ..patterns import ComputedPattern
from . import tiled
from .tile import Work, by_tiles
from .triton_pattern import packer

_SOURCES = 16


def reduce(work: Work, squares: bool) -> None:
    """In few operations, since at a thousand tokens the device waits for their launches."""
    from . import triton_reduce

    W_O = work.W_O if work.W_O.element_size() <= 4 else work.W_O.float()
    (heads, _, width), (_, dests, sources) = W_O.shape, work.out.shape
    whole, scale = work.whole.contiguous(), work.scale.contiguous()
    # The largest square whose `y` and parts stay in registers.
    side = 128 if W_O.element_size() == 2 else 64
    pack = packer(work.pattern, W_O, side * work.causal)
    with torch.cuda.device(W_O.device) if W_O.is_cuda else nullcontext():
        for chunk in work.tiles():
            packed, value = pack(chunk), work.values(chunk).to(W_O)
            rows, run, _, height = packed.shape
            sent = torch.bmm(value.flatten(0, 1).transpose(0, 1), W_O)
            triton_reduce.reduce[-(-height // side), -(-run // _SOURCES), rows](
                *(packed, sent, whole, scale, work.out, dests, sources, height, run, *chunk.start),
                *(heads, width, work.causal, squares),
                HEADS=max(16, 1 << (heads - 1).bit_length()),
                DESTS=side,
                SOURCES=_SOURCES,
                WIDTH=side,
                num_warps=side // 16,
                num_stages=3 if heads <= 32 else 2,
                enable_fp_fusion=True,
            )
            if work.own is not None:
                weights = packed.diagonal(chunk.columns.start - chunk.first, 1, 3)
                z = value * weights.mT[..., None]
                work.own[chunk.rows, chunk.columns] = z.flatten(2) @ W_O.flatten(0, 1)


def sample(heads: int, dtype: torch.dtype, device: torch.device) -> Work:
    """A small problem that ends inside a tile on every axis."""
    generator, dests, sources, width = torch.Generator().manual_seed(0), 131, _SOURCES + 3, 144

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    query, key = random(1, heads, dests, 80).to(dtype), random(1, 1, sources, 80).to(dtype)
    return Work(
        ComputedPattern(query, key, 0.2, causal=True),
        random(1, sources, 1, 8).to(dtype),
        random(heads, 8, width).to(dtype),
        random(1, dests, width),
        random(1, dests).abs(),
        0 * random(1, dests, sources),
        None,
        torch.tensor([dests], device="cpu"),
        True,
    )


@functools.cache
def kernel(
    heads: int, squares: bool, dtype: torch.dtype, device: torch.device
) -> Callable[[Work], None] | None:
    """None where the torch path has to serve."""
    work, expected = sample(heads, dtype, device), sample(heads, dtype, device)
    by_tiles(functools.partial(tiled.reduce, squares=squares), expected)
    try:
        reduce(work, squares)
        error = float((work.out - expected.out).norm() / expected.out.norm())
        # The torch path itself may use TF32, and rounds each part to a half-precision dtype.
        if error < max(1e-3, torch.finfo(dtype).eps):
            return functools.partial(reduce, squares=squares)
        reason = f"it differs from the torch path by {error:.2g}"
    except Exception as error:  # Triton's compiler and its drivers raise errors of their own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
    warn(
        f"The Triton kernel is not used ({reason}). The torch path gives the numbers more slowly. "
        "Install a triton that fits your torch, or set ALTI_LENS_KERNEL=torch."
    )
    return None
