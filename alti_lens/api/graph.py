"""`al.graph`: the graph of one prompt, from tokens through neurons and features to the answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral

from ..errors import AltiError, check_count, option
from ..host.interventions.units import Node, parse_node
from ..methods.graphs import graph as method
from ..request.argument_types import (
    Answers,
    ChatOptions,
    Direction,
    Labels,
    Mask,
    Metrics,
    Model,
    Position,
    Tokenizer,
)
from ..request.objective import ObjectiveArguments
from ..request.request import Request, collect
from ..results import Batch, Graph
from ..text.inputs import Input


def graph(
    model: Model,
    input: Input,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    nodes: int | Iterable[str] = 200,
    trials: int = 50,
    heads: bool = True,
    dictionaries: Sequence[object] = (),
    corpus: Input | None = None,
    direction: Direction | None = None,
    metric: Metrics = None,
    at: str | None = None,
    pos: Position = -1,
    target: Input | None = None,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    tokenizer: Tokenizer | None = None,
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Graph | Batch[Graph]:
    """Trace one prediction from the tokens, through neurons or features, to the answer.

    The edges are exact: those into a node sum to its activation. The nodes that seem to help
    most are also measured, by setting each to zero in the real model. No corrupted prompt is
    needed.

    Args:
        model: A decoder from TransformerLens or Hugging Face, such as `al.load` returns.
        input: A text, a list of token ids or a chat. A list of these is a batch.
        answer_tokens: The token to explain, in any form that `alti_logit` takes. The default is the
            model's top prediction.
        incorrect_tokens: A second answer, whose logit is subtracted, as in `alti_logit`.
        nodes: How many neurons and features to keep, or their names, such as `["L10N1085@6"]`.
        trials: How many of the nodes to measure. With 0, every `effect` is NaN.
        heads: Whether to split the edges by the heads that carry them, for `heads_of`.
        dictionaries: SAEs and transcoders, whose features become nodes. Each is from sae-lens, or
            has `encode`, `W_dec`, `hook_name` and perhaps `b_dec` and `hook_name_out`.
        corpus: Texts in which to find each node's strongest contexts, for its label.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: `"logprob"` for the answer's log-probability, or a function from the 1-D activation
            to a scalar tensor. The edges use its gradient, and the trials the function itself.
        at: The hook point whose activation is read, such as `"blocks.8.hook_resid_pre"`. The
            default is the logits.
        pos: The position of the prediction: one for all rows, or one for each row.
        target: A text of several tokens to explain, in place of `answer_tokens`. The result is then
            a `Batch` with a graph for each of its tokens.
        prepend_bos: Whether a text starts with the beginning-of-sequence (BOS) token. The default
            follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding.
        tokenizer: The tokenizer, for a model that does not hold its own.
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens in one forward pass of the trials or of the corpus.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `Graph`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the model is no decoder, a layer has neither a dense MLP nor a dictionary, or
            the edges do not sum to an activation.

    >>> model = al.load("gpt2")
    >>> graph = al.graph(model, "Michael Jordan plays", " basketball", nodes=20, trials=5)
    >>> list(graph.top(3).kind)
    ['neuron', 'neuron', 'neuron']
    """
    if not isinstance(trials, Integral) or trials < 0:
        raise AltiError(f"{option('trials', trials)} must be a whole number of at least 0.")
    request = Request.of(
        model, tokenizer, chat_options=chat_options, batch_tokens=batch_tokens, progress=progress
    )
    method.require_usable(request.host)
    units = method.all_units(request.host, dictionaries)
    chosen: int | list[Node]
    if isinstance(nodes, Iterable) and not isinstance(nodes, str):
        chosen = [parse_node(request.host, name, units) for name in nodes]
    else:
        check_count("nodes", nodes)
        chosen = int(nodes)
    rows, is_single = request.encode(input, prepend_bos, attention_mask)
    request.require_one_row_under_hooks(len(rows), "Each graph is made in passes of its own")
    texts = [] if corpus is None else request.encode(corpus, prepend_bos, what="corpus")[0]
    objective = ObjectiveArguments(
        answer_tokens=answer_tokens,
        incorrect_tokens=incorrect_tokens,
        direction=direction,
        metric=metric,
        at=at,
        pos=pos,
        target=target,
    )
    request, questions = objective.parse(request, rows, is_single)
    options = method.Options(units, chosen, trials, heads, texts)
    results = [method.explain(request, question, options) for question in questions]
    return collect(results, is_single, str_tokens)
