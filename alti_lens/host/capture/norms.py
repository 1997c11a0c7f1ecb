"""Freeze a norm at the scale that it had in the real run, which makes it affine."""

from dataclasses import replace

from torch import Tensor, nn

from ...trace import FrozenNorm, Stream
from ..adapters import Host
from ..structure import norms, weights
from .taps import Activations


def scale_sites(host: Host, *norms: str | None) -> list[str]:
    """Return the `hook_scale` sites of these norms, if the run needs to tap them."""
    if not (host.shows_scales or host.hooks):
        return []
    return [f"{norm}.hook_scale" for norm in norms if norm]


def scale(host: Host, activations: Activations, norm: str) -> Tensor | None:
    """Return the scale that a norm really used, or None if it follows from the norm's input."""
    site = f"{norm}.hook_scale"
    after, before = activations.get(site), activations.unedited(site)
    if host.shows_scales:
        return after
    # The bridge computes this on the side, wrongly for T5, and uses it only once it is edited.
    if after is None or before is None or after.equal(before):
        return None
    return after


def freeze(host: Host, norm: nn.Module, stream: Stream, sigma: Tensor | None) -> FrozenNorm:
    """Return a norm frozen at its scale for `stream`, or at the model's own `sigma` if given."""
    inner = getattr(norm, "original_component", norm)
    if isinstance(inner, nn.Identity):
        return FrozenNorm()
    if not host.wiring.uses_hook_points or any(weight.is_meta for weight in inner.parameters()):
        frozen = norms.measured(inner, stream, host.weight.dtype)
        if sigma is None:
            return frozen
        return replace(frozen, sigma=sigma.to(stream).view_as(stream[..., :1]))
    if sigma is None:
        sigma = weights.norm_scale(norm, stream)
    weight = weights.vector(inner, "w", "weight")
    return FrozenNorm(
        centres=weights.centres(norm),
        gain=None if weight is None else host.gain(norm, weight),
        bias=weights.vector(inner, "b", "bias"),
        sigma=sigma.to(stream).reshape(*stream.shape[:2], 1),
    )
