"""Results as tidy DataFrames: one row for each number, one column for each of its axes."""

from collections.abc import Sequence
from typing import Any

import numpy
import pandas

from ..errors import AltiError, check_choice


def tidy(result: Any, field: str | None = None) -> pandas.DataFrame:
    """Return one field of a result or a batch as a table. By default it is the main field."""
    if isinstance(result, Sequence):
        if not result:
            raise AltiError("The batch is empty.")
        frames = [tidy(item, field).rename(columns={"row": "query"}) for item in result]
        return _joined(dict(enumerate(frames)), "row")

    if field is None and result._KIND == "alti_plus":
        sides = {
            side: tidy(result, side).rename(columns=_AS_SOURCE) for side in ("source", "prefix")
        }
        return _joined(sides, "side")
    if field == "edits" and hasattr(result, "edits"):
        rows = [(hook, float(part.mean())) for hook, part in result.edits.items()]
        return pandas.DataFrame(rows, columns=["hook", "score"])
    field = check_choice("field", field or result._TABLE, result._AXES)
    values = getattr(result, field, None)
    if field == "rollout":
        values = result.rollout()
    if values is None:
        values = vars(result).get(f"_{field}")
    if values is None:
        raise AltiError(f"This result has no {field}.")

    columns: dict[str, numpy.ndarray] = {}
    indices = numpy.indices(values.shape).reshape(values.ndim, -1)
    for axis, index in zip(result._AXES[field], indices, strict=True):
        names = result._axis_names(axis)
        if names is None:
            columns[axis] = index
        else:
            columns[axis] = pandas.Series(names).to_numpy()[index]
        tokens = result._axis_tokens(axis)
        if tokens is not None:
            name = _TOKEN_COLUMNS.get(axis, f"{axis}_token")
            columns[name] = numpy.array(tokens.strings, object)[index]
    if "source" in columns:
        columns["source_name"] = numpy.array(result.names, object)[columns["source"]]
        columns["measured"] = result.measured.all(0).numpy()[columns["source"]]
    if "head" in columns:
        pairs = zip(columns["layer"], columns["head"], strict=True)
        columns["label"] = numpy.array([f"L{layer}H{head}" for layer, head in pairs], object)
    frame = pandas.DataFrame(columns | {"score": values.flatten().numpy()})
    if "receiver" in columns:  # A circuit has rows only for the edges that exist.
        exists = result._graph.edges.flatten().numpy()
        return frame[exists.repeat(len(frame) // len(exists))].reset_index(drop=True)
    return frame


_TOKEN_COLUMNS = {"src": "token", "source": "source_text", "statement": "statement_text"}
_AS_SOURCE = {"prefix": "src", "prefix_token": "token"}


def _joined(
    frames: dict[str, pandas.DataFrame] | dict[int, pandas.DataFrame], key: str
) -> pandas.DataFrame:
    """Concatenate tables, with each one's key in a new first column named `key`."""
    return pandas.concat(frames, names=[key]).reset_index(0).reset_index(drop=True)
