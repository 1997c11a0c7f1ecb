"""Which logits `al.alti_logit` was asked for: positions, answers and contrasts, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AltiError
from ..host import weights
from ..host.capture import readout
from ..text import inputs, targets
from ..text.inputs import Row, plain
from .call import Call, Example


@dataclass(frozen=True)
class Question:
    """One example's. Positions count the real tokens of its last stack."""

    example: Example
    positions: list[int]
    answers: list[int] | None
    incorrect: list[int] | None
    many: bool


def per_row(name: str, value: Any, rows: int, single: bool) -> list[Any]:
    """For a batch, a list has one entry for each row; anything else serves every row."""
    value = plain(value)
    if single or not isinstance(value, list | tuple):
        return [value] * rows
    if len(value) != rows:
        raise AltiError(
            f"{name} has {len(value)} entries for {rows} inputs. Give one for each, or one for all."
        )
    return [plain(item) for item in value]


def ask(
    call: Call,
    language: str | None,
    row: Row,
    answer: Any,
    incorrect: Any,
    pos: Any,
    target: Any,
    prefix: Any,
) -> Question:
    host, vocabulary = call.host, call.vocabulary
    translates = host.kind == "encoder-decoder"
    if not translates and (prefix is not None or language is not None):
        raise AltiError("prefix= and target_language= are for encoder-decoders. Leave them out.")
    example = {"encoder": row} if translates else {}

    if target is not None:
        if host.kind == "encoder":
            raise AltiError(
                "An encoder generates no target. Use one [MASK] a token, and pos=[...]."
            )
        if answer is not None or prefix is not None or pos != -1:
            raise AltiError("target= sets the answers and positions: give it without them.")
        forced = targets.given(vocabulary, target, language, "The target")
        ids = forced.decoder_input if translates else row.ids + forced.decoder_input
        inputs.check(host, ids, "The input with its target")
        last = Row(ids) if translates else replace(row, ids=ids)
        answer, pos = forced.ids, range(-len(forced.ids), 0)
    elif translates:
        last = Row(targets.with_prefix(vocabulary, prefix, language, "The prefix"))
    else:
        last = row

    positions, many = _positions(call, last.shown, pos)
    answers = _tokens(call, "answer", answer, len(positions))
    contrasts = _tokens(call, "incorrect answer", incorrect, len(positions))
    if answers and contrasts:
        check_different(call, answers, contrasts)
    return Question(example | {call.last: last}, positions, answers, contrasts, many)


def check_different(call: Call, answers: Sequence[int], incorrect: Sequence[int]) -> None:
    for answer, other in zip(answers, incorrect, strict=True):
        if answer == other:
            raise AltiError(
                f"The answer and the incorrect answer are the same token, {label(call, answer)!r}, "
                "so their difference is zero. Change one, or leave the incorrect one out."
            )


def label(call: Call, id: int) -> str:
    return _classes(call)[id] if _classes(call) else call.vocabulary.string(id)


def _classes(call: Call) -> list[str]:
    if readout.wiring(call.host).predicts == "token":
        return []
    names = call.host.config.id2label
    return [str(names[k]) for k in sorted(names)]


def _positions(call: Call, ids: list[int], pos: Any) -> tuple[list[int], bool]:
    predicts = readout.wiring(call.host).predicts
    if predicts == "sentence class":
        if pos not in (0, -1):
            raise AltiError("A classifier reads only its first token. Leave pos out.")
        return [0], False
    if call.host.kind == "encoder" and pos == -1:
        mask_id = call.vocabulary.special_id("mask")
        masks = [k for k, id in enumerate(ids) if id == mask_id]
        if len(masks) != 1 or predicts != "token":
            raise AltiError(
                f"The input has {len(masks)} mask tokens, so it is not clear which prediction to "
                f"explain. Give one mask, or pos= between 0 and {len(ids) - 1}."
            )
        return masks, False

    many = isinstance(pos, list | tuple | range | slice)
    given = range(len(ids))[pos] if isinstance(pos, slice) else pos if many else [pos]
    if not given:
        raise AltiError(f"pos={pos!r} holds no position of the {len(ids)} tokens.")
    return [_position(plain(p), len(ids)) for p in given], many


def place(call: Call, row: Row, pos: Any) -> int:
    """For a method that needs no head: -1 is wherever the model predicts."""
    return call.prediction(row.shown) if pos == -1 else _position(pos, len(row.shown))


def _position(pos: Any, length: int) -> int:
    if type(pos) is not int:
        raise AltiError(f"pos={pos!r} must be a position, which is a whole number.")
    if not -length <= pos < length:
        raise AltiError(
            f"The position {pos} is out of range for {length} tokens. Use {-length} to "
            f"{length - 1}; a BOS counts."
        )
    return pos % length


def _tokens(call: Call, what: str, value: Any, count: int) -> list[int] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return [_token(call, what, value)] * count
    ids = [_token(call, what, plain(item)) for item in value]
    if count == 1 < len(ids):
        raise _several(call, f"The {what}", ids)
    if len(ids) != count:
        raise AltiError(f"There are {len(ids)} {what}s for {count} position(s). Give one for each.")
    return ids


def _token(call: Call, what: str, value: Any) -> int:
    classes, vocabulary = _classes(call), call.vocabulary
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int:
        size = weights.linear(call.host.find(readout.wiring(call.host).unembed))[0].shape[1]
        if not 0 <= value < size:
            place = "classes" if classes else "vocabulary"
            raise AltiError(f"The {what} {value} is outside the {place}. Use 0 to {size - 1}.")
        return value
    if not isinstance(value, str):
        raise AltiError(f"The {what} must be a string or an id, not {value!r}.")
    if classes:
        if value not in classes:
            raise AltiError(f"The {what} {value!r} is not a class. Use one of {classes}.")
        return classes.index(value)

    inputs.check_text(value, f"The {what}")
    ids = vocabulary.continuation(value)
    if len(ids) > 1:
        raise _several(call, f"The {what} {value!r}", ids)
    if not ids or (ids[0] == vocabulary.special_id("unk") and value != vocabulary.string(ids[0])):
        raise AltiError(f"The {what} {value!r} is not in the vocabulary. Choose another word.")
    return ids[0]


def _several(call: Call, name: str, ids: list[int]) -> AltiError:
    whole = "" if call.host.kind == "encoder" else ", or explain each of them with target="
    return AltiError(
        f"{name} is {len(ids)} tokens, {[label(call, id) for id in ids]}, and a logit belongs to "
        f"one. Give one token (most words need their leading space){whole}."
    )
