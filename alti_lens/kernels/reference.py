"""The reduction in plain torch: for any device, and what the other kernels are held against."""

from itertools import product

import torch
from torch.nn.functional import max_pool2d

from .work import Tile, sign

# Elements in a tile of parts: a CPU's cache, or enough to keep a GPU busy.
_TILE = {"cpu": 2**19, "other": 2**26}


def reduce(tile: Tile, squares: bool) -> None:
    pattern, sent = tile.pattern, tile.sent
    signs, bounds = sign(tile.whole) * tile.scale[..., None], 2 * tile.whole.abs()
    batch, _, dests, sources = pattern.shape
    pairs = max(1, _TILE["cpu" if pattern.is_cpu else "other"] // (batch * sent.shape[-1]))
    height = min(dests, max(1, int(2 * pairs**0.5)))
    width = min(sources, max(1, pairs // height))

    corners = [*product(range(0, sources, width), range(0, dests, height))]
    if pattern.is_cpu:  # Masks leave whole tiles empty. Another device is not stopped to look.
        used = max_pool2d(pattern.abs().amax((0, 1))[None].float(), (height, width), ceil_mode=True)
        empty = (used[0].T == 0).flatten().tolist()
        corners = [corner for corner, skipped in zip(corners, empty, strict=True) if not skipped]
    for left, top in corners:
        if tile.causal and left >= top + height:
            continue
        i, j = slice(top, top + height), slice(left, left + width)
        t = (pattern[:, :, i, j].permute(0, 3, 2, 1).to(sent).contiguous() @ sent[:, j]).float()
        t *= signs[:, None, i]
        t = t.square_() if squares else torch.minimum(t, bounds[:, None, i] - t, out=t)
        tile.out[:, i, j] += t.sum(-1).transpose(1, 2)
