"""`al.cite`: which part of the context each statement of an answer rests on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from ..errors import AltiError, check_count
from ..methods.citations import cases
from ..methods.citations.removal import Trials
from ..methods.citations.scoring import choose, contrasted, explain
from ..request import questions
from ..request.argument_types import (
    ChatOptions,
    Model,
    Passages,
    Sources,
    Tokenizer,
)
from ..request.request import Request, collect
from ..results import Batch, Citations
from ..text import inputs
from ..text.inputs import Input


def cite(
    model: Model,
    input: Input,
    answer: Input | None = None,
    sources: Sources = "sentences",
    method: str | None = None,
    *,
    question: str | Sequence[str] | None = None,
    incorrect: Input | None = None,
    trials: Trials = None,
    max_new_tokens: int = 128,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    tokenizer: Tokenizer | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> Citations | Batch[Citations]:
    """Find the parts of the context that each sentence of a decoder's answer relies on.

    The prompt is split into sources, such as its sentences, and the answer into statements. By
    default, a source's score is the log-probability that a statement loses when the source is
    deleted. Among many sources, or in a long prompt, the minor ones are only estimated.

    Args:
        model: A TransformerLens or Hugging Face decoder, such as `al.load` returns.
        input: A chat, or a prompt as text or ids. A list of these is a batch.
        answer: The answer to explain, as text or ids. The default is the assistant's message if the
            chat ends with one, and otherwise the model's own greedy answer. If you pass an
            answer too, that message is a prefill, and the answer continues it.
        sources: What can be cited. `"sentences"`, `"paragraphs"` and `"messages"` split the whole
            prompt, the question included. You may also pass passages, spelled as in the prompt, in
            a list or in a dict by name. For a batch, a list of such lists or dicts has each row's
            passages. Each image is a source too: whole by default, in 16 blocks with `"regions"`,
            or in the `Box`es that you put among the dict's values.
        method: `"removal"`, the default, deletes the sources that matter. `"delete"` deletes each
            source, which takes a forward pass for each. `"removal-direct"` is an estimate from one
            pass. The methods of `attribute` work too.
        question: The text in the prompt that asks for the answer, or `""` if there is none. It is
            no source for `support`. You need not pass it if your passages leave it out.
        incorrect: A second answer. A score is then what the answer loses minus what the second
            answer loses.
        trials: How many sources to delete, or `"all"`. By default, all are deleted if the prompt
            is short and has few. Otherwise a search picks the sources that matter.
        max_new_tokens: The most tokens that the model may generate for its answer.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        tokenizer: The tokenizer, for a model that does not hold its own.
        batch_tokens: The most tokens in one forward pass of the trials.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        `Citations`, or for a batch a `Batch` with one for each row.

    Raises:
        AltiError: If the model is not a causal decoder, a passage is ambiguous or not in the
            prompt, or the answer is empty.

    >>> story = "Ann lives in Oslo. Bob has a dog. Q: Where does Ann live? A:"
    >>> al.cite(al.load("gpt2"), story, " Oslo").top(1)[0].source
    'Ann lives in Oslo.'
    """
    check_count("max_new_tokens", max_new_tokens)
    chosen = choose(method, trials)
    request = Request.of(
        model, tokenizer, chat_options=chat_options, batch_tokens=batch_tokens, progress=progress
    )
    cases.require_decoder(request)
    items, is_single = inputs.split(request.vocabulary, input)
    request.require_one_row_under_hooks(len(items), "Rows are cited one at a time")
    row_arguments = questions.per_row(
        items, is_single, answer=answer, incorrect=incorrect, question=question
    )
    row_sources = _sources_by_row(sources, len(items))
    results = []
    for k in request.one_by_one(range(len(items)), "citing"):
        prompt, arguments = items[k], row_arguments[k]
        prepare = partial(
            cases.prepare,
            limit=max_new_tokens,
            prepend_bos=prepend_bos,
            question=arguments["question"],
        )
        case = prepare(request, prompt, arguments["answer"], row_sources[k])
        citations = explain(request, case, chosen)
        if arguments["incorrect"] is not None:
            has_reply = inputs.is_chat(prompt) and prompt[-1]["role"] == "assistant"
            is_prefill = (chat_options or {}).get("continue_final_message")
            if has_reply and arguments["answer"] is None and not is_prefill:
                prompt = prompt[:-1]  # The incorrect answer replaces the assistant's message.
            incorrect_case = prepare(request, prompt, arguments["incorrect"], row_sources[k])
            citations = contrasted(citations, explain(request, incorrect_case, chosen))
        results.append(citations)
    return collect(results, is_single)


def _sources_by_row(sources: Sources, n_rows: int) -> list[str | Passages]:
    """Return each row's sources. Only a list of lists or dicts differs between the rows."""
    plain = inputs.plain(sources)
    entries = []
    if isinstance(plain, list | tuple):
        entries = [inputs.plain(entry) for entry in plain]
    if not entries or not all(isinstance(entry, list | tuple | Mapping) for entry in entries):
        return [plain] * n_rows
    if len(entries) != n_rows:
        raise AltiError(
            f"sources= has {len(entries)} lists for {n_rows} inputs. Give one for each."
        )
    return entries
