"""Measure what the objective loses in each of many patched runs of one batch."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...host.interventions.patches import Patches, patching
from ...host.interventions.shortcuts import Shortcuts
from ...request import readings
from ...request.pairs import PairBatch
from .batch import Values


def copies_per_pass(batch: PairBatch, tokens: int) -> int:
    """Return how many copies of a batch can share a pass of at most this many tokens."""
    if batch.request.host.hooks:  # They expect the batch as it is.
        return 1
    return max(1, tokens // batch.token_groups.numel())


def each_group(batch: PairBatch) -> Bool[Tensor, "trial batch dest 1"]:
    """Return a trial for each group of tokens, which patches that group."""
    groups = torch.arange(len(batch.pairs[0].groups.tokens), device="cpu")
    return (batch.token_groups == groups[:, None, None])[..., None]


def each_head(batch: PairBatch) -> Bool[Tensor, "trial batch dest head"]:
    """Return a trial for each head of a layer, which patches that head at every position."""
    heads = torch.eye(batch.request.host.n_heads, dtype=torch.bool, device="cpu")
    return heads[:, None, None].expand(-1, *batch.token_groups.shape, -1)


@torch.no_grad()
def losses(
    batch: PairBatch, shortcuts: Shortcuts, patches: Patches, clean: Tensor, whole: Values
) -> Float[Tensor, "batch trial"]:
    """Return what each trial costs the objective, whose unpatched value is `whole`.

    `clean` is the unpatched activation. A trial that would not change it is not run.
    """
    request, is_patched = batch.request, patches.is_patched
    differs = clean != patches.replacement.to(clean).reshape(clean.shape)
    is_patched = is_patched & differs.reshape(*is_patched.shape[1:], -1).any(-1).cpu()
    lost = torch.zeros(is_patched.shape[:2], dtype=torch.float32, device="cpu")

    per_pass = copies_per_pass(batch, request.tokens_per_pass)
    # In half precision a larger batch rounds differently, so it gets an unpatched trial of its own.
    n_controls = int(per_pass > 1 and request.host.weight.element_size() < 4)
    controls = torch.zeros_like(is_patched[:n_controls])
    chosen = is_patched.flatten(1).any(1).nonzero()[:, 0].tolist()
    for start in range(0, len(chosen), per_pass - n_controls):
        trials = chosen[start : start + per_pass - n_controls]
        masks = torch.cat([controls, is_patched[trials]])
        values = _values(batch, shortcuts, replace(patches, is_patched=masks))
        lost[trials] = (values[0] if n_controls else whole.cpu()) - values[n_controls:]
    return lost.where(is_patched.flatten(2).any(2), 0).T


def _values(
    batch: PairBatch, shortcuts: Shortcuts, patches: Patches
) -> Float[Tensor, "trial batch"]:
    request, n_trials = batch.request, len(patches.is_patched)
    copies = PairBatch(request, [*batch.pairs] * n_trials)
    read = readings.read_columns(request, copies.clean, copies.asked)
    with patching(shortcuts, patches, read):
        return readings.values(request, copies.clean, copies.asked).view(n_trials, -1).cpu()
