"""The parts of a prompt that can be cited, and the sentences of an answer."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import sentencex

from ..errors import AltiError, check_choice
from .chats import Stretch
from .tokens import Groups

_PARAGRAPH = re.compile(r"\n\s*\n")
# A line's end is a sentence's too, unless the text is merely wrapped there.
_LINE = re.compile(r"\n\s*\n|(?<=[.!?:\u3002])[^\S\n]*\n|\n(?=\w+:\s|\s*[-*#|])")
_REASONING_ENDS = re.compile(r"</think>|\[/THINK]|<\|channel\|>final<\|message\|>")


@dataclass(frozen=True)
class Parts:
    texts: list[str]
    groups: Groups  # each one's token positions


def sentences(text: str) -> list[Stretch]:
    stretches = []
    for start, stop in _between(_LINE, text):
        bounds = sentencex.get_sentence_boundaries("en", text[start:stop])
        stretches += [(start + b["start_index"], start + b["end_index"]) for b in bounds]
    return _trimmed(text, stretches)


def _between(separator: re.Pattern[str], text: str) -> list[Stretch]:
    return list(pairwise([0, *(hit.end() for hit in separator.finditer(text)), len(text)]))


def _trimmed(text: str, stretches: list[Stretch]) -> list[Stretch]:
    parts = ((start, text[start:stop]) for start, stop in stretches)
    return [(k + len(s) - len(s.lstrip()), k + len(s.rstrip())) for k, s in parts if s.strip()]


UNITS: dict[str, Any] = {
    "sentences": sentences,
    "paragraphs": lambda text: _trimmed(text, _between(_PARAGRAPH, text)),
    "messages": lambda text: _trimmed(text, [(0, len(text))]),
}


def choose(
    prompt: str, inside: list[Stretch], sources: Any, unit: str | None = None
) -> list[Stretch]:
    """`sources=`, as stretches of the prompt. Passages may be split further, by a `unit`."""
    if isinstance(sources, str):
        unit = check_choice("sources", sources, UNITS)
    else:
        inside = _located(prompt, inside, sources)
    split = UNITS[unit or "messages"]
    return [(k + a, k + b) for k, stop in inside for a, b in split(prompt[k:stop])]


def _located(prompt: str, inside: list[Stretch], sources: Any) -> list[Stretch]:
    passages = list(sources.values()) if isinstance(sources, Mapping) else sources
    if not isinstance(passages, Sequence) or not all(isinstance(p, str) for p in passages):
        raise AltiError(f"sources= must be {', '.join(UNITS)}, or a list or dict of strings.")
    stretches, cursor = [], 0
    for k, passage in enumerate(p.strip() for p in passages):
        starts = (prompt.find(passage, max(start, cursor), stop) for start, stop in inside)
        if not passage or (start := next((s for s in starts if s >= 0), -1)) < 0:
            why = "is empty" if not passage else "is not in the prompt"
            why += " after the source before it" * bool(passage and passage in prompt[:cursor])
            raise AltiError(
                f"Source {k}, {passage[:40]!r}, {why}. Give the passages exactly as they stand "
                "there, in the prompt's order and without overlap."
            )
        stretches.append((start, cursor := start + len(passage)))
    return stretches


def statements(answer: str) -> tuple[list[Stretch], int]:
    """An answer's sentences, and how many of the first are its reasoning."""
    end = max((hit.span() for hit in _REASONING_ENDS.finditer(answer)), default=(0, 0))
    if not end[1] and answer.lstrip().startswith(("<think>", "[THINK]")):
        raise AltiError(
            "The answer ends inside its reasoning. Raise max_new_tokens, or switch the reasoning "
            'off, as with chat_options={"enable_thinking": False}.'
        )
    reasoning = sentences(answer[: end[0]])
    said = [(end[1] + a, end[1] + b) for a, b in sentences(answer[end[1] :])]
    if not said:
        raise AltiError("The answer is empty, so there is nothing to cite for. Give answer=.")
    return reasoning + said, len(reasoning)


def parts(text: str, stretches: list[Stretch], offsets: Sequence[Stretch], first: int = 0) -> Parts:
    """`offsets` are those of the tokens from position `first` on. Each goes to one part at most."""
    starts, groups = [start for start, _ in stretches], [list[int]() for _ in stretches]
    for position, (start, stop) in enumerate(offsets, first):
        k = bisect_right(starts, stop - 1) - 1
        if k >= 0 and start < stretches[k][1] and stop > start:
            groups[k].append(position)
    return Parts([text[start:stop] for start, stop in stretches], groups)
