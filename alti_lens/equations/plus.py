"""ALTI+: each target token's shares from the source and from the target so far.

R_0 = [0 | I]      R_l = diag(r_l) @ D_l @ R_(l-1) + [X_l @ E | 0]
"""

import torch
from jaxtyping import Float
from torch import Tensor


def through_cross(
    prefix: Float[Tensor, "batch row target"], cross: Float[Tensor, "batch target src_and_residual"]
) -> tuple[Float[Tensor, "batch row target"], Float[Tensor, "batch row src"]]:
    """Route rows over a cross-attention's outputs to its inputs and the encoder's outputs."""
    return prefix * cross[:, None, :, -1], prefix @ cross[..., :-1]


def metrics(source: Float[Tensor, "target src"]) -> dict[str, float]:
    """Give the hallucination metrics of Dale et al. (2023), by the names that stopes gave them."""
    source = source.double()
    rows, row_tops = source.sum(1), source.amax(1)
    columns, column_tops = source.sum(0), source.amax(0)
    without_eos = source[:, :-1].sum(1).mean()
    by_name = {
        "avg_sc": rows.mean(),
        "min_sc": rows.min(),
        "top_sc_mean": row_tops.mean(),
        "top_sc_min": row_tops.min(),
        **{f"sc_above_{k}": (rows > k / 100).double().mean() for k in (50, 40, 30, 20, 10)},
        "sc_share_wo_eos": without_eos / rows.mean(),
        "avg_sc_wo_eos": without_eos,
        "avg_sc_wo_lang": rows[1:].mean(),
        "sc_entropy": torch.special.entr(rows / rows.sum()).sum(),
        "src_max_contr_below_001": (column_tops < 0.01).double().mean(),
        "src_max_contr_min": column_tops.min(),
        "src_sum_contr_below_01": (columns < 0.1).double().mean(),
        "src_sum_contr_mean": columns.mean(),
        "src_sum_contr_min": columns.min(),
    }
    return {name: float(value) for name, value in by_name.items()}


def coverage(cross: Float[Tensor, "layer target src"]) -> float:
    """Give each token's largest link in the middle layers, averaged on both sides."""
    shares = cross[len(cross) // 4 : max(1, 3 * len(cross) // 4)].mean(0)
    return float((shares.amax(0).mean() * shares.amax(1).mean()).sqrt())


def pooled(cross: Float[Tensor, "layer target src"]) -> Float[Tensor, "target src"]:
    """Pool the layers' alignments.

    Lower layers align the token that they read, and upper layers the one that they predict.
    """
    half = len(cross) // 2
    reading, predicting = cross[: max(1, half)].mean(0), cross[half:].mean(0)
    reading = torch.cat([reading[1:], reading[-1:]])
    # By column, so that a source token that every step draws on does not take every link.
    reading, predicting = (u / u.sum(0).clamp_min(1e-12) for u in (reading, predicting))
    return reading * predicting
