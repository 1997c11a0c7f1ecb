"""The kernel in plain torch. It runs anywhere, and the fused kernels are checked against it."""

from itertools import product

import torch
from torch.nn.functional import max_pool2d

from .work import Tile, sign

# The elements of parts that are computed at once: what fits a CPU's cache, or enough to keep a
# GPU busy.
_TILE = {"cpu": 2**19, "other": 2**26}


def reduce(tile: Tile, squares: bool) -> None:
    """Add the scores of a tile's parts to `tile.out`, as `Work` defines them."""
    pattern, sent = tile.pattern, tile.sent
    signs = sign(tile.whole) * tile.scale[..., None]
    bounds = 2 * tile.whole.abs()
    batch, _, dests, sources = pattern.shape
    elements = _TILE["cpu" if pattern.is_cpu else "other"]
    pairs = max(1, elements // (batch * sent.shape[-1]))
    height = min(dests, max(1, int(2 * pairs**0.5)))
    width = min(sources, max(1, pairs // height))

    corners = [*product(range(0, sources, width), range(0, dests, height))]
    # Skip the blocks that a mask leaves empty. On a GPU, looking for them would force a sync.
    if pattern.is_cpu:
        used = max_pool2d(pattern.abs().amax((0, 1))[None].float(), (height, width), ceil_mode=True)
        empty = (used[0].T == 0).flatten().tolist()
        corners = [corner for corner, skipped in zip(corners, empty, strict=True) if not skipped]
    for left, top in corners:
        if tile.causal and left >= top + height:
            continue
        i, j = slice(top, top + height), slice(left, left + width)
        t = (pattern[:, :, i, j].permute(0, 3, 2, 1).to(sent).contiguous() @ sent[:, j]).float()
        t *= signs[:, None, i]
        if squares:
            t.square_()
        else:
            torch.minimum(t, bounds[:, None, i] - t, out=t)
        tile.out[:, i, j] += t.sum(-1).transpose(1, 2)
