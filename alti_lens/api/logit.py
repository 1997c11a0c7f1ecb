"""`al.alti_logit`: one logit, split among the input tokens."""

from __future__ import annotations

from typing import Any

from ..kernels.reduction import Measure
from ..methods.alti.logit import explain
from ..request.argument_types import (
    Answers,
    Cache,
    ChatOptions,
    Direction,
    Labels,
    Mask,
    Metrics,
    Model,
    Positions,
    Tokenizer,
)
from ..request.objective import ObjectiveArguments
from ..request.request import Request, collect
from ..results import Batch, LogitResult
from ..text import inputs
from ..text.inputs import Input
from ..text.positions import Row


def alti_logit(
    model: Model,
    input: Input,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    direction: Direction | None = None,
    metric: Metrics = None,
    at: str | None = None,
    pos: Positions = -1,
    target: Input | None = None,
    prefix: Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    measure: Measure = "l1",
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
) -> LogitResult | Batch[Any]:
    """Split a logit, or the difference of two, among the input tokens, the MLPs and the biases.

    Use this to ask why the model predicts one token, or prefers it to another. ALTI-Logit measures
    what each attention head adds to the logit from each position. It then traces those positions
    back through the earlier layers to the input tokens. A positive score supports the answer, and a
    negative score opposes it.

    In a batch, the answers, `direction`, `metric`, `pos`, `target` and `prefix` each take one value
    for all rows, or a list with one value for each row.

    Args:
        model: A TransformerLens or Hugging Face model, such as `al.load` returns.
        input: A text, a list of token ids, a chat, or a `(first, second)` pair of texts for an
            encoder. A list of these, or a 2-D tensor of ids, is a batch.
        answer_tokens: What to explain: a token or a class, as text or id; a text of several tokens;
            or a set of tokens, for their mean logit. The default is the top prediction. A `[batch,
            2]` tensor holds each row's answer and incorrect answer.
        incorrect_tokens: A second answer, whose logit is subtracted. If either answer has several
            tokens, their log-probabilities are subtracted instead.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: `"logprob"` for the answer's log-probability, or a function from the 1-D activation
            to a scalar tensor. The function is linearised at the real activation.
        at: The hook point whose activation is read, such as `"blocks.8.hook_resid_pre"`. The
            default is the logits. With answers and no function as the metric, this is the logit
            lens.
        pos: The position of the prediction. For an encoder, -1 means its class or its one mask. A
            list or a slice returns a `Batch` over positions, from one forward pass.
        target: A text of several tokens to explain, in place of `answer_tokens`. The result is then
            a `Batch` with one item for each of its tokens, from one forward pass.
        prefix: The text that an encoder-decoder has generated so far.
        source_language: The tag of the source's language, for a multilingual model.
        target_language: The tag of the target's language, for a multilingual translation model.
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
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `LogitResult`, or a `Batch` of them for several rows, positions or target tokens.

    Raises:
        AltiError: If the input does not fit the model, or the forward pass cannot be decomposed
            exactly.

    >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
    >>> why.top(1)[0].token
    ' keys'
    """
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
    rows, is_single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    if request.host.task.embeds or (request.host.task.picks_positions and pos == -1):
        request.require_one_row_under_hooks(len(rows), "This model's rows first run one at a time")
    objective = ObjectiveArguments(
        answer_tokens=answer_tokens,
        incorrect_tokens=incorrect_tokens,
        direction=direction,
        metric=metric,
        at=at,
        pos=pos,
        target=target,
        prefix=prefix,
        target_language=target_language,
    )
    request, questions = objective.parse(request, rows, is_single)
    results = explain(request, questions)
    if str_tokens is not None:
        labelled_rows = zip(inputs.labels(str_tokens, len(rows)), rows, results, strict=True)
        str_tokens = [labels + _target_labels(row, result) for labels, row, result in labelled_rows]
    return collect(results, is_single, str_tokens)


def _target_labels(row: Row, result: LogitResult | Batch[LogitResult]) -> list[str]:
    """Return the labels of the tokens after the user's input, which `str_tokens=` leaves alone."""
    if isinstance(result, Batch):
        result = result[0]
    return result.str_tokens[len(row.shown) :]
