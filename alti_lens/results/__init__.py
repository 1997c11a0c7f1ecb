"""The result classes, and `read`, which opens a saved result.

A result is frozen. It holds float32 tensors on the CPU and plain data, and never a model.
"""

from typing import Any

from ..files import PathLike
from . import storage
from .alti import AltiResult
from .attribute import Attribution
from .batch import Batch
from .circuit import Circuit
from .circuit_test import CircuitTest
from .cite import Citations
from .compare import Comparison
from .graph import Graph
from .logit import LogitResult
from .plus import PlusResult
from .qk import QKResult
from .routes import RouteResult

_KINDS = (
    AltiResult,
    Attribution,
    Batch,
    Circuit,
    CircuitTest,
    Citations,
    Comparison,
    Graph,
    QKResult,
    LogitResult,
    PlusResult,
    RouteResult,
)


def read(path: PathLike) -> Any:
    """Open a saved result. It needs no model, and runs no code from the file.

    Args:
        path: a file that `result.save` wrote.

    Returns:
        The result or batch that `save` wrote.

    Raises:
        AltiError: if the file is missing, damaged or from a newer release.

    >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
    >>> why.save("why.safetensors")
    >>> al.read("why.safetensors") == why
    True
    """
    return storage.load(path, {cls._KIND: cls for cls in _KINDS})
