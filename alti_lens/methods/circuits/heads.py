"""Score heads and tokens by patching: put a corrupted activation into the clean run.

1. Run the corrupted prompt, and keep the first block's input and each head's output.
2. Run the clean prompt.
3. Score each head and each group of tokens, in one of three ways:
   - Activation patching runs the model again with that one activation corrupted, and measures what
     the objective loses.
   - Attribution patching estimates that loss as a gradient times the activation's change: Nanda
     (2023), "Attribution Patching: Activation Patching At Industrial Scale".
   - The secants split the whole gap between the two runs exactly (docs/methods.md).

The tests check the first two against TransformerLens's own tools, which need prompts of one length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...host.interventions.patches import Patches
from ...host.interventions.shortcuts import Shortcuts
from ...host.linear.rules import Rules
from ...host.linear.secants import Secants
from ...request import memory, readings
from ...request.memory import MemoryNeeds
from ...request.pairs import Pair, PairBatch
from ...request.request import Request, in_order
from ...text.positions import ModelInputs
from ...trace import Stream
from . import trials

_PATH_POINTS = 8  # How many gradients are integrated between the corrupted and the clean embedding.


class HeadScores(NamedTuple):
    """One pair's scores for every head and every group of tokens."""

    heads: Float[Tensor, "layer head"]
    tokens: Float[Tensor, " group"]


@torch.no_grad()
def activation_patching(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Patch each head, and each group of tokens, in a trial of its own."""
    host, shortcuts = request.host, Shortcuts(request.host)
    stream_site, *head_sites = _sites(request)
    input_sites = [f"{layer.block}.{layer.input}" for layer in host.layers()]
    # Trials share work only within a pass, so all the heads of a layer should fit in one.
    n_copies = host.n_heads + 1
    by_index: dict[int, HeadScores] = {}
    for group, batch in _batches(request, pairs, memory.for_forward(host), n_copies):
        corrupted, _ = _activations(batch, batch.corrupted, _sites(request))
        with shortcuts.watching():
            clean, activation = _activations(batch, batch.clean, input_sites + head_sites)
        whole = readings.values_of(request, activation, batch.asked)

        heads = torch.zeros(len(group), host.n_layers, host.n_heads, device="cpu").float()
        reached = [(layer, site) for layer, site in enumerate(head_sites) if site in corrupted]
        for layer, site in request.one_by_one(reached, "patching"):
            stream = clean[input_sites[layer]]
            patches = Patches(layer, site, stream, corrupted[site], trials.each_head(batch))
            heads[:, layer] = trials.losses(batch, shortcuts, patches, clean[site], whole)
        stream = clean[stream_site]
        patches = Patches(0, stream_site, stream, corrupted[stream_site], trials.each_group(batch))
        tokens = trials.losses(batch, shortcuts, patches, stream, whole)
        by_index |= {k: HeadScores(heads[b], tokens[b]) for b, k in enumerate(group)}
    return in_order(by_index)


def attribution_patching(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Estimate activation patching by a gradient times the change in the activation.

    For a head that is the gradient of the clean run. Swapping a token is too large a change for
    that, so there the gradient is integrated along the line between the two embeddings.
    """
    by_index: dict[int, HeadScores] = {}
    for group, batch in _batches(request, pairs, memory.for_gradients(request.host)):
        corrupted, _ = _activations(batch, batch.corrupted, _sites(request))
        corrupted_stream, *corrupted_heads = corrupted.values()
        head_sites = _sites(request)[1:]
        run = readings.linearise(request, batch.clean, batch.asked, Rules(), keep=head_sites)
        objective = readings.objective(request, run.output, batch.asked, across_runs=True)
        backward = run.pull(objective.direction)
        heads = _by_head(batch, run.kept, corrupted_heads, backward.kept)

        change = run.inputs[0].detach() - corrupted_stream
        gradient = _mean_gradient(batch, corrupted_stream, change)
        by_index |= zip(group, _by_row(batch, heads, (change * gradient).sum(-1)), strict=True)
    return in_order(by_index)


def _mean_gradient(batch: PairBatch, start: Stream, change: Stream) -> Stream:
    """Return the mean gradient at the first block's input, on the line from `start` by `change`."""
    request, path = batch.request, readings.path_points(_PATH_POINTS)
    room = request.batch_tokens or memory.small_batch_tokens(request.host)
    per_pass = trials.copies_per_pass(batch, room)
    total = torch.zeros_like(change, dtype=torch.float32)
    for first in range(0, len(path), per_pass):
        fractions, weights = zip(*path[first : first + per_pass], strict=True)
        copies = PairBatch(request, [*batch.pairs] * len(fractions))
        points = torch.cat([start + fraction * change for fraction in fractions])
        run = readings.linearise(
            request, copies.clean, copies.asked, Rules(), start=lambda _, points=points: points
        )
        objective = readings.objective(request, run.output, copies.asked, across_runs=True)
        gradients = run.pull(objective.direction).inputs[0].split(len(change))
        for weight, gradient in zip(weights, gradients, strict=True):
            total += weight * gradient
    return total


def secants(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Split the gap between the two runs among the tokens exactly, and score each head too."""
    by_index: dict[int, HeadScores] = {}
    for group, batch in _batches(request, pairs, memory.for_secants(request.host)):
        linearise = partial(
            readings.linearise,
            request,
            asked=batch.asked,
            rules=Secants(),
            keep=_sites(request)[1:],
        )
        corrupted = linearise(batch.corrupted).detached()
        clean = linearise(batch.clean, since=corrupted)
        backward = clean.pull(batch.secant(clean.output, corrupted.output).direction)
        heads = _by_head(batch, clean.kept, corrupted.kept, backward.kept)
        by_index |= zip(group, _by_row(batch, heads, backward.by_position), strict=True)
    return in_order(by_index)


def _by_head(
    batch: PairBatch,
    clean: Sequence[Tensor],
    corrupted: Sequence[Tensor],
    gradients: Sequence[Tensor],
) -> Float[Tensor, "batch layer head"]:
    """Sum gradient x change over each head's output. Layers above the objective have zeros."""
    host = batch.request.host
    heads = torch.zeros(len(batch.pairs), host.n_layers, host.n_heads, device="cpu").float()
    for layer, (activation, other, gradient) in enumerate(
        zip(clean, corrupted, gradients, strict=True)
    ):
        effects = ((activation.detach() - other) * gradient).float().flatten(2)
        heads[:, layer] = effects.unflatten(2, (host.n_heads, -1)).sum((1, 3)).cpu()
    return heads


def _by_row(
    batch: PairBatch, heads: Float[Tensor, "batch layer head"], tokens: Float[Tensor, "batch src"]
) -> Iterator[HeadScores]:
    """Yield each pair's scores, without padding and with its tokens summed by group."""
    padded = batch.clean[batch.request.last]
    for b, pair in enumerate(batch.pairs):
        yield HeadScores(heads[b], pair.by_group(tokens[b, padded.real(b)].cpu()))


def _batches(
    request: Request, pairs: Sequence[Pair], needs: MemoryNeeds, n_copies: int = 1
) -> Iterator[tuple[list[int], PairBatch]]:
    """Yield batches of pairs, each with the indices of its pairs. `n_copies` fit in a pass."""
    if not request.host.wiring.is_even:
        raise AltiError(
            "Patching goes head by head, and this model's layers do not each have the same "
            'heads of their own. Leave it out: methods=["alti", "alti_logit"].'
        )
    smaller = replace(request, batch_tokens=max(1, request.tokens_per_pass // n_copies))
    for group, clean in smaller.batches([pair.question.example(request) for pair in pairs], needs):
        if request.host.hooks and clean[request.last].is_ragged:
            request.capture(clean, lambda _: None)  # This refuses hooks that would act on padding.
        yield group, PairBatch(request, [pairs[k] for k in group])


def _sites(request: Request) -> list[str]:
    """Return the site of the first block's input, and then those of each layer's heads."""
    layers = request.host.layers()
    heads = (f"{layer.block}.{layer.attention[0].z}" for layer in layers)
    return [f"{layers[0].block}.{layers[0].input}", *heads]


@torch.no_grad()
def _activations(
    batch: PairBatch, model_inputs: ModelInputs, sites: list[str]
) -> tuple[dict[str, Tensor], readings.Activation]:
    """Return a run's activations at those `sites` that it reaches, and the objective's."""
    kept: dict[str, Tensor] = {}

    def keep(site: str, activation: Tensor) -> None:
        kept[site] = activation.clone()

    changes = {site: partial(keep, site) for site in sites}
    return kept, readings.read(batch.request, model_inputs, batch.asked, changes=changes)
