"""`al.alti_plus`: how much each target token draws on the source, and on the target so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, repeat

from ..errors import AltiError, check_count, option
from ..kernels.reduction import Measure
from ..methods.alti.plus import explain, generated, require_generator
from ..request.argument_types import (
    Cache,
    ChatOptions,
    Labels,
    Mask,
    Model,
    Tokenizer,
)
from ..request.request import Request, collect
from ..results import Batch, PlusResult
from ..text import inputs, targets
from ..text.inputs import Input
from ..text.positions import Row
from ..text.targets import Target


def alti_plus(
    model: Model,
    source: Input,
    target: Input | None = None,
    *,
    max_new_tokens: int = 128,
    source_language: str | None = None,
    target_language: str | None = None,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    target_mask: Mask | None = None,
    cache: Cache | None = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Tokenizer | None = None,
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> PlusResult | Batch[PlusResult]:
    """Measure how much each token of a translation or an answer relies on the source.

    ALTI+ divides each generated token's prediction between the source tokens and the target tokens
    before it. A translation that draws little on its source may be a hallucination. For a
    decoder-only model, the source is the prompt and the target is the answer.

    Args:
        model: A TransformerLens or Hugging Face model, such as `al.load` returns.
        source: The text to translate, or the prompt, in any form that `alti` takes as its input.
        target: The output to explain, as text or ids. Ids are the labels, not the shifted decoder
            input. The default is the model's own greedy output.
        max_new_tokens: The most tokens that the model may generate.
        source_language: The tag of the source's language, for a multilingual model.
        target_language: The tag of the target's language, for a multilingual translation model.
        measure: How a contribution is measured. `"l1"` is ALTI. `"l2_norm"` is the earlier measure
            that ALTI corrects.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding.
        target_mask: For padded target ids, 1 at each real token and 0 at padding.
        cache: An `ActivationCache` of this input, which is read in place of a forward pass.
        paper: Whether to reproduce the authors' numbers. This uses raw weights and logits, counts
            the attention sink as part of the first token, and adds no BOS unless you ask for one.
        invariant: Whether to use the variant of ALTI that is not changed by TransformerLens's
            weight processing (folding and centring). It is on by default, except for the token
            shares of an encoder or an encoder-decoder.
        tokenizer: The tokenizer, for a model that does not hold its own.
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `PlusResult`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the model is an encoder, the input does not fit the model, or the forward pass
            cannot be decomposed exactly.

    >>> t5, source = al.load("google-t5/t5-small"), "translate English to German: My house"
    >>> al.alti_plus(t5, source).target_text
    'Mein Haus'
    """
    check_count("max_new_tokens", max_new_tokens)
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        source_language=source_language,
        measure=measure,
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    require_generator(request)
    if request.host.kind == "decoder" and target_language is not None:
        raise AltiError(f"{option('target_language')} is for encoder-decoders. Leave it out.")
    rows, is_single = request.encode(source, prepend_bos, attention_mask, what="source")
    if any(row.reply for row in rows):
        if target is not None or not all(row.reply for row in rows):
            raise AltiError(
                "A chat that ends with the assistant's message has that as its target. End every "
                f"chat so and leave {option('target')} out, or end none so."
            )
        rows, target = map(list, zip(*(row.without_reply() for row in rows), strict=True))
    if target is not None:
        row_targets = _encode_targets(request, target, target_mask, rows, target_language)
    elif cache is not None:
        raise AltiError("A cache holds a finished run. Give its target too.")
    else:
        row_targets = generated(request, rows, max_new_tokens, target_language)
    return collect(explain(request, rows, row_targets), is_single, str_tokens)


def _encode_targets(
    request: Request, target: Input, mask: Mask | None, rows: list[Row], language: str | None
) -> list[Target]:
    """Return the user's target for each source row, without its padding."""
    items, is_single = inputs.split(request.vocabulary, target, "target")
    if len(items) != len(rows):
        raise AltiError(
            f"There are {len(items)} target(s) for {len(rows)} source(s). Give one each."
        )
    if mask is not None:
        target_rows, _ = request.encode(target, attention_mask=mask, what="target")
        items = [row.shown for row in target_rows]
    else:
        for k, item in enumerate(items):
            if inputs.is_encoding(item):
                items[k] = _unmasked(item)
    names = ["The target"]
    if not is_single:
        names = [f"Row {k} of the target" for k in range(len(rows))]
    return [
        targets.encode_target(request.vocabulary, row, item, language, name)
        for row, item, name in zip(rows, items, names, strict=True)
    ]


def _unmasked(encoding: Mapping[str, Sequence[int]]) -> list[int]:
    """Return the ids of a tokenizer's output without those that its mask hides."""
    mask = encoding.get("attention_mask") or repeat(1)
    return list(compress(encoding["input_ids"], mask))
