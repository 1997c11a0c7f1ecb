"""`al.cite`: which part of the context each statement of an answer rests on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..equations import citations
from ..equations.trials import search
from ..errors import AltiError, check_choice, check_count
from ..host.adapters import adapt
from ..methods.citations import cases as citing
from ..methods.citations import removal
from ..methods.citations.cases import Answered
from ..methods.tokens import held_linear as frozen
from ..request import questions
from ..request.questions import Goal, Question
from ..request.request import Call, collect, cpu_copy
from ..results import Batch, Citations
from ..text import inputs
from . import attribute
from . import logit as by_logit

BEST, DIRECT, DELETE = "removal", "removal-direct", "delete"
METHODS = (BEST, DIRECT, DELETE, *attribute.METHODS)
Trials = int | Literal["all"] | None


def cite(
    model: Any,
    input: inputs.Input,
    answer: inputs.Input | None = None,
    sources: Any = "sentences",
    method: str | None = None,
    *,
    incorrect: inputs.Input | None = None,
    trials: Trials = None,
    max_new_tokens: int = 128,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> Citations | Batch[Citations]:
    """Score each part of the context for each sentence of a decoder's answer.

    Args:
        model: a TransformerLens or Hugging Face decoder, such as `al.load` gives.
        input: a chat, or a prompt as text or ids. A list of those is a batch.
        answer: the text or ids to force. By default the chat's last assistant message, if it ends
            with one, and otherwise the model's own greedy answer.
        sources: "sentences", "paragraphs" or "messages", among which is the question. Or your
            passages as they stand in the prompt, in a list or in a dict by name. For a batch, a
            list of those has each row's own. Each picture is a source too: whole, in 16 blocks
            with "regions", or in your own `Box`es among the dict's values.
        method: by default "removal", which hides each source from the answer. "delete" really
            deletes it, in a pass for each. "removal-direct" is an estimate from one pass. Or a
            method of `attribute`.
        incorrect: another answer. A score is then what the answer loses less what that one loses.
        trials: how many sources to measure, or "all". By default all where there are few, and
            otherwise those that a search finds to matter.
        max_new_tokens: the longest answer that the model may generate.
        prepend_bos: for a prompt as text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        tokenizer: for a model that does not hold its own.
        progress: show a bar for work that takes a while.

    Returns:
        `Citations`, or a `Batch` of them.

    Raises:
        AltiError: for a model that is no causal decoder, a passage that is not in the prompt or is
            ambiguous, or an answer that is empty.

    >>> story = "Ann lives in Oslo. Bob has a dog. Q: Where does Ann live? A:"
    >>> al.cite(al.load("gpt2"), story, " Oslo").top(1)[0].source
    'Ann lives in Oslo.'
    """
    check_count("max_new_tokens", max_new_tokens)
    method = choose(method, trials)
    call = Call(adapt(model, tokenizer), progress=progress)
    citing.require_decoder(call)
    call.vocabulary.choose(None, chat_options)
    items, single = inputs.split(call.vocabulary, input)
    call.require_one_row_under_hooks(len(items), "Rows are cited one at a time")
    lines = questions.per_row(items, single, answer=answer, incorrect=incorrect)
    results, each_sources = [], _for_each_row(sources, len(items))
    prepare = partial(citing.prepare, limit=max_new_tokens, prepend_bos=prepend_bos)
    for k in call.one_by_one(range(len(items)), "citing"):
        case = prepare(call, items[k], lines[k]["answer"], each_sources[k])
        cited = explain(call, case, method, trials)
        if (other := lines[k]["incorrect"]) is not None:
            is_replied = inputs.is_chat(items[k]) and items[k][-1]["role"] == "assistant"
            rival = prepare(call, items[k][:-1] if is_replied else items[k], other, each_sources[k])
            cited = contrasted(cited, explain(call, rival, method, trials))
        results.append(cited)
    return collect(results, single)


def choose(method: str | None, trials: Trials = None) -> str | None:
    """Check the method. None stands for the best that the model allows."""
    method = None if method in (None, "best") else check_choice("method", method, METHODS)
    if trials not in (None, "all"):
        check_count("trials", trials)
    if trials is not None and method not in (None, BEST):
        raise AltiError(f"trials= is for the method {BEST}. Leave it or the method out.")
    return method


def _for_each_row(sources: Any, rows: int) -> list[Any]:
    sources = inputs.plain(sources)
    each = [*map(inputs.plain, sources)] if isinstance(sources, list | tuple) else []
    if not each or not all(isinstance(own, list | tuple | Mapping) for own in each):
        return [sources] * rows
    if len(each) != rows:
        raise AltiError(f"sources= has {len(each)} lists for {rows} inputs. Give one for each.")
    return each


def explain(call: Call, case: Answered, method: str | None, trials: Trials = None) -> Citations:
    if method is None:  # A mixer has no softmax to hide a source from.
        method = DELETE if call.host.has_mixers else BEST
    elif method == DELETE:
        trials = "all"
    found = scored(call, case, method, trials)
    rows = case.sentences.groups[case.reasoning :]
    scores = torch.stack([found.by_token[some].sum(0) for some in rows])
    is_asked = [case.question.issuperset(group) for group in case.sources.groups]
    lost = scores.masked_fill(torch.tensor(is_asked, device="cpu"), 0).amax(1)
    if found.without_all is not None:
        # Hiding all also hides what misled the model, so one source alone can cost more.
        together = torch.stack([found.without_all[some].sum() for some in rows])
        lost = torch.maximum(lost, together)
    about = call.about(case.prompt)
    authors = about["_tokens"].authors
    return Citations(
        scores=scores,
        support=lost / torch.tensor([max(1, len(some)) for some in rows], device="cpu"),
        logprob=torch.stack([found.logprob[some].mean().nan_to_num(0) for some in rows]),
        method=method,
        _measured=found.is_measured.expand_as(scores).float().clone(),
        _by_token=found.by_token,
        _sources=tuple(case.sources.texts),
        _names=case.names,
        _statements=tuple(case.sentences.texts[case.reasoning :]),
        _said=tuple(row for some in rows for row in some),
        _asked=case.asked,
        _source_of_token=_source_of_token(case) if case.prompt.sight else (),
        _authors=tuple(authors[group[0]] if group else "" for group in case.sources.groups),
        _target=call.vocabulary.tokens(case.answer),
        **about,
    )


def _source_of_token(case: Answered) -> tuple[int, ...]:
    owners = {k: source for source, group in enumerate(case.sources.groups) for k in group}
    return tuple(owners.get(k, -1) for k in range(len(case.prompt.ids)))


def contrasted(cited: Citations, rival: Citations) -> Citations:
    """Subtract what a rival answer loses."""
    if len(cited.scores) > 1 or len(rival.scores) > 1:
        raise AltiError("With incorrect=, each answer must be one statement. Shorten them.")
    by_token = cited._by_token.clone()
    by_token[list(cited._said)] -= rival.scores / len(cited._said)
    return replace(
        cited,
        scores=cited.scores - rival.scores,
        incorrect=rival.statements[0],
        _by_token=by_token,
        _measured=(cited.measured & rival.measured).float(),
    )


class Scored(NamedTuple):
    by_token: Float[Tensor, "target source"]
    is_measured: Bool[Tensor, " source"]
    logprob: Float[Tensor, " target"]
    without_all: Float[Tensor, " target"] | None  # What is lost with every supporting source.


def scored(call: Call, case: Answered, method: str, trials: Trials = None) -> Scored:
    """Score each source for each token of the answer."""
    distinct = list(dict.fromkeys(map(tuple, case.sources.groups)))  # Copies are one source.
    start, sentences = len(case.prompt.ids), case.sentences.groups
    thoughts = [tuple(start + row for row in rows) for rows in sentences[: case.reasoning]]
    groups = [*distinct, *thoughts]
    group_of_token = torch.full((len(case.row.ids),), len(groups), device="cpu")
    for k, group in enumerate(groups):
        group_of_token[list(group)] = k
    # Nothing is traced to a statement, so the estimate need not read a long answer.
    read = group_of_token[: 1 + max(chain([start - 1], *thoughts))]
    is_measured, without_all = torch.zeros(len(groups), dtype=torch.bool, device="cpu"), None
    if method == DIRECT:
        scores, logprob, _ = removal.estimated(call, case, read, len(groups) + 1, None)
    elif method in (BEST, DELETE):
        runner = (
            removal.Hiding(call, case, read, len(groups) + 1)
            if method == BEST
            else removal.Deleting(call, case, len(groups) + 1)
        )
        scores, logprob = runner.estimates, runner.logprob
        scores[:, :-1], is_measured, without_all = _by_trials(runner, case, groups, trials)
    else:
        by_position = _by_position(call, case, method).float()
        scores = by_position.new_zeros(len(case.answer), len(groups) + 1)
        scores, logprob = (
            scores.index_add_(1, group_of_token, by_position),
            removal.logprobs(call, case),
        )
    if not scores.isfinite().all():
        raise AltiError("The scores hold NaN or infinity. Load the model in float32 or bfloat16.")
    by_token = citations.traced(cpu_copy(scores), sentences, len(distinct), case.reasoning)
    columns = [distinct.index(tuple(group)) for group in case.sources.groups]
    return Scored(by_token[:, columns], is_measured[columns], cpu_copy(logprob), without_all)


def _by_trials(
    runner: removal.Hiding | removal.Deleting,
    case: Answered,
    groups: list[tuple[int, ...]],
    trials: Trials,
) -> tuple[citations.ByGroup, Bool[Tensor, " group"], Float[Tensor, " target"]]:
    without_all: list[Tensor] = []

    def measure(chosen: list[list[int]]) -> Tensor:
        positions = [[k for group in trial for k in groups[group]] for trial in chosen]
        if without_all:
            return runner.lost(positions)
        *each, whole = runner.lost([*positions, case.supporting])
        without_all.append(whole)
        return torch.stack(each)

    required = [k for k, group in enumerate(groups) if case.system.intersection(group)]
    most = len(groups) if trials == "all" else trials
    found = search(runner.estimates[:, :-1], case.sentences.groups, required, measure, most)
    return *found, without_all[0]


def _by_position(call: Call, case: Answered, method: str) -> Float[Tensor, "target src"]:
    """Score the positions by a method of `attribute`, for each token of the answer."""
    scores = torch.zeros(len(case.answer), len(case.row.ids), dtype=torch.float32, device="cpu")
    if method == "attnlrp":
        groups = [rows for rows in case.sentences.groups if rows]
        for rows, part in zip(
            groups, frozen.attnlrp_of_answer(call, case.feed, case.answer, groups), strict=True
        ):
            scores[rows] = part / len(rows)
        return scores
    goals = [Goal(pos, id) for pos, id in enumerate(case.answer, len(case.prompt.ids) - 1)]
    if method in ("alti-logit", "logit"):  # One pass serves every token.
        (whys,) = by_logit.explain(call, [Question(case.row, goals, many=True)])
        return whys.stack("scores" if method == "alti-logit" else "unrouted")
    return torch.stack(
        attribute.score(call, [Question(case.row, [goal]) for goal in goals], method)
    )
