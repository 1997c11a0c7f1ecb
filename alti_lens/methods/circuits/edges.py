"""Score a graph's edges by each method, and test a circuit, on one batch of pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations import circuits
from ...host.interventions.edges import Recorded, SplitModel
from ...host.linear.secants import Secants
from ...host.rounding import tolerance_of
from ...request import readings as trials
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import Feed
from ...trace import Stream
from ...trace.graph import Outputs

Values = Float[Tensor, " batch"]


@dataclass(frozen=True)
class Pairs:
    """A batch of clean and corrupted rows, with the model that runs them."""

    request: Request
    model: SplitModel
    asked: Sequence[Question]
    clean: Feed
    corrupted: Feed

    def reader(self, feed: Feed) -> Callable[[], Tensor]:
        return partial(trials.read, self.request, feed, self.asked)

    def values(self, activation: Tensor) -> Values:
        return trials.comparable_objective(self.request, self.asked, activation)


@dataclass(frozen=True)
class Effects:
    scores: circuits.Scores
    gaps: Values
    # The effect of the whole stream before each layer, at each position.
    by_position: Float[Tensor, "batch layer dest"] | None = None
    neurons: Float[Tensor, "batch layer neuron"] | None = None


@torch.inference_mode(False)
@torch.enable_grad()
def secants(pairs: Pairs) -> Effects:
    """Score by one backward pass through the secants, whose sums are checked."""
    model, mode = pairs.model, Secants()
    corrupted = model.record(pairs.reader(pairs.corrupted), mode=mode).detached()
    clean = model.record(pairs.reader(pairs.clean), mode=mode)
    slope, gaps = trials.secant(pairs.values, clean.activation, corrupted.activation)
    effects = _Change(model, clean, corrupted).effects(clean, corrupted, slope, gaps)
    circuits.check_cuts(
        model.graph, effects.scores, effects.gaps, tolerance_of(pairs.request.host.weight)
    )
    return effects


@torch.inference_mode(False)
@torch.enable_grad()
def integrated(pairs: Pairs, steps: int) -> Effects:
    """Score by EAP-IG (Hanna et al. 2024). With one step, that is attribution patching."""
    model, read = pairs.model, pairs.reader(pairs.clean)
    with torch.no_grad():
        corrupted = model.record(pairs.reader(pairs.corrupted))
    run = model.record(read)  # The clean run is the path's last point.
    change, ends = _Change(model, run, corrupted), (corrupted.streams[0], run.streams[0].detach())
    gaps = (pairs.values(run.activation) - pairs.values(corrupted.activation)).detach()
    total: list[Tensor | None] = []
    for step in range(steps, 0, -1):
        if step < steps:
            run = model.record(read, start=torch.lerp(*ends, step / steps))
        (slope,) = torch.autograd.grad(pairs.values(run.activation).sum(), run.activation)
        found = change.effects(run, run, slope / steps, gaps)
        parts: list[Any] = [found.scores, found.by_position, found.neurons]
        so_far: list[Any] = total or [0] * len(parts)
        total = [u if u is None else u + v for u, v in zip(parts, so_far, strict=True)]
    return Effects(total[0], found.gaps, *total[1:])  # type: ignore[arg-type]


class _Change:
    """What differs between the clean run and the corrupted one."""

    @torch.no_grad()
    def __init__(self, model: SplitModel, clean: Recorded, corrupted: Recorded) -> None:
        self.model = model
        self.outputs = model.outputs(clean)[0].sub_(model.outputs(corrupted)[0])
        self.streams = [a - b for a, b in zip(clean.streams, corrupted.streams, strict=True)]
        self.neurons = [a - b for a, b in zip(clean.neurons, corrupted.neurons, strict=True)]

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
def routes(pairs: Pairs) -> Effects:
    """Score each edge by its sender's share in the receiver's input, as ALTI measures it."""
    model, graph, padded = pairs.model, pairs.model.graph, pairs.clean["decoder"]
    run = model.record(pairs.reader(pairs.clean))
    outputs, readings = model.outputs(run)[0], model.readings(run)
    centred = any(reading.norm.centres for reading in readings)
    scores = torch.zeros(len(outputs), *graph.edges.shape, dtype=torch.float32, device="cpu")
    everywhere = padded.mask / padded.mask.sum(1, keepdim=True)
    depths = graph.edges.shape[0] - graph.edges.flip(0).int().argmax(0)
    for seen in depths[graph.edges.any(0)].unique().tolist():
        shares = circuits.proximities(outputs, seen, centred).cpu()
        scores[:, :seen, depths == seen] = (shares * everywhere[:, None]).sum(2, keepdim=True)
        if seen == depths[-1]:
            explained = padded.marks([question.goal.pos for question in pairs.asked])
            scores[:, :seen, -1] = (shares * explained[:, None]).sum(2)
    gaps = pairs.values(run.activation) - pairs.values(pairs.reader(pairs.corrupted)())
    return Effects(scores * graph.edges, gaps.cpu())


@torch.no_grad()
def patched(pairs: Pairs, edges: Sequence[tuple[int, int]]) -> Effects:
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
    def __init__(self, pairs: Pairs, outputs: Outputs, streams: Sequence[Stream]) -> None:
        self.pairs, self.outputs, self.streams = pairs, outputs, streams
        clean = pairs.model.record(pairs.reader(pairs.clean))
        pairs.model.readings(clean)  # This finds each layer's norm, which `value` needs.
        self.whole = pairs.values(clean.activation).cpu()

    @classmethod
    @torch.no_grad()
    def by_counterfactual(cls, pairs: Pairs) -> "Ablation":
        return cls(pairs, *pairs.model.outputs(pairs.model.record(pairs.reader(pairs.corrupted))))

    @torch.no_grad()
    def value(self, kept: Bool[Tensor, "sender receiver"]) -> Values:
        def feed(receivers: slice, outputs: Outputs, stream: int) -> Tensor:
            return circuits.inputs(kept[:, receivers], outputs, self.outputs, self.streams[stream])

        pairs = self.pairs
        return pairs.values(pairs.model.with_inputs(pairs.reader(pairs.clean), feed)).cpu()
