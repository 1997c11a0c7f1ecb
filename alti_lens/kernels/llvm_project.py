"""`value @ W_O` for each head, in LLVM's vector instructions.

Each product is only `d_head` deep, so BLAS spends longer on arranging its factors than on them.
Here a job copies one head's panel of a few vectors' width, and runs all tokens past it.
"""

from itertools import product

from .llvm_writer import INT, Value, Writer

DEEPEST = 256  # d_head: the panel lies on the stack
_TOKENS = 4


class Project(Writer):
    arguments = (
        *("tokens", "heads", "share", "depth", "width"),
        *("value", "value_0", "value_1"),  # as [token, group, d_head]
        *("weight", "weight_0", "weight_1", "weight_2"),
        *("sent", "sent_0", "sent_1"),  # as [head, token, d_model]
    )

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        b, self.vectors = self.b, lanes // 4  # The sums fill half of the registers.
        self.panel, size = b.alloca(self.vector, DEEPEST * self.vectors), lanes * self.vectors
        panels = self.count(self.args["width"], size)
        with self.jobs(b.mul(panels, self.args["heads"])) as job:
            head, left = b.udiv(job, panels), b.mul(b.urem(job, panels), INT(size))
            # A panel that overhangs repeats its last vector, and so does a last run of tokens.
            last = b.sub(self.args["width"], INT(lanes))
            columns = [self.minimum(b.add(left, INT(k)), last) for k in range(0, size, lanes)]
            self.copy_panel(head, columns)
            with self.loop(self.args["tokens"], _TOKENS) as (first,):
                last = b.sub(self.args["tokens"], INT(1))
                tokens = [self.minimum(b.add(first, INT(k)), last) for k in range(_TOKENS)]
                self.multiply(head, tokens, columns)

    def copy_panel(self, head: Value, columns: list[Value]) -> None:
        b = self.b
        with b.if_else(b.icmp_signed("==", self.args["weight_2"], INT(1))) as (rows, transposed):
            with rows, self.loop(self.args["depth"]) as (e,):
                for v, column in enumerate(columns):
                    b.store(self.load(self.address("weight", head, e, column)), self.slot(e, v))
            with transposed, self.loop(self.args["depth"], self.lanes) as (e,):
                for v, column in enumerate(columns):
                    starts = (b.add(column, INT(k)) for k in range(self.lanes))
                    square = [self.load(self.address("weight", head, e, d)) for d in starts]
                    for k, row in enumerate(self.transposed(square)):
                        b.store(row, self.slot(b.add(e, INT(k)), v))

    def multiply(self, head: Value, tokens: list[Value], columns: list[Value]) -> None:
        b = self.b
        starts = [self.address("value", j, b.udiv(head, self.args["share"])) for j in tokens]
        zeros = [self.vector(None)] * (len(tokens) * len(columns))
        with self.loop(self.args["depth"], carried=zeros) as (e, *sums):
            weights = [b.load(self.slot(e, v)) for v in range(len(columns))]
            values = [self.splat(b.load(b.gep(start, [e]))) for start in starts]
            terms = zip(product(values, weights), sums, strict=True)
            self.carry([b.call(self.fma, [*factors, total]) for factors, total in terms])
        for (j, column), total in zip(product(tokens, columns), self.left, strict=True):
            self.store(total, b.gep(self.address("sent", head, j), [column]))

    def slot(self, e: Value, vector: int) -> Value:
        return self.b.gep(self.panel, [self.b.add(self.b.mul(e, INT(self.vectors)), INT(vector))])
