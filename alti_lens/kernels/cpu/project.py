"""Write `value @ W_O` for each head, for a run of tokens and a block of coordinates.

Each product is only `d_head` deep, so BLAS spends longer on arranging the factors than on
multiplying them. Here a panel of one head's `W_O`, a few vectors wide, is copied once, and all
tokens are multiplied with it.
"""

from itertools import product
from typing import ClassVar

from .writer import BLOCK, FLOAT, I16, INT, LINE, Span, Value, Writer


class Project(Writer):
    """Writes code that leaves `sent = value @ W_O` in this thread's row of the tensor `room`.

    `sent` has the shape [token, head, BLOCK].
    """

    numbers: tuple[str, ...] = ("share", "depth")  # The heads in a group, and d_head.
    # `value` is [batch, src, group, d_head].
    tensors: ClassVar = {"room": 1, "value": 3, "weight": 3}

    def __init__(self, lanes: int, heads: int, bfloat16: bool) -> None:
        super().__init__(lanes)
        self.heads, self.bfloat16 = heads, bfloat16
        # The vectors and tokens at once. Eight sums would not keep AVX2's multipliers busy.
        self.vectors, self.tokens = (4, 4) if lanes == 16 else (2, 6)
        self.worker = self.thread()
        self.panel = self.address("room", self.worker)
        self.sent = self.b.gep(self.panel, [self.b.mul(self.args["depth"], INT(BLOCK))])

    def project(self, rows: Span, sources: Span, block: Span) -> None:
        """Fill `sent` for these rows of the batch, sources and coordinates."""
        b, width = self.b, self.lanes * self.vectors
        tokens = b.mul(rows.size, sources.size)
        with self.loop(INT(self.heads)) as (head,), self.loop(block.size, width) as (left,):
            # A panel that overhangs repeats its last vector, and so does a last run of tokens.
            last = b.sub(block.size, INT(self.lanes))
            columns = [self.minimum(b.add(left, INT(k)), last) for k in range(0, width, self.lanes)]
            self.copy_panel(head, [b.add(block.start, column) for column in columns])
            group = b.udiv(head, self.args["share"])
            values = self.address("value", rows.start, sources.start, group)
            following = self.weight(b.add(head, INT(1)), INT(0), block.start)
            with self.loop(tokens, self.tokens) as (top,):
                last = b.sub(tokens, INT(1))
                run = [self.minimum(b.add(top, INT(k)), last) for k in range(self.tokens)]
                line = b.urem(b.mul(b.udiv(top, INT(self.tokens)), INT(LINE)), INT(BLOCK))
                starts = [self.value_of(values, k, sources.size) for k in run]
                sums = self.multiply(starts, b.gep(following, [line]))
                for (k, column), total in zip(product(run, columns), sums, strict=True):
                    self.store(total, self.at(self.sent_by(k), (head, BLOCK), (column, 1)))

    def value_of(self, values: Value, token: Value, sources: Value) -> Value:
        """Return a pointer to a token's value. Tokens are counted through rows of `sources`."""
        b = self.b
        row = b.gep(values, [b.mul(b.udiv(token, sources), self.args["value_0"])])
        return b.gep(row, [b.mul(b.urem(token, sources), self.args["value_1"])])

    def sent_by(self, token: Value) -> Value:
        """Return a pointer to a token's part of `sent`."""
        return self.at(self.sent, (token, self.heads * BLOCK))

    def copy_panel(self, head: Value, columns: list[Value]) -> None:
        """Copy these columns of a head's `W_O` into the panel. `W_O` may be stored transposed."""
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

    def multiply(self, starts: list[Value], ahead: Value) -> list[Value]:
        """Return the tokens' values times the panel, and prefetch the next head's weights."""
        b = self.b
        # One of the two strides is 1, so this is the other.
        stride = b.sub(b.add(self.args["weight_1"], self.args["weight_2"]), INT(1))
        zeros = [self.vector(None)] * (len(starts) * self.vectors)
        with self.loop(self.args["depth"], carried=zeros) as (e, *sums):
            self.fetch(b.gep(ahead, [b.mul(e, stride)]), level=2)
            weights = [self.load(self.slot(e, v)) for v in range(self.vectors)]
            self.carry(self.add_products(sums, (b.gep(start, [e]) for start in starts), weights))
        return self.loop_results

    def weight(self, *indices: Value) -> Value:
        """Return a pointer into `W_O`."""
        return self.address("weight", *indices, of=I16 if self.bfloat16 else FLOAT)

    def slot(self, e: Value, vector: int) -> Value:
        """Return a pointer to a vector in row `e` of the panel."""
        return self.at(self.panel, (e, self.vectors * self.lanes), (INT(vector), self.lanes))
