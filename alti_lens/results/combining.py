"""Combine results element by element, for means, sums and differences.

Only results of one kind and one objective combine. Named spans are matched by their names.
"""

from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, fields, replace
from typing import Any, ClassVar, Protocol, Self, TypeVar

from torch import Tensor

from ..errors import AltiError, advice, warn
from ..text.tokens import Tokens
from . import edits
from .grouping import RESTS, Grouping
from .info import Info
from .objectives import ObjectiveLabel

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


Operation = Callable[[list[Tensor]], Tensor]


class Combinable(Protocol):
    """The part of `Result` that this module uses. `Result` itself imports this module."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    _ALIGNED: ClassVar[tuple[str, ...]]
    _AXES: ClassVar[dict[str, list[str]]]

    @property
    def info(self) -> Info: ...
    @property
    def _tokens(self) -> Tokens: ...
    @property
    def _explains(self) -> ObjectiveLabel | None: ...
    def _settled(self) -> Self: ...
    def _derive(self, operation: str, **changes: object) -> Self: ...
    def _with_bos_flag(self, bos: bool) -> Self: ...


C = TypeVar("C", bound=Combinable)


def check_alike(results: Sequence[Combinable], purpose: str) -> None:
    """Refuse results of different objectives, and warn of other settings that differ.

    `purpose` names what is being computed, such as "mean", for the messages.
    """
    objectives = list(dict.fromkeys(filter(None, (result._explains for result in results))))
    if len(objectives) > 1:
        raise AltiError(
            f"A {purpose} needs results of one objective, but one explains {objectives[0]} and "
            f"another {objectives[1]}. Explain them alike, or combine their `scores` yourself."
        )
    settings = [_settings(result) for result in results]
    findings = []
    for name in settings[0]:
        values = list(dict.fromkeys(row[name] for row in settings if row[name] is not None))
        if len(values) > 1:
            findings.append(f"their {name}: {values[0]!r} and {values[1]!r}")
    if findings:
        warn(
            f"This {purpose} is of results that differ in {'; and in '.join(findings)}. Their "
            "numbers do not mean the same. Make them alike, unless that is what you are measuring."
        )


def _settings(result: Combinable) -> dict[str, object]:
    """Return the settings that should agree between results, by their names in a warning."""
    return {name: getattr(result.info, name) for name in _SETTINGS} | {
        "BOS": result.info.bos_token or "none",
        "BOS taken out": "without_bos" in result.info.derived,
        "method": getattr(result, "method", None),
        "ablation": getattr(result, "ablate", None),
    }


def _require_one_first_token(results: Sequence[Combinable]) -> None:
    """Refuse a difference that would mostly show what another first token does to the model."""
    firsts = list(dict.fromkeys(result.info.bos_token for result in results))
    if len(firsts) > 1 and not any("without_bos" in result.info.derived for result in results):
        names = " and ".join("none" if first is None else repr(first) for first in firsts)
        no_bos = advice("prepend_bos=False", "--no-bos")
        raise AltiError(
            f"These results began with different BOS tokens, {names}, which alone can change a "
            f"prediction. Explain both with {no_bos}, or give ids with the same first "
            "token. To measure that change itself, call without_bos() first."
        )


def aligned(results: Sequence[C], purpose: str) -> Sequence[C]:
    """Check that results can be combined, and return them with their named spans lined up.

    If the spans stand at different positions, each result is merged into its spans and a rest.
    """
    kinds = list(dict.fromkeys(type(result).__name__ for result in results))
    if len(kinds) > 1:
        raise AltiError(f"A {purpose} needs results of one kind, not {kinds[0]} and {kinds[1]}.")
    if purpose == "difference":
        _require_one_first_token(results)
    check_alike(results, purpose)

    spans = [result._tokens.names for result in results]
    lengths = {len(result._tokens) for result in results}
    is_lined_up = len(lengths) == 1 and all(other == spans[0] for other in spans)
    if is_lined_up or not any(spans):
        return results
    regroup = getattr(type(results[0]), "_grouped", None)
    if regroup is None:  # This kind of result cannot merge its positions afterwards.
        if all(map(_has_scores_by_position, results)):
            raise AltiError(f"A {purpose} needs the same spans in the same order. Pass one spans=.")
        return results

    names = [name for name in spans[0] if name not in RESTS]
    for other in spans:
        if set(other) - set(RESTS) != set(names):
            raise AltiError(
                f"A {purpose} goes by the spans' names, but one result has {names} and another "
                f"{list(other)}. Merge each into the same named spans."
            )
    merged = []
    for result in results:
        groups = Grouping.by_name(result._tokens, names, getattr(result, "n_source", 0))
        merged.append(regroup(result, groups)._with_bos_flag(False))
    return merged


def _has_scores_by_position(result: Combinable) -> bool:
    names = (name for name, axes in result._AXES.items() if "src" in axes)
    return any(getattr(result, name) is not None for name in names)


def combine(results: Sequence[C], operation: Operation, purpose: str) -> C:
    """Apply `operation` to each tensor field across the results, and reconcile the other fields."""
    results = [result._settled() for result in aligned(results, purpose)]
    first = results[0]
    changes: dict[str, object] = {}
    token_fields: dict[str, list[Tokens]] = {}
    for field in fields(first):
        name = field.name
        values = [getattr(result, name) for result in results]
        if _is_lost(name, values, purpose):
            changes[name] = None
        elif all(isinstance(value, Tensor) for value in values):
            _require_one_shape(results, name, purpose)
            changes[name] = operation(values)
        elif name in ("from_answer", "_constants") and any(value is not None for value in values):
            # A result that lacks the term counts as zero.
            zero = 0 * next(value for value in values if value is not None)
            changes[name] = operation([zero if value is None else value for value in values])
        elif name == "probability":
            changes[name] = None
        elif name == "edits":
            changes[name] = edits.combined(values, operation)
        elif isinstance(values[0], Tokens):
            token_fields[name] = values
        elif name != "info" and len(set(map(repr, values))) > 1:
            if name in first._ALIGNED:
                raise AltiError(f"A {purpose} needs results with the same {name}.")
            if all(isinstance(value, str) for value in values):
                changes[name] = _alternatives(values)
            elif field.default is MISSING:
                changes[name] = None
            else:
                changes[name] = field.default
    # Tokens come last: by now the shapes have shown that lengths agree wherever they label numbers.
    for name, sequences in token_fields.items():
        changes[name] = common_tokens(sequences)
    all_have_bos = all(result.info.bos for result in results)
    return first._derive(purpose, **changes)._with_bos_flag(all_have_bos)


def _is_lost(name: str, values: Sequence[object], purpose: str) -> bool:
    """Tell whether a field describes single prompts, and means nothing after combining."""
    if name.endswith("_error") or name == "_objective_rows":
        return True  # The rows from which the interval came are gone.
    if name == "probability":
        return purpose == "sum"
    if name not in ("_head_rows", "_token_rows"):
        return False
    shapes = {getattr(value, "shape", 0) for value in values}
    return purpose == "mean" or len(shapes) > 1  # The rows no longer pair off.


def _require_one_shape(results: Sequence[Combinable], name: str, purpose: str) -> None:
    shapes = sorted({tuple(getattr(result, name).shape) for result in results})
    if len(shapes) == 1:
        return
    remedy = "Use inputs of one length, or merge each into the same named spans first"
    is_one_length = len({len(result._tokens) for result in results}) == 1
    if is_one_length and "layer" in results[0]._AXES.get(name, ()):
        remedy = "Their models differ in layers or heads, so combine their scores alone"
    raise AltiError(
        f"A {purpose} needs results of one shape, but {name.lstrip('_')} has "
        f"{shapes[0]} and {shapes[1]}. {remedy}."
    )


def common_tokens(sequences: list[Tokens]) -> Tokens:
    """Label each position with its token, or with the alternatives where the sequences differ."""
    if len(set(map(len, sequences))) > 1:  # No positions pair off, so each text is one label.
        sequences = [tokens.merged([list(range(len(tokens)))], {}) for tokens in sequences]
    first = sequences[0]

    def columns_at(k: int) -> tuple:
        strings = [tokens.strings[k] for tokens in sequences]
        if len(set(strings)) == 1:
            return tuple(column[k] for column in first._columns)
        label = _alternatives(strings)
        piece = label.lstrip()
        if first.pieces[k][:1].isspace():
            piece = f" {piece}"
        return -1, label, piece, False, False, max(tokens.authors[k] for tokens in sequences)

    common = Tokens(*zip(*map(columns_at, range(len(first))), strict=True))
    if any(tokens.boxes != first.boxes for tokens in sequences):
        return common  # Images of other sizes have no pixels in common.
    images = first.images
    if any(tokens.images != images for tokens in sequences):
        images = tuple(replace(image, preview="") for image in images)
    return replace(common, boxes=first.boxes, images=images)


def _alternatives(strings: list[str]) -> str:
    """Join the first two distinct strings, as in " keys|dogs", and mark any more with "…"."""
    first, second, *more = dict.fromkeys(strings)
    return f"{first}|{second.lstrip() or second}{'|…' if more else ''}"
