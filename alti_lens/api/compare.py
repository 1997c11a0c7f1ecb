"""`al.compare`: ALTI beside direct logit attribution and patching."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from ..errors import AltiError, log
from ..methods import registry
from ..methods.circuits import comparison
from ..methods.registry import Method
from ..request import pairs
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results import Comparison
from ..text import inputs
from .logit import Answer


def compare(
    model: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    methods: Sequence[str] | None = None,
    patching: Literal["noising", "denoising"] | None = None,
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
            activation_patching and secants. By default all that the arguments and model allow. A
            method of `attribute` scores only the tokens.
        patching: for attribution and activation patching. "noising", the default, corrupts one
            activation of the clean run. "denoising" restores one in the corrupted run.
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
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        paper=paper,
        invariant=invariant,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if request.host.kind == "encoder-decoder":
        raise AltiError("al.compare is for decoders and encoders. Here, use al.alti_logit.")
    chosen = _chosen(methods, corrupted is not None, patching)
    objective = ObjectiveArguments(
        answer_tokens=answer_tokens,
        incorrect_tokens=incorrect_tokens,
        direction=direction,
        metric=metric,
        at=at,
        pos=pos,
    )
    with request.without_autocast():
        request, given = pairs.parse(
            request,
            clean,
            corrupted,
            objective,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
            spans=spans,
            str_tokens=str_tokens,
        )
        found = {}
        for method in chosen:
            try:
                found[method.name.replace("-", "_")] = comparison.score(request, given, method)
            except AltiError as reason:
                if methods is not None or method.name != "secants":
                    raise
                log.info("Secants are left out: %s", reason)
    heads, tokens = map(torch.stack, zip(*found.values(), strict=True))
    return Comparison(
        methods=tuple(found),
        head_scores=heads.mean(1),
        token_scores=tokens.mean(1),
        _head_rows=heads,
        _token_rows=tokens,
        **pairs.about(request.for_logits(), given),
    )


def _chosen(names: Sequence[str] | None, has_corrupted: bool, patching: str | None) -> list[Method]:
    """Return the methods of these names. By default, all that score heads and can run."""
    if names is None:
        known = registry.methods("heads").values()
        names = [m.name for m in known if m.heads and (has_corrupted or not m.needs_corrupted)]
    found = [
        registry.find(name, "heads")
        for name in ([names] if isinstance(names, str) else names or [""])
    ]
    methods = list({method.name: method for method in found}.values())
    if not has_corrupted and any(method.needs_corrupted for method in methods):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")
    if patching is not None and not any("patching" in method.options for method in methods):
        raise registry.unread_option("patching")
    return [m.with_options(patching=patching) if "patching" in m.options else m for m in methods]
