"""The model's head at the explained positions, checked against the model where it can be seen."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from jaxtyping import Bool
from torch import Tensor

from ...errors import AltiError
from ...trace import Columns, Dense, FrozenNorm, Readout, Stream, pick
from ..adapters import Host
from ..linear.held_linear import HeldLinear
from ..structure import weights
from ..structure.wiring import HeadWiring
from . import checks
from .norms import freeze, scale
from .taps import Activations

_FEW = 16
Mask = Bool[Tensor, "batch dest"] | None


def input_site(host: Host) -> str:
    return host.head.unembed + host.unembed_input


def rebuilt(
    host: Host,
    seen: Activations | None,
    stream: Stream,
    columns: Columns,
    tolerance: float,
    mask: Mask = None,
) -> Readout:
    """Rebuild the head on `stream` from its weights. One that pools has a single query."""
    head, features = host.head, pick(stream, columns)
    if head.pooling == "mean":
        shown = torch.ones_like(stream[..., :1]) if mask is None else mask.to(stream)[..., None]
        features = (stream * shown).sum(1, keepdim=True) / shown.sum(1, keepdim=True)
    dense, norm = None, FrozenNorm()
    if head.dense is not None:
        weight, bias = weights.linear(host.find(head.dense))
        bias = weight.new_zeros(weight.shape[1]).float() if bias is None else bias
        before = features.to(weight.device) @ weight.float() + bias
        # Every activation here is zero at zero; the nudge gives the ratio's limit there.
        safe = before.where(before != 0, 1e-20)
        dense = Dense(weight.float(), bias, _activate(host, head, safe) / safe)
        features = before * dense.gate
    if head.norm:
        sigma = None if seen is None else scale(host, seen, head.norm)
        sigma = None if sigma is None else pick(sigma, columns)
        norm = freeze(host, host.find(head.norm), features.detach(), sigma)
        features = norm.live(features)

    if head.task.embeds:
        return Readout(dense, norm, features, tolerance, tail=partial(_held_linear, head.tail))
    W_U, b_U = weights.linear(host.find(head.unembed))
    if W_U.shape[0] != features.shape[-1]:
        _refuse(host, "the unembedding does not read the residual stream directly")
    extra = weights.parameter(host.inner, "final_logits_bias") if head.bias is None else head.bias
    if extra is not None:
        b_U = extra.float().flatten() + (0 if b_U is None else b_U)
    conditions = (host.setting(name) for name in host.family.scales_features_if)
    is_scaled = next((condition for condition in conditions if condition is not None), False)
    factor = head.feature_scale or (features.shape[-1] ** -0.5 if is_scaled else 1)
    if factor != 1 and dense is None:
        norm, features = FrozenNorm(gain=factor), features * factor
    features = features.to(W_U.device)
    return Readout(dense, norm, features, tolerance, W_U, b_U, *host.logit_scale_and_cap())


def read_head(
    host: Host,
    seen: Activations,
    stream: Stream,
    columns: Columns,
    mask: Mask,
    logits: Tensor | None,
    tolerance: float,
) -> Readout:
    """Read the head on the last stack's output, and check it against `logits` if there are any."""
    readout = rebuilt(host, seen, stream, columns, tolerance, mask)

    def check(rebuilt: Tensor, real: Tensor, finding: str, narrowed: bool = False) -> None:
        real = real[:, None] if real.ndim == 2 else real if narrowed else pick(real, columns)
        real = real.to(rebuilt)
        # A few logits may all be near zero, where their rounding errors are not.
        size = checks.size(real) + (real.shape[-1] < _FEW)
        if real.shape != rebuilt.shape or not checks.check_now(
            checks.excess(rebuilt, real, 2 * tolerance, size), "the model's head"
        ):
            _refuse(host, finding)

    if (real := seen.get(input_site(host))) is not None:
        finding = "the unembedding's input is not the normalised residual stream"
        check(readout.features, real, finding)
    shape = readout.W_U is not None and (*stream.shape[:2], readout.W_U.shape[1])
    if first := next((c for c in seen.changes.waiting if c.before.shape == shape), None):
        edits, _ = seen.changes.follow(first.before.float(), tolerance)
        readout = replace(readout, edits=tuple(edit.at(columns) for edit in edits))
    if logits is not None:
        finding = "the logits are not the unembedding's output"
        check(readout.activation(), logits, finding, seen.narrowed)
    return readout


def features_of(readout: Readout) -> Readout:
    """Cut a head off at the unembedding's input."""
    return Readout(readout.dense, readout.norm, readout.features, readout.tolerance)


def _held_linear(function: Callable[[Tensor], Tensor], u: Tensor) -> Tensor:
    with HeldLinear():
        return function(u)


def _activate(host: Host, head: HeadWiring, u: Tensor) -> Tensor:
    from transformers.activations import ACT2FN

    return ACT2FN[head.activation or host.setting("hidden_act") or host.setting("activation")](u)


def _refuse(host: Host, finding: str) -> NoReturn:
    hooks = [name for name in host.hooks if not any(map(str.isdigit, name.split(".")))]
    cause = (
        f"The edit by your hook on {' or '.join(hooks)} cannot be followed: remove it"
        if hooks
        else "The head has a step that is not wired. al.alti(model, ...) does not need the head"
    )
    raise AltiError(f"After the last layer, {finding}, so the parts would not sum to it. {cause}.")
