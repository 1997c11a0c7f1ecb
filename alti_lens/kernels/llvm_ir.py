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

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

_VECTORS = 2  # of destinations, in a tile
_SOURCES = 128  # in a job
_BLOCK = 512  # coordinates: their signs and bounds stay in the second-level cache

# The bits of 2**-80. Smaller weights are far below float32's resolution of a row, and would make
# subnormal products, which processors compute slowly.
_TINY = (127 - 80) << 23

# The kernel takes one array of integers. `name_k` is the stride of that tensor's axis k.
ARGUMENTS = (
    *("job", "batch", "dests", "sources", "width", "lengths", "causal"),
    *("pattern", "pattern_0", "pattern_1", "pattern_2"),  # as [batch, head, src, dest]
    *("sent", "sent_0", "sent_1", "sent_2"),
    *("whole", "whole_0", "whole_1", "scale", "scale_0", "scale_1"),
    *("out", "out_0", "out_1"),
    *("diagonal", "diagonal_0", "diagonal_1", "diagonal_2"),
    *("own", "own_0", "own_1"),
)

_INT, _I32, _BIT, _FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(1), ir.FloatType()
_BYTES = ir.IntType(8).as_pointer()
Value = Any


def build(heads: int, lanes: int, squares: bool) -> ir.Module:
    return _Writer(heads, lanes, squares).module


class _Writer:
    def __init__(self, heads: int, lanes: int, squares: bool) -> None:
        self.heads, self.lanes, self.squares = heads, lanes, squares
        # Coordinates at once. Their sums fill half of the registers: 32 with 16 lanes, else 16.
        self.depth, self.tile = lanes // 2, _VECTORS * lanes
        self.vector, self.integers = ir.VectorType(_FLOAT, lanes), ir.VectorType(_I32, lanes)
        self.module = ir.Module()
        self.fma = self.declare(f"fmuladd.v{lanes}f32", self.vector, *[self.vector] * 3)
        self.prefetch = self.declare("prefetch.p0i8", ir.VoidType(), _BYTES, _I32, _I32, _I32)
        masked = self.vector.as_pointer(), _I32, ir.VectorType(_BIT, lanes), self.vector
        self.masked_load = self.declare(f"masked.load.v{lanes}f32.p0", self.vector, *masked)
        signature = ir.FunctionType(ir.VoidType(), [_INT.as_pointer()])
        function = ir.Function(self.module, signature, "reduce")
        self.b = b = ir.IRBuilder(function.append_basic_block())

        slots = {name: b.gep(function.args[0], [_INT(k)]) for k, name in enumerate(ARGUMENTS)}
        self.args = {name: b.load(slot) for name, slot in slots.items() if name != "job"}
        self.weights = b.alloca(self.vector, heads * _VECTORS)
        self.laid_out = b.alloca(self.vector, _BLOCK * 2 * _VECTORS)
        self.totals = b.alloca(self.vector, _VECTORS)

        tiles = self.count(self.args["dests"], self.tile)
        runs = self.count(self.args["sources"], _SOURCES)
        take = function.append_basic_block()
        b.branch(take)
        b.position_at_end(take)
        job = b.atomic_rmw("add", slots["job"], _INT(1), "monotonic")
        with b.if_then(b.icmp_signed("<", job, b.mul(b.mul(tiles, runs), self.args["batch"]))):
            run = b.udiv(job, tiles)
            top = b.mul(b.urem(job, tiles), _INT(self.tile))
            self.job(b.udiv(run, runs), top, b.mul(b.urem(run, runs), _INT(_SOURCES)))
            b.branch(take)
        b.ret_void()

    def job(self, row: Value, top: Value, first: Value) -> None:
        b = self.b
        stop = self.minimum(b.add(first, _INT(_SOURCES)), self.args["sources"])
        has_own = b.icmp_unsigned("!=", self.args["own"], _INT(0))
        with (
            b.if_then(b.and_(has_own, b.icmp_unsigned("==", top, _INT(0)))),
            self.loop(stop, start=first) as (j,),
        ):
            self.own(row, j)
        length = b.load(b.gep(b.inttoptr(self.args["lengths"], _INT.as_pointer()), [row]))
        height = self.minimum(b.sub(length, top), _INT(self.tile))
        is_causal = b.icmp_unsigned("!=", self.args["causal"], _INT(0))
        stop = b.select(is_causal, self.minimum(stop, b.add(top, height)), stop)
        has_work = b.and_(b.icmp_signed(">", height, _INT(0)), b.icmp_signed("<", first, stop))
        with b.if_then(has_work), self.loop(self.args["width"], _BLOCK) as (start,):
            size = self.minimum(b.sub(self.args["width"], start), _INT(_BLOCK))
            self.lay_out(row, top, height, start, size)
            with (
                self.loop(stop, start=first) as (j,),
                b.if_then(self.copy_weights(row, top, height, j)),
            ):
                self.source(b.gep(self.address("sent", row, j), [start]), size)
                totals = b.bitcast(self.totals, _FLOAT.as_pointer())
                with self.loop(height) as (i,):
                    place = b.gep(self.address("out", row, b.add(top, i)), [j])
                    b.store(b.fadd(b.load(place), b.load(b.gep(totals, [i]))), place)

    def own(self, row: Value, src: Value) -> None:
        b = self.b
        heads = [_INT(head) for head in range(self.heads)]
        weights = [self.splat(b.load(self.address("diagonal", row, src, h))) for h in heads]
        weights = [self.flushed(weight) for weight in weights]
        with self.loop(self.args["width"], self.lanes) as (d,):
            part = self.vector(None)
            for head, weight in zip(heads, weights, strict=True):
                value = self.load(b.gep(self.address("sent", row, src, head), [d]))
                part = b.call(self.fma, [weight, value, part])
            place = b.gep(self.address("own", row, src), [d])
            b.store(part, b.bitcast(place, self.vector.as_pointer()), align=4)

    def lay_out(self, row: Value, top: Value, height: Value, start: Value, size: Value) -> None:
        """As [coordinate, vector, (signs, bounds)]. A tile that overhangs repeats its last row."""
        b = self.b
        with self.loop(_INT(_VECTORS)) as (v,):
            lanes = (b.add(b.mul(v, _INT(self.lanes)), _INT(k)) for k in range(self.lanes))
            dests = [b.add(top, self.minimum(i, b.sub(height, _INT(1)))) for i in lanes]
            scale = self.vector(ir.Undefined)
            for k, i in enumerate(dests):
                scale = b.insert_element(scale, b.load(self.address("scale", row, i)), _I32(k))
            starts = [b.gep(self.address("whole", row, i), [start]) for i in dests]
            with self.loop(size, self.lanes) as (d,):
                for k, y in enumerate(self.transposed([self.load(b.gep(p, [d])) for p in starts])):
                    sign = b.and_(self.bits(y), self.integers([-(2**31)] * self.lanes))
                    signs, length = (
                        b.bitcast(b.xor(self.bits(u), sign), self.vector) for u in (scale, y)
                    )
                    slot = b.mul(b.add(b.mul(b.add(d, _INT(k)), _INT(_VECTORS)), v), _INT(2))
                    b.store(signs, b.gep(self.laid_out, [slot]))
                    b.store(b.fadd(length, length), b.gep(self.laid_out, [b.add(slot, _INT(1))]))

    def copy_weights(self, row: Value, top: Value, height: Value, j: Value) -> Value:
        """And say whether there are any."""
        b = self.b
        left = self.splat(b.trunc(height, _I32))
        offsets = [range(v * self.lanes, (v + 1) * self.lanes) for v in range(_VECTORS)]
        inside = [b.icmp_signed("<", self.integers(list(lanes)), left) for lanes in offsets]
        seen = self.integers(None)
        for head in range(self.heads):
            start = b.gep(self.address("pattern", row, _INT(head), j), [top])
            for v, lanes in enumerate(offsets):
                place = b.gep(start, [_INT(lanes.start)])
                self.fetch(b.gep(place, [self.args["pattern_2"]]))
                place = b.bitcast(place, self.vector.as_pointer())
                weight = self.flushed(
                    b.call(self.masked_load, [place, _I32(4), inside[v], self.vector(None)])
                )
                b.store(weight, b.gep(self.weights, [_INT(head * _VECTORS + v)]))
                seen = b.or_(seen, self.bits(weight))
        flags = b.bitcast(b.icmp_unsigned("!=", seen, self.integers(None)), ir.IntType(self.lanes))
        return b.icmp_unsigned("!=", flags, ir.IntType(self.lanes)(0))

    def source(self, sent: Value, size: Value) -> None:
        b, zero = self.b, self.vector(None)
        with self.loop(size, self.depth, carried=[zero] * _VECTORS) as (d, *totals):
            sums = [zero] * (self.depth * _VECTORS)
            unrolled = max(k for k in (1, 2, 3, 4) if self.heads % k == 0)
            with self.loop(_INT(self.heads), unrolled, carried=sums) as (first, *parts):
                for head in (b.add(first, _INT(k)) for k in range(unrolled)):
                    values = b.gep(sent, [b.add(d, b.mul(head, self.args["sent_2"]))])
                    self.fetch(b.gep(values, [self.args["sent_1"]]))  # the next source's
                    slot = b.mul(head, _INT(_VECTORS))
                    weights = [
                        b.load(b.gep(self.weights, [b.add(slot, _INT(v))])) for v in range(_VECTORS)
                    ]
                    for k in range(self.depth):
                        value = self.splat(b.load(b.gep(values, [_INT(k)])))
                        for v, weight in enumerate(weights):
                            index = k * _VECTORS + v
                            parts[index] = b.call(self.fma, [weight, value, parts[index]])
                self.carry(parts)
            slots = b.gep(self.laid_out, [b.mul(d, _INT(2 * _VECTORS))])
            terms = [
                self.term(part, b.gep(slots, [_INT(2 * k)])) for k, part in enumerate(self.left)
            ]
            while len(terms) > _VECTORS:  # In pairs, so that no sum waits long for another.
                half = len(terms) // 2
                terms = [*map(b.fadd, terms[:half], terms[half:])]
            self.carry([*map(b.fadd, totals, terms)])
        for v, total in enumerate(self.left):
            b.store(total, b.gep(self.totals, [_INT(v)]))

    def term(self, part: Value, slot: Value) -> Value:
        b = self.b
        t = b.fmul(part, b.load(slot))
        if self.squares:
            return b.fmul(t, t)
        other = b.fsub(b.load(b.gep(slot, [_INT(1)])), t)
        return b.select(b.fcmp_ordered("<", t, other), t, other)

    @contextmanager
    def loop(
        self, stop: Value, step: int = 1, start: Value = None, carried: Any = ()
    ) -> Iterator[list[Value]]:
        """`for index in range(start, stop, step)`, with values that `carry` hands to the next turn.

        Afterwards, `left` has what the last turn carried.
        """
        b = self.b
        before, head = b.block, b.append_basic_block()
        b.branch(head)
        b.position_at_end(head)
        initial = [_INT(0) if start is None else start, *carried]
        variables = [b.phi(value.type) for value in initial]
        with b.if_then(b.icmp_signed("<", variables[0], stop)):
            yield list(variables)
            following = [b.add(variables[0], _INT(step)), *(self.carried if carried else ())]
            for variable, first, then in zip(variables, initial, following, strict=True):
                variable.add_incoming(first, before)
                variable.add_incoming(then, b.block)
            b.branch(head)
        self.left = variables[1:]

    def carry(self, values: list[Value]) -> None:
        self.carried = values

    def declare(self, name: str, result: Any, *arguments: Any) -> Value:
        return ir.Function(self.module, ir.FunctionType(result, arguments), f"llvm.{name}")

    def address(self, tensor: str, *indices: Value) -> Value:
        pointer = self.b.inttoptr(self.args[tensor], _FLOAT.as_pointer())
        for axis, index in enumerate(indices):
            pointer = self.b.gep(pointer, [self.b.mul(index, self.args[f"{tensor}_{axis}"])])
        return pointer

    def load(self, pointer: Value) -> Value:
        return self.b.load(self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def fetch(self, pointer: Value) -> None:
        self.b.call(self.prefetch, [self.b.bitcast(pointer, _BYTES), _I32(0), _I32(2), _I32(1)])

    def bits(self, vector: Value) -> Value:
        return self.b.bitcast(vector, self.integers)

    def flushed(self, weight: Value) -> Value:
        size = self.b.and_(self.bits(weight), self.integers([0x7FFFFFFF] * self.lanes))
        is_tiny = self.b.icmp_signed("<", size, self.integers([_TINY] * self.lanes))
        return self.b.select(is_tiny, self.vector(None), weight)

    def splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(self.b.insert_element(empty, scalar, _I32(0)), empty, [0] * self.lanes)

    def transposed(self, rows: list[Value]) -> list[Value]:
        """By interleaving the two halves, once for each bit of the index."""
        half = self.lanes // 2
        low = [k // 2 + k % 2 * self.lanes for k in range(self.lanes)]
        for _ in range(self.lanes.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [
                self.shuffle(*pair, [k + shift for k in low])
                for pair in pairs
                for shift in (0, half)
            ]
        return rows

    def shuffle(self, x: Value, y: Value, lanes: list[int]) -> Value:
        return self.b.shuffle_vector(x, y, self.integers(lanes))

    def count(self, total: Value, size: int) -> Value:
        return self.b.udiv(self.b.add(total, _INT(size - 1)), _INT(size))

    def minimum(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)
