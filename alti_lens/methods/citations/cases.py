"""Prepare a prompt and its answer for citing.

The prompt is cut into sources and the answer into sentences, each with its token positions. If
the user gives no answer, the model generates one.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from ...errors import AltiError, advice, check_choice, option, warn
from ...host.interventions.generation import generate
from ...request.request import Request
from ...text import boxes, chats, inputs, sources, targets
from ...text.boxes import Box
from ...text.chats import CharacterRange, Chat, Rendered
from ...text.positions import ModelInputs, Padded, Row
from ...text.sources import PromptParts, Source
from ...text.tokens import Tokens
from ...text.vocabulary import Vocabulary

# The unit that the prompt is cut into, or its passages. A dict names them, and may hold boxes.
SourceChoice = str | Sequence[str] | Mapping[str, str | Box]


@dataclass(frozen=True)
class CitationCase:
    """A prompt with its answer, ready to be cited."""

    prompt: Row
    answer: list[int]
    sources: PromptParts
    sentences: PromptParts  # The answer's sentences. Their positions count from its first token.
    reasoning: int = 0  # How many of the first sentences are reasoning, and not statements.
    names: tuple[str, ...] = ()  # The name of each source's passage or file, if they have names.
    asked: str = ""  # The text of the final question, for display.
    system: frozenset[int] = field(default_factory=frozenset)  # The system message's positions.
    # The positions that are no evidence, since they ask for the answer. None if they are unknown.
    question: frozenset[int] | None = field(default_factory=frozenset)

    @property
    def row(self) -> Row:
        """The prompt with the answer, less its last token, which predicts nothing."""
        return replace(self.prompt, ids=self.prompt.ids + self.answer[:-1])

    @property
    def model_inputs(self) -> ModelInputs:
        return {"decoder": Padded.of([self.row])}

    @property
    def supporting(self) -> tuple[int, ...]:
        """The positions to delete for a statement's support: all sources but the question."""
        if self.question is None:
            return ()
        distinct, _ = self.sources.distinct
        return tuple(sorted({k for group in distinct for k in group} - self.question))

    @property
    def steps(self) -> list[tuple[int, ...]]:
        """The positions of each of the answer's sentences, counted from the prompt's start."""
        start = len(self.prompt.ids)
        return [tuple(start + k for k in sentence) for sentence in self.sentences.groups]


@dataclass(frozen=True)
class _Prompt:
    """A tokenised prompt, with the place of each token and message in its text."""

    row: Row
    text: str
    characters: list[
        CharacterRange
    ]  # Each token's range of characters. A special token's is empty.
    written: list[
        tuple[CharacterRange, str]
    ]  # The ranges that no template added, each with its role.
    is_chat: bool


def require_decoder(request: Request) -> None:
    """Refuse a model that does not generate text causally."""
    host = request.host
    if host.kind != "decoder" or not host.head.task.has_vocabulary:
        alternative = advice(
            "al.alti_plus(model, source).share(passage)", "alti-lens explain --method alti-plus"
        )
        raise AltiError(
            f"Citations need a decoder that generates text, and {host.name} is none. For an "
            f"encoder-decoder, use {alternative}."
        )
    if host.looks_ahead:
        raise AltiError(
            f"{host.name} is bidirectional, so each token of an answer would see the later ones. "
            "Citations need a causal model."
        )


def retrieval(
    request: Request,
    question: str,
    passages: Sequence[str] | Mapping[str, str],
    *,
    system: str | None = None,
    unit: str | None = None,
    answer: str | None = None,
    images: Sequence[object] = (),
    limit: int,
    prepend_bos: bool | None = None,
) -> CitationCase:
    """Prepare the usual retrieval prompt: the passages, then the question, which is not cited."""
    texts = passages.values() if isinstance(passages, Mapping) else passages
    text = "\n\n".join([*(passage.strip() for passage in texts), question.strip()])
    if unit == "passages":
        unit = None  # The passages are not cut further.
    elif not unit:
        unit = "regions" if images else "sentences"
    if answer:
        answer = answer.strip()

    if images or request.vocabulary.has_template:
        chat = [chats.user_message(text, images)]
        if system:
            chat.insert(0, {"role": "system", "content": system})
        case = prepare(request, chat, answer, passages, limit=limit, unit=unit)
        return replace(case, asked=question.strip())
    prompt = f"{text}\nAnswer:"
    if system:
        prompt = f"{system}\n\n{prompt}"
    if answer:
        answer = f" {answer}"
    case = prepare(
        request, prompt, answer, passages, limit=limit, prepend_bos=prepend_bos, unit=unit
    )
    return replace(case, asked=question.strip())


def prepare(
    request: Request,
    user_input: Any,
    answer: object,
    chosen: SourceChoice,
    *,
    limit: int,
    prepend_bos: bool | None = None,
    unit: str | None = None,
    question: object = None,
) -> CitationCase:
    """Return a prompt, which is text, ids or a chat, with its sources and its answer's sentences.

    `chosen` is the `sources=` of `al.cite`, and a `unit` cuts its passages further. Without an
    `answer`, the model generates one of at most `limit` tokens.
    """
    vocabulary = request.vocabulary
    answer = inputs.plain(answer)
    if user_input and inputs.is_chat(user_input):
        prompt, answer = _read_chat(vocabulary, user_input, answer)
    else:
        prompt = _read_text(vocabulary, user_input, prepend_bos)

    # Cut the prompt into sources. With regions, the text beside the images is cut into sentences.
    by_region = unit == "regions" or (isinstance(chosen, str) and chosen == "regions")
    if by_region:
        if not prompt.row.sight:
            raise AltiError(
                "Regions are parts of an image, and the prompt has none. Cite sentences."
            )
        if isinstance(chosen, str):
            chosen, unit = "sentences", None
        else:
            unit = "sentences"
    chosen, in_images = _image_sources(vocabulary.tokens_of(prompt.row), chosen, by_region)
    in_text = _text_sources(prompt, chosen, unit)
    text_parts = sources.parts(in_text, prompt.characters)
    cited = PromptParts([*in_images, *text_parts.texts], [*in_images.values(), *text_parts.groups])
    if not any(cited.groups):
        raise AltiError(
            f"The prompt has no source to cite. Give it some context, or other {option('sources')}."
        )
    names: tuple[str, ...] = ()
    if isinstance(chosen, Mapping):
        names = (*in_images, *(str(source.name) for source in in_text))

    # Cut the answer into sentences.
    if answer is None:
        answer_ids = _generated_answer(request, prompt.row, limit)
    else:
        answer_ids = _given_answer(vocabulary, prompt.row, answer)
    inputs.check(vocabulary, prompt.row.ids + answer_ids[:-1], "The prompt with its answer")
    sentences, n_reasoning = _sentences(vocabulary, prompt, answer_ids, is_generated=answer is None)

    asking = _question(prompt, question, has_passages=not isinstance(chosen, str))
    system = [stretch for stretch, role in prompt.written if role in ("system", "developer")]
    return CitationCase(
        prompt=prompt.row,
        answer=answer_ids,
        sources=cited,
        sentences=sentences,
        reasoning=n_reasoning,
        names=names,
        system=_token_positions(prompt, system),
        asked=" ".join(dict.fromkeys(prompt.text[start:stop] for start, stop in asking or ())),
        question=None if asking is None else _token_positions(prompt, asking),
    )


def _sentences(
    vocabulary: Vocabulary, prompt: _Prompt, answer_ids: list[int], is_generated: bool
) -> tuple[PromptParts, int]:
    """Return an answer's sentences, and how many of the first ones are reasoning."""
    markers = list(sources.REASONING)
    if prompt.is_chat:
        markers += vocabulary.template.reasoning_markers()
    # A template may open the reasoning itself, and the model's answer then starts inside it.
    prompt_opens_reasoning = prompt.text.rstrip().endswith(tuple(start for start, _ in markers))
    text, characters = _decode(vocabulary, answer_ids)
    stretches, n_reasoning = sources.statements(
        text, markers, prompt_opens_reasoning and is_generated
    )
    return sources.parts(sources.each_alone(text, stretches), characters), n_reasoning


def _question(prompt: _Prompt, question: object, has_passages: bool) -> list[CharacterRange] | None:
    """Return the characters that ask for the answer, or None if nothing settles which they are."""
    written = [stretch for stretch, _ in prompt.written]
    if question is not None:
        if not isinstance(question, str):
            raise AltiError(f"question= must be text, not {type(question).__name__}.")
        if not question.strip():
            return []
        (found,) = sources.located(prompt.text, written, [(None, question)], "The question")
        return list(found.copies)
    if has_passages:
        return []  # The user has left the question out of them.
    user_messages = [stretch for stretch, role in prompt.written if role == "user"]
    if not prompt.is_chat or not user_messages:
        return None
    # The template's documents have their numbers for roles.
    has_context = prompt.row.sight is not None or any(
        role in ("tool", "ipython") or role.isdigit() for _, role in prompt.written
    )
    if sources.is_only_a_question(prompt.text[slice(*user_messages[-1])], has_context):
        return user_messages[-1:]
    return None


def _token_positions(prompt: _Prompt, stretches: list[CharacterRange]) -> frozenset[int]:
    """Return the positions of the tokens in these ranges of the prompt's characters."""
    groups = sources.parts(sources.each_alone(prompt.text, stretches), prompt.characters).groups
    return frozenset(k for group in groups for k in group)


def _image_sources(
    tokens: Tokens, chosen: SourceChoice, by_region: bool
) -> tuple[SourceChoice, dict[str, list[int]]]:
    """Return `chosen` without its boxes, and the token positions of each source in an image.

    Those sources are the user's boxes, or else each image's regions, or else each whole image.
    """
    if isinstance(chosen, Mapping) and any(isinstance(value, Box) for value in chosen.values()):
        named = chosen.items()
        by_box = {str(name): tokens.find(box) for name, box in named if isinstance(box, Box)}
        positions = [k for group in by_box.values() for k in group]
        if len(positions) > len(set(positions)):
            raise AltiError("Two of the boxes share a token. Make one smaller.")
        return {name: text for name, text in named if not isinstance(text, Box)}, by_box
    if by_region:
        return chosen, boxes.regions(tokens.boxes, tokens.images)
    by_image: dict[str, list[int]] = {}
    for k, box in enumerate(tokens.boxes):
        if box:
            by_image.setdefault(tokens.authors[k], []).append(k)
    return chosen, by_image


def _read_chat(vocabulary: Vocabulary, chat: Chat, answer: object) -> tuple[_Prompt, object]:
    """Return a chat's prompt and its answer, which may be the chat's own last message.

    An answer that is given as text is rendered as the template renders a reply. If the chat ends
    with the assistant's message too, that message is a prefill, and the answer continues it.
    """
    inputs.check_chat(vocabulary, chat, "The prompt")
    last = chat[-1]
    if last["role"] == "assistant" and not (last.get("content") or last.get("tool_calls")):
        chat = chat[:-1]
    template = vocabulary.template
    is_continued = answer is not None or template.ending.get("continue_final_message")
    if chat[-1]["role"] == "assistant" and is_continued:
        rendered = template.render(chat, continue_final_message=True)
    elif chat[-1]["role"] == "assistant":
        rendered, answer = template.prompt_and_reply(chat)
    elif isinstance(answer, str):
        inputs.check_text(answer.strip(), "The answer")
        reply = {"role": "assistant", "content": answer}
        rendered, answer = template.prompt_and_reply([*chat, reply])
    else:
        rendered = template.render(chat, add_generation_prompt=True)
    row = vocabulary.row_of(rendered)
    inputs.check(vocabulary, row.ids, "The prompt")
    roles = [(stretch, author.rpartition(" ")[2]) for stretch, author in rendered.written]
    return _align(vocabulary, row, Rendered(rendered.text, roles), is_chat=True), answer


def _read_text(
    vocabulary: Vocabulary, text_or_ids: inputs.SingleInput, prepend_bos: bool | None
) -> _Prompt:
    """Return the prompt for text or ids, which may be a chat that the user has rendered."""
    row = inputs.encode_single(vocabulary, text_or_ids, prepend_bos)
    row = Row(row.shown, sight=row.sight)
    text = text_or_ids if isinstance(text_or_ids, str) else _decode(vocabulary, row.ids)[0]
    messages = vocabulary.written_in(text)
    if messages is None:
        written = [((0, len(text)), "user")]
    else:
        written = [
            (message, _role_named_in(text[previous[1] : message[0]]))
            for previous, message in pairwise([(0, 0), *messages])
        ]
    return _align(
        vocabulary,
        row,
        Rendered(text, written),
        is_chat=messages is not None,
        was_text=isinstance(text_or_ids, str),
    )


def _role_named_in(template_text: str) -> str:
    """Return the last role that the template names before a message, or else "user"."""
    roles = re.findall("system|user|assistant|model|tool", template_text.lower())
    return roles[-1] if roles else "user"


def _align(
    vocabulary: Vocabulary, row: Row, rendered: Rendered, is_chat: bool, was_text: bool = True
) -> _Prompt:
    """Return a prompt whose tokens are matched to the characters of its text."""
    if was_text:
        characters = vocabulary.characters(rendered.text, row)
    else:
        _, characters = _decode(vocabulary, row.ids)
    is_special = vocabulary.tokens(row.ids).special
    tokens = list(zip(characters, is_special, strict=True))

    # A special token that the user typed counts as the template's, and splits the text around it.
    markers = [stretch for stretch, special in tokens if special]
    written = []
    for (start, stop), role in rendered.written:
        edges = [start]
        for marker_start, marker_stop in markers:
            if start <= marker_start < marker_stop <= stop:
                edges += [marker_start, marker_stop]
        edges.append(stop)
        for piece_start, piece_stop in zip(edges[::2], edges[1::2], strict=True):
            if piece_start < piece_stop:
                written.append(((piece_start, piece_stop), role))
    characters = [(0, 0) if special else stretch for stretch, special in tokens]
    return _Prompt(row, rendered.text, characters, written, is_chat)


def _decode(vocabulary: Vocabulary, ids: list[int]) -> tuple[str, list[CharacterRange]]:
    """Return the text of some ids, and each token's range of characters in that text."""
    pieces = vocabulary.tokens(ids).pieces
    ranges = pairwise([0, *accumulate(map(len, pieces))])
    # The later bytes of a character have no text of their own, and go with the first.
    return "".join(pieces), [(min(start, stop - 1), stop) for start, stop in ranges]


def _text_sources(prompt: _Prompt, chosen: SourceChoice, unit: str | None) -> list[Source]:
    """Return the sources in the prompt's text: all of its units, or the user's passages."""
    written = [stretch for stretch, _ in prompt.written]
    if isinstance(chosen, str):
        unit = check_choice("sources", chosen, sources.UNITS)
        return sources.by_unit(prompt.text, sources.each_alone(prompt.text, written), unit)
    located = sources.located(prompt.text, written, _named_passages(chosen))
    if not unit:
        return located
    return sources.by_unit(prompt.text, located, unit)


def _named_passages(chosen: object) -> list[tuple[str | None, str]]:
    """Return each passage of a list or dict with its name, which is None in a list."""
    if isinstance(chosen, Mapping) and all(isinstance(text, str) for text in chosen.values()):
        return list(chosen.items())
    if isinstance(chosen, list | tuple) and all(isinstance(text, str) for text in chosen):
        return [(None, text) for text in chosen]
    raise AltiError(
        f"{option('sources')} must be {', '.join(sources.UNITS)}, or a list or dict of strings."
    )


def _given_answer(vocabulary: Vocabulary, prompt: Row, answer: object) -> list[int]:
    """Return the ids of the user's answer, without a special token that ends it."""
    if isinstance(answer, list) and len(answer) == 1 and not inputs.is_ids(answer):
        answer = answer[0]  # `generate` returns a batch of one.
    ids = targets.encode_target(vocabulary, prompt, answer, None, "The answer").ids
    if len(ids) > 1 and ids[-1] in vocabulary.special_ids:
        return ids[:-1]
    return ids


def _generated_answer(request: Request, prompt: Row, limit: int) -> list[int]:
    """Return the ids of the model's own answer. Warn if it was cut short."""
    ids = generate(request.host, [prompt], limit, None)[0].ids
    if ids[-1] in request.vocabulary.special_ids:
        return ids[:-1]
    if len(ids) == limit:
        setting = advice("max_new_tokens", "--max-new-tokens")
        warn(f"The answer was cut at {limit} tokens. For more of it, raise {setting}.")
    elif len(prompt.ids) + len(ids) == request.host.n_ctx:
        warn(
            "The answer was cut where the model's context ends. For more of it, shorten the prompt."
        )
    return ids
