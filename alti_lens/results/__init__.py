"""What users get back: frozen float32 tensors on the CPU and plain data, and never a model."""

from .base import Info, Result
from .batch import Batch
from .logit import LogitResult
from .mix import AltiResult
from .plus import PlusResult

__all__ = ["AltiResult", "Batch", "Info", "LogitResult", "PlusResult", "Result"]
