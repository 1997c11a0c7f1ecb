"""Clean prompts with their corrupted twins, as `al.compare` and circuits take them."""

import functools
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..results.combining import common_tokens
from ..results.grouping import Grouping
from ..results.objectives import objective_name
from ..text import inputs
from ..text.positions import ModelInputs, Padded, Row
from ..text.tokens import Tokens
from . import questions, readings
from .objective import ObjectiveArguments
from .questions import Question
from .request import Request

_CANDIDATES = 16


@dataclass(frozen=True)
class Pair:
    """A clean prompt's question, its corrupted twin, and the groups of its tokens."""

    question: Question
    corrupted: Row
    groups: Grouping

    def runs(self, patching: object = None) -> list["Pair"]:
        """Return the pairs whose scores add up to this one's: one for each of a long answer's runs.

        What the objective gains by denoising is what its negative loses by noising the reversed
        pair. So for that direction, the two rows change places and the goals change sign.
        """
        pairs = []
        for run in self.question.runs:
            corrupted = self.corrupted.followed_by(run.row.ids[len(self.corrupted.ids) :])
            if patching == "denoising":
                objectives = [replace(goal, sign=-goal.sign) for goal in run.objectives]
                run, corrupted = replace(run, row=corrupted, objectives=objectives), run.row
            pairs.append(Pair(run, corrupted, self.groups))
        return pairs

    def by_group(self, scores: Float[Tensor, "*any src"]) -> Float[Tensor, "*any group"]:
        """Sum the prompt's tokens by group. The tokens of a forced answer are left out."""
        return self.groups.add(scores[..., : self.question.length])


@dataclass(frozen=True)
class PairBatch:
    """Some pairs, as the model's inputs."""

    request: Request
    pairs: Sequence[Pair]

    @functools.cached_property
    def asked(self) -> list[Question]:
        return [pair.question for pair in self.pairs]

    @functools.cached_property
    def clean(self) -> ModelInputs:
        return {self.request.last: Padded.of([question.row for question in self.asked])}

    @functools.cached_property
    def corrupted(self) -> ModelInputs:
        return {self.request.last: Padded.of([pair.corrupted for pair in self.pairs])}

    def secant(
        self, clean: readings.Activation, corrupted: readings.Activation
    ) -> readings.Reading:
        return readings.secant(self.request, clean, corrupted, self.asked)


def parse(
    request: Request,
    clean: Any,
    corrupted: Any,
    objective: ObjectiveArguments,
    *,
    prepend_bos: bool | None,
    attention_mask: Any,
    spans: Any = None,
    str_tokens: Any = None,
) -> tuple[Request, list[Pair]]:
    """Return the request with its place, and the pairs. Without `corrupted`, a twin is its row."""
    rows, _ = request.encode(clean, prepend_bos, attention_mask, what="clean input")
    _refuse_pictures(rows)
    twins = rows
    if corrupted is not None:
        twins, _ = request.encode(corrupted, prepend_bos, attention_mask, what="corrupted input")
        _refuse_pictures(twins)
        _check_twins(rows, twins)
    request, asked = objective.parse(request, rows, single=False)
    if any(question.many or question.predictions or question.second for question in asked):
        raise AltiError("Each prompt must be one text, with one position to explain. Give pos=.")
    if len({question.goal.incorrect is None for question in asked}) > 1:
        raise AltiError("Give an incorrect answer for every prompt, or for none.")
    groups = _groups(request, [question.row for question in asked], spans, str_tokens)
    return request, [*map(Pair, readings.with_answers(request, asked), twins, groups)]


def about(request: Request, pairs: Sequence[Pair]) -> dict[str, Any]:
    """Return the fields that every result of some pairs has."""
    described = questions.describe(request, pairs[0].question)
    return request.about(pairs[0].question.row) | {
        "objective": objective_name(described["metric"], described["incorrect"] is not None),
        "at": described["at"],
        "_tokens": common_tokens([pair.groups.tokens for pair in pairs]),
    }


def with_other_rows(pairs: Sequence[Pair]) -> list[Pair]:
    """Draw another row of the data set to stand in for each row's counterfactual.

    It has the same length and another answer where some row has. Otherwise its end takes the place
    of the row's own.
    """
    asked = [pair.question for pair in pairs]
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
            (one for one in others if not _has_same_answer(one, question)),
            others[0],
        )
        shared = min(len(ids), len(other.row.ids)) - (len(ids) != len(other.row.ids))
        mixed = ids[: len(ids) - shared] + other.row.ids[len(other.row.ids) - shared :]
        twins.append(replace(question.row, ids=mixed))
    return [replace(pair, corrupted=twin) for pair, twin in zip(pairs, twins, strict=True)]


def _has_same_answer(one: Question, other: Question) -> bool:
    return (one.goal, one.long_answer) == (replace(other.goal, pos=one.goal.pos), other.long_answer)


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


def _groups(request: Request, rows: list[Row], spans: Any, str_tokens: Any) -> list[Grouping]:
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
