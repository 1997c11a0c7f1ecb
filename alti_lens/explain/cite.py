"""`al.cite`: which part of the context each statement of an answer rests on."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import logsigmoid

from alti_lens.text.positions import Row

from ..baselines import frozen
from ..calls import citing, questions
from ..calls.call import Call, collect, cpu_copy
from ..calls.citing import Answered
from ..calls.questions import Goal, Question
from ..errors import AltiError, check_choice, check_count
from ..host.adapters import adapt
from ..host.interventions import outputs, source_ablation
from ..methods import citations, logit, objectives
from ..results import Batch, Citations
from ..text import inputs
from ..trace import Attention, Readout, Reads
from . import attribute
from . import logit as by_logit

BEST, DIRECT = "removal", "removal-direct"
METHODS = (BEST, DIRECT, *attribute.METHODS)
# For each token of the answer, a score for each source; and its log-probability.
Scored = tuple[Float[Tensor, "target source"], Float[Tensor, " target"]]


def cite(
    model: Any,
    input: inputs.Input,
    answer: str | Sequence[str] | None = None,
    sources: str | Sequence[str] | Mapping[str, str] = "sentences",
    method: str | None = None,
    *,
    max_new_tokens: int = 128,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Citations | Batch[Citations]:
    """Score each part of the context for each sentence of a decoder's answer.

    Args:
        model: a TransformerLens or Hugging Face decoder, such as `al.load` gives.
        input: a chat, or a prompt as text. A list of those is a batch.
        answer: the text to force. By default the chat's last assistant message, if it ends with
            one, and otherwise the model's own greedy answer.
        sources: "sentences", "paragraphs" or "messages", among which is the question. Or your
            passages, as a list or a dict by name, as they stand in the prompt and in its order.
        method: by default "removal", the best, in about two passes. "removal-direct" is an
            estimate from one. Or a method of `attribute`.
        max_new_tokens: the longest answer that the model may generate.
        prepend_bos: for a prompt as text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        progress: show a bar for work that takes a while.

    Returns:
        `Citations`, or a `Batch` of them.

    Raises:
        AltiError: for a model that is no decoder, a passage that is not in the prompt, or an answer
            that is empty.

    >>> story = "Ann lives in Oslo. Bob has a dog. Q: Where does Ann live? A:"
    >>> al.cite(al.load("gpt2"), story, " Oslo").top(1)[0].source
    'Ann lives in Oslo.'
    """
    check_count("max_new_tokens", max_new_tokens)
    method = choose(method)
    call = Call(adapt(model), progress=progress)
    citing.require_decoder(call)
    call.vocabulary.choose(None, chat_options)
    items, single = inputs.split(call.vocabulary, input)
    lines, results = questions.per_row(items, single, answer=answer), []
    for (k,) in call.track([[k] for k in range(len(items))], "citing"):
        case = citing.prepare(
            call, items[k], lines[k]["answer"], sources, max_new_tokens, prepend_bos
        )
        results.append(explain(call, case, method))
    return collect(results, single)


def choose(method: str | None) -> str:
    return BEST if method in (None, "best") else check_choice("method", method, METHODS)


def explain(call: Call, case: Answered, method: str) -> Citations:
    by_token, logprob = scored(call, case, method)
    groups = case.sentences.groups[case.reasoning :]
    target = call.vocabulary.tokens(case.answer)
    scores = torch.stack([by_token[rows].sum(0) for rows in groups])
    return Citations(
        scores=scores,
        support=scores.amax(1) / torch.tensor([max(1, len(rows)) for rows in groups], device="cpu"),
        logprob=torch.stack([logprob[rows].mean().nan_to_num(0) for rows in groups]),
        method=method,
        _by_token=by_token,
        _sources=tuple(case.sources.texts),
        _names=case.names,
        _statements=tuple(case.sentences.texts[case.reasoning :]),
        _said=tuple(row for rows in groups for row in rows),
        _target=target,
        **call.about(Row(case.prompt)),
    )


def scored(call: Call, case: Answered, method: str) -> Scored:
    count, sentences = len(case.sources.groups), case.sentences.groups
    owners = torch.full((len(case.row.ids) + 1,), count + case.reasoning, device="cpu")
    later = [[len(case.prompt) + row for row in rows] for rows in sentences[: case.reasoning]]
    for k, group in enumerate([*case.sources.groups, *later]):
        owners[group] = k
    owners, groups = owners[:-1], count + case.reasoning + 1
    if method in (BEST, DIRECT):
        cache = source_ablation.new_cache(call.host) if method == BEST else None
        # Nothing is traced to a statement, so a long answer adds no sources.
        end = 1 + max(chain([len(case.prompt) - 1], *later))
        scores, logprob, head = _estimated(call, case, owners[:end], groups, cache)
        if method == BEST:
            trials = citations.plan(scores, sentences, count, case.reasoning, len(owners))
            left = _without(call, case, citations.unseen(trials, owners), cache, head)
            scores = citations.measured(scores, trials, logprob - left.cpu())
    else:
        scores = (
            _by_position(call, case, method)
            @ torch.eye(groups, dtype=torch.float32, device="cpu")[owners]
        )
        with torch.no_grad():
            logprob = outputs.logprobs(call.host, case.feed, case.answer)[0]
    if not scores.isfinite().all():
        raise AltiError("The scores hold NaN or infinity. Load the model in float32 or bfloat16.")
    return citations.traced(cpu_copy(scores), sentences, count, case.reasoning), cpu_copy(logprob)


@torch.no_grad()
def _estimated(
    call: Call, case: Answered, owners: citations.Owners, groups: int, cache: Any
) -> tuple[citations.ByGroup, Float[Tensor, " target"], Readout]:
    host, length = call.host, len(case.row.ids)
    host.require_attention("taking a source out of a softmax", 'method="logit"')
    columns = torch.arange(len(case.prompt) - 1, length, device="cpu")[None]
    trail = logit.Trail(columns, lazily=True)
    scores = torch.zeros(groups, len(case.answer), dtype=torch.float32, device=host.device)

    def visit(attention: Attention, reads: Reads) -> None:
        scores.add_(citations.removed(attention, reads, owners, groups).to(scores))

    # The lower heads work through the upper ones. What they tell the logits directly is noise.
    lower = host.n_layers // 2
    head = call.capture(case.feed, trail.add, columns=columns, options=cache, skipped=lower)
    assert head is not None
    with torch.autocast(host.device.type, enabled=False):
        objective = objectives.of_log_odds(head, torch.tensor([case.answer], device="cpu"))
        logit.decompose(trail, objective, host.n_layers, host.n_heads, [length], visit)
    odds = objective.value[0].cpu()
    return citations.lost(scores.T.cpu(), odds), logsigmoid(odds), head


@torch.no_grad()
def _without(
    call: Call, case: Answered, unseen: source_ablation.Unseen, cache: Any, head: Readout
) -> source_ablation.Logprobs:
    if cache is not None:
        ids = torch.tensor(case.row.ids, device="cpu")
        if (
            left := source_ablation.with_kv_cache(call.host, cache, ids, unseen, case.answer, head)
        ) is not None:
            return left
    passes = call.trials([{"decoder": case.row}] * len(unseen), "hiding")
    return torch.cat(
        [
            source_ablation.with_full_passes(call.host, feed, unseen[g], case.answer)
            for g, feed in passes
        ]
    )


def _by_position(call: Call, case: Answered, method: str) -> Float[Tensor, "target src"]:
    """A method of `attribute`, for each token of the answer."""
    scores = torch.zeros(len(case.answer), len(case.row.ids), dtype=torch.float32, device="cpu")
    if method == "attnlrp":
        groups = [rows for rows in case.sentences.groups if rows]
        for rows, part in zip(
            groups, frozen.attnlrp_of_answer(call, case.feed, case.answer, groups), strict=True
        ):
            scores[rows] = part / len(rows)
        return scores
    goals = [Goal(pos, id) for pos, id in enumerate(case.answer, len(case.prompt) - 1)]
    if method in ("alti-logit", "logit"):  # One pass serves every token.
        (whys,) = by_logit.explain(call, [Question(case.row, goals, many=True)])
        return whys.stack("scores" if method == "alti-logit" else "unrouted")
    return torch.stack(
        attribute.score(call, [Question(case.row, [goal]) for goal in goals], method)
    )
