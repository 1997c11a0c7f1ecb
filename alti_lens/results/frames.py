"""Results as tidy DataFrames: one row for each number, one column for each of its axes."""

from typing import Any

import numpy
import pandas

from ..errors import AltiError, check_choice
from . import AltiResult, Batch, Comparison, PlusResult, RouteResult


def tidy(result: Any, field: str | None = None) -> pandas.DataFrame:
    if isinstance(result, Batch):
        if not result:
            raise AltiError("The batch is empty.")
        frames = [tidy(item, field).rename(columns={"row": "query"}) for item in result]
        return (
            pandas.concat(frames, keys=range(len(frames)), names=["row"])
            .reset_index(0)
            .reset_index(drop=True)
        )

    if field is None and isinstance(result, PlusResult):
        sides = {
            side: tidy(result, side).rename(columns=_AS_SOURCE) for side in ("source", "prefix")
        }
        return pandas.concat(sides, names=["side"]).reset_index(0).reset_index(drop=True)
    field = field or {RouteResult: "heads", Comparison: "head_scores"}.get(type(result), "scores")
    check_choice("field", field, tuple(result._AXES))
    is_rollout = isinstance(result, AltiResult) and field == "rollout"
    values = result.rollout() if is_rollout else getattr(result, field)
    if values is None:
        raise AltiError(f"This result has no {field}.")

    columns: dict[str, Any] = {}
    indices = numpy.indices(values.shape).reshape(values.ndim, -1)
    for axis, index in zip(result._AXES[field], indices, strict=True):
        columns[axis] = numpy.array(result.methods, object)[index] if axis == "method" else index
        if (tokens := result._axis_tokens(axis)) is not None:
            name = "token" if axis == "src" else f"{axis}_token"
            columns[name] = numpy.array(tokens.strings, object)[index]
    if "head" in columns:
        pairs = zip(columns["layer"], columns["head"], strict=True)
        columns["label"] = [f"L{layer}H{head}" for layer, head in pairs]
    return pandas.DataFrame(columns | {"score": values.flatten().numpy()})


_AS_SOURCE = {"prefix": "src", "prefix_token": "token"}
