"""Split a graph's edges by the first head that each of their paths enters.

1. Cut the gradient at the heads' outputs too, and push what each sender wrote to the values of
   every later head. Nothing moves between positions on that way.
2. The receiver's gradient at a head's value, times that change of the value, is the head's part.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...host.linear import sweeps
from ...host.linear.frozen_attention import HeadValues
from ...host.linear.held_linear import HeldLinear
from ...host.rounding import tolerance_of
from ...request.request import Request
from .runs import Recorded

ByHead = Float[Tensor, "receiver sender layer head"]


class Senders(NamedTuple):
    """Some nodes of one layer, or the tokens."""

    key: str
    columns: slice  # Their indices among all senders.
    positions: list[int]
    units: list[int]
    vectors: Float[Tensor, "sender width"]  # What they write.


class _Arrivals(NamedTuple):
    """What the senders below one layer add to its heads' values, each at its own position."""

    columns: Int[Tensor, " sender"]
    positions: Int[Tensor, " sender"]
    changes: Float[Tensor, "head sender d_head"]


class HeadSplitter:
    """Collects each head's part of the edges, as the receivers' gradients come in."""

    def __init__(
        self, request: Request, recorded: Recorded, senders: Sequence[Senders], n_receivers: int
    ) -> None:
        host, rules = request.host, recorded.run.rules
        assert isinstance(rules, HeldLinear)
        indices = {layer.block: str(index) for index, layer in enumerate(host.layers())}
        attentions = zip(rules.attention.layers, rules.attention.values, strict=True)
        # By the layer's index. `add` needs the gradients at these.
        self.values = {indices[layer.block]: values for layer, values in attentions}
        self._arrivals = _arrivals(request, recorded, senders, self.values)
        n_senders = max(group.columns.stop for group in senders)
        shape = n_receivers, n_senders, len(host.layers()), host.n_heads
        self.by_head: ByHead = torch.zeros(shape, dtype=torch.float32, device="cpu")

    def add(self, receivers: slice, gradients: Mapping[str, Tensor]) -> None:
        """Record the parts of the edges into these receivers."""
        for layer, arrivals in self._arrivals.items():
            if layer in gradients:
                at_senders = _by_head(gradients[layer]).index_select(2, arrivals.positions)
                parts = at_senders.mul_(arrivals.changes).sum(-1)
                self.by_head[receivers, arrivals.columns, int(layer)] = parts.mT.cpu()


def _by_head(values: Tensor) -> Float[Tensor, "direction head src d_head"]:
    """Return a stack of one row's `HeadValues` with a single axis for the heads."""
    return values.flatten(1, 3).float()


def _arrivals(
    request: Request,
    recorded: Recorded,
    senders: Sequence[Senders],
    values: Mapping[str, HeadValues],
) -> dict[str, _Arrivals]:
    """Return what reaches each layer's values through the residual stream alone."""
    if not values:
        return {}
    width = len(recorded.question.row.ids)
    by_layer = defaultdict[str, list[_Arrivals]](list)
    with recorded.at_heads.active():
        pusher = sweeps.Pusher(recorded.run, recorded.written, values)
    for group in request.one_by_one(senders, "finding heads"):
        # Senders at different positions cannot meet, so they share a direction.
        directions = _ranks(group.positions)
        changes = group.vectors.new_zeros(max(directions) + 1, width, group.vectors.shape[1])
        changes[directions, group.positions] = group.vectors
        columns = torch.arange(group.columns.start, group.columns.stop, device="cpu")
        for layer, pushed in pusher.push_each(group.key, changes).items():
            positions = torch.tensor(group.positions, device=pushed.device)
            at_senders = _by_head(pushed)[directions, :, positions].transpose(0, 1)
            by_layer[layer].append(_Arrivals(columns, positions, at_senders))
    joined = {}
    for layer, parts in by_layer.items():
        all_columns, all_positions, all_changes = zip(*parts, strict=True)
        joined[layer] = _Arrivals(
            torch.cat(all_columns), torch.cat(all_positions), torch.cat(all_changes, 1)
        )
    return joined


def _ranks(positions: Sequence[int]) -> list[int]:
    """Return how many earlier items have the same position as each."""
    seen, ranks = Counter[int](), []
    for position in positions:
        ranks.append(seen[position])
        seen[position] += 1
    return ranks


def check(
    request: Request,
    receivers: Sequence[int],
    senders: Sequence[int],
    direct: Float[Tensor, "receiver sender"],
    by_head: ByHead,
) -> None:
    """Refuse unless the heads carry all of each edge between two different positions.

    `receivers` and `senders` hold the positions.
    """
    moves = torch.tensor(receivers, device="cpu")[:, None] != torch.tensor(senders, device="cpu")
    missed = (direct - by_head.sum((2, 3))).abs() * moves
    size = direct.abs().sum(1) + by_head.abs().sum((1, 2, 3))
    if not (missed.sum(1) <= 5 * tolerance_of(request.host.weight) * size).all():
        raise sweeps.heads_refusal()
