"""Route scores from the layers that read them down to the input tokens.

This is the routing of ALTI-Logit (Ferrando et al. 2023) and of ALTI+ (Ferrando et al. 2022):

    by_layer[l] = direct[l].sum(0) @ R_(l-1)

1. While the model runs, record the contribution matrix of each attention step, and the kept share
   of each edit of the residual stream.
2. Walk those steps from the top down, and multiply each row by every matrix below its layer. The
   rollout `R` itself is not needed.
3. At an edit, pass the kept share of each position on. Credit the rest to the edit.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..kernels.patterns import ComputedPattern
from ..kernels.reduction import Measure
from ..kernels.triangular import product
from ..trace import Stack
from ..trace.steps import AttentionStep, EditStep
from .contributions import contributions, kept_share, own_score
from .plus import through_cross
from .rollout import Rollout

Matrix = Float[Tensor, "batch dest src"]


@dataclass(frozen=True)
class ChainStep:
    """One recorded step: an attention, or an edit of the residual stream."""

    # An attention's matrix, or the share of each position that an edit passes on.
    weights: Tensor | None
    below: int  # The number of self-attention steps that run before this step's output.
    cross: bool = False
    edit: str | None = None  # The edit's name, or None for an attention.
    make: Callable[[], Matrix] | None = None  # Computes the matrix, if it is not stored.


@dataclass
class Chain:
    """The recorded steps of each stack, from the bottom up, through which scores are routed."""

    measure: Measure
    rollout: Rollout
    # Whether the rows to route are shares of the stack's output, and not scores that layers read.
    is_output: bool = False
    # What is stored for a self-attention step:
    #   "matrix"   its matrix
    #   "smaller"  its matrix or the tensors to compute it from, whichever takes less memory
    #   "product"  only the product of its matrix with the earlier ones; this needs `is_output`
    keeps: Literal["matrix", "smaller", "product"] = "matrix"
    links: dict[Stack, list[ChainStep]] = field(default_factory=lambda: defaultdict(list))

    def add_attention(
        self, step: AttentionStep, lengths: Int[Tensor, " batch"] | None
    ) -> Matrix | None:
        """Record an attention step, and return its matrix if that is computed now.

        Pass no `lengths` for a step that nothing is routed through.
        """
        step = self.rollout.measured_step(step)
        links = self.links[step.stack]
        link = ChainStep(None, below=step.layer + 1, cross=step.attention.cross)
        if lengths is None:
            links.append(link)
            return None
        if self.keeps == "smaller" and _is_smaller_than_its_matrix(step):
            links.append(replace(link, make=self._deferred_matrix(step, lengths)))
            return None

        weights = matrix = self._matrix(step, lengths)
        if self.keeps == "product" and links and links[-1].edit is None:
            earlier = links.pop().weights
            assert earlier is not None
            weights = product(matrix, earlier)
        links.append(replace(link, weights=weights))
        return matrix

    def _deferred_matrix(
        self, step: AttentionStep, lengths: Int[Tensor, " batch"]
    ) -> Callable[[], Matrix]:
        """Return a function that computes the step's matrix, and holds only what that needs."""
        own = own_score(step, self.measure)
        lean_step = replace(
            step,
            residual=torch.empty(0, device="cpu"),
            attention=replace(step.attention, z=None),
            total=None,
            parallel_mlp=None,
        )
        return partial(self._matrix, lean_step, lengths, own)

    def _matrix(
        self,
        step: AttentionStep,
        lengths: Int[Tensor, " batch"],
        own: Float[Tensor, "batch dest"] | None = None,
    ) -> Matrix:
        """Return the step's contribution matrix, calibrated for the kind of rows to be routed."""
        matrix = contributions(step, lengths, self.measure, own)
        if self.is_output:
            return self.rollout.for_shares(matrix)
        return self.rollout.for_routing(matrix)

    def add_edit(self, step: EditStep) -> None:
        """Record an edit of the residual stream."""
        links = self.links[step.stack]
        below = links[-1].below if links else 0
        links.append(ChainStep(kept_share(step, self.measure), below, edit=step.edit.name))

    def layers(self, stack: Stack, cross: bool = False) -> list[Matrix]:
        """Return each layer's calibrated matrix. Those of self-attention include the edits."""
        matrices: list[Matrix] = []
        kept: Tensor | None = None  # The share that edits have passed on since the last matrix.
        for link in self.links[stack]:
            weights = link.weights
            assert weights is not None
            if link.edit is not None:
                kept = weights if kept is None else kept * weights
            elif link.cross == cross:
                if kept is not None and not cross:
                    weights = weights * kept[:, None]
                matrices.append(weights)
                kept = None
        # Edits after the last attention scale the rows of its matrix.
        if kept is not None and matrices and not cross:
            matrices[-1] = kept[..., None] * matrices[-1]
        return matrices

    @torch.autocast("cpu", enabled=False)
    def route(
        self, rows: Float[Tensor, "batch layer query src"], stack: Stack, sources: int = 0
    ) -> tuple[Float[Tensor, "batch layer query src"], dict[str, Float[Tensor, "batch query"]]]:
        """Return the rows routed to the input tokens, and what each edit took of them.

        Row `l` is over the input of layer `l`'s attention. With `is_output`, every row is over the
        stack's output. The first `sources` columns are over an encoder's output. Each matrix is
        read once.
        """
        rows = rows.clone()
        edits: dict[str, Tensor] = defaultdict(lambda: rows.new_zeros(rows[:, 0].shape[:2]))
        encoder_columns, stack_columns = rows[..., :sources], rows[..., sources:]
        stages = [(link, stack_columns) for link in reversed(self.links[stack])]
        if sources:
            stages += [(link, encoder_columns) for link in reversed(self.links["encoder"])]

        for link, columns in stages:
            # Only the rows that were read above a step pass through it.
            first_row = link.below
            if columns is encoder_columns or self.is_output:
                first_row = 0
            above = columns[:, first_row:]
            if above.numel() == 0:
                continue

            weights = link.make() if link.make else link.weights
            assert weights is not None
            flat = above.flatten(1, 2).to(weights.device)
            if link.edit is not None:
                to_edit = (flat * (1 - weights[:, None])).view(above.shape).sum((1, 3))
                edits[link.edit] += to_edit.to(rows.device)
                flat = flat * weights[:, None]
            elif link.cross:
                flat, to_encoder = through_cross(flat, weights)
                to_encoder = to_encoder.view(*above.shape[:3], -1)
                encoder_columns[:, first_row:] += to_encoder.to(rows.device)
            else:
                flat = flat @ weights
            above.copy_(flat.view(above.shape))
        return rows, dict(edits)


def _is_smaller_than_its_matrix(step: AttentionStep) -> bool:
    """Tell whether the inputs of a step's matrix take less memory than the matrix itself."""
    pattern = step.attention.pattern
    if step.attention.cross or not isinstance(pattern, ComputedPattern):
        return False
    batch, _, dests, sources = pattern.shape
    matrix_bytes = 4 * batch * dests * sources  # In float32.
    inputs = pattern.query, pattern.key, step.attention.value, step.output
    return sum(tensor.nbytes for tensor in inputs) < matrix_bytes
