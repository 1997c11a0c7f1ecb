"""The evidence *for* an answer: ALTI-Logit's terms, with no layer cancelling another.

The choices here were made on the even rows of BLiMP (docs/evaluation.md).
"""

import torch
from jaxtyping import Float
from torch import Tensor

# An MLP's term says little about which token it came from, so it counts for little.
MLP_WEIGHT = 0.1


def support(
    direct: Float[Tensor, "layer src"],
    mlp: Float[Tensor, " layer"],
    embed: Float[Tensor, ""],
    layers: list[Float[Tensor, "dest src"]],
    pos: int,
) -> Float[Tensor, " src"]:
    """Score tokens by ALTI-Logit's positive parts. In a causal model, `layers` may end at `pos`."""
    size = len(layers[0]) if layers else pos + 1
    scores, direct = torch.zeros_like(direct[0]), direct[:, :size].clone()
    here = torch.zeros_like(direct)
    here[:, pos] = MLP_WEIGHT * mlp
    # The first layer is left out: it spreads each token over its neighbours, whatever they say.
    for layer in reversed(range(1, len(layers))):
        direct[layer + 1 :] @= layers[layer]
        here[layer:] @= layers[layer]
    scores[:size] = (direct.relu() + here.relu()).sum(0)
    scores[pos] += embed
    return scores
