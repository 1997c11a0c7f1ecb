"""A decoder as a graph: what each head and MLP writes, and what each of them reads.

Senders are in the order in which they write: the embedding, then each layer's heads and its MLP.
Receivers are in the order in which they read: each head's query, key and value, the layer's MLP,
and last the objective. So a receiver sees the first so many senders.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError
from .norms import FrozenNorm

ROLES = "qkv"
Outputs = Float[Tensor, "batch sender dest d_model"]


@dataclass(frozen=True, kw_only=True)
class Graph:
    layers: int
    heads: int
    is_parallel: bool = False  # Whether an MLP reads the stream before its own layer's heads.
    has_mlps: bool = True
    # How many senders the objective sees, where it is read inside the model.
    depth: int | None = None

    @functools.cached_property
    def senders(self) -> list[str]:
        names = ["embed"]
        for layer in range(self.layers):
            names += [*(f"L{layer}H{head}" for head in range(self.heads)), f"MLP{layer}"]
        return names

    @functools.cached_property
    def receivers(self) -> list[str]:
        heads = (
            [name] if "MLP" in name else [f"{name}.{r}" for r in ROLES] for name in self.senders[1:]
        )
        return [*(name for names in heads for name in names), "logits"]

    def heads_of(self, layer: int) -> slice:
        """Index a layer's heads among the senders. Its MLP comes next."""
        start = 1 + layer * (self.heads + 1)
        return slice(start, start + self.heads)

    def inputs_of(self, layer: int) -> slice:
        """Index a layer's queries, keys and values among the receivers. Its MLP comes next."""
        start = layer * (3 * self.heads + 1)
        return slice(start, start + 3 * self.heads)

    @functools.cached_property
    def edges(self) -> Bool[Tensor, "sender receiver"]:
        edges = torch.zeros(len(self.senders), len(self.receivers), dtype=torch.bool, device="cpu")
        depth = self.depth or len(self.senders)
        edges[:depth, -1] = True
        for layer in range(self.layers):
            heads, inputs = self.heads_of(layer), self.inputs_of(layer)
            edges[: heads.start, inputs] = heads.stop <= depth
            seen = heads.start if self.is_parallel else heads.stop
            edges[:seen, inputs.stop] = self.has_mlps and heads.stop < depth
        if not self.has_mlps:
            edges[self.heads + 1 :: self.heads + 1] = False
        return edges

    @functools.cached_property
    def _indices(self) -> list[dict[str, int]]:
        return [
            {name: k for k, name in enumerate(names)} for names in (self.senders, self.receivers)
        ]

    def sender(self, name: Any) -> int:
        """Give a sender's index. A head may also be given as `(layer, head)`."""
        if (index := self._indices[0].get(_our_name(name))) is None:
            raise AltiError(
                f"{name!r} is no sender. Use 'embed', a head from 'L0H0' to {self.senders[-2]!r}, "
                "or an MLP such as 'MLP0'."
            )
        return index

    def receiver(self, name: Any) -> int:
        if (index := self._indices[1].get(_our_name(name))) is None:
            raise AltiError(
                f"{name!r} is no receiver. Use a head's input from 'L0H0.q' to "
                f"{self.receivers[-3]!r}, an MLP such as 'MLP0', or 'logits'."
            )
        return index

    def edge(self, name: Any) -> tuple[int, int]:
        """Give the indices of an edge such as "L7H3->L9H9.q", or of a sender and a receiver."""
        ends = name.split("->") if isinstance(name, str) else name
        if len(ends) < 2:
            raise AltiError(f"{name!r} is no edge. Write it as 'L7H3->L9H9.q'.")
        sender, receiver = self.sender(ends[0]), self.receiver(ends[1])
        if not self.edges[sender, receiver]:
            raise AltiError(f"There is no edge {name!r}: a sender must write before it is read.")
        return sender, receiver


def head_name(head: Any) -> Any:
    """Spell `(layer, head)` as "L9H9". Anything else stays as it is."""
    is_pair = isinstance(head, tuple | list) and len(head) == 2 and not isinstance(head[0], str)
    return f"L{int(head[0])}H{int(head[1])}" if is_pair else head


def _our_name(name: Any) -> str:
    """Give our name for a node, which may be spelt as in the MIB benchmark."""
    name = re.sub(r"^a(\d+)\.h(\d+)", r"L\1H\2", str(head_name(name)).strip())
    name = re.sub(r"<(.)>$", r".\1", re.sub(r"^m(\d+)$", r"MLP\1", name))
    return "embed" if name == "input" else name


def mib_name(name: str) -> str:
    name = re.sub(r"^L(\d+)H(\d+)", r"a\1.h\2", re.sub(r"\.([qkv])$", r"<\1>", name))
    return "input" if name == "embed" else name.replace("MLP", "m")


@dataclass(frozen=True, kw_only=True)
class AttentionInput:
    """What one layer's attention reads in a run: the stream, through a norm and three maps."""

    stream: Float[Tensor, "batch dest d_model"]
    norm: FrozenNorm
    # The query's, the key's and the value's. The heads of a group share the last two.
    weights: tuple[Float[Tensor, "d_model group d_head"], ...]
