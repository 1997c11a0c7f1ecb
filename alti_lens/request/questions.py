"""Parse one row's answers and positions into a `Question`, which says what to explain."""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..errors import AltiError, advice, option
from ..host.structure.tasks import LANGUAGE_MODELLING
from ..text import inputs, targets
from ..text.inputs import plain
from ..text.positions import Row, position
from ..trace import Metric
from . import task_heads
from .argument_types import RowMetric
from .request import Example, Request

# One id, or a set of ids that stands for their mean logit.
Answer = int | frozenset[int] | None
# The same, or the ids of an answer that has several tokens.
ParsedAnswer = Answer | tuple[int, ...]


@dataclass(frozen=True)
class Objective:
    """The number to explain at one position: a logit, the difference of two, or a metric.

    With no answer and no function as its metric, it stands for the model's top prediction.
    """

    pos: int
    answer: Answer = None
    incorrect: Answer = None
    metric: Metric | Literal["logprob"] | None = None
    outputs_share_softmax: bool = (
        True  # Whether the outputs share a softmax, and do not each have a sigmoid.
    )
    sign: int = 1  # With -1, this objective is subtracted.

    @property
    def is_open(self) -> bool:
        """Whether the answer is still to be filled in with the model's top prediction."""
        return self.answer is None and not callable(self.metric)

    @property
    def terms(self) -> dict[int, float]:
        """The weight of each logit in this objective, by token or class id."""
        weights: Counter[int] = Counter()
        for answer, sign in ((self.answer, 1), (self.incorrect, -1)):
            if answer is None:
                continue
            ids = answer if isinstance(answer, frozenset) else [answer]
            weights.update({id: sign / len(ids) for id in ids})
        return {id: self.sign * weight for id, weight in weights.items()}

    def __call__(self, activation: Float[Tensor, " width"]) -> Float[Tensor, ""]:
        if callable(self.metric):
            value = self.metric(activation)
            return value if self.sign > 0 else -value
        values = activation
        if self.metric and self.outputs_share_softmax:
            values = activation.log_softmax(-1)
        elif self.metric:
            values = logsigmoid(activation)
        terms = self.terms
        return (values[list(terms)] * values.new_tensor(list(terms.values()))).sum()


@dataclass(frozen=True)
class LongAnswer:
    """The ids of an answer and of its contrast, where either has several tokens."""

    answer: tuple[int, ...]
    incorrect: tuple[int, ...] | None


@dataclass(frozen=True)
class Question:
    """One input, and what to explain for it. Its objectives add up, unless `many` is set."""

    row: Row  # The input of the model's last stack.
    objectives: Sequence[Objective]
    source: Row | None = None  # The encoder's input, in an encoder-decoder.
    many: bool = False  # Whether the user gets a `Batch` over the objectives, even if there is one.
    # Predictions made of several logits, such as a span's start and end.
    predictions: tuple[task_heads.Prediction, ...] = ()
    second: "Question | None" = None  # The other text of a similarity.
    # If this is set, `objectives` holds only the first tokens, and `runs` has the whole objective.
    long_answer: LongAnswer | None = None
    # The next two are set in a long answer's `runs`.
    forced: int = 0  # The number of tokens at the end of the row that belong to the answer.
    # Whether the run reads log-probabilities for a contrast, though the user named no metric.
    is_one_side_of_contrast: bool = False

    @property
    def first_objective(self) -> Objective:
        """The first objective, which is often the only one."""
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
            return (self._forcing(self.long_answer.answer, self.first_objective),)
        logprob = replace(self.first_objective, metric="logprob", incorrect=None)
        return (
            self._forcing(self.long_answer.answer, logprob),
            self._forcing(self.long_answer.incorrect, replace(logprob, sign=-1)),
        )

    def _forcing(self, ids: tuple[int, ...], like: Objective) -> "Question":
        """Return the run that forces these ids, with an objective like `like` for each of them."""
        return Question(
            self.row.followed_by(ids[:-1]),
            [replace(like, pos=pos, answer=id) for pos, id in enumerate(ids, like.pos)],
            self.source,
            forced=len(ids) - 1,
            is_one_side_of_contrast=like.metric != self.first_objective.metric,
        )

    def value(self, activation: Float[Tensor, "query width"]) -> Float[Tensor, ""]:
        """Return the sum of the objectives, each read from its own row of the activation."""
        return torch.stack([*map(Objective.__call__, self.objectives, activation)]).sum()

    def example(self, request: Request) -> Example:
        """Return the row that each of the model's stacks reads."""
        if self.source:
            return {"encoder": self.source, "decoder": self.row}
        return {request.last: self.row}


def per_row(rows: Sequence[Row], single: bool, **arguments: object) -> list[dict[str, Any]]:
    """Return a dict for each row, with the row under "row" and its value of each argument.

    In a batch, a list has one entry for each row. Any other value applies to every row.
    """
    by_row: list[dict[str, object]] = [{"row": row} for row in rows]
    for name, argument in arguments.items():
        value = plain(argument)
        is_list = isinstance(value, list | tuple)
        # A batch of one, such as `to_tokens` returns, takes what a single input takes.
        if single or not is_list or (len(rows) == 1 and len(value) != 1):
            value = [value] * len(rows)
        if len(value) != len(rows):
            raise AltiError(
                f"{name} has {len(value)} entries for {len(rows)} inputs. Give one for each, or "
                "one for all."
            )
        for row_arguments, item in zip(by_row, value, strict=True):
            row_arguments[name] = plain(item)
    return by_row


def answers(answer_tokens: object, incorrect_tokens: object, pos: object) -> dict[str, object]:
    """Return these arguments for `per_row`, with a `[batch, 2]` table split into its two columns.

    Such a table is TransformerLens's way to pass the answers and the incorrect answers.
    """
    table = plain(answer_tokens)
    if incorrect_tokens is None and _is_table_of_pairs(table, plain(pos)):
        answer_tokens = [plain(pair)[0] for pair in table]
        incorrect_tokens = [plain(pair)[1] for pair in table]
    return {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens, "pos": pos}


def _is_table_of_pairs(table: object, pos: object) -> bool:
    """Tell whether each row has two answers for one position, and not for two positions."""
    if not isinstance(table, list | tuple) or not table:
        return False
    positions = pos if isinstance(pos, list | tuple) else [pos]
    if len(positions) not in (1, len(table)) or not inputs.is_ids(positions):
        return False
    return all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in map(plain, table))


def parse_question(
    request: Request,
    row: Row,
    answer_tokens: object = None,
    incorrect_tokens: object = None,
    pos: object = -1,
    target: inputs.Input | None = None,
    prefix: inputs.Input | None = None,
    metric: RowMetric = None,
    language: str | None = None,
) -> Question:
    """Check one row's arguments, as `al.alti_logit` describes them, and return its question."""
    host = request.host
    is_encoder_decoder = host.kind == "encoder-decoder"
    if not is_encoder_decoder and (prefix is not None or language is not None):
        raise AltiError(
            f"{option('prefix')} and {option('target_language')} are for encoder-decoders. "
            "Leave them out."
        )
    if callable(metric) and not (answer_tokens is None and incorrect_tokens is None):
        raise AltiError("metric= and direction= say what is explained. Give them without answers.")
    if not host.task.has_vocabulary and not _reads_inside_model(request):
        if target is not None or prefix is not None:
            raise AltiError("This model generates no target. Give a class as the answer, or none.")
        question = _task_head_question(request, row, answer_tokens, incorrect_tokens, pos, metric)
        if question:
            return question
        row = replace(row, reply=None)

    # A chat's last reply is the target, unless the question is about what follows the reply.
    names_no_objective = answer_tokens is None and target is None and not callable(metric)
    if row.reply and names_no_objective and pos == -1:
        row, target = row.without_reply()
    if incorrect_tokens is None and pos == -1:
        _refuse_two_ids(answer_tokens)

    if target is None:
        last_row = _last_stack_input(request, row, prefix, language)
    else:
        if host.kind == "encoder":
            raise AltiError(
                "An encoder generates no target. Use one [MASK] a token, and "
                f"{advice('pos=[...]', '--pos')}."
            )
        if answer_tokens is not None or prefix is not None or pos != -1:
            raise AltiError(
                f"{option('target')} sets the answers and positions: give it without them."
            )
        last_row, target_ids = _with_target(request, row, target, language)
        pos = range(-len(target_ids), 0)
        if not callable(metric):
            answer_tokens = target_ids

    positions, many = _positions(request, last_row.shown, pos)
    correct = _parse_answers(request, "answer", answer_tokens, last_row, positions)
    incorrect = _parse_answers(request, "incorrect answer", incorrect_tokens, last_row, positions)
    if metric == "logprob" and host.setting("problem_type") == "regression":
        raise AltiError(
            "This model predicts a number, which has no probability. Leave metric= out."
        )
    source = row if is_encoder_decoder else None
    if any(isinstance(answer, tuple) for answer in (*correct, *incorrect)):
        long = _long_answer(request, last_row, positions, correct[0], incorrect[0])
        first_incorrect = long.incorrect[0] if long.incorrect else None
        first = Objective(
            positions[0], long.answer[0], first_incorrect, metric, request.outputs_share_softmax
        )
        return Question(last_row, [first], source, long_answer=long)
    objectives = []
    for index, answer, contrast in zip(positions, correct, incorrect, strict=True):
        assert not isinstance(answer, tuple)
        assert not isinstance(contrast, tuple)
        objective = Objective(index, answer, contrast, metric, request.outputs_share_softmax)
        objectives.append(answered(request, objective))
    return Question(last_row, objectives, source, many)


def _last_stack_input(
    request: Request, row: Row, prefix: inputs.Input | None, language: str | None
) -> Row:
    """Return the row that the last stack reads when there is no target."""
    if request.host.kind != "encoder-decoder":
        return row
    if request.host.task.reads_whole_text:  # A classifier's decoder reads the input, shifted right.
        return Row([*targets.opening(request.vocabulary, None)[:1], *row.ids[:-1]])
    return Row(targets.with_prefix(request.vocabulary, prefix, language, "The prefix"))


def _with_target(
    request: Request, row: Row, target: inputs.Input, language: str | None
) -> tuple[Row, list[int]]:
    """Return the row that the last stack reads when a target is forced, and the target's ids."""
    forced = targets.encode_target(request.vocabulary, row, target, language, "The target")
    if request.host.kind == "encoder-decoder":
        last_row = Row(forced.decoder_input)
    else:
        last_row = replace(row, ids=row.ids + forced.decoder_input)
    inputs.check(request.vocabulary, last_row.ids, "The input with its target")
    return last_row, forced.ids


def _long_answer(
    request: Request, row: Row, positions: list[int], answer: ParsedAnswer, incorrect: ParsedAnswer
) -> LongAnswer:
    """Check and return an answer and its contrast, of which one or both have several tokens."""
    if positions != [len(row.shown) - 1]:
        raise AltiError(
            "An answer of several tokens follows the whole input, so it needs the one last "
            f"position. Cut the input where the answer starts, and leave {option('pos')} and "
            f"{option('target')} out."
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
    answer_ids = _as_ids(answer)
    incorrect_ids = None if incorrect is None else _as_ids(incorrect)
    if answer_ids == incorrect_ids:
        raise AltiError(
            "The answer and the incorrect answer are the same tokens, "
            f"{label(request, answer_ids)!r}, so their difference is zero. Change one, or leave "
            "the incorrect one out."
        )
    for ids in filter(None, (answer_ids, incorrect_ids)):
        inputs.check(request.vocabulary, [*row.ids, *ids[:-1]], "The input with its answer")
    return LongAnswer(answer_ids, incorrect_ids)


def _as_ids(answer: int | tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(answer, int):
        return (answer,)
    return answer


def _refuse_two_ids(answer: object) -> None:
    if isinstance(answer, list | tuple) and len(answer) == 2 and inputs.is_ids(answer):
        raise AltiError(
            f"The answer {list(answer)} could be an answer with its incorrect one, or one "
            "answer of two tokens. Give the first as two arguments, or the second as text."
        )


def _reads_inside_model(request: Request) -> bool:
    """Tell whether the objective reads a hidden activation, without the model's head."""
    return request.place is not None and request.place.site is not None and not request.place.lens


def _predictions(request: Request, row: Row, answer: str | None) -> list[task_heads.Prediction]:
    """Return the answer span or the entities that the model predicts."""
    if request.host.task.extracts:
        return [task_heads.span(request, row, answer)]
    return task_heads.entities(request, row, _classes(request))


def _task_head_question(
    request: Request, row: Row, answer: object, incorrect: object, pos: object, metric: RowMetric
) -> Question | None:
    """Return the question about an embedding, an answer span or the predicted entities.

    Return None if the objective is an ordinary one, at a known position.
    """
    task = request.host.task
    has_no_answers = answer is None and incorrect is None
    if request.place and request.place.lens and (request.host.pools(request.place) or task.embeds):
        raise AltiError("This model's head reads a pooled text, not one place. Give direction=.")
    if task.embeds and (row.halves or not callable(metric)):
        if not has_no_answers or metric or pos != -1:
            raise AltiError(
                "An embedder has no answers or positions. Give a pair of texts for their "
                "similarity, or one text and perhaps direction=."
            )
        return _embedding_question(request, row)
    if not task.picks_positions or pos != -1:
        return None

    quote = None  # The text of an answer span that the user chose.
    if task.extracts and isinstance(answer, str) and incorrect is None:
        quote = answer
    if callable(metric) or (quote is None and not has_no_answers):
        raise AltiError(
            f"This model has the classes {_classes(request)} at every token. Say which token with "
            f"{option('pos')}, or give no answer to explain what it predicts."
        )
    if metric and task.extracts:
        raise AltiError("A span's probability is over positions, not classes. Leave metric= out.")
    predictions = _predictions(request, row, quote)
    objectives = []
    for prediction in predictions:
        objectives += [Objective(*pick, None, metric) for pick in prediction.picks]
    return Question(row, objectives, many=not task.extracts, predictions=tuple(predictions))


def _embedding_question(request: Request, row: Row) -> Question:
    """Return the question about one text's embedding, or about a pair's similarity."""
    rows = row.halves or (row,)
    by_text = []
    for text, metric in zip(rows, task_heads.of_vectors(request, rows), strict=True):
        by_text.append(Question(text, [Objective(request.prediction(text.shown), metric=metric)]))
    if len(by_text) == 1:
        return by_text[0]
    return replace(by_text[0], second=by_text[1])


def answered(request: Request, objective: Objective, top: int | None = None) -> Objective:
    """Return the objective with `top` as its answer if it has none. Refuse two equal answers."""
    answer = top if objective.is_open else objective.answer
    if answer is not None and answer == objective.incorrect:
        raise AltiError(
            f"The answer and the incorrect answer are the same token, {label(request, answer)!r}, "
            "so their difference is zero. Change one, or leave the incorrect one out."
        )
    return replace(objective, answer=answer)


def label(request: Request, answer: int | frozenset[int] | tuple[int, ...]) -> str:
    """Return an answer as text: a token, a class, several tokens, or the start of a set."""
    if isinstance(answer, tuple):
        return "".join(request.vocabulary.tokens(answer).pieces)
    if isinstance(answer, frozenset):
        members = [label(request, id) for id in sorted(answer)[:4]]
        if len(answer) > 4:
            members.append("…")
        return "{" + ",".join(members) + "}"
    classes = _classes(request)
    if classes:
        return classes[answer]
    return request.vocabulary.string(answer)


def describe(
    request: Request, question: Question, objective: Objective | None = None
) -> dict[str, Any]:
    """Return the fields of a result that say what was explained: by default the first objective."""
    objective = objective or question.first_objective
    named = question.long_answer or objective
    fields: dict[str, object] = {}
    for name, answer in (("answer", named.answer), ("incorrect", named.incorrect)):
        fields[name] = None if answer is None else label(request, answer)
        fields[f"{name}_id"] = answer if isinstance(answer, int) else None
    fields["at"] = None
    if request.place:
        fields["at"] = request.place.name
    fields["metric"] = objective.metric
    if callable(objective.metric):
        function_name = getattr(objective.metric, "__name__", "metric")
        fields["answer"] = function_name.strip("<>").replace("lambda", "metric")
        fields["metric"] = "function"
    return fields


def _classes(request: Request) -> list[str]:
    """Return the names of the head's classes, or an empty list if it has none."""
    task = request.host.task
    if task.extracts and not task.has_classes:
        return task_heads.SPAN
    if not task.has_classes:
        return []
    names = request.host.config.id2label
    if list(names.values()) == ["LABEL_0"]:
        return ["score"]
    return [str(names[k]) for k in sorted(names)]


def _positions(request: Request, ids: list[int], pos: object) -> tuple[list[int], bool]:
    """Return the positions to explain, and whether the user gets a `Batch` over them."""
    is_inside = _reads_inside_model(request)
    if is_inside and pos == -1:
        return [request.prediction(ids)], False
    task = LANGUAGE_MODELLING if is_inside else request.host.head.task
    if task.reads_whole_text:
        predicting = request.prediction(ids)
        if pos not in (predicting, -1):
            raise AltiError("This model predicts for the whole text. Leave pos out.")
        return [predicting], False
    if request.host.kind == "encoder" and pos == -1:
        mask_id = request.vocabulary.special_id("mask")
        masks = [k for k, id in enumerate(ids) if id == mask_id]
        if len(masks) != 1 or not task.has_vocabulary:
            raise AltiError(
                f"The input has {len(masks)} mask tokens, so it is not clear which prediction to "
                f"explain. Give one mask, or {option('pos')} between 0 and {len(ids) - 1}."
            )
        return masks, False

    if isinstance(pos, slice):
        pos_list: Sequence[object] = range(len(ids))[pos]
    elif isinstance(pos, list | tuple | range):
        pos_list = pos
    else:
        return [position(plain(pos), len(ids))], False
    if not pos_list:
        raise AltiError(f"{option('pos', pos)} holds no position of the {len(ids)} tokens.")
    return [position(plain(item), len(ids)) for item in pos_list], True


def find_position(request: Request, row: Row, pos: object) -> int:
    """Return the position for a method that needs no head. -1 is where the model first predicts."""
    if pos != -1:
        return position(pos, len(row.shown))
    if (
        request.host.task.picks_positions
        and not _reads_inside_model(request)
        and not request.keeps_user_batch
    ):
        return _predictions(request, row, None)[0].picks[0][0]
    return request.prediction(row.shown)


def _parse_answers(
    request: Request, what: str, value: object, row: Row, positions: list[int]
) -> Sequence[ParsedAnswer]:
    """Return each position's answer. `what` names the argument in error messages."""
    count = len(positions)
    if value is None:
        return [None] * count
    values = [value] * count
    if isinstance(value, list | tuple):
        values = [plain(item) for item in value]
    if count == 1 and len(values) > 1:
        ids = [item for item in values if type(item) is int]
        if len(ids) < len(values):
            raise AltiError(
                f"The {what} is a list of {len(values)} texts for one position. Join them into one "
                "text, or give a set for their mean logit."
            )
        return [_long_ids(request, what, [_checked_id(request, what, id) for id in ids])]
    if len(values) != count:
        raise AltiError(
            f"There are {len(values)} {what}s for {count} position(s). Give one for each."
        )
    by_position = zip(values, positions, strict=True)
    return [_parse_answer(request, what, item, row, pos) for item, pos in by_position]


def _tokenise_in_context(request: Request, text: str, row: Row, pos: int) -> list[int]:
    """Return an answer's ids, as the tokenizer would spell it at this position.

    A decoder's answer follows the token at `pos`, and an encoder's answer replaces that token.
    """
    vocabulary, ids = request.vocabulary, row.shown
    if request.host.kind != "encoder":
        return vocabulary.token_after(ids[: pos + 1], text)
    mask_id = vocabulary.special_id("mask")
    if ids[pos] != mask_id or len(row.before_masks) != ids.count(mask_id):
        return vocabulary.token_after("", text)
    before = row.before_masks[ids[:pos].count(mask_id)]
    if not before:
        return vocabulary.token_after("", text)
    # If a space precedes the mask, the answer is tokenised with a leading space.
    if before.endswith(" ") and not text.startswith(" "):
        text = f" {text}"
    return vocabulary.token_after(before.rstrip(" ") or ".", text)


def _parse_answer(request: Request, what: str, value: object, row: Row, pos: int) -> ParsedAnswer:
    """Return one position's answer as an id, a set of ids, or a long answer's tuple of ids."""
    if isinstance(value, set | frozenset):
        return _parse_set(request, what, value, row, pos)
    return _parse_text_or_id(request, what, value, row, pos)


def _parse_set(
    request: Request, what: str, members: Set[object], row: Row, pos: int
) -> frozenset[int]:
    if not members:
        raise AltiError(f"The {what} is an empty set. Give it some tokens.")
    ids = []
    for member in members:
        parsed = _parse_text_or_id(request, what, plain(member), row, pos)
        if isinstance(parsed, tuple):
            name = f"{what} {label(request, parsed)!r}"
            why = "a set stands for the mean of single logits"
            raise _not_one_token(request, name, parsed, why)
        ids.append(parsed)
    return frozenset(ids)


def _parse_text_or_id(
    request: Request, what: str, value: object, row: Row, pos: int
) -> int | tuple[int, ...]:
    """Return the id of a token or a class, or the ids of a text that has several tokens."""
    classes, vocabulary = _classes(request), request.vocabulary
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) is int:
        return _checked_id(request, what, value)
    if not isinstance(value, str):
        raise AltiError(f"The {what} must be a string or an id, not {value!r}.")
    if classes:
        if classes == ["score"] and value == "LABEL_0":
            return 0
        if value not in classes:
            value = value.strip()
        if value not in classes:
            raise AltiError(f"The {what} {value!r} is not a class. Use one of {classes}.")
        return classes.index(value)

    inputs.check_text(value, f"The {what}")
    ids = _tokenise_in_context(request, value, row, pos)
    unknown = vocabulary.special_id("unk")
    is_unknown = unknown is not None and unknown in ids and vocabulary.string(unknown) not in value
    if not ids or is_unknown:
        raise AltiError(f"The {what} {value!r} is not in the vocabulary. Choose another word.")
    if len(ids) > 1:
        return _long_ids(request, f"{what} {value!r}", ids)
    return ids[0]


def _checked_id(request: Request, what: str, id: int) -> int:
    """Return the id, or refuse it if the model has no such class or token."""
    classes, d_vocab = _classes(request), request.vocabulary.conventions.d_vocab
    size = len(classes) or request.host.setting("d_vocab_out", d_vocab)
    if not 0 <= id < size:
        outputs = "classes" if classes else "vocabulary"
        raise AltiError(f"The {what} {id} is outside the {outputs}. Use 0 to {size - 1}.")
    return id


def _long_ids(request: Request, name: str, ids: list[int]) -> tuple[int, ...]:
    """Return the ids of a long answer, or refuse if the model cannot generate them in turn."""
    if request.host.looks_ahead or not request.host.task.has_vocabulary:
        raise _not_one_token(request, name, ids, "this model predicts one at a time")
    return tuple(ids)


def _not_one_token(request: Request, name: str, ids: Sequence[int], why: str) -> AltiError:
    return AltiError(
        f"The {name} is {len(ids)} tokens, {[label(request, id) for id in ids]}, and {why}. Give "
        "one token. Most words need their leading space."
    )
