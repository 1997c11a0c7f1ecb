"""Write dot products and softmax weights in registers, with a tile's positions in the lanes."""

import math
from collections.abc import Callable

from .writer import INT, LEAST, VECTORS, Value, Writer

# Adding this to a float32 leaves the nearest whole number's exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1)]


class Lanes(Writer):
    """Writes the pieces of an attention's scores and weights."""

    @property
    def run_length(self) -> int:
        """The number of positions to multiply with a tile. Their sums fill half the registers."""
        return self.lanes // 2

    def stack_buffer(self, numbers: int) -> Value:
        """Reserve `numbers` floats on the stack for each position of a tile.

        The reservation goes in the function's first block, so that all jobs share it.
        """
        with self.b.goto_entry_block():
            return self.b.alloca(self.vector, numbers * VECTORS)

    def lay_out(self, buffer: Value, rows: Callable[[Value], list[Value]], depth: Value) -> None:
        """Transpose a tile into `buffer`, so that each position is a lane.

        `rows(v)` returns a pointer to the numbers of each position in the tile's vector `v`.
        """
        b = self.b
        with self.loop(INT(VECTORS)) as (v,):
            starts = rows(v)
            with self.loop(depth, self.lanes) as (e,):
                for k, vector in enumerate(
                    self.transposed([self.load(b.gep(p, [e])) for p in starts])
                ):
                    b.store(vector, self.at(buffer, (b.add(e, INT(k)), VECTORS), (v, 1)))

    def run_of(self, first: Value, stop: Value) -> list[Value]:
        """Return `run_length` positions from `first`. Past `stop`, the last one repeats."""
        last = self.b.sub(stop, INT(1))
        return [self.minimum(self.b.add(first, INT(k)), last) for k in range(self.run_length)]

    def products(self, buffer: Value, starts: list[Value], depth: Value) -> list[Value]:
        """Return the dot products of the row at each of `starts` with each vector of the tile."""
        b, zeros = self.b, [self.vector(None)] * (len(starts) * VECTORS)
        with self.loop(depth, carried=zeros) as (e, *sums):
            rows = [b.load(self.at(buffer, (e, VECTORS), (INT(v), 1))) for v in range(VECTORS)]
            self.carry(self.add_products(sums, (b.gep(start, [e]) for start in starts), rows))
        return self.loop_results

    def exp2(self, bits: Value) -> Value:
        """Return `2**bits`: a power of two for the nearest integer, times a Taylor series."""
        b = self.b

        def constant(number: float) -> Value:
            return self.vector([number] * self.lanes)

        rounded = b.fadd(bits, constant(_ROUNDER))
        fraction, series = b.fsub(bits, b.fsub(rounded, constant(_ROUNDER))), constant(_SERIES[0])
        for factor in _SERIES[1:]:
            series = b.call(self.fma, [series, fraction, constant(factor)])
        is_tiny = b.fcmp_ordered("<", bits, constant(LEAST))
        power_of_two = b.bitcast(
            b.shl(self.bits(rounded), self.integers([23] * self.lanes)), self.vector
        )
        return b.fmul(series, b.select(is_tiny, self.vector(None), power_of_two))
