"""`al.alti_logit`: one logit, split among the input tokens."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from torch import Tensor

from ..kernels.reduction import Measure
from ..methods.alti.logit import explain
from ..request.objective import ObjectiveArguments
from ..request.request import Request, collect
from ..results import Batch, LogitResult
from ..text import inputs

Answer = str | int | Tensor | Set[Any] | Sequence[Any] | None


def alti_logit(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | slice | Sequence[Any] | Tensor = -1,
    target: inputs.Input | None = None,
    prefix: inputs.Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    measure: Measure = "l1",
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
) -> LogitResult | Batch[Any]:
    """Split a logit, or the difference of two, among the input tokens, the MLPs and the biases.

    For a batch, each of the arguments that say what is explained is one value for all rows, or a
    list with one for each.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: a token or class, as text or id; a text of several tokens; or a set of
            tokens, for their mean logit. By default the top prediction. `[batch, 2]` also gives
            the incorrect ones.
        incorrect_tokens: an answer whose logit is subtracted. If either has several tokens, it is
            their log-probabilities that are subtracted.
        direction: a vector to read the activation along, in place of an answer.
        metric: "logprob", or a function from the 1-D activation to a scalar tensor. It is held
            linear at the real run.
        at: where that activation is, such as "blocks.8.hook_resid_pre". By default the logits.
            With answers and no metric, this is the logit lens.
        pos: where the prediction is made. For an encoder, -1 means its class or its one mask. A
            list or slice gives a `Batch` over positions, from one pass.
        target: an answer of several tokens, in place of `answer_tokens`. Gives a `Batch` with a
            result for each of them, from one pass.
        prefix: what an encoder-decoder has said so far.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        measure: `"l1"` is ALTI; `"l2_norm"` is the earlier measure that it corrects.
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
        A `LogitResult`, or a `Batch` of them.

    Raises:
        AltiError: for input that does not fit the model, or a run that cannot be split exactly.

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
    rows, single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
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
    request, asked = objective.parse(request, rows, single)
    results = explain(request, asked)
    if str_tokens is not None:  # A target's tokens keep their own labels.
        pairs = zip(inputs.labels(str_tokens, len(rows)), rows, results, strict=True)
        str_tokens = [
            labels + (r[0] if isinstance(r, Batch) else r).str_tokens[len(row.shown) :]
            for labels, row, r in pairs
        ]
    return collect(results, single, str_tokens)
