"""Run the fused GPU kernels, once they have agreed with the torch path on this device."""

import functools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ...errors import is_out_of_memory, log, warn
from .. import reference
from ..patterns import ComputedPattern
from ..stored_pattern import StoredPattern
from ..work import Chunk, Work, by_tiles
from .packing import Keys, keys, packer

_SOURCES = 16
_SAMPLE = 131  # tokens: more than a tile's side


def reduce(work: Work, squares: bool, chunks: Iterable[Chunk] | None = None) -> None:
    """Score the work in few operations, since at a thousand tokens the device waits for
    launches.
    """
    from . import triton_reduce

    W_O = work.W_O if work.W_O.element_size() <= 4 else work.W_O.float()
    (heads, _, width), (_, dests, sources) = W_O.shape, work.out.shape
    whole, scale = work.whole.contiguous(), work.scale.contiguous()
    # The largest square whose `y` and parts stay in registers.
    side = 128 if W_O.element_size() == 2 else 64
    pack = packer(work.pattern, W_O, side * work.causal)
    with torch.cuda.device(W_O.device) if W_O.is_cuda else nullcontext():
        for chunk in chunks or work.tiles():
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


class Variant(NamedTuple):
    """All that the kernels are compiled for, so that the code which is checked is what runs."""

    weights: tuple[int, ...]  # the shape of W_O
    dtype: torch.dtype
    device: torch.device
    causal: bool
    squares: bool
    keys: Keys | None

    @classmethod
    def of(cls, work: Work, squares: bool) -> "Variant":
        W_O = work.W_O
        return cls(W_O.shape, W_O.dtype, W_O.device, work.causal, squares, keys(work.pattern, W_O))

    def sample(self) -> Work:
        """Give a small problem that ends inside a tile."""
        (heads, d_head, width), generator = self.weights, torch.Generator().manual_seed(0)

        def random(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            u = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            return (u > 0 if dtype == torch.bool else u).to(self.device, dtype)

        groups, depth, causal, mask = self.keys or Keys(1, 1, self.causal, None)
        query, key = random(1, heads, _SAMPLE, depth), random(1, groups, _SAMPLE, depth)
        masks = [] if mask is None else [random(1, 1, _SAMPLE, _SAMPLE, dtype=mask)]
        biases = tuple((u, 0.5) for u in masks if u.is_floating_point())
        allowed = tuple(u for u in masks if not u.is_floating_point())
        pattern = ComputedPattern(query, key, depth**-0.5, None, biases, allowed, causal)
        whole = random(1, _SAMPLE, width, dtype=torch.float32)
        return Work(
            pattern if self.keys else StoredPattern(pattern.block()),
            random(1, _SAMPLE, 1, d_head),
            random(heads, d_head, width),
            whole,
            random(1, _SAMPLE, dtype=torch.float32).abs(),
            whole.new_zeros(1, _SAMPLE, _SAMPLE),
            torch.zeros_like(whole),
            torch.tensor([_SAMPLE], device="cpu"),
            self.causal,
        )


@functools.cache
def kernel(variant: Variant) -> Callable[[Work], None] | None:
    """Give the Triton kernel for a variant, or None where the torch path has to serve."""
    work, expected = variant.sample(), variant.sample()
    by_tiles(functools.partial(reference.reduce, squares=variant.squares), expected)
    try:
        reduce(work, variant.squares, work.chunks(_SAMPLE - 1))
        # A causal model may get its zeros from a mask, which in the sample is random.
        outs = [u.tril() if variant.causal else u for u in (work.out, expected.out)]
        pairs: Any = outs, (work.own, expected.own)
        error = float(sum((made - real).norm() / real.norm() for made, real in pairs))
        # The torch path itself may use TF32, and rounds each part to a half-precision dtype.
        if error < max(4e-3, 2 * torch.finfo(variant.dtype).eps):
            return functools.partial(reduce, squares=variant.squares)
        reason = f"it differs from the torch path by {error:.2g}"
    except Exception as error:  # Triton's compiler and its drivers raise errors of their own.
        if is_out_of_memory(error):
            raise
        log.info("Triton failed", exc_info=True)
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
    warn(
        f"The Triton kernel is not used ({reason}). The torch path gives the numbers more slowly. "
        "Install a triton that fits your torch, or set ALTI_LENS_KERNEL=torch."
    )
    return None
