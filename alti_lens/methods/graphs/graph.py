"""Build the graph of one prompt.

1. Estimate a score for every neuron and feature at every position, and keep the largest as nodes.
2. Compute the exact edges into each node and into the objective.
3. Measure the nodes that seem to help most, by setting each to zero in the real model.
4. Label the nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...host.adapters import Host
from ...host.interventions import units as host_units
from ...host.interventions.units import Node, Units
from ...host.linear.held_linear import HeldLinear
from ...request import memory, questions, readings
from ...request.questions import Question
from ...request.request import Request
from ...results import Batch, Graph
from ...results.graph import NodeRow
from ...text.positions import Row
from .. import registry
from . import edges, labels, scores, trials
from .runs import record


@dataclass(frozen=True)
class Options:
    """The arguments of `al.graph` that shape a graph."""

    units: Sequence[Units]
    nodes: int | Sequence[Node]
    trials: int
    heads: bool
    corpus: Sequence[Row]


def require_usable(host: Host) -> None:
    """Refuse a model whose graph is not defined."""
    is_causal_decoder = host.kind in registry.FUNCTIONS["graph"].kinds and not host.looks_ahead
    if not is_causal_decoder or host.task.embeds:
        raise AltiError(
            f"A graph is for a causal decoder that predicts tokens or classes, and {host.name} is "
            "none. Use al.alti_logit."
        )
    has_one_attention = all(len(layer.attention) == 1 for layer in host.layers())
    if host.has_mixers or not has_one_attention or not host.wiring.is_even:
        raise AltiError(
            f"A graph needs one attention with the same heads in each layer, and {host.name} has "
            "other layers. Use al.alti_logit."
        )


def all_units(host: Host, dictionaries: object) -> list[Units]:
    """Return the dictionaries' features, and the neurons of each MLP that no dictionary covers."""
    features = host_units.features(host, dictionaries)
    for units in features:
        is_hooked = host.find(units.write.partition(":")[0]) in host.survey.hooked.values()
        if is_hooked and units.write != units.read.site:
            raise AltiError(
                f"A hook edits the output of the transcoder {units.prefix}, and its features would "
                "not show that edit. Remove the hook, or leave that transcoder out."
            )
    covered = {units.layer for units in features if units.is_mlp_output}
    neurons = [
        host_units.neurons(host, index)
        for index, layer in enumerate(host.layers())
        if index not in covered and (layer.mlp or layer.has_rest)
    ]
    return [*neurons, *features]


@torch.inference_mode(False)
@torch.no_grad()
def explain(request: Request, question: Question, options: Options) -> Graph | Batch[Graph]:
    """Return the question's graph, or a `Batch` with a graph for each of its objectives."""
    if question.predictions:
        raise AltiError("A graph leads to one position. Choose it with pos=.")
    if question.row.hidden:
        raise AltiError("A graph cannot have masked tokens inside its prompt. Leave them out.")
    request.require_memory([run.row for run in question.runs], _needs(request, options))
    singles = [replace(question, objectives=[one], many=False) for one in question.objectives]
    with request.without_autocast():
        singles = readings.with_answers(request, singles)
        graphs = [_graph(request, single, options) for single in singles]
    return Batch(graphs) if question.many else graphs[0]


def _needs(request: Request, options: Options) -> memory.MemoryNeeds:
    """Return what the linearised runs hold, with the gradients of one sweep."""
    host = request.host
    count = options.nodes if isinstance(options.nodes, int) else len(options.nodes)
    per_layer = 2 * min(count, edges.DIRECTIONS)
    needs = memory.for_gradients(host)
    return replace(needs, streams=2 * needs.streams + per_layer * host.n_layers)


class _Traced(NamedTuple):
    """What the linearised runs give."""

    estimates: scores.Estimates
    units: list[Units]  # Those that ran, in their order.
    nodes: list[Node]
    edges: edges.Edges
    objective: Float[Tensor, ""]
    probability: float | None


def _trace(request: Request, question: Question, options: Options) -> _Traced:
    """Choose the nodes, and compute their edges."""
    plain = scores.plain_gradients(request, question, options.units)
    runs = [record(request, forced, options.units, HeldLinear()) for forced in question.runs]
    estimates = scores.estimate(request, plain, runs, options.units)
    by_prefix = {units.prefix: units for units in options.units}
    ran = [by_prefix[prefix] for prefix in estimates.scores]
    if isinstance(options.nodes, int):
        nodes = scores.strongest(estimates, ran, options.nodes)
    else:
        nodes = _named(options.nodes, ran, len(question.row.ids))
    nodes.sort(key=lambda node: (ran.index(node.units), node.position, node.unit))
    table, value = edges.edges(request, runs, ran, nodes, options.heads)
    probability = _probability(request, question, runs[0].run.output.detach()[0, 0])
    return _Traced(estimates, ran, nodes, table, value, probability)


def _graph(request: Request, question: Question, options: Options) -> Graph:
    estimates, ran, nodes, table, value, probability = _trace(request, question, options)

    def at_nodes(by_units: dict[str, torch.Tensor]) -> list[float]:
        return [float(by_units[node.units.prefix][node.position, node.unit]) for node in nodes]

    activations, node_scores = at_nodes(estimates.activations), at_nodes(estimates.scores)
    priorities = at_nodes(estimates.priorities)
    measured = sorted(range(len(nodes)), key=lambda k: -priorities[k])[: options.trials]
    effects, removed = {}, nan
    if measured:
        chosen = [nodes[k] for k in measured]
        *alone, removed = trials.effects(request, question, [*zip(chosen), chosen]).tolist()
        effects = dict(zip(measured, alone, strict=True))
    node_labels = labels.labels(request, nodes, activations, options.corpus)

    rows = []
    for k, (node, label) in enumerate(zip(nodes, node_labels, strict=True)):
        place = node.units.layer, node.position or 0, node.unit
        numbers = activations[k], node_scores[k], effects.get(k, nan)
        rows.append(NodeRow(node.name, node.units.kind, *place, *numbers, label))
    described = questions.describe(request, question)
    n_layers, pos = request.host.n_layers, question.first_objective.pos
    label = " over ".join(repr(described[key]) for key in ("answer", "incorrect") if described[key])
    rows.append(NodeRow("objective", "objective", n_layers, pos, -1, float(value), label=label))
    about = request.about(question.row)
    rows += _token_rows(about, estimates) + _rest_rows(estimates, ran, nodes)
    columns = [table.nodes, torch.zeros_like(table.biases), table.tokens, table.rests]
    for name, label, column, is_present in (
        ("biases", "biases and other constants", table.biases, True),
        ("edits", "what your hooks add", table.edits, request.host.hooks),
        ("answer", "the answer's own earlier tokens", table.answer, question.long_answer),
    ):
        if is_present:
            rows.append(NodeRow(name, "rest", label=label))
            columns.append(column)
    matrix = torch.cat([column.reshape(len(column), -1) for column in columns], 1)
    return Graph._of(
        rows,
        matrix,
        table.by_head if options.heads else None,
        removed=torch.tensor(removed, dtype=torch.float32, device="cpu"),
        probability=probability,
        **{key: described[key] for key in ("answer", "incorrect", "at", "metric")},
        **about,
    )


def _named(nodes: Sequence[Node], ran: Sequence[Units], length: int) -> list[Node]:
    """Return the nodes that the user chose, or refuse one that this graph cannot have."""
    by_prefix = {units.prefix: units for units in ran}
    for node in nodes:
        if node.position is None or node.position >= length:
            raise AltiError(
                f"The node {node.units.prefix}{node.unit} needs a position from @0 to "
                f"@{length - 1}. Correct its name."
            )
        if node.units.prefix not in by_prefix:
            raise AltiError(
                f"{node.name} lies after at=, or a dictionary stands for its MLP. Leave it out."
            )
    return list({node._replace(units=by_prefix[node.units.prefix]) for node in nodes})


def _token_rows(about: dict[str, Any], estimates: scores.Estimates) -> list[NodeRow]:
    tokens = zip(about["_tokens"].strings, estimates.tokens.tolist(), strict=True)
    return [
        NodeRow(f"token@{position}", "token", -1, position, score=score, label=string)
        for position, (string, score) in enumerate(tokens)
    ]


def _rest_rows(
    estimates: scores.Estimates, ran: Sequence[Units], nodes: Sequence[Node]
) -> list[NodeRow]:
    """Return a row for all that is no node, at each layer and position."""
    rows = []
    for units in ran:
        others = estimates.scores[units.prefix].clone()
        for node in nodes:
            if node.units is units:
                others[node.position, node.unit] = 0
        label = "other neurons" if units.dictionary is None else "other features, and the error"
        totals = others.sum(1) + estimates.errors[units.prefix]
        for position, score in enumerate(totals.tolist()):
            name = f"{units.prefix}*@{position}"
            rows.append(NodeRow(name, "rest", units.layer, position, score=score, label=label))
    return rows


def _probability(
    request: Request, question: Question, logits: Float[Tensor, " width"]
) -> float | None:
    """Return the probability of the answer's first token, if the objective is one of the output."""
    objective = question.first_objective
    if request.place or not isinstance(objective.answer, int) or not request.outputs_share_softmax:
        return None
    return float(logits.softmax(-1)[objective.answer])
