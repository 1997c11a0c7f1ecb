"""Run the papers' experiments on your model. Each returns a `Table` (docs/evaluation.md)."""

from . import npi
from .alignment import alignment
from .circuits import circuits
from .citations import citations
from .evidence import evidence
from .faithfulness import faithfulness
from .hallucinations import hallucinations
from .pointing import pointing
from .sanity import sanity
from .scoreboard import Table
from .shares import shares

__all__ = [
    "Table",
    "alignment",
    "circuits",
    "citations",
    "evidence",
    "faithfulness",
    "hallucinations",
    "npi",
    "pointing",
    "sanity",
    "shares",
]
