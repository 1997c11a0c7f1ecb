"""ALTI-Logit: split an objective among heads and sources, MLPs, edits and biases.

    direct[l, h, j] = read(A_hpj * v_hj @ W_O[h])

`read` is the objective's direction, pulled back through every frozen norm and edit above.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import einsum, repeat
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..kernels.matmul import times
from ..kernels.patterns import ComputedPattern
from ..trace import (
    Attention,
    BranchEdits,
    Columns,
    Edits,
    FrozenNorm,
    LinearObjective,
    Pattern,
    Reads,
    Scalars,
    Step,
    StoredPattern,
    Stream,
    pick,
)
from ..trace.norms import NO_NORM
from ..trace.steps import EditStep, LocalStep
from .linear_objectives import along

ByHead = Float[Tensor, "batch query layer head"]
Visit = Callable[[Attention, Reads], None]


@dataclass(frozen=True)
class LogitParts:
    """In an encoder-decoder, `src` is the source and then the decoder's input."""

    direct: Float[Tensor, "batch query layer head src"]
    patched: ByHead
    constants: ByHead  # What each head passes on of its values' bias. It is inside `bias`.
    mlp: Float[Tensor, "batch query layer"]
    embed: Scalars
    bias: Scalars
    logit: Scalars
    edits: dict[str, Scalars]  # inside `bias`
    # Direct logit attribution: from each head's real output, without its pattern or values.
    by_output: ByHead


@dataclass(frozen=True, kw_only=True)
class Narrow:
    """A step with only the explained columns as destinations: all that has to be kept."""

    layer: int
    device: torch.device
    attention: Attention | None = None
    local: Stream | None = None
    norm: FrozenNorm = NO_NORM
    edits: Edits = ()


class Trail:
    """A stack's steps as they come, narrowed. `lazily` leaves the patterns' rows for later."""

    first: Stream  # the stack's input, at the columns
    last: Stream  # the latest output, at all positions

    def __init__(self, columns: Columns, lazily: bool = False) -> None:
        self.columns, self.lazily = columns, lazily
        self.steps: list[Narrow] = []
        # Whether the latest output still has a mean that all the model's norms ignore.
        self.has_free_mean = True

    def add(self, step: Step) -> None:
        if not self.steps:
            self.first = pick(step.residual, self.columns)
        self.steps.append(narrow(step, self.columns, self.lazily))
        self.last = step.output
        self.has_free_mean &= step.centred and self.steps[-1].norm.sigma is None


def narrow(step: Step, columns: Columns, lazily: bool) -> Narrow:
    """Keep only what the explained columns need of a step."""

    def at(edits: Edits) -> Edits:
        return tuple(edit.at(columns) for edit in edits)

    kept = Narrow(layer=step.layer, device=step.output.device)
    if isinstance(step, EditStep):
        return replace(kept, edits=at((step.edit,)))
    kept = replace(kept, norm=step.norm.at(columns))
    if isinstance(step, LocalStep):
        local = None if step.local is None else pick(step.local, columns)
        return replace(kept, local=local, edits=at(step.edits))
    attention, value = step.attention, step.attention.value
    if lazily and isinstance(attention.pattern, ComputedPattern):
        rows: Pattern = attention.pattern.rows(columns)
    else:
        rows = StoredPattern(attention.pattern.at(columns).transpose(1, 2))
    if value.untyped_storage().nbytes() > value.nbytes:  # It would keep queries and keys alive.
        value = value.clone()
    attention = replace(
        attention,
        pattern=rows,
        value=value,
        norm=attention.norm.at(columns),
        edits=BranchEdits(*map(at, attention.edits)),
        z=None if attention.z is None else pick(attention.z, columns),
    )
    return replace(kept, attention=attention)


def decompose(
    trail: Trail,
    objective: LinearObjective,
    layers: int,
    heads: int,
    widths: list[int],
    visit: Visit | None = None,
) -> LogitParts:
    """Walk the trail backwards. `widths` are those of the stacks' inputs.

    With `visit`, splitting the heads among sources is left to it, and `direct` has one column.
    """
    w, zeros, shape = objective.direction, objective.value.new_zeros, objective.value.shape
    parts = LogitParts(
        direct=zeros(*shape, layers, heads, 1 if visit else sum(widths)),
        patched=zeros(*shape, layers, heads),
        constants=zeros(*shape, layers, heads),
        mlp=zeros(*shape, layers),
        embed=zeros(shape),
        bias=objective.remainder.clone(),
        logit=objective.value,
        edits=defaultdict(lambda: zeros(shape)),
        by_output=zeros(*shape, layers, heads),
    )
    for name, part in objective.edits:
        parts.edits[name] += part
    for step in reversed(trail.steps):
        w = w.to(step.device)
        _add_bias(parts, w, step.norm.bias)
        w = step.norm.pull(w)
        if step.attention:
            _attention(parts, step.layer, step.attention, w, visit)
        elif step.local is not None:
            _add(mlp := parts.mlp[..., step.layer], along(w, step.local))
            if step.edits:
                _add(mlp, -_through(parts, step.edits, w)[1])
        else:
            w, _ = _through(parts, step.edits, w)
    _add(parts.embed, along(w, trail.first))
    _check_sum(parts, objective.rounding)
    return parts


def _attention(
    parts: LogitParts, layer: int, attention: Attention, w: Stream, visit: Visit | None
) -> None:
    edits, (_, heads, _, sources) = attention.edits, attention.pattern.shape
    w, _ = _through(parts, edits.added, w)
    _add_bias(parts, w, attention.norm.bias)
    w, _ = _through(parts, edits.output, attention.norm.pull(w))
    _add_bias(parts, w, attention.bias)

    shown = slice(1 if attention.merge_heads else heads)

    def by_head(u: Tensor) -> Tensor:
        return u.sum(2, keepdim=True) if attention.merge_heads else u

    if edits.results:
        w, edited = _through(
            parts, edits.results, repeat(w, "batch query d -> batch query head d", head=heads)
        )
        _add(parts.patched[:, :, layer, shown], by_head(edited))
        reads = einsum(
            attention.W_O.float(),
            w,
            "head d_head d_model, batch query head d_model -> batch query head d_head",
        )
    else:
        reads = _read(w, attention.W_O.flatten(0, 1)).view(*w.shape[:2], heads, -1)
    reads, edited = _through(parts, edits.heads, reads)
    if edits.heads:
        _add(parts.patched[:, :, layer, shown], by_head(edited))
    outputs = by_head(along(reads, attention.z))
    _add(parts.by_output[:, :, layer, shown], outputs)
    if visit:
        _add(parts.direct[:, :, layer, shown, 0], outputs)
        return visit(attention, reads)

    pattern = attention.pattern.block()
    edges = attention.sent(reads).mul_(pattern)
    for route in attention.routes()[1:]:
        edges += route.pattern.block() * route.sent(reads)
    columns = slice(sources) if attention.cross else slice(-sources, None)
    _add(parts.direct[:, :, layer, shown, columns], by_head(edges.transpose(1, 2)))
    if attention.value_bias is not None:
        if attention.value_bias.ndim == 2:
            moved = pattern.sum(-1).transpose(1, 2) * along(reads, attention.value_bias)
        else:
            moved = (
                (replace(attention, value=attention.value_bias).sent(reads) * pattern).sum(-1).mT
            )
        _add(parts.bias, moved.sum(-1))
        _add(parts.constants[:, :, layer, :heads], moved)


def _read(w: Stream, W_O: Float[Tensor, "heads d_model"]) -> Float[Tensor, "batch query heads"]:
    """Pull a direction through `W_O` in the weights' dtype. For float16 it is scaled first."""
    if W_O.dtype != torch.float16:
        return times(w, W_O.T).float()
    size = w.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    return times(w / size, W_O.T).float() * size


def _through(parts: LogitParts, edits: Edits, w: Tensor) -> tuple[Tensor, Tensor]:
    """Give the direction before these edits, and what their offsets add."""
    total: Any = 0
    for edit in reversed(edits):
        total = total + (part := along(w, edit.offset))
        whole = part.sum(-1) if part.ndim > 2 else part
        if edit.name:
            _add(parts.edits[edit.name], whole)
        _add(parts.bias, whole)
        w = edit.pull(w)
    return w, total


def _add_bias(parts: LogitParts, w: Stream, bias: Tensor | None) -> None:
    if bias is not None:
        _add(parts.bias, w @ bias)


def _add(total: Tensor, part: Tensor) -> None:
    total += part.to(total.device)


def _check_sum(parts: LogitParts, allowed: Scalars) -> None:
    total = parts.direct.sum((-3, -2, -1)) + parts.mlp.sum(-1) + parts.embed + parts.bias
    error = (total - parts.logit).abs()
    # An edit can make large parts that cancel.
    allowed = allowed + 1e-5 * sum(part.abs() for part in (parts.embed, *parts.edits.values()))
    if not (error <= allowed).all():
        raise AltiError(
            f"The parts miss the logit by {error.max():.3g}, so the attribution would be wrong. "
            "Use float32, and check for NaN weights."
        )
