"""A norm's gain and bias, found by running it: families store them in many ways."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ...trace import FrozenNorm
from . import remembered

_LARGE = 128.0  # Epsilon does not count beside its square, which float16 still holds.


def is_norm(module: nn.Module) -> bool:
    """Tell by its name whether a module is a norm.

    Layers that merely hold one end in another word.
    """
    return bool(re.search(r"Norm(alization\w*|Pre|Gated|NoScale|1P)?$", type(module).__name__))


def centres(norm: nn.Module) -> bool:
    """Tell whether a norm that has been measured takes the mean out."""
    return bool(remembered.about(getattr(norm, "original_component", norm)).centres)


@torch.no_grad()
def measured(norm: Any, u: Tensor, dtype: torch.dtype) -> FrozenNorm:
    """Measure how a norm treats `u`, which the model holds in `dtype`."""
    width = u.shape[-1]
    signs = 1 - 2 * (torch.arange(width, device=u.device) % 2)
    probes = torch.stack([0 * signs, _LARGE * signs, _LARGE * signs**2])
    with torch.autocast(u.device.type, enabled=False):
        bias, gain, flat = norm.forward(probes[None].to(dtype))[0].to(u.device, torch.float32)
        made = norm.forward(u.to(dtype)).to(u.device, torch.float32) - bias
    gain = (gain - bias) * signs
    known = remembered.about(getattr(norm, "original_component", norm))
    if known.centres is None:  # Only once, since it stops the device.
        known.centres = bool((flat - bias).norm() < gain.norm() / 2)
    form = FrozenNorm(centres=known.centres, gain=gain, bias=bias)
    sigma = form.columns(u.float()).norm(dim=-1, keepdim=True) / made.norm(dim=-1, keepdim=True)
    return FrozenNorm(form.centres, gain, bias, sigma.nan_to_num(1, 1).clamp_min(1e-30))


def fitted(norm: Any, given: Tensor, made: Tensor) -> FrozenNorm | None:
    """Give the measured norm, if that is all that the module did."""
    try:
        form = measured(norm, given, given.dtype)
    except (RuntimeError, TypeError, ValueError, AttributeError):  # It needs more than one tensor.
        return None
    allowed = (1e-4 if given.element_size() > 2 else 2e-2) * made.float().norm()
    if given.shape != made.shape or (form(given.float()) - made).norm() > allowed:
        return None
    return form if form.bias is not None and form.bias.any() else FrozenNorm(form.centres)
