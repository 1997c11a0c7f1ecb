"""Score a graph's edges by each method, and test a circuit, on one batch of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations import circuits
from ...host.interventions.edges import Read, Recorded, SplitModel
from ...host.linear.rules import Rules
from ...host.linear.secants import Secants
from ...host.rounding import tolerance_of
from ...request import readings
from ...request.pairs import PairBatch
from ...text.positions import ModelInputs
from ...trace import Stream
from ...trace.graph import Outputs

Values = Float[Tensor, " batch"]


@dataclass(frozen=True)
class GraphBatch(PairBatch):
    """A batch of clean and corrupted rows, with the model that runs them as a graph."""

    model: SplitModel

    def reader(self, model_inputs: ModelInputs) -> Read:
        return partial(readings.read, self.request, model_inputs, self.asked)

    def values(self, activation: Tensor) -> Values:
        return readings.values_of(self.request, activation, self.asked)


@dataclass(frozen=True)
class Effects:
    scores: circuits.Scores
    gaps: Values
    # The effect of the whole stream before each layer, at each position.
    by_position: Float[Tensor, "batch layer dest"] | None = None
    neurons: Float[Tensor, "batch layer neuron"] | None = None

    def plus(self, other: "Effects") -> "Effects":
        parts = (
            name for name in ("scores", "by_position", "neurons") if vars(self)[name] is not None
        )
        return replace(self, **{name: vars(self)[name] + vars(other)[name] for name in parts})


def secants(pairs: GraphBatch) -> Effects:
    """Score by one backward pass through the secants, whose sums are checked."""
    model, rules = pairs.model, Secants()
    corrupted = model.linearise(pairs.reader(pairs.corrupted), rules).detached()
    clean = model.linearise(pairs.reader(pairs.clean), rules, since=corrupted)
    gaps, direction = pairs.secant(clean.activation, corrupted.activation)
    effects = _Change(model, clean, corrupted).effects(clean, corrupted, direction, gaps)
    tolerance = tolerance_of(pairs.request.host.weight)
    circuits.check_cuts(model.graph, effects.scores, effects.gaps, tolerance)
    return effects


def attribution_patching(pairs: GraphBatch) -> Effects:
    """Score by the gradient at the clean run (Syed et al. 2023)."""
    return eap_ig(pairs, steps=1)


def eap_ig(pairs: GraphBatch, steps: int) -> Effects:
    """Score by the mean gradient at points between the two inputs (Hanna et al. 2024)."""
    model, read = pairs.model, pairs.reader(pairs.clean)
    corrupted = model.record(pairs.reader(pairs.corrupted))
    clean = model.linearise(read, Rules())  # It is the path's last point.
    change, ends = (
        _Change(model, clean, corrupted),
        (corrupted.streams[0], clean.streams[0].detach()),
    )
    gaps = pairs.values(clean.activation) - pairs.values(corrupted.activation)

    def effects(run: Recorded) -> Effects:
        direction = readings.objective(pairs.request, run.activation, pairs.asked, True).direction
        return change.effects(run, run, direction / steps, gaps)

    total = effects(clean)
    del clean
    for step in range(steps - 1, 0, -1):
        total = total.plus(effects(model.linearise(read, Rules(), torch.lerp(*ends, step / steps))))
    return total


class _Change:
    """What differs between the clean run and the corrupted one."""

    @torch.no_grad()
    def __init__(self, model: SplitModel, clean: Recorded, corrupted: Recorded) -> None:
        self.model = model
        self.outputs = model.outputs(clean)[0].sub_(model.outputs(corrupted)[0])
        self.streams = [a - b for a, b in zip(clean.streams, corrupted.streams, strict=True)]
        self.neurons = [a - b for a, b in zip(clean.neurons, corrupted.neurons, strict=True)]

    @torch.no_grad()
    def effects(self, run: Recorded, other: Recorded, slope: Tensor, gaps: Values) -> Effects:
        """Read the change along the directions that `slope` has in a run."""
        model, graph = self.model, self.model.graph
        at_streams, at_heads, at_neurons = model.slopes(run, slope)
        scores = self.outputs.new_zeros(len(slope), *graph.edges.shape)
        readings = model.readings(run)
        others = readings if other is run else model.readings(other)
        for k, slopes in enumerate(at_heads):
            heads, inputs = graph.heads_of(k), graph.inputs_of(k)
            w = circuits.directions(slopes, readings[k], others[k])
            circuits.add_edges(scores, inputs, heads.start, w, self.outputs)
            # The stream's slope is the sum of its receivers', so the MLP has what the rest leave.
            rest = at_streams[k].to(w) - w.sum(1)
            if k + 1 < len(at_streams):
                rest, mlp = rest - at_streams[k + 1].to(w), slice(inputs.stop, inputs.stop + 1)
                circuits.add_edges(scores, mlp, heads.stop, rest[:, None], self.outputs)
        last = rest if model.ends_in_mlp else at_streams[-1].float()
        circuits.add_edges(scores, slice(-1, None), len(graph.senders), last[:, None], self.outputs)
        by_position = [
            (g * u).float().sum(-1).cpu() for g, u in zip(at_streams, self.streams, strict=True)
        ]
        neurons = [
            (g * u).float().reshape(len(slope), -1, u.shape[-1]).sum(1).cpu()
            for g, u in zip(at_neurons, self.neurons, strict=True)
        ]
        return Effects(
            scores.cpu() * graph.edges,
            gaps.cpu(),
            _by_layer(by_position[: graph.layers], graph.layers),
            _by_layer(neurons, graph.layers),
        )


def _by_layer(parts: list[Tensor], layers: int) -> Tensor | None:
    """Stack the layers' parts, with zeros for those above the objective."""
    if len({u.shape for u in parts}) != 1:
        return None
    return torch.stack([*parts, *[torch.zeros_like(parts[0])] * (layers - len(parts))], 1)


@torch.no_grad()
def routes(pairs: GraphBatch) -> Effects:
    """Score each edge by its sender's share in the receiver's input, as ALTI measures it."""
    model, graph, padded = pairs.model, pairs.model.graph, pairs.clean["decoder"]
    run = model.record(pairs.reader(pairs.clean))
    outputs, readings = model.outputs(run)[0], model.readings(run)
    centred = any(reading.norm.centres for reading in readings)
    scores = torch.zeros(len(outputs), *graph.edges.shape, dtype=torch.float32, device="cpu")
    # The scores are the prompt's alone, so of a long answer's runs only the first has any.
    lengths = padded.ids.new_tensor([question.length for question in pairs.asked])[:, None]
    everywhere = (padded.mask & (padded.mask.cumsum(1) <= lengths)) / lengths
    counts = padded.mask.new_tensor([question.goal.sign > 0 for question in pairs.asked])
    depths = graph.edges.shape[0] - graph.edges.flip(0).int().argmax(0)
    for seen in depths[graph.edges.any(0)].unique().tolist():
        shares = circuits.proximities(outputs, seen, centred).cpu()
        scores[:, :seen, depths == seen] = (shares * everywhere[:, None]).sum(2, keepdim=True)
        if seen == depths[-1]:
            explained = padded.marks([question.goal.pos for question in pairs.asked])
            scores[:, :seen, -1] = (shares * explained[:, None]).sum(2)
    gaps = pairs.values(run.activation) - pairs.values(pairs.reader(pairs.corrupted)())
    return Effects(scores * graph.edges * counts[:, None, None], gaps.cpu())


@torch.no_grad()
def activation_patching(pairs: GraphBatch, edges: Sequence[tuple[int, int]]) -> Effects:
    """Give what the objective really loses when each of some edges alone is corrupted."""
    graph, test = pairs.model.graph, Ablation.by_counterfactual(pairs)
    scores = torch.zeros(
        len(pairs.asked), *graph.edges.shape, dtype=torch.float32, device="cpu"
    ).masked_fill_(graph.edges, torch.nan)
    for sender, receiver in pairs.request.one_by_one(edges, "patching"):
        kept = graph.edges.clone()
        kept[sender, receiver] = False
        scores[:, sender, receiver] = test.whole - test.value(kept)
    return Effects(scores, test.whole - test.value(torch.zeros_like(graph.edges)))


class Ablation:
    """Runs in which every edge outside a circuit carries these outputs of its sender."""

    @torch.no_grad()
    def __init__(self, pairs: GraphBatch, outputs: Outputs, streams: Sequence[Stream]) -> None:
        self.pairs, self.outputs, self.streams = pairs, outputs, streams
        clean = pairs.model.record(pairs.reader(pairs.clean))
        pairs.model.readings(clean)  # This finds each layer's norm, which `value` needs.
        self.whole = pairs.values(clean.activation).cpu()

    @classmethod
    @torch.no_grad()
    def by_counterfactual(cls, pairs: GraphBatch) -> "Ablation":
        return cls(pairs, *pairs.model.outputs(pairs.model.record(pairs.reader(pairs.corrupted))))

    @torch.no_grad()
    def value(self, kept: Bool[Tensor, "sender receiver"]) -> Values:
        def feed(receivers: slice, outputs: Outputs, stream: int) -> Tensor:
            return circuits.inputs(kept[:, receivers], outputs, self.outputs, self.streams[stream])

        pairs = self.pairs
        return pairs.values(pairs.model.with_inputs(pairs.reader(pairs.clean), feed)).cpu()
