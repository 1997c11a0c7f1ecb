"""ALTI+: each target token's shares from the source and from the target so far.

From Ferrando et al. (2022), "Towards Opening the Black Box of Neural Machine Translation".

1. Roll the encoder's contribution matrices out into `E`.
2. In decoder layer `l`, take the self-attention's matrix `D_l`. Split the cross-attention's output
   into the shares `X_l` of the encoder's outputs and the share `r_l` of the residual.
3. Chain the layers (`chain.py`). The columns are the source, and then the decoder's input:

       R_0 = [0 | I]      R_l = diag(r_l) @ D_l @ R_(l-1) + [X_l @ E | 0]

This file has the cross-attention's step, and the statistics that are computed from the shares.
"""

import torch
from jaxtyping import Float
from torch import Tensor


def through_cross(
    prefix: Float[Tensor, "batch row target"], cross: Float[Tensor, "batch target src_and_residual"]
) -> tuple[Float[Tensor, "batch row target"], Float[Tensor, "batch row src"]]:
    """Route rows over a cross-attention's outputs. Return `prefix * r` and `prefix @ X`."""
    to_residual = prefix * cross[:, None, :, -1]
    to_encoder = prefix @ cross[..., :-1]
    return to_residual, to_encoder


def metrics(source: Float[Tensor, "target src"]) -> dict[str, float]:
    """Return the hallucination metrics of Dale et al. (2023), under their names in stopes."""
    source = source.double()
    row_sums, row_maxima = source.sum(1), source.amax(1)
    column_sums, column_maxima = source.sum(0), source.amax(0)
    without_eos = source[:, :-1].sum(1).mean()
    by_name = {
        "avg_sc": row_sums.mean(),
        "min_sc": row_sums.min(),
        "top_sc_mean": row_maxima.mean(),
        "top_sc_min": row_maxima.min(),
        **{f"sc_above_{k}": (row_sums > k / 100).double().mean() for k in (50, 40, 30, 20, 10)},
        "sc_share_wo_eos": without_eos / row_sums.mean(),
        "avg_sc_wo_eos": without_eos,
        "avg_sc_wo_lang": row_sums[1:].mean(),
        "sc_entropy": torch.special.entr(row_sums / row_sums.sum()).sum(),
        "src_max_contr_below_001": (column_maxima < 0.01).double().mean(),
        "src_max_contr_min": column_maxima.min(),
        "src_sum_contr_below_01": (column_sums < 0.1).double().mean(),
        "src_sum_contr_mean": column_sums.mean(),
        "src_sum_contr_min": column_sums.min(),
    }
    return {name: float(value) for name, value in by_name.items()}


def coverage(cross: Float[Tensor, "layer target src"]) -> float:
    """Return how well the source and the target cover each other, in the middle layers.

    Each token's largest cross-attention share is averaged over the source, and over the target.
    The result is the geometric mean of the two averages.
    """
    start, stop = len(cross) // 4, max(1, 3 * len(cross) // 4)
    shares = cross[start:stop].mean(0)
    of_source, of_target = shares.amax(0).mean(), shares.amax(1).mean()
    return float((of_source * of_target).sqrt())


def pooled(cross: Float[Tensor, "layer target src"]) -> Float[Tensor, "target src"]:
    """Return one alignment matrix from the cross-attention shares of all layers.

    Lower layers align the token that they read, and upper layers the token that they predict.
    """
    half = len(cross) // 2
    lower = cross[: max(1, half)].mean(0)
    upper = cross[half:].mean(0)
    lower = torch.cat([lower[1:], lower[-1:]])  # A token is read one step after it is predicted.
    # Normalise by column, so that a source token that every step uses does not take every link.
    lower = lower / lower.sum(0).clamp_min(1e-12)
    upper = upper / upper.sum(0).clamp_min(1e-12)
    return lower * upper
