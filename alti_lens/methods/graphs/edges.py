"""Compute a graph's edges.

1. Hold the model linear, and cut the gradient wherever units write. What is left between a sender
   and a receiver is the residual stream and frozen attention.
2. Pull each receiver's activation back to the cuts. An edge is that gradient times what the sender
   wrote.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.units import Node, Units
from ...host.linear import sweeps
from ...host.linear.run import with_gradients
from ...request import readings
from ...request.request import Request
from . import heads
from .heads import HeadSplitter, Senders
from .runs import TOKENS, Recorded, by_position

DIRECTIONS = 32  # The most receivers, or senders, that one sweep carries.


class Edges(NamedTuple):
    """What each sender gives each receiver. The last receiver is the objective."""

    nodes: Float[Tensor, "receiver node"]
    tokens: Float[Tensor, "receiver src"]
    rests: Float[Tensor, "receiver units src"]
    biases: Float[Tensor, " receiver"]
    edits: Float[Tensor, " receiver"]
    answer: Float[Tensor, " receiver"]  # From the positions of a long answer's own tokens.
    # The senders are the nodes and then the tokens.
    by_head: Float[Tensor, "receiver sender layer head"]


def edges(
    request: Request,
    runs: Sequence[Recorded],
    all_units: Sequence[Units],
    nodes: Sequence[Node],
    split_heads: bool,
) -> tuple[Edges, Float[Tensor, ""]]:
    """Return the edges among nodes that are sorted by their units, and the objective's value.

    `runs` are those of one question, in the model held linear.
    """
    first, *others = runs
    with first.at_units.active():
        total, value = _of_run(request, first, all_units, nodes, split_heads, into_nodes=True)
    for other in others:  # The prompt's nodes are the same in each run, but the objective adds up.
        with other.at_units.active():
            more, more_value = _of_run(request, other, all_units, nodes, split_heads, False)
        value = value + more_value
        for table, addition in zip(total, more, strict=True):
            table[-1] += addition[-1]
    return total, value


def _of_run(
    request: Request,
    recorded: Recorded,
    all_units: Sequence[Units],
    nodes: Sequence[Node],
    split_heads: bool,
    into_nodes: bool,
) -> tuple[Edges, Float[Tensor, ""]]:
    """Return the edges and the objective of one run, whose gradient is cut where units write."""
    question, run, leaves = recorded.question, recorded.run, recorded.written
    length, width, count = question.length, len(question.row.ids), len(nodes) + 1
    senders = [*_node_senders(nodes, recorded), _token_senders(recorded, len(nodes))]
    splitter = HeadSplitter(request, recorded, senders, count) if split_heads else None
    watched = splitter.values if splitter else {}
    (value,), direction = readings.objective(request, run.output, [question], across_runs=True)

    def sweep() -> Iterator[tuple[slice, sweeps.Pulls[str]]]:
        for group in request.one_by_one(senders[:-1] if into_nodes else [], "finding edges"):
            with with_gradients():
                output = recorded.activations[group.key][0, group.positions, group.units, None]
            one_each = torch.eye(len(output), device=output.device, dtype=output.dtype)
            yield group.columns, sweeps.pull_each(run, output, one_each[..., None], leaves, watched)
        yield slice(-1, None), sweeps.pull_each(run, run.output, direction[None], leaves, watched)

    direct = _zeros(count, len(nodes) + length)
    totals = _zeros(count, 1 + len(all_units), width)
    biases, edits = _zeros(count), _zeros(count)
    for rows, pulls in sweep():
        biases[rows], edits[rows] = pulls.constants, pulls.edits
        if splitter:
            splitter.add(rows, pulls.gradients)
        for index, units in enumerate([None, *all_units]):
            key = units.prefix if units else TOKENS
            if key not in pulls.gradients:
                continue
            gradient = by_position(pulls.gradients[key], width)
            written = by_position(leaves[key][None], width)[0]
            if units:
                bias = units.bias.to(written)
                biases[rows] += (gradient.sum(1) @ bias).cpu()
                written = written - bias
            totals[rows, index] = (gradient * written).sum(-1).cpu()
            for group in (group for group in senders if group.key == key):
                products = gradient[:, group.positions] * group.vectors.to(gradient)
                direct[rows, group.columns] = products.sum(-1).cpu()
    # What a nonlinear objective has beyond its linear part is a constant too.
    biases[-1] += (value - (direction * run.output.detach()).sum()).cpu()
    rests = totals[:, 1:, :length].clone()
    for column, node in enumerate(nodes):
        rests[:, all_units.index(node.units), node.position] -= direct[:, column]

    by_head = _zeros(count, 0, 0, 0)
    if splitter:
        by_head = splitter.by_head
        positions = [position for group in senders for position in group.positions]
        receivers = [*positions[: len(nodes)], question.first_objective.pos]
        heads.check(request, receivers, positions, direct, by_head)
    from_nodes, from_tokens = direct.split([len(nodes), length], 1)
    answer = totals[..., length:].sum((1, 2))
    return Edges(from_nodes, from_tokens, rests, biases, edits, answer, by_head), value.cpu()


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _node_senders(nodes: Sequence[Node], recorded: Recorded) -> Iterator[Senders]:
    """Yield the nodes in groups that one sweep can carry."""
    start = 0
    for units, of_units in groupby(nodes, lambda node: node.units):
        members = list(of_units)
        for offset in range(0, len(members), DIRECTIONS):
            group = members[offset : offset + DIRECTIONS]
            positions = [node.position or 0 for node in group]
            indices = [node.unit for node in group]
            active = recorded.activations[units.prefix].detach()[0, positions, indices]
            vectors = active[:, None].float() * units.decoder[indices].float()
            columns = slice(start, start + len(group))
            yield Senders(units.prefix, columns, positions, indices, vectors)
            start += len(group)


def _token_senders(recorded: Recorded, start: int) -> Senders:
    """Return the prompt's tokens, whose indices among all senders begin at `start`."""
    length = recorded.question.length
    vectors = recorded.written[TOKENS][0, :length].detach().float()
    return Senders(TOKENS, slice(start, start + length), list(range(length)), [], vectors)
