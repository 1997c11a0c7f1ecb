"""What a method that scores tokens returns for one question."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxtyping import Float
from torch import Tensor


def _as_they_are(values: Float[Tensor, " src"]) -> Float[Tensor, " src"]:
    return values


@dataclass(frozen=True)
class Terms:
    """Each token's terms, which are linear in the objective, and the way from those to its score.

    The terms of two answers can be subtracted, whereas their norms or positive parts cannot.
    """

    values: Float[Tensor, " src *term"]
    to_scores: Callable[[Tensor], Float[Tensor, " src"]] = _as_they_are
    # For a method whose scores sum to the objective: its value, and what each edit adds to it.
    objective: Float[Tensor, ""] | None = None
    edits: Mapping[str, Float[Tensor, ""]] = field(default_factory=dict)
