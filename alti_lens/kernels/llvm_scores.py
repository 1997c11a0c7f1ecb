"""Attention weights in registers, for a tile of destinations and a few sources.

Scores never reach memory: `2 ** (scale * q @ k.T - total)` is made where it is used.
"""

import math
import struct
from collections.abc import Iterator
from typing import ClassVar

from .llvm_writer import DEEPEST, FLOAT, I32, INT, LEAST, VECTORS, Value, Writer

# Adding it leaves the nearest whole number's exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1)]


def as_number(scale: float) -> int:
    """The bits of a float32, since a kernel's arguments are integers."""
    return struct.unpack("i", struct.pack("f", scale))[0]


class Scores(Writer):
    numbers: tuple[str, ...] = ("batch", "heads", "share", "depth", "dests", "sources", "scale")
    tensors: ClassVar = {"query": 3, "key": 3, "totals": 3}

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        b, args = self.b, self.args
        self.at_once = lanes // 2  # Sources. Their sums fill half of the registers.
        self.queries, self.totals = self.room(DEEPEST), self.room(1)
        self.scale = self.splat(b.bitcast(b.trunc(args["scale"], I32), FLOAT))
        tiles = self.count(args["dests"], INT(self.tile))
        with self.jobs(b.mul(b.mul(tiles, args["heads"]), args["batch"])) as job:
            head, tile = b.udiv(job, tiles), b.urem(job, tiles)
            row, head = b.udiv(head, args["heads"]), b.urem(head, args["heads"])
            top = b.mul(tile, INT(self.tile))
            self.lay_out(self.queries, "query", row, head, top, args["depth"])
            with self.loop(INT(VECTORS)) as (v,):
                totals = (self.address("totals", row, head, i) for i in self.dests(top, v))
                b.store(b.fneg(self.gathered(totals)), b.gep(self.totals, [v]))
            self.job(row, head, tile)

    def job(self, row: Value, head: Value, tile: Value) -> None:
        raise NotImplementedError

    def room(self, numbers: int) -> Value:
        """For each destination. In the first block, or each job would take more of the stack."""
        with self.b.goto_entry_block():
            return self.b.alloca(self.vector, numbers * VECTORS)

    def lay_out(
        self, room: Value, tensor: str, row: Value, head: Value, top: Value, depth: Value
    ) -> None:
        """With a destination in each lane."""
        b = self.b
        with self.loop(INT(VECTORS)) as (v,):
            starts = [self.address(tensor, row, head, i) for i in self.dests(top, v)]
            with self.loop(depth, self.lanes) as (e,):
                for k, u in enumerate(self.transposed([self.load(b.gep(p, [e])) for p in starts])):
                    b.store(u, self.at(room, (b.add(e, INT(k)), VECTORS), (v, 1)))

    def run_of(self, first: Value, stop: Value) -> list[Value]:
        """Of sources. One that overhangs repeats the last."""
        last = self.b.sub(stop, INT(1))
        return [self.minimum(self.b.add(first, INT(k)), last) for k in range(self.at_once)]

    def products(self, room: Value, starts: list[Value], depth: Value) -> list[Value]:
        """Of each source's numbers with each of the tile's vectors, in that order."""
        b, zeros = self.b, [self.vector(None)] * (len(starts) * VECTORS)
        with self.loop(depth, carried=zeros) as (e, *sums):
            rows = [b.load(self.at(room, (e, VECTORS), (INT(v), 1))) for v in range(VECTORS)]
            self.carry(self.add_products(sums, (b.gep(start, [e]) for start in starts), rows))
        return self.left

    def weights(self, row: Value, head: Value, sources: list[Value]) -> Iterator[Value]:
        """In the order of `products`, with no mask. Each is written only once it is asked for."""
        b, group = self.b, self.b.udiv(head, self.args["share"])
        keys = [self.address("key", row, group, j) for j in sources]
        for k, score in enumerate(self.products(self.queries, keys, self.args["depth"])):
            total = b.load(b.gep(self.totals, [INT(k % VECTORS)]))
            yield self.power(b.call(self.fma, [score, self.scale, total]))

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
