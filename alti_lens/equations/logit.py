"""ALTI-Logit: split an objective among heads and source tokens, MLPs, edits and biases.

From Ferrando et al. (2023), "Explaining How Transformers Use Context to Build Predictions".

1. While the model runs, keep each step at the explained positions `p` only (`NarrowedSteps`).
2. Walk the steps backwards, and pull the objective's direction through every frozen norm and edit.
   `read(x)` is the dot product of `x` with that direction.
3. At each step, read what it wrote to the residual stream:

       direct[l, h, j] = read(A_hpj * v_hj @ W_O[h])        mlp[l] = read(the MLP's output)

4. Check that the parts sum to the objective.

`chain.py` then routes `direct` from each layer's input down to the input tokens.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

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
    """The parts of an objective:  `logit = direct.sum() + mlp.sum() + embed + bias`.

    In an encoder-decoder, `src` is the source and then the decoder's input.
    """

    direct: Float[Tensor, "batch query layer head src"]
    patched: ByHead  # What the offsets of edits add at each head. It is inside `bias`.
    constants: ByHead  # What each head passes on of its values' bias. It is inside `bias`.
    mlp: Float[Tensor, "batch query layer"]
    embed: Scalars
    bias: Scalars
    logit: Scalars
    edits: dict[str, Scalars]  # What each named edit's offset adds. It is inside `bias`.
    # Direct logit attribution: from each head's real output, without its pattern or values.
    by_output: ByHead


@dataclass(frozen=True, kw_only=True)
class NarrowedStep:
    """A step with only the explained positions as destinations, which is all that is needed."""

    layer: int
    device: torch.device
    attention: Attention | None = None
    local: Stream | None = None
    norm: FrozenNorm = NO_NORM
    edits: Edits = ()


class NarrowedSteps:
    """Collects a stack's steps as the model runs, narrowed to the explained positions, `columns`.

    With `lazily`, a pattern that is computed from queries and keys is not evaluated yet.
    """

    first: Stream  # The stack's input, at the explained positions.
    last: Stream  # The latest step's output, at all positions.

    def __init__(self, columns: Columns, lazily: bool = False) -> None:
        self.columns, self.lazily = columns, lazily
        self.steps: list[NarrowedStep] = []
        # Whether the latest output still has a mean that all the model's norms ignore.
        self.has_free_mean = True

    def add(self, step: Step) -> None:
        if not self.steps:
            self.first = pick(step.residual, self.columns)
        self.steps.append(narrow(step, self.columns, self.lazily))
        self.last = step.output
        self.has_free_mean &= step.centred and self.steps[-1].norm.sigma is None


def narrow(step: Step, columns: Columns, lazily: bool) -> NarrowedStep:
    """Return only what the explained positions need of a step."""

    def at_columns(edits: Edits) -> Edits:
        return tuple(edit.at(columns) for edit in edits)

    narrowed = NarrowedStep(layer=step.layer, device=step.output.device)
    if isinstance(step, EditStep):
        return replace(narrowed, edits=at_columns((step.edit,)))
    narrowed = replace(narrowed, norm=step.norm.at(columns))
    if isinstance(step, LocalStep):
        local = None if step.local is None else pick(step.local, columns)
        return replace(narrowed, local=local, edits=at_columns(step.edits))

    attention = step.attention
    if lazily and isinstance(attention.pattern, ComputedPattern):
        pattern: Pattern = attention.pattern.rows(columns)
    else:
        pattern = StoredPattern(attention.pattern.at(columns).transpose(1, 2))
    value = attention.value
    # A view of a fused projection would keep the queries and keys alive too.
    if value.untyped_storage().nbytes() > value.nbytes:
        value = value.clone()
    attention = replace(
        attention,
        pattern=pattern,
        value=value,
        norm=attention.norm.at(columns),
        edits=BranchEdits(*map(at_columns, attention.edits)),
        z=None if attention.z is None else pick(attention.z, columns),
    )
    return replace(narrowed, attention=attention)


def decompose(
    trail: NarrowedSteps,
    objective: LinearObjective,
    layers: int,
    heads: int,
    widths: list[int],
    visit: Visit | None = None,
) -> LogitParts:
    """Return the objective's parts, by walking the trail backwards.

    `widths` has the padded length of each stack's input. If you pass `visit`, the heads are not
    split among sources, and `direct` has one column. `visit` is then called with each attention
    and the direction at its heads' outputs.
    """
    zeros, shape = objective.value.new_zeros, objective.value.shape
    sources = 1 if visit else sum(widths)
    parts = LogitParts(
        direct=zeros(*shape, layers, heads, sources),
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

    direction = objective.direction
    for step in reversed(trail.steps):
        direction = direction.to(step.device)
        _add_bias(parts, direction, step.norm.bias)
        direction = step.norm.pull(direction)
        if step.attention:
            _add_attention(parts, step.layer, step.attention, direction, visit)
        elif step.local is not None:
            mlp = parts.mlp[..., step.layer]
            _add(mlp, along(direction, step.local))
            if step.edits:  # Their offsets are a part of `local`, but belong to the bias.
                _, offsets = _through_edits(parts, step.edits, direction)
                _add(mlp, -offsets)
        else:
            direction, _ = _through_edits(parts, step.edits, direction)
    _add(parts.embed, along(direction, trail.first))
    _check_sum(parts, objective.rounding)
    return parts


def _add_attention(
    parts: LogitParts, layer: int, attention: Attention, direction: Stream, visit: Visit | None
) -> None:
    """Add one attention's terms to `parts`. `direction` reads what it adds to the stream."""
    direction, _ = _through_edits(parts, attention.edits.added, direction)
    _add_bias(parts, direction, attention.norm.bias)
    direction = attention.norm.pull(direction)
    direction, _ = _through_edits(parts, attention.edits.output, direction)
    _add_bias(parts, direction, attention.bias)
    reads = _pull_to_heads(parts, layer, attention, direction)

    head_outputs = along(reads, attention.z)
    _add_by_head(parts.by_output[:, :, layer], attention, head_outputs)
    if visit:
        _add_by_head(parts.direct[:, :, layer, :, 0], attention, head_outputs)
        visit(attention, reads)
        return

    # direct[h, j] = A_hpj * read(v_hj @ W_O[h])
    pattern = attention.pattern.block()
    direct = attention.sent(reads).mul_(pattern)
    for route in attention.routes()[1:]:
        direct += route.pattern.block() * route.sent(reads)
    _, heads, _, sources = pattern.shape
    # An encoder's columns come first, and the stack's own columns last.
    columns = slice(sources) if attention.cross else slice(-sources, None)
    _add_by_head(parts.direct[:, :, layer, :, columns], attention, direct.transpose(1, 2))

    value_bias = attention.value_bias
    if value_bias is None:
        return
    if value_bias.ndim == 2:  # Every source has the same bias.
        constants = pattern.sum(-1).transpose(1, 2) * along(reads, value_bias)
    else:
        constants = (replace(attention, value=value_bias).sent(reads) * pattern).sum(-1).mT
    _add(parts.bias, constants.sum(-1))
    _add(parts.constants[:, :, layer, :heads], constants)


def _pull_to_heads(parts: LogitParts, layer: int, attention: Attention, direction: Stream) -> Reads:
    """Return the direction at each head's output, and record what edits of the heads add."""
    edits, heads = attention.edits, attention.pattern.shape[1]
    if edits.results:
        by_head = repeat(direction, "batch query d -> batch query head d", head=heads)
        by_head, offsets = _through_edits(parts, edits.results, by_head)
        _add_by_head(parts.patched[:, :, layer], attention, offsets)
        axes = "head d_head d_model, batch query head d_model -> batch query head d_head"
        reads = einsum(attention.W_O.float(), by_head, axes)
    else:
        reads = _pull_through_W_O(direction, attention.W_O.flatten(0, 1))
        reads = reads.view(*direction.shape[:2], heads, -1)
    if edits.heads:
        reads, offsets = _through_edits(parts, edits.heads, reads)
        _add_by_head(parts.patched[:, :, layer], attention, offsets)
    return reads


def _add_by_head(total: Tensor, attention: Attention, terms: Tensor) -> None:
    """Add terms to `total`, with the heads on axis 2 of both. Merged heads count as the first."""
    if attention.merge_heads:
        _add(total[:, :, :1], terms.sum(2, keepdim=True))
    else:
        _add(total[:, :, : attention.pattern.shape[1]], terms)


def _pull_through_W_O(
    direction: Stream, W_O: Float[Tensor, "heads d_model"]
) -> Float[Tensor, "batch query heads"]:
    """Pull a direction through `W_O` in the weights' dtype. For float16 it is scaled first."""
    if W_O.dtype != torch.float16:
        return times(direction, W_O.T).float()
    length = direction.norm(dim=-1, keepdim=True).clamp_min(1e-30)
    return times(direction / length, W_O.T).float() * length


def _through_edits(parts: LogitParts, edits: Edits, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Pull a direction back through edits, and add what their offsets contribute to `parts`.

    Return the direction before the edits, and the sum of those contributions.
    """
    offsets = direction.new_zeros(())
    for edit in reversed(edits):
        contribution = along(direction, edit.offset)
        offsets = offsets + contribution
        if contribution.ndim > 2:  # It has an axis for the heads.
            contribution = contribution.sum(-1)
        if edit.name:
            _add(parts.edits[edit.name], contribution)
        _add(parts.bias, contribution)
        direction = edit.pull(direction)
    return direction, offsets


def _add_bias(parts: LogitParts, direction: Stream, bias: Tensor | None) -> None:
    if bias is not None:
        _add(parts.bias, direction @ bias)


def _add(total: Tensor, part: Tensor) -> None:
    """Add `part` to `total` in place, even from another device."""
    total += part.to(total.device)


def _check_sum(parts: LogitParts, allowed: Scalars) -> None:
    """Raise an error unless the parts sum to the objective, up to rounding."""
    total = parts.direct.sum((-3, -2, -1)) + parts.mlp.sum(-1) + parts.embed + parts.bias
    error = (total - parts.logit).abs()
    # An edit can make large parts that cancel.
    allowed = allowed + 1e-5 * sum(part.abs() for part in (parts.embed, *parts.edits.values()))
    if not (error <= allowed).all():
        raise AltiError(
            f"The parts miss the logit by {error.max():.3g}, so the attribution would be wrong. "
            "Use float32, and check for NaN weights."
        )
