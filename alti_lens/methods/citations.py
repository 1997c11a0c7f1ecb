"""What an answer's log-probability would lose if attention could not see a source.

A head that gives a source the weight `A` has its output moved, once the source is gone, by

    (sum over j in the source of A_j v_j  -  A z) / (1 - A)

That is read along the gradient at the head, or along the head's direct way to the logits.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..trace import ALL, Attention
from .logit import ByEdge, sent

# Of each position: a source, a sentence of the answer, or last of all neither.
Owners = Int[Tensor, " src"]
ByGroup = Float[Tensor, "target group"]
_SLACK = 0.05  # keeps the divisor from zero where a head sees nothing else
_BAND = {"cpu": 2**19, "other": 2**27}  # elements of a pattern that are made at once


def brought(edges: ByEdge, members: Float[Tensor, "src group"]) -> ByGroup:
    """Beside the gradient, which vanishes where the model is sure, half of the direct effect."""
    return edges[0].sum(0) @ members.to(edges) / 2


def removed(pattern: ByEdge, edges: ByEdge, members: Float[Tensor, "src group"]) -> ByGroup:
    weights, parts = (u[0].float() @ members.to(edges) for u in (pattern, edges))
    parts -= weights * parts.sum(-1, keepdim=True)
    return (parts / (1 + _SLACK - weights)).sum(0)


def within_prompt(
    attention: Attention, slope: Float[Tensor, "1 dest head d_head"], owners: Owners, stop: int
) -> Float[Tensor, " src"]:
    """The same to first order, for the positions before `stop` that read another group."""
    total, owners = slope.new_zeros(len(owners)), owners.to(slope.device)
    height = max(32, _BAND["cpu" if slope.is_cpu else "other"] // (slope.shape[2] * max(1, stop)))
    for top in range(0, stop, height):
        band = slice(top, min(stop, top + height))
        seen = slice(band.stop) if attention.causal else ALL
        weights = attention.pattern.block(ALL, band, seen, True)[0]
        # Transposed, as the pattern is.
        edges = _sent_back(slope[:, band], attention.value[:, seen]).mul_(weights.mT)
        edges.addcmul_(weights.mT, edges.sum(1, keepdim=True), value=-1)
        total[seen] += (edges.sum(0) * (owners[seen, None] != owners[band])).sum(1)
    return total


def _sent_back(slope: Tensor, value: Tensor) -> Float[Tensor, "head src dest"]:
    values = value[0].float().transpose(0, 1)
    return values.repeat_interleave(slope.shape[2] // len(values), 0) @ slope[0].permute(1, 2, 0)


def by_gradient(
    attention: Attention,
    slope: Float[Tensor, "1 dest head d_head"],
    members: Float[Tensor, "src group"],
    first: int,
) -> ByGroup:
    """For the positions from `first` on, which predict the answer."""
    pattern = attention.pattern.block(ALL, slice(first, None))
    return removed(pattern, pattern * sent(slope[:, first:], attention.value), members)


def with_shared(own: ByGroup, shared: Float[Tensor, " group"]) -> ByGroup:
    """One backward pass cannot tell which tokens the prompt's own reading served. So each gets
    a part of that by the size of its own score."""
    sizes = own.abs() + 1e-12
    return own + shared * sizes / sizes.sum(0)


def traced(
    scores: ByGroup, sentences: list[list[int]], sources: int, reasoning: int
) -> Float[Tensor, "target source"]:
    """What a sentence takes from one of the first `reasoning` goes on to that one's sources.

    Not so from an earlier statement, or a made-up sequel to a true one would seem supported.
    """
    cited, shares = scores[:, :sources].clone(), scores.new_zeros(len(sentences), sources)
    for k, rows in enumerate(sentences):
        earlier = scores[rows, sources : sources + k]
        cited[rows] += (earlier * (earlier.sum(0) > 0)) @ shares[:k]
        if k < reasoning:
            drawn = scores[rows].sum(0).clamp_min(0)
            whole = drawn[: sources + k].sum() + drawn[-1]
            own = drawn[:sources] + drawn[sources : sources + k] @ shares[:k]
            shares[k] = own / whole.clamp_min(torch.finfo(whole.dtype).tiny)
    return cited
