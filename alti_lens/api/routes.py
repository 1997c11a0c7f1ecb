"""`al.routes`: the graph of the paths that matter for one prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import AltiError
from ..methods.alti.routes import explain
from ..request import questions
from ..request.request import Request, collect
from ..results import Batch, RouteResult
from ..text import inputs


def routes(
    model: Any,
    input: inputs.Input,
    *,
    pos: int | Sequence[int] | Tensor = -1,
    threshold: float = 0.04,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    cache: Any = None,
    paper: bool = False,
    invariant: bool | None = None,
    tokenizer: Any = None,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> RouteResult | Batch[RouteResult]:
    """Find the paths that matter for one prediction, as Information Flow Routes.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        pos: one position, or one for each row. For an encoder, -1 means its mask or [CLS].
        threshold: the share of its step above which an edge is kept.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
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
        A `RouteResult`, or a `Batch` of them.

    Raises:
        AltiError: for an encoder-decoder, for input that does not fit the model, or a run that
            cannot be split exactly.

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
    if request.host.kind == "encoder-decoder":
        raise AltiError("Routes are for decoders and encoders. Here, use al.alti_plus.")
    if request.host.pools(None) and pos == -1:
        raise AltiError(
            "This model pools all positions, and a graph leads to one. Choose it with pos=."
        )
    rows, single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    places = [questions.place(request, **line) for line in questions.per_row(rows, single, pos=pos)]
    return collect(explain(request, rows, places, threshold), single, str_tokens)
