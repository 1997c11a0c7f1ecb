"""Layers that mix tokens without attention, as a pattern, values and a gate.

With their gates held at the real run they are linear in their values (Pitorro and Treviso 2025):

    output_i = gate_i * sum_j pattern_ij * slope_j * (bias + sum_t kernel_t * input_(j-t))

`slope` is the activation after the short convolution, frozen as `act(a) / a`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from . import weights

Seen = Callable[[str], Tensor]  # the activation at a site inside the mixer, as [batch, dest, width]
Values = Float[Tensor, "tap batch src width"]  # what a token sends through the `tap`-th after it
_SIGNS = {
    "delta": ("A_log", "conv1d", "num_v_heads", "head_k_dim"),
    "mamba": ("A_log", "conv1d", "x_proj", "dt_proj"),
    "mamba2": ("A_log", "conv1d", "in_proj", "dt_bias", "n_groups", "num_heads"),
    "conv": ("conv", "in_proj"),
}
SITES = (
    *("in_proj", "in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "in_proj_b", "in_proj_a", "norm:in"),
    *("x_proj", "dt_layernorm", "b_layernorm", "c_layernorm"),
    *("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "o_norm:in"),
)


@dataclass(frozen=True)
class Mixture:
    pattern: Float[Tensor, "batch head dest src"]
    values: Values
    gate: Float[Tensor, "batch dest width"] | None = None  # None: it is the mixer's gated norm


def kind(module: Any) -> str | None:
    if projection(module) is None:
        return None
    return next((k for k, names in _SIGNS.items() if all(hasattr(module, n) for n in names)), None)


def projection(module: Any) -> Any:
    return getattr(module, "out_proj", None) or getattr(module, "o_proj", None)


def norm_site(module: Any) -> str:
    return "o_norm:in" if hasattr(module, "o_norm") else "norm:in"


def heads(module: Any) -> int:
    """Count a mixer's heads. Mamba-1's channels, each with a pattern of its own, count as one."""
    name = {"delta": "num_v_heads", "mamba2": "num_heads"}.get(str(kind(module)))
    return int(getattr(module, name)) if name else 1


def unroll(module: Any, seen: Seen) -> Mixture:
    readers = {"delta": _delta, "mamba": _mamba, "mamba2": _mamba2, "conv": _conv}
    return readers[str(kind(module))](module, seen)


def _vector(module: Any, name: str) -> Any:
    return weights.vector(module, name)


def _convolved(
    conv: Any, u: Float[Tensor, "batch src width"], activates: bool = True
) -> tuple[Tensor, Values]:
    """Give a causal convolution's output, and its parts.

    The bias travels with the nearest token.
    """
    kernel, length = _vector(conv, "weight")[:, 0].flip(-1).T.contiguous(), u.shape[1]
    values = kernel[:, None, None] * u
    if (bias := _vector(conv, "bias")) is not None:
        values[0] += bias
    total = torch.stack([pad(v, (0, 0, t, 0))[:, :length] for t, v in enumerate(values)]).sum(0)
    if not activates:
        return total, values
    slopes = pad(total.sigmoid(), (0, 0, 0, len(kernel)))
    return silu(total), values * torch.stack(
        [slopes[:, t : t + length] for t in range(len(kernel))]
    )


def _decay(rates: Float[Tensor, "batch dest head"]) -> Float[Tensor, "batch head dest src"]:
    """Give `exp` of the rates' sum over the steps after `src`, up to `dest`."""
    steps = rearrange(rates, "batch dest head -> batch head dest 1")
    # Summed for each source, since a difference of two long sums would lose its digits.
    sums = steps.expand(-1, -1, -1, rates.shape[1]).tril(-1).cumsum_(-2)
    return torch.threshold_(sums, -60, -torch.inf).exp_().tril_()


def _by_head(u: Tensor, groups: int, count: int) -> Float[Tensor, "batch head dest d_key"]:
    return u.unflatten(-1, (groups, -1)).repeat_interleave(count // groups, 2).transpose(1, 2)


def _delta(module: Any, seen: Seen) -> Mixture:
    """Unroll the gated delta rule, in which each token erases what others wrote under its key."""
    groups, count, keys = module.num_k_heads, module.num_v_heads, module.key_dim
    if hasattr(module, "in_proj_qkvz"):
        widths = [module.head_k_dim] * 2 + [module.value_dim // groups] * 2
        parts = seen("in_proj_qkvz").unflatten(-1, (groups, -1)).split(widths, -1)
        given = torch.cat([part.flatten(2) for part in parts[:3]], -1)
        b, a = (u.flatten(2) for u in seen("in_proj_ba").unflatten(-1, (groups, -1)).chunk(2, -1))
    elif hasattr(module, "in_proj_qkv"):
        given, b, a = seen("in_proj_qkv"), seen("in_proj_b"), seen("in_proj_a")
    else:
        given = torch.cat([seen(f"{letter}_proj") for letter in "qkv"], -1)
        b, a = seen("b_proj"), seen("a_proj")
    mixed, values = _convolved(module.conv1d, given)
    query, key = (_by_head(u, groups, count) for u in mixed[..., : 2 * keys].chunk(2, -1))
    query, key = (u * (u.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for u in (query, key))
    decay = _decay(-_vector(module, "A_log").exp() * softplus(a + _vector(module, "dt_bias")))
    beta = b.sigmoid().mT * (1 + getattr(module, "allow_neg_eigval", False))
    erased, read = beta[..., None] * decay * (key @ key.mT), decay * (query @ key.mT)
    pattern = torch.linalg.solve_triangular(
        erased, read, upper=False, left=False, unitriangular=True
    )
    return Mixture(pattern * beta[:, :, None] * key.shape[-1] ** -0.5, values[..., 2 * keys :])


def _mamba2(module: Any, seen: Seen) -> Mixture:
    count, width = module.num_heads, module.intermediate_size
    projected = seen("in_proj") * getattr(module, "mup_vector", 1)
    given, step = projected[..., -module.conv_dim - count :].tensor_split([-count], -1)
    mixed, values = _convolved(module.conv1d, given)
    B, C = (_by_head(u, module.n_groups, count) for u in mixed[..., width:].chunk(2, -1))
    step = softplus(step + _vector(module, "dt_bias")).clamp(*module.time_step_limit)
    pattern = _decay(-_vector(module, "A_log").exp() * step) * (C @ B.mT) * step.mT[:, :, None]
    pattern.diagonal(dim1=-2, dim2=-1).add_(_vector(module, "D")[:, None])
    is_normed = getattr(module, "mamba_rms_norm", hasattr(module, "norm"))
    gate = None if is_normed else silu(projected[..., :width])
    return Mixture(pattern, values[..., :width], gate)


def _mamba(module: Any, seen: Seen) -> Mixture:
    given, gate = seen("in_proj").chunk(2, -1)
    rates = -_vector(module, "A_log").exp()
    if hasattr(module, "dt_layernorm"):
        step, B, C = (seen(f"{name}_layernorm") for name in ("dt", "b", "c"))
    else:
        step, B, C = seen("x_proj").tensor_split([-2 * rates.shape[1], -rates.shape[1]], -1)
    if eps := getattr(module, "rms_eps", None):
        step, B, C = (u * (u.square().mean(-1, keepdim=True) + eps).rsqrt() for u in (step, B, C))
    weight, bias = weights.linear(module.dt_proj)
    step = softplus(step @ weight.float() + (0 if bias is None else bias))
    pattern: Any = 0
    for state, rate in enumerate(rates.T):
        links = einsum(C[..., state], B[..., state], "batch dest, batch src -> batch dest src")
        pattern = _decay(step * rate).mul_(links[:, None]).add_(pattern)
    pattern *= step.mT[:, :, None]
    pattern.diagonal(dim1=-2, dim2=-1).add_(_vector(module, "D")[:, None])
    return Mixture(pattern, _convolved(module.conv1d, given)[1], silu(gate))


def _conv(module: Any, seen: Seen) -> Mixture:
    B, C, given = seen("in_proj").chunk(3, -1)
    own = torch.eye(given.shape[1], device=given.device, dtype=torch.float32).expand(
        len(given), 1, -1, -1
    )
    return Mixture(own, _convolved(module.conv, B * given, activates=False)[1], C)
