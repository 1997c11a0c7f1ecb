"""Attention weights in registers, for a tile of destinations and a few sources.

Scores never reach memory: `2 ** (scale * q @ k.T - total)` is made where it is used.
"""

import struct
from collections.abc import Iterator
from typing import ClassVar

from .lanes import Lanes
from .writer import DEEPEST, FLOAT, I32, INT, VECTORS, Value


def as_number(scale: float) -> int:
    """The bits of a float32, since a kernel's arguments are integers."""
    return struct.unpack("i", struct.pack("f", scale))[0]


class Scores(Lanes):
    numbers: tuple[str, ...] = ("batch", "heads", "share", "depth", "dests", "sources", "scale")
    tensors: ClassVar = {"query": 3, "key": 3, "totals": 3}

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        b, args = self.b, self.args
        self.queries, self.totals = self.room(DEEPEST), self.room(1)
        self.scale = self.splat(b.bitcast(b.trunc(args["scale"], I32), FLOAT))
        tiles = self.count(args["dests"], INT(self.tile))
        with self.jobs(b.mul(b.mul(tiles, args["heads"]), args["batch"])) as job:
            head, tile = b.udiv(job, tiles), b.urem(job, tiles)
            row, head = b.udiv(head, args["heads"]), b.urem(head, args["heads"])
            top = b.mul(tile, INT(self.tile))
            self.lay_out_dests(self.queries, "query", row, head, top, args["depth"])
            with self.loop(INT(VECTORS)) as (v,):
                totals = (self.address("totals", row, head, i) for i in self.dests(top, v))
                b.store(b.fneg(self.gathered(totals)), b.gep(self.totals, [v]))
            self.job(row, head, tile)

    def job(self, row: Value, head: Value, tile: Value) -> None:
        raise NotImplementedError

    def lay_out_dests(
        self, room: Value, tensor: str, row: Value, head: Value, top: Value, depth: Value
    ) -> None:
        self.lay_out(
            room, lambda v: [self.address(tensor, row, head, i) for i in self.dests(top, v)], depth
        )

    def weights(self, row: Value, head: Value, sources: list[Value]) -> Iterator[Value]:
        """In the order of `products`, with no mask. Each is written only once it is asked for."""
        b, group = self.b, self.b.udiv(head, self.args["share"])
        keys = [self.address("key", row, group, j) for j in sources]
        for k, score in enumerate(self.products(self.queries, keys, self.args["depth"])):
            total = b.load(b.gep(self.totals, [INT(k % VECTORS)]))
            yield self.power(b.call(self.fma, [score, self.scale, total]))
