"""The evidence *for* an answer: ALTI-Logit's terms, with no layer cancelling another.

The choices here were made on the even rows of BLiMP (docs/evaluation.md).
"""

import torch
from jaxtyping import Float
from torch import Tensor

from .rollout import route_each

# An MLP's term says little about which token it came from, so it counts for little.
MLP_WEIGHT = 0.1


def support_terms(
    direct: Float[Tensor, "layer src"],
    mlp: Float[Tensor, " layer"],
    embed: Float[Tensor, ""],
    layers: list[Float[Tensor, "dest src"]],
    pos: int,
) -> Float[Tensor, "src term"]:
    """Return each token's routed part of every attention and every MLP, and last the embedding's.

    In a causal model, `layers` may end at `pos`.
    """
    size = len(layers[0]) if layers else pos + 1
    from_mlps, from_embedding = torch.zeros_like(direct), torch.zeros_like(direct[:1])
    from_mlps[:, pos], from_embedding[0, pos] = MLP_WEIGHT * mlp, embed
    terms = torch.cat([direct, from_mlps, from_embedding])
    # The first layer is left out: it spreads each token over its neighbours, whatever they say.
    count, upper = len(direct), layers[1:]
    terms[1:count, :size] = route_each(terms[1:count, :size], upper)
    terms[count:-1, :size] = route_each(terms[count:-1, :size], upper)
    return terms.T


def support_scores(terms: Float[Tensor, "src term"]) -> Float[Tensor, " src"]:
    return terms[:, :-1].relu().sum(-1) + terms[:, -1]
