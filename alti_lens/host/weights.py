"""Read weights in one layout from every host."""

import hashlib
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import AltiError

Bias = Float[Tensor, " d_out"] | None


def parameter(module: Any, *names: str) -> Tensor | None:
    for name in names:
        if isinstance(value := getattr(module, name, None), Tensor):
            if value.is_meta or not value.is_floating_point() or value.element_size() < 2:
                raise AltiError(
                    "The model's weights are quantised or offloaded, so they cannot be read. "
                    "Load it in float32, bfloat16 or float16, wholly in memory."
                )
            return value
    return None


def linear(module: Any) -> tuple[Float[Tensor, "d_in d_out"], Bias]:
    weight = parameter(module, "W_U", "W")
    if weight is None:
        weight = parameter(module, "weight")
        assert weight is not None
        weight = weight.T
    return weight, vector(module, "bias", "b_U", "b")


def projection(module: Any, heads: int) -> tuple[Float[Tensor, "head d_head d_model"], Bias]:
    if isinstance(module, nn.Linear):
        weight, bias = linear(module)
        return weight.unflatten(0, (heads, -1)), bias
    W_O = parameter(module, "W_O")
    if W_O is None:
        raise AltiError("This attention exposes no W_O, so it cannot be split by head and source.")
    return W_O, vector(module, "b_O")


def centres(norm: Any) -> bool:
    name = type(getattr(norm, "original_component", norm)).__name__
    if "T5" in name:  # T5LayerNorm is an RMSNorm, whatever the bridge says of it.
        return False
    rms = getattr(norm, "uses_rms_norm", None)
    return not rms if isinstance(rms, bool) else "LayerNorm" in name


def vector(module: Any, *names: str) -> Float[Tensor, " width"] | None:
    value = parameter(module, *names)
    return None if value is None else value.to(torch.float32)


def fingerprint(model: Any) -> str:
    """A sample of every weight, so that another checkpoint under the same name is noticed."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "pooler" in name:  # Where a checkpoint has none, it is unused and random at each load.
            continue
        sample = weight.detach()[(slice(4),) * weight.ndim]
        digest.update(sample.float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]
