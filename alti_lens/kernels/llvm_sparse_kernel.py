"""The side in torch of `SparseReduce`: when it pays, its buffers, and what its code assumes."""

import functools
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..linear import times
from ..patterns import ComputedPattern
from ..scratch import scratch
from .llvm import Compiled, or_slower_path
from .llvm_inputs import LIKE, Plain, fits_the_stack, in_rows
from .llvm_scores import as_number
from .llvm_sparse import SparseReduce
from .llvm_writer import BLOCK, VECTORS
from .tile import Work, sign

_SEEN = 224  # sources of the average destination, from which on it is the quicker kernel
_SENT = 2**17  # elements of `value @ W_O` for a vector of sources: half of a second-level cache
_BAND = 2048  # destinations, whose pattern a thread holds


@dataclass
class SparseKernel:
    heads: int
    bfloat16: bool
    cpu: str | None = None

    @functools.cached_property
    def _reduce(self) -> Compiled | None:
        with or_slower_path():
            return Compiled(lambda lanes: SparseReduce(lanes, self.heads, self.bfloat16), self.cpu)
        return None

    def suits(self, work: Work, pattern: Plain) -> bool:
        (batch, dests, sources), (_, depth, width) = work.out.shape, work.W_O.shape
        return (
            min(dests, sources) >= _SEEN * (1 + pattern.causal)
            and width % BLOCK == 0
            and fits_the_stack(depth)
            and pattern.key.shape[1] == work.value.shape[2]
            and work.out.shape == (pattern.shape[0], *pattern.shape[2:])
            and in_rows(work.out) is work.out
            and self._reduce is not None
            and batch * (sources // self._reduce.tile) >= torch.get_num_threads()
        )

    def __call__(self, work: Work, pattern: Plain) -> None:
        """`work` is as the dense kernel arranges it."""
        assert self._reduce is not None
        assert isinstance(work.pattern, ComputedPattern)
        (batch, dests, sources), (heads, depth, width) = work.out.shape, work.W_O.shape
        threads, tile = torch.get_num_threads(), self._reduce.tile
        lanes, band = tile // VECTORS, min(_BAND, dests)
        blocks = -(-width * heads * lanes // _SENT)
        block = -(-width // (blocks * BLOCK)) * BLOCK

        def room(use: str, rows: int, vectors: int) -> Tensor:
            return scratch(use, (threads, VECTORS, rows, vectors * lanes), LIKE)

        self._reduce(
            threads,
            query=pattern.query,
            key=pattern.key,
            totals=pattern.totals,
            sharpness=as_number(pattern.scale),
            causal=pattern.causal,
            value=work.value,
            weight=work.W_O,
            reads=in_rows(_reads(work)).transpose(1, 2),
            whole=work.whole,
            scale=work.scale,
            lengths=work.lengths,
            out=work.out,
            own=0 if work.own is None else work.own,
            diagonal=0 if work.own is None else in_rows(work.pattern.diagonal()),
            room=scratch("room", (threads, (depth + tile * heads) * BLOCK), LIKE),
            pattern=room("packed", band + lanes, heads),
            sums=room("out", band + lanes, 1),
            by_source=room("sent", block, heads),
            batch=batch,
            dests=dests,
            sources=sources,
            width=width,
            depth=depth,
            d_key=pattern.key.shape[-1],
            share=heads // work.value.shape[2],
            band=band,
            block=block,
        )


def _reads(work: Work) -> Float[Tensor, "batch dest head d_head"]:
    """In float32, as the dense kernel's sums are. Narrower weights are widened a head at a time."""
    signs, W_O = sign(work.whole), work.W_O
    if W_O.dtype == torch.float32:
        return times(signs, W_O.flatten(0, 1).T).unflatten(-1, W_O.shape[:2])
    return torch.stack([times(signs, head.float().T) for head in W_O], 2)
