"""What a method that scores tokens returns for one question."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor


def _identity(values: Float[Tensor, " src"]) -> Float[Tensor, " src"]:
    return values


@dataclass(frozen=True)
class Terms:
    """Each token's terms, which are linear in the objective, and the function that scores them.

    The terms of two answers can be subtracted, whereas their norms or positive parts cannot. So
    `to_scores` is applied only after the runs of a contrast have been added up.
    """

    values: Float[Tensor, " src *term"]
    to_scores: Callable[[Tensor], Float[Tensor, " src"]] = _identity
    # For a method whose scores sum to the objective: its value, and what each edit adds to it.
    objective: Float[Tensor, ""] | None = None
    edits: Mapping[str, Float[Tensor, ""]] = field(default_factory=dict)
