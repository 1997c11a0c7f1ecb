"""What an answer's log-probability would lose if attention could not see a source.

A head that gives a source the weight `A` has its output moved, once the source is gone, by

    (sum over j in the source of A_j v_j  -  A z) / (1 - A)

Read along the head's direct way to a token's log-odds, that is an estimate. Where there are too
many sources to measure each by a trial, it helps to choose among them (see `trials.py`).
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
_INDIRECT = 2  # The whole change of the log-odds, over the direct one.


def removed(
    attention: Attention, reads: Reads, owners: GroupOfToken, groups: int
) -> Float[Tensor, "group target"]:
    """Estimate what each group's removal changes.

    Positions past the last group count only in `z`.
    """
    outputs, scores = along(reads, attention.z)[0].T.contiguous()[:, None], []
    for band, (weights, parts) in sums_by_group(
        attention.pattern, attention.sent, reads, owners, groups
    ):
        parts.addcmul_(weights, outputs[..., band], value=-1)
        scores.append(parts.div_(weights.neg_().add_(1 + _SLACK)).sum(0))
    return torch.cat(scores, 1)


def lost(direct: ByGroup, odds: Float[Tensor, " target"]) -> ByGroup:
    """Turn lost log-odds into lost log-probability, which a slope would miss near certainty."""
    return logsigmoid(odds[:, None]) - logsigmoid(odds[:, None] - _INDIRECT * direct)


def traced(
    scores: ByGroup, sentences: list[list[int]], sources: int, reasoning: int
) -> Float[Tensor, "target source"]:
    """Trace scores through the reasoning.

    What a sentence takes from one of the first `reasoning` goes on to that one's sources.

    Not so from an earlier statement, or a made-up sequel to a true one would seem supported.
    """
    cited, shares = scores[:, :sources].clone(), scores.new_zeros(reasoning, sources)
    for k, rows in enumerate(sentences):
        earlier = scores[rows, sources : sources + min(k, reasoning)]
        cited[rows] += (earlier * (earlier.sum(0) > 0)) @ shares[:k]
        if k < reasoning:
            drawn = scores[rows].sum(0).clamp_min(0)
            whole = drawn[: sources + k].sum() + drawn[-1]
            own = drawn[:sources] + drawn[sources : sources + k] @ shares[:k]
            shares[k] = own / whole.clamp_min(torch.finfo(whole.dtype).tiny)
    return cited
