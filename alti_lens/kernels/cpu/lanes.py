"""Products and softmax weights in registers, with a tile's positions in the lanes."""

import math
from collections.abc import Callable

from .writer import INT, LEAST, VECTORS, Value, Writer

# Adding it leaves the nearest whole number's exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1)]


class Lanes(Writer):
    @property
    def at_once(self) -> int:
        """Positions that meet a tile. Their sums fill half of the registers."""
        return self.lanes // 2

    def room(self, numbers: int) -> Value:
        """Reserve numbers for each lane of a tile, in the first block so that jobs share
        the stack.
        """
        with self.b.goto_entry_block():
            return self.b.alloca(self.vector, numbers * VECTORS)

    def lay_out(self, room: Value, rows: Callable[[Value], list[Value]], depth: Value) -> None:
        """Transpose a tile into the room.

        `rows(v)` are where the numbers of each lane of the tile's vector `v` start.
        """
        b = self.b
        with self.loop(INT(VECTORS)) as (v,):
            starts = rows(v)
            with self.loop(depth, self.lanes) as (e,):
                for k, u in enumerate(self.transposed([self.load(b.gep(p, [e])) for p in starts])):
                    b.store(u, self.at(room, (b.add(e, INT(k)), VECTORS), (v, 1)))

    def run_of(self, first: Value, stop: Value) -> list[Value]:
        """Give a run of positions. One that overhangs repeats the last."""
        last = self.b.sub(stop, INT(1))
        return [self.minimum(self.b.add(first, INT(k)), last) for k in range(self.at_once)]

    def products(self, room: Value, starts: list[Value], depth: Value) -> list[Value]:
        """Multiply each position's numbers with each of the tile's vectors, in that order."""
        b, zeros = self.b, [self.vector(None)] * (len(starts) * VECTORS)
        with self.loop(depth, carried=zeros) as (e, *sums):
            rows = [b.load(self.at(room, (e, VECTORS), (INT(v), 1))) for v in range(VECTORS)]
            self.carry(self.add_products(sums, (b.gep(start, [e]) for start in starts), rows))
        return self.left

    def power(self, bits: Value) -> Value:
        b = self.b

        def each(number: float) -> Value:
            return self.vector([number] * self.lanes)

        rounded = b.fadd(bits, each(_ROUNDER))
        rest, series = b.fsub(bits, b.fsub(rounded, each(_ROUNDER))), each(_SERIES[0])
        for factor in _SERIES[1:]:
            series = b.call(self.fma, [series, rest, each(factor)])
        is_tiny = b.fcmp_ordered("<", bits, each(LEAST))
        whole = b.bitcast(b.shl(self.bits(rounded), self.integers([23] * self.lanes)), self.vector)
        return b.fmul(series, b.select(is_tiny, self.vector(None), whole))
