"""`al.qk`: why a head attends where it does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.rollout import route_each
from ..errors import AltiError
from ..host.interventions.scores import score_and_directions
from ..methods.alti import logit
from ..request import memory
from ..request.questions import Objective, Question
from ..request.request import Request, collect, in_order
from ..results.qk import QKResult
from ..text import inputs
from ..text.positions import ModelInputs, Padded
from ..text.tokens import Tokens
from ..trace.graph import Graph


def qk(
    model: Any,
    input: inputs.One,
    head: str | tuple[int, int],
    *,
    dest: int | str = -1,
    src: int | str,
    against: int | str | None = None,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    str_tokens: Sequence[Any] | None = None,
) -> QKResult:
    """Split one attention score by what wrote its query, by what wrote its key, and by token.

    Args:
        model: a decoder.
        input: one text, chat or row of ids.
        head: such as "L5H5", or `(5, 5)`.
        dest: the position that attends, or its token's text. A BOS counts.
        src: the position that it attends to, or its token's text.
        against: another source, whose score is subtracted. A softmax heeds only such differences.
        prepend_bos: for text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        tokenizer: for a model that does not hold its own.
        str_tokens: a label for each input token, for a model without a tokenizer.

    Returns:
        A `QKResult`.

    Raises:
        AltiError: for a source that the head cannot see, or a model that cannot be split in this
            way.

    >>> look = al.qk(al.load("gpt2"), "red fox ran far. A blue fox", "L5H5", src=3, against=4)
    >>> max(look.by_key, key=look.by_key.get)
    'L4H11'
    """
    request = Request.of(model, tokenizer, chat_options=chat_options)
    rows, _ = request.encode(input, prepend_bos)
    if len(rows) > 1 or rows[0].hidden:
        raise AltiError("al.qk explains one score of one input. Give a single prompt.")
    if request.host.hooks:
        raise AltiError("al.qk cannot follow edits of a query or a key. Remove your hooks.")
    row, graph = rows[0], Graph(layers=len(request.host.layers()), heads=request.host.n_heads)
    about = request.about(row)
    layer, index = divmod(graph.sender(head) - 1, graph.heads + 1)
    if layer < 0 or index == graph.heads:
        raise AltiError(f"{head!r} is no head. Name one such as 'L0H0'.")
    dest, src = (_position(about["_tokens"], one) for one in (dest, src))
    weights = {src: 1.0}
    if against is not None:
        against = _position(about["_tokens"], against)
        weights[against] = weights.get(against, 0) - 1
    request.require_memory([row], replace(memory.for_forward(request.host), patterns=3))
    with request.without_autocast():
        model_inputs: ModelInputs = {request.last: Padded.of([row])}
        score, query, key = score_and_directions(
            request.host, model_inputs, layer, index, dest, weights
        )
    request = replace(request, place=request.host.place(f"blocks.{layer}.hook_resid_pre"))
    reads = [(dest, query[dest]), *((position, key[position]) for position in weights)]
    asked = [Question(row, [Objective(pos, metric=partial(_along, w))]) for pos, w in reads]
    with request.without_autocast():
        explained = in_order(dict(logit.each(request, asked, with_layers=True)))
        each = [_parts(one, graph, layer) for one in explained]
    (by_query, query_tokens), *keys = each
    by_key, key_tokens = (torch.stack(parts).sum(0) for parts in zip(*keys, strict=True))
    result = QKResult(
        score=score,
        query_tokens=query_tokens,
        key_tokens=key_tokens,
        head=graph.senders[graph.sender(head)],
        dest=dest,
        src=src,
        against=against,
        _query=torch.cat([by_query, (score - by_query.sum())[None]]),
        _key=torch.cat([by_key, (score - by_key.sum())[None]]),
        _senders=(*graph.senders[: len(by_query)], "bias"),
        **about,
    )
    return collect([result], True, str_tokens)


def _position(tokens: Tokens, given: Any) -> int:
    found = tokens.find(given)
    if len(found) > 1:
        raise AltiError(f"{given!r} is the tokens at {found}. Give one of those positions.")
    return found[0]


def _along(direction: Tensor, stream: Tensor) -> Tensor:
    return stream @ direction.to(stream)


def _parts(
    explained: logit.Explained, graph: Graph, layer: int
) -> tuple[Float[Tensor, " sender"], Float[Tensor, " src"]]:
    """Give what each earlier sender adds along a direction, and the same by input token."""
    why = explained.result
    by_sender = torch.cat(
        [why.embed[None], torch.cat([why.heads, why.mlp[:, None]], 1)[:layer].flatten()]
    )
    # An MLP's part goes to the tokens that its input was made of.
    size = len(explained.layers[0]) if layer else why.pos + 1
    from_mlps = why.mlp.new_zeros(1 + layer, size)
    from_mlps[1:, why.pos] = why.mlp[:layer]
    tokens = why.scores.clone()
    tokens[:size] += route_each(from_mlps, explained.layers[:layer]).sum(0)
    # The sink, and what the heads pass on whatever they read, rest on the first position.
    tokens[0] += by_sender.sum() - tokens.sum()
    return by_sender, tokens
