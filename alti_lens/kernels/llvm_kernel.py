"""The fused CPU kernel's side in torch: its buffers, and everything that its code assumes."""

import functools

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ..scratch import scratch
from ..trace import Pattern
from .llvm import Compiled
from .llvm_inputs import LIKE, Plain, in_rows
from .llvm_reduce import Reduce
from .llvm_sparse_kernel import SparseKernel
from .llvm_weigh import Weigh
from .llvm_writer import BLOCK, LEAST, LINE
from .tile import CHUNK, Work

_SENT = 2**17  # elements of `value @ W_O` in a job: half of a second-level cache
_FEWEST = 32  # sources, for which it pays to read W_O and the wholes
Packed = Float[Tensor, "batch tile src head dest"]

_shared = functools.cache(Compiled)  # for code that is the same for every model


class Kernel:
    """For one head count, one measure, and weights in bfloat16 or float32."""

    def __init__(self, heads: int, squares: bool, bfloat16: bool, cpu: str | None = None) -> None:
        self._reduce = Compiled(lambda lanes: Reduce(lanes, heads, squares, bfloat16), cpu)
        self._sparse = None if squares else SparseKernel(heads, bfloat16, cpu)
        self._weigh, self._heads = _shared(Weigh, cpu), heads
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    def __call__(self, work: Work) -> None:
        arranged = self._arranged(work)
        plain = Plain.of(work.pattern)
        if plain and self._sparse and self._sparse.suits(arranged, plain):
            self._sparse(arranged, plain)
        else:
            self._run(arranged, plain or work.pattern)
        if work.own is not None and arranged.own is not None and arranged.own is not work.own:
            work.own.copy_(arranged.own[..., : work.own.shape[-1]])

    def _arranged(self, work: Work) -> Work:
        """Machine code checks nothing, so everything that it assumes is made true here."""
        batch, heads, dests, sources = work.pattern.shape
        (groups, depth), d_model = work.value.shape[2:], work.whole.shape[-1]
        if not (
            heads == self._heads
            and heads % groups == 0
            and work.value.shape[:2] == (batch, sources)
            and work.W_O.shape == (heads, depth, d_model)
            and work.whole.shape == (batch, dests, d_model)
            and work.scale.shape == (batch, dests)
            and work.lengths.shape == (batch,)
            and (work.own is None or (work.own.shape == work.whole.shape and dests == sources))
        ):
            raise ValueError("The fused kernel got tensors that do not fit together.")

        W_O, whole, own = work.W_O.to("cpu", self._dtype), in_rows(work.whole), work.own
        if extra := -d_model % LINE:
            W_O, whole = pad(W_O, (0, extra)), pad(whole, (0, extra))
        if own is not None and (extra or in_rows(own) is not own):
            own = whole.new_empty(whole.shape)
        if W_O.stride(2) != 1 and (W_O.stride(1) != 1 or depth % LINE):
            W_O = W_O.contiguous()
        value, scale = in_rows(work.value), in_rows(work.scale)
        lengths = work.lengths.to("cpu", torch.int64).contiguous()
        return Work(work.pattern, value, W_O, whole, scale, work.out, own, lengths, work.causal)

    def _run(self, work: Work, pattern: Pattern | Plain) -> None:
        (heads, depth, width), dests = work.W_O.shape, work.whole.shape[1]
        threads, longest = torch.get_num_threads(), max(1, _SENT // (heads * BLOCK))
        parts = min(threads, -(-width // BLOCK))
        room = scratch("room", (threads, (depth + longest * heads) * BLOCK), LIKE)
        limit = max(_FEWEST, CHUNK["cpu"] // (heads * max(dests, self._reduce.tile)))
        for rows, first, columns in work.chunks(limit):
            packed = self._packed(pattern, rows, first, columns, work.causal)
            count, tiles, taken, _, tile = packed.shape
            # Jobs of equal size: enough of them for the threads, and none longer than the room.
            jobs = -(-threads // parts)
            band = max(1, min(longest // taken, count // jobs))
            runs = max(-(-taken // longest), -(-jobs // count))
            out = scratch("out", (parts, count, taken, tiles * tile), LIKE).zero_()
            self._reduce(
                threads,
                pattern=packed,
                value=(work.value, rows.start, columns.start),
                weight=work.W_O,
                whole=(work.whole, rows.start, first),
                scale=(work.scale, rows.start, first),
                lengths=(work.lengths, rows.start),
                own=0 if work.own is None else (work.own, rows.start, columns.start),
                out=out,
                room=room,
                batch=count,
                skipped=first,
                dests=dests - first,
                sources=taken,
                width=width,
                depth=depth,
                share=heads // work.value.shape[2],
                band=band,
                run=-(-taken // runs),
                parts=parts,
                causal=work.causal,
                shift=columns.start - first,
            )
            work.out[rows, first:, columns] = out.sum(0)[..., : dests - first].mT

    def _packed(
        self, pattern: Pattern | Plain, rows: slice, first: int, columns: slice, causal: bool
    ) -> Packed:
        """So that the kernel reads it from end to end. What overhangs is zero."""
        (batch, heads, dests, sources), tile = pattern.shape, self._reduce.tile
        batch, dests, sources = len(range(batch)[rows]), dests - first, len(range(sources)[columns])
        shape = batch, -(-dests // tile), sources, heads, tile
        packed = scratch("packed", shape, LIKE)
        if isinstance(pattern, Plain):
            self._weigh(
                torch.get_num_threads(),
                **pattern.arguments(rows.start, first, columns.start),
                pattern=packed,
                batch=batch,
                dests=dests,
                sources=sources,
                causal=causal,
                shift=columns.start - first if pattern.causal else -sources,
            )
            return packed
        block, full = pattern.block(rows, slice(first, None), columns, fleeting=True), dests // tile
        by_tile = packed.permute(0, 3, 1, 4, 2)
        by_tile[:, :, :full] = block[:, :, : full * tile].unflatten(2, (full, tile))
        if left := dests % tile:
            by_tile[:, :, full, :left], by_tile[:, :, full, left:] = block[:, :, -left:], 0
        return torch.hardshrink(packed, 2.0**LEAST, out=packed)
