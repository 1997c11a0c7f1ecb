"""A sequence of tokens as plain data, and the words and spans in it."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ..errors import AltiError
from .boxes import Box, Image, around, inside

# Text to look for, positions, or a part of an image.
Span = str | int | slice | Box | Iterable[int]
Groups = list[list[int]]
USER = "user"  # The author of text that stands in no message of a chat.


@dataclass(frozen=True)
class Tokens:
    """A sequence of tokens. Each field but `images` has an entry for each token, or is empty."""

    ids: tuple[int, ...]  # -1 where tokens were merged, or differ between results
    strings: tuple[str, ...]
    # Joined, these are the text. A character split over tokens is in the first; the rest are "".
    pieces: tuple[str, ...]
    special: tuple[bool, ...]
    named: tuple[bool, ...]  # whether it stands for a span that the user named
    # Who wrote each: a chat's message, such as "1: user"; `USER`; or "" for the tokenizer and the
    # chat template. By default `USER` wrote all but the special tokens.
    authors: tuple[str, ...] = ()
    # Only where the input has images: each token's box (None for text), and the images.
    boxes: tuple[Box | None, ...] = ()
    images: tuple[Image, ...] = ()

    def __post_init__(self) -> None:
        if not self.authors:
            authors = tuple("" if special else USER for special in self.special)
            object.__setattr__(self, "authors", authors)

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        joined = Tokens(*(a + b for a, b in zip(self._columns, other._columns, strict=True)))
        return self._with_boxes(joined, lambda: (*self.boxes, *[None] * len(other)))

    def _with_boxes(self, new: "Tokens", boxes: Callable[[], Iterable[Box | None]]) -> "Tokens":
        """Copy any images to `new`, which was derived from these tokens, and set its boxes."""
        return replace(new, boxes=tuple(boxes()), images=self.images) if self.images else new

    @property
    def _columns(self) -> tuple[tuple, ...]:
        return self.ids, self.strings, self.pieces, self.special, self.named, self.authors

    def take(self, positions: Sequence[int]) -> "Tokens":
        """Return the tokens at `positions`."""
        taken = Tokens(*(tuple(column[k] for k in positions) for column in self._columns))
        return self._with_boxes(taken, lambda: (self.boxes[k] for k in positions))

    def labelled(self, labels: Sequence[str]) -> "Tokens":
        """Return these tokens, spelled with the user's labels."""
        if len(labels) != len(self):
            raise AltiError(
                f"str_tokens has {len(labels)} labels for {len(self)} tokens. Give one for each, "
                "the BOS too."
            )
        spaced = any(label.startswith(" ") for label in labels)
        pieces = tuple(label if spaced else f" {label}" for label in labels)
        return replace(self, strings=tuple(labels), pieces=pieces)

    @classmethod
    def of_names(cls, names: Sequence[str]) -> "Tokens":
        """Return a named span for each name, to label scores that belong to no real token."""
        return cls(*zip(*((-1, name, f" {name}", False, True) for name in names), strict=True))

    @property
    def names(self) -> dict[str, int]:
        """The position of each named span."""
        return {self.strings[k]: k for k in range(len(self)) if self.named[k]}

    @property
    def sinks(self) -> list[int]:
        """The likely attention sinks: special tokens and the first token, but no image tokens."""
        positions = []
        for k in range(len(self)):
            is_image = bool(self.boxes and self.boxes[k])
            is_first_token = k == 0 and not self.named[k]
            if (self.special[k] or is_first_token) and not is_image:
                positions.append(k)
        return positions

    def merged(self, groups: Groups, names: Mapping[int, str]) -> "Tokens":
        """Make one token of each group. `names` are by a group's first position."""
        rows = []
        for group in groups:
            first, text = group[0], self.text(group)
            author = next(filter(None, (self.authors[k] for k in group)), "")
            if first in names:
                piece = f" {names[first]}" if text[:1].isspace() else names[first]
                rows.append((-1, names[first], piece, False, True, author or USER))
            elif len(group) > 1:
                rows.append((-1, text, text, False, False, author))
            else:
                rows.append(tuple(column[first] for column in self._columns))
        merged = Tokens(*zip(*rows, strict=True))
        return self._with_boxes(merged, lambda: (around(self.boxes[k] for k in g) for g in groups))

    def by_author(self) -> dict[str, list[int]]:
        """Return the positions of each message of a chat, and of each image."""
        positions: dict[str, list[int]] = {}
        for k, author in enumerate(self.authors):
            if author not in ("", USER):
                positions.setdefault(author, []).append(k)
        return positions

    def words(self, *, at_spaces_only: bool = False) -> Groups:
        """Group tokens into words.

        Special tokens stand alone. So do punctuation and ideographs, unless `at_spaces_only`.
        """
        groups: Groups = []
        word = ""
        for k, piece in enumerate(self.pieces):
            if (
                k == 0
                or self.special[k]
                or self.special[k - 1]
                or (piece and self.authors[k] != self.authors[k - 1])
            ):
                starts_word = True
            elif not piece or word == " ":
                starts_word = False
            else:
                starts_word = piece[0].isspace() or word[-1:].isspace()
                starts_word |= not at_spaces_only and _is_word_boundary(word, piece)
            if starts_word:
                groups.append([])
                word = ""
            groups[-1].append(k)
            word += piece
        return groups

    def spoken_words(self) -> Groups:
        """Return the words as a reader counts them: split at spaces, without special tokens."""
        words = self.words(at_spaces_only=True)
        return [word for word in words if not self.special[word[0]] and self.text(word).strip()]

    def text(self, positions: Iterable[int]) -> str:
        return "".join(self.pieces[k] for k in positions)

    def find(self, span: Span, copies: int = 1) -> list[int]:
        """Return a span's positions. If these tokens hold `copies` of one text, it is in each."""
        to_list = getattr(span, "tolist", None)
        if to_list:  # The span may be a tensor, such as an argmax.
            span = to_list()
        if isinstance(span, Box):
            positions = inside(self.boxes, span)
            if not positions:
                raise AltiError(f"{span} holds the centre of no image's token. Give a larger one.")
        elif self.images and isinstance(span, tuple) and len(span) == 4:
            raise AltiError(
                f"The span {span} could be a box or positions. Write al.Box{span}, or a list."
            )
        elif isinstance(span, str):
            positions = self._find_text(span, copies)
        elif isinstance(span, slice):
            positions = list(range(len(self))[span])
        elif isinstance(span, Iterable):
            positions = [k.tolist() if hasattr(k, "tolist") else k for k in span]
        else:
            positions = [span]
        if not all(type(k) is int for k in positions):
            raise AltiError(f"The span {span!r} must be text, a slice or whole-number positions.")
        if not positions or not all(-len(self) <= k < len(self) for k in positions):
            raise AltiError(f"The span {span!r} is empty or outside the {len(self)} tokens.")
        return sorted({k % len(self) for k in positions})

    def _find_text(self, text: str, copies: int) -> list[int]:
        """Return the positions of the tokens that spell `text`, in at most `copies` places."""
        # Tokenizers move spaces, and some drop case and accents.
        for normalise in (_without_spaces, _folded):
            pieces, wanted = [normalise(piece) for piece in self.pieces], normalise(text)
            joined, ends = "".join(pieces), list(accumulate(map(len, pieces)))
            hits = [k for k in range(len(joined)) if wanted and joined.startswith(wanted, k)]
            edges = {0, *ends}
            whole_tokens = [k for k in hits if k in edges and k + len(wanted) in edges]
            if whole_tokens:
                hits = whole_tokens
            matches = [self._covering(ends, hit, hit + len(wanted)) for hit in hits]
            if 0 < len(matches) <= copies:
                return [k for match in matches for k in match]
            if matches:
                raise AltiError(
                    f"{_short(text)} occurs {len(matches)} times, from positions "
                    f"{[group[0] for group in matches][:8]}. Give more of the text, or positions."
                )
        raise AltiError(
            f"{_short(text)} is not in {_short(''.join(self.pieces))}. Give text that is, or "
            "positions."
        )

    def _covering(self, ends: list[int], start: int, stop: int) -> list[int]:
        """Return the tokens that cover some characters. `ends` holds where each token ends."""
        first = next(k for k, end in enumerate(ends) if end > start)
        last = next(k for k, end in enumerate(ends) if end >= stop)
        while last + 1 < len(self) and not self.pieces[last + 1]:
            last += 1
        return list(range(first, last + 1))


def _is_word_boundary(left: str, right: str) -> bool:
    """Tell whether a word ends between two texts that no space separates."""

    def in_word(character: str) -> bool:
        ideograph = unicodedata.name(character, "").startswith("CJK")
        return unicodedata.category(character)[0] in "LMN" and not ideograph

    if left and right[0] in "'\u2019" and right[1:2].isalpha():  # don|'t
        return False
    return not (left and in_word(left[-1]) and in_word(right[0]))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _folded(text: str) -> str:
    """Remove case, accents and white space."""
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return _without_spaces("".join(c for c in decomposed if not unicodedata.combining(c)))


def _short(text: str) -> str:
    """Quote a text for a message, cut to 60 characters."""
    if len(text) > 60:
        text = text[:57] + "..."
    return repr(text)
