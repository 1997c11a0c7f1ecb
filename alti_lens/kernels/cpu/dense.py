"""The fused CPU kernel, written in LLVM's vector instructions:

    for each job (a few rows of the batch, a run of sources, a part of the coordinates):
        for each block of coordinates:
            sent_jhd = value_jh @ W_O[h]                               in the second-level cache
            for each row, for each tile of destinations:
                lay its signs and bounds out, a destination in each lane   in the first-level one
                for each source j that the tile attends to, for each few coordinates d:
                    t_id    = signs_id * sum_h pattern_hij * sent_jhd      in registers
                    out_ji += min(t_id, bounds_id - t_id)

The inner loop is that of a matrix product, with the heads as its depth. A part never reaches
memory, and since each lane is a destination, no sum runs across lanes.
"""

import math
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ..buffers import scratch
from ..patterns import transient_block
from ..stored_pattern import Pattern
from ..work import CHUNK, Work
from .compiler import Compiled
from .inputs import LIKE, Softmax, in_rows
from .project import Project
from .sparse import SparseKernel
from .writer import BLOCK, INT, LEAST, LINE, VECTORS, Span, Value

_UNROLLED = 16  # The most heads that the inner loop is unrolled over.


class Reduce(Project):
    """Writes the loops in the module's docstring."""

    numbers = (
        *Project.numbers,
        *("batch", "dests", "sources", "width", "causal"),
        *("band", "run", "parts"),  # A job's rows and sources, and the jobs that split d_model.
        "skipped",  # The destinations before this chunk's, which `lengths` counts too.
        "shift",  # Source j is destination j + shift.
    )
    # `pattern` is [batch, tile, src, head, dest], and `out` [part, batch, src, dest].
    tensors: ClassVar = Project.tensors | {
        "pattern": 3,
        "out": 3,
        "whole": 2,
        "scale": 2,
        "own": 2,
        "lengths": 0,
    }

    def __init__(self, lanes: int, heads: int, squares: bool, bfloat16: bool) -> None:
        super().__init__(lanes, heads, bfloat16)
        b, args = self.b, self.args
        self.squares = squares
        self.depth = lanes // 2  # Coordinates at once. Their sums fill half of the registers.
        self.laid_out = b.alloca(self.vector, BLOCK * 2 * VECTORS)

        runs = self.ceil_div(args["sources"], args["run"])
        bands = self.ceil_div(args["batch"], args["band"])
        with self.jobs(b.mul(b.mul(runs, bands), args["parts"])) as job:
            run, part = b.udiv(job, args["parts"]), b.urem(job, args["parts"])
            rows = self.span(b.mul(b.udiv(run, runs), args["band"]), args["band"], args["batch"])
            sources = self.span(b.mul(b.urem(run, runs), args["run"]), args["run"], args["sources"])
            left, right = (
                b.and_(b.udiv(b.mul(args["width"], edge), args["parts"]), INT(-LINE))
                for edge in (part, b.add(part, INT(1)))
            )
            with self.loop(right, BLOCK, left) as (start,):
                block = self.span(start, INT(BLOCK), right)
                self.project(rows, sources, block)
                with self.loop(rows.size) as (k,):
                    self.row(part, b.add(rows.start, k), sources, block, b.mul(k, sources.size))

    def row(self, part: Value, row: Value, sources: Span, block: Span, token: Value) -> None:
        """Score one row of the batch. `token` is the index of its first source in `sent`."""
        b, args, tile = self.b, self.args, INT(self.tile)
        with b.if_then(b.icmp_unsigned("!=", args["own"], INT(0))), self.loop(sources.size) as (k,):
            self.own(row, b.add(sources.start, k), self.sent_by(b.add(token, k)), block)
        length = b.load(b.gep(self.address("lengths", of=INT), [row]))
        length = self.minimum(b.sub(length, args["skipped"]), args["dests"])
        is_causal = b.icmp_unsigned("!=", args["causal"], INT(0))
        first_dest = b.select(is_causal, b.and_(sources.start, INT(-self.tile)), INT(0))
        with self.loop(length, self.tile, first_dest) as (top,):
            self.lay_out(row, top, block)
            n_visible = self.span(sources.start, sources.size, b.add(top, tile)).size
            with self.loop(b.select(is_causal, n_visible, sources.size)) as (k,):
                following = self.address("whole", row, b.add(top, b.add(tile, b.urem(k, tile))))
                for d in range(0, BLOCK, LINE):
                    self.fetch(b.gep(following, [b.add(block.start, INT(d))]), level=2)
                j = b.add(sources.start, k)
                weights = self.address("pattern", row, b.udiv(top, tile), j)
                out = b.gep(self.address("out", part, row, j), [top])
                self.source(weights, self.sent_by(b.add(token, k)), block.size, out)

    def own(self, row: Value, src: Value, sent: Value, block: Span) -> None:
        """Store a block of `T_ii` for the source `src`."""
        b, tile, (start, size) = self.b, INT(self.tile), block
        dest = b.add(src, self.args["shift"])
        weights = b.gep(self.address("pattern", row, b.udiv(dest, tile), src), [b.urem(dest, tile)])
        with self.loop(size, self.lanes) as (d,):
            with self.loop(INT(self.heads), carried=[self.vector(None)]) as (head, total):
                weight = self.splat(b.load(self.at(weights, (head, self.tile))))
                value = self.load(self.at(sent, (head, BLOCK), (d, 1)))
                self.carry([b.call(self.fma, [weight, value, total])])
            self.store(
                self.loop_results[0], b.gep(self.address("own", row, src), [b.add(start, d)])
            )

    def lay_out(self, row: Value, top: Value, block: Span) -> None:
        """Transpose a tile's wholes into [coordinate, vector, (signs, bounds)].

        The signs are `sign(y) * scale`, and the bounds are `2 * |y|`.
        """
        b, (start, size) = self.b, block
        with self.loop(INT(VECTORS)) as (v,):
            dests = self.dests(top, v)
            scale = self.gathered(self.address("scale", row, i) for i in dests)
            starts = [b.gep(self.address("whole", row, i), [start]) for i in dests]
            with self.loop(size, self.lanes) as (d,):
                for k, y in enumerate(self.transposed([self.load(b.gep(p, [d])) for p in starts])):
                    sign = b.and_(self.bits(y), self.integers([-(2**31)] * self.lanes))
                    signs, length = (
                        b.bitcast(b.xor(self.bits(vector), sign), self.vector)
                        for vector in (scale, y)
                    )
                    slot = self.at(self.laid_out, (b.add(d, INT(k)), 2 * VECTORS), (v, 2))
                    b.store(signs, slot)
                    b.store(b.fadd(length, length), b.gep(slot, [INT(1)]))

    def source(self, weights: Value, sent: Value, size: Value, out: Value) -> None:
        """Score one source, for those of the tile's two vectors that give it any weight."""
        b, used = self.b, []
        for v in range(VECTORS):
            weight_bits = self.integers(None)
            for place in range(v * self.lanes, self.heads * self.tile, self.tile):
                weight_bits = b.or_(weight_bits, self.bits(self.load(b.gep(weights, [INT(place)]))))
            used.append(self.has_any(weight_bits))
        with b.if_else(b.and_(*used)) as (both, fewer):
            with both:
                self.add_up(weights, sent, size, out, [INT(0), INT(1)])
            with fewer, b.if_then(b.or_(*used)):
                self.add_up(weights, sent, size, out, [b.zext(used[1], INT)])

    def add_up(
        self, weights: Value, sent: Value, size: Value, out: Value, vectors: list[Value]
    ) -> None:
        """Add a source's terms over `size` coordinates to `out`, for these vectors of the tile."""
        b, zeros = self.b, [self.vector(None)] * len(vectors)
        with self.loop(size, self.depth, carried=zeros) as (d, *totals):
            # The next source's values, and the weights of one further on.
            self.fetch_share(sent, d, self.heads * BLOCK, ahead=1)
            self.fetch_share(weights, d, self.heads * self.tile, ahead=2)
            terms = [
                self.term(part, self.at(self.laid_out, (b.add(d, INT(k)), 2 * VECTORS), (v, 2)))
                for k, parts in enumerate(self.parts(weights, b.gep(sent, [d]), vectors))
                for v, part in zip(vectors, parts, strict=True)
            ]
            while len(terms) > len(vectors):  # In pairs, so that no sum waits long for another.
                half = len(terms) // 2
                terms = [*map(b.fadd, terms[:half], terms[half:])]
            self.carry([*map(b.fadd, totals, terms)])
        for v, total in zip(vectors, self.loop_results, strict=True):
            place = self.at(out, (v, self.lanes))
            self.store(b.fadd(self.load(place), total), place)

    def parts(self, weights: Value, sent: Value, vectors: list[Value]) -> list[list[Value]]:
        """Return `T_ij` at a few coordinates, by coordinate and vector."""
        b, count = self.b, len(vectors)
        unrolled = max(k for k in range(1, _UNROLLED + 1) if self.heads % k == 0)
        zeros = [self.vector(None)] * (self.depth * count)
        with self.loop(INT(self.heads), unrolled, carried=zeros) as (first, *sums):
            for head in (b.add(first, INT(k)) for k in range(unrolled)):
                rows = [
                    self.load(self.at(weights, (head, self.tile), (v, self.lanes))) for v in vectors
                ]
                values = (self.at(sent, (head, BLOCK), (INT(k), 1)) for k in range(self.depth))
                sums = self.add_products(sums, values, rows)
            self.carry(sums)
        return [self.loop_results[k : k + count] for k in range(0, len(zeros), count)]

    def fetch_share(self, start: Value, d: Value, size: int, ahead: int) -> None:
        """Prefetch a piece of the item that lies `ahead` items on. An item has `size` floats.

        The piece depends on the coordinate `d`, so a loop over a block fetches the whole item.
        """
        share = self.b.udiv(self.b.mul(d, INT(size)), INT(BLOCK))
        for line in range(0, size * self.depth // BLOCK, LINE):
            self.fetch(self.at(start, (share, 1), (INT(ahead * size + line), 1)))

    def term(self, part: Value, slot: Value) -> Value:
        """Return one coordinate's term of the score: `min(t, 2|y| - t)`, or `t**2`."""
        b = self.b
        t = b.fmul(part, b.load(slot))
        if self.squares:
            return b.fmul(t, t)
        other = b.fsub(b.load(b.gep(slot, [INT(1)])), t)
        return b.select(b.fcmp_ordered("<", t, other), t, other)


_SENT = 2**17  # The elements of `value @ W_O` in a job: half of a second-level cache.
_FEWEST = 32  # The fewest sources for which it pays to read W_O and the wholes.
Packed = Float[Tensor, "batch tile src head dest"]


class Kernel:
    """The fused CPU kernel for one head count, one measure and one dtype of the weights.

    It hands long inputs to the sparse kernel where that suits them.
    """

    def __init__(self, heads: int, squares: bool, bfloat16: bool, cpu: str | None = None) -> None:
        self._reduce = Compiled(lambda lanes: Reduce(lanes, heads, squares, bfloat16), cpu)
        self._sparse = None if squares else SparseKernel(heads, bfloat16, cpu)
        self._heads = heads
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    def __call__(self, work: Work) -> None:
        arranged = self._arranged(work)
        softmax = Softmax.of(work.pattern)
        if softmax and self._sparse and self._sparse.suits(arranged, softmax):
            self._sparse(arranged, softmax)
        else:
            self._run(arranged)
        if work.own is not None and arranged.own is not None and arranged.own is not work.own:
            work.own.copy_(arranged.own[..., : work.own.shape[-1]])

    def _arranged(self, work: Work) -> Work:
        """Return the work in the layout that the machine code assumes. That code checks nothing."""
        batch, heads, dests, sources = work.pattern.shape
        groups, depth = work.value.shape[2:]
        d_model = work.whole.shape[-1]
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
        extra = -d_model % LINE
        if extra:
            W_O, whole = pad(W_O, (0, extra)), pad(whole, (0, extra))
        if own is not None and (extra or in_rows(own) is not own):
            own = whole.new_empty(whole.shape)
        if W_O.stride(2) != 1 and (W_O.stride(1) != 1 or depth % LINE):
            W_O = W_O.contiguous()
        value, scale = in_rows(work.value), in_rows(work.scale)
        lengths = work.lengths.to("cpu", torch.int64).contiguous()
        return Work(work.pattern, value, W_O, whole, scale, work.out, own, lengths, work.causal)

    def _run(self, work: Work) -> None:
        """Run the dense kernel on each chunk of the arranged work."""
        heads, depth, width = work.W_O.shape
        dests = work.whole.shape[1]
        threads = torch.get_num_threads()
        most_tokens = max(1, _SENT // (heads * BLOCK))
        parts = min(threads, math.ceil(width / BLOCK))
        room = scratch("room", (threads, (depth + most_tokens * heads) * BLOCK), LIKE)
        limit = max(_FEWEST, CHUNK["cpu"] // (heads * max(dests, self._reduce.tile)))
        for rows, first, columns in work.chunks(limit):
            packed = self._packed(work.pattern, rows, first, columns)
            n_rows, tiles, n_sources, _, tile = packed.shape
            # Jobs of equal size: enough of them for the threads, and each small enough for `room`.
            jobs = math.ceil(threads / parts)
            band = max(1, min(most_tokens // n_sources, n_rows // jobs))
            runs = max(math.ceil(n_sources / most_tokens), math.ceil(jobs / n_rows))
            out = scratch("out", (parts, n_rows, n_sources, tiles * tile), LIKE).zero_()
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
                batch=n_rows,
                skipped=first,
                dests=dests - first,
                sources=n_sources,
                width=width,
                depth=depth,
                share=heads // work.value.shape[2],
                band=band,
                run=math.ceil(n_sources / runs),
                parts=parts,
                causal=work.causal,
                shift=columns.start - first,
            )
            work.out[rows, first:, columns] = out.sum(0)[..., : dests - first].mT

    def _packed(self, pattern: Pattern, rows: slice, first: int, columns: slice) -> Packed:
        """Return a block of the pattern in the kernel's reading order, padded with zeros."""
        tile = self._reduce.tile
        batch, heads, dests, sources = pattern.shape
        batch, dests, sources = len(range(batch)[rows]), dests - first, len(range(sources)[columns])
        shape = batch, math.ceil(dests / tile), sources, heads, tile
        packed = scratch("packed", shape, LIKE)
        block = transient_block(pattern, rows, slice(first, None), columns)
        full, rest = divmod(dests, tile)
        by_tile = packed.permute(0, 3, 1, 4, 2)
        by_tile[:, :, :full] = block[:, :, : full * tile].unflatten(2, (full, tile))
        if rest:
            by_tile[:, :, full, :rest] = block[:, :, -rest:]
            by_tile[:, :, full, rest:] = 0
        return torch.hardshrink(packed, 2.0**LEAST, out=packed)
