"""Read an attention's pattern and values, and check them against the heads' real outputs."""

from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ...errors import AltiError
from ...kernels.buffers import derived, moved
from ...kernels.patterns import ComputedPattern, Rounding
from ...text.positions import Padded
from ...trace import (
    Attention,
    BranchEdits,
    Columns,
    Edit,
    Edits,
    Pattern,
    StoredPattern,
    Stream,
    pick,
)
from .. import attention
from ..adapters import Host
from ..intercept.lazy import by_head
from ..rounding import tolerance_of
from ..structure import mixers
from ..structure.wiring import AttentionWiring, StackWiring
from . import checks
from .block_activations import BlockActivations

Value = Float[Tensor, "batch src group d_head"]
Heads = Float[Tensor, "batch dest head d_head"]
_CHECKED_ROWS = 16  # How many rows to check of a pattern that is computed on demand.
_LARGEST_SCORE = 2.0**18  # Past it, float32 rounds an attention weight by over 3%.
_ROUNDING = 0.05  # The largest relative error that large scores may excuse.


class Factors(NamedTuple):
    """The factors of an attention's output: `z` is `pattern` times `value`."""

    pattern: Pattern
    value: Value
    z: Heads  # The heads' outputs, before any gate.
    gate: Edits = ()
    conv_tap_values: tuple[Value, ...] = ()


def idle(stream: Stream) -> Attention:
    """Return an attention that adds nothing, for a layer that mixes no tokens."""
    batch, dests, d_model = stream.shape
    pattern = StoredPattern(stream.new_zeros(batch, 1, dests, dests))
    value = stream.new_zeros(batch, dests, 1, 1)
    return Attention(pattern=pattern, value=value, W_O=stream.new_zeros(1, 1, d_model), z=value)


def side_by_side(first: Attention, second: Attention) -> Attention:
    """Join two attentions that read the same residual stream into one with the heads of both."""
    both = first, second
    d_head = max(part.W_O.shape[1] for part in both)
    delays = max(len(part.conv_tap_values) for part in both)

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat([pad(tensor, (0, d_head - tensor.shape[-1])) for tensor in tensors], -2)

    def delayed_values(part: Attention, delay: int) -> Tensor:
        if delay < len(part.conv_tap_values):
            return part.conv_tap_values[delay]
        return 0 * part.values()

    outputs, gates = [], []
    for part in both:
        assert part.z is not None
        outputs.append(part.z)
        edits = part.edits.heads or _gate(torch.ones_like(part.z), part.z, part.z)
        gates.append(edits[0])
    factor = joined([gate.factor for gate in gates])
    offset = joined([gate.offset for gate in gates])
    biases = [part.norm(part.bias) for part in both if part.bias is not None]
    conv_tap_values = tuple(
        joined([delayed_values(first, delay), delayed_values(second, delay)])
        for delay in range(delays)
    )
    return Attention(
        pattern=StoredPattern(torch.cat([part.pattern.block().float() for part in both], 1)),
        value=joined([part.values() for part in both]),
        W_O=joined([part.norm(part.W_O).permute(2, 0, 1) for part in both]).permute(1, 2, 0),
        bias=torch.stack(biases).sum(0) if biases else None,
        edits=BranchEdits((Edit("", factor, offset),)),
        z=joined(outputs),
        conv_tap_values=conv_tap_values,
    )


def split_value_bias(
    host: Host,
    layer: StackWiring,
    wiring: AttentionWiring,
    value: Value,
    n_heads: int,
    is_cached: bool = False,
) -> tuple[Value, Tensor | None]:
    """Return the values without their bias, and that bias for each head, if there is one."""
    bias = host.value_bias(layer.block, wiring)
    if bias is None:
        return value, None
    group_size = n_heads // value.shape[2]
    bias = bias.view(-1, value.shape[-1])
    bias = bias.repeat_interleave(n_heads // len(bias), 0).to(value.device)
    if host.hooks or is_cached:  # A zeroed value has lost its bias too.
        bias = bias * value.any(-1, keepdim=True).repeat_interleave(group_size, 2)
    return (value - bias[..., ::group_size, :]).to(value.dtype), bias


def read_factors(reader: BlockActivations, wiring: AttentionWiring) -> Factors:
    """Return the factors of an attention or a mixer, and queue their checks."""
    if wiring.mixer:
        return _mixer_factors(reader, wiring)
    z = reader.need(wiring.z)
    batch, dests = reader.shape
    if reader.activations.live:
        reader.device = z.device
    else:
        W_O = reader.module(wiring.weights).W_O
        assert isinstance(W_O, Tensor)
        reader.device = W_O.device
    sources = reader.model_inputs["encoder" if wiring.cross else reader.stack.name]
    mixed = reader.activations.mixed.get(f"{reader.block}.{wiring.module}")
    pattern: Pattern
    if mixed:
        pattern, value = mixed.pattern, mixed.value
        if isinstance(pattern, ComputedPattern) and pattern.shape.numel() < attention.SMALL:
            # A plain pattern is computed only where it is read, unless it is tiny.
            is_quick = pattern.is_plain and pattern.known_totals is not None
            if not (is_quick and dests > 2 * _CHECKED_ROWS):
                pattern = StoredPattern(pattern.block())
    else:
        width = z.numel() // (batch * dests)
        pattern, value = _from_hook_points(reader, wiring, sources.mask.shape[1], width)
    if z.numel() != batch * dests * pattern.shape[1] * value.shape[-1]:
        raise reader.blame.shape(wiring.z, z.shape, reader.shape)
    reader.tolerance = tolerance_of(z, value, reader.host.weight)
    z = z.to(reader.device, torch.float32).reshape(batch, dests, pattern.shape[1], -1)
    gate: Edits = ()
    if wiring.gated and mixed:
        gated = z
        z = by_head(mixed.output, batch).transpose(1, 2).to(gated)
        gate = _gate(_ratio(gated, z), z, gated)
    if not reader.activations.live:
        # A cache does not show what was edited. Only a zeroed head is beyond doubt.
        active = z.any(-1)
        if not active.all():
            pattern = StoredPattern(pattern.block() * active.transpose(1, 2)[..., None])
    factors = Factors(pattern, value, z, gate)
    _check_factors(reader, wiring, factors, sources, mixed)
    return factors


def _check_factors(
    reader: BlockActivations,
    wiring: AttentionWiring,
    factors: Factors,
    sources: Padded,
    mixed: attention.Mixed | None,
) -> None:
    """Queue checks that the pattern obeys its masks, and that pattern times value is `z`."""
    pattern, value, z = factors.pattern, factors.value, factors.z
    columns = _checked_columns(reader, pattern)
    mask = reader.mask
    if columns is None:
        rows, real = pattern.block(), z
    else:
        rows, real = pattern.at(columns).transpose(1, 2), pick(z, columns)
        if mask is not None:
            mask = pick(moved(mask, reader.device), columns)

    if not sources.is_full:
        padding = ~moved(sources.mask, reader.device)
        on_padding = checks.without_padding((rows.amax(1) * padding[:, None]).amax(-1), mask)
        reader.ledger.expect(on_padding.float(), reader.where, reader.blame.padding)
    if reader.is_taken_as_causal(wiring) and not getattr(pattern, "causal", False):
        dests = columns
        if dests is None:
            dests = torch.arange(reader.shape[1], device="cpu")[None]
        is_later = (torch.arange(rows.shape[-1], device="cpu") > dests[..., None]).to(rows.device)
        on_later = checks.without_padding((rows.amax(1) * is_later).amax(-1).float(), mask)
        reader.ledger.expect(on_later, reader.where, reader.blame.looks_ahead)

    size = checks.size(real)
    excess = checks.excess(*_rebuilt_and_real(rows, value, real), reader.tolerance, size, mask)
    excused = None
    if mixed and isinstance(mixed.pattern, ComputedPattern):
        excused = partial(_excused, mixed.pattern.rounding(), columns, size)
        totals = mixed.pattern.known_totals
        if totals is not None:
            largest = totals.clamp_min(0).amax(1).nan_to_num(0, 0, 0)
            reader.ledger.expect(largest - _LARGEST_SCORE, reader.where, reader.blame.huge_scores)
    if wiring.pattern and reader.host.hooks:
        unexcused = excess if excused is None else excess - excused()
        _refuse_ignored_edit(reader, wiring, value, z, unexcused)
    error = partial(
        reader.blame.mismatch,
        "the heads' outputs (hook_z) are not pattern times value",
        "This attention gates, normalises or otherwise changes its values",
    )
    reader.ledger.expect(excess, reader.where, error, excused)


def _excused(rounding: Rounding, columns: Columns | None, size: checks.Sizes) -> checks.Sizes:
    """Return the error in the heads' outputs that the rounding of large scores can explain."""
    share = rounding().to(size.device).clamp_max(_ROUNDING)
    if columns is not None:
        share = pick(share, columns)
    return size * share


def _refuse_ignored_edit(
    reader: BlockActivations, wiring: AttentionWiring, value: Value, z: Heads, excess: checks.Sizes
) -> None:
    """Raise if the check failed because the model ignored a hook's edit of the pattern."""
    site = f"{reader.block}.{wiring.pattern}"
    if checks.check_now(excess, reader.where):
        return
    before = reader.activations.unedited(site)
    if before is None:
        return
    rebuilt, real = _rebuilt_and_real(before, value, z)
    if checks.excess(rebuilt, real, reader.tolerance, checks.size(z), reader.mask).max() <= 0:
        raise AltiError(
            f"Your hook edits {site}, but this host ignores an edit there: the model ran "
            "unchanged. Edit the head at hook_z instead."
        )


def _ratio(gated: Heads, z: Heads) -> Heads:
    return (gated / z).nan_to_num(0, 0, 0)


def _gate(factor: Heads, z: Heads, gated: Heads) -> Edits:
    """Return a gate as an edit. Its offset is the rounding error, which belongs to no token."""
    return (Edit("", factor, gated - factor * z),)


def _mixer_factors(reader: BlockActivations, wiring: AttentionWiring) -> Factors:
    """Unroll a mixer, such as Mamba, into a pattern and values, and queue their check."""

    def activation(site: str, edited: bool = True) -> Tensor:
        site = dict(wiring.inside).get(site, site)
        return reader.need(site, edited).to(reader.device, torch.float32).reshape(*reader.shape, -1)

    module = reader.module(wiring.module)
    mixture = mixers.unroll(module, activation)
    n_heads = mixture.pattern.shape[1]
    value, *conv_tap_values = mixture.values.unflatten(-1, (n_heads, -1))
    convolved = torch.zeros_like(value)
    for delay, delayed in enumerate((value, *conv_tap_values)):
        convolved[:, delay:] += delayed[:, : max(0, convolved.shape[1] - delay)]
    z = (mixture.pattern @ convolved.transpose(1, 2)).transpose(1, 2)
    gated = activation(wiring.z, edited=False).view_as(z)
    if mixture.gate is None:
        real = activation(mixers.norm_site(module)).view_as(z)
        factor, rebuilt = _ratio(gated, real), z
    else:
        factor, real = mixture.gate.reshape(z.shape), gated
        rebuilt = factor * z
    error = partial(
        reader.blame.mismatch,
        "the mixer's output is not its pattern times its values",
        "This is a variant of that mixer whose equations are not known",
    )
    # A row's terms may cancel, so the other rows set the scale too.
    size = checks.size(real) + checks.size(real).mean(1, keepdim=True)
    excess = checks.excess(rebuilt, real, reader.tolerance, size, reader.mask)
    reader.ledger.expect(excess, reader.where, error)
    return Factors(
        StoredPattern(mixture.pattern), value, z, _gate(factor, z, gated), tuple(conv_tap_values)
    )


def _from_hook_points(
    reader: BlockActivations, wiring: AttentionWiring, sources: int, width: int
) -> tuple[Pattern, Value]:
    """Return the pattern and the values that the host's hook points hold."""
    if not (wiring.pattern and wiring.value):
        raise reader.blame.no_pattern()
    if (
        reader.activations.live
        and reader.activations.get(f"{reader.block}.{wiring.pattern}") is None
    ):
        raise reader.blame.no_pattern()
    pattern, value = (reader.need(site, edited=True) for site in (wiring.pattern, wiring.value))
    batch, dests = reader.shape
    if pattern.ndim != 4 or pattern[:, 0].shape != (batch, dests, sources):
        raise reader.blame.shape(wiring.pattern, pattern.shape, reader.shape)
    heads = pattern.shape[1]
    groups, remainder = divmod(value.numel(), batch * sources * (width // heads))
    if remainder or not groups or heads % groups:
        raise reader.blame.shape(wiring.value, value.shape, reader.shape)
    value = value.to(reader.device).reshape(batch, sources, groups, -1)
    clip = reader.host.setting(reader.host.family.value_clip)
    if clip:  # The model clips the values after their hook point.
        value = value.clamp(-clip, clip)
    return StoredPattern(pattern.to(reader.device)), value


def _checked_columns(reader: BlockActivations, pattern: Pattern) -> Columns | None:
    """Return evenly spaced positions at which to check, or None to check all of them."""
    if isinstance(pattern, StoredPattern):
        return None
    ends = reader.model_inputs[reader.stack.name].ends

    def spread() -> Columns:
        steps = torch.arange(_CHECKED_ROWS, device="cpu")
        return (ends[:, None] - 1) * steps // (_CHECKED_ROWS - 1)

    return derived(ends, "checked", spread)


def _rebuilt_and_real(rows: Tensor, value: Value, z: Heads) -> tuple[Tensor, Tensor]:
    """Return `z` as rebuilt from the pattern's rows, and the real `z`, for comparison.

    For many rows, or rows of another dtype, both are projected on a few probes.
    """
    batch, heads, dests, sources = rows.shape
    if dests <= _CHECKED_ROWS and rows.dtype == z.dtype:
        rebuilt = rows.reshape(batch, value.shape[2], -1, sources) @ value.transpose(1, 2).to(z)
        return rebuilt.view(batch, heads, dests, -1).transpose(1, 2), z
    probed = checks.probed(value.float()).permute(0, 2, 3, 1)
    group_size = heads // value.shape[2]
    if group_size > 1:
        probed = probed.repeat_interleave(group_size, 1)
    return (probed.to(rows) @ rows.mT).permute(0, 3, 1, 2), checks.probed(z)
