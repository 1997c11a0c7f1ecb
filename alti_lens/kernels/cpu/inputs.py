"""Tensors and patterns in the form that the CPU kernels read."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ..patterns import BITS, ComputedPattern
from ..stored_pattern import Pattern
from .writer import DEEPEST, LINE

LIKE = torch.empty(0, dtype=torch.float32, device="cpu")  # what every buffer is like


class Softmax(NamedTuple):
    """A pattern that machine code can make. Its scale and totals are in bits."""

    shape: torch.Size
    query: Float[Tensor, "batch head dest d_key"]
    key: Float[Tensor, "batch group src d_key"]
    totals: Float[Tensor, "batch head dest"]
    scale: float
    causal: bool

    @classmethod
    def of(cls, pattern: Pattern) -> "Softmax | None":
        if not (isinstance(pattern, ComputedPattern) and pattern.is_plain):
            return None
        (batch, heads, _, depth), key = pattern.query.shape, pattern.key.shape
        fits = key[0] == batch and key[3] == depth and heads % key[1] == 0
        if not (fits and fits_the_stack(depth)):
            return None
        assert pattern.totals.shape == pattern.shape[:3]
        q, k, totals = map(in_rows, (pattern.query, pattern.key, pattern.totals))
        return cls(pattern.shape, q, k, totals, pattern.scale * BITS, pattern.causal)


def fits_the_stack(depth: int) -> bool:
    return depth % LINE == 0 and depth <= DEEPEST


def in_rows(u: Tensor) -> Tensor:
    """Give a tensor in float32 on the CPU, with its last axis unbroken."""
    fits = u.stride(-1) == 1 and u.dtype == torch.float32 and u.is_cpu
    return u if fits else LIKE.new_empty(u.shape).copy_(u)
