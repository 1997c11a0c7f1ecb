"""The fused CPU kernel, written in LLVM's vector instructions. It computes `tiled.reduce`:

    for each job (a row of the batch and SOURCES sources), taken from a shared counter:
        own_j = sum_h diagonal_jh * sent_jh,  unless `own` is null
        for each tile of DESTS destinations:
            copy the tile's attention weights, and note the sources that have any
            for each such source j, for each run of `lanes` coordinates:
                t_i     = signs_i * sum_h pattern_hij * sent_jh      in registers
                total_i += min(t_i, bounds_i - t_i)
            out_ij = the sum of total_i's lanes

A part never reaches memory. The head loop is unrolled, so there is one kernel per head count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

# Six destinations by sixteen lanes fill twelve of AVX2's sixteen registers.
DESTS = 6
# The sources of a job stay in the second-level cache while every destination passes.
SOURCES = 4

# The bits of 2**-80. Smaller weights are far below float32's resolution of a row, and would make
# subnormal products, which processors compute slowly.
_TINY = (127 - 80) << 23

# The kernel takes one array of integers. `name_k` is the stride of that tensor's axis k.
ARGUMENTS = (
    *("job", "batch", "sources", "width", "lengths"),
    *("pattern", "pattern_0", "pattern_1", "pattern_2"),
    *("sent", "sent_0", "sent_1", "sent_2"),
    *("signs", "bounds", "signs_0", "signs_1"),
    *("out", "out_0", "out_1"),
    *("diagonal", "diagonal_0", "diagonal_1", "diagonal_2"),
    *("own", "own_0", "own_1"),
)

_INT, _I32, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_BYTES = ir.IntType(8).as_pointer()
Value = Any


def build(heads: int, lanes: int, squares: bool) -> ir.Module:
    return _Writer(heads, lanes, squares).module


class _Writer:
    def __init__(self, heads: int, lanes: int, squares: bool) -> None:
        self.heads, self.lanes, self.squares = heads, lanes, squares
        self.vector, self.half = ir.VectorType(_FLOAT, lanes), ir.VectorType(_FLOAT, lanes // 2)
        self.module = ir.Module()
        signature = ir.FunctionType(self.vector, [self.vector] * 3)
        self.fma = ir.Function(self.module, signature, f"llvm.fmuladd.v{lanes}f32")
        signature = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        self.prefetch = ir.Function(self.module, signature, "llvm.prefetch.p0i8")
        signature = ir.FunctionType(ir.VoidType(), [_INT.as_pointer()])
        function = ir.Function(self.module, signature, "reduce")
        self.b = b = ir.IRBuilder(function.append_basic_block())

        slots = {name: b.gep(function.args[0], [_INT(k)]) for k, name in enumerate(ARGUMENTS)}
        self.args = {name: b.load(slot) for name, slot in slots.items() if name != "job"}
        self.weights = b.alloca(_FLOAT, SOURCES * heads * DESTS)
        self.used = b.alloca(_I32, SOURCES)
        self.totals = b.alloca(self.half, DESTS)

        blocks = b.udiv(b.add(self.args["sources"], _INT(SOURCES - 1)), _INT(SOURCES))
        take = function.append_basic_block()
        b.branch(take)
        b.position_at_end(take)
        job = b.atomic_rmw("add", slots["job"], _INT(1), "monotonic")
        with b.if_then(b.icmp_signed("<", job, b.mul(blocks, self.args["batch"]))):
            self.job(b.udiv(job, blocks), b.mul(b.urem(job, blocks), _INT(SOURCES)))
            b.branch(take)
        b.ret_void()

    def job(self, row: Value, first: Value) -> None:
        b = self.b
        count = self.minimum(b.sub(self.args["sources"], first), _INT(SOURCES))
        length = b.load(b.gep(b.inttoptr(self.args["lengths"], _INT.as_pointer()), [row]))
        with b.if_then(b.icmp_unsigned("!=", self.args["own"], _INT(0))), self.loop(count) as j:
            self.own(row, b.add(first, j))
        with self.loop(length, DESTS) as top:
            # A tile that overhangs the end repeats the last destination.
            last = b.sub(length, _INT(1))
            dests = [self.minimum(b.add(top, _INT(k)), last) for k in range(DESTS)]
            self.copy_weights(row, dests, first, count)
            with self.loop(count) as j:
                used = b.load(b.gep(self.used, [j]))
                with b.if_then(b.icmp_unsigned("!=", used, _I32(0))):
                    self.source(row, dests, j, b.add(first, j))

    def own(self, row: Value, src: Value) -> None:
        b = self.b
        heads = [_INT(head) for head in range(self.heads)]
        weights = [self.splat(b.load(self.address("diagonal", row, src, h))) for h in heads]
        with self.loop(self.args["width"], self.lanes) as d:
            part = self.vector(None)
            for head, weight in zip(heads, weights, strict=True):
                value = self.load(b.gep(self.address("sent", row, src, head), [d]))
                part = b.call(self.fma, [weight, value, part])
            place = b.gep(self.address("own", row, src), [d])
            b.store(part, b.bitcast(place, self.vector.as_pointer()), align=4)

    def copy_weights(self, row: Value, dests: list[Value], first: Value, count: Value) -> None:
        b = self.b
        for j in range(SOURCES):
            b.store(_I32(0), b.gep(self.used, [_INT(j)]))
        with self.loop(_INT(self.heads)) as head:
            starts = [b.gep(self.address("pattern", row, head, i), [first]) for i in dests]
            for start in starts:
                # The next tile's weights lie in as many cache lines as it has rows and heads.
                ahead = b.gep(start, [b.mul(self.args["pattern_2"], _INT(DESTS))])
                b.call(self.prefetch, [b.bitcast(ahead, _BYTES), _I32(0), _I32(2), _I32(1)])
            with self.loop(count) as j:
                flag = b.gep(self.used, [j])
                bits = b.load(flag)
                slot = b.mul(b.add(b.mul(j, _INT(self.heads)), head), _INT(DESTS))
                for k, start in enumerate(starts):
                    weight = b.load(b.bitcast(b.gep(start, [j]), _I32.as_pointer()))
                    size = b.and_(weight, _I32(0x7FFFFFFF))
                    weight = b.select(b.icmp_unsigned("<", size, _I32(_TINY)), _I32(0), weight)
                    copy = b.gep(self.weights, [b.add(slot, _INT(k))])
                    b.store(weight, b.bitcast(copy, _I32.as_pointer()))
                    bits = b.or_(bits, weight)
                b.store(bits, flag)

    def source(self, row: Value, dests: list[Value], j: Value, src: Value) -> None:
        b = self.b
        weights = b.gep(self.weights, [b.mul(j, _INT(self.heads * DESTS))])
        sent = self.address("sent", row, src)
        signs = [self.address("signs", row, i) for i in dests]
        bounds = [self.address("bounds", row, i, strides="signs") for i in dests]
        totals = [b.gep(self.totals, [_INT(k)]) for k in range(DESTS)]
        for total in totals:
            b.store(self.half(None), total)

        with self.loop(self.args["width"], self.lanes) as d:
            parts: list[Value] = [None] * DESTS
            pointer = b.gep(sent, [d])
            for head in range(self.heads):
                value = self.load(pointer)
                pointer = b.gep(pointer, [self.args["sent_2"]])
                for k, part in enumerate(parts):
                    weight = self.splat(b.load(b.gep(weights, [_INT(head * DESTS + k)])))
                    parts[k] = (
                        b.call(self.fma, [weight, value, part]) if head else b.fmul(weight, value)
                    )
            for k, part in enumerate(parts):
                t = b.fmul(part, self.load(b.gep(signs[k], [d])))
                if self.squares:
                    term = b.fmul(t, t)
                else:
                    other = b.fsub(self.load(b.gep(bounds[k], [d])), t)
                    term = b.select(b.fcmp_ordered("<", t, other), t, other)
                b.store(b.fadd(b.load(totals[k]), self.fold(term)), totals[k])

        for i, total in zip(dests, totals, strict=True):
            lanes = b.load(total)
            while lanes.type.count > 1:
                lanes = self.fold(lanes)
            b.store(b.extract_element(lanes, _I32(0)), b.gep(self.address("out", row, i), [src]))

    @contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        """`for index in range(0, stop, step)`."""
        b = self.b
        before, head = b.block, b.append_basic_block()
        b.branch(head)
        b.position_at_end(head)
        index = b.phi(_INT)
        index.add_incoming(_INT(0), before)
        with b.if_then(b.icmp_signed("<", index, stop)):
            yield index
            index.add_incoming(b.add(index, _INT(step)), b.block)
            b.branch(head)

    def address(self, tensor: str, *indices: Value, strides: str | None = None) -> Value:
        pointer = self.b.inttoptr(self.args[tensor], _FLOAT.as_pointer())
        for axis, index in enumerate(indices):
            stride = self.args[f"{strides or tensor}_{axis}"]
            pointer = self.b.gep(pointer, [self.b.mul(index, stride)])
        return pointer

    def load(self, pointer: Value) -> Value:
        return self.b.load(self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def splat(self, scalar: Value) -> Value:
        one = self.b.insert_element(self.vector(ir.Undefined), scalar, _I32(0))
        return self.shuffle(one, [0] * self.lanes)

    def fold(self, vector: Value) -> Value:
        """The sum of a vector's two halves."""
        lanes = list(range(vector.type.count))
        low, high = lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]
        return self.b.fadd(self.shuffle(vector, low), self.shuffle(vector, high))

    def shuffle(self, vector: Value, lanes: list[int]) -> Value:
        return self.b.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))

    def minimum(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)
