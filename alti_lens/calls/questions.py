"""Which logits `al.alti_logit` was asked for: positions, answers and contrasts, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AltiError
from ..text import inputs, targets
from ..text.inputs import plain
from ..text.positions import Row, position
from .call import Call


@dataclass(frozen=True)
class Goal:
    """One logit, or the difference of two. With no answer, that is the top prediction."""

    pos: int
    answer: int | None = None
    incorrect: int | None = None


@dataclass(frozen=True)
class Question:
    row: Row  # the last stack's input
    goals: Sequence[Goal]
    source: Row | None = None  # an encoder-decoder's other input
    many: bool = False  # whether the user gets a batch over the goals, even of one

    @property
    def goal(self) -> Goal:
        return self.goals[0]


def per_row(rows: Sequence[Row], single: bool, **arguments: Any) -> list[dict[str, Any]]:
    """For a batch, a list has one entry for each row; anything else serves every row."""
    lines: list[dict[str, Any]] = [{"row": row} for row in rows]
    for name, value in arguments.items():
        value = plain(value)
        values = [value] * len(rows) if single or not isinstance(value, list | tuple) else value
        if len(values) != len(rows):
            raise AltiError(
                f"{name} has {len(value)} entries for {len(rows)} inputs. Give one for each, or "
                "one for all."
            )
        for line, item in zip(lines, values, strict=True):
            line[name] = plain(item)
    return lines


def ask(
    call: Call,
    row: Row,
    answer_tokens: Any = None,
    incorrect_tokens: Any = None,
    pos: Any = -1,
    target: Any = None,
    prefix: Any = None,
    language: str | None = None,
) -> Question:
    host, vocabulary = call.host, call.vocabulary
    translates = host.kind == "encoder-decoder"
    if not translates and (prefix is not None or language is not None):
        raise AltiError("prefix= and target_language= are for encoder-decoders. Leave them out.")

    # A chat's last reply is the target, unless the question is about what follows it.
    if row.reply and all(x is None for x in (answer_tokens, target)) and pos == -1:
        row, target = row.without_reply()
    if target is not None:
        if host.kind == "encoder":
            raise AltiError(
                "An encoder generates no target. Use one [MASK] a token, and pos=[...]."
            )
        if answer_tokens is not None or prefix is not None or pos != -1:
            raise AltiError("target= sets the answers and positions: give it without them.")
        forced = targets.given(vocabulary, row, target, language, "The target")
        ids = forced.decoder_input if translates else row.ids + forced.decoder_input
        inputs.check(vocabulary, ids, "The input with its target")
        last = Row(ids) if translates else replace(row, ids=ids)
        answer_tokens, pos = forced.ids, range(-len(forced.ids), 0)
    elif translates:
        last = Row(targets.with_prefix(vocabulary, prefix, language, "The prefix"))
    else:
        last = row

    positions, many = _positions(call, last.shown, pos)
    answers = _tokens(call, "answer", answer_tokens, last, positions)
    contrasts = _tokens(call, "incorrect answer", incorrect_tokens, last, positions)
    lines = zip(positions, answers, contrasts, strict=True)
    goals = [answered(call, Goal(*line)) for line in lines]
    return Question(last, goals, row if translates else None, many)


def answered(call: Call, goal: Goal, top: int | None = None) -> Goal:
    """With the top prediction where no answer was given."""
    answer = top if goal.answer is None else goal.answer
    if answer is not None and answer == goal.incorrect:
        raise AltiError(
            f"The answer and the incorrect answer are the same token, {label(call, answer)!r}, "
            "so their difference is zero. Change one, or leave the incorrect one out."
        )
    return replace(goal, answer=answer)


def label(call: Call, id: int | None) -> Any:
    if id is None:
        return None
    return _classes(call)[id] if _classes(call) else call.vocabulary.string(id)


def _classes(call: Call) -> list[str]:
    if call.host.head.predicts == "token":
        return []
    names = call.host.config.id2label
    return [str(names[k]) for k in sorted(names)]


def _positions(call: Call, ids: list[int], pos: Any) -> tuple[list[int], bool]:
    predicts = call.host.head.predicts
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
    return [position(plain(p), len(ids)) for p in given], many


def place(call: Call, row: Row, pos: Any) -> int:
    """For a method that needs no head: -1 is wherever the model predicts."""
    return call.prediction(row.shown) if pos == -1 else position(pos, len(row.shown))


def _tokens(
    call: Call, what: str, value: Any, row: Row, positions: list[int]
) -> Sequence[int | None]:
    count = len(positions)
    if value is None:
        return [None] * count
    values = [plain(item) for item in value] if isinstance(value, list | tuple) else [value] * count
    if count == 1 < len(values):
        raise _several(
            call, f"The {what}", [_token(call, what, v, row, positions[0]) for v in values]
        )
    if len(values) != count:
        raise AltiError(
            f"There are {len(values)} {what}s for {count} position(s). Give one for each."
        )
    return [_token(call, what, v, row, pos) for v, pos in zip(values, positions, strict=True)]


def _in_place(call: Call, text: str, row: Row, pos: int) -> list[int]:
    """A decoder's answer follows the token at `pos`, and an encoder's stands for it."""
    vocabulary, ids = call.vocabulary, row.shown
    if call.host.kind != "encoder":
        return vocabulary.token_after(ids[: pos + 1], text)
    mask_id = vocabulary.special_id("mask")
    if ids[pos] != mask_id or len(row.before_masks) != ids.count(mask_id):
        return vocabulary.token_after("", text)
    before = row.before_masks[ids[:pos].count(mask_id)]
    space = " " * (before.endswith(" ") and not text.startswith(" "))
    return (
        vocabulary.token_after(before.rstrip(" ") or ".", space + text)
        if before
        else vocabulary.token_after("", text)
    )


def _token(call: Call, what: str, value: Any, row: Row, pos: int) -> int:
    classes, vocabulary = _classes(call), call.vocabulary
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int:
        size = len(classes) or call.host.setting("d_vocab_out", vocabulary.conventions.d_vocab)
        if not 0 <= value < size:
            place = "classes" if classes else "vocabulary"
            raise AltiError(f"The {what} {value} is outside the {place}. Use 0 to {size - 1}.")
        return value
    if not isinstance(value, str):
        raise AltiError(f"The {what} must be a string or an id, not {value!r}.")
    if classes:
        value = value if value in classes else value.strip()
        if value not in classes:
            raise AltiError(f"The {what} {value!r} is not a class. Use one of {classes}.")
        return classes.index(value)

    inputs.check_text(value, f"The {what}")
    ids = _in_place(call, value, row, pos)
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
