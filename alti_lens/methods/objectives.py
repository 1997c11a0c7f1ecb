"""What is to be explained, as a direction in the stream and a remainder."""

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from ..trace import Objective, Readout

Ids = Int[Tensor, "batch query"]


def of_logits(readout: Readout, answer: Ids, incorrect: Ids, centred: bool) -> Objective:
    """`incorrect` is -1 for a lone logit, which `centred` measures from the mean of all logits."""
    answer, incorrect = answer.to(readout.W_U.device), incorrect.to(readout.W_U.device)

    def difference(rows: Float[Tensor, "d_vocab d"]) -> Float[Tensor, "batch query d"]:
        lone = rows.mean(0, dtype=torch.float32) if centred and (incorrect < 0).any() else 0
        other = rows[incorrect].float().where(incorrect[..., None] >= 0, lone)
        return readout.scale * (rows[answer].float() - other)

    w, b_U = difference(readout.W_U.T), readout.b_U
    bias = w.new_zeros(answer.shape) if b_U is None else difference(b_U[:, None])[..., 0]
    value = einsum(w, readout.features, "batch query d, batch query d -> batch query") + bias
    size = w.norm(dim=-1) * readout.features.norm(dim=-1) + bias.abs()

    w = w.to(readout.dense.weight.device) if readout.dense else w
    bias = bias + along(w, readout.norm.bias).to(bias)
    w = readout.norm.pull(w)
    if readout.dense:
        w = w * readout.dense.gate
        bias = bias + along(w, readout.dense.bias).to(bias)
        w = w @ readout.dense.weight.T
    return Objective(w, bias, value, readout.tolerance * size)


def along(w: Float[Tensor, "batch query d"], u: Float[Tensor, "*any d"] | None) -> Tensor:
    """What `u` adds to the objective whose direction is `w`."""
    return w.new_zeros(()) if u is None else (w * u).sum(-1)
