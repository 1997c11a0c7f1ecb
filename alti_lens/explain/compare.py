"""`al.compare`: ALTI beside direct logit attribution and patching."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..baselines import BASELINES
from ..baselines.patching import Circuit
from ..calls import questions
from ..calls.call import Call
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..results import Batch, Comparison
from ..text import inputs
from ..text.positions import Row
from . import alti, logit
from .logit import Answer
from .routes import routes

_CIRCUITS = {name.replace("-", "_"): method for name, method in BASELINES.items() if method.circuit}
METHODS = ("alti", "alti_logit", "direct_logit_attribution", *_CIRCUITS)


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
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        clean: one prompt, or several of one length.
        corrupted: the same with the evidence changed. The two patching methods need it.
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
        methods: any of alti, alti_logit, direct_logit_attribution, attribution_patching and
            activation_patching. By default all that the arguments allow.
        pos: where the prediction is made.
        prepend_bos: for a decoder's text; by default what the model does. The papers use False.
        progress: show a bar for work that takes a while.

    Returns:
        A `Comparison`.

    Raises:
        AltiError: if clean and corrupted prompts do not pair off, or for input that does not fit
            the model, or a run that cannot be split exactly.

    >>> both = al.compare(al.load("gpt2"), "The keys to the cabinet", None, " are", " is")
    >>> both.methods
    ('alti', 'alti_logit', 'direct_logit_attribution')
    """
    call = Call(adapt(model), progress=progress)
    if call.host.kind != "decoder":
        raise AltiError("al.compare is for decoder-only models. Here, use al.alti_logit.")
    patching = [name for name, method in _CIRCUITS.items() if method.needs_corrupted]
    if methods is None:
        methods = [name for name in METHODS if corrupted is not None or name not in patching]
    given = [methods] if isinstance(methods, str) else methods or [""]
    methods = tuple(dict.fromkeys(check_choice("method", method, METHODS) for method in given))
    if corrupted is None and set(methods) & set(patching):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")
    if not isinstance(pos := inputs.plain(pos), int):
        raise AltiError("pos must be one position, the same for every prompt.")

    good = _rows(call, clean, prepend_bos, "clean input")
    bad = good if corrupted is None else _rows(call, corrupted, prepend_bos, "corrupted input")
    if (len(bad), len(bad[0].ids)) != (len(good), len(good[0].ids)):
        raise AltiError(
            f"The clean input is {len(good)} x {len(good[0].ids)} tokens and the corrupted one "
            f"{len(bad)} x {len(bad[0].ids)}. Patching goes by position: swap words of equal "
            "length."
        )
    if corrupted is not None and bad == good:
        raise AltiError("The corrupted input equals the clean one. Change its evidence.")

    tokens = {"answer_tokens": answer_tokens, "incorrect_tokens": incorrect_tokens}
    asked = [
        questions.ask(call, **line, pos=pos) for line in questions.per_row(good, False, **tokens)
    ]
    if len({question.goal.incorrect is None for question in asked}) > 1:
        raise AltiError("Give an incorrect answer for every prompt, or for none.")
    whys = logit.explain(call, asked)
    twins = [
        replace(question, row=row, goals=[replace(question.goal, answer=why.answer_id)])
        for question, row, why in zip(asked, bad, whys, strict=True)
    ]

    def circuits(method: str) -> list[Circuit]:
        if method in _CIRCUITS:
            return _CIRCUITS[method].circuit(call, asked, twins)  # type: ignore[misc]
        if method != "alti":
            return [
                (why.heads, why.scores if method == "alti_logit" else why.unrouted) for why in whys
            ]
        graphs: Any = routes(model, [row.ids for row in good], pos=pos, progress=progress)
        pairs = zip(graphs, alti.explain(call, good, every_layer=False), strict=True)
        return [(graph.attention[:, :, pos].sum(-1), mix.rollout()[pos]) for graph, mix in pairs]

    means = [
        [torch.stack(side).mean(0) for side in zip(*circuits(m), strict=True)] for m in methods
    ]
    heads, scores = map(torch.stack, zip(*means, strict=True))
    labels = Batch(whys).mean()._tokens
    return Comparison(
        methods=methods, head_scores=heads, token_scores=scores, _tokens=labels, info=whys[0].info
    )


def _rows(call: Call, input: inputs.Input, prepend_bos: bool | None, what: str) -> list[Row]:
    rows, _ = inputs.encode(call.vocabulary, input, prepend_bos, what=what)
    if len(lengths := {len(row.ids) for row in rows}) > 1:
        raise AltiError(
            f"The prompts of the {what} have {min(lengths)} to {max(lengths)} tokens. Scores are "
            "averaged by position, so give prompts of one template and length."
        )
    return rows
