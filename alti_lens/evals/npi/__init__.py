"""The NPI study of Warstadt et al. (2019), with attribution as a sixth method (docs/npi.md)."""

from .generator import generate
from .grammar import ENVIRONMENTS, Sentence
from .study import study

__all__ = ["ENVIRONMENTS", "Sentence", "generate", "study"]
