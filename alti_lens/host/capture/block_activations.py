"""What a block did in one run, before it is read as steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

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
    seen: Activations
    model_inputs: ModelInputs
    stack: StackWiring
    layer: int
    invariant: bool
    ledger: checks.Ledger
    # The last stream that was read, and its float32 copy. A block's output is the next one's input.
    last: tuple[Tensor, Stream] | None = None

    def __post_init__(self) -> None:
        host, model_inputs, stack, layer = self.host, self.model_inputs, self.stack, self.layer
        self.block = stack.block
        self.where = f"{stack.name + ' ' if len(model_inputs) > 1 else ''}layer {layer}"
        self.blame = Blame(self.block, self.where, self.seen.live, host.hooks)
        padded = model_inputs[stack.name]
        self.shape, self.mask = padded.mask.shape, None if padded.is_full else padded.mask
        self.device, self.tolerance = host.device, 0.0

    def is_taken_as_causal(self, wiring: AttentionWiring) -> bool:
        """Tell whether the later sources of this attention may be left out of every sum."""
        is_own = self.stack.name == "decoder" and not wiring.cross
        return is_own and self.host.causal and self.seen.live and not self.host.hooks

    def stream(self, name: str, *, edited: bool = False) -> Stream:
        activation = self.need(name, edited)
        if activation.numel() != self.shape.numel() * activation.shape[-1]:
            raise self.blame.shape(name, activation.shape, self.shape)
        if self.last is None or self.last[0] is not activation:
            self.last = activation, activation.float().reshape(*self.shape, -1)
        return self.last[1].to(self.device)

    def module(self, name: str) -> Any:
        if (module := self.host.find(f"{self.block}.{name}")) is None:
            raise AltiError(
                f"{self.where.capitalize()} has no `{name}`, so it is not an attention block that "
                "ALTI can split. See docs/models.md."
            )
        return module

    def need(self, name: str, edited: bool = False) -> Tensor:
        site = f"{self.block}.{name}"
        if (activation := (self.seen.get if edited else self.seen.unedited)(site)) is None:
            raise self.blame.missing(name)
        return activation

    def expect(self, excess: Tensor, finding: str, architecture: str) -> None:
        self.ledger.expect(excess, self.where, partial(self.blame.mismatch, finding, architecture))
