"""The parts `T_ij` of an attention step, and their scores against the step's output `y_i`.

These are ALTI's transformed vectors (Ferrando et al. 2022). `y_i` is called the whole.

1. Source `j` sends `sum_h A_hij * v_hj @ W_O[h]` to destination `i`.
2. That vector passes through any edits and frozen norms on its way to the step's output.
3. The result, `T_ij`, is scored against `y_i`.

Usually step 2 only scales or gates the vector at each destination, and a kernel does all three
steps. Under any other edit, each part is computed in full: a product with `W_O` for every pair.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels import gated
from ..kernels.matmul import times
from ..kernels.patterns import ComputedPattern
from ..kernels.reduction import Measure, proximity, score
from ..trace import ALL, Attention, BranchEdits, Columns, Edits, Pattern, Stream, centre, pick
from ..trace.steps import AttentionStep, SumStep

# The score of each part, and the parts `T_ii` if they were asked for.
Scores = tuple[Float[Tensor, "batch dest src"], Stream | None]
_ELEMENTS = 2**24  # The most elements of parts that are computed in full at once.


def residual_part(step: SumStep) -> Stream:
    """Return the residual as a part of the step's output, that is, after its frozen norm."""
    return as_part(step, step.residual)


def as_part(
    step: SumStep, term: Float[Tensor, "*any dest d_model"]
) -> Float[Tensor, "*any dest d_model"]:
    """Return what a term of the step's sum becomes in the output that parts are scored against."""
    norm = step.unedited_norm or step.norm
    part = norm.linear(term)
    return centre(part) if step.centred else part


def whole_of(step: SumStep) -> Stream:
    """Return `y`, the output that the step's parts are scored against."""
    output = step.output
    if step.unedited_norm:
        output = step.unedited_norm(output)
    return centre(output) if step.centred else output


def proximities(
    step: AttentionStep,
    whole: Stream,
    lengths: Int[Tensor, " batch"],
    measure: Measure,
    want_own: bool,
    heads: slice = ALL,
) -> Scores:
    """Return the score of what `heads` bring from each source, and with `want_own` also `T_ii`.

    The scores are not clamped yet, and no part includes the residual.
    """
    attention = step.attention
    if not _fits_a_kernel(attention.edits):
        return _score_in_full(step, whole, measure, want_own, heads)

    # A frozen norm is a map of the coordinates, which folds into W_O, and a scale for each row.
    norm = step.unedited_norm or step.norm
    W_O = norm.columns(attention.norm.columns(attention.W_O[heads]))
    if step.centred:
        W_O = centre(W_O)
    scale = None
    for sigma in (attention.norm.sigma, norm.sigma):
        if sigma is not None:
            scale = 1 / sigma if scale is None else scale / sigma

    pattern = edited_pattern(attention, heads)
    gates = [edit.factor for edit in attention.edits.heads if not edit.is_scale]
    if gates or attention.conv_tap_values:
        values = [value[:, :, heads] for value in (attention.values(), *attention.conv_tap_values)]
        ones = whole.new_ones(()).expand(*whole.shape[:2], *attention.W_O.shape[:2])
        gate = reduce(torch.mul, gates, ones)[:, :, heads]
        return gated.proximity(pattern, values, gate, W_O, whole, scale, measure, want_own)

    value = attention.value
    if heads != ALL:
        value = attention.values()[:, :, heads]
    return proximity(
        pattern, value, W_O, whole, scale, lengths, measure, want_own, attention.causal
    )


def _fits_a_kernel(edits: BranchEdits) -> bool:
    """Tell whether the edits only gate the heads' outputs, and only scale what follows."""
    later = (*edits.results, *edits.output, *edits.added)
    return all(edit.is_scale for edit in later) and not any(edit.rest for edit in edits.heads)


def edited_pattern(attention: Attention, heads: slice = ALL) -> Pattern:
    """Return the pattern of `heads`, times the factor of every edit that only scales."""
    factors = []
    for edits in attention.edits:
        for edit in edits:
            if edit.is_scale:
                factors.append(edit.factor.reshape(*edit.factor.shape[:2], -1))
    if not factors and heads == ALL:
        return attention.pattern
    factor = reduce(torch.mul, factors, attention.value.new_ones((), dtype=torch.float32))
    batch, n_heads, dests, _ = attention.pattern.shape
    return _ScaledPattern(attention.pattern, factor.expand(batch, dests, n_heads), heads)


@dataclass(frozen=True)
class _ScaledPattern:
    """Some heads of a pattern, times a factor for each destination and head."""

    pattern: Pattern
    factor: Float[Tensor, "batch dest head"]
    heads: slice

    @property
    def shape(self) -> torch.Size:
        batch, dests, heads = self.factor[..., self.heads].shape
        return torch.Size((batch, heads, dests, self.pattern.shape[-1]))

    def block(self, rows: slice = ALL, dests: slice = ALL, sources: slice = ALL) -> Tensor:
        factor = rearrange(
            self.factor[rows, dests, self.heads], "batch dest head -> batch head dest 1"
        )
        return self.pattern.block(rows, dests, sources)[:, self.heads] * factor

    def at(self, columns: Columns) -> Tensor:
        return (self.pattern.at(columns) * pick(self.factor, columns)[..., None])[:, :, self.heads]


def _score_in_full(
    step: AttentionStep, whole: Stream, measure: Measure, want_own: bool, heads: slice
) -> Scores:
    """Return what `proximities` does, by computing every part, a few sources at a time."""
    attention = step.attention
    batch, n_heads, dests, n_sources = attention.pattern.shape
    scores = whole.new_empty(batch, dests, n_sources)
    own = torch.zeros_like(whole) if want_own else None
    head_mask = whole.new_zeros(n_heads, 1)
    head_mask[heads] = 1

    output_size = whole.shape[-1]
    if attention.edits.results:  # Each head's result is then computed apart.
        output_size *= n_heads
    pair_size = max(attention.W_O.shape[:2].numel(), output_size)
    sources_at_once = max(1, _ELEMENTS // (batch * dests * pair_size))

    def weighted_values(route: Attention, sources: slice) -> Tensor:
        weights = route.pattern.block(sources=sources).float()
        axes = "batch head dest src, batch src head d_head -> src batch dest head d_head"
        return einsum(weights, route.values(sources) * head_mask, axes)

    routes = attention.routes()
    for start in range(0, n_sources, sources_at_once):
        sources = slice(start, start + sources_at_once)
        by_route = (weighted_values(route, sources) for route in routes)
        parts = _in_stream(step, reduce(Tensor.add_, by_route))
        scores[..., sources] = rearrange(
            score(parts, whole, measure), "src batch dest -> batch dest src"
        )
        if own is not None:
            own[:, sources] = parts.diagonal(start, 0, 2).mT
    return scores, own


def own_parts(step: AttentionStep) -> Stream:
    """Return `T_ii` without the residual: what each token sends to itself."""
    attention = step.attention
    assert isinstance(attention.pattern, ComputedPattern)
    return _in_stream(step, attention.pattern.diagonal().mT[..., None] * attention.values())


def _in_stream(
    step: AttentionStep, z: Float[Tensor, "*any dest head d_head"]
) -> Float[Tensor, "*any dest d_model"]:
    """Return what a part `z` of the heads' outputs becomes in the step's output."""
    attention = step.attention
    edits, W_O = attention.edits, attention.W_O
    z = _pushed(edits.heads, z).to(W_O)
    if edits.results:
        results = einsum(z, W_O, "... head d_head, head d_head d_model -> ... head d_model")
        output = _pushed(edits.results, results.float()).sum(-2)
    else:
        output = times(z.flatten(-2), W_O.flatten(0, 1)).float()
    output = attention.norm.linear(_pushed(edits.output, output))
    return as_part(step, _pushed(edits.added, output))


def _pushed(edits: Edits, part: Tensor) -> Tensor:
    """Return a part after the linear maps of these edits. Their offsets belong to no part."""
    for edit in edits:
        part = edit.push(part)
    return part
