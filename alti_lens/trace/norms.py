"""A LayerNorm or RMSNorm, frozen at the scale of the real run."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..axes import Stream, centre
from ..kernels.indexing import Columns, pick


@dataclass(frozen=True)
class FrozenNorm:
    """A norm whose scale is held constant, which makes it an affine map:

        norm(x) = gain * centre(x) / sigma + bias

    Each piece is optional. With none of them, this is the identity.
    """

    centres: bool = False
    gain: Float[Tensor, " d_model"] | float | None = None
    bias: Float[Tensor, " d_model"] | None = None
    sigma: Float[Tensor, "batch dest 1"] | None = None

    def columns(self, x: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """Apply the part of the map that is the same at every position: centring and gain."""
        if self.centres:
            x = centre(x)
        if isinstance(self.gain, Tensor):
            return x * self.gain.to(x.dtype)
        if self.gain is not None:
            return x * self.gain
        return x

    def linear(self, x: Stream) -> Stream:
        """Apply the norm without its bias."""
        x = self.columns(x)
        if self.sigma is not None:
            x = x / self.sigma
        return x

    def __call__(self, x: Stream) -> Stream:
        x = self.linear(x)
        if self.bias is not None:
            x = x + self.bias
        return x

    def live(self, x: Stream) -> Stream:
        """Normalise the input that this norm was frozen at, with a gradient through its scale."""
        if self.sigma is None or not x.requires_grad:
            return self(x)
        centred = centre(x) if self.centres else x
        variance = centred.square().mean(-1, keepdim=True)
        epsilon = (self.sigma.square() - variance).detach()
        return replace(self, sigma=(variance + epsilon).sqrt())(x)

    def pull(self, direction: Stream) -> Stream:
        """Pull a direction back through the norm: `pull(d) . x` equals `d . linear(x)`."""
        if self.gain is not None:
            direction = direction * self.gain
        if self.centres:
            direction = centre(direction)
        if self.sigma is not None:
            direction = direction / self.sigma
        return direction

    def pull_between_(
        self, direction: Tensor, x: Tensor, other: Tensor, other_sigma: Tensor
    ) -> Tensor:
        """Pull a direction back through the norm's secant between two runs, in place.

        `x` is this run's input. `other` and `other_sigma` are the other run's input and scale.
        Let `c` be an input (centred if the norm centres), `s` and `s'` the two scales, `d` the
        difference between the runs, and `m()` their mean. Then

            d(c/s) = m(1/s) dc - m(c) * 2 mean(m(c) dc) / (s s' (s + s'))

        Between a run and itself, that is the gradient.
        """
        assert self.sigma is not None
        sigma = self.sigma
        mean_input = (x + other) / 2
        if self.centres:
            mean_input = centre(mean_input)
        mean_inverse_sigma = (1 / sigma + 1 / other_sigma) / 2
        factor = mean_inverse_sigma if self.gain is None else mean_inverse_sigma * self.gain
        pulled = direction.mul_(factor)
        denominator = sigma * other_sigma * (sigma + other_sigma) * mean_inverse_sigma
        along_input = torch.einsum("...d,...d->...", pulled, mean_input)[..., None] / x.shape[-1]
        pulled.addcmul_(mean_input, -2 * along_input / denominator)
        if self.centres:
            pulled -= pulled.mean(-1, keepdim=True)
        return pulled

    def at(self, columns: Columns) -> "FrozenNorm":
        """Return the norm at these positions only."""
        if self.sigma is None:
            return self
        return replace(self, sigma=pick(self.sigma, columns))


NO_NORM = FrozenNorm()
