"""An attention's pattern and values, checked against the heads' real outputs."""

from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ...errors import AltiError
from ...kernels.buffers import derived, moved
from ...kernels.patterns import ComputedPattern, Rounding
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
from ..intercept.lazy import by_head
from ..rounding import tolerance_of
from ..structure import mixers
from ..structure.wiring import AttentionWiring
from . import attention, checks
from .block_activations import BlockActivations

Value = Float[Tensor, "batch src group d_head"]
Heads = Float[Tensor, "batch dest head d_head"]
_CHECKED_ROWS = 16  # of a pattern that is made on demand
_LARGEST_SCORE = 2.0**18  # Past it, float32 rounds an attention weight by over 3%.
_ROUNDING = 0.05  # the most that large scores may excuse


class Factors(NamedTuple):
    pattern: Pattern
    value: Value
    z: Heads  # before the gate
    gate: Edits = ()
    conv_tap_values: tuple[Value, ...] = ()


def idle(stream: Stream) -> Attention:
    """Make an attention that adds nothing, for a layer that mixes no tokens."""
    (batch, dests, d_model), zeros = stream.shape, stream.new_zeros
    pattern, value = StoredPattern(zeros(batch, 1, dests, dests)), zeros(batch, dests, 1, 1)
    return Attention(pattern=pattern, value=value, W_O=zeros(1, 1, d_model), z=value)


def side_by_side(first: Attention, second: Attention) -> Attention:
    """Join two attentions that read one stream, as one with the heads of both."""
    both = first, second
    width, delays = max(a.W_O.shape[1] for a in both), max(len(a.conv_tap_values) for a in both)

    def joined(parts: list[Any]) -> Tensor:
        return torch.cat([pad(u, (0, width - u.shape[-1])) for u in parts], -2)

    def conv_tap_values(a: Attention, k: int) -> Tensor:
        return a.conv_tap_values[k] if k < len(a.conv_tap_values) else 0 * a.values()

    zs: list[Any] = [attention.z for attention in both]
    gates = [
        (a.edits.heads or _gate(torch.ones_like(z), z, z))[0] for a, z in zip(both, zs, strict=True)
    ]
    biases = [a.norm(a.bias) for a in both if a.bias is not None]
    return Attention(
        pattern=StoredPattern(torch.cat([a.pattern.block().float() for a in both], 1)),
        value=joined([a.values() for a in both]),
        W_O=joined([a.norm(a.W_O).permute(2, 0, 1) for a in both]).permute(1, 2, 0),
        bias=torch.stack(biases).sum(0) if biases else None,
        edits=BranchEdits(
            (Edit("", joined([g.factor for g in gates]), joined([g.offset for g in gates])),)
        ),
        z=joined(zs),
        conv_tap_values=tuple(joined([conv_tap_values(a, k) for a in both]) for k in range(delays)),
    )


def read_factors(reader: BlockActivations, wiring: AttentionWiring) -> Factors:
    if wiring.mixer:
        return _of_mixer(reader, wiring)
    z, (batch, dests) = reader.need(wiring.z), reader.shape
    reader.device = z.device if reader.seen.live else reader.module(wiring.weights).W_O.device
    sources = reader.model_inputs["encoder" if wiring.cross else reader.stack.name]
    if mixed := reader.seen.mixed.get(f"{reader.block}.{wiring.module}"):
        pattern, value = mixed.pattern, mixed.value
        if isinstance(pattern, ComputedPattern) and pattern.shape.numel() < attention.SMALL:
            # A plain pattern is made only where it is read, unless it is tiny.
            is_quick = pattern.is_plain and pattern.known_totals is not None
            if not (is_quick and dests > 2 * _CHECKED_ROWS):
                pattern = StoredPattern(pattern.block())
    else:
        pattern, value = _shown(reader, wiring, sources.mask.shape[1], z.numel() // (batch * dests))
    if z.numel() != batch * dests * pattern.shape[1] * value.shape[-1]:
        raise reader.blame.shape(wiring.z, z.shape, reader.shape)
    reader.tolerance = tolerance_of(z, value, reader.host.weight)
    z = z.to(reader.device, torch.float32).reshape(batch, dests, pattern.shape[1], -1)
    gate: Edits = ()
    if wiring.gated and mixed:
        gated, z = z, by_head(mixed.output, batch).transpose(1, 2).to(z)
        gate = _gate(_ratio(gated, z), z, gated)
    if not reader.seen.live and not (active := z.any(-1)).all():
        # A cache does not show what was edited. Only a zeroed head is beyond doubt.
        pattern = StoredPattern(pattern.block() * active.transpose(1, 2)[..., None])

    columns, real, mask = _checked_columns(reader, pattern), z, reader.mask
    if columns is None:
        rows = pattern.block()
    else:
        rows, real = pattern.at(columns).transpose(1, 2), pick(z, columns)
        mask = None if mask is None else pick(moved(mask, reader.device), columns)
    if not sources.is_full:
        padding = ~moved(sources.mask, reader.device)
        onto = (rows.amax(1) * padding[:, None]).amax(-1)
        onto = onto if mask is None else onto * moved(mask, onto.device)
        reader.ledger.expect(onto.float(), reader.where, reader.blame.padding)
    if reader.is_taken_as_causal(wiring) and not getattr(pattern, "causal", False):
        places = torch.arange(dests, device="cpu")[None] if columns is None else columns
        ahead = (torch.arange(rows.shape[-1], device="cpu") > places[..., None]).to(rows.device)
        onto = (rows.amax(1) * ahead).amax(-1).float()
        onto = onto if mask is None else onto * moved(mask, onto.device)
        reader.ledger.expect(onto, reader.where, reader.blame.looks_ahead)
    size, excused = checks.size(real), None
    excess = checks.excess(*_both(rows, value, real), reader.tolerance, size, mask)
    if mixed and isinstance(mixed.pattern, ComputedPattern):
        excused = partial(_excused, mixed.pattern.rounding(), columns, size)
        if (totals := mixed.pattern.known_totals) is not None:
            largest = totals.clamp_min(0).amax(1).nan_to_num(0, 0, 0)
            reader.ledger.expect(largest - _LARGEST_SCORE, reader.where, reader.blame.huge_scores)
    if wiring.pattern and reader.host.hooks:
        _refuse_ignored_edit(reader, wiring, value, z, excess - (excused() if excused else 0))
    error = partial(
        reader.blame.mismatch,
        "the heads' outputs (hook_z) are not pattern times value",
        "This attention gates, normalises or otherwise changes its values",
    )
    reader.ledger.expect(excess, reader.where, error, excused)
    return Factors(pattern, value, z, gate)


def _excused(rounding: Rounding, columns: Columns | None, size: checks.Sizes) -> checks.Sizes:
    share = rounding().to(size.device).clamp_max(_ROUNDING)
    return size * (share if columns is None else pick(share, columns))


def _refuse_ignored_edit(
    reader: BlockActivations, wiring: AttentionWiring, value: Value, z: Heads, excess: checks.Sizes
) -> None:
    site = f"{reader.block}.{wiring.pattern}"
    if checks.check_now(excess, reader.where) or (before := reader.seen.unedited(site)) is None:
        return
    rebuilt, real = _both(before, value, z)
    if checks.excess(rebuilt, real, reader.tolerance, checks.size(z), reader.mask).max() <= 0:
        raise AltiError(
            f"Your hook edits {site}, but this host ignores an edit there: the model ran "
            "unchanged. Edit the head at hook_z instead."
        )


def _ratio(gated: Heads, z: Heads) -> Heads:
    return (gated / z).nan_to_num(0, 0, 0)


def _gate(factor: Heads, z: Heads, gated: Heads) -> Edits:
    """Describe a gate as an edit. What the model's rounding leaves is no token's."""
    return (Edit("", factor, gated - factor * z),)


def _of_mixer(reader: BlockActivations, wiring: AttentionWiring) -> Factors:
    def seen(site: str, edited: bool = True) -> Tensor:
        site = dict(wiring.inside).get(site, site)
        return reader.need(site, edited).to(reader.device, torch.float32).reshape(*reader.shape, -1)

    module = reader.module(wiring.module)
    mixture = mixers.unroll(module, seen)
    count = mixture.pattern.shape[1]
    value, *conv_tap_values = mixture.values.unflatten(-1, (count, -1))
    whole = torch.zeros_like(value)
    for delay, sent in enumerate((value, *conv_tap_values)):
        whole[:, delay:] += sent[:, : max(0, whole.shape[1] - delay)]
    z = (mixture.pattern @ whole.transpose(1, 2)).transpose(1, 2)
    gated = seen(wiring.z, edited=False).view_as(z)
    if mixture.gate is None:
        real = seen(mixers.norm_site(module)).view_as(z)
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


def _shown(
    reader: BlockActivations, wiring: AttentionWiring, sources: int, width: int
) -> tuple[Pattern, Value]:
    """Read the pattern and values from the host's hook points."""
    if not (wiring.pattern and wiring.value) or (
        reader.seen.live and reader.seen.get(f"{reader.block}.{wiring.pattern}") is None
    ):
        raise reader.blame.no_pattern()
    pattern, value = (reader.need(site, edited=True) for site in (wiring.pattern, wiring.value))
    batch, dests = reader.shape
    if pattern.ndim != 4 or pattern[:, 0].shape != (batch, dests, sources):
        raise reader.blame.shape(wiring.pattern, pattern.shape, reader.shape)
    heads = pattern.shape[1]
    groups, rest = divmod(value.numel(), batch * sources * (width // heads))
    if rest or not groups or heads % groups:
        raise reader.blame.shape(wiring.value, value.shape, reader.shape)
    value = value.to(reader.device).reshape(batch, sources, groups, -1)
    if clip := reader.host.setting(reader.host.family.value_clip):  # It comes after the hook.
        value = value.clamp(-clip, clip)
    return StoredPattern(pattern.to(reader.device)), value


def _checked_columns(reader: BlockActivations, pattern: Pattern) -> Columns | None:
    """Choose the rows to check: a spread from first to last, or None for all of a stored
    pattern.
    """
    if isinstance(pattern, StoredPattern):
        return None
    ends = reader.model_inputs[reader.stack.name].ends

    def spread() -> Columns:
        steps = torch.arange(_CHECKED_ROWS, device="cpu")
        return (ends[:, None] - 1) * steps // (_CHECKED_ROWS - 1)

    return derived(ends, "checked", spread)


def _both(rows: Tensor, value: Value, z: Heads) -> tuple[Tensor, Tensor]:
    """Give `z` as the pattern's rows make it, and as it is. Many rows go along a few probes."""
    batch, heads, dests, sources = rows.shape
    if dests <= _CHECKED_ROWS and rows.dtype == z.dtype:
        rebuilt = rows.reshape(batch, value.shape[2], -1, sources) @ value.transpose(1, 2).to(z)
        return rebuilt.view(batch, heads, dests, -1).transpose(1, 2), z
    probed = checks.probed(value.float()).permute(0, 2, 3, 1)
    if (share := heads // value.shape[2]) > 1:
        probed = probed.repeat_interleave(share, 1)
    return (probed.to(rows) @ rows.mT).permute(0, 3, 1, 2), checks.probed(z)
