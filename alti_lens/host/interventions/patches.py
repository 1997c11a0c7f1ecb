"""Patch parts of one activation in many trials, which share passes as copies of the batch.

A trial can differ from the unpatched run only from its layer on, and in a causal model only from
its first patched position on. Where shortcuts are sound, the rest is not computed again.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ...kernels.skipping import SharedTokens
from ...trace import Columns, Stream
from .shortcuts import Shortcuts


@dataclass(frozen=True)
class Patches:
    """Trials at one site, each of which replaces some parts of the activation there."""

    layer: int
    site: str  # The block's input, or its heads' outputs.
    stream: Stream  # The block's input in the unpatched run.
    replacement: Tensor
    is_patched: Bool[Tensor, "trial batch dest part"]

    def apply(self, activation: Tensor) -> Tensor:
        """Patch an activation that holds a copy of the batch for each trial."""
        mask = self.is_patched[..., None].to(activation.device)
        by_part = activation.reshape(*self.is_patched.shape, -1)
        replacement = self.replacement.to(activation).reshape(by_part.shape[1:])
        return torch.where(mask, replacement, by_part).reshape(activation.shape)


@contextmanager
def patching(shortcuts: Shortcuts, patches: Patches, read: Columns | None) -> Iterator[None]:
    """Return a context in which a pass over the copies of the batch runs the trials.

    `read` has the only columns of each copy whose final residual stream is read, if that is known.
    """
    host, n_trials = shortcuts.host, len(patches.is_patched)
    layers = host.layers()
    with ExitStack() as hooks:
        if shortcuts.are_sound:
            hooks.enter_context(shortcuts.without_blocks(range(patches.layer)))
            streams = patches.stream.repeat(n_trials, 1, 1)
            hooks.enter_context(
                host.intercept(f"{layers[patches.layer].block}:in", lambda _: streams)
            )
        if shortcuts.are_sound and n_trials > 1:
            _share_tokens(shortcuts, patches, read, hooks)
        hooks.enter_context(host.intercept(patches.site, patches.apply))
        yield


def _share_tokens(
    shortcuts: Shortcuts, patches: Patches, read: Columns | None, hooks: ExitStack
) -> None:
    """Make the linear layers compute only once each token that several trials have alike."""
    host = shortcuts.host
    layers = host.layers()
    is_reached = patches.is_patched.any(-1)
    if host.causal:
        is_reached = is_reached.cumsum(-1) > 0
    else:
        is_reached = is_reached.any(-1, keepdim=True).expand_as(is_reached)
    # The model goes through these stages in order, and the last entry is the current one.
    stages = [SharedTokens(_sources(torch.zeros_like(is_reached)))]

    def begin_stage(site: str, sources: Int[Tensor, "row dest"]) -> None:
        hooks.enter_context(host.intercept(site, lambda _: stages.append(SharedTokens(sources))))

    sources = _sources(is_reached)
    begin_stage(patches.site, sources)
    if read is not None:  # After the last attention, any token may stand in for an unread one.
        read_sources = sources.gather(1, read)
        last_sources = read_sources[:, :1].expand_as(sources).scatter(1, read, read_sources)
        begin_stage(f"{layers[-1].block}.{layers[-1].attention[0].z}", last_sources)
    indices = range(patches.layer, len(layers))
    hooks.enter_context(shortcuts.sharing_tokens(indices, lambda: stages[-1]))


def _sources(is_reached: Bool[Tensor, "trial batch dest"]) -> Int[Tensor, "row dest"]:
    """Return each token's index, or that of its first copy that no patch reaches either."""
    indices = torch.arange(is_reached.numel(), device="cpu").view(is_reached.shape)
    first_unreached = indices.gather(0, is_reached.int().argmin(0, keepdim=True))
    return indices.where(is_reached, first_unreached).flatten(0, 1)
