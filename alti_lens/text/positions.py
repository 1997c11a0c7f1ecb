"""Rows of token ids, and padded batches of them.

A *position* counts the real tokens of one row, as the user does. A *column* indexes the padded
batch, so it counts padding and masked tokens too. Only `Padded` converts between the two.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..errors import AltiError, option
from ..trace import Columns, Stack
from .boxes import Box, Image


@dataclass(frozen=True)
class Origins:
    """The text, word and characters that each token came from, in one text or a pair."""

    texts: tuple[str, ...]
    text_of_token: list[int | None]  # None for a token that the tokenizer added.
    word_of_token: list[int | None]
    characters: list[tuple[int, int]]

    def words(self) -> list[list[int]]:
        """Return the positions of each word's tokens."""
        owners = list(zip(self.text_of_token, self.word_of_token, strict=True))
        runs = groupby(range(len(owners)), owners.__getitem__)
        return [list(run) for (text, _), run in runs if text is not None]

    def quote(self, first: int, last: int) -> str:
        """Return the original text from position `first` to `last`, widened to whole words."""
        words = [word for word in self.words() if word[-1] >= first and word[0] <= last]
        start, stop = self.characters[words[0][0]][0], self.characters[words[-1][-1]][1]
        return self.texts[self.text_of_token[first] or 0][start:stop].strip()


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """A row's images, as the embeddings that the vision tower passes to the language model."""

    token_id: int  # It stands in the row once for each of `features`.
    features: Float[Tensor, "token d_model"]
    boxes: tuple[Box, ...]
    images: tuple[Image, ...]
    grids: Int[Tensor, "image 3"] | None  # For models whose positions depend on images' shapes.


@dataclass(frozen=True)
class Row:
    """The token ids of one input, with what is known about them."""

    ids: list[int]
    types: list[int] | None = None
    # Masked tokens inside the row. They keep their places in the run, and leave the result.
    hidden: frozenset[int] = frozenset()
    # The padding that the user put before and after it.
    margins: tuple[int, int] = (0, 0)
    # If a chat ends with the assistant's message, `ids` leave that message open to be continued.
    # This field then holds the prompt before the message, and the message's ids.
    reply: tuple["Row", list[int]] | None = None
    # Who wrote each of the first ids, as in `Tokens`, where that is known.
    authors: tuple[str, ...] = ()
    # For an encoder's or a task head's text: where each id came from.
    origins: Origins | None = None
    # For an encoder, the text before each of its masks: ids lose the space there.
    before_masks: tuple[str, ...] = ()
    # For an embedder, each text of a pair as a row of its own.
    halves: tuple["Row", ...] = ()
    sight: ImageFeatures | None = None

    @property
    def shown(self) -> list[int]:
        """The ids without the masked tokens."""
        return [id for k, id in enumerate(self.ids) if k not in self.hidden]

    def followed_by(self, ids: Sequence[int]) -> "Row":
        """Return the row with some tokens of an answer after it."""
        types = self.types
        if types:
            types = types + [types[-1]] * len(ids)
        return replace(self, ids=[*self.ids, *ids], types=types, margins=(self.margins[0], 0))

    def without_reply(self) -> tuple["Row", list[int]]:
        """Return a chat's prompt and its reply's ids, or else this row and no ids."""
        return self.reply or (self, [])

    def without(self, positions: Collection[int]) -> "Row":
        """Return the row with the tokens at `positions` deleted."""
        if self.sight and any(self.ids[k] == self.sight.token_id for k in positions):
            raise AltiError(
                "An image's tokens cannot be deleted, since the others would move. Use the "
                "default method, which hides them."
            )
        return Row([id for k, id in enumerate(self.ids) if k not in positions], sight=self.sight)


@dataclass(frozen=True)
class Padded:
    """A batch of rows, padded to one length."""

    ids: Int[Tensor, "batch dest"]
    mask: Bool[Tensor, "batch dest"]
    types: Int[Tensor, "batch dest"] | None = None
    is_ragged: bool = False  # whether it has padding that the user never made
    sights: tuple[ImageFeatures, ...] = ()  # of the rows that have images, in their order

    @classmethod
    @torch.inference_mode(False)  # Gradients may be taken through these ids.
    def of(
        cls, rows: Sequence[Row], *, keeps_user_batch: bool = False, left: bool = False
    ) -> "Padded":
        """Pad rows into a batch. By default the padding is on the right, which moves no token.

        `keeps_user_batch` restores the user's own padding, to match a cache.
        `left` pads on the left.
        """
        margins = [row.margins if keeps_user_batch else (0, 0) for row in rows]
        widths = {len(row.ids) + sum(margin) for row, margin in zip(rows, margins, strict=True)}
        width = max(widths)

        def pad(values_by_row: Sequence[Sequence[int]]) -> Int[Tensor, "batch dest"]:
            padded = []
            for values, (before, _) in zip(values_by_row, margins, strict=True):
                if left:
                    before = width - len(values)
                after = width - before - len(values)
                padded.append([0] * before + list(values) + [0] * after)
            return torch.tensor(padded, device="cpu")

        mask = pad([[k not in row.hidden for k in range(len(row.ids))] for row in rows]).bool()
        types = None
        if any(row.types for row in rows):
            types = pad([row.types or [0] * len(row.ids) for row in rows])
        sights = tuple(row.sight for row in rows if row.sight)
        return cls(pad([row.ids for row in rows]), mask, types, len(widths) > 1, sights)

    @functools.cached_property
    def _columns(self) -> list[list[int]]:
        """The columns of each row's real tokens."""
        return [[k for k, is_real in enumerate(row) if is_real] for row in self.mask.tolist()]

    @functools.cached_property
    def is_full(self) -> bool:
        """Whether the batch has no padding and no masked token."""
        return all(len(columns) == self.mask.shape[1] for columns in self._columns)

    @functools.cached_property
    def ends(self) -> Int[Tensor, " batch"]:
        """One past each row's last real column."""
        return torch.tensor([columns[-1] + 1 for columns in self._columns], device="cpu")

    def columns(self, positions: Sequence[Sequence[int]]) -> Columns:
        """Return the columns of each row's positions."""
        rows = zip(self._columns, positions, strict=True)
        return ragged([[columns[pos] for pos in wanted] for columns, wanted in rows])

    def marks(self, positions: Sequence[int | None]) -> Bool[Tensor, "batch dest"]:
        """Return a mask that is true at each row's position, and nowhere in a row that has None."""
        rows = zip(self._columns, positions, strict=True)
        marked = [-1 if pos is None else columns[pos] for columns, pos in rows]
        every_column = torch.arange(self.mask.shape[1], device="cpu")
        return torch.tensor(marked, device="cpu")[:, None] == every_column

    def real(self, row: int) -> slice | list[int]:
        """Return the index that selects a row's real tokens from an axis of columns."""
        columns = self._columns[row]
        if columns[-1] == len(columns) - 1:  # A slice makes no copy.
            return slice(len(columns))
        return columns


# A model's input, for each of its stacks.
ModelInputs = dict[Stack, Padded]


def ragged(rows: Sequence[list[int]]) -> Int[Tensor, "batch query"]:
    """Stack rows of indices. A row that is shorter than the others repeats its last index."""
    width = max(map(len, rows))
    return torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device="cpu")


def position(pos: object, length: int) -> int:
    """Check a position among `length` tokens, and return it counted from the start."""
    if type(pos) is not int:
        raise AltiError(f"{option('pos', pos)} must be a position, which is a whole number.")
    if not -length <= pos < length:
        raise AltiError(
            f"The position {pos} is out of range for {length} tokens. Use {-length} to "
            f"{length - 1}; a BOS counts."
        )
    return pos % length
