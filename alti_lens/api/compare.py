"""`al.compare`: ALTI beside direct logit attribution and patching."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..errors import AltiError, log
from ..methods import registry
from ..methods.circuits import comparison
from ..methods.registry import Method
from ..request import pairs
from ..request.argument_types import (
    Answers,
    ChatOptions,
    Direction,
    Labels,
    Mask,
    Metrics,
    Model,
    NamedSpans,
    Patching,
    Position,
    Tokenizer,
)
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results import Comparison
from ..text.inputs import Input


def compare(
    model: Model,
    clean: Input,
    corrupted: Input | None = None,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    methods: Sequence[str] | None = None,
    patching: Patching | None = None,
    direction: Direction | None = None,
    metric: Metrics = None,
    at: str | None = None,
    pos: Position = -1,
    spans: NamedSpans | None = None,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Tokenizer | None = None,
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Score a model's heads and input tokens by several methods, averaged over the prompts.

    Use this to see where ALTI agrees with direct logit attribution and with patching. The patching
    methods run only if you pass corrupted prompts.

    Args:
        model: A TransformerLens or Hugging Face decoder or encoder, such as `al.load` returns.
        clean: One prompt, or several prompts of any lengths.
        corrupted: For each clean prompt, a prompt with as many tokens in which the evidence is
            changed. The patching methods need it.
        answer_tokens: The token or class to explain, in any form that `alti_logit` takes.
        incorrect_tokens: A second answer, whose logit is subtracted, as in `alti_logit`.
        methods: Any of `"alti"`, `"alti_logit"`, `"direct_logit_attribution"`,
            `"attribution_patching"`, `"activation_patching"` and `"secants"`. The default is all
            that the arguments and the model allow. A method of `attribute` scores only the tokens.
        patching: The direction of attribution patching and activation patching. `"noising"`, the
            default, corrupts one activation of the clean run. `"denoising"` restores one activation
            of the corrupted run.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: `"logprob"` or a function of the activation, as in `alti_logit`.
        at: The hook point whose activation is read, such as `"blocks.8.hook_resid_pre"`. The
            default is the logits. With answers and no function as the metric, this is the logit
            lens.
        pos: The position of the prediction: one for all rows, or one for each row.
        spans: A dict from names to texts or positions, such as `{"IO": "Mary", "S": 3}`, or one
            such dict for each row. Tokens are then scored by name, and all other tokens form one
            group. Rows of unequal length are always scored this way.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding. It applies to the
            clean and the corrupted ids.
        paper: Whether to reproduce the authors' numbers. This uses raw weights and logits, counts
            the attention sink as part of the first token, and adds no BOS unless you ask for one.
        invariant: Whether to use the variant of ALTI that is not changed by TransformerLens's
            weight processing (folding and centring). It is on by default, except for the token
            shares of an encoder or an encoder-decoder.
        tokenizer: The tokenizer, for a model that does not hold its own.
        str_tokens: A label for each clean token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `Comparison`, with each method's scores for the heads and for the tokens.

    Raises:
        AltiError: If the clean and the corrupted prompts do not pair off, the input does not fit
            the model, or the forward pass cannot be decomposed exactly.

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
    if request.host.kind not in registry.FUNCTIONS["compare"].kinds:
        raise AltiError("al.compare is for decoders and encoders. Here, use al.alti_logit.")
    chosen = _choose_methods(methods, corrupted is not None, patching)
    objective = ObjectiveArguments(
        answer_tokens=answer_tokens,
        incorrect_tokens=incorrect_tokens,
        direction=direction,
        metric=metric,
        at=at,
        pos=pos,
    )
    with request.without_autocast():
        request, prompt_pairs = pairs.parse(
            request,
            clean,
            corrupted,
            objective,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
            spans=spans,
            str_tokens=str_tokens,
        )
        scores = {}
        for method in chosen:
            try:
                scores[method.name.replace("-", "_")] = comparison.score(
                    request, prompt_pairs, method
                )
            except AltiError as reason:
                if methods is not None or method.name != "secants":
                    raise
                log.info("Secants are left out: %s", reason)
    heads, tokens = map(torch.stack, zip(*scores.values(), strict=True))
    fields = pairs.about(request.for_logits(), prompt_pairs)
    fields |= pairs.named_inputs(request, prompt_pairs[0])
    if corrupted is None:
        del fields["_corrupted"]
    return Comparison(
        methods=tuple(scores),
        head_scores=heads.mean(1),
        token_scores=tokens.mean(1),
        _head_rows=heads,
        _token_rows=tokens,
        **fields,
    )


def _choose_methods(
    names: Sequence[str] | None, has_corrupted: bool, patching: str | None
) -> list[Method]:
    """Return the methods of these names. By default, return all that score heads and can run."""
    if names is None:
        known = registry.methods("heads").values()
        names = [m.name for m in known if m.heads and (has_corrupted or not m.needs_corrupted)]
    if isinstance(names, str):
        names = [names]
    # An empty list is refused as an unknown name is, with a message that lists the methods.
    found = [registry.find(name, "heads") for name in names or [""]]
    methods = list({method.name: method for method in found}.values())
    if not has_corrupted and any(method.needs_corrupted for method in methods):
        raise AltiError("Patching needs a corrupted prompt of the same length. Give corrupted=.")
    if patching is not None and not any("patching" in method.options for method in methods):
        raise registry.unread_option("patching")
    for k, method in enumerate(methods):
        if "patching" in method.options:
            methods[k] = method.with_options(patching=patching)
    return methods
