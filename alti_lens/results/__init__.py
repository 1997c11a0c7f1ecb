"""What users get back: frozen float32 tensors on the CPU and plain data, and never a model."""

from .alti import AltiResult
from .attribute import Attribution
from .base import Info, Result
from .batch import Batch
from .compare import Comparison
from .logit import LogitResult
from .plus import PlusResult
from .routes import RouteResult

__all__ = [
    "AltiResult",
    "Attribution",
    "Batch",
    "Comparison",
    "Info",
    "LogitResult",
    "PlusResult",
    "Result",
    "RouteResult",
]
