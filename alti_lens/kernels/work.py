"""The arguments that every kernel takes, and the chunks that a kernel cuts its work into."""

import math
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

# The most elements of a pattern, or of `value @ W_O`, at once. On a CPU, they fit the cache.
CHUNK = {"cpu": 2**21, "other": 2**27}


def chunk_elements(like: Tensor) -> int:
    return CHUNK["cpu" if like.is_cpu else "other"]


class Chunk(NamedTuple):
    """A piece of the work: some rows of the batch, and a run of their sources."""

    rows: slice  # Rows of the batch.
    first: int  # The first destination that can attend to these sources.
    columns: slice  # The sources.

    @property
    def start(self) -> tuple[int, int, int]:
        """The chunk's first row, destination and source."""
        return self.rows.start, self.first, self.columns.start


@dataclass(frozen=True)
class Work:
    """A kernel's inputs and outputs.

        T_ij = sum_h pattern_hij * value_jh @ W_O[h]
        t    = sign(whole_i) * scale_i * T_ij

    `out` starts as zeros. A kernel adds to it the sum over coordinates of
    `min(t, 2 * |whole_i| - t)`, or of `t**2` for the L2 measure. It writes `T_ii` to `own`.
    """

    pattern: Pattern
    value: Float[Tensor, "batch src group d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    whole: Stream
    scale: Float[Tensor, "batch dest"]  # It is positive.
    out: Float[Tensor, "batch dest src"]
    own: Stream | None
    lengths: Int[Tensor, " batch"]  # Destinations from here on are padding.
    causal: bool  # Whether `pattern` is zero where `src > dest`.

    def chunks(self, limit: int) -> Iterator[Chunk]:
        """Yield chunks of at most `limit` sources: whole rows, or else equal runs of one row."""
        batch, _, sources = self.out.shape
        rows_at_once = max(1, limit // sources)
        runs = math.ceil(sources / limit)
        run_length = math.ceil(sources / runs)
        for row in range(0, batch, rows_at_once):
            rows = slice(row, min(row + rows_at_once, batch))
            for left in range(0, sources, run_length):
                first_dest = left if self.causal else 0
                yield Chunk(rows, first_dest, slice(left, min(left + run_length, sources)))

    def tiles(self) -> Iterator[Chunk]:
        """Cut the work into chunks whose pattern and `value @ W_O` both fit in memory."""
        heads, _, width = self.W_O.shape
        dests = self.out.shape[1]
        elements = chunk_elements(self.W_O)
        return self.chunks(max(1, elements // (heads * max(width, dests))))

    def values(self, chunk: Chunk) -> Float[Tensor, "rows src head d_head"]:
        """Return a chunk's values, repeated so that each head has its own."""
        value = self.value[chunk.rows, chunk.columns]
        heads_per_group = len(self.W_O) // self.value.shape[2]
        if heads_per_group == 1:
            return value
        return value.repeat_interleave(heads_per_group, 2)


@dataclass(frozen=True)
class Tile:
    """A chunk of the work, with its pattern and its `value @ W_O` computed."""

    pattern: Float[Tensor, "batch head dest src"]
    sent: Float[Tensor, "batch src head d_model"]
    whole: Stream
    scale: Float[Tensor, "batch dest"]
    out: Float[Tensor, "batch dest src"]
    causal: bool


def by_tiles(reduce: Callable[[Tile], None], work: Work) -> None:
    """Compute each chunk's pattern and `value @ W_O` in torch, and pass them to `reduce`."""
    W_O = work.W_O
    for chunk in work.tiles():
        rows, first, columns = chunk
        values = work.values(chunk).to(W_O)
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
    """Return 1 or -1 for each element, and never 0. At `y = 0`, either sign scores `-|T|`."""
    return torch.copysign(whole.new_ones(()), whole)
