"""The one signature that every kernel has, and the chunks that they cut the work into."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..axes import Stream
from .buffers import scratch
from .patterns import transient_block
from .stored_pattern import Pattern

# Elements of a pattern, or of `value @ W_O`, alive at once: on a CPU, what stays in the cache.
CHUNK = {"cpu": 2**21, "other": 2**27}


def chunk_elements(like: Tensor) -> int:
    return CHUNK["cpu" if like.is_cpu else "other"]


class Chunk(NamedTuple):
    rows: slice  # of the batch
    first: int  # the first destination that counts
    columns: slice  # the sources

    @property
    def start(self) -> tuple[int, int, int]:
        return self.rows.start, self.first, self.columns.start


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
    scale: Float[Tensor, "batch dest"]  # positive
    out: Float[Tensor, "batch dest src"]
    own: Stream | None
    lengths: Int[Tensor, " batch"]  # rows from here on are padding
    causal: bool  # whether `pattern` is zero where `src > dest`

    def chunks(self, limit: int) -> Iterator[Chunk]:
        """Cut the work into whole rows where they fit `limit` tokens, else into equal runs of one
        row.
        """
        batch, _, sources = self.out.shape
        rows, pieces = max(1, limit // sources), -(-sources // limit)
        run = -(-sources // pieces)
        for row in range(0, batch, rows):
            for left in range(0, sources, run):
                columns = slice(left, min(left + run, sources))
                yield Chunk(slice(row, min(row + rows, batch)), left * self.causal, columns)

    def tiles(self) -> Iterator[Chunk]:
        """Cut the work into chunks whose pattern and `value @ W_O` can both be held."""
        (heads, _, width), dests = self.W_O.shape, self.out.shape[1]
        elements = chunk_elements(self.W_O)
        return self.chunks(max(1, elements // (heads * max(width, dests))))

    def values(self, chunk: Chunk) -> Float[Tensor, "rows src head d_head"]:
        value, share = self.value[chunk.rows, chunk.columns], len(self.W_O) // self.value.shape[2]
        return value if share == 1 else value.repeat_interleave(share, 2)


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
    W_O = work.W_O
    for chunk in work.tiles():
        (rows, first, columns), values = chunk, work.values(chunk).to(W_O)
        value = values.flatten(0, 1).transpose(0, 1)
        sent = torch.bmm(value, W_O, out=scratch("sent", (*value.shape[:2], W_O.shape[-1]), W_O))
        sent = sent.transpose(0, 1).unflatten(0, values.shape[:2])
        block = transient_block(work.pattern, rows, slice(first, None), columns)
        if work.own is not None:
            diagonal = block.diagonal(first - columns.start, -2, -1).mT
            work.own[rows, columns] = (diagonal[:, :, None].to(sent) @ sent)[:, :, 0]
        whole, scale = work.whole[rows, first:], work.scale[rows, first:]
        reduce(Tile(block, sent, whole, scale, work.out[rows, first:, columns], work.causal))


def sign(whole: Float[Tensor, "*any"]) -> Float[Tensor, "*any"]:
    # Never zero: at y = 0 either sign gives -|T|.
    return torch.copysign(whole.new_ones(()), whole)
