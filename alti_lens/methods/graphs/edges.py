"""Compute a graph's edges, and each head's part of them.

1. Hold the model linear, and cut the gradient wherever units write. What is left between a sender
   and a receiver is the residual stream and frozen attention.
2. Pull each receiver's activation back to the cuts. An edge is that gradient times what the sender
   wrote.
3. Cut the heads' outputs too, and push what each sender wrote into them. Times the receiver's
   gradient there, that is the part of the paths which enter this head first.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.interventions.units import Node, Units
from ...host.linear import sweeps
from ...host.linear.held_linear import HeldLinear
from ...host.linear.run import with_gradients
from ...host.rounding import tolerance_of
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from .runs import TOKENS, Recorded, by_position, record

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


class _Senders(NamedTuple):
    """Some nodes of one layer, or some tokens."""

    key: str
    columns: slice  # Their indices among all senders.
    positions: list[int]
    units: list[int]
    vectors: Float[Tensor, "sender width"]  # What they write.


def edges(
    request: Request,
    question: Question,
    all_units: Sequence[Units],
    nodes: Sequence[Node],
    heads: bool,
) -> tuple[Edges, Float[Tensor, ""]]:
    """Return the edges among nodes that are sorted by their units, and the objective's value."""
    length, (first, *others) = len(question.row.ids), question.runs
    total, value = _of_run(request, first, length, all_units, nodes, heads, into_nodes=True)
    for forced in others:  # The prompt's nodes are the same in each run, but the objective adds up.
        more, more_value = _of_run(request, forced, length, all_units, nodes, heads, False)
        value = value + more_value
        for table, addition in zip(total, more, strict=True):
            table[-1] += addition[-1]
    return total, value


def _of_run(
    request: Request,
    question: Question,
    length: int,
    all_units: Sequence[Units],
    nodes: Sequence[Node],
    heads: bool,
    into_nodes: bool,
) -> tuple[Edges, Float[Tensor, ""]]:
    """Return the edges and the objective of one run, whose prompt has `length` tokens."""
    run, recorded = record(request, question, all_units, HeldLinear(), cut="units")
    leaves = {TOKENS: run.inputs[0], **recorded.written}
    watched = recorded.heads if heads else {}
    width = len(question.row.ids)
    senders = list(_senders(nodes, recorded, run.inputs[0][0, :length]))
    (value,), direction = readings.objective(request, run.output, [question], across_runs=True)

    def sweep() -> Iterator[tuple[slice, sweeps.Pulls[str]]]:
        for group in request.one_by_one(senders if into_nodes else [], "finding edges"):
            if group.key != TOKENS:
                with with_gradients():
                    output = recorded.activations[group.key][0, group.positions, group.units, None]
                one_each = torch.eye(len(output), device=output.device, dtype=output.dtype)
                directions = one_each[..., None]
                yield group.columns, sweeps.pull_each(run, output, directions, leaves, watched)
        yield slice(-1, None), sweeps.pull_each(run, run.output, direction[None], leaves, watched)

    count = len(nodes) + 1
    direct = _zeros(count, len(nodes) + length)
    totals = _zeros(count, 1 + len(all_units), width)
    biases, edits = _zeros(count), _zeros(count)
    at_heads = []
    for rows, pulls in sweep():
        biases[rows], edits[rows] = pulls.constants, pulls.edits
        at_heads.append((rows, {k: grad for k, grad in pulls.gradients.items() if k in watched}))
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
    if heads:
        by_head = _by_head(request, question, all_units, senders, at_heads, count)
        _check_heads(request, question, nodes, direct, by_head)
    from_nodes, from_tokens = direct.split([len(nodes), length], 1)
    answer = totals[..., length:].sum((1, 2))
    return Edges(from_nodes, from_tokens, rests, biases, edits, answer, by_head), value.cpu()


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _senders(
    nodes: Sequence[Node], recorded: Recorded, embeddings: Float[Tensor, "src d_model"]
) -> Iterator[_Senders]:
    """Yield the nodes, and then the tokens, in groups that one sweep can carry."""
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
            yield _Senders(units.prefix, columns, positions, indices, vectors)
            start += len(group)
    for offset in range(0, len(embeddings), DIRECTIONS):
        vectors = embeddings[offset : offset + DIRECTIONS].detach().float()
        positions = list(range(offset, offset + len(vectors)))
        columns = slice(start + offset, start + offset + len(vectors))
        yield _Senders(TOKENS, columns, positions, [], vectors)


def _by_head(
    request: Request,
    question: Question,
    all_units: Sequence[Units],
    senders: Sequence[_Senders],
    at_heads: Sequence[tuple[slice, dict[str, Tensor]]],
    count: int,
) -> Float[Tensor, "receiver sender layer head"]:
    """Return each edge's part by the first head that its paths enter."""
    host, width = request.host, len(question.row.ids)
    by_head = _zeros(count, senders[-1].columns.stop, len(host.layers()), host.n_heads)
    run, recorded = record(request, question, all_units, HeldLinear(), cut="units and heads")
    if not recorded.heads:
        return by_head
    pusher = sweeps.Pusher(run, {TOKENS: run.inputs[0], **recorded.written}, recorded.heads)

    def head_first(z: Tensor) -> Float[Tensor, "head any rest"]:
        return z.reshape(len(z), width, host.n_heads, -1).permute(2, 0, 1, 3).flatten(2)

    # For each layer: the receivers above it, and their gradients at its heads.
    receivers = {}
    for layer in recorded.heads:
        above = [(rows, by_layer.pop(layer)) for rows, by_layer in at_heads if layer in by_layer]
        if above:
            indices = [index for rows, _ in above for index in range(count)[rows]]
            receivers[layer] = indices, torch.cat([head_first(grad) for _, grad in above], 1)
    for group in request.one_by_one(senders, "finding heads"):
        changes = group.vectors.new_zeros(len(group.vectors), width, group.vectors.shape[1])
        changes[range(len(changes)), group.positions] = group.vectors
        for layer, pushed in pusher.push_each(group.key, changes).items():
            if layer in receivers:
                indices, gradients = receivers[layer]
                parts = gradients.float() @ head_first(pushed).float().mT
                by_head[indices, group.columns, int(layer)] = parts.permute(1, 2, 0).cpu()
    return by_head


def _check_heads(
    request: Request,
    question: Question,
    nodes: Sequence[Node],
    direct: Float[Tensor, "receiver sender"],
    by_head: Float[Tensor, "receiver sender layer head"],
) -> None:
    """Refuse unless the heads carry all of each edge between two different positions."""
    positions = [node.position for node in nodes]
    receivers = torch.tensor([*positions, question.first_objective.pos], device="cpu")
    senders = torch.tensor([*positions, *range(direct.shape[1] - len(nodes))], device="cpu")
    missed = (direct - by_head.sum((2, 3))).abs() * (receivers[:, None] != senders)
    size = direct.abs().sum(1) + by_head.abs().sum((1, 2, 3))
    if not (missed.sum(1) <= 5 * tolerance_of(request.host.weight) * size).all():
        raise sweeps.heads_refusal()
