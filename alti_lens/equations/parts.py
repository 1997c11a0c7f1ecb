"""The parts `T_ij` of an attention step, scored against their whole.

Where all that lies between a head and the stream is a scale or a gate for each destination, the
kernels do it. Under any other edit each part is made in full: a product with `W_O` for every pair.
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

Scores = tuple[Float[Tensor, "batch dest src"], Stream | None]
_ELEMENTS = 2**24


def residual_part(step: SumStep) -> Stream:
    """Give the residual after the step's frozen norm, like every part."""
    residual = (step.unedited_norm or step.norm).linear(step.residual)
    return centre(residual) if step.centred else residual


def whole_of(step: SumStep) -> Stream:
    whole = step.unedited_norm(step.output) if step.unedited_norm else step.output
    return centre(whole) if step.centred else whole


def proximities(
    step: AttentionStep,
    whole: Stream,
    lengths: Int[Tensor, " batch"],
    measure: Measure,
    want_own: bool,
    heads: slice = ALL,
) -> Scores:
    """Give the score of what these heads bring from each source; and if wanted, `T_ii` itself."""
    attention, norm = step.attention, step.unedited_norm or step.norm
    edits = attention.edits
    if not _fits_a_kernel(edits):
        return _in_full(step, whole, measure, want_own, heads)
    # The frozen norms split into a map of columns, which folds into W_O, and a scale per row.
    W_O = norm.columns(attention.norm.columns(attention.W_O[heads]))
    scale = None
    for sigma in (attention.norm.sigma, norm.sigma):
        if sigma is not None:
            scale = 1 / sigma if scale is None else scale / sigma
    pattern, W_O = edited_pattern(attention, heads), centre(W_O) if step.centred else W_O
    gates = [edit.factor for edit in edits.heads if not edit.is_scale]
    if gates or attention.conv_tap_values:
        values = [value[:, :, heads] for value in (attention.values(), *attention.conv_tap_values)]
        ones = whole.new_ones(()).expand(*whole.shape[:2], *attention.W_O.shape[:2])
        gate = reduce(torch.mul, gates, ones)[:, :, heads]
        return gated.proximity(pattern, values, gate, W_O, whole, scale, measure, want_own)
    value = attention.value if heads == ALL else attention.values()[:, :, heads]
    return proximity(
        pattern, value, W_O, whole, scale, lengths, measure, want_own, attention.causal
    )


def _fits_a_kernel(edits: BranchEdits) -> bool:
    """Tell whether the edits only gate the heads' outputs, and only scale what follows."""
    later = (*edits.results, *edits.output, *edits.added)
    return all(edit.is_scale for edit in later) and not any(edit.rest for edit in edits.heads)


def edited_pattern(attention: Attention, heads: slice = ALL) -> Pattern:
    """Give the pattern with the edits' factors in it."""
    factors = [
        edit.factor.reshape(*edit.factor.shape[:2], -1)
        for edits in attention.edits
        for edit in edits
        if edit.is_scale
    ]
    if not factors and heads == ALL:
        return attention.pattern
    factor = reduce(torch.mul, factors, attention.value.new_ones((), dtype=torch.float32))
    batch, count, dests, _ = attention.pattern.shape
    return _Scaled(attention.pattern, factor.expand(batch, dests, count), heads)


@dataclass(frozen=True)
class _Scaled:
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


def _in_full(
    step: AttentionStep, whole: Stream, measure: Measure, want_own: bool, heads: slice
) -> Scores:
    attention = step.attention
    batch, count, dests, sources = attention.pattern.shape
    raw, own = whole.new_empty(batch, dests, sources), torch.zeros_like(whole) if want_own else None
    chosen, edits = whole.new_zeros(count, 1), attention.edits
    chosen[heads] = 1
    widest = max(attention.W_O.shape[:2].numel(), whole.shape[-1] * (count if edits.results else 1))
    width = max(1, _ELEMENTS // (batch * dests * widest))
    axes = "batch head dest src, batch src head d_head -> src batch dest head d_head"
    routes = attention.routes()
    for start in range(0, sources, width):
        some = slice(start, start + width)
        terms = ((r.pattern.block(sources=some).float(), r.values(some) * chosen) for r in routes)
        parts = _in_stream(step, reduce(Tensor.add_, (einsum(*both, axes) for both in terms)))
        raw[..., some] = rearrange(score(parts, whole, measure), "src batch dest -> batch dest src")
        if own is not None:
            own[:, some] = parts.diagonal(start, 0, 2).mT
    return raw, own


def own_parts(step: AttentionStep) -> Stream:
    """Give `T_ii` alone."""
    attention = step.attention
    assert isinstance(attention.pattern, ComputedPattern)
    return _in_stream(step, attention.pattern.diagonal().mT[..., None] * attention.values())


def _in_stream(
    step: AttentionStep, z: Float[Tensor, "*any dest head d_head"]
) -> Float[Tensor, "*any dest d_model"]:
    """Give what a part of the heads' outputs is in the step's output."""
    attention, norm = step.attention, step.unedited_norm or step.norm
    edits, W_O = attention.edits, attention.W_O
    z = _pushed(edits.heads, z).to(W_O)
    if edits.results:
        results = einsum(z, W_O, "... head d_head, head d_head d_model -> ... head d_model")
        output = _pushed(edits.results, results.float()).sum(-2)
    else:
        output = times(z.flatten(-2), W_O.flatten(0, 1)).float()
    added = _pushed(edits.added, attention.norm.linear(_pushed(edits.output, output)))
    return centre(norm.linear(added)) if step.centred else norm.linear(added)


def _pushed(edits: Edits, u: Tensor) -> Tensor:
    return reduce(lambda u, edit: edit.push(u), edits, u)
