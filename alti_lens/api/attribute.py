"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..methods import registry
from ..methods.tokens import attribution
from ..methods.tokens.attribution import OwnMethod
from ..request.objective import ObjectiveArguments
from ..request.request import Request, collect
from ..results import Attribution, Batch
from ..text import inputs
from .logit import Answer


def attribute(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: str | OwnMethod = "best",
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | Sequence[int] = -1,
    target: inputs.Input | None = None,
    prefix: inputs.Input | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    paper: bool = False,
    tokenizer: Any = None,
    steps: int | None = None,
    seed: int | None = None,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score the input tokens, by any method.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: as in `alti_logit`.
        incorrect_tokens: as in `alti_logit`.
        method: by default "best", which is the one that did best for this kind of model. Or a name
            from docs/evaluation.md, such as alti-logit, erasure or frozen-linear. Or your own
            `function(model, ids, answer_id, incorrect_id)`, which gives a score for each id.
        direction: a vector to read the activation along, in place of an answer.
        metric: "logprob", or a function from the 1-D activation to a scalar tensor. It is held
            linear at the real run.
        at: where that activation is, such as "blocks.8.hook_resid_pre". By default the logits.
            With answers and no metric, this is the logit lens.
        pos: one position, or one for each row.
        target: an answer of several tokens, in place of `answer_tokens`. Gives a `Batch` with a
            result for each of them.
        prefix: what an encoder-decoder has said so far.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        prepend_bos: for a decoder's text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids.
        token_type_ids: the segment of each of an encoder's ids.
        paper: use the papers' form: raw weights and logits, the sink left in the first
            token, and no BOS unless you ask for one.
        tokenizer: for a model that does not hold its own.
        steps: for integrated gradients, the points on their path. By default 20.
        seed: for the method random. By default 0.
        str_tokens: a label for each input token, for a model without a tokenizer.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        An `Attribution`, or a `Batch` of them.

    Raises:
        AltiError: for an unknown method, for input that does not fit the model, or a run that
            cannot be split exactly.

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
    known = attribution.entry(request, method).with_options(steps=steps, seed=seed)
    rows, single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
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
    request, asked = objective.parse(request, rows, single, known.needs_answer)
    results = attribution.explain(request, asked, method if callable(method) else known)
    return collect(results, single, str_tokens)
