"""Run the fused GPU kernels, once they have agreed with the torch path on this device."""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch

from ...errors import is_out_of_memory, log, warn
from .. import reference
from ..patterns import ComputedPattern
from ..stored_pattern import StoredPattern
from ..work import Chunk, Work, by_tiles
from .packing import Keys, keys, packer

_SOURCES = 16  # The number of sources that one Triton program scores.
_SAMPLE = 131  # The number of tokens in the check, which is more than a tile's side.


def reduce(work: Work, squares: bool, chunks: Iterable[Chunk] | None = None) -> None:
    """Score the work with the Triton kernel.

    It uses few operations, because at a thousand tokens the GPU mostly waits for launches.
    """
    from . import triton_reduce

    W_O = work.W_O
    if W_O.dtype == torch.float64:
        W_O = W_O.float()
    heads, _, width = W_O.shape
    _, dests, sources = work.out.shape
    whole, scale = work.whole.contiguous(), work.scale.contiguous()
    # The largest square whose `y` and parts stay in registers.
    side = 128 if W_O.element_size() == 2 else 64
    pack = packer(work.pattern, W_O, reach=side if work.causal else 0)
    with _on_device(W_O.device):
        for chunk in chunks or work.tiles():
            packed, value = pack(chunk), work.values(chunk).to(W_O)
            rows, run, _, height = packed.shape
            sent = torch.bmm(value.flatten(0, 1).transpose(0, 1), W_O)
            grid = math.ceil(height / side), math.ceil(run / _SOURCES), rows
            triton_reduce.reduce[grid](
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


def _on_device(device: torch.device) -> AbstractContextManager[object]:
    """Make a CUDA device the current one. Triton's interpreter runs on the CPU, and needs none."""
    if device.type == "cuda":
        return torch.cuda.device(device)
    return nullcontext()


class Variant(NamedTuple):
    """Everything that the kernels are compiled for, so that the checked code is what runs."""

    weights: tuple[int, ...]  # The shape of W_O.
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
        """Return a small random problem whose length ends inside a tile."""
        heads, d_head, width = self.weights
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            if dtype == torch.bool:
                values = values > 0
            return values.to(self.device, dtype)

        groups, depth, causal, mask_dtype = self.keys or Keys(1, 1, self.causal, None)
        query, key = random(1, heads, _SAMPLE, depth), random(1, groups, _SAMPLE, depth)
        pattern = ComputedPattern(query, key, depth**-0.5, causal=causal)
        if mask_dtype is not None:
            mask = random(1, 1, _SAMPLE, _SAMPLE, dtype=mask_dtype)
            if mask.is_floating_point():
                pattern = replace(pattern, biases=((mask, 0.5),))
            else:
                pattern = replace(pattern, allowed=(mask,))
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


def _relative_error(actual: Work, expected: Work) -> float:
    """Return the relative error of the scores, plus that of the parts `T_ii`."""
    assert actual.own is not None
    assert expected.own is not None
    scores, expected_scores = actual.out, expected.out
    if actual.causal:  # A causal model may get its zeros from a mask, but the sample's is random.
        scores, expected_scores = scores.tril(), expected_scores.tril()
    score_error = (scores - expected_scores).norm() / expected_scores.norm()
    own_error = (actual.own - expected.own).norm() / expected.own.norm()
    return float(score_error + own_error)


@functools.cache
def kernel(variant: Variant) -> Callable[[Work], None] | None:
    """Return the Triton kernel for a variant, or warn and return None if it fails its check."""
    work, expected = variant.sample(), variant.sample()
    by_tiles(functools.partial(reference.reduce, squares=variant.squares), expected)
    try:
        reduce(work, variant.squares, work.chunks(_SAMPLE - 1))
        error = _relative_error(work, expected)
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
