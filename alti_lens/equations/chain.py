"""Route rows of scores down through a stack, from where they were read to the input tokens.

    by_layer[l] = direct[l].sum(0) @ R_(l-1)

An edit of the stream passes a share of each position on, and keeps the rest as its own.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, cast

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
    """One step's matrix; or for an edit, by its name, the share of each position that goes on."""

    weights: Tensor | None
    below: int  # how many self-attention steps came before its output
    cross: bool = False
    edit: str | None = None
    make: Callable[[], Matrix] | None = None  # in the place of a matrix that is not held


@dataclass
class Chain:
    measure: Measure
    rollout: Rollout
    # Whether the rows to route are shares of the stack's output, and not scores that layers read.
    is_output: bool = False
    # What a self-attention step may leave: its matrix, the smaller of that and its inputs, or
    # (for rows over the output) only its product with those before it.
    keeps: Literal["matrix", "smaller", "product"] = "matrix"
    links: dict[Stack, list[ChainStep]] = field(default_factory=lambda: defaultdict(list))

    def add_attention(
        self, step: AttentionStep, lengths: Int[Tensor, " batch"] | None
    ) -> Matrix | None:
        """Add a step, and give its matrix if one is made.

        Without `lengths`, nothing is routed through.
        """
        step = self.rollout.measured_step(step)
        attention, links = step.attention, self.links[step.stack]
        link, matrix = ChainStep(None, step.layer + 1, attention.cross), None
        if lengths is not None and self.keeps == "smaller" and _is_smaller_than_its_matrix(step):
            own = own_score(step, self.measure)
            lean = replace(
                step,
                residual=torch.empty(0, device="cpu"),
                attention=replace(attention, z=None),
                total=None,
                parallel_mlp=None,
            )
            link = replace(link, make=partial(self._matrix, lean, lengths, own))
        elif lengths is not None:
            whole = matrix = self._matrix(step, lengths)
            if self.keeps == "product" and links and links[-1].edit is None:
                whole = product(matrix, cast(Tensor, links.pop().weights))
            link = replace(link, weights=whole)
        links.append(link)
        return matrix

    def _matrix(
        self,
        step: AttentionStep,
        lengths: Int[Tensor, " batch"],
        own: Float[Tensor, "batch dest"] | None = None,
    ) -> Matrix:
        matrix = contributions(step, lengths, self.measure, own)
        calibrate = self.rollout.for_shares if self.is_output else self.rollout.for_routing
        return calibrate(matrix)

    def add_edit(self, step: EditStep) -> None:
        links, share = self.links[step.stack], kept_share(step, self.measure)
        links.append(ChainStep(share, links[-1].below if links else 0, edit=step.edit.name))

    def layers(self, stack: Stack, cross: bool = False) -> list[Matrix]:
        """Give each layer's calibrated matrix. Self-attention's has its edits folded in."""
        matrices: list[Any] = []
        before = None  # what edits let pass since the last matrix
        for link in self.links[stack]:
            assert link.weights is not None
            if link.edit is not None:
                before = link.weights if before is None else before * link.weights
            elif link.cross == cross:
                matrices.append(
                    link.weights if before is None or cross else link.weights * before[:, None]
                )
                before = None
        if before is not None and matrices and not cross:
            matrices[-1] = before[..., None] * matrices[-1]
        return matrices

    @torch.autocast("cpu", enabled=False)
    def route(
        self, rows: Float[Tensor, "batch layer query src"], stack: Stack, sources: int = 0
    ) -> tuple[Float[Tensor, "batch layer query src"], dict[str, Float[Tensor, "batch query"]]]:
        """Route rows to the input tokens.

        Row `l` is over the input of layer `l`'s attention, unless `is_output`.

        The first `sources` columns are over an encoder's output. Each matrix is read once.
        """
        rows = rows.clone()
        edits: dict[str, Tensor] = defaultdict(lambda: rows.new_zeros(rows[:, 0].shape[:2]))
        source, own = rows[..., :sources], rows[..., sources:]
        stages = [(link, own) for link in reversed(self.links[stack])]
        stages += [(link, source) for link in reversed(self.links["encoder"]) if sources]
        for link, side in stages:
            first = 0 if side is source or self.is_output else link.below
            if (above := side[:, first:]).numel() == 0:
                continue
            flat = above.flatten(1, 2)
            weights = link.make() if link.make else link.weights
            assert weights is not None
            flat = flat.to(weights.device)
            if link.edit is not None:
                lost = (flat * (1 - weights[:, None])).view(above.shape).sum((1, 3))
                edits[link.edit] += lost.to(rows.device)
                flat = flat * weights[:, None]
            elif link.cross:
                flat, taken = through_cross(flat, weights)
                source[:, first:] += taken.view(*above.shape[:3], -1).to(rows.device)
            else:
                flat = flat @ weights
            above.copy_(flat.view(above.shape))
        return rows, dict(edits)


def _is_smaller_than_its_matrix(step: AttentionStep) -> bool:
    if step.attention.cross or not isinstance(pattern := step.attention.pattern, ComputedPattern):
        return False
    held = pattern.query, pattern.key, step.attention.value, step.output
    return sum(u.nbytes for u in held) < 4 * pattern.shape.numel() // pattern.shape[1]
