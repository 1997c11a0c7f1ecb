"""A forward pass of any model, described as steps of one equation.

The code in `host/` produces these steps, and the code in `equations/` reads them.

    output    = norm(residual + attention + local)
    attention = branch_norm(sum(pattern * value @ W_O) + bias)

A block is an attention step (two in a translation decoder) and then a local step, its MLP. An
explanation needs what is explained (`LinearObjective`), the run (`Step` and `Edit`), and the
attention weights in whichever form the model offers them (`Pattern`).

Axes, here and everywhere:
    batch    a row of the padded input        dest     a position that receives
    layer    a block                          src      a position that sends
    head     a query head                     query    a position whose logit is explained
    d_model  the residual stream's width      d_head   a head's width
    group    a key and value head, which several query heads may share
"""

from ..axes import Kind, Metric, Reads, Scalars, Stack, Stream, centre
from ..kernels.indexing import ALL, Columns, pick
from ..kernels.stored_pattern import Pattern, StoredPattern
from .edits import BranchEdits, Edit, Edits, Jacobian
from .norms import FrozenNorm
from .readout import Dense, LinearObjective, Readout
from .steps import Attention, AttentionStep, EditStep, LocalStep, Step, SumStep

__all__ = [
    "ALL",
    "Attention",
    "AttentionStep",
    "BranchEdits",
    "Columns",
    "Dense",
    "Edit",
    "EditStep",
    "Edits",
    "FrozenNorm",
    "Jacobian",
    "Kind",
    "LinearObjective",
    "LocalStep",
    "Metric",
    "Pattern",
    "Readout",
    "Reads",
    "Scalars",
    "Stack",
    "Step",
    "StoredPattern",
    "Stream",
    "SumStep",
    "centre",
    "pick",
]
