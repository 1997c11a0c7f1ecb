"""The proximity reduction in plain torch: for GPUs, and for CPUs without the fused kernel."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import max_pool2d

from ..trace import Stream

# Elements in a tile of parts: a CPU's cache, or enough to keep a GPU busy.
_TILE = {"cpu": 2**19, "other": 2**26}


def reduce(
    pattern: Float[Tensor, "batch head dest src"],
    sent: Float[Tensor, "batch src head d_model"],
    signs: Stream,
    bounds: Stream,
    out: Float[Tensor, "batch dest src"],
    diagonal: Float[Tensor, "batch src head"] | None,
    own: Float[Tensor, "batch src d_model"] | None,
    *,
    squares: bool,
) -> None:
    """With `t = signs_i * sum_h pattern_hij * sent_jh`, sum `min(t, bounds_i - t)` or `t**2`.

    That goes to `out`. What each source sends to itself, by the weights `diagonal`, goes to `own`.
    """
    if diagonal is not None and own is not None:
        own.copy_((diagonal[:, :, None] @ sent)[:, :, 0])
    batch, _, dests, sources = pattern.shape
    pairs = max(1, _TILE["cpu" if pattern.is_cpu else "other"] // (batch * sent.shape[-1]))
    height = min(dests, max(1, int(2 * pairs**0.5)))
    width = min(sources, max(1, pairs // height))

    # Causal and sliding-window masks leave whole tiles empty. This is the only host read.
    used = ((pattern.amax((0, 1)) != 0) | (pattern.amin((0, 1)) != 0)).float()
    tiles = max_pool2d(used[None], (height, width), ceil_mode=True)[0].T.nonzero().tolist()

    for column, row in tiles:
        i, j = slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width)
        t = pattern[:, :, i, j].permute(0, 3, 2, 1).contiguous() @ sent[:, j]
        t *= signs[:, None, i]
        t = t.square_() if squares else torch.minimum(t, bounds[:, None, i] - t, out=t)
        out[:, i, j] = t.sum(-1).transpose(1, 2)
