"""An attention's pattern and values, checked against the heads' real outputs."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...patterns import ComputedPattern
from ...trace import Pattern, StoredPattern, pick
from ..wiring import AttentionWiring
from . import attention, checks

if TYPE_CHECKING:
    from .blocks import BlockReader

Value = Float[Tensor, "batch src group d_head"]
Heads = Float[Tensor, "batch dest head d_head"]
_CHECKED_ROWS = 16  # of a pattern that is made on demand


def read(reader: "BlockReader", wiring: AttentionWiring) -> tuple[Pattern, Value, Heads]:
    z, (batch, dests) = reader.need(wiring.z), reader.shape
    reader.device = z.device if reader.seen.live else reader.module(wiring.weights).W_O.device
    sources = reader.feed["encoder" if wiring.cross else reader.stack.name]
    if mixed := reader.seen.mixed.get(f"{reader.block}.{wiring.module}"):
        pattern, value = mixed.pattern, mixed.value
        if isinstance(pattern, ComputedPattern) and pattern.shape.numel() < attention.SMALL:
            pattern = pattern.stored()
    else:
        pattern, value = _shown(reader, wiring, sources.mask.shape[1], z.numel() // (batch * dests))
    if z.numel() != batch * dests * pattern.shape[1] * value.shape[-1]:
        raise reader.blame.shape(wiring.z, z.shape, reader.shape)
    reader.tolerance = checks.tolerance(z, value, reader.host.weight)
    z = z.to(reader.device, torch.float32).reshape(batch, dests, pattern.shape[1], -1)
    if not reader.seen.live and not (active := z.any(-1)).all():
        # A cache does not show what was edited. Only a zeroed head is beyond doubt.
        pattern = StoredPattern(pattern.block() * active.transpose(1, 2)[..., None])

    rows, real, mask = _checked_rows(reader, pattern, z)
    if not sources.is_full:
        padding = ~sources.mask.to(reader.device, non_blocking=True)
        onto = (rows.amax(1) * padding[:, None]).amax(-1)
        onto = onto if mask is None else onto * mask.to(onto.device, non_blocking=True)
        reader.ledger.expect(onto.max().float(), reader.where, reader.blame.padding)
    excess = _excess(rows, value, real, reader.tolerance, mask)
    if wiring.pattern and reader.host.hooks and not checks.holds(excess, reader.where):
        before = reader.seen.unedited(site := f"{reader.block}.{wiring.pattern}")
        if before is not None and _excess(before, value, z, reader.tolerance, reader.mask) <= 0:
            raise AltiError(
                f"Your hook edits {site}, but this host ignores an edit there: the model ran "
                "unchanged. Edit the head at hook_z instead."
            )
    error = partial(
        reader.blame.mismatch,
        "the heads' outputs (hook_z) are not pattern times value",
        "This attention gates, normalises or otherwise changes its values (Qwen3-Next does)",
    )
    reader.ledger.expect(excess, reader.where, error)
    return pattern, value, z


def _shown(
    reader: "BlockReader", wiring: AttentionWiring, sources: int, width: int
) -> tuple[Pattern, Value]:
    """From the host's hook points."""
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


def _checked_rows(
    reader: "BlockReader", pattern: Pattern, z: Heads
) -> tuple[Float[Tensor, "batch head dest src"], Heads, Tensor | None]:
    """All rows of a stored pattern. Otherwise a spread of them, from the first to the last."""
    if isinstance(pattern, StoredPattern):
        return pattern.weights, z, reader.mask
    last = reader.feed[reader.stack.name].ends[:, None] - 1
    columns = last * torch.arange(_CHECKED_ROWS, device="cpu") // (_CHECKED_ROWS - 1)
    mask = None if reader.mask is None else pick(reader.mask, columns)
    return pattern.at(columns).transpose(1, 2), pick(z, columns), mask


def _excess(rows: Tensor, value: Value, z: Heads, tolerance: float, mask: Tensor | None) -> Tensor:
    probed = checks.probed(value.float()).permute(0, 2, 3, 1)
    if (share := rows.shape[1] // value.shape[2]) > 1:
        probed = probed.repeat_interleave(share, 1)
    rebuilt = (probed.to(rows) @ rows.mT).permute(0, 3, 1, 2)
    return checks.excess(rebuilt, checks.probed(z), tolerance * checks.size(z), mask)
