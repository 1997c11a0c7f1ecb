"""Tensors and patterns in the form that the CPU kernels read."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern
from ..stored_pattern import Pattern
from .writer import DEEPEST, LINE

LIKE = torch.empty(0, dtype=torch.float32, device="cpu")  # Every buffer's dtype and device.


class Softmax(NamedTuple):
    """A pattern that the machine code can compute itself. Its scale and totals are in bits."""

    shape: torch.Size
    query: Float[Tensor, "batch head dest d_key"]
    key: Float[Tensor, "batch group src d_key"]
    totals: Float[Tensor, "batch head dest"]
    scale: float
    causal: bool

    @classmethod
    def of(cls, pattern: Pattern) -> "Softmax | None":
        """Return the pattern in this form, or None if the machine code cannot compute it."""
        if not (isinstance(pattern, ComputedPattern) and pattern.is_plain):
            return None
        batch, heads, _, depth = pattern.query.shape
        key_batch, groups, _, key_depth = pattern.key.shape
        fits = key_batch == batch and key_depth == depth and heads % groups == 0
        if not (fits and fits_the_stack(depth)):
            return None
        assert pattern.totals.shape == pattern.shape[:3]
        query, key, totals = map(in_rows, (pattern.query, pattern.key, pattern.totals))
        return cls(pattern.shape, query, key, totals, pattern.scale * BITS, pattern.causal)


def fits_the_stack(depth: int) -> bool:
    """Tell whether a head of this width fills whole cache lines, and fits the stack buffers."""
    return depth % LINE == 0 and depth <= DEEPEST


def in_rows(tensor: Tensor) -> Tensor:
    """Return a tensor in float32 on the CPU with a contiguous last axis. Copy it only if needed."""
    if tensor.stride(-1) == 1 and tensor.dtype == torch.float32 and tensor.is_cpu:
        return tensor
    return LIKE.new_empty(tensor.shape).copy_(tensor)
