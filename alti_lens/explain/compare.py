"""`al.compare`: ALTI beside direct logit attribution and patching."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import AltiError, check_choice
from ..host import patching
from ..host.adapters.base import Host
from ..results import Comparison, LogitResult
from ..text import inputs
from ..text.vocabulary import Vocabulary
from .alti import alti
from .logit import Answer, alti_logit
from .routes import routes

METHODS = (
    "alti",
    "alti_logit",
    "direct_logit_attribution",
    "attribution_patching",
    "activation_patching",
)


def compare(
    model: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    methods: Sequence[str] | None = None,
    pos: int = -1,
    prepend_bos: bool | None = None,
    progress: bool = True,
) -> Comparison:
    """Score a decoder's heads and input tokens by several methods, averaged over the prompts.

    Args:
        clean: one prompt, or several of one length.
        corrupted: the same with the evidence changed. The two patching methods need it.
        methods: any of alti, alti_logit, direct_logit_attribution, attribution_patching and
            activation_patching. By default all that the arguments allow.
    """
    host = Host(model)
    if host.kind != "decoder":
        raise AltiError("al.compare is for decoder-only models. Here, use al.alti_logit.")
    if methods is None:
        methods = METHODS[: 3 if corrupted is None else None]
    methods = tuple(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    for method in methods or ("",):
        check_choice("method", method, METHODS)
    if corrupted is None and any("patching" in method for method in methods):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")
    if not isinstance(pos, int):
        raise AltiError("pos must be one position, the same for every prompt.")

    good = _ids(host, clean, prepend_bos, "clean input")
    bad = good if corrupted is None else _ids(host, corrupted, prepend_bos, "corrupted input")
    if bad.shape != good.shape:
        raise AltiError(
            f"The clean input is {len(good)} x {good.shape[1]} tokens and the corrupted one "
            f"{len(bad)} x {bad.shape[1]}. Patching goes by position: swap words of equal length."
        )
    if corrupted is not None and bad.equal(good):
        raise AltiError("The corrupted input equals the clean one. Change its evidence.")

    whys: Any = alti_logit(model, good.tolist(), answer_tokens, incorrect_tokens, pos=pos)
    answer = torch.tensor([why.answer_id for why in whys], device=host.device)
    incorrect = None
    if any(why.incorrect_id is not None for why in whys):
        if any(why.incorrect_id is None for why in whys):
            raise AltiError("Give an incorrect answer for every prompt, or for none.")
        incorrect = torch.tensor([why.incorrect_id for why in whys], device=host.device)

    def metric(logits: Tensor, rows: slice) -> Tensor:
        def of(ids: Tensor) -> Tensor:
            return logits[:, pos].float().gather(1, ids[rows, None].to(logits.device)).mean()

        return of(answer) if incorrect is None else of(answer) - of(incorrect)

    mean: LogitResult = whys.mean()

    def scores(method: str) -> patching.Scores:
        if method == "alti":
            shares: Any = routes(model, good.tolist(), pos=pos)
            mixes: Any = alti(model, good.tolist(), keep="rollout")
            return shares.mean("attention")[:, :, pos].sum(-1), mixes.mean("rollout")[pos]
        if method == "alti_logit":
            return mean.heads, mean.scores
        if method == "direct_logit_attribution":
            heads = patching.direct_logit_attribution(host, good, answer, incorrect, pos)
            return mean.heads if heads is None else heads, mean.unrouted
        if method == "attribution_patching":
            return patching.attribution_patching(host, good, bad, metric)
        return patching.activation_patching(host, good, bad, metric, progress)

    heads, tokens = zip(*map(scores, methods), strict=True)
    return Comparison(
        methods=methods,
        head_scores=torch.stack(heads),
        token_scores=torch.stack(tokens),
        _tokens=mean._tokens,
        info=whys[0].info,
    )


def _ids(host: Host, input: inputs.Input, prepend_bos: bool | None, what: str) -> Tensor:
    rows, _ = inputs.encode(Vocabulary(host), input, prepend_bos, what=what)
    if len(lengths := {len(row.ids) for row in rows}) > 1:
        raise AltiError(
            f"The prompts of the {what} have {min(lengths)} to {max(lengths)} tokens. Scores are "
            "averaged by position, so give prompts of one template and length."
        )
    return inputs.pad(rows).ids.to(host.device)
