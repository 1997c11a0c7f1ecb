"""Measure a norm's gain and bias by running it, since families store them in many ways."""

import re

import torch
from torch import Tensor, nn

from ...trace import FrozenNorm
from . import remembered

_LARGE = 128.0  # Its square dwarfs a norm's epsilon, and still fits in float16.


def is_norm(module: nn.Module) -> bool:
    """Tell by its class's name whether a module is a norm.

    The name of a layer that only contains a norm ends in another word.
    """
    return bool(re.search(r"Norm(alization\w*|Pre|Gated|NoScale|1P)?$", type(module).__name__))


def centres(norm: nn.Module) -> bool:
    """Tell whether a norm that has been measured subtracts the mean."""
    return bool(remembered.about(getattr(norm, "original_component", norm)).centres)


@torch.no_grad()
def measured(norm: nn.Module, x: Tensor, dtype: torch.dtype) -> FrozenNorm:
    """Return the norm with its scale frozen at the input `x`, which the model holds in `dtype`."""
    width = x.shape[-1]
    signs = 1 - 2 * (torch.arange(width, device=x.device) % 2)
    # Zeros show the bias, and alternating signs the gain. A constant shows whether it centres.
    probes = torch.stack([0 * signs, _LARGE * signs, _LARGE * signs**2])
    with torch.autocast(x.device.type, enabled=False):
        responses = norm.forward(probes[None].to(dtype))[0].to(x.device, torch.float32)
        bias, of_signs, of_constant = responses
        output = norm.forward(x.to(dtype)).to(x.device, torch.float32) - bias
    gain = (of_signs - bias) * signs
    memory = remembered.about(getattr(norm, "original_component", norm))
    if memory.centres is None:  # Decide only once, since `bool` waits for the device.
        memory.centres = bool((of_constant - bias).norm() < gain.norm() / 2)
    unscaled = FrozenNorm(centres=memory.centres, gain=gain, bias=bias)
    undivided = unscaled.columns(x.float())
    sigma = undivided.norm(dim=-1, keepdim=True) / output.norm(dim=-1, keepdim=True)
    return FrozenNorm(unscaled.centres, gain, bias, sigma.nan_to_num(1, 1).clamp_min(1e-30))


def fitted(norm: nn.Module, x: Tensor, output: Tensor) -> FrozenNorm | None:
    """Return the measured norm if it reproduces `output` from `x`, and otherwise None.

    For a norm without a bias, the result only says whether it centres.
    """
    try:
        frozen = measured(norm, x, x.dtype)
    except (RuntimeError, TypeError, ValueError, AttributeError):  # It needs more than one tensor.
        return None
    tolerance = 1e-4 if x.element_size() > 2 else 2e-2
    if x.shape != output.shape:
        return None
    if (frozen(x.float()) - output).norm() > tolerance * output.float().norm():
        return None
    if frozen.bias is not None and frozen.bias.any():
        return frozen
    return FrozenNorm(frozen.centres)
