"""Restore a clean activation in the corrupted run, and give the change in what is explained.

The tests hold these against TransformerLens's own tools, which need prompts of one length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from einops import reduce
from jaxtyping import Bool, Float
from torch import Tensor

from ...errors import AltiError
from ...host.linear.secants import Secants
from ...host.rounding import tolerance_of
from ...request.memory import Kept
from ...request.questions import Question
from ...request.readings import comparable_objective, path_points, read, secant, values
from ...request.request import Request, in_order
from ...results.grouping import Grouping
from ...text.positions import Feed, Padded, Row

Circuit = tuple[Float[Tensor, "layer head"], Float[Tensor, " group"]]
# By site: the first block's input, and then each layer's heads.
Activations = dict[str, Tensor]
_PATH_POINTS = 8
_BY_HEAD = "batch dest (head d_head) -> batch head"


@dataclass(frozen=True)
class Contrast:
    question: Question
    corrupted: Row
    groups: Grouping  # the tokens that are patched together


@torch.no_grad()
def activation(request: Request, contrasts: Sequence[Contrast]) -> list[Circuit]:
    circuits: dict[int, Circuit] = {}
    n_heads = request.host.n_heads
    for group, good, feed, asked in _pairs(request, contrasts):
        before = _clean_activations(request, good, asked)
        (stream, *sites), bad = before, feed[request.last]
        owner = torch.full(bad.ids.shape, -1, device="cpu")
        for b, k in enumerate(group):
            owner[b, bad.real(b)] = torch.tensor(contrasts[k].groups.of, device="cpu")
        # Restoring tokens that are the same in both changes nothing.
        differing = owner[good.ids != bad.ids].unique().tolist()
        heads = torch.arange(n_heads, device="cpu")
        patches = [(site, (heads == head)[None, None]) for site in sites for head in heads]
        patches += [(stream, (owner == index)[..., None]) for index in differing]
        baseline, gains = values(request, feed, asked), []
        for site, chosen in request.one_by_one(patches, "patching"):
            changes = {site: partial(_restored, before[site], chosen, bad.ids.shape)}
            gains.append((values(request, feed, asked, changes=changes) - baseline).cpu())
        by_head = torch.zeros(
            len(group), request.host.n_layers * n_heads, dtype=torch.float32, device="cpu"
        )
        by_group = torch.zeros(
            len(group), len(contrasts[group[0]].groups.tokens), dtype=torch.float32, device="cpu"
        )
        for k, gain in enumerate(gains[: len(sites) * n_heads]):
            by_head[:, k] = gain
        for index, gain in zip(differing, gains[len(sites) * n_heads :], strict=True):
            by_group[:, index] = gain
        circuits |= {k: (by_head[b].view(-1, n_heads), by_group[b]) for b, k in enumerate(group)}
    return in_order(circuits)


def _restored(
    clean: Tensor, chosen: Bool[Tensor, "#batch #dest part"], shape: torch.Size, now: Tensor
) -> Tensor:
    good, bad = (u.reshape(*shape, chosen.shape[-1], -1) for u in (clean, now))
    return torch.where(chosen[..., None].to(now.device), good, bad).reshape(now.shape)


@torch.inference_mode(False)
def attribution(request: Request, contrasts: Sequence[Contrast]) -> list[Circuit]:
    """Estimate activation patching by a gradient times the change in the activation.

    For a head that is the gradient of the corrupted run. Swapping a token is too large a change
    for that, so there the gradient is integrated along the line between the two embeddings.
    """
    circuits: dict[int, Circuit] = {}
    for group, good, feed, asked in _pairs(request, contrasts):
        before = _clean_activations(request, good, asked)
        (stream, *sites), live, slopes = before, *_with_slopes(request, feed, asked)
        heads = torch.zeros(
            len(group),
            request.host.n_layers,
            request.host.n_heads,
            device="cpu",
            dtype=torch.float32,
        )
        for layer, site in enumerate(sites):
            effects = ((before[site] - live[site]) * slopes[site]).float().flatten(2)
            heads[:, layer] = reduce(effects, _BY_HEAD, "sum", head=request.host.n_heads)
        change = before[stream] - live[stream]
        slope = sum(
            weight
            * _with_slopes(request, feed, asked, live[stream] + at * change)[1][stream].float()
            for at, weight in path_points(_PATH_POINTS)
        )
        tokens = (change * slope).sum(-1).cpu()
        for b, k in enumerate(group):
            circuits[k] = heads[b], contrasts[k].groups.add(tokens[b, feed[request.last].real(b)])
    return in_order(circuits)


@torch.inference_mode(False)
@torch.enable_grad()
def secants(request: Request, contrasts: Sequence[Contrast]) -> list[Circuit]:
    """Split the gap between the two runs among the tokens exactly, and give each head's part."""
    circuits: dict[int, Circuit] = {}
    for group, good, feed, asked in _pairs(request, contrasts):
        mode, runs = Secants(), []
        for given in (feed, {request.last: good}):
            with mode.on(request.host.inner or request.host.model):
                runs.append(_activations(request, given, asked))
        (start, before), (end, live) = runs
        slope, gaps = secant(partial(comparable_objective, request, asked), end, start)
        slopes = torch.autograd.grad(end, list(live.values()), slope, materialize_grads=True)
        stream, *layers = (
            ((live[site] - before[site]).detach() * g).float().flatten(2).cpu()
            for site, g in zip(live, slopes, strict=True)
        )
        tokens = stream.sum(-1)
        allowed = 5 * tolerance_of(request.host.weight) * (1 + tokens.abs().sum(1))
        if not ((tokens.sum(1) - gaps.cpu()).abs() <= allowed).all():
            raise AltiError("This model has a step without a secant. Leave that method out.")
        heads = torch.zeros(
            len(group),
            request.host.n_layers,
            request.host.n_heads,
            dtype=torch.float32,
            device="cpu",
        )
        for layer, effects in enumerate(layers):
            heads[:, layer] = reduce(effects, _BY_HEAD, "sum", head=request.host.n_heads)
        for b, k in enumerate(group):
            circuits[k] = heads[b], contrasts[k].groups.add(tokens[b, good.real(b)])
    return in_order(circuits)


@torch.enable_grad()
def _with_slopes(
    request: Request, feed: Feed, asked: list[Question], start: Tensor | None = None
) -> tuple[Activations, Activations]:
    """Give a run's activations, and the objective's gradient at each."""
    activation, live = _activations(request, feed, asked, start)
    total = comparable_objective(request, asked, activation).sum()
    slopes = torch.autograd.grad(total, list(live.values()), materialize_grads=True)
    return {site: u.detach() for site, u in live.items()}, dict(zip(live, slopes, strict=True))


def _pairs(
    request: Request, contrasts: Sequence[Contrast]
) -> Iterator[tuple[list[int], Padded, Feed, list[Question]]]:
    """Give each batch's indices, its clean and corrupted rows, and the corrupted questions."""
    for group, clean in request.batches(
        [c.question.example(request) for c in contrasts], Kept(0, 0)
    ):
        asked = [replace(contrasts[k].question, row=contrasts[k].corrupted) for k in group]
        if request.host.hooks and clean[request.last].is_ragged:
            request.capture(clean, lambda _: None)  # This refuses hooks that would act on padding.
        yield group, clean[request.last], {request.last: Padded.of([q.row for q in asked])}, asked


@torch.no_grad()
def _clean_activations(request: Request, clean: Padded, asked: list[Question]) -> Activations:
    _, activations = _activations(request, {request.last: clean}, asked)
    return {site: u.detach() for site, u in activations.items()}


def _activations(
    request: Request, feed: Feed, asked: list[Question], start: Tensor | None = None
) -> tuple[Tensor, Activations]:
    """Run the layers up to the place that is read. `start` replaces the first block's input."""
    layers, kept = request.host.layers(), dict[Any, Tensor]()
    if not request.host.wiring.is_even:
        raise AltiError(
            "Patching goes head by head, and this model's layers do not each have the same "
            'heads of their own. Leave it out: methods=["alti", "alti_logit"].'
        )
    sites = [f"{layer.block}.{layer.attention[0].z}" for layer in layers]

    def keep(site: str, activation: Tensor) -> Tensor:
        if start is not None and not kept:
            activation = start.to(activation)
        kept[site] = (
            activation if activation.requires_grad else activation.detach().requires_grad_()
        )
        return kept[site].clone()

    changes = {
        site: partial(keep, site) for site in (f"{layers[0].block}.{layers[0].input}", *sites)
    }
    return read(request, feed, asked, changes=changes), kept
