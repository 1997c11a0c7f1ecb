"""What an answer's log-probability would lose if attention could not see a source.

A head that gives a source the weight `A` has its output moved, once the source is gone, by

    (sum over j in the source of A_j v_j  -  A z) / (1 - A)

Read along the head's direct way to a token's log-odds, that is an estimate. It also chooses the
sources whose loss is worth measuring, by trials in which they are hidden.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..kernels.owners import sums_by_group
from ..trace import Attention, Reads
from .objectives import along

# Of each position: a source, a sentence of the reasoning, or last of all neither.
Owners = Int[Tensor, " src"]
ByGroup = Float[Tensor, "target group"]
# The group that each trial hides from the position that predicts each token; or -1.
Trials = Int[Tensor, "trial target"]
_SLACK = 0.05  # keeps the divisor from zero where a head sees nothing else
_INDIRECT = 2  # the whole change of the log-odds, over the direct one
# So many of the prompt's last tokens run again too: the question has read the source first.
_QUESTION = 24
# The trials' tokens: so many, and this part of the first pass's, but not more than all of those.
# Each attends to the whole context, so together they cost about one more pass.
_TOKENS, _PART, _MOST_TRIALS = 128, 0.55, 32
_FEWEST_TOKENS = 80  # for a few trials on the shortest prompts, whatever they cost


def removed(
    attention: Attention, reads: Reads, owners: Owners, groups: int
) -> Float[Tensor, "group target"]:
    """`owners` may end early: later positions count only through the heads' real outputs."""
    outputs, scores = along(reads, attention.z)[0].T.contiguous()[:, None], []
    for band, (weights, parts) in sums_by_group(attention, reads, owners, groups):
        parts.addcmul_(weights, outputs[..., band], value=-1)
        scores.append(parts.div_(weights.neg_().add_(1 + _SLACK)).sum(0))
    return torch.cat(scores, 1)


def lost(direct: ByGroup, odds: Float[Tensor, " target"]) -> ByGroup:
    """From log-odds to log-probability. Its slope would miss what a near-certain token can lose."""
    return logsigmoid(odds[:, None]) - logsigmoid(odds[:, None] - _INDIRECT * direct)


def plan(
    estimates: ByGroup, sentences: list[list[int]], sources: int, reasoning: int, length: int
) -> Trials:
    """Each sentence gets the sources, and the reasoning before it, that move its tokens most."""
    groups, last = sources + reasoning, _rerun(len(estimates), length)
    tokens = max(_FEWEST_TOKENS, min(length, int(_TOKENS + _PART * length)))
    count = min(groups, _MOST_TRIALS, max(1, tokens // last))
    trials = torch.full((count, len(estimates)), -1, device="cpu")
    for k, rows in reversed([*enumerate(sentences)]):
        moved = estimates[rows, : min(groups, sources + k)].abs().sum(0)
        # In order, so that where all fit, one trial hides the same source from every sentence.
        chosen = moved.topk(min(count, len(moved))).indices.sort().values
        padded = torch.nn.functional.pad(chosen, (0, count - len(chosen)), value=-1)
        trials[:, : max(rows, default=-1) + 1] = padded[:, None]
    return trials


def unseen(trials: Trials, owners: Owners) -> Bool[Tensor, "trial last src"]:
    """The prompt's last tokens go with the answer's first."""
    count, length = trials.shape[1], len(owners)
    dests = torch.arange(length - _rerun(count, length), length, device="cpu")
    hidden = trials[:, (dests - (length - count)).clamp_min(0), None] == owners
    hidden[:, range(len(dests)), dests] = False
    # Idle heads rest on the first position. Were its token deleted, the next would take its part.
    hidden[..., 0] = False
    return hidden


def measured(estimates: ByGroup, trials: Trials, lost: Float[Tensor, "trial target"]) -> ByGroup:
    scores, ran = estimates.clone(), trials >= 0
    scores[ran.nonzero()[:, 1], trials[ran]] = lost[ran]
    return scores


def _rerun(targets: int, length: int) -> int:
    return min(length, _QUESTION + targets - 1)


def traced(
    scores: ByGroup, sentences: list[list[int]], sources: int, reasoning: int
) -> Float[Tensor, "target source"]:
    """What a sentence takes from one of the first `reasoning` goes on to that one's sources.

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
