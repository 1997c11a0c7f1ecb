"""`al.cite`: which part of the context each statement of an answer rests on."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ..errors import AltiError, check_count
from ..methods.citations import cases
from ..methods.citations.removal import Trials
from ..methods.citations.scoring import choose, contrasted, explain
from ..request import questions
from ..request.request import Request, collect
from ..results import Batch, Citations
from ..text import inputs


def cite(
    model: Any,
    input: inputs.Input,
    answer: inputs.Input | None = None,
    sources: Any = "sentences",
    method: str | None = None,
    *,
    incorrect: inputs.Input | None = None,
    trials: Trials = None,
    max_new_tokens: int = 128,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> Citations | Batch[Citations]:
    """Score each part of the context for each sentence of a decoder's answer.

    Args:
        model: a TransformerLens or Hugging Face decoder, such as `al.load` gives.
        input: a chat, or a prompt as text or ids. A list of those is a batch.
        answer: the text or ids to force. By default the chat's last assistant message, if it ends
            with one, and otherwise the model's own greedy answer.
        sources: "sentences", "paragraphs" or "messages", among which is the question. Or your
            passages as they stand in the prompt, in a list or in a dict by name. For a batch, a
            list of those has each row's own. Each picture is a source too: whole, in 16 blocks
            with "regions", or in your own `Box`es among the dict's values.
        method: by default "removal", which hides each source from the answer. "delete" really
            deletes it, in a pass for each. "removal-direct" is an estimate from one pass. Or a
            method of `attribute`.
        incorrect: another answer. A score is then what the answer loses less what that one loses.
        trials: how many sources to measure, or "all". By default all where there are few, and
            otherwise those that a search finds to matter.
        max_new_tokens: the longest answer that the model may generate.
        prepend_bos: for a prompt as text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        tokenizer: for a model that does not hold its own.
        progress: show a bar for work that takes a while.

    Returns:
        `Citations`, or a `Batch` of them.

    Raises:
        AltiError: for a model that is no causal decoder, a passage that is not in the prompt or is
            ambiguous, or an answer that is empty.

    >>> story = "Ann lives in Oslo. Bob has a dog. Q: Where does Ann live? A:"
    >>> al.cite(al.load("gpt2"), story, " Oslo").top(1)[0].source
    'Ann lives in Oslo.'
    """
    check_count("max_new_tokens", max_new_tokens)
    chosen = choose(method, trials)
    request = Request.of(model, tokenizer, chat_options=chat_options, progress=progress)
    cases.require_decoder(request)
    items, single = inputs.split(request.vocabulary, input)
    request.require_one_row_under_hooks(len(items), "Rows are cited one at a time")
    lines = questions.per_row(items, single, answer=answer, incorrect=incorrect)
    results, each_sources = [], _for_each_row(sources, len(items))
    prepare = partial(cases.prepare, limit=max_new_tokens, prepend_bos=prepend_bos)
    for k in request.one_by_one(range(len(items)), "citing"):
        case = prepare(request, items[k], lines[k]["answer"], each_sources[k])
        cited = explain(request, case, chosen)
        if (other := lines[k]["incorrect"]) is not None:
            is_replied = inputs.is_chat(items[k]) and items[k][-1]["role"] == "assistant"
            rival = prepare(
                request, items[k][:-1] if is_replied else items[k], other, each_sources[k]
            )
            cited = contrasted(cited, explain(request, rival, chosen))
        results.append(cited)
    return collect(results, single)


def _for_each_row(sources: Any, rows: int) -> list[Any]:
    sources = inputs.plain(sources)
    each = [*map(inputs.plain, sources)] if isinstance(sources, list | tuple) else []
    if not each or not all(isinstance(own, list | tuple | Mapping) for own in each):
        return [sources] * rows
    if len(each) != rows:
        raise AltiError(f"sources= has {len(each)} lists for {rows} inputs. Give one for each.")
    return each
