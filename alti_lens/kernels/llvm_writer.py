"""What the CPU kernels share: a function of one array of integers, whose threads take jobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

INT, I32, BIT, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(1), ir.FloatType()
_BYTES = ir.IntType(8).as_pointer()
Value = Any


class Writer:
    # What the array holds, after the jobs' counter. `name_k` is the stride of a tensor's axis k.
    arguments: Sequence[str]

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.vector, self.integers = ir.VectorType(FLOAT, lanes), ir.VectorType(I32, lanes)
        self.module = ir.Module()
        self.fma = self.declare(f"fmuladd.v{lanes}f32", self.vector, *[self.vector] * 3)
        self.prefetch = self.declare("prefetch.p0i8", ir.VoidType(), _BYTES, I32, I32, I32)
        signature = ir.FunctionType(ir.VoidType(), [INT.as_pointer()])
        function = ir.Function(self.module, signature, "run")
        self.b = b = ir.IRBuilder(function.append_basic_block())
        (self.counter,) = function.args
        self.args = {
            name: b.load(b.gep(self.counter, [INT(k)])) for k, name in enumerate(self.arguments, 1)
        }

    @contextmanager
    def jobs(self, count: Value) -> Iterator[Value]:
        """The rest of the function: for each job that no other thread has taken."""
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
        self, stop: Value, step: int = 1, start: Value = None, carried: Any = ()
    ) -> Iterator[list[Value]]:
        """`for index in range(start, stop, step)`, with values that `carry` hands to the next turn.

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
            following = [b.add(variables[0], INT(step)), *(self.carried if carried else ())]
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
        pointer = self.b.inttoptr(self.args[tensor], FLOAT.as_pointer())
        for axis, index in enumerate(indices):
            pointer = self.b.gep(pointer, [self.b.mul(index, self.args[f"{tensor}_{axis}"])])
        return pointer

    def load(self, pointer: Value) -> Value:
        return self.b.load(self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def store(self, vector: Value, pointer: Value) -> None:
        self.b.store(vector, self.b.bitcast(pointer, self.vector.as_pointer()), align=4)

    def fetch(self, pointer: Value) -> None:
        self.b.call(self.prefetch, [self.b.bitcast(pointer, _BYTES), I32(0), I32(2), I32(1)])

    def bits(self, vector: Value) -> Value:
        return self.b.bitcast(vector, self.integers)

    def splat(self, scalar: Value) -> Value:
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        return self.shuffle(self.b.insert_element(empty, scalar, I32(0)), empty, [0] * self.lanes)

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
        return self.b.udiv(self.b.add(total, INT(size - 1)), INT(size))

    def minimum(self, x: Value, y: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", x, y), x, y)
