"""Read weights in one layout from every host, and tell how they were processed."""

import hashlib
import weakref
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..errors import AltiError, warn
from ..trace import FrozenNorm, Stream, centre
from .adapters.base import Host
from .wiring import AttentionWiring

Bias = Float[Tensor, " d_out"] | None
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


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
    return weight, _float(parameter(module, "bias", "b_U", "b"))


def projection(module: Any, heads: int) -> tuple[Float[Tensor, "head d_head d_model"], Bias]:
    if isinstance(module, nn.Linear):
        weight, bias = linear(module)
        return weight.unflatten(0, (heads, -1)), bias
    W_O = parameter(module, "W_O")
    if W_O is None:
        raise AltiError("This attention exposes no W_O, so it cannot be split by head and source.")
    return W_O, _float(parameter(module, "b_O"))


def centres(norm: Any) -> bool:
    name = type(getattr(norm, "original_component", norm)).__name__
    if "T5" in name:  # T5LayerNorm is an RMSNorm, whatever the bridge says of it.
        return False
    rms = getattr(norm, "uses_rms_norm", None)
    return not rms if isinstance(rms, bool) else "LayerNorm" in name


def freeze(host: Host, norm: Any, u: Stream, sigma: Tensor | None) -> FrozenNorm:
    """`norm` as it treats `u`. `sigma` is the model's own scale, where it shows one."""
    inner = getattr(norm, "original_component", norm)
    if isinstance(inner, nn.Identity):
        return FrozenNorm()
    gain, bias = _float(parameter(inner, "w", "weight")), _float(parameter(inner, "b", "bias"))
    centred = centres(norm)
    if gain is not None and host.flavour == "bridge":
        offset = not centred and getattr(host.cfg, "rmsnorm_uses_offset", False)
        gain = 1 + gain if getattr(norm, "uses_weight_offset", offset) else gain
    if sigma is None:
        eps = getattr(inner, "eps", getattr(inner, "variance_epsilon", 1e-5))
        sigma = ((centre(u) if centred else u).square().mean(-1, keepdim=True) + eps).sqrt()
    return FrozenNorm(centred, gain, bias, sigma.to(u).reshape(*u.shape[:2], 1))


def value_bias(host: Host, block: str, wiring: AttentionWiring) -> Float[Tensor, " d_value"] | None:
    """`b_V + ln1.b @ W_V`: the part of every value that weight processing moves into `b_O`."""
    if host.flavour == "plain":  # Never processed, so only the bias itself.
        return _float(parameter(host.find(f"{block}.{wiring.value}"), "bias"))
    attention = host.find(f"{block}.{wiring.weights}")
    total = _float(parameter(attention, "b_V"))
    norm = host.find(f"{block}.{wiring.input_norm}") if wiring.input_norm else None
    if (shift := parameter(norm, "b", "bias")) is not None:
        through = shift.float() @ attention.W_V.float()
        total = through if total is None else total.view_as(through) + through
    return None if total is None else total.flatten()


def processing(host: Host) -> tuple[str, ...]:
    """The kinds of weight processing that show in the weights, by TransformerLens's names."""
    if host.flavour == "plain" or not getattr(host.model, "_weights_processed", True):
        return ()
    stack = host.wiring.stacks[0]
    step = stack.attention[0]
    attention = host.find(f"{stack.blocks}.0.{step.weights}")
    if attention is None:
        return ()
    norm = host.find(f"{stack.blocks}.0.{step.input_norm}") if step.input_norm else None
    gain = parameter(norm, "w", "weight")
    b_Q, b_V = parameter(attention, "b_Q"), parameter(attention, "b_V")
    head = host.wiring.head
    found = {
        "fold_ln": type(norm).__name__.endswith("Pre")
        or (host.flavour == "bridge" and gain is not None and bool((gain == gain[0]).all())),
        "center_writing_weights": _has_zero_mean(attention.W_O[0]),
        "center_unembed": head and _has_zero_mean(linear(host.find(head.unembed))[0][:4]),
        # No family has query biases without value biases, unless the latter were folded.
        "fold_value_biases": b_Q is not None and b_V is not None and b_Q.any() and not b_V.any(),
    }
    return tuple(name for name, present in found.items() if present)


def warn_of_processing(host: Host, processed: tuple[str, ...], *, single_logit: bool) -> None:
    harmless = {"fold_ln"} if single_logit else {"fold_ln", "center_unembed"}
    if (harmful := [p for p in processed if p not in harmless]) and host.model not in _warned:
        _warned.add(host.model)
        warn(
            f"This model's weights were processed ({', '.join(harmful)}), which changes ALTI: "
            "these are not the papers' numbers. For those, load it with al.load(name) or "
            "from_pretrained_no_processing. Or pass invariant=True, for a form that is the same "
            "under every processing."
        )


def _has_zero_mean(rows: Float[Tensor, "row column"]) -> bool:
    # Rows that were not centred have a sum about as large as their norm.
    tolerance = 1e-3 if rows.element_size() >= 4 else 2e-2
    rows = rows.float()
    return bool(rows.sum(-1).norm() < tolerance * rows.norm())


def _float(u: Tensor | None) -> Tensor | None:
    return None if u is None else u.to(torch.float32)


def fingerprint(model: Any) -> str:
    """A sample of every weight, so that another checkpoint under the same name is noticed."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "pooler" in name:  # Where a checkpoint has none, it is unused and random at each load.
            continue
        sample = weight.detach()[(slice(4),) * weight.ndim]
        digest.update(sample.float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]
