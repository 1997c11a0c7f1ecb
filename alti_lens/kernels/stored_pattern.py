"""Attention weights, which the equations read a block at a time."""

from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from .indexing import ALL, Columns, pick


class Pattern(Protocol):
    """Attention weights, either stored or computed on demand."""

    @property
    def shape(self) -> torch.Size: ...

    def block(
        self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL
    ) -> Float[Tensor, "batch head dest src"]:
        """Return the weights of these rows of the batch, destinations and sources."""

    def at(self, columns: Columns) -> Float[Tensor, "batch query head src"]:
        """Return the weights of the destinations at these positions."""


@dataclass(frozen=True)
class StoredPattern:
    """Attention weights that are held in one tensor."""

    weights: Float[Tensor, "batch head dest src"]

    @property
    def shape(self) -> torch.Size:
        return self.weights.shape

    def block(self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL) -> Tensor:
        return self.weights[rows, :, dests, sources]

    def at(self, columns: Columns) -> Tensor:
        return pick(self.weights.transpose(1, 2), columns).float()

    def pull(
        self, gradient: Float[Tensor, "batch head dest d_head"]
    ) -> Float[Tensor, "batch head src d_head"]:
        """Return `pattern.T @ gradient`."""
        return self.weights.mT.to(gradient) @ gradient
