"""Random problems for the kernels, and their dense answer."""

import torch

from alti_lens.kernels import reduction
from alti_lens.trace import StoredPattern


def problem(seed, batch, heads, dests, sources, d_model, window):
    generator = torch.Generator().manual_seed(seed)
    shapes = (batch, heads, dests, sources), (batch, sources, heads, 3), (heads, 3, d_model)
    pattern, value, W_O, whole = (
        torch.randn(shape, generator=generator) for shape in (*shapes, (batch, dests, d_model))
    )
    if window:
        pattern = pattern.tril().triu(1 - window)
    whole[..., 0] = 0
    return pattern, value, W_O, 3 * whole, torch.rand(batch, dests, 1, generator=generator) + 0.5


def proximity(pattern, *rest, **options):
    return reduction.proximity(StoredPattern(pattern), *rest, **options)


def dense(pattern, value, W_O, whole, scale, measure):
    factors = (u.double() for u in (pattern, value, W_O))
    T = torch.einsum("bhij,bjhe,hed->bijd", *factors) * scale[..., None]
    y = whole.double()[:, :, None]
    return T.norm(dim=-1) if measure == "l2_norm" else (y.abs() - (y - T).abs()).sum(-1)
