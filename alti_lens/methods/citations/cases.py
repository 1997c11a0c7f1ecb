"""A prompt cut into its sources, and its answer into statements."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from ...errors import AltiError, check_choice, warn
from ...host.interventions.generation import generate
from ...request.request import Request
from ...text import boxes, chats, inputs, sources, targets
from ...text.boxes import Box
from ...text.chats import Rendered, Stretch
from ...text.positions import ModelInputs, Padded, Row
from ...text.sources import PromptParts, Source
from ...text.tokens import Tokens
from ...text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Answered:
    """A prompt with its answer, ready to be cited."""

    prompt: Row
    answer: list[int]
    sources: PromptParts
    sentences: PromptParts  # By positions of the answer.
    reasoning: int = 0  # How many of the first sentences are no statements.
    names: tuple[str, ...] = ()  # Of each source's passage or file, where those have names.
    asked: str = ""  # The final question, to show.
    # Positions of the system message, and of a final question that is among the sources.
    system: frozenset[int] = field(default_factory=frozenset)
    question: frozenset[int] = field(default_factory=frozenset)

    @property
    def row(self) -> Row:
        return replace(self.prompt, ids=self.prompt.ids + self.answer[:-1])

    @property
    def model_inputs(self) -> ModelInputs:
        return {"decoder": Padded.of([self.row])}

    @property
    def supporting(self) -> list[int]:
        """The positions whose loss is a statement's support."""
        return sorted({k for group in self.sources.groups for k in group} - self.question)


@dataclass(frozen=True)
class _Prompt:
    row: Row
    text: str
    characters: list[Stretch]  # Of each token. A special token has none.
    written: list[tuple[Stretch, str]]  # What the user wrote, each with its role.
    is_chat: bool


def require_decoder(request: Request) -> None:
    host = request.host
    if host.kind != "decoder" or not host.head.task.has_vocabulary:
        raise AltiError(
            f"Citations need a decoder that generates text, and {host.name} is none. For an "
            "encoder-decoder, use al.alti_plus(model, source).share(passage)."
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
    images: Sequence[Any] = (),
    **options: Any,
) -> Answered:
    """Make the usual retrieval prompt: the passages, which alone are cited, and the question."""
    texts = passages.values() if isinstance(passages, Mapping) else passages
    text = "\n\n".join([*(passage.strip() for passage in texts), question.strip()])
    options["unit"] = None if unit == "passages" else unit or ("regions" if images else "sentences")
    answer = answer and answer.strip()
    if images or request.vocabulary.has_template:
        opening = [{"role": "system", "content": system}] if system else []
        chat = [*opening, chats.asking(text, images)]
        options["prepend_bos"] = None
        return prepare(request, chat, answer, passages, **options)
    prompt = f"{system}\n\n{text}\nAnswer:" if system else f"{text}\nAnswer:"
    return prepare(request, prompt, answer and f" {answer}", passages, **options)


def prepare(
    request: Request,
    given: Any,
    answer: Any,
    chosen: Any,
    *,
    limit: int,
    prepend_bos: bool | None = None,
    unit: str | None = None,
) -> Answered:
    """Read a prompt and its answer. `chosen` is `sources=`, and a `unit` cuts passages further."""
    vocabulary, answer = request.vocabulary, inputs.plain(answer)
    if given and inputs.is_chat(given):
        prompt, answer = _of_chat(vocabulary, given, answer)
    else:
        prompt = _of_text(vocabulary, given, prepend_bos)
    by_region = "regions" in (unit, isinstance(chosen, str) and chosen)
    if by_region and not prompt.row.sight:
        raise AltiError("Regions are parts of a picture, and the prompt has none. Cite sentences.")
    if by_region:
        chosen, unit = ("sentences", None) if isinstance(chosen, str) else (chosen, "sentences")
    tokens = vocabulary.tokens_of(prompt.row)
    chosen, seen = _parts_of_pictures(tokens, chosen, by_region)
    found = _sources(prompt, chosen, unit)
    turns = [stretch for stretch, role in prompt.written if role == "user"]
    asking = sources.final_question(prompt.text, turns[-1], prompt.is_chat) if turns else []
    cited = sources.parts(found, prompt.characters)
    cited = PromptParts([*seen, *cited.texts], [*seen.values(), *cited.groups])
    names = [*seen, *(str(source.name) for source in found)] if isinstance(chosen, Mapping) else []
    if not any(cited.groups):
        raise AltiError(
            "The prompt has no source to cite. Give it some context, or other sources=."
        )
    if answer is None:
        said = _own_answer(request, prompt.row, limit)
    else:
        said = _given_answer(vocabulary, prompt.row, answer)
    inputs.check(vocabulary, prompt.row.ids + said[:-1], "The prompt with its answer")
    markers = [
        *sources.REASONING,
        *(vocabulary.template.reasoning_markers() if prompt.is_chat else ()),
    ]
    is_opened = prompt.text.rstrip().endswith(tuple(start for start, _ in markers))
    text, characters = _spelt(vocabulary, said)
    stretches, reasoning = sources.statements(text, markers, is_opened and answer is None)

    def positions(stretches: list[Stretch]) -> frozenset[int]:
        groups = sources.parts(sources.each_alone(prompt.text, stretches), prompt.characters).groups
        return frozenset(k for group in groups for k in group)

    return Answered(
        prompt=prompt.row,
        answer=said,
        sources=cited,
        sentences=sources.parts(sources.each_alone(text, stretches), characters),
        reasoning=reasoning,
        names=tuple(names),
        system=positions([one for one, role in prompt.written if role in ("system", "developer")]),
        asked=prompt.text[slice(*asking[0])] if asking else "",
        question=positions(asking if isinstance(chosen, str) else []),
    )


def _parts_of_pictures(
    tokens: Tokens, chosen: Any, by_region: bool
) -> tuple[Any, dict[str, list[int]]]:
    """Give the text's part of `sources=`, and the positions of each source in a picture.

    Those are the user's boxes, or else each picture's regions, or else each whole picture.
    """
    named = chosen.items() if isinstance(chosen, Mapping) else ()
    own = {str(name): tokens.find(box) for name, box in named if isinstance(box, Box)}
    if own:
        if sum(map(len, own.values())) > len({k for group in own.values() for k in group}):
            raise AltiError("Two of the boxes share a token. Make one smaller.")
        return {name: text for name, text in named if not isinstance(text, Box)}, own
    if by_region:
        return chosen, boxes.regions(tokens.boxes, tokens.images)
    for k, box in enumerate(tokens.boxes):
        if box:
            own.setdefault(tokens.authors[k], []).append(k)
    return chosen, own


def _of_chat(vocabulary: Vocabulary, chat: Any, answer: Any) -> tuple[_Prompt, Any]:
    """Render a chat. An answer in words is written as the template writes a reply."""
    inputs.check_chat(vocabulary, chat, "The prompt")
    if chat[-1]["role"] == "assistant" and not (
        chat[-1].get("content") or chat[-1].get("tool_calls")
    ):
        chat = chat[:-1]
    if chat[-1]["role"] == "assistant" and answer is not None:
        raise AltiError(
            "The chat ends with the assistant's message, and answer= is given. Give one."
        )
    if isinstance(answer, str):
        inputs.check_text(answer.strip(), "The answer")
        chat = [*chat, {"role": "assistant", "content": answer}]
    if chat[-1]["role"] == "assistant":
        rendered, answer = vocabulary.template.prompt_and_reply(chat)
    else:
        rendered = vocabulary.template.render(chat, add_generation_prompt=True)
    row = vocabulary.row_of(rendered)
    inputs.check(vocabulary, row.ids, "The prompt")
    roles = [(stretch, author.rpartition(" ")[2]) for stretch, author in rendered.written]
    return _prompt(vocabulary, row, Rendered(rendered.text, roles), is_chat=True), answer


def _of_text(vocabulary: Vocabulary, given: Any, prepend_bos: bool | None) -> _Prompt:
    """Read text or ids, which may be a chat that the user has rendered."""
    row = inputs.one(vocabulary, given, prepend_bos)
    row = Row(row.shown, sight=row.sight)
    text = given if isinstance(given, str) else _spelt(vocabulary, row.ids)[0]
    if (stretches := vocabulary.written_in(text)) is None:
        rendered = Rendered(text, [((0, len(text)), "user")])
    else:
        # The template's last word of a role before each message says whose it is.
        markers = (text[a[1] : b[0]] for a, b in pairwise([(0, 0), *stretches]))
        roles = (re.findall("system|user|assistant|model|tool", one.lower()) for one in markers)
        each = [["user", *found][-1] for found in roles]
        rendered = Rendered(text, list(zip(stretches, each, strict=True)))
    return _prompt(vocabulary, row, rendered, stretches is not None, isinstance(given, str))


def _prompt(
    vocabulary: Vocabulary, row: Row, rendered: Rendered, is_chat: bool, was_text: bool = True
) -> _Prompt:
    text = rendered.text
    characters = vocabulary.characters(text, row) if was_text else _spelt(vocabulary, row.ids)[1]
    # A marker that is typed into the text is the template's too, and divides what is round it.
    is_special = vocabulary.tokens(row.ids).special
    markers = [stretch for stretch, special in zip(characters, is_special, strict=True) if special]
    written = []
    for (start, stop), role in rendered.written:
        edges = [start, *(k for a, b in markers if start <= a < b <= stop for k in (a, b)), stop]
        written += [((a, b), role) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    characters = [(0, 0) if s else one for one, s in zip(characters, is_special, strict=True)]
    return _Prompt(row, text, characters, written, is_chat)


def _spelt(vocabulary: Vocabulary, ids: list[int]) -> tuple[str, list[Stretch]]:
    """Give the text of some ids, and each one's characters in it."""
    pieces = vocabulary.tokens(ids).pieces
    ends = pairwise([0, *accumulate(map(len, pieces))])
    # The later bytes of a character have no text of their own, and go with the first.
    return "".join(pieces), [(min(start, stop - 1), stop) for start, stop in ends]


def _sources(prompt: _Prompt, chosen: Any, unit: str | None) -> list[Source]:
    inside = [stretch for stretch, _ in prompt.written]
    if isinstance(chosen, str):
        unit = check_choice("sources", chosen, sources.UNITS)
        return sources.by_unit(prompt.text, sources.each_alone(prompt.text, inside), unit)
    is_list = isinstance(chosen, list | tuple)
    passages = list(chosen.items()) if isinstance(chosen, Mapping) else None
    passages = [(None, text) for text in chosen] if is_list else passages
    if passages is None or not all(isinstance(text, str) for _, text in passages):
        raise AltiError(
            f"sources= must be {', '.join(sources.UNITS)}, or a list or dict of strings."
        )
    found = sources.located(prompt.text, inside, passages)
    return sources.by_unit(prompt.text, found, unit) if unit else found


def _given_answer(vocabulary: Vocabulary, prompt: Row, answer: Any) -> list[int]:
    if isinstance(answer, list) and len(answer) == 1 and not inputs.is_ids(answer):
        answer = answer[0]  # `generate` gives a batch of one.
    said = targets.given(vocabulary, prompt, answer, None, "The answer").ids
    return said[:-1] if len(said) > 1 and said[-1] in vocabulary.special_ids else said


def _own_answer(request: Request, prompt: Row, limit: int) -> list[int]:
    said = generate(request.host, [prompt], limit, None)[0].ids
    if said[-1] in request.vocabulary.special_ids:
        return said[:-1]
    if len(said) == limit:
        warn(f"The answer was cut at {limit} tokens. For more of it, raise max_new_tokens.")
    elif len(prompt.ids) + len(said) == request.host.n_ctx:
        warn(
            "The answer was cut where the model's context ends. For more of it, shorten the prompt."
        )
    return said
