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
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...errors import AltiError
from ...host.linear.rules import Rules
from ...host.linear.secants import Secants
from ...request import memory, readings
from ...request.memory import MemoryNeeds
from ...request.pairs import Pair, PairBatch
from ...request.request import Request, in_order
from ...text.positions import ModelInputs

_PATH_POINTS = 8  # How many gradients are integrated between the corrupted and the clean embedding.


class HeadScores(NamedTuple):
    """One pair's scores for every head and every group of tokens."""

    heads: Float[Tensor, "layer head"]
    tokens: Float[Tensor, " group"]


@torch.no_grad()
def activation_patching(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Patch each head, and each group of tokens, in a pass of its own."""
    host = request.host
    by_index: dict[int, HeadScores] = {}
    for group, batch in _batches(request, pairs, memory.for_forward(host)):
        corrupted = _activations(batch, batch.corrupted)
        stream_site, *head_sites = corrupted
        clean_values = readings.values(request, batch.clean, batch.asked)
        lost = partial(_lost, batch, corrupted, clean_values)
        heads = torch.zeros(len(group), host.n_layers, host.n_heads, device="cpu").float()
        patches = [
            (layer, head) for layer in range(len(head_sites)) for head in range(host.n_heads)
        ]
        for layer, head in request.one_by_one(patches, "patching"):
            is_patched = torch.arange(host.n_heads, device="cpu") == head
            heads[:, layer, head] = lost(head_sites[layer], is_patched[None, None])

        token_groups = batch.token_groups
        differs = batch.clean[request.last].ids != batch.corrupted[request.last].ids
        tokens = heads.new_zeros(len(group), len(batch.pairs[0].groups.tokens))
        # Patching tokens that are the same in both runs changes nothing.
        for index in token_groups[differs].unique().tolist():
            tokens[:, index] = lost(stream_site, (token_groups == index)[..., None])
        by_index |= {k: HeadScores(heads[b], tokens[b]) for b, k in enumerate(group)}
    return in_order(by_index)


def _lost(
    batch: PairBatch,
    corrupted: dict[str, Tensor],
    clean_values: Float[Tensor, " batch"],
    site: str,
    is_patched: Bool[Tensor, "#batch #dest part"],
) -> Float[Tensor, " batch"]:
    """Return what the objective loses when some parts of one site are corrupted."""
    shape = *batch.clean[batch.request.last].ids.shape, is_patched.shape[-1], -1

    def patch(activation: Tensor) -> Tensor:
        mask = is_patched[..., None].to(activation.device)
        mixed = torch.where(mask, corrupted[site].reshape(shape), activation.reshape(shape))
        return mixed.reshape(activation.shape)

    patched = readings.values(batch.request, batch.clean, batch.asked, changes={site: patch})
    return (clean_values - patched).cpu()


def attribution_patching(request: Request, pairs: Sequence[Pair]) -> list[HeadScores]:
    """Estimate activation patching by a gradient times the change in the activation.

    For a head that is the gradient of the clean run. Swapping a token is too large a change for
    that, so there the gradient is integrated along the line between the two embeddings.
    """
    by_index: dict[int, HeadScores] = {}
    for group, batch in _batches(request, pairs, memory.for_gradients(request.host)):
        corrupted_stream, *corrupted_heads = _activations(batch, batch.corrupted).values()
        linearise = partial(readings.linearise, request, batch.clean, batch.asked, Rules())
        run = linearise(keep=_sites(request)[1:])
        objective = readings.objective(request, run.output, batch.asked, across_runs=True)
        backward = run.pull(objective.direction)
        heads = _by_head(batch, run.kept, corrupted_heads, backward.kept)

        change = run.inputs[0].detach() - corrupted_stream
        gradient = torch.zeros_like(change, dtype=torch.float32)
        for fraction, weight in readings.path_points(_PATH_POINTS):
            point = corrupted_stream + fraction * change
            run = linearise(start=lambda _, point=point: point)
            objective = readings.objective(request, run.output, batch.asked, across_runs=True)
            gradient += weight * run.pull(objective.direction).inputs[0]
        by_index |= zip(group, _by_row(batch, heads, (change * gradient).sum(-1)), strict=True)
    return in_order(by_index)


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
    request: Request, pairs: Sequence[Pair], needs: MemoryNeeds
) -> Iterator[tuple[list[int], PairBatch]]:
    """Yield batches of pairs, each with the indices of its pairs."""
    if not request.host.wiring.is_even:
        raise AltiError(
            "Patching goes head by head, and this model's layers do not each have the same "
            'heads of their own. Leave it out: methods=["alti", "alti_logit"].'
        )
    for group, clean in request.batches([pair.question.example(request) for pair in pairs], needs):
        if request.host.hooks and clean[request.last].is_ragged:
            request.capture(clean, lambda _: None)  # This refuses hooks that would act on padding.
        yield group, PairBatch(request, [pairs[k] for k in group])


def _sites(request: Request) -> list[str]:
    """Return the site of the first block's input, and then those of each layer's heads."""
    layers = request.host.layers()
    heads = (f"{layer.block}.{layer.attention[0].z}" for layer in layers)
    return [f"{layers[0].block}.{layers[0].input}", *heads]


@torch.no_grad()
def _activations(batch: PairBatch, model_inputs: ModelInputs) -> dict[str, Tensor]:
    """Return the activations of one run at `_sites`, up to where the objective is read."""
    kept: dict[str, Tensor] = {}

    def keep(site: str, activation: Tensor) -> None:
        kept[site] = activation.clone()

    changes = {site: partial(keep, site) for site in _sites(batch.request)}
    readings.read(batch.request, model_inputs, batch.asked, changes=changes)
    return kept
