"""`al.alti`: how much each token contributes to each other token, in every layer."""

from __future__ import annotations

from typing import Literal

from ..errors import check_choice
from ..kernels.reduction import Measure
from ..methods.alti.shares import explain
from ..request.argument_types import (
    Cache,
    ChatOptions,
    Labels,
    Mask,
    Model,
    Tokenizer,
)
from ..request.request import Request, collect
from ..results import AltiResult, Batch
from ..text.inputs import Input


def alti(
    model: Model,
    input: Input,
    *,
    measure: Measure = "l1",
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    token_type_ids: Mask | None = None,
    cache: Cache | None = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Tokenizer | None = None,
    keep: Literal["layers", "rollout"] = "layers",
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> AltiResult | Batch[AltiResult]:
    """Measure how much each token contributes to each other token, in every layer.

    Use this to see how a decoder or an encoder mixes its tokens, whatever it predicts. Each layer
    gets a matrix whose rows are destination tokens and whose columns are source tokens. Unlike
    attention weights, the matrices account for the value vectors, the residual connection and the
    norm. Chaining the matrices (the rollout) traces each position back to the input tokens.

    To explain one prediction, use `alti_logit`. For an encoder-decoder, use `alti_plus`.

    Args:
        model: A TransformerLens or Hugging Face model, such as `al.load` returns.
        input: A text, a list of token ids, a chat, or a `(first, second)` pair of texts for an
            encoder. A list of these, or a 2-D tensor of ids, is a batch.
        measure: How a contribution is measured. `"l1"` is ALTI. `"l2_norm"` is the earlier measure
            that ALTI corrects.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding.
        token_type_ids: For an encoder's ids, the segment that each token belongs to.
        cache: An `ActivationCache` of this input, which is read in place of a forward pass.
        paper: Whether to reproduce the authors' numbers. This uses raw weights and logits, counts
            the attention sink as part of the first token, and adds no BOS unless you ask for one.
        invariant: Whether to use the variant of ALTI that is not changed by TransformerLens's
            weight processing (folding and centring). It is on by default, except for the token
            shares of an encoder or an encoder-decoder.
        tokenizer: The tokenizer, for a model that does not hold its own.
        keep: `"layers"` keeps a matrix for each layer. `"rollout"` keeps only their running
            product, which saves memory.
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        An `AltiResult`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the input does not fit the model, or the forward pass cannot be decomposed
            exactly.

    >>> mix = al.alti(al.load("gpt2"), "The keys to the cabinet")
    >>> mix.layers.shape
    torch.Size([12, 6, 6])
    """
    check_choice("keep", keep, ("layers", "rollout"))
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        measure=measure,
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    rows, is_single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    return collect(explain(request, rows, keep == "layers"), is_single, str_tokens)
