"""Attention weights, which the equations read a block at a time."""

from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from ..kernels.indexing import ALL, Columns, pick


class Pattern(Protocol):
    """Attention weights, given a block at a time."""

    @property
    def shape(self) -> torch.Size: ...

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Float[Tensor, "batch head dest src"]:
        """A `fleeting` block may be overwritten by the next."""

    def at(self, columns: Columns) -> Float[Tensor, "batch query head src"]: ...


@dataclass(frozen=True)
class StoredPattern:
    weights: Float[Tensor, "batch head dest src"]

    @property
    def shape(self) -> torch.Size:
        return self.weights.shape

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL, fleeting: bool = False
    ) -> Tensor:
        return self.weights[rows, :, dests, sources]

    def at(self, columns: Columns) -> Tensor:
        return pick(self.weights.transpose(1, 2), columns).float()
