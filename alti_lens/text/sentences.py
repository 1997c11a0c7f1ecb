"""Cut a text into sentences, lines and paragraphs, as a reader would."""

import re
from bisect import bisect_left, bisect_right
from itertools import pairwise

import sentencex

from .chats import CharacterRange

_PARAGRAPH = re.compile(r"\n\s*\n")
_ITEM = r"\s*(?:[-*#|\u2022]|\(?(?:\d{1,3}|[A-Za-z])[.)]\s|\w+:\s)"
# A line's end is a sentence's too, unless the text is merely wrapped there.
_LINE_END = re.compile(rf"\n\s*\n|(?<=[.!?:\u3002])[^\S\n]*\n|\n(?={_ITEM})")
_SHORTEST_WRAPPED_LINE = 40  # characters
_JSON_KEY = re.compile(r'"\w+"\s*:\s*["\[{\d]')
_JSON_BREAK = re.compile(r'(?<=["\]}\d]),\s*(?=["\[{])|(?:\\n)+')
# sentencex never splits inside quotes or brackets, so we replace those with spaces.
_ENCLOSING = re.compile(r"""["\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d{}\[\]]|(?<!\w)'|'(?!\w)""")
_CLOSING = re.compile(r"""["'\u201d\u00bb\u300d}\]]*""")
# Words that other languages lack. A capital "The" or "And" may stand in a name in any language.
_ENGLISH = re.compile(r"\b(?:the|and|with|that|this|which|He|She|They|It|This|What)\b")
_SAMPLE = 200  # characters
_CLEAR_LEAD = 8  # In nats. A few names in English text give another language a smaller lead.


def sentences(text: str) -> list[CharacterRange]:
    """Return the character ranges of a text's sentences, list items and JSON fields."""
    breaks = {match.end() for match in _LINE_END.finditer(text)}
    # Without the anchor, a long last line would be scanned again from each of its characters.
    for line in re.finditer(r"^(.*)\n", text, re.MULTILINE):
        following = text[line.end() : line.end() + 9]
        is_item = re.match(_ITEM, line[1]) and not re.match(r"\s*[a-z]", following)
        if is_item or len(line[1]) < _SHORTEST_WRAPPED_LINE:
            breaks.add(line.end())
    if _JSON_KEY.search(text):
        breaks |= {match.end() for match in _JSON_BREAK.finditer(text)}
    unquoted = _ENCLOSING.sub(" ", text)
    ordered = sorted(breaks)
    for start, stop in paragraphs(text):
        language = _language(text[start:stop])
        inner_breaks = ordered[bisect_right(ordered, start) : bisect_left(ordered, stop)]
        for first, last in pairwise(sorted({start, stop, *inner_breaks})):
            for bound in sentencex.get_sentence_boundaries(language, unquoted[first:last])[:-1]:
                end = first + len(unquoted[first : first + bound["end_index"]].rstrip())
                breaks.add(_CLOSING.match(text, end).end())  # type: ignore[union-attr]
    return _cut(text, breaks)


def paragraphs(text: str) -> list[CharacterRange]:
    """Return the character ranges between blank lines."""
    return _cut(text, {hit.end() for hit in _PARAGRAPH.finditer(text)})


def whole_text(text: str) -> list[CharacterRange]:
    """Return the whole text as one range, without the white space around it."""
    return _cut(text, set())


def _cut(text: str, breaks: set[int]) -> list[CharacterRange]:
    """Cut a text at `breaks`, and return the pieces' ranges without their outer white space."""
    stretches = []
    for start, stop in pairwise(sorted({0, len(text), *breaks})):
        piece = text[start:stop]
        if piece.strip():
            indent = len(piece) - len(piece.lstrip())
            stretches.append((start + indent, start + len(piece.rstrip())))
    return stretches


def _language(text: str) -> str:
    """Name the text's language. Where that is in doubt, English has the most useful rules."""
    sample = " ".join(text.split())[:_SAMPLE]
    # The detector takes half a second to load. In ASCII, it matters only for abbreviations.
    if _ENGLISH.search(sample) or (text.isascii() and "." not in text[:-1]):
        return "en"
    import py3langid

    log_likelihoods = dict(py3langid.rank(sample))
    best = max(log_likelihoods, key=log_likelihoods.__getitem__)
    if log_likelihoods[best] - log_likelihoods["en"] > _CLEAR_LEAD:
        return str(best)
    return "en"
