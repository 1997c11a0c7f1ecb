"""Pair clean prompts with corrupted prompts, for `al.compare` and for circuits."""

import functools
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..errors import AltiError, option
from ..results.combining import common_tokens
from ..results.grouping import Grouping
from ..results.objectives import objective_name
from ..text import inputs
from ..text.positions import ModelInputs, Padded, Row
from ..text.tokens import Tokens
from . import questions, readings
from .argument_types import Labels, Mask, NamedSpans
from .objective import ObjectiveArguments
from .questions import Question
from .request import Request

_FOR_ONE_PROMPT = "To explain one prompt without a corrupted one, use al.graph."
_LONGEST_ANSWER = 4  # In tokens, with a BOS.
_CANDIDATES = 16  # The rows drawn from each pool when another row stands in for a corrupted one.


@dataclass(frozen=True)
class Pair:
    """A clean prompt's question, the corrupted prompt, and the groups that tokens are summed in."""

    question: Question
    corrupted: Row
    groups: Grouping

    def runs(self, patching: object = None) -> list["Pair"]:
        """Return the pairs whose scores add up to this one's: one for each of a long answer's runs.

        What the objective gains by denoising is what its negative loses by noising the reversed
        pair. So for that direction, the two rows change places and the objectives change sign.
        """
        pairs = []
        for run in self.question.runs:
            corrupted = self.corrupted.followed_by(run.row.ids[len(self.corrupted.ids) :])
            if patching == "denoising":
                objectives = [replace(term, sign=-term.sign) for term in run.objectives]
                run, corrupted = replace(run, row=corrupted, objectives=objectives), run.row
            pairs.append(Pair(run, corrupted, self.groups))
        return pairs

    def by_group(self, scores: Float[Tensor, "*any src"]) -> Float[Tensor, "*any group"]:
        """Sum the prompt's tokens by group. The tokens of a forced answer are left out."""
        return self.groups.add(scores[..., : self.question.length])


@dataclass(frozen=True)
class PairBatch:
    """A batch of pairs, with the padded model inputs of its clean and its corrupted run."""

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

    @functools.cached_property
    def token_groups(self) -> Int[Tensor, "batch src"]:
        """The index of each token's group, or -1 for padding and for a forced answer."""
        padded = self.clean[self.request.last]
        groups = torch.full(padded.ids.shape, -1, device="cpu")
        for b, pair in enumerate(self.pairs):
            columns = padded.mask[b].nonzero()[: len(pair.groups.of), 0]
            groups[b, columns] = groups.new_tensor(pair.groups.of)
        return groups

    def secant(
        self, clean: readings.Activation, corrupted: readings.Activation
    ) -> readings.Reading:
        """Return each pair's gap, and a direction that reads it from the activations' change."""
        return readings.secant(self.request, clean, corrupted, self.asked)


def parse(
    request: Request,
    clean: inputs.Input,
    corrupted: inputs.Input | None,
    objective: ObjectiveArguments,
    *,
    prepend_bos: bool | None,
    attention_mask: Mask | None,
    spans: NamedSpans | None = None,
    str_tokens: Labels | None = None,
) -> tuple[Request, list[Pair]]:
    """Return the request with its `place` set, and a pair for each clean prompt.

    Without `corrupted`, each pair holds its clean row twice.
    """
    rows, _ = request.encode(clean, prepend_bos, attention_mask, what="clean input")
    _refuse_images(rows)
    corrupted_rows = rows
    if corrupted is not None:
        corrupted_rows, _ = request.encode(
            corrupted, prepend_bos, attention_mask, what="corrupted input"
        )
        _refuse_images(corrupted_rows)
        _refuse_answer_as_corrupted(rows, corrupted_rows, objective)
        _check_corrupted(rows, corrupted_rows)
    request, parsed = objective.parse(request, rows, single=False)
    if any(question.many or question.predictions or question.second for question in parsed):
        raise AltiError(
            f"Each prompt must be one text, with one position to explain. Give {option('pos')}."
        )
    if len({question.first_objective.incorrect is None for question in parsed}) > 1:
        raise AltiError("Give an incorrect answer for every prompt, or for none.")
    groups = group_tokens(request, [question.row for question in parsed], spans, str_tokens)
    answered = readings.with_answers(request, parsed)
    return request, list(map(Pair, answered, corrupted_rows, groups))


def about(request: Request, pairs: Sequence[Pair]) -> dict[str, Any]:
    """Return the fields that every result made from these pairs has."""
    described = questions.describe(request, pairs[0].question)
    return request.about(pairs[0].question.row) | {
        "objective": objective_name(described["metric"], described["incorrect"] is not None),
        "at": described["at"],
        "_tokens": common_tokens([pair.groups.tokens for pair in pairs]),
    }


def named_inputs(request: Request, pair: Pair) -> dict[str, str | None]:
    """Return a pair's prompts as their user wrote them, and its answers, for a page's heading."""
    described = questions.describe(request, pair.question)
    fields = {"_answer": described["answer"], "_incorrect": described["incorrect"]}
    for name, row in (("_prompt", pair.question.row), ("_corrupted", pair.corrupted)):
        tokens = request.vocabulary.tokens_of(row)
        fields[name] = tokens.text(k for k in range(len(tokens)) if tokens.authors[k])
    return fields


def with_other_rows(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs with another clean row, drawn at random, as each one's corrupted prompt.

    A row with another answer is preferred, and then one of the same length. If the lengths differ,
    the end of the other row replaces the end of the clean row.
    """
    all_questions = [pair.question for pair in pairs]
    by_length = defaultdict(list)
    for question in all_questions:
        by_length[len(question.row.ids)].append(question)

    generator, new_pairs = random.Random(0), []
    for pair in pairs:
        question = pair.question
        ids = question.row.ids
        drawn = []
        for pool in (by_length[len(ids)], all_questions):
            drawn += generator.sample(pool, min(len(pool), _CANDIDATES))
        others = [other for other in drawn if other.row.ids != ids]
        if not others:
            raise AltiError(
                "Without corrupted prompts, other rows stand in for them, and there is none. Give "
                f"several prompts, or corrupted ones. {_FOR_ONE_PROMPT}"
            )
        with_other_answer = (other for other in others if not _has_same_answer(other, question))
        other_ids = next(with_other_answer, others[0]).row.ids
        n_replaced = min(len(ids), len(other_ids))
        if len(ids) != len(other_ids):
            n_replaced -= 1  # Neither row's first token, often a BOS, is moved or replaced.
        mixed = ids[: len(ids) - n_replaced] + other_ids[len(other_ids) - n_replaced :]
        new_pairs.append(replace(pair, corrupted=replace(question.row, ids=mixed)))
    return new_pairs


def _has_same_answer(first: Question, second: Question) -> bool:
    """Tell whether two questions have the same objective, at whatever position."""
    moved = replace(second.first_objective, pos=first.first_objective.pos)
    return first.first_objective == moved and first.long_answer == second.long_answer


def _refuse_answer_as_corrupted(
    rows: list[Row], corrupted_rows: list[Row], objective: ObjectiveArguments
) -> None:
    """Explain the mistake of passing an answer in the place of the corrupted prompt."""
    longest = max(len(row.ids) for row in corrupted_rows)
    is_short = longest <= _LONGEST_ANSWER and all(longest < len(row.ids) - 1 for row in rows)
    if is_short and objective.incorrect_tokens is None:
        raise AltiError(
            "The corrupted prompt is missing: the argument after the prompt looks like an answer. "
            "Give the prompt, then a prompt of the same length with its evidence changed, and then "
            f"the answer. {_FOR_ONE_PROMPT}"
        )


def _check_corrupted(rows: list[Row], corrupted_rows: list[Row]) -> None:
    """Refuse corrupted rows that do not pair off with the clean rows, or that equal them."""
    if len(rows) != len(corrupted_rows):
        raise AltiError(
            f"There are {len(rows)} clean prompts and {len(corrupted_rows)} corrupted. "
            "Give one each."
        )
    for k, (row, corrupted) in enumerate(zip(rows, corrupted_rows, strict=True)):
        if len(row.ids) != len(corrupted.ids):
            raise AltiError(
                f"Row {k} has {len(row.ids)} tokens when clean and {len(corrupted.ids)} when "
                "corrupted. Patching goes by position: swap words of equal length."
            )
    if all(row.ids == corrupted.ids for row, corrupted in zip(rows, corrupted_rows, strict=True)):
        raise AltiError("The corrupted input equals the clean one. Change its evidence.")


def group_tokens(
    request: Request, rows: list[Row], spans: NamedSpans | None, str_tokens: Labels | None
) -> list[Grouping]:
    """Group each row's tokens so that all rows line up: by position, or else by named spans."""
    row_tokens = [request.vocabulary.tokens_of(row) for row in rows]
    if str_tokens is not None:
        row_tokens = list(map(Tokens.labelled, row_tokens, inputs.labels(str_tokens, len(rows))))
    if spans is None and len({len(tokens) for tokens in row_tokens}) == 1:
        return [Grouping(tokens, list(range(len(tokens)))) for tokens in row_tokens]

    row_arguments = questions.per_row(rows, False, spans=spans or {})
    row_spans = [arguments["spans"] for arguments in row_arguments]
    for named in row_spans:
        if not isinstance(named, Mapping) or named.keys() != row_spans[0].keys():
            raise AltiError('Every row needs the same names as its spans: {"IO": "Mary", "S": 3}.')
    names = [str(name) for name in row_spans[0]]
    groupings = []
    for tokens, named in zip(row_tokens, row_spans, strict=True):
        merged = Grouping.by(tokens, named)
        by_name = Grouping.by_name(merged.tokens, names)
        groupings.append(Grouping(by_name.tokens, [by_name.of[k] for k in merged.of]))
    return groupings


def _refuse_images(rows: list[Row]) -> None:
    if any(row.sight for row in rows):
        raise AltiError(
            "Two runs are paired by their token ids, which do not tell images apart. Use "
            "alti_logit or attribute on each image, and subtract the results."
        )
