"""Which logits `al.alti_logit` was asked for: positions, answers and contrasts, checked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..errors import AltiError
from ..host.structure.tasks import LANGUAGE_MODELLING
from ..text import inputs, targets
from ..text.inputs import plain
from ..text.positions import Row, position
from ..trace import Metric
from . import task_heads
from .request import Example, Request

# One id; or several, which stand for their mean logit.
Answer = int | frozenset[int] | None


@dataclass(frozen=True)
class Objective:
    """One logit, or the difference of two, or a metric. With neither, the top prediction."""

    pos: int
    answer: Answer = None
    incorrect: Answer = None
    metric: Metric | Literal["logprob"] | None = None
    competes: bool = True  # Whether the outputs share a softmax, and do not each have a sigmoid.
    sign: int = 1  # -1 subtracts it.

    @property
    def is_open(self) -> bool:
        return self.answer is None and not callable(self.metric)

    @property
    def terms(self) -> dict[int, float]:
        """The weight of each logit."""
        weights: Counter[int] = Counter()
        for answer, sign in ((self.answer, 1), (self.incorrect, -1)):
            ids = answer if isinstance(answer, frozenset) else [] if answer is None else [answer]
            weights.update({id: sign / len(ids) for id in ids})
        return {id: self.sign * weight for id, weight in weights.items()}

    def __call__(self, activation: Float[Tensor, " width"]) -> Float[Tensor, ""]:
        if callable(self.metric):
            return self.metric(activation) if self.sign > 0 else -self.metric(activation)
        values = activation
        if self.metric:
            values = activation.log_softmax(-1) if self.competes else logsigmoid(activation)
        return (values[list(self.terms)] * values.new_tensor(list(self.terms.values()))).sum()


@dataclass(frozen=True)
class LongAnswer:
    """The ids of an answer and of its contrast, where either has several tokens."""

    answer: tuple[int, ...]
    incorrect: tuple[int, ...] | None


@dataclass(frozen=True)
class Question:
    """One input, and what to explain for it. Its goals add up, unless `many` keeps them apart."""

    row: Row  # the last stack's input
    objectives: Sequence[Objective]
    source: Row | None = None  # an encoder-decoder's other input
    many: bool = False  # whether the user gets a batch over the goals, even of one
    # Where runs of the goals add up to what the model predicts.
    predictions: tuple[task_heads.Prediction, ...] = ()
    second: "Question | None" = None  # the other half of a similarity
    # With this, the one goal has only the answers' first tokens, and `runs` has the objective.
    long_answer: LongAnswer | None = None
    forced: int = 0  # In one of those runs: how many of the row's last tokens are the answer's.
    # In one of those runs: whether its log-probability stands in a contrast that has no metric.
    is_one_side_of_contrast: bool = False

    @property
    def goal(self) -> Objective:
        return self.objectives[0]

    @property
    def length(self) -> int:
        """How many tokens the user's input has, with an encoder-decoder's source."""
        return sum(len(row.shown) for row in (self.source, self.row) if row) - self.forced

    @property
    def runs(self) -> tuple["Question", ...]:
        """The questions, one for each pass of the model, whose values add up to this one's.

        A long answer is forced token by token. With a contrast, the objective is the answer's
        log-probability minus the incorrect one's. A lone answer is the sum over its tokens.
        """
        if self.long_answer is None:
            return (self,)
        if self.long_answer.incorrect is None:
            return (self._forcing(self.long_answer.answer, self.goal),)
        goal = replace(self.goal, metric="logprob", incorrect=None)
        return (
            self._forcing(self.long_answer.answer, goal),
            self._forcing(self.long_answer.incorrect, replace(goal, sign=-1)),
        )

    def _forcing(self, ids: tuple[int, ...], like: Objective) -> "Question":
        return Question(
            self.row.followed_by(ids[:-1]),
            [replace(like, pos=pos, answer=id) for pos, id in enumerate(ids, like.pos)],
            self.source,
            forced=len(ids) - 1,
            is_one_side_of_contrast=like.metric != self.goal.metric,
        )

    def value(self, activation: Float[Tensor, "query width"]) -> Float[Tensor, ""]:
        """Return the sum of its goals, each on its own row of the activation."""
        return torch.stack([*map(Objective.__call__, self.objectives, activation)]).sum()

    def example(self, request: Request) -> Example:
        return (
            {"encoder": self.source, "decoder": self.row}
            if self.source
            else {request.last: self.row}
        )


def per_row(rows: Sequence[Row], single: bool, **arguments: Any) -> list[dict[str, Any]]:
    """Give each row its own arguments.

    For a batch, a list has one entry for each row; anything else serves every row.
    """
    lines: list[dict[str, Any]] = [{"row": row} for row in rows]
    for name, value in arguments.items():
        value = plain(value)
        is_list = isinstance(value, list | tuple)
        # A batch of one, such as `to_tokens` gives, takes what a single input takes.
        for_all = single or not is_list or (len(rows) == 1 and len(value) != 1)
        values = [value] * len(rows) if for_all else value
        if len(values) != len(rows):
            raise AltiError(
                f"{name} has {len(value)} entries for {len(rows)} inputs. Give one for each, or "
                "one for all."
            )
        for line, item in zip(lines, values, strict=True):
            line[name] = plain(item)
    return lines


def answers(answer_tokens: Any, incorrect_tokens: Any, pos: Any) -> dict[str, Any]:
    """Arrange the answers for `per_row`. `[batch, 2]` is TransformerLens's way to give both."""
    pairs = plain(answer_tokens)
    pairs = [plain(pair) for pair in pairs] if isinstance(pairs, list | tuple) else []
    places = plain(pos) if isinstance(plain(pos), list | tuple) else [pos]
    one_position = len(places) in (1, len(pairs)) and all(type(plain(p)) is int for p in places)
    if (
        pairs
        and incorrect_tokens is None
        and one_position
        and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)
    ):
        answer_tokens, incorrect_tokens = map(list, zip(*pairs, strict=True))
    return {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens, "pos": pos}


def ask(
    request: Request,
    row: Row,
    answer_tokens: Any = None,
    incorrect_tokens: Any = None,
    pos: Any = -1,
    target: Any = None,
    prefix: Any = None,
    metric: Any = None,
    language: str | None = None,
) -> Question:
    host, vocabulary = request.host, request.vocabulary
    translates = host.kind == "encoder-decoder"
    if not translates and (prefix is not None or language is not None):
        raise AltiError("prefix= and target_language= are for encoder-decoders. Leave them out.")

    if callable(metric) and not (answer_tokens is None and incorrect_tokens is None):
        raise AltiError("metric= and direction= say what is explained. Give them without answers.")
    if not host.task.has_vocabulary and not _is_inside(request):
        if target is not None or prefix is not None:
            raise AltiError("This model generates no target. Give a class as the answer, or none.")
        if whole := _of_task(request, row, answer_tokens, incorrect_tokens, pos, metric):
            return whole
        row = replace(row, reply=None)
    # A chat's last reply is the target, unless the question is about what follows it.
    if (
        row.reply
        and all(x is None for x in (answer_tokens, target))
        and pos == -1
        and not callable(metric)
    ):
        row, target = row.without_reply()
    if incorrect_tokens is None and pos == -1 and _is_two_ids(answer_tokens):
        raise AltiError(
            f"The answer {list(answer_tokens)} could be an answer with its incorrect one, or one "
            "answer of two tokens. Give the first as two arguments, or the second as text."
        )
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
        answer_tokens, pos = None if callable(metric) else forced.ids, range(-len(forced.ids), 0)
    elif translates and host.task.reads_whole_text:
        last = Row([*targets.opening(vocabulary, None)[:1], *row.ids[:-1]])
    elif translates:
        last = Row(targets.with_prefix(vocabulary, prefix, language, "The prefix"))
    else:
        last = row

    positions, many = _positions(request, last.shown, pos)
    answers = _tokens(request, "answer", answer_tokens, last, positions)
    contrasts = _tokens(request, "incorrect answer", incorrect_tokens, last, positions)
    if metric == "logprob" and host.setting("problem_type") == "regression":
        raise AltiError(
            "This model predicts a number, which has no probability. Leave metric= out."
        )
    source = row if translates else None
    if any(isinstance(one, tuple) for one in (*answers, *contrasts)):
        long = _long_answer(request, last, positions, answers[0], contrasts[0])
        first_incorrect = long.incorrect[0] if long.incorrect else None
        goal = Objective(positions[0], long.answer[0], first_incorrect, metric, request.competes)
        return Question(last, [goal], source, long_answer=long)
    lines = zip(positions, answers, contrasts, strict=True)
    objectives = [answered(request, Objective(*line, metric, request.competes)) for line in lines]
    return Question(last, objectives, source, many)


def _long_answer(
    request: Request, row: Row, positions: list[int], answer: Any, incorrect: Any
) -> LongAnswer:
    """Check an answer and its contrast, of which at least one has several tokens."""
    if positions != [len(row.shown) - 1]:
        raise AltiError(
            "An answer of several tokens follows the whole input, so it needs the one last "
            "position. Cut the input where the answer starts, and leave pos= and target= out."
        )
    if answer is None or isinstance(answer, frozenset) or isinstance(incorrect, frozenset):
        raise AltiError(
            "An answer of several tokens can be set only against one other answer, not against a "
            "set or the top prediction. Give both answers as text."
        )
    if request.cache is not None:
        raise AltiError(
            "An answer of several tokens is forced in passes that the cache does not hold. Leave "
            "cache= out."
        )
    answer, incorrect = ((one,) if isinstance(one, int) else one for one in (answer, incorrect))
    if answer == incorrect:
        raise AltiError(
            f"The answer and the incorrect answer are the same tokens, {label(request, answer)!r}, "
            "so their difference is zero. Change one, or leave the incorrect one out."
        )
    for ids in filter(None, (answer, incorrect)):
        inputs.check(request.vocabulary, [*row.ids, *ids[:-1]], "The input with its answer")
    return LongAnswer(answer, incorrect)


def _is_two_ids(answer: Any) -> bool:
    return isinstance(answer, list | tuple) and [type(plain(id)) for id in answer] == [int, int]


def _is_inside(request: Request) -> bool:
    return request.place is not None and request.place.site is not None and not request.place.lens


def _predictions(request: Request, row: Row, answer: str | None) -> list[task_heads.Prediction]:
    if request.host.task.extracts:
        return [task_heads.span(request, row, answer)]
    return task_heads.entities(request, row, _classes(request))


def _of_task(
    request: Request, row: Row, answer: Any, incorrect: Any, pos: Any, metric: Any
) -> Question | None:
    """Give what the head predicts, where that is not one logit at a known position."""
    task, is_blank = request.host.task, answer is None and incorrect is None
    if request.place and request.place.lens and (request.host.pools(request.place) or task.embeds):
        raise AltiError("This model's head reads a pooled text, not one place. Give direction=.")
    if task.embeds and not (callable(metric) and not row.halves):
        if not is_blank or metric or pos != -1:
            raise AltiError(
                "An embedder has no answers or positions. Give a pair of texts for their "
                "similarity, or one text and perhaps direction=."
            )
        rows = row.halves or (row,)
        first, *second = (
            Question(half, [Objective(request.prediction(half.shown), metric=own)])
            for half, own in zip(rows, task_heads.of_vectors(request, rows), strict=True)
        )
        return replace(first, second=next(iter(second), None))
    if not task.picks_positions or pos != -1:
        return None
    is_quoted = task.extracts and isinstance(answer, str) and incorrect is None
    if callable(metric) or not (is_blank or is_quoted):
        raise AltiError(
            f"This model has the classes {_classes(request)} at every token. Say which token with "
            "pos=, or give no answer to explain what it predicts."
        )
    if metric and task.extracts:
        raise AltiError("A span's probability is over positions, not classes. Leave metric= out.")
    predictions = _predictions(request, row, answer)
    objectives = [Objective(*pick, None, metric) for whole in predictions for pick in whole.picks]
    return Question(row, objectives, many=not task.extracts, predictions=tuple(predictions))


def answered(request: Request, goal: Objective, top: int | None = None) -> Objective:
    """Give a goal the top prediction as its answer, where it has none."""
    answer = top if goal.is_open else goal.answer
    if answer is not None and answer == goal.incorrect:
        raise AltiError(
            f"The answer and the incorrect answer are the same token, {label(request, answer)!r}, "
            "so their difference is zero. Change one, or leave the incorrect one out."
        )
    return replace(goal, answer=answer)


def label(request: Request, id: Answer | tuple[int, ...]) -> Any:
    if id is None:
        return None
    if isinstance(id, tuple):
        return "".join(request.vocabulary.tokens(id).pieces)
    if isinstance(id, frozenset):
        shown = ",".join(label(request, k) for k in sorted(id)[:4])
        return f"{{{shown},…}}" if len(id) > 4 else f"{{{shown}}}"
    return _classes(request)[id] if _classes(request) else request.vocabulary.string(id)


def describe(request: Request, question: Question, goal: Objective | None = None) -> dict[str, Any]:
    """Return the fields of a result that say what was explained: by default the first goal."""
    goal = goal or question.goal
    named = question.long_answer or goal
    answer = label(request, named.answer)
    if callable(goal.metric):
        answer = getattr(goal.metric, "__name__", "metric").strip("<>").replace("lambda", "metric")
    return {
        "answer": answer,
        "answer_id": named.answer if isinstance(named.answer, int) else None,
        "incorrect": label(request, named.incorrect),
        "incorrect_id": named.incorrect if isinstance(named.incorrect, int) else None,
        "at": request.place and request.place.name,
        "metric": "function" if callable(goal.metric) else goal.metric,
    }


def _classes(request: Request) -> list[str]:
    if not request.host.task.has_classes:
        return task_heads.SPAN if request.host.task.extracts else []
    names = request.host.config.id2label
    if list(names.values()) == ["LABEL_0"]:
        return ["score"]
    return [str(names[k]) for k in sorted(names)]


def _positions(request: Request, ids: list[int], pos: Any) -> tuple[list[int], bool]:
    is_inside = _is_inside(request)
    if is_inside and pos == -1:
        return [request.prediction(ids)], False
    task = LANGUAGE_MODELLING if is_inside else request.host.head.task
    if task.reads_whole_text:
        if pos not in (read := request.prediction(ids), -1):
            raise AltiError("This model predicts for the whole text. Leave pos out.")
        return [read], False
    if request.host.kind == "encoder" and pos == -1:
        mask_id = request.vocabulary.special_id("mask")
        masks = [k for k, id in enumerate(ids) if id == mask_id]
        if len(masks) != 1 or not task.has_vocabulary:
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


def place(request: Request, row: Row, pos: Any) -> int:
    """Find the position for a method that needs no head. -1 is where the model first predicts."""
    if pos != -1:
        return position(pos, len(row.shown))
    if request.host.task.picks_positions and not _is_inside(request) and not request.as_given:
        return _predictions(request, row, None)[0].picks[0][0]
    return request.prediction(row.shown)


def _tokens(
    request: Request, what: str, value: Any, row: Row, positions: list[int]
) -> Sequence[Any]:
    """Return each position's answer: an id, a set of ids, or a long answer's tuple of ids."""
    count = len(positions)
    if value is None:
        return [None] * count
    values = [plain(item) for item in value] if isinstance(value, list | tuple) else [value] * count
    if count == 1 < len(values):
        if not all(type(item) is int for item in values):
            raise AltiError(
                f"The {what} is a list of {len(values)} texts for one position. Join them into one "
                "text, or give a set for their mean logit."
            )
        return [_several(request, what, [_token(request, what, id, row, 0) for id in values])]
    if len(values) != count:
        raise AltiError(
            f"There are {len(values)} {what}s for {count} position(s). Give one for each."
        )
    return [_token(request, what, v, row, pos) for v, pos in zip(values, positions, strict=True)]


def _in_place(request: Request, text: str, row: Row, pos: int) -> list[int]:
    """Tokenise an answer in its context.

    A decoder's answer follows the token at `pos`, and an encoder's stands for it.
    """
    vocabulary, ids = request.vocabulary, row.shown
    if request.host.kind != "encoder":
        return vocabulary.token_after(ids[: pos + 1], text)
    mask_id = vocabulary.special_id("mask")
    if ids[pos] != mask_id or len(row.before_masks) != ids.count(mask_id):
        return vocabulary.token_after("", text)
    before = row.before_masks[ids[:pos].count(mask_id)]
    space = " " if before.endswith(" ") and not text.startswith(" ") else ""
    return (
        vocabulary.token_after(before.rstrip(" ") or ".", space + text)
        if before
        else vocabulary.token_after("", text)
    )


def _token(request: Request, what: str, value: Any, row: Row, pos: int) -> Any:
    classes, vocabulary = _classes(request), request.vocabulary
    if isinstance(value, set | frozenset):
        if not value:
            raise AltiError(f"The {what} is an empty set. Give it some tokens.")
        members = frozenset(_token(request, what, plain(item), row, pos) for item in value)
        for long in (member for member in members if isinstance(member, tuple)):
            name = f"{what} {label(request, long)!r}"
            raise _not_one_token(request, name, long, "a set stands for the mean of single logits")
        return members
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int:
        size = len(classes) or request.host.setting("d_vocab_out", vocabulary.conventions.d_vocab)
        if not 0 <= value < size:
            place = "classes" if classes else "vocabulary"
            raise AltiError(f"The {what} {value} is outside the {place}. Use 0 to {size - 1}.")
        return value
    if not isinstance(value, str):
        raise AltiError(f"The {what} must be a string or an id, not {value!r}.")
    if classes:
        value = "score" if classes == ["score"] and value == "LABEL_0" else value
        value = value if value in classes else value.strip()
        if value not in classes:
            raise AltiError(f"The {what} {value!r} is not a class. Use one of {classes}.")
        return classes.index(value)

    inputs.check_text(value, f"The {what}")
    ids = _in_place(request, value, row, pos)
    unknown = vocabulary.special_id("unk")
    is_unknown = unknown is not None and unknown in ids and vocabulary.string(unknown) not in value
    if not ids or is_unknown:
        raise AltiError(f"The {what} {value!r} is not in the vocabulary. Choose another word.")
    return _several(request, f"{what} {value!r}", ids) if len(ids) > 1 else ids[0]


def _several(request: Request, name: str, ids: list[int]) -> tuple[int, ...]:
    """Return the ids of a long answer, or refuse if the model cannot be made to say them."""
    if request.host.looks_ahead or not request.host.task.has_vocabulary:
        raise _not_one_token(request, name, ids, "this model predicts one at a time")
    return tuple(ids)


def _not_one_token(request: Request, name: str, ids: Sequence[int], why: str) -> AltiError:
    return AltiError(
        f"The {name} is {len(ids)} tokens, {[label(request, id) for id in ids]}, and {why}. Give "
        "one token. Most words need their leading space."
    )
