"""`al.attribute`: every token attribution method behind one call, for comparisons."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..kernels.reduction import Measure
from ..methods.tokens.attribution import METHODS, Chosen, best, explain, require_usable
from ..request import metrics, questions
from ..request.questions import Goal, Question
from ..request.request import Request, collect
from ..results import Attribution, Batch
from ..text import inputs
from .logit import Answer

_ROLLOUTS = ("alti", "l2-norm")


def attribute(
    model: Any,
    input: inputs.Input,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: Chosen = "best",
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
    steps: int = 20,
    seed: int = 0,
    str_tokens: Sequence[Any] | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Attribution | Batch[Attribution]:
    """Score the input tokens, by any method.

    Args:
        model: a TransformerLens or Hugging Face model, such as `al.load` gives.
        input: text, ids, a chat, or an encoder's `(first, second)` pair. A list of those, or a 2-D
            tensor, is a batch.
        answer_tokens: one token or class, as text or id. By default the top prediction.
        incorrect_tokens: a token or class whose logit is subtracted.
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
        steps: the points on the path of integrated gradients.
        seed: for the method random.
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
    method = method if callable(method) else check_choice("method", method, (*METHODS, "best"))
    measure: Measure = "l2_norm" if method == "l2-norm" else "l1"
    settings: Any = {
        "batch_tokens": batch_tokens,
        "progress": progress,
        "steps": steps,
        "seed": seed,
    }
    request = Request(adapt(model, tokenizer), measure=measure, paper=paper, **settings)
    method = best(request.host) if method == "best" else method
    if method in _ROLLOUTS:
        request = request.for_shares()
    elif method in ("alti-logit", "logit", "alti-logit-support", "value-support"):
        request = request.for_logits()
    require_usable(request, method)
    request.vocabulary.choose(source_language, chat_options)
    rows, single = request.encode(input, prepend_bos, attention_mask, token_type_ids)
    request.require_one_row_under_hooks(len(rows), "Baselines run rows one by one")
    given = questions.answers(answer_tokens, incorrect_tokens, pos)
    request, given["metric"] = metrics.resolve(request, direction, metric, at, len(rows))
    lines = questions.per_row(rows, single, **given, target=target, prefix=prefix)
    asked = [_ask(request, method, line | {"language": target_language}) for line in lines]

    return collect(explain(request, asked, method), single, str_tokens)


def _ask(request: Request, method: Chosen, line: dict[str, Any]) -> Question:
    row = line["row"]
    if callable(method) and (line["metric"] or isinstance(line["answer_tokens"], set | frozenset)):
        raise AltiError("Your own method is given one answer's id. Leave out sets and metrics.")
    if callable(method) or METHODS[method].needs_answer or line["target"] is not None or row.reply:
        return questions.ask(request, **line)
    if request.host.pools(request.place) and line["pos"] != -1:
        raise AltiError("This model predicts for the whole text. Leave pos out.")
    return Question(row, [Goal(questions.place(request, row, line["pos"]))])
