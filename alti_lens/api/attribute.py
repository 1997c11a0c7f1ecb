"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from __future__ import annotations

from ..methods import registry
from ..methods.tokens import attribution
from ..methods.tokens.attribution import OwnMethod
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
from ..results import Attribution, Batch
from ..text.inputs import Input


def attribute(
    model: Model,
    input: Input,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    method: str | OwnMethod = "best",
    direction: Direction | None = None,
    metric: Metrics = None,
    at: str | None = None,
    pos: Position = -1,
    target: Input | None = None,
    prefix: Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    token_type_ids: Mask | None = None,
    paper: bool = False,
    tokenizer: Tokenizer | None = None,
    steps: int | None = None,
    seed: int | None = None,
    str_tokens: Labels | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score how much each input token matters to a prediction, by the method that you choose.

    Use this to compare ALTI with gradients, erasure or a method of your own. The methods share
    these arguments, and each returns one score for each token.

    Args:
        model: A TransformerLens or Hugging Face model, such as `al.load` returns.
        input: A text, a list of token ids, a chat, or a `(first, second)` pair of texts for an
            encoder. A list of these, or a 2-D tensor of ids, is a batch.
        answer_tokens: The token or class to explain, in any form that `alti_logit` takes.
        incorrect_tokens: A second answer, whose logit is subtracted, as in `alti_logit`.
        method: The default, `"best"`, is the method that did best in our evaluations for this kind
            of model. docs/evaluation.md has the other names, such as `"alti-logit"`, `"erasure"`
            and `"frozen-linear"`. You may also pass your own `function(model, ids, answer_id,
            incorrect_id)`, which returns a score for each id.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: `"logprob"` for the answer's log-probability, or a function from the 1-D activation
            to a scalar tensor. The function is linearised at the real activation.
        at: The hook point whose activation is read, such as `"blocks.8.hook_resid_pre"`. The
            default is the logits. With answers and no function as the metric, this is the logit
            lens.
        pos: The position of the prediction: one for all rows, or one for each row.
        target: A text of several tokens to explain, in place of `answer_tokens`. The result is then
            a `Batch` with one item for each of its tokens.
        prefix: The text that an encoder-decoder has generated so far.
        source_language: The tag of the source's language, for a multilingual model.
        target_language: The tag of the target's language, for a multilingual translation model.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding.
        token_type_ids: For an encoder's ids, the segment that each token belongs to.
        paper: Whether to reproduce the authors' numbers. This uses raw weights and logits, counts
            the attention sink as part of the first token, and adds no BOS unless you ask for one.
        tokenizer: The tokenizer, for a model that does not hold its own.
        steps: The number of points on the path of integrated gradients. The default is 20.
        seed: The seed of the method `"random"`. The default is 0.
        str_tokens: A label for each input token, for a model without a tokenizer.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        An `Attribution`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the method is unknown, the input does not fit the model, or the forward pass
            cannot be decomposed exactly.

    >>> keys = al.attribute(al.load("gpt2"), "The keys to the cabinet", method="erasure")
    >>> keys.scores.shape
    torch.Size([6])
    """
    if not callable(method) and method != "best":
        registry.find(method, "tokens")  # A wrong name should not wait for the model.
    request = Request.of(
        model,
        tokenizer,
        chat_options=chat_options,
        source_language=source_language,
        paper=paper,
        batch_tokens=batch_tokens,
        progress=progress,
    )
    chosen = attribution.entry(request, method).with_options(steps=steps, seed=seed)
    rows, is_single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    request.require_one_row_under_hooks(len(rows), "Its methods run rows one by one")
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
    request, questions = objective.parse(request, rows, is_single, chosen.needs_answer)
    scorer = method if callable(method) else chosen
    results = attribution.explain(request, questions, scorer)
    return collect(results, is_single, str_tokens)
