"""A block of a pattern from its queries, keys and totals, in the layout that `Reduce` reads."""

from itertools import product
from typing import ClassVar

from .scores import Scores
from .writer import I32, INT, LINE, VECTORS, Value


class Weigh(Scores):
    numbers = (
        *Scores.numbers,
        "causal",  # whether sources after a whole tile are never read
        "shift",  # Destination i sees source j if j + shift <= i.
    )
    tensors: ClassVar = Scores.tensors | {"pattern": 3}

    def job(self, row: Value, head: Value, tile: Value) -> None:
        b, args, top = self.b, self.args, self.b.mul(tile, INT(self.tile))
        seen = self.minimum(args["sources"], b.add(top, INT(self.tile)))
        stop = b.select(b.icmp_unsigned("!=", args["causal"], INT(0)), seen, args["sources"])
        with self.loop(stop, self.at_once) as (first,):
            sources = self.run_of(first, stop)
            starts = [
                self.at(self.address("pattern", row, tile, j), (head, self.tile)) for j in sources
            ]
            for start, line in product(starts, range(0, self.tile, LINE)):
                self.fetch(b.gep(start, [INT(line)]))  # A store would wait for it.
            weights = self.weights(row, head, sources)
            for j, start in zip(sources, starts, strict=True):
                for v in range(VECTORS):
                    weight = next(weights)
                    weight = b.select(self.sees(top, v, j), weight, self.vector(None))
                    self.store(weight, b.gep(start, [INT(v * self.lanes)]))

    def sees(self, top: Value, v: int, j: Value) -> Value:
        b, lanes = self.b, self.integers(list(range(v * self.lanes, (v + 1) * self.lanes)))
        lowest, end = (
            self.splat(b.trunc(b.sub(i, top), I32))
            for i in (b.add(j, self.args["shift"]), self.args["dests"])
        )
        return b.and_(b.icmp_signed(">=", lanes, lowest), b.icmp_signed("<", lanes, end))
