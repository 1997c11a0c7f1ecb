"""Norms, held at the scale of the real run."""

from typing import Any

from torch import Tensor, nn

from ...trace import FrozenNorm, Stream, centre
from .. import weights
from ..adapters import Host
from .taps import Activations


def scale_sites(host: Host, *norms: str | None) -> list[str]:
    wanted = host.shows_scales or host.hooks
    return [f"{norm}.hook_scale" for norm in norms if norm and wanted]


def scale(host: Host, seen: Activations, norm: str) -> Tensor | None:
    """The scale that a norm really used, or None if it is the usual function of its input."""
    site = f"{norm}.hook_scale"
    after, before = seen.get(site), seen.unedited(site)
    if host.shows_scales:
        return after
    # The bridge computes this on the side, wrongly for T5, and uses it only once it is edited.
    return None if after is None or before is None or after.equal(before) else after


def freeze(host: Host, norm: Any, u: Stream, sigma: Tensor | None) -> FrozenNorm:
    """`norm` as it treats `u`. `sigma` is the model's own scale, where it shows one."""
    inner = getattr(norm, "original_component", norm)
    if isinstance(inner, nn.Identity):
        return FrozenNorm()
    weight, centred = weights.vector(inner, "w", "weight"), weights.centres(norm)
    if sigma is None:
        eps = getattr(inner, "eps", getattr(inner, "variance_epsilon", 1e-5))
        sigma = ((centre(u) if centred else u).square().mean(-1, keepdim=True) + eps).sqrt()
    gain = None if weight is None else host.gain(norm, weight)
    return FrozenNorm(
        centred, gain, weights.vector(inner, "b", "bias"), sigma.to(u).reshape(*u.shape[:2], 1)
    )
