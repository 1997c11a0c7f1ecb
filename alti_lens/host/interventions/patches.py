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
from ..adapters import Host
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


class Reach:
    """The tokens that the trials' changes have reached so far in a pass.

    Linear layers compute each of the other tokens once, for all the trials.
    """

    def __init__(self, host: Host, shape: tuple[int, ...]) -> None:
        self._is_causal = host.causal
        self._is_reached = torch.zeros(shape, dtype=torch.bool, device="cpu")  # [trial batch dest]
        self._read: Columns | None = None
        self._update()

    def spread_from(self, is_changed: Bool[Tensor, "trial batch dest"]) -> None:
        """Add these tokens, and all that can attend to them."""
        if self._is_causal:
            self._is_reached |= is_changed.cumsum(-1) > 0
        else:
            self._is_reached |= is_changed.any(-1, keepdim=True)
        self._update()

    def narrow_to(self, read: Columns) -> None:
        """Let any token stand in for those at other columns, since nothing will read them."""
        self._read = read
        self._update()

    def _update(self) -> None:
        sources = _sources(self._is_reached)
        if self._read is not None:
            of_read = sources.gather(1, self._read)
            sources = of_read[:, :1].expand_as(sources).scatter(1, self._read, of_read)
        self.tokens = SharedTokens(sources)


@contextmanager
def trials_from(
    shortcuts: Shortcuts,
    layer: int,
    stream: Stream,
    shape: tuple[int, ...],
    read: Columns | None,
) -> Iterator[Reach]:
    """Return a context in which a pass over copies of a batch starts at a layer.

    The caller must tell the `Reach` of each change as it makes it.

    Args:
        shortcuts: the model's shortcuts.
        layer: the first layer that any trial changes.
        stream: that block's input in the unchanged run.
        shape: the numbers of trials, of rows in the batch, and of positions.
        read: the only columns of each copy whose final residual stream is read, if that is known.
    """
    host, layers = shortcuts.host, shortcuts.host.layers()
    reach = Reach(host, shape)
    with ExitStack() as hooks:
        if shortcuts.are_sound and layer > 0:
            streams = stream.repeat(shape[0], 1, 1)
            hooks.enter_context(shortcuts.without_blocks(range(layer)))
            hooks.enter_context(host.intercept(f"{layers[layer].block}:in", lambda _: streams))
        if shortcuts.are_sound and shape[0] > 1:
            indices = range(layer, len(layers))
            hooks.enter_context(shortcuts.sharing_tokens(indices, lambda: reach.tokens))
            if read is not None:
                last_heads = f"{layers[-1].block}.{layers[-1].attention[0].z}"
                hooks.enter_context(host.intercept(last_heads, lambda _: reach.narrow_to(read)))
        yield reach


@contextmanager
def patching(shortcuts: Shortcuts, patches: Patches, read: Columns | None) -> Iterator[None]:
    """Return a context in which a pass over the copies of the batch runs the trials."""
    is_changed = patches.is_patched.any(-1)

    def patch(activation: Tensor) -> Tensor:
        reach.spread_from(is_changed)
        return patches.apply(activation)

    with (
        trials_from(shortcuts, patches.layer, patches.stream, is_changed.shape, read) as reach,
        shortcuts.host.intercept(patches.site, patch),
    ):
        yield


def _sources(is_reached: Bool[Tensor, "trial batch dest"]) -> Int[Tensor, "row dest"]:
    """Return each token's index, or that of its first copy that no patch reaches either."""
    indices = torch.arange(is_reached.numel(), device="cpu").view(is_reached.shape)
    first_unreached = indices.gather(0, is_reached.int().argmin(0, keepdim=True))
    return indices.where(is_reached, first_unreached).flatten(0, 1)
