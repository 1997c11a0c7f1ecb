"""Make any token visible and harmless."""

import unicodedata

from ..text.tokens import Tokens

_NAMED = {"\n": "↵", "\t": "→", "\r": "\\r"}
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Spell out control characters, which could move a cursor, reorder a line or break XML."""
    return "".join(map(_visible_character, text))


def _visible_character(character: str) -> str:
    if character in _NAMED:
        return _NAMED[character]
    is_control = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
    if character == "\ufffd" or (is_control and character not in _JOINERS):
        return ascii(character)[1:-1]
    return character


def clipped(text: str, limit: int) -> str:
    """Put text on one line, and cut it to `limit` characters, between words if possible."""
    line = visible(" ".join(text.split()))
    if len(line) <= limit:
        return line
    whole_words = line[:limit].rpartition(" ")[0]
    return (whole_words or line[:limit]) + "…"


def running(tokens: Tokens) -> list[str]:
    """Return each token's piece of the running text. A split character is in its first token."""
    return [visible(piece) for piece in tokens.pieces]


def labels(tokens: Tokens, limit: int = 24) -> list[str]:
    """Return a label of each token for an axis. Leading spaces are dropped, unless that is all."""
    shown = []
    for string, piece in zip(tokens.strings, tokens.pieces, strict=True):
        text = visible(piece if "\ufffd" in string else string) or "·"
        text = text.lstrip(" ") or "␣" * len(text)
        if len(text) > limit:
            text = text[: limit - 1] + "…"
        shown.append(text)
    return shown


def label_at(tokens: Tokens, position: int) -> str:
    """Return one token's label. For a part of a character, return that whole character."""
    start = next((k for k in range(position, -1, -1) if tokens.pieces[k]), position)
    return labels(tokens.take([start]))[0]


def numbered_labels(tokens: Tokens) -> list[str]:
    return [f"{label} ({k})" for k, label in enumerate(labels(tokens, 18))]


def direction(tokens: Tokens) -> str:
    """Return "rtl" if most letters of the text run from right to left, and otherwise "ltr"."""
    pieces = zip(running(tokens), tokens.special, strict=True)
    text = "".join(piece for piece, is_special in pieces if not is_special)
    kinds = [unicodedata.bidirectional(character) for character in text]
    return "rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "ltr"
