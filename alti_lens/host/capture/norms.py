"""Norms, held at the scale of the real run."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...trace import FrozenNorm, Stream
from ..adapters import Host
from ..structure import norms, weights
from .taps import Activations


def scale_sites(host: Host, *norms: str | None) -> list[str]:
    wanted = host.shows_scales or host.hooks
    return [f"{norm}.hook_scale" for norm in norms if norm and wanted]


def scale(host: Host, seen: Activations, norm: str) -> Tensor | None:
    """Give the scale that a norm really used, or None if it is the usual function of its input."""
    after, before = seen.get(f"{norm}.hook_scale"), seen.unedited(f"{norm}.hook_scale")
    # The bridge computes this on the side, wrongly for T5, and uses it only once it is edited.
    return after if host.shows_scales or (after is not None and not after.equal(before)) else None  # type: ignore[arg-type]


def freeze(host: Host, norm: Any, u: Stream, sigma: Tensor | None) -> FrozenNorm:
    """Hold a norm as it treats `u`. `sigma` is the model's own scale, where it shows one."""
    inner = getattr(norm, "original_component", norm)
    if isinstance(inner, nn.Identity):
        return FrozenNorm()
    if not host.wiring.uses_hook_points or any(weight.is_meta for weight in inner.parameters()):
        frozen = norms.measured(inner, u, host.weight.dtype)
        return frozen if sigma is None else replace(frozen, sigma=sigma.to(u).view_as(u[..., :1]))
    weight, centred = weights.vector(inner, "w", "weight"), weights.centres(norm)
    sigma = weights.norm_scale(norm, u) if sigma is None else sigma
    gain = None if weight is None else host.gain(norm, weight)
    return FrozenNorm(
        centred, gain, weights.vector(inner, "b", "bias"), sigma.to(u).reshape(*u.shape[:2], 1)
    )
