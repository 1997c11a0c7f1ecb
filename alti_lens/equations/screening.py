"""Scores that find faulty translations. Their constants were chosen on a corpus's even rows."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor


def repetition(ids: Sequence[int]) -> float:
    """Give the part of the token bigrams that were there before."""
    bigrams = list(pairwise(ids))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0


def suspicion(coverage: float, repetition: float, similarity: float | None = None) -> float:
    """Join the signs of a hallucination.

    Coverage and embeddings both miss a translation that repeats itself.
    """
    if similarity is None:
        return 1 - coverage * (1 - repetition) ** 4
    return 1 - max(similarity, 0) * coverage**0.15 * (1 - repetition)


def omissions(
    cross: Float[Tensor, "layer target src"], words: Sequence[Sequence[int]]
) -> Float[Tensor, " word"]:
    """Score how little each source word is used.

    In the upper layers, each target token shares one unit among the source's words.

    A word's score is what its tokens lack of one unit each.
    """
    drawn = torch.stack([cross[len(cross) // 2 :, :, word].sum(-1) for word in words], -1)
    received = (drawn / drawn.sum(-1, keepdim=True).clamp_min(1e-12)).mean(0).sum(0)
    return (1 - received / torch.tensor([len(word) for word in words], device="cpu")).clamp_min(0)
