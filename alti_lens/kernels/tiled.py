"""The proximity reduction in plain torch: for GPUs, and for CPUs without the fused kernel."""

import torch
from torch.nn.functional import max_pool2d

from .tile import Tile

# Elements in a tile of parts: a CPU's cache, or enough to keep a GPU busy.
_TILE = {"cpu": 2**19, "other": 2**26}


def reduce(tile: Tile, squares: bool) -> None:
    pattern, sent, signs, bounds, out, diagonal, own, _ = vars(tile).values()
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
