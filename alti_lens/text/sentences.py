"""Cut a text into sentences, lines and paragraphs, as a reader would."""

import re
from itertools import pairwise

import sentencex

from .chats import Stretch

_PARAGRAPH = re.compile(r"\n\s*\n")
_ITEM = r"\s*(?:[-*#|\u2022]|\(?(?:\d{1,3}|[A-Za-z])[.)]\s|\w+:\s)"
# A line's end is a sentence's too, unless the text is merely wrapped there.
_LINE_END = re.compile(rf"\n\s*\n|(?<=[.!?:\u3002])[^\S\n]*\n|\n(?={_ITEM})")
_SHORTEST_WRAPPED_LINE = 40  # characters
_JSON_KEY = re.compile(r'"\w+"\s*:\s*["\[{\d]')
_JSON_BREAK = re.compile(r'(?<=["\]}\d]),\s*(?=["\[{])|(?:\\n)+')
# sentencex keeps whatever stands between these as one sentence, so it is not shown them.
_ENCLOSING = re.compile(r"""["\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d{}\[\]]|(?<!\w)'|'(?!\w)""")
_CLOSING = re.compile(r"""["'\u201d\u00bb\u300d}\]]*""")
# Words that other languages lack. A capital "The" or "And" may stand in a name in any language.
_ENGLISH = re.compile(r"\b(?:the|and|with|that|this|which|He|She|They|It|This|What)\b")
_SAMPLE = 200  # characters
_CLEAR_LEAD = 8  # In nats. A few names in English text give another language a smaller lead.


def sentences(text: str) -> list[Stretch]:
    """Find the sentences, the items of lists and the fields of JSON."""
    breaks = {hit.end() for hit in _LINE_END.finditer(text)}
    for line in re.finditer(r"(.*)\n", text):
        is_item = re.match(_ITEM, line[1]) and not re.match(r"\s*[a-z]", text[line.end() :][:9])
        if is_item or len(line[1]) < _SHORTEST_WRAPPED_LINE:
            breaks.add(line.end())
    if _JSON_KEY.search(text):
        breaks |= {hit.end() for hit in _JSON_BREAK.finditer(text)}
    bare = _ENCLOSING.sub(" ", text)
    for start, stop in paragraphs(text):
        language = _language(text[start:stop])
        for first, last in pairwise(
            sorted({start, stop, *(k for k in breaks if start < k < stop)})
        ):
            for bound in sentencex.get_sentence_boundaries(language, bare[first:last])[:-1]:
                end = first + len(bare[first : first + bound["end_index"]].rstrip())
                breaks.add(_CLOSING.match(text, end).end())  # type: ignore[union-attr]
    return _cut(text, breaks)


def paragraphs(text: str) -> list[Stretch]:
    return _cut(text, {hit.end() for hit in _PARAGRAPH.finditer(text)})


def whole(text: str) -> list[Stretch]:
    return _cut(text, set())


def _cut(text: str, breaks: set[int]) -> list[Stretch]:
    """Cut at these characters, and leave out the white space round each piece."""
    pieces = ((a, text[a:b]) for a, b in pairwise(sorted({0, len(text), *breaks})))
    return [(k + len(s) - len(s.lstrip()), k + len(s.rstrip())) for k, s in pieces if s.strip()]


def _language(text: str) -> str:
    """Name the text's language. Where that is in doubt, English has the most useful rules."""
    sample = " ".join(text.split())[:_SAMPLE]
    # The detector takes half a second to load. In ASCII, it matters only for abbreviations.
    if _ENGLISH.search(sample) or (text.isascii() and "." not in text[:-1]):
        return "en"
    import py3langid

    log_likelihoods = dict(py3langid.rank(sample))
    best = max(log_likelihoods, key=log_likelihoods.__getitem__)
    return str(best) if log_likelihoods[best] - log_likelihoods["en"] > _CLEAR_LEAD else "en"
