"""The NPI study of Warstadt et al. (2019), with attribution as a sixth method (docs/npi.md)."""

from ._generator import generate
from ._sentences import ENVIRONMENTS, Sentence
from ._study import study

__all__ = ["ENVIRONMENTS", "Sentence", "generate", "study"]
