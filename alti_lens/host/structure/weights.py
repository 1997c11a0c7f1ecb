"""Read weights in one layout, whether a module is Hugging Face's or TransformerLens's.

`original_component` is the Hugging Face module inside one of a bridge's wrappers.
"""

import hashlib
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError
from ...trace import centre

Bias = Float[Tensor, " d_out"] | None


def parameter(module: object, *names: str) -> Tensor | None:
    """Return the first of these attributes that is a tensor. Refuse one that cannot be read."""
    for name in names:
        value = getattr(module, name, None)
        if not isinstance(value, Tensor):
            continue
        if value.is_meta or not value.is_floating_point() or value.element_size() < 2:
            raise AltiError(
                "The model's weights are quantised or offloaded, so they cannot be read. "
                "Load it in float32, bfloat16 or float16, wholly in memory."
            )
        return value
    return None


def is_stock(module: nn.Module) -> bool:
    """Tell whether a module runs its library's own `forward`, and not one that a user wrote."""
    library = type(module).forward.__module__.partition(".")[0]
    return library in ("torch", "transformers", "transformer_lens") and "forward" not in vars(
        module
    )


def is_linear(module: nn.Module) -> bool:
    """Tell whether a module is a linear layer, with whatever adapter or quantisation."""
    if type(module).__name__ == "Conv1D":
        return True
    if not hasattr(module, "weight"):
        return False
    # An adapter wraps the layer, and shows that layer's weight as its own.
    wrapped = (m for m in module.children() if getattr(m, "weight", None) is module.weight)
    return hasattr(module, "in_features") or any(map(is_linear, wrapped))


def is_quantised(module: nn.Module) -> bool:
    weights = getattr(module, "original_component", module).parameters()
    return any(not weight.is_floating_point() or weight.element_size() < 2 for weight in weights)


def is_readable(module: nn.Module) -> bool:
    """Tell whether a linear layer only applies its weight, a plain tensor in memory."""
    inner = getattr(module, "original_component", module)
    weight = next((getattr(inner, n) for n in ("W_U", "W", "weight") if hasattr(inner, n)), None)
    if weight is None or type(weight) not in (Tensor, nn.Parameter):
        return False
    return is_stock(module) and is_stock(inner) and not weight.is_meta


def linear(module: Any) -> tuple[Float[Tensor, "d_in d_out"], Bias]:
    """Return a linear layer's weight and bias, such that its output is `x @ weight + bias`."""
    inner = getattr(module, "original_component", module)
    if not is_readable(module):
        return _measured(inner)
    weight = parameter(inner, "W_U", "W")
    if weight is None:
        weight = inner.weight if type(inner).__name__ == "Conv1D" else inner.weight.T
    return weight, vector(inner, "bias", "b_U", "b")


@torch.no_grad()
def _measured(module: nn.Module) -> tuple[Float[Tensor, "d_in d_out"], Bias]:
    """Return a layer's weight and bias by running it on the unit vectors and on zero.

    This includes the effect of any adapter, quantisation or offloading.
    """
    width = _input_width(module)
    in_memory = [p for p in module.parameters() if not p.is_meta]
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    device = in_memory[0].device if in_memory else "cpu"
    basis = torch.eye(width + 1, width, dtype=dtype, device=device)  # Its last row is zero.
    with torch.autocast(basis.device.type, enabled=False):
        outputs = module.forward(basis[None])[0].float()
    return outputs[:-1] - outputs[-1], outputs[-1].clone()


def projection(module: nn.Module, heads: int) -> tuple[Float[Tensor, "head d_head d_model"], Bias]:
    """Return `W_O` and the bias of an attention module, or of its output projection."""
    if is_linear(module) or not type(module).__module__.startswith("transformer_lens"):
        weight, bias = linear(module)
        return weight.unflatten(0, (heads, -1)), bias
    out = compat.children(module).get("o")
    if out is not None and not is_readable(out):
        return projection(out.original_component, heads)
    W_O = parameter(module, "W_O")
    if W_O is None:
        raise AltiError("This attention exposes no W_O, so it cannot be split by head and source.")
    return W_O, vector(module, "b_O")


def output_for_no_token(layer: nn.Module, norm: nn.Module | None) -> Bias:
    """Return `layer(norm(0))`, the part of a layer's output that comes from biases alone.

    Return None if neither module has a bias.
    """
    layer = getattr(layer, "original_component", layer)
    norm = getattr(norm, "original_component", norm)
    parameters = list(layer.named_parameters())
    if norm is not None:
        parameters += norm.named_parameters()
    bias = next((value for name, value in parameters if name.endswith("bias")), None)
    if bias is None:
        return None
    device = "cpu" if bias.is_meta else bias.device
    x = torch.zeros(1, 1, _input_width(layer), dtype=bias.dtype, device=device)
    if norm is not None:
        x = norm.forward(x)
    return layer.forward(x).flatten().float()


def _input_width(layer: nn.Module) -> int:
    widths = (getattr(m, "in_features", getattr(m, "nx", None)) for m in layer.modules())
    width = next(filter(None, widths), None)
    if width is None:
        raise AltiError(
            f"The model has a {type(layer).__name__} where a linear layer should be, so its "
            "output cannot be split. Put the linear layer back, or merge the two."
        )
    return width


def centres(norm: nn.Module) -> bool:
    """Tell whether a norm subtracts the mean, judging by its class and its settings."""
    name = type(getattr(norm, "original_component", norm)).__name__
    if "T5" in name:  # T5LayerNorm is an RMSNorm, whatever the bridge says of it.
        return False
    rms = getattr(norm, "uses_rms_norm", None)
    if isinstance(rms, bool):
        return not rms
    return "LayerNorm" in name


def vector(module: object, *names: str) -> Float[Tensor, " width"] | None:
    """Return `parameter(module, *names)` in float32."""
    value = parameter(module, *names)
    return None if value is None else value.to(torch.float32)


def digest(*models: nn.Module | None, unused: str = "pooler") -> str:
    """Return a hash of the models' weights, whatever their names and order.

    Weights with `unused` in their name are left out, since they may be random at each load.
    """
    named = {
        id(value): (name, value)
        for model in models
        if model is not None
        for name, value in model.named_parameters()
    }
    digests = set()
    for name, weight in named.values():
        if not weight.is_meta and not (unused and unused in name):
            content = weight.detach().cpu().contiguous().flatten().view(torch.uint8)
            digests.add(hashlib.sha256(content.numpy().data).hexdigest())
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:32]


def fingerprint(embedding: Tensor) -> str | None:
    """Return a hash of a few entries of a weight, which is cheap enough for every call."""
    if embedding.is_meta:
        return None
    stride = max(1, len(embedding) // 4)
    sample = embedding.detach()[::stride, :4]
    return hashlib.sha256(str(sample.tolist()).encode()).hexdigest()[:8]


def normalised(norm: nn.Module, x: Tensor) -> Tensor:
    """Return the norm's output for `x`, without its gain and bias."""
    return _centred_if_needed(norm, x) / norm_scale(norm, x)


def norm_scale(norm: nn.Module, x: Tensor) -> Tensor:
    """Return what the norm divides `x` by, which TransformerLens calls `hook_scale`."""
    inner = getattr(norm, "original_component", norm)
    eps = getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", 1e-5)
    length = torch.linalg.vector_norm(_centred_if_needed(norm, x), dim=-1, keepdim=True)
    return (length.square() / x.shape[-1] + eps).sqrt()


def _centred_if_needed(norm: nn.Module, x: Tensor) -> Tensor:
    return centre(x) if centres(norm) else x
