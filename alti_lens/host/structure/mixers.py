"""Write Mamba, gated delta and convolution layers as an attention pattern, values and a gate.

These "mixers" move information between tokens without attention. With their gates fixed at the
values of the real run, they are linear in their values (Pitorro and Treviso 2025):

    output_i = gate_i * sum_j pattern_ij * slope_j * (bias + sum_t kernel_t * input_(j-t))

1. Split the short causal convolution into what each token sends through each tap `t`.
2. Freeze the activation after the convolution at its secant's slope, `act(a) / a`.
3. Unroll the recurrence into a lower triangular `pattern`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from . import weights

# Returns the activation at one of a mixer's `SITES`, as [batch, dest, width].
ActivationAt = Callable[[str], Tensor]
# What the token `src` sends to the convolution's output `tap` positions later.
Values = Float[Tensor, "tap batch src width"]
# The attributes by which each kind of mixer is recognised.
_ATTRIBUTES = {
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
    """A mixer's computation in one forward pass, in the terms of the equation above."""

    pattern: Float[Tensor, "batch head dest src"]
    values: Values
    gate: Float[Tensor, "batch dest width"] | None = None  # None: a gated norm applies the gate.


def kind(module: nn.Module) -> str | None:
    """Return "delta", "mamba", "mamba2" or "conv", or None if the module is no known mixer."""
    if projection(module) is None:
        return None
    for name, attributes in _ATTRIBUTES.items():
        if all(hasattr(module, attribute) for attribute in attributes):
            return name
    return None


def projection(module: nn.Module) -> nn.Module | None:
    """Return a mixer's output projection."""
    return getattr(module, "out_proj", None) or getattr(module, "o_proj", None)


def norm_site(module: nn.Module) -> str:
    """Return the site of the input of a mixer's gated norm."""
    return "o_norm:in" if hasattr(module, "o_norm") else "norm:in"


def heads(module: nn.Module) -> int:
    """Count a mixer's heads. Mamba-1's channels, each with a pattern of its own, count as one."""
    name = {"delta": "num_v_heads", "mamba2": "num_heads"}.get(str(kind(module)))
    return int(getattr(module, name)) if name else 1


def unroll(module: nn.Module, activation_at: ActivationAt) -> Mixture:
    """Return the pattern, values and gate of a mixer, from the activations of one pass."""
    readers = {"delta": _delta, "mamba": _mamba, "mamba2": _mamba2, "conv": _conv}
    return readers[str(kind(module))](module, activation_at)


def _vector(module: nn.Module, name: str) -> Tensor:
    """Return a parameter that this kind of mixer always has, in float32."""
    value = weights.vector(module, name)
    assert value is not None, name
    return value


def _convolved(
    conv: nn.Module, x: Float[Tensor, "batch src width"], activates: bool = True
) -> tuple[Tensor, Values]:
    """Return a causal convolution's output, and each token's parts of that output.

    The bias counts as a part of the nearest token. `activates` applies SiLU to the output.
    """
    kernel = _vector(conv, "weight")[:, 0].flip(-1).T.contiguous()  # [tap, width]
    taps, length = len(kernel), x.shape[1]
    values = kernel[:, None, None] * x
    bias = weights.vector(conv, "bias")
    if bias is not None:
        values[0] += bias
    delayed = [pad(part, (0, 0, tap, 0))[:, :length] for tap, part in enumerate(values)]
    total = torch.stack(delayed).sum(0)
    if not activates:
        return total, values
    slopes = pad(total.sigmoid(), (0, 0, 0, taps))  # silu(a) / a is sigmoid(a).
    slopes_by_tap = torch.stack([slopes[:, tap : tap + length] for tap in range(taps)])
    return silu(total), values * slopes_by_tap


def _decay(rates: Float[Tensor, "batch dest head"]) -> Float[Tensor, "batch head dest src"]:
    """Return `exp` of the rates' sum over the steps after `src`, up to `dest`."""
    steps = rearrange(rates, "batch dest head -> batch head dest 1")
    # Summed for each source, since a difference of two long sums would lose its digits.
    sums = steps.expand(-1, -1, -1, rates.shape[1]).tril(-1).cumsum_(-2)
    return torch.threshold_(sums, -60, -torch.inf).exp_().tril_()


def _by_head(x: Tensor, groups: int, n_heads: int) -> Float[Tensor, "batch head dest d_key"]:
    """Split the last axis into groups, and repeat each group for the heads that share it."""
    return x.unflatten(-1, (groups, -1)).repeat_interleave(n_heads // groups, 2).transpose(1, 2)


def _delta(module: Any, activation_at: ActivationAt) -> Mixture:
    """Unroll the gated delta rule, in which each token erases what others wrote under its key."""
    groups, n_heads, key_width = module.num_k_heads, module.num_v_heads, module.key_dim
    if hasattr(module, "in_proj_qkvz"):
        widths = [module.head_k_dim] * 2 + [module.value_dim // groups] * 2
        parts = activation_at("in_proj_qkvz").unflatten(-1, (groups, -1)).split(widths, -1)
        qkv = torch.cat([part.flatten(2) for part in parts[:3]], -1)
        b, a = (
            x.flatten(2)
            for x in activation_at("in_proj_ba").unflatten(-1, (groups, -1)).chunk(2, -1)
        )
    elif hasattr(module, "in_proj_qkv"):
        qkv, b, a = (
            activation_at("in_proj_qkv"),
            activation_at("in_proj_b"),
            activation_at("in_proj_a"),
        )
    else:
        qkv = torch.cat([activation_at(f"{letter}_proj") for letter in "qkv"], -1)
        b, a = activation_at("b_proj"), activation_at("a_proj")
    mixed, values = _convolved(module.conv1d, qkv)
    query, key = (_by_head(x, groups, n_heads) for x in mixed[..., : 2 * key_width].chunk(2, -1))
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = _decay(-_vector(module, "A_log").exp() * softplus(a + _vector(module, "dt_bias")))
    beta = b.sigmoid().mT * (1 + getattr(module, "allow_neg_eigval", False))
    erased, read = beta[..., None] * decay * (key @ key.mT), decay * (query @ key.mT)
    pattern = torch.linalg.solve_triangular(
        erased, read, upper=False, left=False, unitriangular=True
    )
    return Mixture(pattern * beta[:, :, None] * key.shape[-1] ** -0.5, values[..., 2 * key_width :])


def _mamba2(module: Any, activation_at: ActivationAt) -> Mixture:
    """Unroll Mamba-2, in which each head has one rate of decay."""
    n_heads, width = module.num_heads, module.intermediate_size
    projected = activation_at("in_proj") * getattr(module, "mup_vector", 1)
    conv_input, step = projected[..., -module.conv_dim - n_heads :].tensor_split([-n_heads], -1)
    mixed, values = _convolved(module.conv1d, conv_input)
    B, C = (_by_head(x, module.n_groups, n_heads) for x in mixed[..., width:].chunk(2, -1))
    step = softplus(step + _vector(module, "dt_bias")).clamp(*module.time_step_limit)
    pattern = _decay(-_vector(module, "A_log").exp() * step) * (C @ B.mT) * step.mT[:, :, None]
    pattern.diagonal(dim1=-2, dim2=-1).add_(_vector(module, "D")[:, None])
    is_normed = getattr(module, "mamba_rms_norm", hasattr(module, "norm"))
    gate = None if is_normed else silu(projected[..., :width])
    return Mixture(pattern, values[..., :width], gate)


def _mamba(module: Any, activation_at: ActivationAt) -> Mixture:
    """Unroll Mamba-1, in which each channel and state has its own rate of decay."""
    conv_input, gate = activation_at("in_proj").chunk(2, -1)
    rates = -_vector(module, "A_log").exp()
    if hasattr(module, "dt_layernorm"):
        step, B, C = (activation_at(f"{name}_layernorm") for name in ("dt", "b", "c"))
    else:
        step, B, C = activation_at("x_proj").tensor_split(
            [-2 * rates.shape[1], -rates.shape[1]], -1
        )
    eps = getattr(module, "rms_eps", None)
    if eps:
        step, B, C = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() for x in (step, B, C))
    weight, bias = weights.linear(module.dt_proj)
    step = step @ weight.float()
    if bias is not None:
        step = step + bias
    step = softplus(step)
    pattern = step.new_zeros(())
    for state, rate in enumerate(rates.T):
        links = einsum(C[..., state], B[..., state], "batch dest, batch src -> batch dest src")
        pattern = _decay(step * rate).mul_(links[:, None]).add_(pattern)
    pattern *= step.mT[:, :, None]
    pattern.diagonal(dim1=-2, dim2=-1).add_(_vector(module, "D")[:, None])
    return Mixture(pattern, _convolved(module.conv1d, conv_input)[1], silu(gate))


def _conv(module: Any, activation_at: ActivationAt) -> Mixture:
    """Unroll a gated short convolution. It has no recurrence, so its pattern is the identity."""
    B, C, x = activation_at("in_proj").chunk(3, -1)
    identity = torch.eye(x.shape[1], device=x.device, dtype=torch.float32)
    _, values = _convolved(module.conv, B * x, activates=False)
    return Mixture(identity.expand(len(x), 1, -1, -1), values, C)
