"""`al.routes`: the graph of the paths that matter for one prediction."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..equations.contributions import kept_share
from ..equations.routes import attention_shares, mlp_share
from ..errors import AltiError
from ..host.adapters import adapt
from ..request import questions
from ..request.memory import Kept
from ..request.request import Call, collect, cpu_copy, cut, in_order
from ..results import Batch, RouteResult
from ..text import inputs
from ..text.positions import Feed, Row
from ..trace import Step
from ..trace.steps import AttentionStep, EditStep, LocalStep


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
    call = Call(
        adapt(model, tokenizer),
        paper=paper,
        invariant=invariant,
        cache=cache,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    if call.host.kind == "encoder-decoder":
        raise AltiError("Routes are for decoders and encoders. Here, use al.alti_plus.")
    if call.host.pools(None) and pos == -1:
        raise AltiError(
            "This model pools all positions, and a graph leads to one. Choose it with pos=."
        )
    call.vocabulary.choose(None, chat_options)
    rows, single = call.encode(input, prepend_bos, attention_mask, token_type_ids)
    places = [questions.place(call, **line) for line in questions.per_row(rows, single, pos=pos)]
    return collect(explain(call, rows, places, threshold), single, str_tokens)


def explain(
    call: Call, rows: Sequence[Row], places: list[int], threshold: float
) -> list[RouteResult]:
    call = call.for_shares()
    results = {}
    parts = call.host.n_layers * call.host.n_heads
    for group, feed in call.batches([{call.last: row} for row in rows], Kept(2 * parts, parts)):
        attention, residual, mlp = _shares(call, feed)
        for b, k in enumerate(group):
            shown = feed[call.last].real(b)
            results[k] = RouteResult(
                attention=cut(attention[b], shown, shown),
                residual=cpu_copy(residual[b, :, shown]),
                mlp=cpu_copy(mlp[b, :, shown]),
                pos=places[k],
                threshold=float(threshold),
                **call.about(rows[k]),
            )
    return in_order(results)


def _shares(call: Call, feed: Feed) -> list[Tensor]:
    """Give the shares of each step.

    What an edit of the stream keeps as its own is missing from the edges that leave it.
    """
    layers: list[list[Tensor]] = []
    passed: Any = None

    def consume(step: Step) -> None:
        nonlocal passed
        if isinstance(step, EditStep):
            share = kept_share(step, "l1")
            passed = share if passed is None else passed * share
        elif isinstance(step, AttentionStep):
            attention, residual = attention_shares(step, feed[call.last].ends)
            attention = pad(attention, (0, 0, 0, 0, 0, call.host.n_heads - attention.shape[1]))
            if passed is not None:
                attention, residual = attention * passed[:, None, None], residual * passed
            layers.append([attention, residual, torch.zeros_like(residual)])
            passed = None
        elif isinstance(step, LocalStep) and step.local is not None:
            layers[-1][2] = mlp_share(step)

    call.capture(feed, consume, last_mlp=True)
    if passed is not None:
        layers[-1][0] *= passed[:, None, :, None]
        layers[-1][1] *= passed
    return [torch.stack([u.cpu() for u in shares], 1) for shares in zip(*layers, strict=True)]
