"""A decoder as a graph, with an edge from each component's output to each later input.

Senders write to the residual stream, in this order: the embedding, then each layer's heads and its
MLP. Receivers read from it, in this order: each head's query, key and value, the layer's MLP, and
last the objective. So the senders that a receiver sees are always a prefix of all senders.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError
from .norms import FrozenNorm

Name = TypeVar("Name")
ROLES = "qkv"  # A head's three inputs.
# With positions, an edge exists once at each place: a position, or a named span.
EdgeMask = Bool[Tensor, "sender receiver place"]
Outputs = Float[Tensor, "sender batch dest d_model"]  # What each sender writes.


@dataclass(frozen=True, kw_only=True)
class Graph:
    """The names and indices of a model's senders and receivers, and the edges between them."""

    layers: int
    heads: int
    is_parallel: bool = False  # Whether an MLP reads the stream before its own layer's heads.
    has_mlps: bool = True
    # The number of senders that the objective sees, if it is read inside the model.
    depth: int | None = None

    @functools.cached_property
    def senders(self) -> list[str]:
        """The senders' names: "embed", "L0H0", "L0H1", ..., "MLP0", ..."""
        names = ["embed"]
        for layer in range(self.layers):
            names += [*(f"L{layer}H{head}" for head in range(self.heads)), f"MLP{layer}"]
        return names

    @functools.cached_property
    def receivers(self) -> list[str]:
        """The receivers' names: "L0H0.q", "L0H0.k", "L0H0.v", ..., "MLP0", ..., "logits"."""
        names = []
        for sender in self.senders[1:]:
            if "MLP" in sender:
                names.append(sender)
            else:
                names += [f"{sender}.{role}" for role in ROLES]
        return [*names, "logits"]

    @functools.cached_property
    def owners(self) -> list[int]:
        """Each receiver's head or MLP, as an index of the senders. The objective has 0."""
        return [self._sender_indices.get(name.partition(".")[0], 0) for name in self.receivers]

    def heads_of(self, layer: int) -> slice:
        """Return the slice of the senders that holds a layer's heads. Its MLP comes next."""
        start = 1 + layer * (self.heads + 1)
        return slice(start, start + self.heads)

    def inputs_of(self, layer: int) -> slice:
        """Return the slice of the receivers that holds a layer's head inputs. Its MLP is next."""
        start = layer * (3 * self.heads + 1)
        return slice(start, start + 3 * self.heads)

    @functools.cached_property
    def edges(self) -> Bool[Tensor, "sender receiver"]:
        """Whether each sender writes before each receiver reads."""
        edges = torch.zeros(len(self.senders), len(self.receivers), dtype=torch.bool, device="cpu")
        depth = self.depth or len(self.senders)
        edges[:depth, -1] = True
        for layer in range(self.layers):
            heads, inputs = self.heads_of(layer), self.inputs_of(layer)
            edges[: heads.start, inputs] = heads.stop <= depth
            before_mlp = heads.start if self.is_parallel else heads.stop
            edges[:before_mlp, inputs.stop] = self.has_mlps and heads.stop < depth
        if not self.has_mlps:
            edges[self.heads + 1 :: self.heads + 1] = False
        return edges

    @functools.cached_property
    def _sender_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.senders)}

    @functools.cached_property
    def _receiver_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.receivers)}

    def sender(self, name: object) -> int:
        """Return a sender's index. A head may also be named as `(layer, head)`."""
        index = self._sender_indices.get(_our_name(name))
        if index is None:
            raise AltiError(
                f"{name!r} is no sender. Use 'embed', a head from 'L0H0' to {self.senders[-2]!r}, "
                "or an MLP such as 'MLP0'."
            )
        return index

    def receiver(self, name: object) -> int:
        """Return a receiver's index."""
        index = self._receiver_indices.get(_our_name(name))
        if index is None:
            raise AltiError(
                f"{name!r} is no receiver. Use a head's input from 'L0H0.q' to "
                f"{self.receivers[-3]!r}, an MLP such as 'MLP0', or 'logits'."
            )
        return index

    def inputs(self, name: object) -> list[int]:
        """Return a receiver's index in a list. A head stands for its query, key and value."""
        ours = _our_name(name)
        if re.fullmatch(r"L\d+H\d+", ours):
            return [self.receiver(f"{ours}.{role}") for role in ROLES]
        return [self.receiver(name)]


def without_place(name: str) -> tuple[str, str | None]:
    """Split a name such as "L9H9.q@14" into its node and its position or span, if it has one."""
    node, mark, place = name.partition("@")
    return node.strip(), place.strip() if mark else None


def place_index(places: Sequence[str], place: str) -> int:
    """Return the index of a position or a span's name. A position may count from the end."""
    positions = [name for name in places if name.isdigit()]
    if re.fullmatch(r"-\d+", place) and -len(positions) <= int(place) < 0:
        place = positions[int(place)]
    if place in places:
        return places.index(place)
    known = f"positions from 0 to {len(positions) - 1}" if positions else f"the spans {[*places]}"
    raise AltiError(
        f"'@{place}' is no place in these prompts, which have {known}. Use one of those, or name "
        "it in spans=."
    )


def head_name(head: Name) -> Name | str:
    """Return a pair such as `(9, 9)` as the name "L9H9", and anything else unchanged."""
    if isinstance(head, tuple | list) and len(head) == 2 and not isinstance(head[0], str):
        return f"L{int(head[0])}H{int(head[1])}"
    return head


def _our_name(name: object) -> str:
    """Return our name for a node, which may be spelt as in the MIB benchmark."""
    text = str(head_name(name)).strip()
    if text == "input":
        return "embed"
    text = re.sub(r"^a(\d+)\.h(\d+)", r"L\1H\2", text)
    text = re.sub(r"^m(\d+)$", r"MLP\1", text)
    return re.sub(r"<(.)>$", r".\1", text)


def mib_name(name: str) -> str:
    """Return a node's name in the MIB benchmark, such as "a9.h9<q>" for "L9H9.q"."""
    if name == "embed":
        return "input"
    name = re.sub(r"\.([qkv])$", r"<\1>", name)
    name = re.sub(r"^L(\d+)H(\d+)", r"a\1.h\2", name)
    return name.replace("MLP", "m")


@dataclass(frozen=True, kw_only=True)
class AttentionInput:
    """What a layer's attention reads: the residual stream, through a norm and three projections."""

    stream: Float[Tensor, "batch dest d_model"]
    norm: FrozenNorm
    # W_Q, W_K and W_V. The heads of a group share W_K and W_V.
    weights: tuple[Float[Tensor, "d_model group d_head"], ...]
