"""The way from the last step to what is explained."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.matmul import times
from .edits import Edits
from .norms import FrozenNorm


@dataclass(frozen=True)
class Dense:
    """A dense layer of a model's head, with its activation frozen as `act(a) / a`."""

    weight: Float[Tensor, "d_model d_model"]
    bias: Float[Tensor, " d_model"]
    gate: Float[Tensor, "batch query d_model"]


@dataclass(frozen=True)
class Readout:
    """From the last step's output at the explained positions to the explained activation.

    That is `W_U` and `b_U` on `features`, or `features` itself where there is no `W_U`.
    """

    dense: Dense | None
    norm: FrozenNorm
    features: Float[Tensor, "batch query d_model"]
    tolerance: float
    W_U: Float[Tensor, "d_model d_vocab"] | None = None
    b_U: Float[Tensor, " d_vocab"] | None = None
    scale: float = 1
    cap: float | None = None
    edits: Edits = ()  # of the activation, before `scale`
    # An embedder's last modules, in the place of `W_U`. Their gradient is that of a frozen map.
    tail: Callable[[Tensor], Tensor] | None = None

    def uncapped(self) -> Float[Tensor, "batch query d_vocab"]:
        values = self.features if self.tail is None else self.tail(self.features)
        if self.W_U is not None:
            values = times(values, self.W_U).float()
        if self.b_U is not None:
            values = values + self.b_U
        for edit in self.edits:
            values = edit.push(values) + edit.offset
        return values if self.scale == 1 else values * self.scale

    @functools.cached_property
    def logits(self) -> Float[Tensor, "batch query d_vocab"]:
        """The activation, for those who do not change it."""
        return self.activation()

    def activation(self) -> Float[Tensor, "batch query d_vocab"]:
        values = self.uncapped()
        return values if self.cap is None else self.cap * torch.tanh(values / self.cap)


@dataclass(frozen=True)
class LinearObjective:
    """What is explained: `value = direction . stream + remainder`, after the run's last step."""

    direction: Float[Tensor, "batch query d_model"]
    remainder: Float[Tensor, "batch query"]
    value: Float[Tensor, "batch query"]
    rounding: Float[Tensor, "batch query"]  # how far the parts may miss `value`
    edits: tuple[tuple[str, Float[Tensor, "batch query"]], ...] = ()  # inside `remainder`


def token_logprobs(
    logits: Float[Tensor, "*batch target d_vocab"], ids: Sequence[int] | Int[Tensor, " target"]
) -> Float[Tensor, "*batch target"]:
    """Return the log-probability of each token, under the logits of its own position."""
    return logits.float().log_softmax(-1)[..., range(len(ids)), ids]
