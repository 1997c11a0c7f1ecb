"""What a user's hook did to an activation, as an affine map."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jaxtyping import Float
from torch import Tensor

from ..kernels.indexing import Columns, pick


class Jacobian(Protocol):
    """A linear map `J` that acts on each position by itself."""

    def push(self, vector: Tensor, /) -> Tensor:
        """Return `J @ vector`, the Jacobian-vector product."""

    def pull(self, direction: Tensor, /) -> Tensor:
        """Return `direction @ J`, the vector-Jacobian product."""

    def at(self, columns: Columns) -> "Jacobian":
        """Return the map at these positions only."""


@dataclass(frozen=True)
class Edit:
    """What a user's hook did, as an affine map at the real run: `x' = J x + offset`.

    `J` is `factor` times the identity, plus `rest`. It never mixes positions.
    """

    name: str  # Empty if the model itself makes the edit: a gate, or a quantised layer's rounding.
    factor: Float[Tensor, "batch dest *head #width"]
    offset: Float[Tensor, "batch dest *head width"]  # It is credited to no token.
    rest: Jacobian | None = None

    @property
    def is_scale(self) -> bool:
        """Whether `J` treats all coordinates alike."""
        return self.rest is None and self.factor.shape[-1] == 1

    def push(self, vector: Tensor) -> Tensor:
        """Return `J @ vector`, without the offset."""
        if self.rest is None:
            return self.factor * vector
        return self.factor * vector + self.rest.push(vector)

    def pull(self, direction: Tensor) -> Tensor:
        """Return `direction @ J`, which takes a gradient from after the edit to before it."""
        if self.rest is None:
            return self.factor * direction
        return self.factor * direction + self.rest.pull(direction)

    def at(self, columns: Columns) -> "Edit":
        """Return the edit at these positions only."""
        rest = None if self.rest is None else self.rest.at(columns)
        return Edit(self.name, pick(self.factor, columns), pick(self.offset, columns), rest)


Edits = tuple[Edit, ...]


class BranchEdits(NamedTuple):
    """The edits between an attention's heads and the residual stream, in the order they apply."""

    heads: Edits = ()  # Of the heads' outputs, `pattern * value`.
    results: Edits = ()  # Of each head's result, after W_O.
    output: Edits = ()  # Of the sum of the results and the bias.
    added: Edits = ()  # Of that sum after the branch's norm.
