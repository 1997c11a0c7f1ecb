"""Score the edges of the model's graph, on one batch of clean and corrupted prompts.

An edge runs from a sender (the embedding, a head or an MLP) to a receiver (a head's query, key or
value, an MLP or the output). The methods that use a gradient share these steps:

1. Run the corrupted and the clean prompts, and subtract each sender's two outputs.
2. Take the objective's gradient at each receiver's input.
3. Score each edge by the receiver's gradient times the change in the sender's output.

They differ in step 2. Attribution patching uses the clean run's gradient: Syed, Rager and Conmy
(2023), "Attribution Patching Outperforms Automated Circuit Discovery". EAP-IG averages it along the
line between the two inputs: Hanna, Pezzelle and Belinkov (2024), "Have Faith in Faithfulness". The
secants replace each derivative by a secant's slope between the two runs (docs/methods.md).

Activation patching instead runs the model once for each edge, and `routes` uses ALTI's shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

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
        """Return a function that runs these inputs and returns the objective's activation."""
        return partial(readings.read, self.request, model_inputs, self.asked)

    def values(self, activation: Tensor) -> Values:
        """Return each row's objective at this activation."""
        return readings.values_of(self.request, activation, self.asked)


@dataclass(frozen=True)
class Effects:
    """What an edge method returns for one batch."""

    scores: circuits.Scores
    gaps: Values  # The clean run's objective minus the corrupted run's.
    # The effect of the whole residual stream before each layer, at each position.
    by_position: Float[Tensor, "batch layer dest"] | None = None
    neurons: Float[Tensor, "batch layer neuron"] | None = None

    def plus(self, other: "Effects") -> "Effects":
        """Return the sum of two effects on the same batch. The gaps stay as they are."""
        totals = {
            name: getattr(self, name) + getattr(other, name)
            for name in ("scores", "by_position", "neurons")
            if getattr(self, name) is not None
        }
        return replace(self, **totals)


def secants(pairs: GraphBatch) -> Effects:
    """Score by one backward pass through the secants, and check that the scores add up."""
    model, rules = pairs.model, Secants()
    corrupted = model.linearise(pairs.reader(pairs.corrupted), rules).detached()
    clean = model.linearise(pairs.reader(pairs.clean), rules, since=corrupted)
    gaps, direction = pairs.secant(clean.activation, corrupted.activation)
    effects = _Change(model, clean, corrupted).effects(clean, corrupted, direction, gaps)
    tolerance = max(tolerance_of(pairs.request.host.weight), rules.tolerance)
    circuits.check_cuts(model.graph, effects.scores, effects.gaps, tolerance)
    return effects


def attribution_patching(pairs: GraphBatch) -> Effects:
    """Score by the gradient at the clean run."""
    return _by_gradients(pairs, [1.0])


def eap_ig(pairs: GraphBatch, steps: int) -> Effects:
    """Score by the mean gradient at points between the two inputs.

    The points are MIB's: they include the corrupted input, and leave out the clean one.
    """
    return _by_gradients(pairs, [step / steps for step in range(steps)])


def _by_gradients(pairs: GraphBatch, fractions: list[float]) -> Effects:
    """Score by the mean gradient at these fractions of the way from corrupted to clean input."""
    model, read = pairs.model, pairs.reader(pairs.clean)
    corrupted = model.record(pairs.reader(pairs.corrupted))
    clean = model.linearise(read, Rules()) if fractions == [1.0] else model.record(read)
    change = _Change(model, clean, corrupted)
    gaps = pairs.values(clean.activation) - pairs.values(corrupted.activation)

    def effects_at(fraction: float) -> Effects:
        run = clean
        if fraction != 1:
            point = torch.lerp(corrupted.streams[0], clean.streams[0], fraction)
            run = model.linearise(read, Rules(), point)
        objective = readings.objective(pairs.request, run.activation, pairs.asked, across_runs=True)
        return change.effects(run, run, objective.direction / len(fractions), gaps)

    return reduce(Effects.plus, map(effects_at, fractions))


class _Change:
    """The clean run's activations minus the corrupted run's."""

    @torch.no_grad()
    def __init__(self, model: SplitModel, clean: Recorded, corrupted: Recorded) -> None:
        self.model = model
        self.outputs = model.outputs(clean)[0].sub_(model.outputs(corrupted)[0])
        self.streams = [a - b for a, b in zip(clean.streams, corrupted.streams, strict=True)]
        self.neurons = [a - b for a, b in zip(clean.neurons, corrupted.neurons, strict=True)]

    @torch.no_grad()
    def effects(self, run: Recorded, other: Recorded, gradient: Tensor, gaps: Values) -> Effects:
        """Pull the objective's `gradient` back through `run`, and multiply it by the change.

        `other` is the run at the far end of the secants, or `run` itself for a plain gradient.
        """
        model, graph = self.model, self.model.graph
        batch_size = len(gradient)
        at_streams, at_heads, at_neurons = model.pull_gradients(run, gradient)
        scores = self.outputs.new_zeros(batch_size, *graph.edges.shape)
        head_inputs = model.readings(run)
        other_inputs = head_inputs if other is run else model.readings(other)
        for layer, head_gradients in enumerate(at_heads):
            heads, receivers = graph.heads_of(layer), graph.inputs_of(layer)
            at_receivers = circuits.directions(
                head_gradients, head_inputs[layer], other_inputs[layer]
            )
            circuits.add_edges(scores, receivers, heads.start, at_receivers, self.outputs)
            # The residual stream's gradient is the sum of all later receivers' gradients. The MLP's
            # is what remains without those of this layer's heads and of the next layer's stream.
            rest = at_streams[layer].to(at_receivers) - at_receivers.sum(1)
            if layer + 1 < len(at_streams):
                rest = rest - at_streams[layer + 1].to(at_receivers)
                mlp = slice(receivers.stop, receivers.stop + 1)
                circuits.add_edges(scores, mlp, heads.stop, rest[:, None], self.outputs)
        at_output = rest if model.ends_in_mlp else at_streams[-1].float()
        circuits.add_edges(
            scores, slice(-1, None), len(graph.senders), at_output[:, None], self.outputs
        )
        by_position = [
            (grad * change).float().sum(-1).cpu()
            for grad, change in zip(at_streams, self.streams, strict=True)
        ]
        neurons = [
            (grad * change).float().reshape(batch_size, -1, change.shape[-1]).sum(1).cpu()
            for grad, change in zip(at_neurons, self.neurons, strict=True)
        ]
        return Effects(
            scores.cpu() * graph.edges,
            gaps.cpu(),
            _by_layer(by_position[: graph.layers], graph.layers),
            _by_layer(neurons, graph.layers),
        )


def _by_layer(parts: list[Tensor], n_layers: int) -> Tensor | None:
    """Stack the layers' parts, with zeros for the layers above the objective.

    Return None if there are no parts, or if their shapes differ.
    """
    if len({part.shape for part in parts}) != 1:
        return None
    zeros = [torch.zeros_like(parts[0])] * (n_layers - len(parts))
    return torch.stack(parts + zeros, 1)


@torch.no_grad()
def routes(pairs: GraphBatch) -> Effects:
    """Score each edge by its sender's share in the receiver's input, as ALTI measures it."""
    model, graph, padded = pairs.model, pairs.model.graph, pairs.clean["decoder"]
    run = model.record(pairs.reader(pairs.clean))
    outputs = model.outputs(run)[0]
    centred = any(head_input.norm.centres for head_input in model.readings(run))
    scores = torch.zeros(len(outputs), *graph.edges.shape, dtype=torch.float32, device="cpu")

    # The scores are means over the prompt's positions, which leaves out a forced answer. They
    # ignore the answer, so the run of an incorrect answer must not count them a second time.
    lengths = padded.ids.new_tensor([question.length for question in pairs.asked])[:, None]
    position_weights = (padded.mask & (padded.mask.cumsum(1) <= lengths)) / lengths
    is_counted = padded.mask.new_tensor(
        [question.first_objective.sign > 0 for question in pairs.asked]
    )

    # A receiver's depth is how many of the first senders it reads. Equal depths have equal shares.
    depths = graph.edges.shape[0] - graph.edges.flip(0).int().argmax(0)
    for depth in depths[graph.edges.any(0)].unique().tolist():
        shares = circuits.proximities(outputs, depth, centred).cpu()
        mean_shares = (shares * position_weights[:, None]).sum(2, keepdim=True)
        scores[:, :depth, depths == depth] = mean_shares
        if depth == depths[-1]:  # The output is read at the explained position alone.
            explained = padded.marks([question.first_objective.pos for question in pairs.asked])
            scores[:, :depth, -1] = (shares * explained[:, None]).sum(2)
    gaps = pairs.values(run.activation) - pairs.values(pairs.reader(pairs.corrupted)())
    return Effects(scores * graph.edges * is_counted[:, None, None], gaps.cpu())


@torch.no_grad()
def activation_patching(pairs: GraphBatch, edges: Sequence[tuple[int, int]]) -> Effects:
    """Return what the objective loses when each of `edges` alone is corrupted. Others get NaN."""
    graph, ablation = pairs.model.graph, Ablation.by_counterfactual(pairs)
    scores = torch.zeros(len(pairs.asked), *graph.edges.shape, dtype=torch.float32, device="cpu")
    scores.masked_fill_(graph.edges, torch.nan)
    for sender, receiver in pairs.request.one_by_one(edges, "patching"):
        kept = graph.edges.clone()
        kept[sender, receiver] = False
        scores[:, sender, receiver] = ablation.unablated - ablation.value(kept)
    return Effects(scores, ablation.unablated - ablation.value(torch.zeros_like(graph.edges)))


class Ablation:
    """Runs the clean prompts with every edge outside a circuit ablated.

    An ablated edge carries its sender's entry in `outputs`. `streams` are the residual streams
    that those outputs add up to.
    """

    @torch.no_grad()
    def __init__(self, pairs: GraphBatch, outputs: Outputs, streams: Sequence[Stream]) -> None:
        self.pairs, self.outputs, self.streams = pairs, outputs, streams
        clean = pairs.model.record(pairs.reader(pairs.clean))
        pairs.model.readings(clean)  # This finds each layer's norm, which `value` needs.
        self.unablated = pairs.values(clean.activation).cpu()  # With nothing ablated.

    @classmethod
    @torch.no_grad()
    def by_counterfactual(cls, pairs: GraphBatch) -> "Ablation":
        """Return the ablation in which an edge carries its activation from the corrupted run."""
        corrupted = pairs.model.record(pairs.reader(pairs.corrupted))
        outputs, streams = pairs.model.outputs(corrupted)
        del corrupted  # Free it before the clean run.
        return cls(pairs, outputs, streams)

    @torch.no_grad()
    def value(self, kept: Bool[Tensor, "sender receiver"]) -> Values:
        """Return each row's objective when only the `kept` edges are left intact."""

        def inputs_of_receivers(receivers: slice, outputs: Outputs, stream: int) -> Tensor:
            return circuits.inputs(kept[:, receivers], outputs, self.outputs, self.streams[stream])

        pairs = self.pairs
        activation = pairs.model.with_inputs(pairs.reader(pairs.clean), inputs_of_receivers)
        return pairs.values(activation).cpu()
