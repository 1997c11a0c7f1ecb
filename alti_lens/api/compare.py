"""`al.compare`: ALTI beside direct logit attribution and patching."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..errors import AltiError, check_choice, log
from ..host.adapters import adapt
from ..methods.alti import logit, routes
from ..methods.alti import shares as alti
from ..methods.baselines import BASELINES
from ..methods.circuits.heads import Circuit, Contrast
from ..request import pairs, questions, readings
from ..request.request import Request, in_order
from ..results import Comparison
from ..results.combining import common_tokens
from ..results.grouping import zero_first
from ..text import inputs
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
        methods: any of alti, alti_logit, direct_logit_attribution, attribution_patching,
            activation_patching and secants. By default all that the arguments and model allow.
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
    request = Request(
        adapt(model, tokenizer),
        paper=paper,
        invariant=invariant,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if request.host.kind == "encoder-decoder":
        raise AltiError("al.compare is for decoders and encoders. Here, use al.alti_logit.")
    request.vocabulary.choose(None, chat_options)
    is_chosen = methods is not None
    if methods is None:
        methods = [name for name in METHODS if corrupted is not None or name not in _PATCHING]
    named = [methods] if isinstance(methods, str) else methods or [""]
    methods = tuple(dict.fromkeys(check_choice("method", method, METHODS) for method in named))
    if corrupted is None and set(methods) & set(_PATCHING):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")

    request, asked, twins = pairs.ask(
        request,
        clean,
        corrupted,
        answer_tokens,
        incorrect_tokens,
        pos=pos,
        direction=direction,
        metric=metric,
        at=at,
        prepend_bos=prepend_bos,
        attention_mask=attention_mask,
    )
    rows = [question.row for question in asked]
    groups = pairs.groups(request, rows, spans, str_tokens)

    explained: list[logit.Explained] = []
    if {"alti_logit", "direct_logit_attribution"} & set(methods):
        explained = in_order(dict(logit.each(request, asked)))
        goals = (
            questions.answered(request, question.goal, one.result.answer_id)
            for question, one in zip(asked, explained, strict=True)
        )
        asked = [replace(q, goals=[goal]) for q, goal in zip(asked, goals, strict=True)]
    else:
        asked = readings.with_answers(request, asked)
    contrasts = [*map(Contrast, asked, twins, groups)]
    circuits = {}
    for method in methods:
        try:
            circuits[method] = _circuits(request, method, contrasts, explained)
        except AltiError as reason:
            if is_chosen or method != "secants":
                raise
            log.info("Secants are left out: %s", reason)
    heads, tokens = (
        torch.stack([torch.stack([one[side] for one in rows]) for rows in circuits.values()])
        for side in (0, 1)
    )
    labels = common_tokens([group.tokens for group in groups])
    info = request.for_logits().about(rows[0])["info"]
    return Comparison(
        methods=tuple(circuits),
        head_scores=heads.mean(1),
        token_scores=tokens.mean(1),
        _head_rows=heads,
        _token_rows=tokens,
        _tokens=labels,
        info=replace(info, bos=info.bos and not labels.names),
    )


def _circuits(
    request: Request, method: str, contrasts: list[Contrast], explained: list[logit.Explained]
) -> list[Circuit]:
    if method in _PATCHING:
        return _PATCHING[method](request, contrasts)
    if method == "alti_logit":
        found = [(one.result.heads, one.result.scores) for one in explained]
    elif method == "direct_logit_attribution":
        found = [(one.by_output, one.result.unrouted) for one in explained]
    else:
        found = []
        # A few rows at a time, since a graph holds every head's whole pattern.
        for start in range(0, len(contrasts), size := len(contrasts) if request.as_given else 64):
            asked = [contrast.question for contrast in contrasts[start : start + size]]
            rows, places = [q.row for q in asked], [q.goal.pos for q in asked]
            for graph, rollout in zip(
                routes.explain(request, rows, places, 0),
                alti.rolled_out(request, rows),
                strict=True,
            ):
                read = slice(None) if request.host.pools(request.place) else [graph.pos]
                heads = graph.attention[:, :, read].sum(-1).mean(-1)
                heads[request.attended :] = 0
                shares = rollout[read].mean(0)
                found.append((heads, zero_first(shares) if request.has_sink else shares))
    return [
        (heads, c.groups.add(tokens)) for (heads, tokens), c in zip(found, contrasts, strict=True)
    ]
