"""`value @ W_O` for each head, for a run of sources and a block of coordinates.

Each product is only `d_head` deep, so BLAS spends longer on arranging its factors than on them.
Here one head's panel of a few vectors' width is copied, and all sources run past it.
"""

from itertools import product
from typing import ClassVar

from .llvm_writer import BLOCK, INT, LINE, Value, Writer

_SOURCES = 4


class Project(Writer):
    """Leaves `sent`, as [src, head, BLOCK], in this thread's row of `room`."""

    numbers: tuple[str, ...] = ("share", "depth")
    # `value` is [batch, src, group, d_head].
    tensors: ClassVar = {"room": 1, "value": 3, "weight": 3}

    def __init__(self, lanes: int, heads: int, bfloat16: bool) -> None:
        super().__init__(lanes)
        self.heads, self.bfloat16 = heads, bfloat16
        self.vectors = lanes // 4  # The sums fill half of the registers.
        self.panel = self.address("room", self.thread())
        self.sent = self.b.gep(self.panel, [self.b.mul(self.args["depth"], INT(BLOCK))])

    def project(self, row: Value, first: Value, count: Value, start: Value, size: Value) -> None:
        b, span = self.b, self.lanes * self.vectors
        with self.loop(INT(self.heads)) as (head,), self.loop(size, span) as (left,):
            # A panel that overhangs repeats its last vector, and so does a last run of sources.
            last = b.sub(size, INT(self.lanes))
            columns = [self.minimum(b.add(left, INT(k)), last) for k in range(0, span, self.lanes)]
            self.copy_panel(head, [b.add(start, column) for column in columns])
            values = self.address("value", row, first, b.udiv(head, self.args["share"]))
            with self.loop(count, _SOURCES) as (top,):
                last = b.sub(count, INT(1))
                sources = [self.minimum(b.add(top, INT(k)), last) for k in range(_SOURCES)]
                line = b.urem(b.mul(top, INT(LINE // _SOURCES)), INT(BLOCK))
                ahead = b.gep(self.weight(b.add(head, INT(1)), INT(0), start), [line])
                sums = self.multiply(values, sources, ahead)
                for (j, column), total in zip(product(sources, columns), sums, strict=True):
                    self.store(
                        total,
                        self.at(self.sent, (j, self.heads * BLOCK), (head, BLOCK), (column, 1)),
                    )

    def copy_panel(self, head: Value, columns: list[Value]) -> None:
        b = self.b
        with b.if_else(b.icmp_signed("==", self.args["weight_2"], INT(1))) as (rows, transposed):
            with rows, self.loop(self.args["depth"]) as (e,):
                for v, column in enumerate(columns):
                    self.store(self.widened(self.weight(head, e, column)), self.slot(e, v))
            with transposed, self.loop(self.args["depth"], self.lanes) as (e,):
                for v, column in enumerate(columns):
                    starts = (b.add(column, INT(k)) for k in range(self.lanes))
                    square = [self.widened(self.weight(head, e, d)) for d in starts]
                    for k, row in enumerate(self.transposed(square)):
                        self.store(row, self.slot(b.add(e, INT(k)), v))

    def multiply(self, values: Value, sources: list[Value], ahead: Value) -> list[Value]:
        """Meanwhile, fetch a line of each row of the next head's panel."""
        b = self.b
        starts = [b.gep(values, [b.mul(j, self.args["value_1"])]) for j in sources]
        stride = b.sub(b.add(self.args["weight_1"], self.args["weight_2"]), INT(1))  # One is 1.
        zeros = [self.vector(None)] * (len(sources) * self.vectors)
        with self.loop(self.args["depth"], carried=zeros) as (e, *sums):
            self.fetch(b.gep(ahead, [b.mul(e, stride)]), level=2)
            weights = [self.load(self.slot(e, v)) for v in range(self.vectors)]
            factors = [self.splat(b.load(b.gep(start, [e]))) for start in starts]
            terms = zip(product(factors, weights), sums, strict=True)
            self.carry([b.call(self.fma, [*pair, total]) for pair, total in terms])
        return self.left

    def weight(self, *indices: Value) -> Value:
        return self.address("weight", *indices, bfloat16=self.bfloat16)

    def slot(self, e: Value, vector: int) -> Value:
        return self.at(self.panel, (e, self.vectors * self.lanes), (INT(vector), self.lanes))
