"""The steps that a block is made of."""

from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ..axes import Reads, Stack, Stream
from ..kernels.indexing import ALL
from ..kernels.stored_pattern import Pattern, StoredPattern
from .edits import BranchEdits, Edit, Edits
from .norms import NO_NORM, FrozenNorm


@dataclass(frozen=True, kw_only=True)
class Attention:
    """The factors of what an attention, or another mixer of tokens, adds to the stream."""

    pattern: Pattern
    # Both in the model's dtype. The heads of a group share their values.
    value: Float[Tensor, "batch src group d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    bias: Float[Tensor, " d_model"] | None = None
    norm: FrozenNorm = NO_NORM
    cross: bool = False
    edits: BranchEdits = field(default_factory=BranchEdits)
    # What the invariant form took out of `value`: for each source, if a hook has zeroed some.
    value_bias: Float[Tensor, "*batch_and_src head d_head"] | None = None
    # Whether the pattern is known to be zero above its diagonal.
    causal: bool = False
    # The heads' outputs as the model computed them, before any edit.
    z: Float[Tensor, "batch dest head d_head"] | None = None
    # After a short convolution: what each source sends by way of the next token, and the next.
    conv_tap_values: tuple[Float[Tensor, "batch src head d_head"], ...] = ()
    merge_heads: bool = False  # whether results count its heads as one

    def routes(self) -> list["Attention"]:
        """Give the attentions without a convolution whose sum this is."""
        if not self.conv_tap_values:
            return [self]
        weights = torch.nn.functional.pad(self.pattern.block(), (0, len(self.conv_tap_values)))
        patterns = weights.unfold(-1, self.pattern.shape[-1], 1).unbind(-2)
        return [
            replace(self, pattern=StoredPattern(pattern), value=value, conv_tap_values=())
            for pattern, value in zip(patterns, (self.value, *self.conv_tap_values), strict=True)
        ]

    def values(self, sources: slice = ALL) -> Float[Tensor, "batch src head d_head"]:
        value = self.value[:, sources].float()
        groups, heads = value.shape[2], len(self.W_O)
        return value if groups == heads else value.repeat_interleave(heads // groups, 2)

    def sent(self, reads: Reads, sources: slice = ALL) -> Float[Tensor, "batch head query src"]:
        """Give each source's value along `reads`, laid out as a pattern is."""
        return (self.values(sources).transpose(1, 2) @ reads.permute(0, 2, 3, 1)).mT


@dataclass(frozen=True, kw_only=True)
class _Step:
    stack: Stack
    layer: int
    residual: Stream  # The stream before the step.
    output: Stream  # The stream after it.
    # Whether parts are measured without the stream's mean, which the model's own norms ignore.
    centred: bool = False


@dataclass(frozen=True, kw_only=True)
class SumStep(_Step):
    """A branch is added to the stream, and the sum may go through a norm."""

    norm: FrozenNorm = NO_NORM
    # Where an edit comes between the sum and its norm: that norm without it, to measure parts in.
    unedited_norm: FrozenNorm | None = None
    total: Stream | None = None  # The sum before `norm`, where there is a norm.


@dataclass(frozen=True, kw_only=True)
class AttentionStep(SumStep):
    """The only step in which one position reads another."""

    attention: Attention
    # In a parallel block, the output of the MLP, which read `residual`. The next step adds it.
    parallel_mlp: Stream | None = None

    def with_parallel_mlp(self) -> "AttentionStep":
        """Return the step with a parallel MLP's output counted as a part of the residual."""
        if self.parallel_mlp is None:
            return self
        return replace(
            self,
            residual=self.residual + self.parallel_mlp,
            output=self.output + self.parallel_mlp,
            parallel_mlp=None,
        )


@dataclass(frozen=True, kw_only=True)
class LocalStep(SumStep):
    """Each position works by itself: an MLP, or with no `local` a norm or a scale alone."""

    local: Stream | None = None  # What the MLP adds.
    edits: Edits = ()  # The edits that made `local` what it is.


@dataclass(frozen=True, kw_only=True)
class EditStep(_Step):
    """A user's hook changes the stream."""

    edit: Edit


Step = AttentionStep | LocalStep | EditStep
