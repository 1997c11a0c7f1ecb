"""The map from the last step's output to the explained activation, and the objective on it."""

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
    """The map from the last step's output to the activation, at the explained positions.

    The residual stream passes through `dense` and `norm`, which yields `features`. The activation
    is `features @ W_U + b_U`, or `features` itself if there is no `W_U`. Then `edits`, `scale` and
    the soft cap apply.
    """

    dense: Dense | None
    norm: FrozenNorm
    features: Float[Tensor, "batch query d_model"]
    tolerance: float  # The relative error that rounding may cause.
    W_U: Float[Tensor, "d_model d_vocab"] | None = None
    b_U: Float[Tensor, " d_vocab"] | None = None
    scale: float = 1
    cap: float | None = None
    edits: Edits = ()  # Edits of the activation, before `scale`.
    # An embedder's last modules, used instead of `W_U`. Their gradient is that of a frozen map.
    tail: Callable[[Tensor], Tensor] | None = None

    def uncapped(self) -> Float[Tensor, "batch query d_vocab"]:
        """Compute the activation before the soft cap."""
        values = self.features
        if self.tail is not None:
            values = self.tail(values)
        if self.W_U is not None:
            values = times(values, self.W_U).float()
        if self.b_U is not None:
            values = values + self.b_U
        for edit in self.edits:
            values = edit.push(values) + edit.offset
        if self.scale != 1:
            values = values * self.scale
        return values

    @functools.cached_property
    def logits(self) -> Float[Tensor, "batch query d_vocab"]:
        """The activation, cached. Do not modify it in place."""
        return self.activation()

    def activation(self) -> Float[Tensor, "batch query d_vocab"]:
        """Compute the activation, with the soft cap if the model has one."""
        values = self.uncapped()
        if self.cap is None:
            return values
        return self.cap * torch.tanh(values / self.cap)


@dataclass(frozen=True)
class LinearObjective:
    """What is explained: `value = direction . stream + remainder`, after the run's last step."""

    direction: Float[Tensor, "batch query d_model"]
    remainder: Float[Tensor, "batch query"]
    value: Float[Tensor, "batch query"]
    rounding: Float[Tensor, "batch query"]  # How far the sum of the parts may miss `value`.
    # What each edit of the activation adds, with the edit's name. It is inside `remainder`.
    edits: tuple[tuple[str, Float[Tensor, "batch query"]], ...] = ()


def token_logprobs(
    logits: Float[Tensor, "*batch target d_vocab"], ids: Sequence[int] | Int[Tensor, " target"]
) -> Float[Tensor, "*batch target"]:
    """Return the log-probability of each token, under the logits of its own position."""
    return logits.float().log_softmax(-1)[..., range(len(ids)), ids]
