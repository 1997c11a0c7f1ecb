"""The parts of a prompt that can be cited, and the statements of an answer."""

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import AltiError
from .chats import Stretch
from .sentences import paragraphs, sentences, whole
from .tokens import Groups

UNITS = {"sentences": sentences, "paragraphs": paragraphs, "messages": whole}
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
    text: str
    copies: tuple[Stretch, ...]  # Every place in the prompt where it stands.
    name: str | None = None  # Of the passage or file that it comes from.


@dataclass(frozen=True)
class PromptParts:
    texts: list[str]
    groups: Groups  # Each one's token positions. Two copies of one text have the same.


def by_unit(prompt: str, inside: Sequence[Source], unit: str) -> list[Source]:
    """Cut passages or messages into smaller sources. Each covers its copies."""
    pieces = [
        (prompt[start + a : start + b], (start + a, start + b), source.name, k)
        for source in inside
        for k, (start, stop) in enumerate(source.copies)
        for a, b in UNITS[unit](prompt[start:stop])
    ]
    copies: dict[str, dict[Stretch, None]] = {}
    for text, stretch, *_ in pieces:
        copies.setdefault(text, {})[stretch] = None
    return [Source(text, tuple(copies[text]), name) for text, _, name, k in pieces if k == 0]


def located(
    prompt: str, inside: Sequence[Stretch], passages: Sequence[tuple[str | None, str]]
) -> list[Source]:
    """Find the user's passages, each given with its name, in what the user wrote."""
    places: dict[str, list[Stretch]] = {}
    texts = [text.strip() for _, text in passages]
    for text in sorted(dict.fromkeys(texts), key=len, reverse=True):
        name = f"Source {texts.index(text)}, {text[:40]!r},"
        if not text:
            raise AltiError(f"{name} is empty. Leave it out.")
        anywhere = _occurrences(prompt, inside, text)
        taken = [stretch for stretches in places.values() for stretch in stretches]
        found = [(a, b) for a, b in anywhere if not any(a < d and c < b for c, d in taken)]
        if not found:
            why = "overlaps another source" if anywhere else "is not in the prompt"
            raise AltiError(f"{name} {why}. Give each passage exactly as it stands there.")
        if len(found) > 1 and not (
            found := [stretch for stretch in found if _stands_alone(prompt, inside, stretch)]
        ):
            raise AltiError(
                f"{name} stands in several places, each inside a longer sentence, so it is "
                "ambiguous. Give more of the text round the one that you mean."
            )
        places[text] = found
    return [Source(text.strip(), tuple(places[text.strip()]), name) for name, text in passages]


def _occurrences(prompt: str, inside: Sequence[Stretch], text: str) -> list[Stretch]:
    # Some templates write a tool's result as JSON.
    spellings = {text, *(json.dumps(text, ensure_ascii=flag)[1:-1] for flag in (True, False))}
    pattern = re.compile("|".join(map(re.escape, spellings)))
    return [hit.span() for start, stop in inside for hit in pattern.finditer(prompt, start, stop)]


def _stands_alone(prompt: str, inside: Sequence[Stretch], stretch: Stretch) -> bool:
    """Tell whether some text is a sentence, a line or a field, and not a part of one."""
    start, stop = next((a, b) for a, b in inside if a <= stretch[0] < b)
    before, after = prompt[start : stretch[0]].rstrip(" "), prompt[stretch[1] : stop].lstrip(" ")
    is_ended = _ENDS_A_SENTENCE.search(prompt[slice(*stretch)]) or not after[:1].isalnum()
    return bool(is_ended) and not before[-1:].isalnum() and not before.endswith(",")


def final_question(prompt: str, turn: Stretch, is_message: bool) -> list[Stretch]:
    """Find what the user's last turn asks: its last question, or else its last sentence.

    A prompt that is no chat may simply be continued, and then only its unfinished end asks.
    """
    start, stop = turn
    each = [(start + a, start + b) for a, b in sentences(prompt[start:stop])]
    questions = [one for one in each if _ENDS_A_QUESTION.search(prompt[slice(*one)])]
    is_open = each and not _ENDS_A_SENTENCE.search(prompt[slice(*each[-1])])
    ends_by_asking = is_open or (is_message and not questions)
    return questions[-1:] + (each[-1:] if ends_by_asking else [])


def statements(
    answer: str, markers: Sequence[tuple[str, str]], is_opened: bool
) -> tuple[list[Stretch], int]:
    """Give an answer's sentences, and how many of the first are its reasoning.

    `is_opened` says that the prompt ends with the start of the reasoning.
    """
    ends = re.finditer("|".join(re.escape(end) for _, end in markers), answer)
    end = max((hit.span() for hit in ends), default=(0, 0))
    if not end[1] and (is_opened or answer.lstrip().startswith(tuple(a for a, _ in markers))):
        raise AltiError(
            "The answer ends inside its reasoning. Raise max_new_tokens, or switch the reasoning "
            'off, as with chat_options={"enable_thinking": False}.'
        )
    reasoning = sentences(answer[: end[0]])
    said = [(end[1] + a, end[1] + b) for a, b in sentences(answer[end[1] :])]
    if not said:
        raise AltiError("The answer is empty, so there is nothing to cite for. Give answer=.")
    return reasoning + said, len(reasoning)


def parts(sources: Sequence[Source], characters: Sequence[Stretch]) -> PromptParts:
    """Give each source the tokens that overlap it. A token goes to one text at most."""
    places = sorted({(stretch, source.copies) for source in sources for stretch in source.copies})
    starts = [start for (start, _), _ in places]
    groups: dict[tuple[Stretch, ...], list[int]] = {source.copies: [] for source in sources}
    for position, (start, stop) in enumerate(characters):
        k = bisect_right(starts, stop - 1) - 1
        if k >= 0 and start < places[k][0][1] and stop > start:
            groups[places[k][1]].append(position)
    return PromptParts([source.text for source in sources], [groups[one.copies] for one in sources])


def each_alone(text: str, stretches: Sequence[Stretch]) -> list[Source]:
    """Make a source of each stretch, whether or not another has the same text."""
    return [Source(text[start:stop], ((start, stop),)) for start, stop in stretches]
