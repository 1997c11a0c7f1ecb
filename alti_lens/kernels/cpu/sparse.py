"""The CPU kernel for long inputs. With `t = sign(y) * T`, each coordinate's term is

    min(t, 2|y| - t) = t - 2 * max(0, t - |y|)

The sum of `t` is linear, and costs one attention. The correction is zero wherever `|y_id|` is
above `sum_h pattern_hij * max_d |sent_jhd|`, which in a long input holds nearly everywhere.

    for each job (a tile of sources, one in each lane, and a band of destinations):
        for each head, for each few destinations:
            make the pattern and keep it;  sums_ij += pattern_hij * reads_ih . value_jh
        for each block of coordinates:
            sent_jhd = value_jh @ W_O[h]                              in the second-level cache
            for each destination, for each coordinate that is under the bound of any source:
                sums_ij -= 2 * max(0, t_ijd - |y_id|)
"""

import functools
import math
import struct
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import ClassVar

import torch
from jaxtyping import Float
from llvmlite import ir
from torch import Tensor

from ..buffers import scratch
from ..matmul import times
from ..patterns import ComputedPattern
from ..work import Work, sign
from .compiler import Compiled, or_slower_path
from .inputs import LIKE, Softmax, fits_the_stack, in_rows
from .lanes import Lanes
from .project import Project
from .writer import BLOCK, DEEPEST, FLOAT, I32, INT, LINE, VECTORS, Span, Value

_MARGIN = 1.001  # Widens a bound to cover its own rounding error.
_BIT = ir.IntType(1)


class SparseReduce(Project, Lanes):
    """Writes the loops in the module's docstring."""

    numbers = (
        *Project.numbers,
        *("batch", "dests", "sources", "width", "d_key", "causal"),
        "sharpness",  # the scores' scale, as the bits of a float32
        *("band", "block"),  # the most destinations in a job, and coordinates in the cache
    )
    # `reads` is `sign(whole) @ W_O[h].T`, in the layout of `query`. `diagonal` is the pattern's.
    tensors: ClassVar = Project.tensors | {
        **dict.fromkeys(("query", "key", "reads", "totals"), 3),
        **dict.fromkeys(("whole", "scale", "out", "own", "diagonal"), 2),
        "lengths": 0,
        # Each thread's own, in vectors of sources.
        "pattern": 3,  # [thread, vector, dest, head]
        "sums": 3,  # [thread, vector, dest]
        "by_source": 3,  # `sent`, as [thread, vector, coordinate, head]
    }

    def __init__(self, lanes: int, heads: int, bfloat16: bool) -> None:
        super().__init__(lanes, heads, bfloat16)
        b, args, tile = self.b, self.args, INT(self.tile)
        self.count_ones = self.declare("ctpop.i64", INT, INT)
        self.lowest_one = self.declare("cttz.i64", INT, INT, _BIT)
        self.largest = self.declare(f"vector.reduce.umax.v{lanes}i32", I32, self.integers)
        self.keys, self.values, self.sizes = map(self.stack_buffer, (DEEPEST, DEEPEST, heads))
        self.is_causal = b.icmp_unsigned("!=", args["causal"], INT(0))

        tiles, bands = (
            self.ceil_div(args["sources"], tile),
            self.ceil_div(args["dests"], args["band"]),
        )
        with self.jobs(b.mul(b.mul(tiles, bands), args["batch"])) as job:
            band, rest = b.urem(job, bands), b.udiv(job, bands)
            # The last tile overlaps the one before it, and writes the same numbers there.
            left = self.minimum(b.mul(b.urem(rest, tiles), tile), b.sub(args["sources"], tile))
            self.job(b.udiv(rest, tiles), left, band)

    def job(self, row: Value, left: Value, band: Value) -> None:
        """Score the tile of sources from `left`, for one band of one row's destinations."""
        b, args = self.b, self.args
        length = b.load(b.gep(self.address("lengths", of=INT), [row]))
        top = b.add(b.select(self.is_causal, left, INT(0)), b.mul(band, args["band"]))
        dests = self.span(top, args["band"], self.minimum(length, args["dests"]))
        has_own = b.and_(
            b.icmp_unsigned("!=", args["own"], INT(0)), b.icmp_unsigned("==", band, INT(0))
        )
        with b.if_then(b.or_(has_own, b.icmp_signed(">", dests.size, INT(0)))):
            with self.loop(INT(self.heads)) as (head,):
                self.linear(row, head, left, dests)
            with self.loop(args["width"], args["block"]) as (start,):
                block = self.span(start, args["block"], args["width"])
                self.send(row, left, block)
                with self.loop(INT(VECTORS)) as (v,):
                    with b.if_then(has_own):
                        self.own(row, b.add(left, b.mul(v, INT(self.lanes))), v, block)
                    with self.loop(dests.size) as (k,):
                        self.correct(row, b.add(top, k), k, v, block)
            with self.loop(dests.size) as (k,):
                i = b.add(top, k)
                scale = self.splat(b.load(self.address("scale", row, i)))
                for v in range(VECTORS):
                    place = b.gep(self.address("out", row, i), [b.add(left, INT(v * self.lanes))])
                    self.store(
                        b.fmul(scale, self.load(self.thread_buffer("sums", INT(v), k))), place
                    )

    def linear(self, row: Value, head: Value, left: Value, dests: Span) -> None:
        """Compute and keep one head's weights, and add its linear terms to the sums."""
        b, args = self.b, self.args
        group, stop = b.udiv(head, args["share"]), b.add(*dests)

        def sources(v: Value) -> list[Value]:
            first = b.add(left, b.mul(v, INT(self.lanes)))
            return [b.add(first, INT(k)) for k in range(self.lanes)]

        self.lay_out(
            self.keys,
            lambda v: [self.address("key", row, group, j) for j in sources(v)],
            args["d_key"],
        )
        self.lay_out(
            self.values,
            lambda v: [self.address("value", row, j, group) for j in sources(v)],
            args["depth"],
        )
        sharpness = self.splat(b.bitcast(b.trunc(args["sharpness"], I32), FLOAT))
        is_first = b.icmp_unsigned("==", head, INT(0))
        with self.loop(dests.size, self.run_length) as (first,):
            # The thread's buffers have spare rows for a run that passes the last destination.
            run = self.run_of(b.add(dests.start, first), stop)
            places = [
                (INT(v), b.add(first, INT(k)))
                for k, v in product(range(self.run_length), range(VECTORS))
            ]
            scores = iter(self.dest_products(self.keys, "query", row, head, run, args["d_key"]))
            for (i, v), place in zip(product(run, range(VECTORS)), places, strict=True):
                total = self.splat(b.fneg(b.load(self.address("totals", row, head, i))))
                weight = self.exp2(b.call(self.fma, [next(scores), sharpness, total]))
                weight = b.select(self.sees(i, left, v), weight, self.vector(None))
                self.store(weight, self.thread_buffer("pattern", *place, head=head))
            edges = self.dest_products(self.values, "reads", row, head, run, args["depth"])
            for edge, place in zip(edges, places, strict=True):
                weight = self.load(self.thread_buffer("pattern", *place, head=head))
                old = b.select(
                    is_first, self.vector(None), self.load(self.thread_buffer("sums", *place))
                )
                self.store(
                    b.call(self.fma, [weight, edge, old]), self.thread_buffer("sums", *place)
                )

    def dest_products(
        self, buffer: Value, tensor: str, row: Value, head: Value, dests: list[Value], depth: Value
    ) -> list[Value]:
        """Return `products` with these destinations' rows of `tensor`. Prefetch the next rows."""
        b, starts = self.b, [self.address(tensor, row, head, i) for i in dests]
        ahead = b.mul(self.args[f"{tensor}_2"], INT(self.run_length))
        with self.loop(depth, LINE) as (e,):
            for start in starts:
                self.fetch(b.gep(start, [b.add(ahead, e)]))
        return self.products(buffer, starts, depth)

    def sees(self, i: Value, left: Value, v: int) -> Value:
        """Return whether destination `i` may attend to each source in the tile's vector `v`."""
        b, lanes = self.b, self.integers(list(range(v * self.lanes, (v + 1) * self.lanes)))
        last = b.select(self.is_causal, b.sub(i, left), INT(self.tile))
        return b.icmp_signed("<=", lanes, self.splat(b.trunc(last, I32)))

    def send(self, row: Value, left: Value, block: Span) -> None:
        """Fill `by_source` with `value @ W_O`, and `sizes` with its largest absolute values.

        `sizes` has one for each head and source.
        """
        b = self.b
        with self.loop(INT(self.heads * VECTORS)) as (k,):
            b.store(self.vector(None), b.gep(self.sizes, [k]))
        with self.loop(block.size, BLOCK) as (start,):
            piece = Span(b.add(block.start, start), INT(BLOCK))
            self.project(Span(row, INT(1)), Span(left, INT(self.tile)), piece)
            with (
                self.loop(INT(VECTORS)) as (v,),
                self.loop(INT(self.heads)) as (head,),
                self.loop(INT(BLOCK), self.lanes) as (d,),
            ):
                first = self.at(self.sent_by(b.mul(v, INT(self.lanes))), (head, BLOCK), (d, 1))
                rows = (self.at(first, (INT(k), self.heads * BLOCK)) for k in range(self.lanes))
                size = self.at(self.sizes, (v, self.heads), (head, 1))
                most = b.load(size)
                for k, vector in enumerate(self.transposed([*map(self.load, rows)])):
                    coordinate = b.add(b.add(start, d), INT(k))
                    self.store(vector, self.thread_buffer("by_source", v, coordinate, head=head))
                    most = self.larger(self.absolute(vector), most)
                b.store(most, size)

    def own(self, row: Value, first: Value, v: Value, block: Span) -> None:
        """Store a block of `T_ii` for the sources in the tile's vector `v`."""
        b, heads = self.b, map(INT, range(self.heads))
        weights = [self.load(b.gep(self.address("diagonal", row, h), [first])) for h in heads]
        parts = self.stack_buffer(self.lanes)
        with self.loop(block.size, self.lanes) as (d,):
            with self.loop(INT(self.lanes)) as (k,):
                sent = self.thread_buffer("by_source", v, b.add(d, k))
                b.store(self.add_heads(weights, sent, self.vector(None)), b.gep(parts, [k]))
            rows = [b.load(b.gep(parts, [INT(k)])) for k in range(self.lanes)]
            for k, vector in enumerate(self.transposed(rows)):
                place = self.address("own", row, b.add(first, INT(k)))
                self.store(vector, b.gep(place, [b.add(block.start, d)]))

    def correct(self, row: Value, i: Value, k: Value, v: Value, block: Span) -> None:
        """Subtract the nonlinear terms from the sums of destination `i`, the job's `k`th."""
        b, zero = self.b, self.vector(None)
        weights = [
            self.load(self.thread_buffer("pattern", v, k, head=INT(h))) for h in range(self.heads)
        ]
        sizes = b.bitcast(self.at(self.sizes, (v, self.heads)), FLOAT.as_pointer())
        # Numbers that are not negative have the order of their bits.
        bound = b.call(self.largest, [self.bits(self.add_heads(weights, sizes, zero))])
        scale = b.load(self.address("scale", row, i))
        bound = self.splat(b.fmul(b.bitcast(bound, FLOAT), b.fmul(scale, FLOAT(_MARGIN))))
        whole = b.gep(self.address("whole", row, i), [block.start])
        unscale = b.fdiv(FLOAT(-1), scale)  # So the terms stay in the units of `sent`.
        with self.loop(block.size, BLOCK, carried=[zero]) as (start, before):
            for line in range(0, BLOCK, LINE):
                ahead = (self.args["whole_1"], 2), (start, 1), (INT(line), 1)
                self.fetch(self.at(whole, *ahead))
            under = self.under(b.gep(whole, [start]), bound)
            count = b.call(self.count_ones, [under])
            with self.loop(count, carried=[under, before]) as (_, waiting, total):
                d = b.add(start, b.call(self.lowest_one, [waiting, _BIT(1)]))
                minus_y = self.splat(b.fmul(b.load(b.gep(whole, [d])), unscale))
                beyond = self.add_heads(weights, self.thread_buffer("by_source", v, d), minus_y)
                sign = b.and_(b.not_(self.bits(minus_y)), self.integers([-(2**31)] * self.lanes))
                beyond = b.bitcast(b.xor(self.bits(beyond), sign), self.vector)
                rest = b.and_(waiting, b.sub(waiting, INT(1)))
                self.carry([rest, b.fadd(total, self.larger(beyond, zero))])
            self.carry([self.loop_results[1]])
        place, minus_two = self.thread_buffer("sums", v, k), self.vector([-2.0] * self.lanes)
        self.store(b.call(self.fma, [self.loop_results[0], minus_two, self.load(place)]), place)

    def under(self, whole: Value, bound: Value) -> Value:
        """Return a bit for each of the next BLOCK coordinates: whether `|y|` is under the bound."""
        b, bits = self.b, []
        for d in map(INT, range(0, BLOCK, self.lanes)):
            flags = b.fcmp_ordered("<", self.absolute(self.load(b.gep(whole, [d]))), bound)
            bits.append(b.shl(b.zext(b.bitcast(flags, ir.IntType(self.lanes)), INT), d))
        return reduce(b.or_, bits)

    def add_heads(self, weights: list[Value], by_head: Value, total: Value) -> Value:
        """Return `total` plus the sum over heads of each head's weights times its vector."""
        for head, weight in enumerate(weights):
            vector = self.load(self.b.gep(by_head, [INT(head * self.lanes)]))
            total = self.b.call(self.fma, [weight, vector, total])
        return total

    def thread_buffer(
        self, tensor: str, v: Value, index: Value, head: Value | None = None
    ) -> Value:
        """Return a pointer to a vector in this thread's part of a tensor."""
        start = self.address(tensor, self.worker, v, index)
        if head is None:
            return start
        return self.at(start, (head, self.lanes))

    def absolute(self, vector: Value) -> Value:
        mask = self.integers([2**31 - 1] * self.lanes)
        return self.b.bitcast(self.b.and_(self.bits(vector), mask), self.vector)

    def larger(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.fcmp_ordered(">", x, y), x, y)


_SEEN = 224  # This kernel is the quicker one if the average destination sees this many sources.
_SENT = 2**17  # The elements of `value @ W_O` for a vector of sources: half a second-level cache.
_BAND = 2048  # The most destinations whose weights a thread holds.


@dataclass
class SparseKernel:
    """The kernel for long inputs and the L1 measure. It is compiled when it is first needed."""

    heads: int
    bfloat16: bool
    cpu: str | None = None

    @functools.cached_property
    def _reduce(self) -> Compiled | None:
        with or_slower_path():
            return Compiled(lambda lanes: SparseReduce(lanes, self.heads, self.bfloat16), self.cpu)
        return None

    def suits(self, work: Work, pattern: Softmax) -> bool:
        """Tell whether this kernel can do the work, and is quicker than the dense kernel."""
        batch, dests, sources = work.out.shape
        _, depth, width = work.W_O.shape
        # Under a causal mask, the average destination sees half of the sources.
        shortest = 2 * _SEEN if pattern.causal else _SEEN
        return (
            min(dests, sources) >= shortest
            and width % BLOCK == 0
            and fits_the_stack(depth)
            and pattern.key.shape[1] == work.value.shape[2]
            and work.out.shape == (pattern.shape[0], *pattern.shape[2:])
            and in_rows(work.out) is work.out
            and self._reduce is not None
            and batch * (sources // self._reduce.tile) >= torch.get_num_threads()
        )

    def __call__(self, work: Work, pattern: Softmax) -> None:
        """Score work that the dense kernel has already arranged."""
        assert self._reduce is not None
        assert isinstance(work.pattern, ComputedPattern)
        batch, dests, sources = work.out.shape
        heads, depth, width = work.W_O.shape
        threads, tile = torch.get_num_threads(), self._reduce.tile
        lanes, band = tile // VECTORS, min(_BAND, dests)
        blocks = math.ceil(width * heads * lanes / _SENT)
        block = math.ceil(width / (blocks * BLOCK)) * BLOCK

        def room(use: str, rows: int, vectors: int) -> Tensor:
            return scratch(use, (threads, VECTORS, rows, vectors * lanes), LIKE)

        own: Tensor | int = 0  # A null pointer tells the kernel to skip `T_ii`.
        diagonal: Tensor | int = 0
        if work.own is not None:
            own = work.own
            diagonal = in_rows(work.pattern.diagonal())
        self._reduce(
            threads,
            query=pattern.query,
            key=pattern.key,
            totals=pattern.totals,
            sharpness=struct.unpack("i", struct.pack("f", pattern.scale))[0],
            causal=pattern.causal,
            value=work.value,
            weight=work.W_O,
            reads=in_rows(_reads(work)).transpose(1, 2),
            whole=work.whole,
            scale=work.scale,
            lengths=work.lengths,
            out=work.out,
            own=own,
            diagonal=diagonal,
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
    """Return `sign(whole) @ W_O[h].T` in float32. Narrower weights are widened a head at a time."""
    signs, W_O = sign(work.whole), work.W_O
    if W_O.dtype == torch.float32:
        return times(signs, W_O.flatten(0, 1).T).unflatten(-1, W_O.shape[:2])
    return torch.stack([times(signs, head.float().T) for head in W_O], 2)
