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

_UNROLLED = 16  # heads, at most


class Reduce(Project):
    numbers = (
        *Project.numbers,
        *("batch", "dests", "sources", "width", "causal"),
        *("band", "run", "parts"),  # a job's rows and sources, and how many share the coordinates
        "skipped",  # destinations before these, which `lengths` counts too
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
        b, args, self.squares = self.b, self.args, squares
        self.depth = lanes // 2  # Coordinates at once. Their sums fill half of the registers.
        self.laid_out = b.alloca(self.vector, BLOCK * 2 * VECTORS)

        runs, bands = (
            self.count(args["sources"], args["run"]),
            self.count(args["batch"], args["band"]),
        )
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
        """Write the code for one row. `token` is its first source's place in `sent`."""
        b, args, tile = self.b, self.args, INT(self.tile)
        with b.if_then(b.icmp_unsigned("!=", args["own"], INT(0))), self.loop(sources.size) as (k,):
            self.own(row, b.add(sources.start, k), self.sent_by(b.add(token, k)), block)
        length = b.load(b.gep(self.address("lengths", of=INT), [row]))
        length = self.minimum(b.sub(length, args["skipped"]), args["dests"])
        is_causal = b.icmp_unsigned("!=", args["causal"], INT(0))
        highest = b.select(is_causal, b.and_(sources.start, INT(-self.tile)), INT(0))
        with self.loop(length, self.tile, highest) as (top,):
            self.lay_out(row, top, block)
            seen = self.span(sources.start, sources.size, b.add(top, tile)).size
            with self.loop(b.select(is_causal, seen, sources.size)) as (k,):
                following = self.address("whole", row, b.add(top, b.add(tile, b.urem(k, tile))))
                for d in range(0, BLOCK, LINE):
                    self.fetch(b.gep(following, [b.add(block.start, INT(d))]), level=2)
                j = b.add(sources.start, k)
                weights = self.address("pattern", row, b.udiv(top, tile), j)
                out = b.gep(self.address("out", part, row, j), [top])
                self.source(weights, self.sent_by(b.add(token, k)), block.size, out)

    def own(self, row: Value, src: Value, sent: Value, block: Span) -> None:
        b, tile, (start, size) = self.b, INT(self.tile), block
        dest = b.add(src, self.args["shift"])
        weights = b.gep(self.address("pattern", row, b.udiv(dest, tile), src), [b.urem(dest, tile)])
        with self.loop(size, self.lanes) as (d,):
            with self.loop(INT(self.heads), carried=[self.vector(None)]) as (head, total):
                weight = self.splat(b.load(self.at(weights, (head, self.tile))))
                value = self.load(self.at(sent, (head, BLOCK), (d, 1)))
                self.carry([b.call(self.fma, [weight, value, total])])
            self.store(self.left[0], b.gep(self.address("own", row, src), [b.add(start, d)]))

    def lay_out(self, row: Value, top: Value, block: Span) -> None:
        """Lay a tile's wholes out as [coordinate, vector, (signs, bounds)]."""
        b, (start, size) = self.b, block
        with self.loop(INT(VECTORS)) as (v,):
            dests = self.dests(top, v)
            scale = self.gathered(self.address("scale", row, i) for i in dests)
            starts = [b.gep(self.address("whole", row, i), [start]) for i in dests]
            with self.loop(size, self.lanes) as (d,):
                for k, y in enumerate(self.transposed([self.load(b.gep(p, [d])) for p in starts])):
                    sign = b.and_(self.bits(y), self.integers([-(2**31)] * self.lanes))
                    signs, length = (
                        b.bitcast(b.xor(self.bits(u), sign), self.vector) for u in (scale, y)
                    )
                    slot = self.at(self.laid_out, (b.add(d, INT(k)), 2 * VECTORS), (v, 2))
                    b.store(signs, slot)
                    b.store(b.fadd(length, length), b.gep(slot, [INT(1)]))

    def source(self, weights: Value, sent: Value, size: Value, out: Value) -> None:
        """Score one source, for those of the tile's two vectors that give it any weight."""
        b, used = self.b, []
        for v in range(VECTORS):
            seen = self.integers(None)
            for place in range(v * self.lanes, self.heads * self.tile, self.tile):
                seen = b.or_(seen, self.bits(self.load(b.gep(weights, [INT(place)]))))
            used.append(self.has_any(seen))
        with b.if_else(b.and_(*used)) as (both, fewer):
            with both:
                self.add_up(weights, sent, size, out, [INT(0), INT(1)])
            with fewer, b.if_then(b.or_(*used)):
                self.add_up(weights, sent, size, out, [b.zext(used[1], INT)])

    def add_up(
        self, weights: Value, sent: Value, size: Value, out: Value, vectors: list[Value]
    ) -> None:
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
        for v, total in zip(vectors, self.left, strict=True):
            place = self.at(out, (v, self.lanes))
            self.store(b.fadd(self.load(place), total), place)

    def parts(self, weights: Value, sent: Value, vectors: list[Value]) -> list[list[Value]]:
        """Make `T_ij` at a few coordinates, by coordinate and vector."""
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
        return [self.left[k : k + count] for k in range(0, len(zeros), count)]

    def fetch_share(self, start: Value, d: Value, size: int, ahead: int) -> None:
        """Prefetch the share of a later item of `size` numbers that falls to these coordinates."""
        share = self.b.udiv(self.b.mul(d, INT(size)), INT(BLOCK))
        for line in range(0, size * self.depth // BLOCK, LINE):
            self.fetch(self.at(start, (share, 1), (INT(ahead * size + line), 1)))

    def term(self, part: Value, slot: Value) -> Value:
        b = self.b
        t = b.fmul(part, b.load(slot))
        if self.squares:
            return b.fmul(t, t)
        other = b.fsub(b.load(b.gep(slot, [INT(1)])), t)
        return b.select(b.fcmp_ordered("<", t, other), t, other)


_SENT = 2**17  # elements of `value @ W_O` in a job: half of a second-level cache
_FEWEST = 32  # sources, for which it pays to read W_O and the wholes
Packed = Float[Tensor, "batch tile src head dest"]


class Kernel:
    """For one head count, one measure, and weights in bfloat16 or float32."""

    def __init__(self, heads: int, squares: bool, bfloat16: bool, cpu: str | None = None) -> None:
        self._reduce = Compiled(lambda lanes: Reduce(lanes, heads, squares, bfloat16), cpu)
        self._sparse = None if squares else SparseKernel(heads, bfloat16, cpu)
        self._heads = heads
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    def __call__(self, work: Work) -> None:
        arranged = self._arranged(work)
        plain = Softmax.of(work.pattern)
        if plain and self._sparse and self._sparse.suits(arranged, plain):
            self._sparse(arranged, plain)
        else:
            self._run(arranged)
        if work.own is not None and arranged.own is not None and arranged.own is not work.own:
            work.own.copy_(arranged.own[..., : work.own.shape[-1]])

    def _arranged(self, work: Work) -> Work:
        """Make true everything that the machine code assumes, since it checks nothing."""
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

    def _run(self, work: Work) -> None:
        (heads, depth, width), dests = work.W_O.shape, work.whole.shape[1]
        threads, longest = torch.get_num_threads(), max(1, _SENT // (heads * BLOCK))
        parts = min(threads, -(-width // BLOCK))
        room = scratch("room", (threads, (depth + longest * heads) * BLOCK), LIKE)
        limit = max(_FEWEST, CHUNK["cpu"] // (heads * max(dests, self._reduce.tile)))
        for rows, first, columns in work.chunks(limit):
            packed = self._packed(work.pattern, rows, first, columns)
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

    def _packed(self, pattern: Pattern, rows: slice, first: int, columns: slice) -> Packed:
        """Pack a block of the pattern in the order in which the kernel reads it.

        Overhangs are zero.
        """
        (batch, heads, dests, sources), tile = pattern.shape, self._reduce.tile
        batch, dests, sources = len(range(batch)[rows]), dests - first, len(range(sources)[columns])
        shape = batch, -(-dests // tile), sources, heads, tile
        packed = scratch("packed", shape, LIKE)
        block, full = transient_block(pattern, rows, slice(first, None), columns), dests // tile
        by_tile = packed.permute(0, 3, 1, 4, 2)
        by_tile[:, :, :full] = block[:, :, : full * tile].unflatten(2, (full, tile))
        if left := dests % tile:
            by_tile[:, :, full, :left], by_tile[:, :, full, left:] = block[:, :, -left:], 0
        return torch.hardshrink(packed, 2.0**LEAST, out=packed)
