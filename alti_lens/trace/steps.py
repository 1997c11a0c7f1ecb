"""The steps of a transformer block: attention, an MLP, and a hook's edit of the residual stream."""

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
    """The factors of what an attention, or another token mixer, adds to the residual stream."""

    pattern: Pattern
    # `value` and `W_O` are in the model's dtype. The heads of a group share their values.
    value: Float[Tensor, "batch src group d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    bias: Float[Tensor, " d_model"] | None = None
    norm: FrozenNorm = NO_NORM  # The norm on the branch, before it joins the stream.
    cross: bool = False  # Whether the sources are an encoder's outputs.
    edits: BranchEdits = field(default_factory=BranchEdits)
    # The bias that `invariant=` took out of `value`. If a hook has zeroed some values, each source
    # has its own.
    value_bias: Float[Tensor, "*batch_and_src head d_head"] | None = None
    # Whether the pattern is known to be zero above its diagonal.
    causal: bool = False
    # The heads' outputs as the model computed them, before any edit.
    z: Float[Tensor, "batch dest head d_head"] | None = None
    # With a short convolution, the values that each source sends through the next token, through
    # the token after that, and so on.
    conv_tap_values: tuple[Float[Tensor, "batch src head d_head"], ...] = ()
    merge_heads: bool = False  # Whether results count its heads as one.

    def routes(self) -> list["Attention"]:
        """Return one plain attention for each tap of the convolution. They sum to this one."""
        if not self.conv_tap_values:
            return [self]
        weights = torch.nn.functional.pad(self.pattern.block(), (0, len(self.conv_tap_values)))
        patterns = weights.unfold(-1, self.pattern.shape[-1], 1).unbind(-2)
        return [
            replace(self, pattern=StoredPattern(pattern), value=value, conv_tap_values=())
            for pattern, value in zip(patterns, (self.value, *self.conv_tap_values), strict=True)
        ]

    def values(self, sources: slice = ALL) -> Float[Tensor, "batch src head d_head"]:
        """Return the values in float32, repeated so that each head has its own."""
        value = self.value[:, sources].float()
        groups, heads = value.shape[2], len(self.W_O)
        if groups == heads:
            return value
        return value.repeat_interleave(heads // groups, 2)

    def sent(self, reads: Reads, sources: slice = ALL) -> Float[Tensor, "batch head query src"]:
        """Return the dot product of each source's value with `reads`, in a pattern's layout."""
        return (self.values(sources).transpose(1, 2) @ reads.permute(0, 2, 3, 1)).mT


@dataclass(frozen=True, kw_only=True)
class _Step:
    """What every kind of step has."""

    stack: Stack
    layer: int
    residual: Stream  # The stream before the step.
    output: Stream  # The stream after it.
    # Whether parts are measured without the stream's mean, which the model's own norms ignore.
    centred: bool = False


@dataclass(frozen=True, kw_only=True)
class SumStep(_Step):
    """A step that adds a branch to the residual stream. The sum may go through a norm."""

    norm: FrozenNorm = NO_NORM
    # If an edit comes between the sum and its norm, parts are measured in this norm, which is
    # frozen as it would be without the edit.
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
    """A step that mixes no positions: an MLP, or, with no `local`, only a norm or a scale."""

    local: Stream | None = None  # What the MLP adds.
    edits: Edits = ()  # The edits that `local` already includes.


@dataclass(frozen=True, kw_only=True)
class EditStep(_Step):
    """A step in which a user's hook changes the residual stream."""

    edit: Edit


Step = AttentionStep | LocalStep | EditStep
