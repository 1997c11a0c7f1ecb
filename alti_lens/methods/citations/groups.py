"""The groups of tokens that a citation's method scores, and what it returns for them."""

from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .cases import Answered


@dataclass(frozen=True)
class Groups:
    """The distinct sources, then the reasoning's sentences, then one group for all other tokens."""

    positions: list[tuple[int, ...]]  # Of each group but the last.
    of_token: Int[Tensor, " src"]
    sources: int  # How many of the first groups are sources.
    # Nothing is traced to a statement, so an estimate need read only so many of the first tokens.
    traced_length: int

    @classmethod
    def of(cls, case: Answered) -> "Groups":
        distinct = list(dict.fromkeys(map(tuple, case.sources.groups)))  # Copies are one source.
        start, reasoning = len(case.prompt.ids), case.sentences.groups[: case.reasoning]
        thoughts = [tuple(start + token for token in sentence) for sentence in reasoning]
        positions = [*distinct, *thoughts]
        of_token = torch.full((len(case.row.ids),), len(positions), device="cpu")
        for k, group in enumerate(positions):
            of_token[list(group)] = k
        return cls(positions, of_token, len(distinct), 1 + max(chain([start - 1], *thoughts)))

    @property
    def count(self) -> int:
        return len(self.positions) + 1


@dataclass(frozen=True)
class GroupScores:
    scores: Float[Tensor, "target group"]
    logprob: Float[Tensor, " target"]
    is_measured: Bool[Tensor, " group"] | None = None  # None where no trial ran.
    without_all: Float[Tensor, " target"] | None = None  # What is lost with all supporting sources.
