"""A block of a pattern from its queries, keys and totals, in the layout that `Reduce` reads.

Scores never reach memory: `2 ** (scale * q @ k.T - total)` is made in registers.
"""

import math
from itertools import product
from typing import ClassVar

from .llvm_writer import DEEPEST, FLOAT, I32, INT, LEAST, LINE, VECTORS, Value, Writer

# Adding it leaves the nearest whole number's exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(7, -1, -1)]


class Weigh(Writer):
    numbers = (
        *("batch", "heads", "share", "depth", "dests", "sources"),
        "scale",  # the bits of a float32
        "causal",  # whether sources after a whole tile are never read
        "shift",  # Destination i sees source j if j + shift <= i.
    )
    tensors: ClassVar = {"query": 3, "key": 3, "totals": 3, "pattern": 3}

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        b, args = self.b, self.args
        self.queries, self.totals = (
            b.alloca(self.vector, DEEPEST * VECTORS),
            b.alloca(self.vector, VECTORS),
        )
        self.scale = self.splat(b.bitcast(b.trunc(args["scale"], I32), FLOAT))
        tiles = self.count(args["dests"], INT(self.tile))
        with self.jobs(b.mul(b.mul(tiles, args["heads"]), args["batch"])) as job:
            head, tile = b.udiv(job, tiles), b.urem(job, tiles)
            self.job(b.udiv(head, args["heads"]), b.urem(head, args["heads"]), tile)

    def job(self, row: Value, head: Value, tile: Value) -> None:
        b, args, top = self.b, self.args, self.b.mul(tile, INT(self.tile))
        self.lay_out(row, head, top)
        seen = self.minimum(args["sources"], b.add(top, INT(self.tile)))
        stop = b.select(b.icmp_unsigned("!=", args["causal"], INT(0)), seen, args["sources"])
        last, group = b.sub(stop, INT(1)), b.udiv(head, args["share"])
        with self.loop(stop, self.lanes // 2) as (first,):
            sources = [self.minimum(b.add(first, INT(k)), last) for k in range(self.lanes // 2)]
            starts = [
                self.at(self.address("pattern", row, tile, j), (head, self.tile)) for j in sources
            ]
            for start, line in product(starts, range(0, self.tile, LINE)):
                self.fetch(b.gep(start, [INT(line)]))  # A store would wait for it.
            scores = iter(self.scores([self.address("key", row, group, j) for j in sources]))
            for j, start in zip(sources, starts, strict=True):
                for v in range(VECTORS):
                    total = b.load(b.gep(self.totals, [INT(v)]))
                    weight = self.power(b.call(self.fma, [next(scores), self.scale, total]))
                    weight = b.select(self.sees(top, v, j), weight, self.vector(None))
                    self.store(weight, b.gep(start, [INT(v * self.lanes)]))

    def lay_out(self, row: Value, head: Value, top: Value) -> None:
        """With a destination in each lane."""
        b = self.b
        with self.loop(INT(VECTORS)) as (v,):
            dests = self.dests(top, v)
            totals = self.gathered(self.address("totals", row, head, i) for i in dests)
            b.store(b.fneg(totals), b.gep(self.totals, [v]))
            starts = [self.address("query", row, head, i) for i in dests]
            with self.loop(self.args["depth"], self.lanes) as (e,):
                for k, u in enumerate(self.transposed([self.load(b.gep(p, [e])) for p in starts])):
                    b.store(u, self.at(self.queries, (b.add(e, INT(k)), VECTORS), (v, 1)))

    def scores(self, keys: list[Value]) -> list[Value]:
        b, zeros = self.b, [self.vector(None)] * (len(keys) * VECTORS)
        with self.loop(self.args["depth"], carried=zeros) as (e, *sums):
            queries = [
                b.load(self.at(self.queries, (e, VECTORS), (INT(v), 1))) for v in range(VECTORS)
            ]
            self.carry(self.add_products(sums, (b.gep(key, [e]) for key in keys), queries))
        return self.left

    def sees(self, top: Value, v: int, j: Value) -> Value:
        b, lanes = self.b, self.integers(list(range(v * self.lanes, (v + 1) * self.lanes)))
        lowest, end = (
            self.splat(b.trunc(b.sub(i, top), I32))
            for i in (b.add(j, self.args["shift"]), self.args["dests"])
        )
        return b.and_(b.icmp_signed(">=", lanes, lowest), b.icmp_signed("<", lanes, end))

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
