"""Make any token visible and harmless."""

import unicodedata

from ..text.tokens import Tokens

_NAMED = {"\n": "↵", "\t": "→", "\r": "\\r"}
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """Spell out control characters, which could move a cursor, reorder a line or break XML."""

    def one(c: str) -> str:
        hidden = c == "\ufffd" or (
            unicodedata.category(c) in ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp") and c not in _JOINERS
        )
        return _NAMED.get(c) or (ascii(c)[1:-1] if hidden else c)

    return "".join(map(one, text))


def clipped(text: str, limit: int) -> str:
    """Put text on one line, and cut it after a whole word where there is one."""
    line = visible(" ".join(text.split()))
    return line if len(line) <= limit else (line[:limit].rpartition(" ")[0] or line[:limit]) + "…"


def running(tokens: Tokens) -> list[str]:
    """Give tokens as running text. The later bytes of a split character are empty."""
    return [visible(piece) for piece in tokens.pieces]


def labels(tokens: Tokens, limit: int = 24) -> list[str]:
    """Give tokens as an axis's labels, where a leading space cannot be seen."""
    shown = []
    for string, piece in zip(tokens.strings, tokens.pieces, strict=True):
        text = visible(piece if "\ufffd" in string else string) or "·"
        text = text.lstrip(" ") or "␣" * len(text)
        shown.append(text if len(text) <= limit else text[: limit - 1] + "…")
    return shown


def numbered_labels(tokens: Tokens) -> list[str]:
    return [f"{label} ({k})" for k, label in enumerate(labels(tokens, 18))]


def is_right_to_left(tokens: Tokens) -> bool:
    words = (s for s, special in zip(running(tokens), tokens.special, strict=True) if not special)
    kinds = [unicodedata.bidirectional(c) for c in "".join(words)]
    return kinds.count("R") + kinds.count("AL") > kinds.count("L")
