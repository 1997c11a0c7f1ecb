"""Sum a pattern, and its product with `reads @ value.T`, over the sources of each owner.

Neither factor reaches memory, and what a mask hides from a whole tile is not made.
"""

import functools
from functools import reduce
from itertools import product
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from llvmlite import ir
from torch import Tensor
from torch.nn.functional import pad

from ...trace import Attention, Reads
from ..buffers import derived, scratch
from ..patterns import ComputedPattern
from .compiler import Compiled
from .inputs import LIKE, Plain, fits_the_stack, in_rows
from .scores import Scores
from .writer import DEEPEST, INT, VECTORS, Value

_BYTE = ir.IntType(8)


class SumByOwner(Scores):
    numbers = (*Scores.numbers, "d_head")
    # `reads` lies as `query` does, and `value` as `key`. `allowed` is [batch, src, dest] in bytes,
    # and the sums are [batch, head, owner, dest]. Those three hold whole tiles.
    tensors: ClassVar = Scores.tensors | {
        "reads": 3,
        "value": 3,
        "allowed": 2,
        "owners": 0,
        "weights": 3,
        "parts": 3,
    }

    def job(self, row: Value, head: Value, tile: Value) -> None:
        b, args, top = self.b, self.args, self.b.mul(tile, INT(self.tile))
        reads, made = self.room(DEEPEST), self.room(self.at_once)
        self.lay_out_dests(reads, "reads", row, head, top, args["d_head"])
        with self.loop(args["sources"], self.at_once) as (first,):
            sources = self.run_of(first, args["sources"])
            with b.if_then(self.sees_any(row, top, sources)):
                pairs = product(sources, range(VECTORS))
                for k, weight in enumerate(self.weights(row, head, sources)):
                    is_seen = self.sees(row, top, *next(pairs))
                    b.store(b.select(is_seen, weight, self.vector(None)), b.gep(made, [INT(k)]))
                group = b.udiv(head, args["share"])
                values = [self.address("value", row, group, j) for j in sources]
                sent = self.products(reads, values, args["d_head"])
                for k, j in enumerate(sources):
                    with b.if_then(b.icmp_signed("<", b.add(first, INT(k)), args["sources"])):
                        for v in range(VECTORS):
                            weight = b.load(b.gep(made, [INT(k * VECTORS + v)]))
                            place = row, head, j, b.add(top, INT(v * self.lanes))
                            self.add_to("weights", weight, *place)
                            self.add_to("parts", b.fmul(weight, sent[k * VECTORS + v]), *place)

    def add_to(self, sums: str, u: Value, row: Value, head: Value, j: Value, i: Value) -> None:
        b = self.b
        owner = b.load(b.gep(self.address("owners", of=INT), [j]))
        place = b.gep(self.address(sums, row, head, owner), [i])
        self.store(b.fadd(self.load(place), u), place)

    def sees(self, row: Value, top: Value, j: Value, v: int) -> Value:
        flags = self.flags(row, self.b.add(top, INT(v * self.lanes)), j, self.lanes)
        return self.b.icmp_unsigned("!=", flags, flags.type(None))

    def sees_any(self, row: Value, top: Value, sources: list[Value]) -> Value:
        flags = (self.flags(row, top, j, self.tile) for j in sources)
        return self.has_any(reduce(self.b.or_, flags))

    def flags(self, row: Value, i: Value, j: Value, count: int) -> Value:
        b, flags = self.b, self.b.gep(self.address("allowed", row, j, of=_BYTE), [i])
        return b.load(b.bitcast(flags, ir.VectorType(_BYTE, count).as_pointer()), align=1)


class OwnerKernel:
    def __init__(self, cpu: str | None = None) -> None:
        self._sum = Compiled(SumByOwner, cpu)

    def __call__(
        self,
        attention: Attention,
        reads: Reads,
        owners: Int[Tensor, " src"],
        count: int,
        band: slice,
    ) -> Float[Tensor, "2 head owner query"] | None:
        """None for a pattern that it cannot make."""
        pattern, value = attention.pattern, attention.value
        (batch, heads, dests, sources), d_head = pattern.shape, value.shape[-1]
        if not isinstance(pattern, ComputedPattern) or pattern.causal or not pattern.allowed:
            return None
        is_shared = all(mask.shape[1] == 1 for mask in pattern.allowed)
        plain = (
            Plain.of(pattern, but_for_masks=True) if is_shared and fits_the_stack(d_head) else None
        )
        if plain is None or plain.key.shape[1] != value.shape[2]:
            return None
        if not (
            reads.shape == (batch, dests, heads, d_head)
            and value.shape[:2] == (batch, sources)
            and batch == 1
            and 0 <= band.start < band.stop <= dests
            and 0 < len(owners) <= sources
            and 0 <= owners.min() <= owners.max() < count
        ):
            raise ValueError("The fused kernel got tensors that do not fit together.")

        height = band.stop - band.start
        width = height + -height % self._sum.tile
        mask = functools.reduce(torch.logical_and, pattern.allowed)

        def by_source() -> Tensor:
            whole = mask[:, 0].expand(1, dests, sources)[:, band, : len(owners)]
            return pad(whole.mT, (0, width - height)).contiguous()

        sums = scratch("sums", (2, 1, heads, count, width), LIKE).zero_()
        self._sum(
            torch.get_num_threads(),
            **plain.arguments(dest=band.start),
            batch=1,
            dests=height,
            sources=len(owners),
            d_head=d_head,
            reads=in_rows(reads[:, band]).transpose(1, 2),
            value=in_rows(value).transpose(1, 2),
            allowed=derived(mask, ("by source", band.start, height, width, len(owners)), by_source),
            owners=owners.to(torch.int64).contiguous(),
            weights=sums[0],
            parts=sums[1],
        )
        return sums[:, 0, ..., :height]
