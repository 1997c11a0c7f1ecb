"""`al.qk`: why a head attends where it does.

1. Read the attention score, and the directions in the residual stream along which the query and
   the key change it.
2. Explain the residual stream along each direction with ALTI-Logit.
3. Sum the parts by sender (the embedding, a head or an MLP) and by input token.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ..equations.rollout import route_each
from ..errors import AltiError
from ..host.interventions.scores import score_and_directions
from ..methods.alti import logit
from ..request import memory
from ..request.argument_types import (
    ChatOptions,
    Labels,
    Model,
    Tokenizer,
)
from ..request.questions import Objective, Question
from ..request.request import Request, collect, in_order
from ..results.qk import QKResult
from ..text.inputs import SingleInput
from ..text.positions import ModelInputs, Padded
from ..text.tokens import Tokens
from ..trace.graph import Graph


def qk(
    model: Model,
    input: SingleInput,
    head: str | tuple[int, int],
    *,
    dest: int | str = -1,
    src: int | str,
    against: int | str | None = None,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    tokenizer: Tokenizer | None = None,
    str_tokens: Labels | None = None,
) -> QKResult:
    """Explain why a head attends from one position to another.

    The attention score before the softmax is split in two ways: among the components that wrote the
    query, and among the components that wrote the key. Each split is also traced back to the input
    tokens.

    Args:
        model: A TransformerLens or Hugging Face decoder, such as `al.load` returns.
        input: One text, chat or list of ids.
        head: The head, such as `"L5H5"` or `(5, 5)`.
        dest: The position that attends, or the text of its token. A BOS counts as a position.
        src: The position that is attended to, or the text of its token.
        against: A second source position, whose score is subtracted. A softmax depends only on such
            differences.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        tokenizer: The tokenizer, for a model that does not hold its own.
        str_tokens: A label for each input token, for a model without a tokenizer.

    Returns:
        A `QKResult`.

    Raises:
        AltiError: If the head cannot see the source position, or the model's scores cannot be split
            in this way.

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
    row = rows[0]
    graph = Graph(layers=len(request.host.layers()), heads=request.host.n_heads)
    common_fields = request.about(row)
    layer, index = divmod(graph.sender(head) - 1, graph.heads + 1)
    if layer < 0 or index == graph.heads:
        raise AltiError(f"{head!r} is no head. Name one such as 'L0H0'.")
    dest, src = (_position(common_fields["_tokens"], token) for token in (dest, src))
    source_weights = {src: 1.0}
    if against is not None:
        against = _position(common_fields["_tokens"], against)
        source_weights[against] = source_weights.get(against, 0) - 1
    request.require_memory([row], replace(memory.for_forward(request.host), patterns=3))
    with request.without_autocast():
        model_inputs: ModelInputs = {request.last: Padded.of([row])}
        score, query, key = score_and_directions(
            request.host, model_inputs, layer, index, dest, source_weights
        )
    request = replace(request, place=request.host.place(f"blocks.{layer}.hook_resid_pre"))
    reads = [(dest, query[dest]), *((position, key[position]) for position in source_weights)]
    questions = [
        Question(row, [Objective(pos, metric=partial(_along, vector))]) for pos, vector in reads
    ]
    with request.without_autocast():
        explained = in_order(dict(logit.explain_each(request, questions, with_layers=True)))
        splits = [_parts(item, graph, layer) for item in explained]
    (by_query, query_tokens), *keys = splits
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
        **common_fields,
    )
    return collect([result], True, str_tokens)


def _position(tokens: Tokens, token: int | str) -> int:
    """Return the one position that a number or a token's text names."""
    positions = tokens.find(token)
    if len(positions) > 1:
        raise AltiError(f"{token!r} is the tokens at {positions}. Give one of those positions.")
    return positions[0]


def _along(direction: Tensor, stream: Tensor) -> Tensor:
    return stream @ direction.to(stream)


def _parts(
    explained: logit.Explained, graph: Graph, layer: int
) -> tuple[Float[Tensor, " sender"], Float[Tensor, " src"]]:
    """Return what each earlier sender adds along a direction, and the same by input token."""
    result = explained.result
    by_sender = torch.cat(
        [result.embed[None], torch.cat([result.heads, result.mlp[:, None]], 1)[:layer].flatten()]
    )
    # An MLP's part goes to the tokens that its input was made of.
    size = len(explained.layers[0]) if layer else result.pos + 1
    from_mlps = result.mlp.new_zeros(1 + layer, size)
    from_mlps[1:, result.pos] = result.mlp[:layer]
    tokens = result.scores.clone()
    tokens[:size] += route_each(from_mlps, explained.layers[:layer]).sum(0)
    # The first position gets the rest: the attention sink, and the heads' constant outputs.
    tokens[0] += by_sender.sum() - tokens.sum()
    return by_sender, tokens
