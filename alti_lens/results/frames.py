"""Results as tidy DataFrames: one row for each number, one column for each of its axes."""

from collections.abc import Sequence
from typing import Any

import numpy
import pandas

from ..errors import AltiError, check_choice


def tidy(result: Any, field: str | None = None) -> pandas.DataFrame:
    if isinstance(result, Sequence):
        if not result:
            raise AltiError("The batch is empty.")
        frames = [tidy(item, field).rename(columns={"row": "query"}) for item in result]
        return _joined(dict(enumerate(frames)), "row")

    if field is None and result._KIND == "alti_plus":
        sides = {s: tidy(result, s).rename(columns=_AS_SOURCE) for s in ("source", "prefix")}
        return _joined(sides, "side")
    if field == "edits" and hasattr(result, "edits"):
        rows = [(hook, float(part.mean())) for hook, part in result.edits.items()]
        return pandas.DataFrame(rows, columns=["hook", "score"])
    field = check_choice("field", field or result._TABLE, result._AXES)
    values = result.rollout() if field == "rollout" else getattr(result, field, None)
    values = vars(result).get(f"_{field}") if values is None else values
    if values is None:
        raise AltiError(f"This result has no {field}.")

    columns: dict[str, Any] = {}
    indices = numpy.indices(values.shape).reshape(values.ndim, -1)
    for axis, index in zip(result._AXES[field], indices, strict=True):
        names = result._axis_names(axis)
        columns[axis] = index if names is None else pandas.Series(names).to_numpy()[index]
        if (tokens := result._axis_tokens(axis)) is not None:
            name = _NAMES.get(axis, f"{axis}_token")
            columns[name] = numpy.array(tokens.strings, object)[index]
    if "source" in columns:
        columns["source_name"] = numpy.array(result.names, object)[columns["source"]]
        columns["measured"] = result.measured.all(0).numpy()[columns["source"]]
    if "head" in columns:
        pairs = zip(columns["layer"], columns["head"], strict=True)
        columns["label"] = [f"L{layer}H{head}" for layer, head in pairs]
    frame = pandas.DataFrame(columns | {"score": values.flatten().numpy()})
    if "receiver" in columns:
        return frame[result._graph.edges.flatten().numpy()].reset_index(drop=True)
    return frame


_NAMES = {"src": "token", "source": "source_text", "statement": "statement_text"}
_AS_SOURCE = {"prefix": "src", "prefix_token": "token"}


def _joined(frames: dict[Any, pandas.DataFrame], key: str) -> pandas.DataFrame:
    return pandas.concat(frames, names=[key]).reset_index(0).reset_index(drop=True)
