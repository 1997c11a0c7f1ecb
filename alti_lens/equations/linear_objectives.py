"""What is to be explained, as a direction in the stream and a remainder."""

from dataclasses import replace

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding

from ..axes import Scalars, centre
from ..kernels.matmul import times
from ..trace import LinearObjective, Readout, Stream

_RIVALS = 64  # All of them would cost a second unembedding, and cite no better.
_BAND = 128  # queries whose logits are made at once


def of_tokens(
    readout: Readout,
    ids: Int[Tensor, "batch query term"],
    weights: Float[Tensor, "batch query term"],
    centred: bool,
) -> LinearObjective:
    """Give a weighted sum of logits, before any cap.

    `centred` measures each from the mean of all.
    """
    assert readout.W_U is not None
    ids, weights = ids.to(readout.W_U.device), weights.to(readout.W_U.device)
    if readout.edits:
        logits = readout.uncapped()
        slope = torch.zeros_like(logits).scatter_add_(-1, ids, weights)
        slope -= centred * slope.mean(-1, keepdim=True)
        return _through_layer(readout, slope, along(slope, logits))

    def combined(rows: Float[Tensor, "d_vocab d"]) -> Float[Tensor, "batch query d"]:
        chosen = rows[ids].float() - (rows.mean(0, dtype=torch.float32) if centred else 0)
        return readout.scale * einsum(
            chosen, weights, "batch query term d, batch query term -> batch query d"
        )

    w, b_U = combined(readout.W_U.T), readout.b_U
    bias = w.new_zeros(w.shape[:2]) if b_U is None else combined(b_U[:, None])[..., 0]
    return _through_head(readout, w, bias, along(w, readout.features) + bias)


def of_metrics(readout: Readout, values: Scalars, slopes: Tensor) -> LinearObjective:
    """Make each metric an objective, whose direction is its gradient at the real run."""
    return _through_layer(readout, slopes * _slope_of_cap(readout, readout.logits), values)


def of_log_odds(readout: Readout, ids: Int[Tensor, "batch query"]) -> LinearObjective:
    """Make each token's log-odds an objective. The direction heeds only its likeliest rivals."""
    assert readout.W_U is not None
    W_U, ids = readout.W_U, ids.to(readout.W_U.device)
    if readout.edits:  # They may mix the whole vocabulary.
        value, terms, slopes = _against_rivals(readout, ids)
        slope = slopes.new_zeros(*ids.shape, W_U.shape[1]).scatter_add_(-1, terms, slopes)
        return _through_layer(readout, slope, value)
    bands = zip(readout.features.split(_BAND, 1), ids.split(_BAND, 1), strict=True)
    parts = [_against_rivals(replace(readout, features=band), some) for band, some in bands]
    value, terms, slopes = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    w = torch.zeros_like(readout.features)
    for term, slope in zip(terms.unbind(-1), slopes.split(1, -1), strict=True):
        w.addcmul_(embedding(term, W_U.T), slope, value=readout.scale)
    return _through_head(readout, w, value - along(w, readout.features), value)


def _against_rivals(
    readout: Readout, ids: Int[Tensor, "batch query"]
) -> tuple[Scalars, Int[Tensor, "batch query term"], Float[Tensor, "batch query term"]]:
    """Give the log-odds; the token and its rivals; and the slope in each of their logits."""
    logits, ids = readout.activation(), ids[..., None]
    own = logits.gather(-1, ids)
    top, rivals = logits.scatter_(-1, ids, -torch.inf).topk(min(_RIVALS, logits.shape[-1] - 1))
    odds = (own - top[..., :1])[..., 0] - logits.sub_(top[..., :1]).exp_().sum(-1).log()
    slopes = torch.cat([torch.ones_like(own), -top.softmax(-1)], -1)
    slopes *= _slope_of_cap(readout, torch.cat([own, top], -1))
    return odds, torch.cat([ids, rivals], -1), slopes


def _slope_of_cap(readout: Readout, activation: Tensor) -> Tensor | float:
    return 1 if readout.cap is None else 1 - (activation / readout.cap) ** 2


def with_value(objective: LinearObjective, value: Scalars) -> LinearObjective:
    """Explain another value along the same direction. What they differ by belongs to no token."""
    moved = value - objective.value
    rounding = objective.rounding + 1e-6 * moved.abs()
    return replace(objective, remainder=objective.remainder + moved, value=value, rounding=rounding)


def without_stream_mean(objective: LinearObjective, stream: Stream) -> LinearObjective:
    """Book the stream's mean, which the model's norms ignore, to the remainder."""
    direction = centre(objective.direction)
    mean = along(objective.direction - direction, stream.to(direction))
    return replace(objective, direction=direction, remainder=objective.remainder + mean)


def spread(objective: LinearObjective, streams: Stream, weights: Scalars) -> LinearObjective:
    """Split the objective of a weighted mean of streams into one for each, which sum to it."""
    weights = weights.to(objective.value)
    direction, remainder = objective.direction * weights[..., None], objective.remainder * weights
    value = along(direction, streams.to(direction)) + remainder
    return LinearObjective(direction, remainder, value, objective.rounding.expand_as(value))


def _through_layer(
    readout: Readout, slope: Float[Tensor, "batch query width"], value: Scalars
) -> LinearObjective:
    w, parts = _at_features(readout, slope)
    return _through_head(readout, w, value - along(w, readout.features), value, parts)


def _at_features(readout: Readout, slope: Tensor) -> tuple[Tensor, tuple]:
    """Give the direction before the unembedding, and what the edits after it bring."""
    w, parts = slope if readout.scale == 1 else readout.scale * slope, []
    for edit in reversed(readout.edits):
        parts.append((edit.name, along(w, edit.offset)))
        w = edit.pull(w)
    if readout.tail is not None:
        with torch.inference_mode(False):
            w = torch.autograd.functional.vjp(readout.tail, readout.features.clone(), w.clone())[1]
    if readout.W_U is not None:
        if w.count_nonzero() < w.shape[-1] // 8:  # Most metrics read few of the logits.
            used = w.flatten(0, 1).any(0).nonzero()[:, 0]
            w = w[..., used] @ readout.W_U.T[used].float()
        else:
            w = times(w, readout.W_U.T).float()
    return w, tuple(parts)


def _through_head(
    readout: Readout, w: Tensor, bias: Scalars, value: Scalars, edits: tuple = ()
) -> LinearObjective:
    size = w.norm(dim=-1) * readout.features.norm(dim=-1) + bias.abs()
    w = w.to(readout.dense.weight.device) if readout.dense else w
    bias = bias + along(w, readout.norm.bias).to(bias)
    w = readout.norm.pull(w)
    if readout.dense:
        w = w * readout.dense.gate
        bias = bias + along(w, readout.dense.bias).to(bias)
        w = w @ readout.dense.weight.T
    return LinearObjective(w, bias, value, readout.tolerance * size, edits)


def along(w: Float[Tensor, "batch query *any d"], u: Float[Tensor, "*any d"] | None) -> Tensor:
    """Give what `u` adds to the objective whose direction is `w`."""
    return w.new_zeros(()) if u is None else (w * u).sum(-1)
