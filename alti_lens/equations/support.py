"""The evidence *for* an answer: ALTI-Logit's terms, with no layer cancelling another.

1. Take ALTI-Logit's term (Ferrando et al. 2023) of each attention and each MLP.
2. Route each term down to the tokens, through the matrices of the layers below it but the first.
3. For each token, sum the positive terms, and add the embedding's term.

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
    length = len(layers[0]) if layers else pos + 1
    from_mlps, from_embedding = torch.zeros_like(direct), torch.zeros_like(direct[:1])
    from_mlps[:, pos] = MLP_WEIGHT * mlp
    from_embedding[0, pos] = embed
    terms = torch.cat([direct, from_mlps, from_embedding])
    # The first layer is left out: it spreads each token over its neighbours, whatever they say.
    upper_layers = layers[1:]
    attentions, mlps = slice(1, len(direct)), slice(len(direct), -1)
    terms[attentions, :length] = route_each(terms[attentions, :length], upper_layers)
    terms[mlps, :length] = route_each(terms[mlps, :length], upper_layers)
    return terms.T


def support_scores(terms: Float[Tensor, "src term"]) -> Float[Tensor, " src"]:
    """Return the sum of each token's positive terms, plus the embedding's term with its sign."""
    return terms[:, :-1].relu().sum(-1) + terms[:, -1]
