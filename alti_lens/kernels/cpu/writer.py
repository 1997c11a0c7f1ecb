"""Helpers that write the LLVM code of the CPU kernels.

The methods of a `Writer` compute nothing themselves: they emit instructions, and a `Value` stands
for an instruction's result. The emitted function takes one array of integers, which holds all
sizes, addresses and strides. Every thread calls it, and takes jobs until none is left.

A vector is a SIMD register, and a lane is one float in it. A tile is `VECTORS` vectors of
positions. `b` is llvmlite's instruction builder, and `b.gep` adds an offset to a pointer.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, TypeAlias

from llvmlite import ir

INT, I32, I16, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
VECTORS = 2  # The number of vectors in a tile.
LINE = 16  # The number of floats in a cache line.
BLOCK = 64  # The number of coordinates of d_model that are handled at once.
DEEPEST = 256  # The widest head for which a tile's keys and values are kept on the stack.
# Weights under `2**LEAST` count as zero. They are far below float32's resolution of a row, and
# would make subnormal products, which processors compute slowly.
LEAST = -80
_BYTES = ir.IntType(8).as_pointer()
Value: TypeAlias = ir.Value


class Span(NamedTuple):
    """A run of indices."""

    start: Value
    size: Value


class Writer:
    """Writes one LLVM function, `run`. A subclass names its arguments and writes its body."""

    # The array holds two counters, then these numbers, then each tensor's address and strides.
    numbers: tuple[str, ...]
    tensors: ClassVar[dict[str, int]]  # The number of strides that are passed for each.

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
        """Return a number, counted from 0, that no other thread has."""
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
        self,
        stop: Value,
        step: int | Value = 1,
        start: Value | None = None,
        carried: Sequence[Value] = (),
    ) -> Iterator[list[Value]]:
        """Write `for index in range(start, stop, step)`, and yield `[index, *carried]`.

        `carried` has the first values of the variables that change in the loop. The body passes
        their next values to `carry`. After the loop, `loop_results` has their last values.
        """
        b = self.b
        before, head = b.block, b.append_basic_block()
        b.branch(head)
        b.position_at_end(head)
        if start is None:
            start = INT(0)
        if isinstance(step, int):
            step = INT(step)
        initial = [start, *carried]
        variables = [b.phi(value.type) for value in initial]
        with b.if_then(b.icmp_signed("<", variables[0], stop)):
            yield list(variables)
            following = [b.add(variables[0], step)]
            if carried:
                following += self.carried
            for variable, first, then in zip(variables, initial, following, strict=True):
                variable.add_incoming(first, before)
                variable.add_incoming(then, b.block)
            b.branch(head)
        self.loop_results = variables[1:]

    def carry(self, values: list[Value]) -> None:
        """Set the values that the current loop's next iteration starts with."""
        self.carried = values

    def declare(self, name: str, result: ir.Type, *arguments: ir.Type) -> Value:
        """Declare an LLVM intrinsic, and return it."""
        return ir.Function(self.module, ir.FunctionType(result, arguments), f"llvm.{name}")

    def address(self, tensor: str, *indices: Value, of: ir.Type = FLOAT) -> Value:
        """Return a pointer into a tensor argument. `of` is the type of its elements."""
        pointer = self.b.inttoptr(self.args[tensor], of.as_pointer())
        for axis, index in enumerate(indices):
            pointer = self.b.gep(pointer, [self.b.mul(index, self.args[f"{tensor}_{axis}"])])
        return pointer

    def at(self, pointer: Value, *steps: tuple[Value, int]) -> Value:
        """Return a pointer moved by some steps. Each step is an index and its stride."""
        for index, stride in steps:
            pointer = self.b.gep(pointer, [self.b.mul(index, INT(stride))])
        return pointer

    def dests(self, top: Value, v: Value) -> list[Value]:
        """Return the destinations in a tile's vector `v`. Past the end, the last one repeats."""
        b = self.b
        first, last = b.add(top, b.mul(v, INT(self.lanes))), b.sub(self.args["dests"], INT(1))
        return [self.minimum(b.add(first, INT(k)), last) for k in range(self.lanes)]

    def gathered(self, pointers: Iterable[Value]) -> Value:
        """Return a vector with the number at each pointer in one lane."""
        vector = self.vector(ir.Undefined)
        for k, pointer in enumerate(pointers):
            vector = self.b.insert_element(vector, self.b.load(pointer), I32(k))
        return vector

    def add_products(
        self, sums: list[Value], pointers: Iterable[Value], vectors: list[Value]
    ) -> list[Value]:
        """Return `sums` plus each pointer's number times each vector, ordered by pointer.

        This is one step of a matrix product.
        """
        numbers = (self.splat(self.b.load(pointer)) for pointer in pointers)
        pairs = ((vector, number) for number in numbers for vector in vectors)
        return [self.b.call(self.fma, [*pair, old]) for pair, old in zip(pairs, sums, strict=True)]

    def widened(self, pointer: Value) -> Value:
        """Load a vector as float32, from float32 or from bfloat16, which is its upper half."""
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
        """Prefetch into a level of the cache. The address need not be valid."""
        self.b.call(
            self.prefetch, [self.b.bitcast(pointer, _BYTES), I32(0), I32(4 - level), I32(1)]
        )

    def has_any(self, vector: Value) -> Value:
        """Tell whether a lane of these integers is not zero."""
        b, mask = self.b, ir.IntType(vector.type.count)
        flags = b.icmp_unsigned("!=", vector, vector.type(None))
        return b.icmp_unsigned("!=", b.bitcast(flags, mask), mask(0))

    def bits(self, vector: Value) -> Value:
        """Reinterpret a vector of floats as integers."""
        return self.b.bitcast(vector, self.integers)

    def splat(self, scalar: Value) -> Value:
        """Return a vector with this number in every lane."""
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

    def ceil_div(self, total: Value, size: Value) -> Value:
        return self.b.udiv(self.b.add(total, self.b.sub(size, INT(1))), size)

    def span(self, start: Value, size: Value, stop: Value) -> Span:
        """Return the run of `size` indices from `start`, cut off at `stop`."""
        return Span(start, self.minimum(size, self.b.sub(stop, start)))

    def minimum(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)
