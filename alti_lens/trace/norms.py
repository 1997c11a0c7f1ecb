"""A norm, held at the scale of the real run."""

from dataclasses import dataclass, replace

from jaxtyping import Float
from torch import Tensor

from ..axes import Stream, centre
from ..kernels.indexing import Columns, pick


def _like(gain: Tensor | float, u: Tensor) -> Tensor | float:
    return gain.to(u.dtype) if isinstance(gain, Tensor) else gain


@dataclass(frozen=True)
class FrozenNorm:
    """A norm held at the scale of the real run, which makes it affine."""

    centres: bool = False
    gain: Float[Tensor, " d_model"] | float | None = None
    bias: Float[Tensor, " d_model"] | None = None
    sigma: Float[Tensor, "batch dest 1"] | None = None

    def columns(self, u: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """Give the part of the map that is the same at every position."""
        u = centre(u) if self.centres else u
        return u if self.gain is None else u * _like(self.gain, u)

    def linear(self, u: Stream) -> Stream:
        u = self.columns(u)
        return u if self.sigma is None else u / self.sigma

    def __call__(self, u: Stream) -> Stream:
        u = self.linear(u)
        return u if self.bias is None else u + self.bias

    def live(self, u: Stream) -> Stream:
        """Normalise the input that this norm was frozen at, with a gradient through its scale."""
        if self.sigma is None or not u.requires_grad:
            return self(u)
        variance = (centre(u) if self.centres else u).square().mean(-1, keepdim=True)
        epsilon = (self.sigma.square() - variance).detach()
        return replace(self, sigma=(variance + epsilon).sqrt())(u)

    def pull(self, direction: Stream) -> Stream:
        """Give the direction before the norm that reads what `direction` reads after it."""
        w = direction if self.gain is None else direction * self.gain
        w = centre(w) if self.centres else w
        return w if self.sigma is None else w / self.sigma

    def pull_between(
        self, direction: Tensor, u: Tensor, other: Tensor, other_sigma: Tensor
    ) -> Tensor:
        """Pull a direction through the norm's secant from another run's input to this one's, `u`.

        With `c` an input (centred if the norm centres), `s` its scale and `m()` the mean of the
        runs:

            d(c/s) = m(1/s) dc - m(c) * 2 mean(m(c) dc) / (s s' (s + s'))

        Between a run and itself, that is the gradient.
        """
        assert self.sigma is not None
        w = direction if self.gain is None else direction * self.gain
        mean, (s, t) = (u + other) / 2, (self.sigma, other_sigma)
        mean = centre(mean) if self.centres else mean
        along = 2 * (w * mean).mean(-1, keepdim=True) / (s * t * (s + t))
        pulled = w * ((1 / s + 1 / t) / 2) - mean * along
        return centre(pulled) if self.centres else pulled

    def at(self, columns: Columns) -> "FrozenNorm":
        return self if self.sigma is None else replace(self, sigma=pick(self.sigma, columns))


NO_NORM = FrozenNorm()
