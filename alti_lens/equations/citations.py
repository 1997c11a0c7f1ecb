"""Estimate the log-probability that an answer would lose if attention could not see a source.

This is `removal-direct` in docs/methods.md.

1. Take the source out of a head's softmax, where its tokens have the weight `A` in all. The head's
   output `z` then loses

       (sum over j in the source of A_j v_j  -  A z) / (1 - A)

2. Read that loss along the head's direct path to each token's log-odds, and sum over the heads.
3. Turn the lost log-odds into lost log-probability.
4. Pass what a sentence takes from the model's reasoning on to the sources of that reasoning.

If there are too many sources to measure each by a trial, the estimate helps to choose among them
(see `trials.py`).
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..kernels.owners import sums_by_group
from ..trace import Attention, Reads
from .linear_objectives import along

# Each token's group: the sources, then the reasoning's sentences, then one for all other tokens.
GroupOfToken = Int[Tensor, " src"]
ByGroup = Float[Tensor, "target group"]

_SLACK = 0.05  # Keeps the divisor from zero where a head sees nothing else.
_INDIRECT = 2  # The ratio of the log-odds' total change to their direct change.


def removal_effects(
    attention: Attention, reads: Reads, owners: GroupOfToken, groups: int
) -> Float[Tensor, "group target"]:
    """Return the log-odds that each token loses through one layer when each group is removed.

    `owners` has each token's group. Positions past its end count only in `z`.
    """
    head_outputs = along(reads, attention.z)[0].T.contiguous()[:, None]
    bands = sums_by_group(attention.pattern, attention.sent, reads, owners, groups)
    scores = []
    for queries, (weights, sent) in bands:
        # (sent - A z) / (1 + slack - A), in place.
        numerator = sent.addcmul_(weights, head_outputs[..., queries], value=-1)
        denominator = weights.neg_().add_(1 + _SLACK)
        scores.append(numerator.div_(denominator).sum(0))
    return torch.cat(scores, 1)


def lost_logprob(direct: ByGroup, odds: Float[Tensor, " target"]) -> ByGroup:
    """Turn lost log-odds into lost log-probability. Near certainty, a gradient would miss it."""
    return logsigmoid(odds[:, None]) - logsigmoid(odds[:, None] - _INDIRECT * direct)


def through_reasoning(
    scores: ByGroup, sentences: list[list[int]], sources: int, reasoning: int
) -> Float[Tensor, "target source"]:
    """Return each token's score for each source, with what reaches it through the reasoning.

    The first `reasoning` sentences are the model's reasoning. What a later sentence takes from one
    of them goes on to that one's sources, in proportion. What it takes from an earlier statement
    does not, or a made-up sequel to a true statement would seem supported.
    """
    cited = scores[:, :sources].clone()
    shares = scores.new_zeros(reasoning, sources)  # Each source's share of each reasoning sentence.
    for k, tokens in enumerate(sentences):
        from_reasoning = scores[tokens, sources : sources + min(k, reasoning)]
        is_supporting = from_reasoning.sum(0) > 0
        cited[tokens] += (from_reasoning * is_supporting) @ shares[:k]
        if k < reasoning:
            by_group = scores[tokens].sum(0).clamp_min(0)
            total = by_group[: sources + k].sum() + by_group[-1]
            by_source = by_group[:sources] + by_group[sources : sources + k] @ shares[:k]
            shares[k] = by_source / total.clamp_min(torch.finfo(total.dtype).tiny)
    return cited
