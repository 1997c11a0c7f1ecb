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

Under mean or zero ablation, the means or zeros take the place of the corrupted run's outputs.
`routes` uses ALTI's shares instead, and patching.py has activation patching.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations import circuits
from ...host.interventions.edges import Activations, Read, Recorded
from ...host.linear.rules import Rules
from ...host.linear.secants import Secants
from ...host.rounding import tolerance_of
from ...request import readings
from ...trace import Stream
from ...trace.graph import ROLES, Outputs
from .ablation import Kept, objective_with
from .batch import GraphBatch, Values, corrupted_run


@dataclass(frozen=True)
class Effects:
    """What an edge method returns for one batch."""

    scores: circuits.Scores
    gaps: Values  # The clean run's objective minus the corrupted run's.
    # The effect of the whole residual stream before each layer, at each position or span.
    by_position: Float[Tensor, "batch layer group"] | None = None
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
    return _secants_between(pairs, pairs.reader(pairs.corrupted), None, None)


def segmented_secants(pairs: GraphBatch, steps: int) -> Effects:
    """Cut the line between the two inputs into segments, and sum the secants of each segment."""
    read = pairs.reader(pairs.clean)
    corrupted_input = pairs.model.record(pairs.reader(pairs.corrupted)).streams[0]
    clean_input = pairs.model.record(read).streams[0]
    points = (torch.lerp(corrupted_input, clean_input, step / steps) for step in range(steps + 1))
    segments = [_secants_between(pairs, read, start, end) for start, end in pairwise(points)]
    gaps = torch.stack([segment.gaps for segment in segments]).sum(0)
    return replace(reduce(Effects.plus, segments), gaps=gaps)


def _secants_between(
    pairs: GraphBatch, read_start: Read, start: Stream | None, end: Stream | None
) -> Effects:
    """Score by the secants from one run to the clean prompts' run.

    `start` and `end` replace the first block's input in the two runs.
    """
    model, rules = pairs.model, Secants()
    first = model.linearise(read_start, rules, start).detached()
    second = model.linearise(pairs.reader(pairs.clean), rules, end, since=first)
    gaps, direction = pairs.secant(second.activation, first.activation)
    change = _Change(pairs, second, model.activations(first))
    effects = change.effects(second, first, direction, gaps)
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
    clean = model.linearise(read, Rules()) if fractions == [1.0] else model.record(read)
    if pairs.baseline is corrupted_run:
        corrupted = model.record(pairs.reader(pairs.corrupted))
        baseline, start = model.activations(corrupted), corrupted.streams[0]
        empty = pairs.values(corrupted.activation)
    else:
        model.readings(clean)  # This finds each layer's norm, which the ablated run needs.
        baseline = pairs.baseline(pairs, clean)
        start = baseline.embedding.to(clean.streams[0])
        no_edges = torch.zeros_like(model.graph.edges[..., None])
        empty = objective_with(pairs, baseline, Kept(no_edges))
    gaps = pairs.values(clean.activation).cpu() - empty.cpu()
    change = _Change(pairs, clean, baseline)
    del baseline

    def effects_at(fraction: float) -> Effects:
        run = clean
        if fraction != 1:
            run = model.linearise(read, Rules(), torch.lerp(start, clean.streams[0], fraction))
        objective = readings.objective(pairs.request, run.activation, pairs.asked, across_runs=True)
        return change.effects(run, run, objective.direction / len(fractions), gaps)

    return reduce(Effects.plus, map(effects_at, fractions))


class _Change:
    """The clean run's activations minus those that ablation puts in their place."""

    @torch.no_grad()
    def __init__(self, batch: GraphBatch, clean: Recorded, baseline: Activations) -> None:
        self.batch, real = batch, batch.model.activations(clean)
        change = real.with_tensors(map(torch.sub, real.by_token(), baseline.by_token()))
        self.outputs = batch.model.outputs(change)
        self.streams, self.neurons = change.streams[::2], change.neurons

    @torch.no_grad()
    def effects(self, run: Recorded, other: Recorded, gradient: Tensor, gaps: Values) -> Effects:
        """Pull the objective's `gradient` back through `run`, and multiply it by the change.

        `other` is the run at the far end of the secants, or `run` itself for a plain gradient.
        """
        batch, model, graph = self.batch, self.batch.model, self.batch.model.graph
        at_streams, at_heads, at_neurons = model.pull_gradients(run, gradient)
        scores = self.outputs.new_zeros(len(gradient), *graph.edges.shape, batch.n_places)

        def score(direction: circuits.Directions, change: Outputs) -> circuits.Scores:
            return circuits.edge_scores(direction, change, batch.places, batch.n_places)

        head_inputs = model.readings(run)
        other_inputs = head_inputs if other is run else model.readings(other)
        # All layers use this memory in turn.
        at_receivers = self.outputs.new_empty(len(ROLES) * graph.heads + 1, *self.outputs.shape[1:])
        for layer, head_gradients in enumerate(at_heads):
            heads, receivers = graph.heads_of(layer), graph.inputs_of(layer)
            # The residual stream's gradient is the sum of all later receivers' gradients.
            total = at_streams[layer].float()
            if layer + 1 < len(at_streams):
                total = total - at_streams[layer + 1].to(total)
            reading = head_inputs[layer]
            at_receivers = at_receivers.to(reading.stream.device)
            circuits.directions(head_gradients, total, reading, other_inputs[layer], at_receivers)
            into_layer = score(at_receivers, self.outputs[: heads.stop])
            by_role = into_layer[:, :, :-1].unflatten(2, (len(ROLES), -1))
            scores[:, : heads.stop, receivers] = by_role.transpose(2, 3).flatten(2, 3)
            scores[:, : heads.stop, receivers.stop] = into_layer[:, :, -1]
        at_output = at_receivers[-1] if model.ends_in_mlp else at_streams[-1].float()
        scores[:, : len(self.outputs), -1] = score(at_output[None], self.outputs)[:, :, 0]

        by_position = [
            self._by_group((grad.to(change) * change).sum(-1).cpu())
            for grad, change in zip(at_streams, self.streams, strict=True)
        ]
        neurons = [
            (grad.reshape(change.shape) * change).float().sum(1).cpu()
            for grad, change in zip(at_neurons, self.neurons, strict=True)
        ]
        return Effects(
            scores.cpu().mul_(graph.edges[..., None]),
            gaps.cpu(),
            _by_layer(by_position[: graph.layers], graph.layers),
            _by_layer(neurons, graph.layers),
        )

    def _by_group(self, by_token: Float[Tensor, "batch dest"]) -> Float[Tensor, "batch group"]:
        """Sum each row's tokens by position or span, without its padding."""
        padded = self.batch.clean[self.batch.request.last]
        pairs = enumerate(self.batch.pairs)
        return torch.stack([pair.by_group(by_token[b, padded.real(b)]) for b, pair in pairs])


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
    outputs = model.outputs(model.activations(run))
    centred = any(head_input.norm.centres for head_input in model.readings(run))
    scores = torch.zeros(len(pairs.pairs), *graph.edges.shape, dtype=torch.float32, device="cpu")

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
    scores *= graph.edges * is_counted[:, None, None]
    return Effects(scores[..., None], gaps.cpu())
