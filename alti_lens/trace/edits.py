"""What a user's hook did to an activation, as an affine map."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jaxtyping import Float
from torch import Tensor

from ..kernels.indexing import Columns, pick


class Jacobian(Protocol):
    def push(self, u: Tensor) -> Tensor: ...

    def pull(self, w: Tensor) -> Tensor: ...

    def at(self, columns: Columns) -> "Jacobian": ...


@dataclass(frozen=True)
class Edit:
    """What a user's hook did, as an affine map at the real run: `x' = J x + offset`.

    `J` is `factor` times the identity, plus `rest`. It never mixes positions.
    """

    name: str  # Empty for what the model does itself: a gate, or a quantised layer's rounding.
    factor: Float[Tensor, "batch dest *head #width"]
    offset: Float[Tensor, "batch dest *head width"]  # It comes from no token.
    rest: Jacobian | None = None

    @property
    def is_scale(self) -> bool:
        """Whether `J` treats all coordinates alike."""
        return self.rest is None and self.factor.shape[-1] == 1

    def push(self, u: Tensor) -> Tensor:
        return self.factor * u if self.rest is None else self.factor * u + self.rest.push(u)

    def pull(self, w: Tensor) -> Tensor:
        return self.factor * w if self.rest is None else self.factor * w + self.rest.pull(w)

    def at(self, columns: Columns) -> "Edit":
        rest = self.rest and self.rest.at(columns)
        return Edit(self.name, pick(self.factor, columns), pick(self.offset, columns), rest)


Edits = tuple[Edit, ...]


class BranchEdits(NamedTuple):
    """Along an attention's way to the stream, in order."""

    heads: Edits = ()  # of `pattern * value`
    results: Edits = ()  # of each head's part after W_O
    output: Edits = ()  # of their sum, with the bias
    added: Edits = ()  # of that after the branch's norm
