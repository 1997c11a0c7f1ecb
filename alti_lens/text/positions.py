"""The two systems of positions, and the one map between them.

A *position* is the user's: it counts the real tokens of one row. A *column* is the batch's: it
counts padding and masked tokens too. Only `Padded` knows both.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..errors import AltiError
from ..trace import Columns, Stack
from .boxes import Box, Image


@dataclass(frozen=True)
class Origins:
    """What the tokenizer says of each token of one text, or of a pair."""

    texts: tuple[str, ...]
    text_of_token: list[int | None]  # None for a token that the tokenizer added.
    word_of_token: list[int | None]
    characters: list[tuple[int, int]]

    def words(self) -> list[list[int]]:
        """Give the positions of each word."""
        owners = list(zip(self.text_of_token, self.word_of_token, strict=True))
        runs = groupby(range(len(owners)), owners.__getitem__)
        return [list(run) for (text, _), run in runs if text is not None]

    def quote(self, first: int, last: int) -> str:
        """Cut the whole words from one position to another out of their text."""
        words = [word for word in self.words() if word[-1] >= first and word[0] <= last]
        start, stop = self.characters[words[0][0]][0], self.characters[words[-1][-1]][1]
        return self.texts[self.text_of_token[first] or 0][start:stop].strip()


@dataclass(frozen=True, eq=False)
class Sight:
    """A row's pictures, as the model's vision tower has handed them to its language model."""

    token_id: int  # It stands in the row once for each of `features`.
    features: Float[Tensor, "token d_model"]
    boxes: tuple[Box, ...]
    images: tuple[Image, ...]
    grids: Int[Tensor, "image 3"] | None  # For models whose positions depend on pictures' shapes.


@dataclass(frozen=True)
class Row:
    ids: list[int]
    types: list[int] | None = None
    # Masked tokens inside the row. They keep their places in the run, and leave the result.
    hidden: frozenset[int] = frozenset()
    # The padding that the user put before and after it.
    margins: tuple[int, int] = (0, 0)
    # For a chat that ends with the assistant's message, which `ids` leave open as a prefill: the
    # prompt of that message, and its own ids.
    reply: tuple["Row", list[int]] | None = None
    # Who wrote each of the first ids, as in `Tokens`, where that is known.
    authors: tuple[str, ...] = ()
    # For an encoder's or a task head's text: where each id came from.
    origins: Origins | None = None
    # For an encoder, the text before each of its masks: ids lose the space there.
    before_masks: tuple[str, ...] = ()
    # For an embedder, each text of a pair as a row of its own.
    halves: tuple["Row", ...] = ()
    sight: Sight | None = None

    @property
    def shown(self) -> list[int]:
        return [id for k, id in enumerate(self.ids) if k not in self.hidden]

    def followed_by(self, ids: Sequence[int]) -> "Row":
        """Return the row with some tokens of an answer after it."""
        types = self.types and [*self.types, *[self.types[-1]] * len(ids)]
        return replace(self, ids=[*self.ids, *ids], types=types, margins=(self.margins[0], 0))

    def without_reply(self) -> tuple["Row", list[int]]:
        """Give the prompt and the reply of a chat, or else this row and no ids."""
        return self.reply or (self, [])

    def without(self, positions: Collection[int]) -> "Row":
        """Delete some tokens."""
        if self.sight and any(self.ids[k] == self.sight.token_id for k in positions):
            raise AltiError(
                "A picture's tokens cannot be deleted, since the others would move. Use the "
                "default method, which hides them."
            )
        return Row([id for k, id in enumerate(self.ids) if k not in positions], sight=self.sight)


@dataclass(frozen=True)
class Padded:
    ids: Int[Tensor, "batch dest"]
    mask: Bool[Tensor, "batch dest"]
    types: Int[Tensor, "batch dest"] | None = None
    is_ragged: bool = False  # whether it has padding that the user never made
    sights: tuple[Sight, ...] = ()  # of the rows that have pictures, in their order

    @classmethod
    @torch.inference_mode(False)  # Gradients may be taken through these ids.
    def of(cls, rows: Sequence[Row], *, as_given: bool = False, left: bool = False) -> "Padded":
        """Pad rows on the right, which changes no real position; or lay them out as a cache is."""
        margins = [row.margins if as_given else (0, 0) for row in rows]
        widths = {len(row.ids) + sum(margin) for row, margin in zip(rows, margins, strict=True)}
        width = max(widths)

        def table(values: Sequence[Sequence[int]]) -> Tensor:
            starts = (
                width - len(v) if left else m[0] for v, m in zip(values, margins, strict=True)
            )
            lines = ([0] * start + list(v) for v, start in zip(values, starts, strict=True))
            return torch.tensor([line + [0] * (width - len(line)) for line in lines], device="cpu")

        mask = table([[k not in row.hidden for k in range(len(row.ids))] for row in rows]).bool()
        types = None
        if any(row.types for row in rows):
            types = table([row.types or [0] * len(row.ids) for row in rows])
        sights = tuple(row.sight for row in rows if row.sight)
        return cls(table([row.ids for row in rows]), mask, types, len(widths) > 1, sights)

    @functools.cached_property
    def _columns(self) -> list[list[int]]:
        return [[k for k, real in enumerate(line) if real] for line in self.mask.tolist()]

    @functools.cached_property
    def is_full(self) -> bool:
        return all(len(columns) == self.mask.shape[1] for columns in self._columns)

    @functools.cached_property
    def ends(self) -> Int[Tensor, " batch"]:
        """One past each row's last real column."""
        return torch.tensor([columns[-1] + 1 for columns in self._columns], device="cpu")

    def columns(self, positions: Sequence[Sequence[int]]) -> Columns:
        """Give the columns of each row's positions."""
        lines = zip(self._columns, positions, strict=True)
        return ragged([[columns[p] for p in line] for columns, line in lines])

    def marks(self, positions: Sequence[int | None]) -> Bool[Tensor, "batch dest"]:
        """Mark each row's one position, where it has one."""
        lines = zip(self._columns, positions, strict=True)
        chosen = torch.tensor(
            [-1 if p is None else columns[p] for columns, p in lines], device="cpu"
        )
        return chosen[:, None] == torch.arange(self.mask.shape[1], device="cpu")

    def real(self, row: int) -> slice | list[int]:
        """Give the index that takes an axis of columns to one of this row's positions."""
        columns = self._columns[row]
        return slice(len(columns)) if columns[-1] == len(columns) - 1 else columns


# A model's input, for each of its stacks.
ModelInputs = dict[Stack, Padded]


def ragged(lines: Sequence[list[int]]) -> Int[Tensor, "batch query"]:
    """Stack rows of queries. One with fewer than the others repeats its last."""
    width = max(map(len, lines))
    return torch.tensor([line + line[-1:] * (width - len(line)) for line in lines], device="cpu")


def position(pos: Any, length: int) -> int:
    if type(pos) is not int:
        raise AltiError(f"pos={pos!r} must be a position, which is a whole number.")
    if not -length <= pos < length:
        raise AltiError(
            f"The position {pos} is out of range for {length} tokens. Use {-length} to "
            f"{length - 1}; a BOS counts."
        )
    return pos % length
