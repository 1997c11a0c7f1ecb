"""Look up one block's modules and activations, with a clear error for any that is missing."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ...errors import AltiError
from ...text.positions import ModelInputs
from ...trace import Stream
from ..adapters import Host
from ..structure.wiring import AttentionWiring, StackWiring
from . import checks
from .blame import Blame
from .taps import Activations


@dataclass
class BlockActivations:
    """One block of one run: its modules, its activations, and the ledger for its checks."""

    host: Host
    activations: Activations
    model_inputs: ModelInputs
    stack: StackWiring
    layer: int
    invariant: bool  # Whether the steps must not depend on TransformerLens's weight processing.
    ledger: checks.Ledger
    # The last activation that `stream` read, and its float32 copy. The next block reuses the copy.
    last: tuple[Tensor, Stream] | None = None

    def __post_init__(self) -> None:
        self.block = self.stack.block
        self.where = f"layer {self.layer}"
        if len(self.model_inputs) > 1:
            self.where = f"{self.stack.name} {self.where}"
        self.blame = Blame(self.block, self.where, self.activations.live, self.host.hooks)
        padded = self.model_inputs[self.stack.name]
        self.shape = padded.mask.shape
        self.mask = None if padded.is_full else padded.mask
        self.device = self.host.device
        self.tolerance = 0.0

    def is_taken_as_causal(self, wiring: AttentionWiring) -> bool:
        """Tell whether the later sources of this attention may be left out of every sum."""
        is_decoder_self_attention = self.stack.name == "decoder" and not wiring.cross
        return (
            is_decoder_self_attention
            and self.host.causal
            and self.activations.live
            and not self.host.hooks
        )

    def stream(self, name: str, *, edited: bool = False) -> Stream:
        """Return an activation of this block as a float32 `[batch, dest, width]` tensor."""
        activation = self.need(name, edited)
        if activation.numel() != self.shape.numel() * activation.shape[-1]:
            raise self.blame.shape(name, activation.shape, self.shape)
        if self.last is None or self.last[0] is not activation:
            self.last = activation, activation.float().reshape(*self.shape, -1)
        return self.last[1].to(self.device)

    def module(self, name: str) -> nn.Module:
        module = self.host.find(f"{self.block}.{name}")
        if module is None:
            raise AltiError(
                f"{self.where.capitalize()} has no `{name}`, so it is not an attention block that "
                "ALTI can split. See docs/models.md."
            )
        return module

    def need(self, name: str, edited: bool = False) -> Tensor:
        """Return an activation of this block: after the user's hooks if `edited`, else before."""
        site = f"{self.block}.{name}"
        look_up = self.activations.get if edited else self.activations.unedited
        activation = look_up(site)
        if activation is None:
            raise self.blame.missing(name)
        return activation

    def expect(self, excess: Tensor, finding: str, architecture: str) -> None:
        """Queue a check that `excess` is at most zero. The texts go to `Blame.mismatch`."""
        self.ledger.expect(excess, self.where, partial(self.blame.mismatch, finding, architecture))
