"""The fused CPU kernel, written in LLVM's vector instructions. It computes `tiled.reduce`:

    for each job (a row of the batch, a tile of destinations, a run of sources), from a counter:
        for each block of coordinates:
            lay the tile's signs and bounds out with a destination in each lane
            for each source j that the tile attends to, for each few coordinates d:
                t_id    = signs_id * sum_h pattern_hij * sent_jhd      in registers
                total_i += min(t_id, bounds_id - t_id)
            out_ij += total_i

The inner loop is that of a matrix product, with the heads as its depth. A part never reaches
memory, and since each lane is a destination, no sum runs across lanes.
"""

from llvmlite import ir

from .llvm_writer import BIT, FLOAT, I32, INT, Value, Writer

_VECTORS = 2  # of destinations, in a tile
_SOURCES = 128  # in a job
_BLOCK = 512  # coordinates: their signs and bounds stay in the second-level cache

# The bits of 2**-80. Smaller weights are far below float32's resolution of a row, and would make
# subnormal products, which processors compute slowly.
_TINY = (127 - 80) << 23


class Reduce(Writer):
    arguments = (
        *("batch", "dests", "sources", "width", "lengths", "causal"),
        *("pattern", "pattern_0", "pattern_1", "pattern_2"),  # as [batch, head, src, dest]
        *("sent", "sent_0", "sent_1", "sent_2"),
        *("whole", "whole_0", "whole_1", "scale", "scale_0", "scale_1"),
        *("out", "out_0", "out_1"),
        *("diagonal", "diagonal_0", "diagonal_1", "diagonal_2"),
        *("own", "own_0", "own_1"),
    )

    def __init__(self, lanes: int, heads: int, squares: bool) -> None:
        super().__init__(lanes)
        b, self.heads, self.squares = self.b, heads, squares
        # Coordinates at once. Their sums fill half of the registers: 32 with 16 lanes, else 16.
        self.depth, self.tile = lanes // 2, _VECTORS * lanes
        masked = self.vector.as_pointer(), I32, ir.VectorType(BIT, lanes), self.vector
        self.masked_load = self.declare(f"masked.load.v{lanes}f32.p0", self.vector, *masked)
        self.weights = b.alloca(self.vector, heads * _VECTORS)
        self.laid_out = b.alloca(self.vector, _BLOCK * 2 * _VECTORS)
        self.totals = b.alloca(self.vector, _VECTORS)

        tiles = self.count(self.args["dests"], self.tile)
        runs = self.count(self.args["sources"], _SOURCES)
        with self.jobs(b.mul(b.mul(tiles, runs), self.args["batch"])) as job:
            run = b.udiv(job, tiles)
            top = b.mul(b.urem(job, tiles), INT(self.tile))
            self.job(b.udiv(run, runs), top, b.mul(b.urem(run, runs), INT(_SOURCES)))

    def job(self, row: Value, top: Value, first: Value) -> None:
        b = self.b
        stop = self.minimum(b.add(first, INT(_SOURCES)), self.args["sources"])
        has_own = b.icmp_unsigned("!=", self.args["own"], INT(0))
        with (
            b.if_then(b.and_(has_own, b.icmp_unsigned("==", top, INT(0)))),
            self.loop(stop, start=first) as (j,),
        ):
            self.own(row, j)
        length = b.load(b.gep(b.inttoptr(self.args["lengths"], INT.as_pointer()), [row]))
        height = self.minimum(b.sub(length, top), INT(self.tile))
        is_causal = b.icmp_unsigned("!=", self.args["causal"], INT(0))
        stop = b.select(is_causal, self.minimum(stop, b.add(top, height)), stop)
        has_work = b.and_(b.icmp_signed(">", height, INT(0)), b.icmp_signed("<", first, stop))
        with b.if_then(has_work), self.loop(self.args["width"], _BLOCK) as (start,):
            size = self.minimum(b.sub(self.args["width"], start), INT(_BLOCK))
            self.lay_out(row, top, height, start, size)
            with (
                self.loop(stop, start=first) as (j,),
                b.if_then(self.copy_weights(row, top, height, j)),
            ):
                self.source(b.gep(self.address("sent", row, j), [start]), size)
                totals = b.bitcast(self.totals, FLOAT.as_pointer())
                with self.loop(height) as (i,):
                    place = b.gep(self.address("out", row, b.add(top, i)), [j])
                    b.store(b.fadd(b.load(place), b.load(b.gep(totals, [i]))), place)

    def own(self, row: Value, src: Value) -> None:
        b = self.b
        heads = [INT(head) for head in range(self.heads)]
        weights = [self.splat(b.load(self.address("diagonal", row, src, h))) for h in heads]
        weights = [self.flushed(weight) for weight in weights]
        with self.loop(self.args["width"], self.lanes) as (d,):
            part = self.vector(None)
            for head, weight in zip(heads, weights, strict=True):
                value = self.load(b.gep(self.address("sent", row, src, head), [d]))
                part = b.call(self.fma, [weight, value, part])
            self.store(part, b.gep(self.address("own", row, src), [d]))

    def lay_out(self, row: Value, top: Value, height: Value, start: Value, size: Value) -> None:
        """As [coordinate, vector, (signs, bounds)]. A tile that overhangs repeats its last row."""
        b = self.b
        with self.loop(INT(_VECTORS)) as (v,):
            lanes = (b.add(b.mul(v, INT(self.lanes)), INT(k)) for k in range(self.lanes))
            dests = [b.add(top, self.minimum(i, b.sub(height, INT(1)))) for i in lanes]
            scale = self.vector(ir.Undefined)
            for k, i in enumerate(dests):
                scale = b.insert_element(scale, b.load(self.address("scale", row, i)), I32(k))
            starts = [b.gep(self.address("whole", row, i), [start]) for i in dests]
            with self.loop(size, self.lanes) as (d,):
                for k, y in enumerate(self.transposed([self.load(b.gep(p, [d])) for p in starts])):
                    sign = b.and_(self.bits(y), self.integers([-(2**31)] * self.lanes))
                    signs, length = (
                        b.bitcast(b.xor(self.bits(u), sign), self.vector) for u in (scale, y)
                    )
                    slot = b.mul(b.add(b.mul(b.add(d, INT(k)), INT(_VECTORS)), v), INT(2))
                    b.store(signs, b.gep(self.laid_out, [slot]))
                    b.store(b.fadd(length, length), b.gep(self.laid_out, [b.add(slot, INT(1))]))

    def copy_weights(self, row: Value, top: Value, height: Value, j: Value) -> Value:
        """And say whether there are any."""
        b = self.b
        left = self.splat(b.trunc(height, I32))
        offsets = [range(v * self.lanes, (v + 1) * self.lanes) for v in range(_VECTORS)]
        inside = [b.icmp_signed("<", self.integers(list(lanes)), left) for lanes in offsets]
        seen = self.integers(None)
        for head in range(self.heads):
            start = b.gep(self.address("pattern", row, INT(head), j), [top])
            for v, lanes in enumerate(offsets):
                place = b.gep(start, [INT(lanes.start)])
                self.fetch(b.gep(place, [self.args["pattern_2"]]))
                place = b.bitcast(place, self.vector.as_pointer())
                weight = self.flushed(
                    b.call(self.masked_load, [place, I32(4), inside[v], self.vector(None)])
                )
                b.store(weight, b.gep(self.weights, [INT(head * _VECTORS + v)]))
                seen = b.or_(seen, self.bits(weight))
        flags = b.bitcast(b.icmp_unsigned("!=", seen, self.integers(None)), ir.IntType(self.lanes))
        return b.icmp_unsigned("!=", flags, ir.IntType(self.lanes)(0))

    def source(self, sent: Value, size: Value) -> None:
        b, zero = self.b, self.vector(None)
        with self.loop(size, self.depth, carried=[zero] * _VECTORS) as (d, *totals):
            sums = [zero] * (self.depth * _VECTORS)
            unrolled = max(k for k in (1, 2, 3, 4) if self.heads % k == 0)
            with self.loop(INT(self.heads), unrolled, carried=sums) as (first, *parts):
                for head in (b.add(first, INT(k)) for k in range(unrolled)):
                    values = b.gep(sent, [b.add(d, b.mul(head, self.args["sent_2"]))])
                    self.fetch(b.gep(values, [self.args["sent_1"]]))  # the next source's
                    slot = b.mul(head, INT(_VECTORS))
                    weights = [
                        b.load(b.gep(self.weights, [b.add(slot, INT(v))])) for v in range(_VECTORS)
                    ]
                    for k in range(self.depth):
                        value = self.splat(b.load(b.gep(values, [INT(k)])))
                        for v, weight in enumerate(weights):
                            index = k * _VECTORS + v
                            parts[index] = b.call(self.fma, [weight, value, parts[index]])
                self.carry(parts)
            slots = b.gep(self.laid_out, [b.mul(d, INT(2 * _VECTORS))])
            terms = [
                self.term(part, b.gep(slots, [INT(2 * k)])) for k, part in enumerate(self.left)
            ]
            while len(terms) > _VECTORS:  # In pairs, so that no sum waits long for another.
                half = len(terms) // 2
                terms = [*map(b.fadd, terms[:half], terms[half:])]
            self.carry([*map(b.fadd, totals, terms)])
        for v, total in enumerate(self.left):
            b.store(total, b.gep(self.totals, [INT(v)]))

    def term(self, part: Value, slot: Value) -> Value:
        b = self.b
        t = b.fmul(part, b.load(slot))
        if self.squares:
            return b.fmul(t, t)
        other = b.fsub(b.load(b.gep(slot, [INT(1)])), t)
        return b.select(b.fcmp_ordered("<", t, other), t, other)

    def flushed(self, weight: Value) -> Value:
        size = self.b.and_(self.bits(weight), self.integers([0x7FFFFFFF] * self.lanes))
        is_tiny = self.b.icmp_signed("<", size, self.integers([_TINY] * self.lanes))
        return self.b.select(is_tiny, self.vector(None), weight)
