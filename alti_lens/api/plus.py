"""`al.alti_plus`: how much each target token draws on the source, and on the target so far."""

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from typing import Any

from torch import Tensor

from ..errors import AltiError, check_count
from ..kernels.reduction import Measure
from ..methods.alti.plus import explain, generated, require_generator
from ..request.request import Request, collect
from ..results import Batch, PlusResult
from ..text import inputs, targets
from ..text.positions import Row
from ..text.targets import Target


def alti_plus(
    model: Any,
    source: inputs.Input,
    target: inputs.Input | None = None,
    *,
    max_new_tokens: int = 128,
    source_language: str | None = None,
    target_language: str | None = None,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    target_mask: Tensor | None = None,
    cache: Any = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Any = None,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> PlusResult | Batch[PlusResult]:
    """Measure how much each token of a translation or an answer relies on the source.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        source: as the input of `alti`. For a decoder-only model, the prompt.
        target: text or ids to force. Ids are the labels, not the shifted decoder input. By default
            the model's own greedy output.
        max_new_tokens: the longest output that the model may generate.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        measure: `"l1"` is ALTI; `"l2_norm"` is the earlier measure that it corrects.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        target_mask: 1 for each real token of padded target ids.
        cache: an `ActivationCache` of this input, used in place of a forward pass.
        paper: give the authors' numbers: raw weights and logits, the sink left in the first token,
            and no BOS unless you ask for one.
        invariant: use the form that is the same under every weight processing. By default it is
            on, except for an encoder's or an encoder-decoder's shares.
        tokenizer: for a model that does not hold its own.
        str_tokens: a label for each input token, for a model without a tokenizer.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        A `PlusResult`, or a `Batch` of them.

    Raises:
        AltiError: for an encoder, for input that does not fit the model, or a run that cannot be
            split exactly.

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
        raise AltiError("target_language= is for encoder-decoders. Leave it out.")
    rows, single = request.encode(source, prepend_bos, attention_mask, what="source")
    if any(row.reply for row in rows):
        if target is not None or not all(row.reply for row in rows):
            raise AltiError(
                "A chat that ends with the assistant's message has that as its target. End every "
                "chat so and leave target= out, or end none so."
            )
        rows, target = map(list, zip(*(row.without_reply() for row in rows), strict=True))
    if target is not None:
        wanted = _given(request, target, target_mask, rows, target_language)
    elif cache is not None:
        raise AltiError("A cache holds a finished run. Give its target too.")
    else:
        wanted = generated(request, rows, max_new_tokens, target_language)
    return collect(explain(request, rows, wanted), single, str_tokens)


def _given(
    request: Request, target: Any, mask: Any, rows: list[Row], language: str | None
) -> list[Target]:
    items, single = inputs.split(request.vocabulary, target, "target")
    if len(items) != len(rows):
        raise AltiError(
            f"There are {len(items)} target(s) for {len(rows)} source(s). Give one each."
        )
    if mask is not None:
        items = [row.shown for row in request.encode(target, attention_mask=mask, what="target")[0]]
    else:
        items = [_unmasked(item) if inputs.is_encoding(item) else item for item in items]
    names = ["The target"] if single else [f"Row {k} of the target" for k in range(len(rows))]
    return [
        targets.given(request.vocabulary, row, item, language, name)
        for row, item, name in zip(rows, items, names, strict=True)
    ]


def _unmasked(encoding: Mapping[str, Any]) -> list[int]:
    mask = encoding.get("attention_mask") or repeat(1)
    return list(compress(encoding["input_ids"], mask))
