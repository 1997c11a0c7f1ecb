"""What the CPU kernels share: a function of one array of integers, whose threads take jobs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir

INT, I32, I16, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
VECTORS = 2  # of destinations, in a tile
LINE = 16  # numbers in a line of the cache
BLOCK = 64  # coordinates
DEEPEST = 256  # d_key: a tile's queries lie on the stack
# In bits. Smaller weights are far below float32's resolution of a row, and would make subnormal
# products, which processors compute slowly. They count as zero.
LEAST = -80
_BYTES = ir.IntType(8).as_pointer()
Value = Any


class Span(NamedTuple):
    start: Value
    size: Value


class Writer:
    # What the array holds, after two counters: numbers, and tensors with so many strides each.
    numbers: tuple[str, ...]
    tensors: ClassVar[dict[str, int]]

    def __init__(self, lanes: int) -> None:
        self.lanes, self.tile = lanes, VECTORS * lanes
        self.vector, self.integers = ir.VectorType(FLOAT, lanes), ir.VectorType(I32, lanes)
        self.module = ir.Module()
        self.fma = self.declare(f"fmuladd.v{lanes}f32", self.vector, *[self.vector] * 3)
        self.prefetch = self.declare("prefetch.p0i8", ir.VoidType(), _BYTES, I32, I32, I32)
        signature = ir.FunctionType(ir.VoidType(), [INT.as_pointer()])
        function = ir.Function(self.module, signature, "run")
        self.b = b = ir.IRBuilder(function.append_basic_block())
        (self.counter,) = function.args
        self.args, self.places, self.size = {}, {}, 2
        for name, axes in (dict.fromkeys(self.numbers, 0) | self.tensors).items():
            self.places[name] = self.size, axes
            for item in (name, *(f"{name}_{axis}" for axis in range(axes))):
                self.args[item] = b.load(b.gep(self.counter, [INT(self.size)]))
                self.size += 1

    def thread(self) -> Value:
        """Give a number that no other thread has."""
        return self.b.atomic_rmw("add", self.b.gep(self.counter, [INT(1)]), INT(1), "monotonic")

    @contextmanager
    def jobs(self, count: Value) -> Iterator[Value]:
        """Run the rest of the function for each job that no other thread has taken."""
        b, take = self.b, self.b.append_basic_block()
        b.branch(take)
        b.position_at_end(take)
        job = b.atomic_rmw("add", self.counter, INT(1), "monotonic")
        with b.if_then(b.icmp_signed("<", job, count)):
            yield job
            b.branch(take)
        b.ret_void()

    @contextmanager
    def loop(
        self, stop: Value, step: int | Value = 1, start: Value = None, carried: Any = ()
    ) -> Iterator[list[Value]]:
        """Write `for index in range(start, stop, step)`, with values that `carry` hands to the next
        turn.

        Afterwards, `left` has what the last turn carried.
        """
        b = self.b
        before, head = b.block, b.append_basic_block()
        b.branch(head)
        b.position_at_end(head)
        initial = [INT(0) if start is None else start, *carried]
        variables = [b.phi(value.type) for value in initial]
        with b.if_then(b.icmp_signed("<", variables[0], stop)):
            yield list(variables)
            step = INT(step) if isinstance(step, int) else step
            following = [b.add(variables[0], step), *(self.carried if carried else ())]
            for variable, first, then in zip(variables, initial, following, strict=True):
                variable.add_incoming(first, before)
                variable.add_incoming(then, b.block)
            b.branch(head)
        self.left = variables[1:]

    def carry(self, values: list[Value]) -> None:
        self.carried = values

    def declare(self, name: str, result: Any, *arguments: Any) -> Value:
        return ir.Function(self.module, ir.FunctionType(result, arguments), f"llvm.{name}")

    def address(self, tensor: str, *indices: Value, of: Any = FLOAT) -> Value:
        pointer = self.b.inttoptr(self.args[tensor], of.as_pointer())
        for axis, index in enumerate(indices):
            pointer = self.b.gep(pointer, [self.b.mul(index, self.args[f"{tensor}_{axis}"])])
        return pointer

    def at(self, pointer: Value, *steps: tuple[Value, int]) -> Value:
        """Give an address some steps on. Each step is an index and its stride."""
        for index, stride in steps:
            pointer = self.b.gep(pointer, [self.b.mul(index, INT(stride))])
        return pointer

    def dests(self, top: Value, v: Value) -> list[Value]:
        """Give the destinations in a tile's vector. A tile that overhangs repeats the last."""
        b = self.b
        first, last = b.add(top, b.mul(v, INT(self.lanes))), b.sub(self.args["dests"], INT(1))
        return [self.minimum(b.add(first, INT(k)), last) for k in range(self.lanes)]

    def gathered(self, pointers: Iterable[Value]) -> Value:
        """Give a vector with each one's number in its lane."""
        vector = self.vector(ir.Undefined)
        for k, pointer in enumerate(pointers):
            vector = self.b.insert_element(vector, self.b.load(pointer), I32(k))
        return vector

    def add_products(
        self, sums: list[Value], pointers: Iterable[Value], vectors: list[Value]
    ) -> list[Value]:
        """Write one step of a matrix product: each pointer's number times each vector, in that
        order.
        """
        numbers = (self.splat(self.b.load(pointer)) for pointer in pointers)
        pairs = ((vector, number) for number in numbers for vector in vectors)
        return [self.b.call(self.fma, [*pair, old]) for pair, old in zip(pairs, sums, strict=True)]

    def widened(self, pointer: Value) -> Value:
        """Give a vector of float32, from that or from bfloat16, which is its upper half."""
        if pointer.type.pointee == FLOAT:
            return self.load(pointer)
        b, halves = self.b, ir.VectorType(I16, self.lanes).as_pointer()
        bits = b.zext(b.load(b.bitcast(pointer, halves), align=2), self.integers)
        return b.bitcast(b.shl(bits, self.integers([16] * self.lanes)), self.vector)

    def load(self, pointer: Value) -> Value:
        return self.b.load(self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def store(self, vector: Value, pointer: Value) -> None:
        self.b.store(vector, self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def fetch(self, pointer: Value, level: int = 1) -> None:
        """Prefetch into a level of the cache. Any address will do."""
        self.b.call(
            self.prefetch, [self.b.bitcast(pointer, _BYTES), I32(0), I32(4 - level), I32(1)]
        )

    def has_any(self, vector: Value) -> Value:
        """Tell whether a lane of these integers is not zero."""
        b, mask = self.b, ir.IntType(vector.type.count)
        flags = b.icmp_unsigned("!=", vector, vector.type(None))
        return b.icmp_unsigned("!=", b.bitcast(flags, mask), mask(0))

    def bits(self, vector: Value) -> Value:
        return self.b.bitcast(vector, self.integers)

    def splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(self.b.insert_element(empty, scalar, I32(0)), empty, [0] * self.lanes)

    def transposed(self, rows: list[Value]) -> list[Value]:
        """Transpose vectors by interleaving the two halves, once for each bit of the index."""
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

    def count(self, total: Value, size: Value) -> Value:
        return self.b.udiv(self.b.add(total, self.b.sub(size, INT(1))), size)

    def span(self, start: Value, size: Value, stop: Value) -> Span:
        return Span(start, self.minimum(size, self.b.sub(stop, start)))

    def minimum(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)
