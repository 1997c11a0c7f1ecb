"""A prompt cut into its sources, and its answer into statements."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from ..errors import AltiError, warn
from ..host.interventions.generation import generate
from ..text import inputs, sources, targets
from ..text.positions import Feed, Padded, Row
from ..text.sources import Parts
from .call import Call


@dataclass(frozen=True)
class Answered:
    prompt: list[int]
    answer: list[int]
    sources: Parts
    sentences: Parts  # by positions of the answer
    reasoning: int  # how many of the first sentences are no statements
    names: tuple[str, ...] = ()

    @property
    def row(self) -> Row:
        return Row(self.prompt + self.answer[:-1])

    @property
    def feed(self) -> Feed:
        return {"decoder": Padded.of([self.row])}


def require_decoder(call: Call) -> None:
    if call.host.kind != "decoder" or not call.host.head.task.has_vocabulary:
        raise AltiError(
            f"Citations need a decoder that generates text, and {call.host.name} is none. For an "
            "encoder-decoder, use al.alti_plus(model, source).share(passage)."
        )


def retrieval(
    call: Call,
    question: str,
    passages: list[str],
    system: str | None,
    answer: str | None,
    limit: int,
    unit: str | None = None,
    prepend_bos: bool | None = None,
) -> Answered:
    """The usual retrieval prompt: the passages, which alone are cited, and then the question."""
    text = "\n\n".join([*(passage.strip() for passage in passages), question.strip()])
    unit = "messages" if unit == "passages" else unit or "sentences"
    answer = answer and answer.strip()
    if getattr(call.vocabulary.tokenizer, "chat_template", None):
        opening = [{"role": "system", "content": system}] * bool(system)
        chat = [*opening, {"role": "user", "content": text}]
        return prepare(call, chat, answer, passages, limit, None, unit, len(opening))
    start = f"{system}\n\n" * bool(system)
    answer = answer and f" {answer}"
    prompt = f"{start}{text}\nAnswer:"
    return prepare(call, prompt, answer, passages, limit, prepend_bos, unit, len(start))


def prepare(
    call: Call,
    given: Any,
    answer: str | None,
    chosen: Any,
    limit: int,
    prepend_bos: bool | None = None,
    unit: str | None = None,
    skipped: int = 0,
) -> Answered:
    """`chosen` is `sources=`. Passages are split further by a `unit`, and are not looked for in
    the first `skipped` messages of a chat, or characters of a text."""
    vocabulary = call.vocabulary
    if isinstance(given, str):
        prompt, reply, inside = given, "", [(skipped, len(given))]
        ids = inputs.one(vocabulary, given, prepend_bos).ids
    elif given and inputs.is_chat(given):
        inputs.check_chat(given, "The prompt")
        if given[-1]["role"] == "assistant":
            rendered, reply = vocabulary.template.prompt_and_reply(given)
        else:
            rendered, reply = vocabulary.template.render(given, add_generation_prompt=True), ""
        prompt, inside = rendered.text, [stretch for stretch, _ in rendered.written][skipped:]
        ids = vocabulary.bare(prompt)
        inputs.check(vocabulary, ids, "The prompt")
    else:
        raise AltiError("Sources are found in text, so give the prompt as a string or a chat.")
    if reply and answer is not None:
        raise AltiError(
            "The chat ends with the assistant's message, and answer= is given. Give one."
        )
    if not isinstance(answer, str | None):
        raise AltiError(f"answer= must be text, not a {type(answer).__name__}.")

    offsets = vocabulary.offsets(prompt)
    first = len(ids) - len(offsets)
    # A marker that is typed into the text is the template's, too.
    marks = zip(offsets, vocabulary.tokens(ids[first:]).special, strict=True)
    offsets = [(0, 0) if is_special else offset for offset, is_special in marks]
    cited = sources.parts(prompt, sources.choose(prompt, inside, chosen, unit), offsets, first)
    if not any(cited.groups):
        raise AltiError(
            "The prompt has no source to cite. Give it some context, or other sources=."
        )

    if answer is None and not reply:
        said = _own_answer(call, ids, limit)
    else:
        said = targets.given(vocabulary, Row(ids), reply or answer, None, "The answer").ids
    inputs.check(vocabulary, ids + said[:-1], "The prompt with its answer")
    pieces = vocabulary.tokens(said).pieces
    text, ends = "".join(pieces), list(pairwise([0, *accumulate(map(len, pieces))]))
    # The later bytes of a character have no text of their own, and go with the first.
    ends = [(min(start, stop - 1), stop) for start, stop in ends]
    stretches, reasoning = sources.statements(text)
    names = tuple(map(str, chosen)) if isinstance(chosen, Mapping) and not unit else ()
    return Answered(ids, said, cited, sources.parts(text, stretches, ends), reasoning, names)


def _own_answer(call: Call, prompt: list[int], limit: int) -> list[int]:
    said = generate(call.host, [Row(prompt)], limit, None)[0].ids
    if said[-1] in call.vocabulary.special_ids:
        return said[:-1]
    if len(said) == limit:
        warn(f"The answer was cut at {limit} tokens. For more of it, raise max_new_tokens.")
    return said
