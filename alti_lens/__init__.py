"""ALTI, ALTI-Logit and ALTI+ for TransformerLens: how information moves between tokens.

    import alti_lens as al
    why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")

Only the names here are public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._version import __version__
from .errors import AltiError, AltiWarning

if TYPE_CHECKING:
    from . import evals
    from .api.alti import alti
    from .api.attribute import attribute
    from .api.circuit import circuit
    from .api.cite import cite
    from .api.compare import compare
    from .api.edit import edit
    from .api.evaluate_circuit import evaluate_circuit
    from .api.graph import graph
    from .api.logit import alti_logit
    from .api.plus import alti_plus
    from .api.qk import qk
    from .api.routes import routes
    from .host.load import load
    from .host.names import names_filter
    from .results import (
        AltiResult,
        Attribution,
        Batch,
        Circuit,
        CircuitTest,
        Citations,
        Comparison,
        Graph,
        QKResult,
        read,
    )
    from .results.calibration import calibrate
    from .results.logit import LogitResult
    from .results.plus import PlusResult
    from .results.routes import RouteResult
    from .runs.runner import run
    from .text.boxes import Box

# The module of each public name. It is imported at first use, so that `alti-lens --help` does not
# wait for torch.
_MODULE_OF = {
    "alti": "api.alti",
    "attribute": "api.attribute",
    "circuit": "api.circuit",
    "cite": "api.cite",
    "compare": "api.compare",
    "evaluate_circuit": "api.evaluate_circuit",
    "graph": "api.graph",
    "edit": "api.edit",
    "qk": "api.qk",
    "routes": "api.routes",
    "alti_logit": "api.logit",
    "alti_plus": "api.plus",
    "Box": "text.boxes",
    "load": "host.load",
    "names_filter": "host.names",
    "calibrate": "results.calibration",
    "run": "runs.runner",
    "AltiResult": "results",
    "Attribution": "results",
    "Batch": "results",
    "Circuit": "results",
    "CircuitTest": "results",
    "Citations": "results",
    "Comparison": "results",
    "Graph": "results",
    "LogitResult": "results",
    "PlusResult": "results",
    "QKResult": "results",
    "RouteResult": "results",
    "read": "results",
}
__all__ = ["AltiError", "AltiWarning", "__version__", "evals", *_MODULE_OF]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name == "evals":
        return importlib.import_module(".evals", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULE_OF[name]}", __name__), name)
