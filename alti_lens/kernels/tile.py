"""The one signature that every kernel has, and the tiles that those in torch and Triton take."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..scratch import scratch
from ..trace import Pattern, Stream

# Elements of a pattern, or of `value @ W_O`, alive at once: on a CPU, what stays in the cache.
CHUNK = {"cpu": 2**21, "other": 2**26}


@dataclass(frozen=True)
class Work:
    """With `T_ij = sum_h pattern_hij * value_jh @ W_O[h]` and `t = sign(whole_i) * scale_i * T_ij`,
    a kernel adds to the zeros in `out` the sum over coordinates of `min(t, 2 * |whole_i| - t)`, or
    of `t**2`. `T_ii` goes to `own`.
    """

    pattern: Pattern
    value: Float[Tensor, "batch src group d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    whole: Stream
    scale: Float[Tensor, "batch dest"]
    out: Float[Tensor, "batch dest src"]
    own: Stream | None
    lengths: Int[Tensor, " batch"]  # rows from here on are padding
    causal: bool  # whether `pattern` is zero where `src > dest`

    def chunks(self, limit: int) -> Iterator[tuple[slice, int, slice]]:
        """Rows of the batch, the first destination that counts, and sources.

        Whole rows where they fit `limit` tokens, else equal runs of one row.
        """
        batch, _, _, sources = self.pattern.shape
        rows, pieces = max(1, limit // sources), -(-sources // limit)
        columns = -(-sources // pieces)
        for row in range(0, batch, rows):
            for left in range(0, sources, columns):
                yield slice(row, row + rows), left * self.causal, slice(left, left + columns)


@dataclass(frozen=True)
class Tile:
    """A chunk of the work, with its pattern and its `value @ W_O` made."""

    pattern: Float[Tensor, "batch head dest src"]
    sent: Float[Tensor, "batch src head d_model"]
    whole: Stream
    scale: Float[Tensor, "batch dest"]
    out: Float[Tensor, "batch dest src"]
    causal: bool


def by_tiles(reduce: Callable[[Tile], None], work: Work) -> None:
    (_, heads, dests, _), W_O = work.pattern.shape, work.W_O
    elements = CHUNK["cpu" if W_O.is_cpu else "other"]
    for rows, first, columns in work.chunks(
        max(1, elements // (heads * max(W_O.shape[-1], dests)))
    ):
        chunk = work.value[rows, columns].to(W_O)
        value = chunk.flatten(0, 1).transpose(0, 1)
        if len(value) != heads:
            value = value.repeat_interleave(heads // len(value), 0)
        sent = torch.bmm(value, W_O, out=scratch("sent", (*value.shape[:2], W_O.shape[-1]), W_O))
        sent = sent.transpose(0, 1).unflatten(0, chunk.shape[:2])
        block = work.pattern.block(rows, slice(first, None), columns, fleeting=True)
        if work.own is not None:
            diagonal = block.diagonal(first - columns.start, -2, -1).mT
            work.own[rows, columns] = (diagonal[:, :, None].to(sent) @ sent)[:, :, 0]
        whole, scale = work.whole[rows, first:], work.scale[rows, first:]
        reduce(Tile(block, sent, whole, scale, work.out[rows, first:, columns], work.causal))


def sign(whole: Float[Tensor, "*any"]) -> Float[Tensor, "*any"]:
    # Never zero: at y = 0 either sign gives -|T|.
    return torch.copysign(whole.new_ones(()), whole)
