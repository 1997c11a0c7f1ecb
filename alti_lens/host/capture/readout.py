"""Rebuild the model's head at the explained positions, and check it against the real run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from jaxtyping import Bool
from torch import Tensor

from ...errors import AltiError, advice
from ...trace import Columns, Dense, FrozenNorm, Readout, Stream, pick
from ..adapters import Host
from ..linear.held_linear import HeldLinear
from ..structure import weights
from ..structure.wiring import HeadWiring
from . import checks
from .norms import freeze, scale
from .taps import Activations

_FEW_LOGITS = 16
Mask = Bool[Tensor, "batch dest"] | None


def input_site(host: Host) -> str:
    """Return the site of the unembedding's input."""
    return host.head.unembed + host.unembed_input


def rebuilt(
    host: Host,
    activations: Activations | None,
    stream: Stream,
    columns: Columns,
    tolerance: float,
    mask: Mask = None,
) -> Readout:
    """Return the head on `stream`, rebuilt from its weights. A pooling head has one query."""
    head, features = host.head, pick(stream, columns)
    if head.pooling == "mean":
        is_real = torch.ones_like(stream[..., :1])
        if mask is not None:
            is_real = mask.to(stream)[..., None]
        features = (stream * is_real).sum(1, keepdim=True) / is_real.sum(1, keepdim=True)
    dense, norm = None, FrozenNorm()
    if head.dense is not None:
        weight, bias = weights.linear(host.find(head.dense))
        if bias is None:
            bias = weight.new_zeros(weight.shape[1]).float()
        before = features.to(weight.device) @ weight.float() + bias
        # Every activation here is zero at zero; the nudge gives the ratio's limit there.
        nudged = before.where(before != 0, 1e-20)
        dense = Dense(weight.float(), bias, _activate(host, head, nudged) / nudged)
        features = before * dense.gate
    if head.norm:
        sigma = None if activations is None else scale(host, activations, head.norm)
        if sigma is not None:
            sigma = pick(sigma, columns)
        norm = freeze(host, host.find(head.norm), features.detach(), sigma)
        features = norm.live(features)

    if head.task.embeds:
        return Readout(dense, norm, features, tolerance, tail=partial(_held_linear, head.tail))
    W_U, b_U = weights.linear(host.find(head.unembed))
    if W_U.shape[0] != features.shape[-1]:
        _refuse(host, "the unembedding does not read the residual stream directly")
    extra_bias = head.bias
    if extra_bias is None:
        extra_bias = weights.parameter(host.inner, "final_logits_bias")
    if extra_bias is not None:
        b_U = extra_bias.float().flatten() + (0 if b_U is None else b_U)
    conditions = (host.setting(name) for name in host.family.scales_features_if)
    is_scaled = next((condition for condition in conditions if condition is not None), False)
    default_factor = features.shape[-1] ** -0.5 if is_scaled else 1
    factor = head.feature_scale or default_factor
    if factor != 1 and dense is None:
        norm, features = FrozenNorm(gain=factor), features * factor
    features = features.to(W_U.device)
    return Readout(dense, norm, features, tolerance, W_U, b_U, *host.logit_scale_and_cap())


def read_head(
    host: Host,
    activations: Activations,
    stream: Stream,
    columns: Columns,
    mask: Mask,
    logits: Tensor | None,
    tolerance: float,
) -> Readout:
    """Read the head on the last stack's output, and check it against `logits` if there are any."""
    readout = rebuilt(host, activations, stream, columns, tolerance, mask)

    def check(rebuilt: Tensor, real: Tensor, finding: str, narrowed: bool = False) -> None:
        if real.ndim == 2:  # A pooled head has no axis for positions.
            real = real[:, None]
        elif not narrowed:
            real = pick(real, columns)
        real = real.to(rebuilt)
        size = checks.size(real)
        if real.shape[-1] < _FEW_LOGITS:
            size = size + 1  # A few logits may all be near zero, while their rounding is not.
        if real.shape != rebuilt.shape or not checks.check_now(
            checks.excess(rebuilt, real, 2 * tolerance, size), "the model's head"
        ):
            _refuse(host, finding)

    real = activations.get(input_site(host))
    if real is not None:
        finding = "the unembedding's input is not the normalised residual stream"
        check(readout.features, real, finding)
    shape = None
    if readout.W_U is not None:
        shape = (*stream.shape[:2], readout.W_U.shape[1])
    logit_change = next(
        (change for change in activations.changes.waiting if change.before.shape == shape), None
    )
    if logit_change is not None:
        edits, _ = activations.changes.follow(logit_change.before.float(), tolerance)
        readout = replace(readout, edits=tuple(edit.at(columns) for edit in edits))
    if logits is not None:
        finding = "the logits are not the unembedding's output"
        check(readout.activation(), logits, finding, activations.narrowed)
    return readout


def features_of(readout: Readout) -> Readout:
    """Return the same head, cut off at the unembedding's input."""
    return Readout(readout.dense, readout.norm, readout.features, readout.tolerance)


def _held_linear(function: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with HeldLinear():
        return function(features)


def _activate(host: Host, head: HeadWiring, features: Tensor) -> Tensor:
    from transformers.activations import ACT2FN

    return ACT2FN[head.activation or host.setting("hidden_act") or host.setting("activation")](
        features
    )


def _refuse(host: Host, finding: str) -> NoReturn:
    """Raise the error for a head that fails a check, and blame any hooks outside the blocks."""
    hooks = [name for name in host.hooks if not any(map(str.isdigit, name.split(".")))]
    if hooks:
        cause = f"The edit by your hook on {' or '.join(hooks)} cannot be followed: remove it"
    else:
        alti = advice("al.alti(model, ...)", "--method alti")
        cause = f"The head has a step that is not wired. {alti} does not need the head"
    raise AltiError(f"After the last layer, {finding}, so the parts would not sum to it. {cause}.")
