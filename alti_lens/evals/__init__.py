"""The papers' experiments, on your model. Each gives a `Table`; docs/evaluation.md has the rules.

They share these arguments:
    data: a file or a folder. By default the public set, downloaded once.
    methods: names, "best", or your own functions. By default the paper's.
    rows: "even", "odd" or a slice of each file's rows.
    limit: at most this many of those.
"""

from . import npi
from .alignment import alignment
from .evidence import evidence
from .faithfulness import faithfulness
from .hallucinations import hallucinations
from .sanity import sanity
from .scoreboard import Table

__all__ = ["Table", "alignment", "evidence", "faithfulness", "hallucinations", "npi", "sanity"]
