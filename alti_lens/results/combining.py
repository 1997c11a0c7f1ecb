"""Means and differences: like with like, and named spans by their names."""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any

from torch import Tensor

from ..errors import AltiError, warn
from ..text.tokens import Tokens
from . import edits
from .grouping import RESTS, Grouping

# Hooks are left out: a run minus its ablation is what a difference is for.
_SETTINGS = (
    "model",
    "revision",
    "weights",
    "measure",
    "paper",
    "invariant",
    "weight_processing",
    "dtype",
    "rollout",
)


def check_alike(results: Sequence[Any], how: str) -> None:
    """Refuse results of different objectives, and warn of other settings that differ."""
    objectives = list(dict.fromkeys(filter(None, (result._explains for result in results))))
    if len(objectives) > 1:
        raise AltiError(
            f"A {how} needs results of one objective, but one explains {objectives[0]} and another "
            f"{objectives[1]}. Explain them alike, or combine their `scores` yourself."
        )

    def settings(result: Any) -> dict[str, Any]:
        return {name: getattr(result.info, name) for name in _SETTINGS} | {
            "BOS": result.info.bos_token or "none",
            "BOS taken out": "without_bos" in result.info.derived,
            "method": getattr(result, "method", None),
        }

    each = [settings(result) for result in results]
    findings = []
    for name in each[0]:
        values = list(dict.fromkeys(one[name] for one in each if one[name] is not None))
        if len(values) > 1:
            findings.append(f"their {name}: {values[0]!r} and {values[1]!r}")
    if findings:
        warn(
            f"This {how} is of results that differ in {'; and in '.join(findings)}. Their numbers "
            "do not mean the same. Make them alike, unless that is what you are measuring."
        )


def _require_one_first_token(results: Sequence[Any]) -> None:
    """Refuse a difference that would mostly show what another first token does to the model."""
    firsts = list(dict.fromkeys(result.info.bos_token for result in results))
    if len(firsts) > 1 and not any("without_bos" in result.info.derived for result in results):
        names = " and ".join("none" if first is None else repr(first) for first in firsts)
        raise AltiError(
            f"These results began with different BOS tokens, {names}, which alone can change a "
            "prediction. Explain both with prepend_bos=False, or give ids with the same first "
            "token. To measure that change itself, call without_bos() first."
        )


def aligned(results: Sequence[Any], how: str) -> Sequence[Any]:
    """Line results up: where named spans stand at other positions, each becomes its spans and a
    rest.
    """
    if len(kinds := list(dict.fromkeys(type(result).__name__ for result in results))) > 1:
        raise AltiError(f"A {how} needs results of one kind, not {kinds[0]} and {kinds[1]}.")
    if how == "difference":
        _require_one_first_token(results)
    check_alike(results, how)
    places = [result._tokens.names for result in results]
    lengths = {len(result._tokens) for result in results}
    if not any(places) or (len(lengths) == 1 and all(p == places[0] for p in places)):
        return results
    if not hasattr(results[0], "_grouped"):  # Its scores by position cannot be merged afterwards.
        if all(map(_scores_positions, results)):
            raise AltiError(f"A {how} needs the same spans in the same order. Pass one spans=.")
        return results
    names = [name for name in places[0] if name not in RESTS]
    for other in places:
        if set(other) - set(RESTS) != set(names):
            raise AltiError(
                f"A {how} goes by the spans' names, but one result has {names} and another "
                f"{list(other)}. Merge each into the same named spans."
            )
    groups = (Grouping.by_name(r._tokens, names, getattr(r, "n_source", 0)) for r in results)
    merged = (result._grouped(group) for result, group in zip(results, groups, strict=True))
    return [replace(result, info=replace(result.info, bos=False)) for result in merged]


def _scores_positions(result: Any) -> bool:
    names = (name for name, axes in result._AXES.items() if "src" in axes)
    return any(getattr(result, name) is not None for name in names)


def combine(results: Sequence[Any], operation: Callable[[list[Tensor]], Tensor], how: str) -> Any:
    results = [result._settled() for result in aligned(results, how)]
    first = results[0]
    changes: dict[str, Any] = {}
    for field in fields(first):
        values = [getattr(result, field.name) for result in results]
        if field.name.endswith("_error"):
            changes[field.name] = None  # The rows that it came from are gone.
        elif field.name in ("_head_rows", "_token_rows") and (
            how == "mean" or len({getattr(u, "shape", 0) for u in values}) > 1
        ):
            changes[field.name] = None  # These rows no longer pair off.
        elif all(isinstance(value, Tensor) for value in values):
            if len(shapes := {tuple(value.shape) for value in values}) > 1:
                remedy = "Use inputs of one length, or merge each into the same named spans first"
                is_one_length = len({len(result._tokens) for result in results}) == 1
                if is_one_length and "layer" in first._AXES.get(field.name, ()):
                    remedy = "Their models differ in layers or heads, so combine their scores alone"
                raise AltiError(
                    f"A {how} needs results of one shape, but {field.name.lstrip('_')} has "
                    f"{' and '.join(map(str, sorted(shapes)[:2]))}. {remedy}."
                )
            changes[field.name] = operation(values)
        elif field.name in ("from_answer", "_constants") and any(u is not None for u in values):
            like = next(u for u in values if u is not None)  # A result without the term has zero.
            changes[field.name] = operation([0 * like if u is None else u for u in values])
        elif field.name == "probability":
            changes[field.name] = None
        elif field.name == "edits":
            changes[field.name] = edits.combined(values, operation)
        elif isinstance(values[0], Tokens):
            changes[field.name] = values
        elif field.name != "info" and len(set(map(repr, values))) > 1:
            if field.name in first._ALIGNED:
                raise AltiError(f"A {how} needs results with the same {field.name}.")
            named = all(isinstance(value, str) for value in values)
            unknown = None if field.default is MISSING else field.default
            changes[field.name] = _alternatives(values) if named else unknown
    # Labels last: by now the shapes have shown that the lengths agree wherever they label numbers.
    for name, values in changes.items():
        if isinstance(values, list):
            changes[name] = common_tokens(values)
    derived = results[0]._derive(how, **changes)
    return replace(derived, info=replace(derived.info, bos=all(r.info.bos for r in results)))


def common_tokens(sequences: list[Tokens]) -> Tokens:
    """Label each position with its token, or with the alternatives where the sequences differ."""
    if len(set(map(len, sequences))) > 1:  # No positions pair off, so each text is one label.
        sequences = [tokens.merged([list(range(len(tokens)))], {}) for tokens in sequences]
    first = sequences[0]

    def at(k: int) -> tuple:
        strings = [tokens.strings[k] for tokens in sequences]
        if len(set(strings)) == 1:
            return tuple(column[k] for column in first._columns)
        label = _alternatives(strings)
        piece = f" {label.lstrip()}" if first.pieces[k][:1].isspace() else label.lstrip()
        return -1, label, piece, False, False, max(tokens.authors[k] for tokens in sequences)

    common = Tokens(*zip(*map(at, range(len(first))), strict=True))
    if any(tokens.boxes != first.boxes for tokens in sequences):
        return common  # Pictures of other sizes have no pixels in common.
    is_same = all(tokens.images == first.images for tokens in sequences)
    images = first.images if is_same else tuple(replace(one, preview="") for one in first.images)
    return replace(common, boxes=first.boxes, images=images)


def _alternatives(strings: list[str]) -> str:
    first, second, *more = dict.fromkeys(strings)
    return f"{first}|{second.lstrip() or second}{'|…' if more else ''}"
