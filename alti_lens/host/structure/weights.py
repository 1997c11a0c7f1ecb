"""Read weights in one layout from every host."""

import hashlib
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError
from ...trace import centre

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


def is_stock(module: nn.Module) -> bool:
    """Tell whether its forward pass is its library's own."""
    home = type(module).forward.__module__.partition(".")[0]
    return home in ("torch", "transformers", "transformer_lens") and "forward" not in vars(module)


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
    return any(not u.is_floating_point() or u.element_size() < 2 for u in weights)


def is_readable(module: Any) -> bool:
    """Tell whether a linear layer is no more than its weights, and those are at hand."""
    inner = getattr(module, "original_component", module)
    weight = next((getattr(inner, n) for n in ("W_U", "W", "weight") if hasattr(inner, n)), None)
    return (
        is_stock(module)
        and is_stock(inner)
        and type(weight) in (Tensor, nn.Parameter)
        and not weight.is_meta  # type: ignore[union-attr]
    )


def linear(module: Any) -> tuple[Float[Tensor, "d_in d_out"], Bias]:
    inner = getattr(module, "original_component", module)
    if not is_readable(module):
        return _measured(inner)
    weight = parameter(inner, "W_U", "W")
    if weight is None:
        weight = inner.weight if type(inner).__name__ == "Conv1D" else inner.weight.T
    return weight, vector(inner, "bias", "b_U", "b")


@torch.no_grad()
def _measured(module: Any) -> tuple[Float[Tensor, "d_in d_out"], Bias]:
    """Measure a layer's weights from what it does, with any adapter, quantisation or offloading."""
    width = _input_width(module)
    known = [p for p in module.parameters() if not p.is_meta]
    dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    basis = torch.eye(width + 1, width, dtype=dtype, device=known[0].device if known else "cpu")
    with torch.autocast(basis.device.type, enabled=False):
        outputs = module.forward(basis[None])[0].float()
    return outputs[:-1] - outputs[-1], outputs[-1].clone()


def projection(module: Any, heads: int) -> tuple[Float[Tensor, "head d_head d_model"], Bias]:
    """Give `W_O` and the bias of an attention module, or of its output projection."""
    if is_linear(module) or not type(module).__module__.startswith("transformer_lens"):
        weight, bias = linear(module)
        return weight.unflatten(0, (heads, -1)), bias
    if (out := compat.children(module).get("o")) is not None and not is_readable(out):
        return projection(out.original_component, heads)
    W_O = parameter(module, "W_O")
    if W_O is None:
        raise AltiError("This attention exposes no W_O, so it cannot be split by head and source.")
    return W_O, vector(module, "b_O")


def output_for_no_token(layer: Any, norm: Any) -> Bias:
    """Give what a linear layer makes of an empty stream: its bias, and that of its norm."""
    layer, norm = (getattr(part, "original_component", part) for part in (layer, norm))
    parts = (named for part in (layer, norm) if part for named in part.named_parameters())
    if (bias := next((u for name, u in parts if name.endswith("bias")), None)) is None:
        return None
    device = "cpu" if bias.is_meta else bias.device
    nothing = torch.zeros(1, 1, _input_width(layer), dtype=bias.dtype, device=device)
    return layer.forward(nothing if norm is None else norm.forward(nothing)).flatten().float()


def _input_width(layer: Any) -> int:
    widths = (getattr(m, "in_features", getattr(m, "nx", None)) for m in layer.modules())
    if (width := next(filter(None, widths), None)) is None:
        raise AltiError(
            f"The model has a {type(layer).__name__} where a linear layer should be, so its "
            "output cannot be split. Put the linear layer back, or merge the two."
        )
    return width


def centres(norm: Any) -> bool:
    name = type(getattr(norm, "original_component", norm)).__name__
    if "T5" in name:  # T5LayerNorm is an RMSNorm, whatever the bridge says of it.
        return False
    rms = getattr(norm, "uses_rms_norm", None)
    return not rms if isinstance(rms, bool) else "LayerNorm" in name


def vector(module: Any, *names: str) -> Float[Tensor, " width"] | None:
    value = parameter(module, *names)
    return None if value is None else value.to(torch.float32)


def digest(*models: Any, unused: str = "pooler") -> str:
    """Hash every weight. The `unused` ones are left out, since they may be random at each load."""
    named = {id(u): (name, u) for m in models if m is not None for name, u in m.named_parameters()}
    digests = set()
    for name, weight in named.values():
        if not weight.is_meta and not (unused and unused in name):
            content = weight.detach().cpu().contiguous().flatten().view(torch.uint8)
            digests.add(hashlib.sha256(content.numpy()).hexdigest())
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:32]


def mark(embedding: Tensor) -> str | None:
    """Hash a few of a weight's numbers, which is cheap enough for every call."""
    sample = None if embedding.is_meta else embedding.detach()[:: len(embedding) // 4 or 1, :4]
    return None if sample is None else hashlib.sha256(str(sample.tolist()).encode()).hexdigest()[:8]


def normalised(norm: Any, u: Tensor) -> Tensor:
    """Normalise an input, without the norm's gain and bias."""
    return (centre(u) if centres(norm) else u) / norm_scale(norm, u)


def norm_scale(norm: Any, u: Tensor) -> Tensor:
    inner = getattr(norm, "original_component", norm)
    eps = getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", 1e-5)
    length = torch.linalg.vector_norm(centre(u) if centres(norm) else u, dim=-1, keepdim=True)
    return (length.square() / u.shape[-1] + eps).sqrt()
