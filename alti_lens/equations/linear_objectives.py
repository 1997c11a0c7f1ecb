"""Write an objective as a linear function of the residual stream after the last step:

    value = direction . stream + remainder

ALTI-Logit (Ferrando et al. 2023) does this for a logit or a logit difference.

1. Take the objective's gradient with respect to the explained activation, such as the logits.
2. Pull it back through any edits of that activation, and through the unembedding.
3. Pull it back through the frozen final norm, and the dense layer of a task head if there is one.
   The biases on the way go to the remainder.
"""

from dataclasses import replace

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding

from ..axes import Scalars, centre
from ..kernels.matmul import times
from ..trace import LinearObjective, Readout, Stream

_RIVALS = 64  # Using the whole vocabulary would cost a second unembedding, and cite no better.
_BAND = 128  # The number of queries whose logits are computed at once.

# What each edit's offset adds to the objective, with the edit's name.
EditParts = tuple[tuple[str, Scalars], ...]


def of_tokens(
    readout: Readout,
    ids: Int[Tensor, "batch query term"],
    weights: Float[Tensor, "batch query term"],
    centred: bool,
) -> LinearObjective:
    """Return the objective that is a weighted sum of some tokens' logits, before any soft cap.

    With `centred`, each logit is measured from the mean logit of the vocabulary.
    """
    assert readout.W_U is not None
    ids, weights = ids.to(readout.W_U.device), weights.to(readout.W_U.device)
    if readout.edits:
        logits = readout.uncapped()
        gradient = torch.zeros_like(logits).scatter_add_(-1, ids, weights)
        if centred:
            gradient -= gradient.mean(-1, keepdim=True)
        return _from_activation(readout, gradient, along(gradient, logits))

    def weighted_sum(table: Float[Tensor, "d_vocab d"]) -> Float[Tensor, "batch query d"]:
        rows = table[ids].float()
        if centred:
            rows = rows - table.mean(0, dtype=torch.float32)
        axes = "batch query term d, batch query term -> batch query d"
        return readout.scale * einsum(rows, weights, axes)

    direction = weighted_sum(readout.W_U.T)
    if readout.b_U is None:
        bias = direction.new_zeros(direction.shape[:2])
    else:
        bias = weighted_sum(readout.b_U[:, None])[..., 0]
    value = along(direction, readout.features) + bias
    return _from_features(readout, direction, bias, value)


def of_metrics(readout: Readout, values: Scalars, gradients: Tensor) -> LinearObjective:
    """Return the linear objective of each metric, from its value and gradient at the real run."""
    return _from_activation(readout, gradients * _gradient_of_cap(readout, readout.logits), values)


def of_log_odds(readout: Readout, ids: Int[Tensor, "batch query"]) -> LinearObjective:
    """Return the objective that is each token's log-odds.

    The value is exact. The direction takes only the token's likeliest rivals into account.
    """
    assert readout.W_U is not None
    W_U, ids = readout.W_U, ids.to(readout.W_U.device)
    if readout.edits:  # An edit may mix the whole vocabulary.
        value, term_ids, gradients = _against_rivals(readout, ids)
        gradient = gradients.new_zeros(*ids.shape, W_U.shape[1])
        gradient.scatter_add_(-1, term_ids, gradients)
        return _from_activation(readout, gradient, value)

    bands = []
    for features, band_ids in zip(
        readout.features.split(_BAND, 1), ids.split(_BAND, 1), strict=True
    ):
        bands.append(_against_rivals(replace(readout, features=features), band_ids))
    value, term_ids, gradients = (torch.cat(pieces, 1) for pieces in zip(*bands, strict=True))

    direction = torch.zeros_like(readout.features)
    for token, gradient in zip(term_ids.unbind(-1), gradients.split(1, -1), strict=True):
        direction.addcmul_(embedding(token, W_U.T), gradient, value=readout.scale)
    bias = value - along(direction, readout.features)
    return _from_features(readout, direction, bias, value)


def _against_rivals(
    readout: Readout, ids: Int[Tensor, "batch query"]
) -> tuple[Scalars, Int[Tensor, "batch query term"], Float[Tensor, "batch query term"]]:
    """Return the log-odds, the ids of the token and its rivals, and the gradient at each logit."""
    logits, ids = readout.activation(), ids[..., None]
    own_logit = logits.gather(-1, ids)
    other_logits = logits.scatter_(-1, ids, -torch.inf)
    rival_logits, rival_ids = other_logits.topk(min(_RIVALS, logits.shape[-1] - 1))

    # own_logit - logsumexp(other_logits), in place.
    largest = rival_logits[..., :1]
    log_odds = (own_logit - largest)[..., 0] - other_logits.sub_(largest).exp_().sum(-1).log()

    gradients = torch.cat([torch.ones_like(own_logit), -rival_logits.softmax(-1)], -1)
    gradients *= _gradient_of_cap(readout, torch.cat([own_logit, rival_logits], -1))
    return log_odds, torch.cat([ids, rival_ids], -1), gradients


def _gradient_of_cap(readout: Readout, activation: Tensor) -> Tensor | float:
    """Return the derivative of the soft cap `cap * tanh(x / cap)`, from its output."""
    if readout.cap is None:
        return 1
    return 1 - (activation / readout.cap) ** 2


def with_value(objective: LinearObjective, value: Scalars) -> LinearObjective:
    """Return an objective with another value. The difference goes to the remainder."""
    difference = value - objective.value
    rounding = objective.rounding + 1e-6 * difference.abs()
    return replace(
        objective, remainder=objective.remainder + difference, value=value, rounding=rounding
    )


def without_stream_mean(objective: LinearObjective, stream: Stream) -> LinearObjective:
    """Move the stream's mean, which the model's norms ignore, to the remainder."""
    direction = centre(objective.direction)
    mean = along(objective.direction - direction, stream.to(direction))
    return replace(objective, direction=direction, remainder=objective.remainder + mean)


def spread(objective: LinearObjective, streams: Stream, weights: Scalars) -> LinearObjective:
    """Split the objective of a weighted mean over positions into one term for each position."""
    weights = weights.to(objective.value)
    direction, remainder = objective.direction * weights[..., None], objective.remainder * weights
    value = along(direction, streams.to(direction)) + remainder
    return LinearObjective(direction, remainder, value, objective.rounding.expand_as(value))


def _from_activation(
    readout: Readout, gradient: Float[Tensor, "batch query width"], value: Scalars
) -> LinearObjective:
    """Return the objective that has this gradient at the activation, before any soft cap."""
    direction, edit_parts = _at_features(readout, gradient)
    bias = value - along(direction, readout.features)
    return _from_features(readout, direction, bias, value, edit_parts)


def _at_features(readout: Readout, gradient: Tensor) -> tuple[Tensor, EditParts]:
    """Return the direction before the unembedding, and what each edit after it adds."""
    direction = gradient
    if readout.scale != 1:
        direction = readout.scale * direction
    edit_parts = []
    for edit in reversed(readout.edits):
        edit_parts.append((edit.name, along(direction, edit.offset)))
        direction = edit.pull(direction)
    if readout.tail is not None:
        with torch.inference_mode(False):
            _, direction = torch.autograd.functional.vjp(
                readout.tail, readout.features.clone(), direction.clone()
            )
    if readout.W_U is not None:
        is_sparse = direction.count_nonzero() < direction.shape[-1] // 8
        if is_sparse:  # Most metrics read few of the logits.
            used = direction.flatten(0, 1).any(0).nonzero()[:, 0]
            direction = direction[..., used] @ readout.W_U.T[used].float()
        else:
            direction = times(direction, readout.W_U.T).float()
    return direction, tuple(edit_parts)


def _from_features(
    readout: Readout, direction: Tensor, bias: Scalars, value: Scalars, edits: EditParts = ()
) -> LinearObjective:
    """Return the objective `direction . features + bias`, pulled back to the residual stream."""
    magnitude = direction.norm(dim=-1) * readout.features.norm(dim=-1) + bias.abs()
    if readout.dense:
        direction = direction.to(readout.dense.weight.device)
    bias = bias + along(direction, readout.norm.bias).to(bias)
    direction = readout.norm.pull(direction)
    if readout.dense:
        direction = direction * readout.dense.gate
        bias = bias + along(direction, readout.dense.bias).to(bias)
        direction = direction @ readout.dense.weight.T
    return LinearObjective(direction, bias, value, readout.tolerance * magnitude, edits)


def along(
    direction: Float[Tensor, "batch query *any d"], vector: Float[Tensor, "*any d"] | None
) -> Tensor:
    """Return the dot product over the last axis: what `vector` adds to a linear objective."""
    if vector is None:
        return direction.new_zeros(())
    return (direction * vector).sum(-1)
