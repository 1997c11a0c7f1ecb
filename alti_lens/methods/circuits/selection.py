"""Read the circuit that is to be tested: a ranking of edges, or a set of members."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path

import numpy
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...errors import AltiError
from ...results.circuit import Circuit
from ...results.grouping import head_labels
from ...trace.graph import EdgeMask, Graph, place_index, without_place
from .ablation import Kept, NeuronMask
from .names import spelled_out
from .task import CircuitTask

Ranking = Float[Tensor, "sender receiver place"]  # NaN for an edge without a score.
_NEURON = re.compile(r"L(\d+)N(\d+)")


@dataclass(frozen=True)
class Members:
    """The edges, nodes and neurons of one circuit."""

    edges: EdgeMask
    nodes: Bool[Tensor, "sender place"]
    neurons: Mapping[int, NeuronMask] = field(default_factory=dict)  # By layer.

    @classmethod
    def of_edges(cls, edges: EdgeMask) -> "Members":
        return cls(edges, torch.zeros_like(edges[:, 0]))

    def own_edges(self, graph: Graph) -> EdgeMask:
        """Return the listed edges, and those that leave a listed head or MLP."""
        return (self.edges | self.nodes[:, None]) & graph.edges[..., None]

    def alone(self, graph: Graph) -> Kept:
        """Keep the circuit and nothing else, to test whether it is sufficient.

        Nodes need something to read, so with any node the embedding is kept too.
        """
        nodes, neurons = self.nodes.clone(), {}
        for layer, mask in self.neurons.items():
            mlp = graph.heads_of(layer).stop
            neurons[layer] = mask | self.nodes[mlp, :, None]
            nodes[mlp] |= mask.any(1)
        if nodes.any() and not nodes[0].any():
            nodes[0] = True
        return Kept(replace(self, nodes=nodes).own_edges(graph), neurons)

    def removed(self, graph: Graph) -> Kept:
        """Keep everything but the circuit, to test whether it is necessary."""
        edges = graph.edges[..., None] & ~self.own_edges(graph)
        return Kept(edges, {layer: ~mask for layer, mask in self.neurons.items()})

    def shuffled(self, graph: Graph, generator: torch.Generator) -> "Members":
        """Return a random circuit with as many edges, heads, MLPs and neurons of each layer."""

        def order(count: int) -> Tensor:
            return torch.randperm(count, generator=generator, device="cpu")

        exists = graph.edges[..., None].expand_as(self.edges)
        edges = torch.zeros_like(self.edges)
        edges[exists] = self.edges[exists][order(int(exists.sum()))]
        nodes = self.nodes.clone()
        for prefix in ("L", "MLP"):
            is_of_kind = nodes.new_tensor([name.startswith(prefix) for name in graph.senders])
            pool = (is_of_kind & graph.edges.any(1)).nonzero()[:, 0]
            nodes[pool] = self.nodes[pool[order(len(pool))]]
        neurons = {layer: mask[:, order(mask.shape[1])] for layer, mask in self.neurons.items()}
        return Members(edges, nodes, neurons)


def read(task: CircuitTask, circuit: object) -> tuple[CircuitTask, Ranking | Members]:
    """Return a circuit's ranking or its members, and the task with places if those have any."""
    if isinstance(circuit, os.PathLike) or (isinstance(circuit, str) and circuit.endswith(".json")):
        circuit = _read_mib(task, Path(circuit))
    if isinstance(circuit, Circuit):
        return _of_result(task, circuit)
    if isinstance(circuit, Tensor | numpy.ndarray) and circuit.ndim > 1:
        table = torch.as_tensor(circuit, device="cpu").detach()
        is_list_of_heads = table.shape[1:] == (2,) and table.dtype in (torch.int32, torch.int64)
        if not is_list_of_heads:
            return _of_table(task, table)
    if isinstance(circuit, Mapping) and circuit and all(map(_is_score, circuit.items())):
        return _of_scores(task, circuit)

    names = spelled_out(circuit)
    if any("@" in name for name in names):
        task = task.with_places()
    return task, _members(task, names)


def edge_indices(task: CircuitTask, edges: object) -> list[list[int]]:
    """Return the sender, receiver and place of each named edge."""
    names = spelled_out(edges)
    for name in names:
        if "->" not in name:
            raise AltiError(f"{name!r} is no edge. Write it as 'L7H3->L9H9.q'.")
        if "@" in name and not task.places:
            raise AltiError(f"The edge {name!r} has a position. Pass positions=True.")
    return _members(task, names).edges.nonzero().tolist()


def _is_score(entry: tuple[object, object]) -> bool:
    key, value = entry
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
    return is_number and not isinstance(value, bool) and not isinstance(key, int)


def _of_result(task: CircuitTask, circuit: Circuit) -> tuple[CircuitTask, Ranking]:
    """Return the scores of a result of `al.circuit`, unless they are for another model or place."""
    fields = task.about()
    theirs, ours = circuit.info, fields["info"]
    # One model has other weights in another dtype or host, and then only its name can tell.
    forms = {(info.dtype, info.host, info.weight_processing) for info in (theirs, ours)}
    is_same_model = (
        theirs.weights == ours.weights if len(forms) == 1 else theirs.model == ours.model
    )
    if not is_same_model:
        raise AltiError(
            f"This circuit is of another model, {theirs.model}. Use a circuit of this model. To "
            "test whether it transfers, pass its scores or its top edges, such as circuit.top(100)."
        )
    if circuit.at != fields["at"] or circuit._graph != task.model.graph:
        raise AltiError(
            f"This circuit's edges were scored for at={circuit.at!r}, and the test has "
            f"at={fields['at']!r}. Pass the same at=, or its top edges, such as circuit.top(100)."
        )
    if circuit.scores_by_place is None:
        return task, circuit.scores[..., None]
    task = task.with_places()
    if task.places != circuit.places:
        raise AltiError(
            f"This circuit has edges at {[*circuit.places]}, and these prompts have "
            f"{[*task.places]}. Pass prompts of the same length, or the same spans=."
        )
    return task, circuit.scores_by_place


def _of_table(task: CircuitTask, table: Tensor) -> tuple[CircuitTask, Ranking | Members]:
    """Read a tensor of scores, a mask of edges, or a `[layer, head]` mask of heads."""
    graph = task.model.graph
    is_mask = bool(((table == 0) | (table == 1)).all())
    if is_mask and table.shape == (graph.layers, graph.heads):
        labels = zip(head_labels(*table.shape), table.flatten().tolist(), strict=True)
        return task, _members(task, [label for label, is_kept in labels if is_kept])
    shape = tuple(graph.edges.shape)
    if table.ndim == 3:
        task = task.with_places()
        shape = (*shape, len(task.places))
    if table.shape != shape:
        raise AltiError(
            f"The circuit's scores have shape {list(table.shape)}, and this model's graph has "
            f"{list(shape)}. Use a circuit of this model, or a [layer, head] mask of its heads."
        )
    table = table.reshape(*graph.edges.shape, -1)
    if is_mask:
        return task, Members.of_edges(table.bool() & graph.edges[..., None])
    return task, table.float()


def _of_scores(task: CircuitTask, scores: Mapping[object, float]) -> tuple[CircuitTask, Ranking]:
    """Read a dict from edges to their scores."""
    named = [(name, float(score)) for edge, score in scores.items() for name in spelled_out([edge])]
    if any("@" in name for name, _ in named):
        task = task.with_places()
    shape = *task.model.graph.edges.shape, len(task.places) or 1
    ranking = torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")
    for name, score in named:
        if "->" not in name:
            raise AltiError(f"{name!r} has a score, and is no edge. Give heads as a list.")
        sender, receivers, place = _edge(task, name)
        ranking[sender, receivers, place] = score
    return task, ranking


def _read_mib(task: CircuitTask, path: Path) -> dict[str, float] | list[str]:
    """Return the scores in one of MIB's files, or else the edges that it marks as `in_graph`."""
    try:
        content = json.loads(path.expanduser().read_bytes())
        config, edges = dict(content.get("cfg", {})), dict(content["edges"])
        entries = {
            name: entry if isinstance(entry, dict) else {"score": entry}
            for name, entry in edges.items()
        }
        scores = {
            name: float(entry["score"])
            for name, entry in entries.items()
            if entry.get("score") is not None
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise AltiError(f"{path} is no importances.json in MIB's format ({error!r}).") from error
    graph, d_model = task.model.graph, task.request.host.weight.shape[1]
    for name, ours in {
        "n_layers": graph.layers,
        "n_heads": graph.heads,
        "d_model": d_model,
    }.items():
        if config.get(name, ours) != ours:
            raise AltiError(
                f"{path.name} is of a model whose {name} is {config[name]}, and this one's is "
                f"{ours}. Use a circuit of this model."
            )
    if any(scores.values()):
        return scores
    members = [name for name, entry in entries.items() if entry.get("in_graph")]
    if not members:
        raise AltiError(f"No edge in {path.name} has a score or is in_graph. Export it again.")
    return members


def _members(task: CircuitTask, names: list[str]) -> Members:
    graph, n_places = task.model.graph, len(task.places) or 1
    edges = torch.zeros(*graph.edges.shape, n_places, dtype=torch.bool, device="cpu")
    nodes, neurons = torch.zeros_like(edges[:, 0]), dict[int, NeuronMask]()
    for name in names:
        if "->" in name:
            sender, receivers, place = _edge(task, name)
            edges[sender, receivers, place] = True
            continue
        node, where = without_place(name)
        neuron = _NEURON.fullmatch(node)
        if neuron is None:
            nodes[graph.sender(node), _place(task, where)] = True
            continue
        layer, index = int(neuron[1]), int(neuron[2])
        count = task.count_neurons(layer)
        if index >= count:
            raise AltiError(f"{name!r} is no neuron: that MLP has {count} that can be ablated.")
        mask = neurons.setdefault(layer, edges.new_zeros(n_places, count))
        mask[_place(task, where), index] = True
    return Members(edges, nodes, neurons)


def _edge(task: CircuitTask, name: str) -> tuple[int, list[int], int | slice]:
    """Return an edge's sender, its receivers (three for a whole head), and its place."""
    graph = task.model.graph
    (start, start_place), (end, end_place) = map(without_place, name.split("->"))
    sender, receivers = graph.sender(start), graph.inputs(end)
    if not graph.edges[sender, receivers].all():
        raise AltiError(f"There is no edge {name!r}: a sender must write before it is read.")
    if start_place and end_place and _place(task, start_place) != _place(task, end_place):
        raise AltiError(
            f"There is no edge {name!r}: an edge stays at one position, and only a head moves "
            "information. Name the edge into that head's key or value, and the edge out of it."
        )
    return sender, receivers, _place(task, start_place or end_place)


def _place(task: CircuitTask, place: str | None) -> int | slice:
    """Return the index of a place. A name without a place stands for all of them."""
    return slice(None) if place is None else place_index(task.places, place)
