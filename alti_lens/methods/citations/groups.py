"""The groups of tokens that a citation method scores, and the scores that it returns."""

from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .cases import CitationCase


@dataclass(frozen=True)
class Groups:
    """The distinct sources, then the reasoning's sentences, then one group for all other tokens."""

    positions: list[tuple[int, ...]]  # The token positions of each group but the last.
    of_token: Int[Tensor, " src"]  # Each token's group.
    sources: int  # How many of the first groups are sources.
    # How many leading tokens an estimate must read. The statements after them are never sources.
    traced_length: int

    @classmethod
    def of(cls, case: CitationCase) -> "Groups":
        """Return the groups of a prompt and its answer."""
        distinct, _ = case.sources.distinct  # Copies are one source.
        answer_start = len(case.prompt.ids)
        thoughts = case.steps[: case.reasoning]
        positions = [*distinct, *thoughts]
        of_token = torch.full((len(case.row.ids),), len(positions), device="cpu")
        for k, group in enumerate(positions):
            of_token[list(group)] = k
        last_traced = max(chain([answer_start - 1], *thoughts))
        return cls(positions, of_token, len(distinct), last_traced + 1)

    @property
    def count(self) -> int:
        return len(self.positions) + 1


@dataclass(frozen=True)
class GroupScores:
    """The score of each group for each token of the answer."""

    scores: Float[Tensor, "target group"]
    logprob: Float[Tensor, " target"]
    is_measured: Bool[Tensor, " group"] | None = None  # None where no trial ran.
    # The log-probability that each token loses when all supporting sources are removed.
    without_all: Float[Tensor, " target"] | None = None
    # The log-probability that each token loses when an earlier step of the answer is deleted.
    by_step: Float[Tensor, "target step"] | None = None
