"""`al.routes`: the graph of the paths that matter for one prediction."""

from __future__ import annotations

from ..errors import AltiError
from ..methods import registry
from ..methods.alti.routes import explain
from ..request import questions
from ..request.argument_types import (
    Cache,
    ChatOptions,
    Labels,
    Mask,
    Model,
    Position,
    Tokenizer,
)
from ..request.request import Request, collect
from ..results import Batch, RouteResult
from ..text.inputs import Input


def routes(
    model: Model,
    input: Input,
    *,
    pos: Position = -1,
    threshold: float = 0.04,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    token_type_ids: Mask | None = None,
    cache: Cache | None = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Tokenizer | None = None,
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> RouteResult | Batch[RouteResult]:
    """Find the paths through the model that matter for one prediction (Information Flow Routes).

    The search starts at the predicting position in the last layer, and follows the edges whose ALTI
    contribution is above a threshold. It needs no corrupted prompt.

    Args:
        model: A TransformerLens or Hugging Face model, such as `al.load` returns.
        input: A text, a list of token ids, a chat, or a `(first, second)` pair of texts for an
            encoder. A list of these, or a 2-D tensor of ids, is a batch.
        pos: The position of the prediction: one for all rows, or one for each row. For an encoder,
            -1 means its mask or [CLS].
        threshold: An edge is kept if its share of its attention or MLP step is above this.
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
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `RouteResult`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the model is an encoder-decoder, the input does not fit the model, or the
            forward pass cannot be decomposed exactly.

    >>> graph = al.routes(al.load("gpt2"), "The keys to the cabinet")
    >>> graph.heads.shape
    torch.Size([12, 12])
    """
    if not 0 <= threshold < 1:
        raise AltiError(f"threshold={threshold} is a share, so it must be from 0 to below 1.")
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if request.host.kind not in registry.FUNCTIONS["routes"].kinds:
        raise AltiError("Routes are for decoders and encoders. Here, use al.alti_plus.")
    if request.host.pools(None) and pos == -1:
        raise AltiError(
            "This model pools all positions, and a graph leads to one. Choose it with pos=."
        )
    rows, is_single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    row_arguments = questions.per_row(rows, is_single, pos=pos)
    positions = [questions.find_position(request, **arguments) for arguments in row_arguments]
    return collect(explain(request, rows, positions, threshold), is_single, str_tokens)
