"""Clean prompts with their corrupted twins, as `al.compare` and circuits take them."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import AltiError
from ..results.grouping import Grouping
from ..text import inputs
from ..text.positions import Row
from ..text.tokens import Tokens
from . import metrics, questions
from .questions import Question
from .request import Request

_CANDIDATES = 16


def ask(
    request: Request,
    clean: Any,
    corrupted: Any,
    answer_tokens: Any,
    incorrect_tokens: Any,
    *,
    pos: Any,
    direction: Any,
    metric: Any,
    at: str | None,
    prepend_bos: bool | None,
    attention_mask: Any,
) -> tuple[Request, list[Question], list[Row]]:
    """Give each clean row's question, and its corrupted twin. The arguments are `al.circuit`'s."""
    answers = questions.answers(answer_tokens, incorrect_tokens, pos)
    rows, _ = request.encode(clean, prepend_bos, attention_mask, what="clean input")
    _refuse_pictures(rows)
    twins = rows
    if corrupted is not None:
        twins, _ = request.encode(corrupted, prepend_bos, attention_mask, what="corrupted input")
        _refuse_pictures(twins)
        _check_twins(rows, twins)
    request, metric = metrics.resolve(request, direction, metric, at, len(rows))
    given = answers | {"metric": metric}
    asked = [questions.ask(request, **line) for line in questions.per_row(rows, False, **given)]
    if any(question.many or question.wholes or question.second for question in asked):
        raise AltiError("Each prompt must be one text, with one position to explain. Give pos=.")
    if len({question.goal.incorrect is None for question in asked}) > 1:
        raise AltiError("Give an incorrect answer for every prompt, or for none.")
    return request, asked, twins


def other_rows(asked: Sequence[Question]) -> list[Row]:
    """Draw another row of the data set to stand in for each row's counterfactual.

    It has the same length and another answer where some row has. Otherwise its end takes the place
    of the row's own.
    """
    draw, by_length, twins = random.Random(0), defaultdict(list), []
    for question in asked:
        by_length[len(question.row.ids)].append(question)
    for question in asked:
        ids = question.row.ids
        pools = by_length[len(ids)], asked
        drawn = [one for pool in pools for one in draw.sample(pool, min(len(pool), _CANDIDATES))]
        others = [one for one in drawn if one.row.ids != ids]
        if not others:
            raise AltiError(
                "Without corrupted prompts, other rows stand in for them, and there is none. Give "
                "several prompts, or corrupted ones."
            )
        other = next(
            (one for one in others if one.goal != replace(question.goal, pos=one.goal.pos)),
            others[0],
        )
        shared = min(len(ids), len(other.row.ids)) - (len(ids) != len(other.row.ids))
        mixed = ids[: len(ids) - shared] + other.row.ids[len(other.row.ids) - shared :]
        twins.append(replace(question.row, ids=mixed))
    return twins


def _check_twins(rows: list[Row], twins: list[Row]) -> None:
    if len(rows) != len(twins):
        raise AltiError(
            f"There are {len(rows)} clean prompts and {len(twins)} corrupted. Give one each."
        )
    for k, (row, twin) in enumerate(zip(rows, twins, strict=True)):
        if len(row.ids) != len(twin.ids):
            raise AltiError(
                f"Row {k} has {len(row.ids)} tokens when clean and {len(twin.ids)} when corrupted. "
                "Patching goes by position: swap words of equal length."
            )
    if all(row.ids == twin.ids for row, twin in zip(rows, twins, strict=True)):
        raise AltiError("The corrupted input equals the clean one. Change its evidence.")


def groups(request: Request, rows: list[Row], spans: Any, str_tokens: Any) -> list[Grouping]:
    """Group each row's tokens so that all rows line up: by position, or else by named spans."""
    each: list[Tokens] = [request.vocabulary.tokens_of(row) for row in rows]
    if str_tokens is not None:
        each = [*map(Tokens.labelled, each, inputs.labels(str_tokens, len(rows)))]
    if spans is None and len({*map(len, each)}) == 1:
        return [Grouping(tokens, list(range(len(tokens)))) for tokens in each]
    given = [line["spans"] for line in questions.per_row(rows, False, spans=spans or {})]
    if not all(isinstance(one, Mapping) and one.keys() == given[0].keys() for one in given):
        raise AltiError('Every row needs the same names as its spans: {"IO": "Mary", "S": 3}.')
    found = []
    for tokens, one in zip(each, given, strict=True):
        merged = Grouping.by(tokens, one)
        by_name = Grouping.by_name(merged.tokens, [*map(str, given[0])])
        found.append(Grouping(by_name.tokens, [by_name.of[k] for k in merged.of]))
    return found


def _refuse_pictures(rows: list[Row]) -> None:
    if any(row.sight for row in rows):
        raise AltiError(
            "Two runs are paired by their token ids, which do not tell pictures apart. Use "
            "alti_logit or attribute on each picture, and subtract the results."
        )
