"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..calls import questions
from ..calls.call import BATCH_TOKENS, Call, check_count, collect
from ..errors import AltiError, check_choice
from ..explain.alti import alti
from ..explain.logit import Answer, alti_logit
from ..methods.support import support
from ..results import Attribution, Batch
from ..text import inputs
from . import attention, frozen, probes
from .probes import Case

METHODS = (
    "alti",
    "alti-logit",
    "alti-logit-support",
    "logit",
    "l2-norm",
    "attention-rollout",
    "gradient-norm",
    "gradient-x-input",
    "integrated-gradients",
    "integrated-gradients-signed",
    "frozen-linear",
    "erasure",
    "erasure-zero",
    "random",
)
# They look at no logit, so they need no answer.
BLIND = ("alti", "l2-norm", "attention-rollout", "random")
# A name, or function(model, ids, answer_id, incorrect_id) that gives a score for each id.
Method = str | Callable[[Any, Tensor, int, int | None], Any]


def attribute(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: Method,
    pos: int | Sequence[int] = -1,
    prepend_bos: bool | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    steps: int = 20,
    seed: int = 0,
    batch_tokens: int = BATCH_TOKENS,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score a decoder's or an encoder's input tokens. Other arguments are those of `alti_logit`.

    Args:
        method: alti, alti-logit, alti-logit-support, logit, l2-norm, attention-rollout,
            gradient-norm, gradient-x-input, integrated-gradients, integrated-gradients-signed,
            frozen-linear, erasure, erasure-zero or random (docs/evaluation.md). Or your own
            `function(model, ids, answer_id, incorrect_id)`, which gives a score for each id.
        steps: the points on the path of integrated gradients.
        seed: for random.
    """
    if not callable(method):
        check_choice("method", method, METHODS)
    check_count("steps", steps)
    call = Call(
        model, "l2_norm" if method == "l2-norm" else "l1", False, None, batch_tokens, progress
    )
    if call.host.kind == "encoder-decoder":
        raise AltiError("al.attribute is for decoders and encoders. Here, use al.alti_plus.")
    rows, single = inputs.encode(
        call.vocabulary, input, prepend_bos, attention_mask, token_type_ids
    )
    if call.as_given and len(rows) > 1:
        raise AltiError("Baselines run rows one by one under your hooks. Give one input a call.")
    given = {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens, "pos": pos}
    columns = [questions.per_row(*item, len(rows), single) for item in given.items()]
    cases = _cases(call, list(zip(rows, *columns, strict=True)), method in BLIND)

    results = {}
    for k, values in enumerate(score(call, cases, method, steps=steps, seed=seed)):
        ids = rows[k].shown
        tokens, info = call.vocabulary.tokens(ids), call.info(ids)
        results[k] = Attribution(scores=values, method=name(method), _tokens=tokens, info=info)
    return collect(results, single)


def name(method: Method) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "your method")


def score(
    call: Call, cases: Sequence[Case], method: Method, *, steps: int = 20, seed: int = 0
) -> list[Tensor]:
    """A score for each shown token of each case."""
    if callable(method):
        with call.bar(len(cases), name(method), True) as bar:
            return [(_theirs(call, case, method), bar.update())[0] for case in cases]
    if method == "random":
        generator = torch.Generator().manual_seed(seed)
        return [torch.rand(len(case.shown), generator=generator) for case in cases]
    if method.startswith("integrated"):
        return probes.integrated_gradients(call, cases, steps, method.endswith("signed"))
    if method in _PROBES:
        return _PROBES[method](call, cases)

    positions = [case.shown.index(case.pos) for case in cases]
    if method == "attention-rollout":
        found = attention.patterns(call, [{call.last: case.row} for case in cases])
        return list(map(attention.rollout, found, positions))
    model, ids = call.host.model, [case.row.ids for case in cases]
    common: dict[str, Any] = {
        "attention_mask": [[k not in c.row.hidden for k in range(len(c.row.ids))] for c in cases],
        "token_type_ids": [case.row.types or [0] * len(case.row.ids) for case in cases],
        "batch_tokens": call.batch_tokens,
        "progress": call.progress,
    }
    if method in BLIND:
        mixes: Any = alti(
            model, ids, measure="l1" if method == "alti" else "l2_norm", keep="rollout", **common
        )
        return [mix.rollout()[pos].clone() for mix, pos in zip(mixes, positions, strict=True)]
    answers, incorrect = [case.answer for case in cases], [case.incorrect for case in cases]
    whys: Any = alti_logit(model, ids, answers, incorrect, pos=positions, **common)
    if method != "alti-logit-support":
        return [why.unrouted if method == "logit" else why.scores for why in whys]
    mixes = alti(model, ids, **common)
    return [
        support(why.direct.sum(1), why.mlp, why.embed, mix.layers, why.pos)
        for why, mix in zip(whys, mixes, strict=True)
    ]


_PROBES: dict[str, Callable[[Call, Sequence[Case]], list[Tensor]]] = {
    "gradient-norm": probes.gradient_norm,
    "gradient-x-input": probes.gradient_x_input,
    "frozen-linear": frozen.frozen_linear,
    "erasure": partial(probes.erasure, zero=False),
    "erasure-zero": partial(probes.erasure, zero=True),
}


def _cases(call: Call, lines: list[tuple[Any, ...]], blind: bool) -> list[Case]:
    cases = []
    for row, answer, incorrect, pos in lines:
        if blind:
            case = Case(row, questions.place(call, row, pos), 0)
        else:
            asked = questions.ask(call, None, row, answer, incorrect, pos, None, None)
            if asked.many:
                raise AltiError("al.attribute explains one position a row. Give pos= as a number.")
            contrast = asked.incorrect[0] if asked.incorrect else None
            case = Case(
                row, asked.positions[0], asked.answers[0] if asked.answers else -1, contrast
            )
        cases.append(replace(case, pos=case.shown[case.pos]))

    unanswered = [k for k, case in enumerate(cases) if case.answer < 0]
    rows, positions = [cases[k].row for k in unanswered], [cases[k].pos for k in unanswered]
    for k, (top, *_) in zip(unanswered, probes.predictions(call, rows, positions), strict=True):
        if (contrast := cases[k].incorrect) is not None:
            questions.check_different(call, [top], [contrast])
        cases[k] = replace(cases[k], answer=top)
    return cases


def _theirs(call: Call, case: Case, method: Callable[..., Any]) -> Tensor:
    ids = torch.tensor(case.row.shown, device=call.host.device)
    found = method(call.host.model, ids, case.answer, case.incorrect)
    try:
        scores = torch.as_tensor(getattr(found, "scores", found)).detach().float().cpu()
    except (TypeError, ValueError, RuntimeError):
        scores = torch.zeros(0)
    if scores.shape != ids.shape or not scores.isfinite().all():
        raise AltiError(
            f"{name(method)} must give one finite score for each of the {len(ids)} ids, but gave "
            f"{str(found)[:60]!r}. Return a tensor of shape [{len(ids)}]."
        )
    return scores
