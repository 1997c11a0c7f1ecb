"""Scores that find hallucinations and omissions in translations.

Their constants were chosen on the even rows of a corpus.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor


def repetition(ids: Sequence[int]) -> float:
    """Return the fraction of token bigrams that repeat an earlier bigram."""
    bigrams = list(pairwise(ids))
    if not bigrams:
        return 0.0
    return 1 - len(set(bigrams)) / len(bigrams)


def suspicion(coverage: float, repetition: float, similarity: float | None = None) -> float:
    """Return one score for a hallucination. A higher score is more suspicious.

    `similarity` compares the embeddings of the source and the translation. Repetition is a factor
    because coverage and similarity both miss a translation that repeats itself.
    """
    if similarity is None:
        return 1 - coverage * (1 - repetition) ** 4
    return 1 - max(similarity, 0) * coverage**0.15 * (1 - repetition)


def omissions(
    cross: Float[Tensor, "layer target src"], words: Sequence[Sequence[int]]
) -> Float[Tensor, " word"]:
    """Return a score from 0 to 1 for how little the translation uses each source word.

    1. In each of the upper layers, every target token shares one unit among the source's words.
    2. A word should receive one unit for each of its tokens. Its score is the fraction it lacks.
    """
    upper_layers = cross[len(cross) // 2 :]
    by_word = torch.stack([upper_layers[:, :, word].sum(-1) for word in words], -1)
    shares = by_word / by_word.sum(-1, keepdim=True).clamp_min(1e-12)
    received = shares.mean(0).sum(0)
    expected = torch.tensor([len(word) for word in words], device="cpu")
    return (1 - received / expected).clamp_min(0)
