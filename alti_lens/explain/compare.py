"""`al.compare`: ALTI beside direct logit attribution and patching."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from alti_lens.results.grouping import zero_first

from ..baselines import BASELINES, trials
from ..baselines.patching import Circuit, Contrast
from ..calls import metrics, questions
from ..calls.call import Call, in_order
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..results import Comparison
from ..results.combining import common_tokens
from ..results.grouping import Grouping
from ..text import inputs
from ..text.positions import Row
from ..text.tokens import Tokens
from . import alti, logit, routes
from .logit import Answer

_PATCHING = {name.replace("-", "_"): m.circuit for name, m in BASELINES.items() if m.circuit}
METHODS = ("alti", "alti_logit", "direct_logit_attribution", *_PATCHING)


def compare(
    model: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    methods: Sequence[str] | None = None,
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | Sequence[int] = -1,
    spans: Any = None,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Any = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Any = None,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Score a model's heads and input tokens by several methods, averaged over the prompts.

    Args:
        model: a decoder or an encoder.
        clean: one prompt, or several of any lengths.
        corrupted: each with its evidence changed, and as long. The patching methods need it.
        answer_tokens: as in `alti_logit`.
        incorrect_tokens: as in `alti_logit`.
        methods: any of alti, alti_logit, direct_logit_attribution, attribution_patching and
            activation_patching. By default all that the arguments allow.
        direction: as in `alti_logit`.
        metric: as in `alti_logit`.
        at: as in `alti_logit`.
        pos: where the prediction is made, for all rows or for each.
        spans: names, each with its text or positions, for all rows or for each. Tokens are then
            scored by name, and all others as one rest. So they are in rows of unequal length.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids, clean and corrupted alike.
        paper: give the authors' numbers: raw weights and logits, the sink left in the first token,
            and no BOS unless you ask for one.
        invariant: use the form that is the same under every weight processing. By default it is
            on, except for an encoder's or an encoder-decoder's shares.
        tokenizer: for a model that does not hold its own.
        str_tokens: a label for each clean token, for a model without a tokenizer.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        A `Comparison`.

    Raises:
        AltiError: if clean and corrupted prompts do not pair off, for input that does not fit the
            model, or a run that cannot be split exactly.

    >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
    >>> both.methods
    ('alti', 'alti_logit', 'direct_logit_attribution')
    """
    call = Call(
        adapt(model, tokenizer),
        paper=paper,
        invariant=invariant,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if call.host.kind == "encoder-decoder":
        raise AltiError("al.compare is for decoders and encoders. Here, use al.alti_logit.")
    call.vocabulary.choose(None, chat_options)
    if methods is None:
        methods = [name for name in METHODS if corrupted is not None or name not in _PATCHING]
    named = [methods] if isinstance(methods, str) else methods or [""]
    methods = tuple(dict.fromkeys(check_choice("method", method, METHODS) for method in named))
    if corrupted is None and set(methods) & set(_PATCHING):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")

    rows, _ = call.encode(clean, prepend_bos, attention_mask, what="clean input")
    twins = rows
    if corrupted is not None:
        twins, _ = call.encode(corrupted, prepend_bos, attention_mask, what="corrupted input")
        _check_twins(rows, twins)
    given = questions.answers(answer_tokens, incorrect_tokens, pos)
    given["metric"] = metrics.resolve(call, direction, metric, at, len(rows))
    asked = [questions.ask(call, **line) for line in questions.per_row(rows, False, **given)]
    if any(question.many or question.wholes or question.second for question in asked):
        raise AltiError("Each prompt must be one text, with one position to explain. Give pos=.")
    if len({question.goal.incorrect is None for question in asked}) > 1:
        raise AltiError("Give an incorrect answer for every prompt, or for none.")
    groups = _groups(call, rows, spans, str_tokens)

    explained: list[logit.Explained] = []
    if {"alti_logit", "direct_logit_attribution"} & set(methods):
        explained = in_order(dict(logit.each(call, asked)))
        goals = (
            questions.answered(call, question.goal, one.result.answer_id)
            for question, one in zip(asked, explained, strict=True)
        )
        asked = [replace(q, goals=[goal]) for q, goal in zip(asked, goals, strict=True)]
    else:
        asked = trials.with_answers(call, asked)
    contrasts = [*map(Contrast, asked, twins, groups)]
    circuits = [
        zip(*_circuits(call, method, contrasts, explained), strict=True) for method in methods
    ]
    heads, tokens = (torch.stack([*map(torch.stack, side)]) for side in zip(*circuits, strict=True))
    labels = common_tokens([group.tokens for group in groups])
    info = call.for_logits().about(rows[0])["info"]
    return Comparison(
        methods=methods,
        head_scores=heads.mean(1),
        token_scores=tokens.mean(1),
        _head_rows=heads,
        _token_rows=tokens,
        _tokens=labels,
        info=replace(info, bos=info.bos and not labels.names),
    )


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


def _groups(call: Call, rows: list[Row], spans: Any, str_tokens: Any) -> list[Grouping]:
    each: list[Tokens] = [call.vocabulary.tokens_of(row) for row in rows]
    if str_tokens is not None:
        each = [*map(Tokens.labelled, each, inputs.labels(str_tokens, len(rows)))]
    if spans is None and len({*map(len, each)}) == 1:
        return [Grouping(tokens, list(range(len(tokens)))) for tokens in each]
    given = [line["spans"] for line in questions.per_row(rows, False, spans=spans or {})]
    if not all(isinstance(one, Mapping) and one.keys() == given[0].keys() for one in given):
        raise AltiError('Every row needs the same names as its spans: {"IO": "Mary", "S": 3}.')
    groups = []
    for tokens, one in zip(each, given, strict=True):
        merged = Grouping.by(tokens, one)
        by_name = Grouping.by_name(merged.tokens, [*map(str, given[0])])
        groups.append(Grouping(by_name.tokens, [by_name.of[k] for k in merged.of]))
    return groups


def _circuits(
    call: Call, method: str, contrasts: list[Contrast], explained: list[logit.Explained]
) -> list[Circuit]:
    if method in _PATCHING:
        return _PATCHING[method](call, contrasts)
    if method == "alti_logit":
        pairs = [(one.result.heads, one.result.scores) for one in explained]
    elif method == "direct_logit_attribution":
        pairs = [(one.by_output, one.result.unrouted) for one in explained]
    else:
        pairs = []
        # A few rows at a time, since a graph holds every head's whole pattern.
        for start in range(0, len(contrasts), size := len(contrasts) if call.as_given else 64):
            asked = [contrast.question for contrast in contrasts[start : start + size]]
            rows, places = [q.row for q in asked], [q.goal.pos for q in asked]
            for graph, rollout in zip(
                routes.explain(call, rows, places, 0), alti.rolled_out(call, rows), strict=True
            ):
                read = slice(None) if call.host.pools(call.place) else [graph.pos]
                heads = graph.attention[:, :, read].sum(-1).mean(-1)
                heads[call.attended :] = 0
                shares = rollout[read].mean(0)
                pairs.append((heads, zero_first(shares) if call.has_sink else shares))
    return [
        (heads, c.groups.add(tokens)) for (heads, tokens), c in zip(pairs, contrasts, strict=True)
    ]
