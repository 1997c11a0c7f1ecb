"""The parts of a prompt that can be cited, and the statements of an answer."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import AltiError, advice, option
from .chats import CharacterRange
from .sentences import paragraphs, sentences, whole_text
from .tokens import Groups

UNITS = {"sentences": sentences, "paragraphs": paragraphs, "messages": whole_text}
# How known templates open and end a model's reasoning. A template may add its own.
REASONING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
)
_ENDS_A_QUESTION = re.compile(r"[?\uff1f\u061f]\W*$")
_ENDS_A_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")


@dataclass(frozen=True)
class Source:
    """A passage of the prompt that an answer may cite."""

    text: str
    copies: tuple[CharacterRange, ...]  # Every place in the prompt where it stands.
    name: str | None = None  # Of the passage or file that it comes from.


@dataclass(frozen=True)
class PromptParts:
    """The text and the tokens of each source."""

    texts: list[str]
    groups: Groups  # Each one's token positions. Two copies of one text have the same.

    @property
    def distinct(self) -> tuple[list[tuple[int, ...]], list[int]]:
        """The groups without their copies, and each text's index among them."""
        # Groups do not overlap, so the first position identifies one.
        by_first = {tuple(group[:1]): group for group in self.groups}
        index_of = {first: k for k, first in enumerate(by_first)}
        indices = [index_of[tuple(group[:1])] for group in self.groups]
        return [tuple(group) for group in by_first.values()], indices


def by_unit(prompt: str, inside: Sequence[Source], unit: str) -> list[Source]:
    """Cut the sources `inside` into units, such as sentences. Equal texts share their copies."""
    pieces = []
    copies: dict[str, dict[CharacterRange, None]] = {}  # The inner dicts are ordered sets.
    for source in inside:
        for copy, (offset, end) in enumerate(source.copies):
            for start, stop in UNITS[unit](prompt[offset:end]):
                text = prompt[offset + start : offset + stop]
                copies.setdefault(text, {})[offset + start, offset + stop] = None
                if copy == 0:
                    pieces.append((text, source.name))
    places = {text: tuple(stretches) for text, stretches in copies.items()}
    return [Source(text, places[text], name) for text, name in pieces]


def located(
    prompt: str,
    inside: Sequence[CharacterRange],
    passages: Sequence[tuple[str | None, str]],
    what: str = "Source {}",
) -> list[Source]:
    """Locate the user's (name, text) passages within the prompt's ranges `inside`.

    `what` names a passage in error messages, with its index in the place of any braces.
    """
    is_taken = bytearray(len(prompt))
    places: dict[str, list[CharacterRange]] = {}
    texts = [text.strip() for _, text in passages]
    index_of = {text: k for k, text in reversed(list(enumerate(texts)))}
    for text in sorted(dict.fromkeys(texts), key=len, reverse=True):
        name = f"{what.format(index_of[text])}, {text[:40]!r},"
        if not text:
            raise AltiError(f"{name} is empty. Leave it out.")
        anywhere = _occurrences(prompt, inside, text)
        found = [stretch for stretch in anywhere if not any(is_taken[slice(*stretch)])]
        if not found:
            why = "overlaps another source" if anywhere else "is not in the prompt"
            raise AltiError(f"{name} {why}. Give its text exactly as it stands there.")
        if len(found) > 1:
            found = [stretch for stretch in found if _stands_alone(prompt, inside, stretch)]
        if not found:
            raise AltiError(
                f"{name} stands in several places, each inside a longer sentence, so it is "
                "ambiguous. Give more of the text round the one that you mean."
            )
        places[text] = found
        for start, stop in found:
            is_taken[start:stop] = b"\1" * (stop - start)
    return [Source(text.strip(), tuple(places[text.strip()]), name) for name, text in passages]


def _occurrences(prompt: str, inside: Sequence[CharacterRange], text: str) -> list[CharacterRange]:
    """Return every place of `text` within the ranges `inside`."""
    # Some templates write a tool's result as JSON.
    spellings = {text, *(json.dumps(text, ensure_ascii=flag)[1:-1] for flag in (True, False))}
    pattern = re.compile("|".join(map(re.escape, spellings)))
    return [hit.span() for start, stop in inside for hit in pattern.finditer(prompt, start, stop)]


def _stands_alone(prompt: str, inside: Sequence[CharacterRange], stretch: CharacterRange) -> bool:
    """Tell whether some text is a sentence, a line or a field, and not a part of one."""
    start, stop = next((a, b) for a, b in inside if a <= stretch[0] < b)
    before, after = prompt[start : stretch[0]].rstrip(" "), prompt[stretch[1] : stop].lstrip(" ")
    is_ended = _ENDS_A_SENTENCE.search(prompt[slice(*stretch)]) or not after[:1].isalnum()
    return bool(is_ended) and not before[-1:].isalnum() and not before.endswith(",")


def is_only_a_question(message: str, has_context: bool) -> bool:
    """Tell whether a user's message only asks, and so holds no evidence.

    It must be one sentence. That needs a question mark, unless the chat `has_context` in a place
    that is meant for it, such as a tool's result.
    """
    return len(sentences(message)) == 1 and (has_context or bool(_ENDS_A_QUESTION.search(message)))


def statements(
    answer: str, markers: Sequence[tuple[str, str]], is_opened: bool
) -> tuple[list[CharacterRange], int]:
    """Return an answer's sentences, and how many of the first are its reasoning.

    `is_opened` says that the prompt ends with the start of the reasoning.
    """
    end_markers = re.finditer("|".join(re.escape(end) for _, end in markers), answer)
    reasoning_stop, reply_start = max((match.span() for match in end_markers), default=(0, 0))
    has_reasoning = is_opened or answer.lstrip().startswith(tuple(start for start, _ in markers))
    if has_reasoning and not reply_start:
        limit = advice("max_new_tokens", "--max-new-tokens")
        switch = advice(
            'chat_options={"enable_thinking": False}',
            """--chat-options '{"enable_thinking": false}'""",
        )
        raise AltiError(
            f"The answer ends inside its reasoning. Raise {limit}, or switch the reasoning "
            f"off, as with {switch}."
        )
    reasoning = sentences(answer[:reasoning_stop])
    reply = [(reply_start + a, reply_start + b) for a, b in sentences(answer[reply_start:])]
    if not reply:
        raise AltiError(
            f"The answer is empty, so there is nothing to cite for. Give {option('answer')}."
        )
    return reasoning + reply, len(reasoning)


def parts(sources: Sequence[Source], characters: Sequence[CharacterRange]) -> PromptParts:
    """Return each source with the tokens that overlap it. A token goes to one text at most."""
    # Copies of one text share their places, so the first place stands for them all.
    distinct = {source.copies[0]: source.copies for source in sources}
    places = sorted((stretch, first) for first, copies in distinct.items() for stretch in copies)
    starts = [start for (start, _), _ in places]
    groups: dict[CharacterRange, list[int]] = {first: [] for first in distinct}
    for position, (start, stop) in enumerate(characters):
        k = bisect_right(starts, stop - 1) - 1  # The last place that starts before the token ends.
        if k < 0:
            continue
        (_, place_stop), first = places[k]
        if start < place_stop and stop > start:
            groups[first].append(position)
    texts = [source.text for source in sources]
    return PromptParts(texts, [groups[source.copies[0]] for source in sources])


def each_alone(text: str, stretches: Sequence[CharacterRange]) -> list[Source]:
    """Make a source of each stretch, whether or not another has the same text."""
    return [Source(text[start:stop], ((start, stop),)) for start, stop in stretches]
