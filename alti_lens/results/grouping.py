"""Merge tokens into words or named spans. Scores add over sources and average over destinations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..text import boxes
from ..text.tokens import Groups, Span, Tokens

Spans = Mapping[str, Span] | Literal["messages", "regions"]
REST = "(rest)"
RESTS = (REST, "(rest of the prefix)")


@dataclass(frozen=True)
class Grouping:
    """An assignment of positions to groups. `tokens` has one entry for each group."""

    tokens: Tokens
    of: list[int]  # each old position's group

    @classmethod
    def make(cls, tokens: Tokens, groups: Groups, names: Mapping[int, str] = {}) -> "Grouping":
        """Build a grouping from each group's positions. `names` is keyed by a group's first one."""
        of = {k: index for index, group in enumerate(groups) for k in group}
        return cls(tokens.merged(groups, names), [of[k] for k in range(len(tokens))])

    @classmethod
    def by(
        cls, tokens: Tokens, spans: Spans | None, boundary: int = 0, copies: int = 1
    ) -> "Grouping":
        """Group by word if `spans` is None. Otherwise group each span, and leave the rest alone.

        `boundary` is the position at which a decoder's input follows the source. A group may cross
        it only if the tokens hold several `copies` of one text.
        """
        if spans is None:
            words = []
            for side in (range(boundary), range(boundary, len(tokens))):
                words += [[side[k] for k in word] for word in tokens.take(side).words()]
            return cls.make(tokens, words)

        named = {
            name: tokens.find(span, copies) for name, span in _named_spans(tokens, spans).items()
        }
        owner: dict[int, str] = {}
        for name, group in named.items():
            if copies == 1 and group[0] < boundary <= group[-1]:
                raise AltiError(f"The span {name!r} lies in both source and prefix. Split it.")
            for k in group:
                if owner.setdefault(k, name) != name:
                    raise AltiError(
                        f"The spans {owner[k]!r} and {name!r} share position {k}. Shorten one."
                    )
        singles = [[k] for k in range(len(tokens)) if k not in owner]
        names = {group[0]: str(name) for name, group in named.items()}
        return cls.make(tokens, sorted([*named.values(), *singles]), names)

    @classmethod
    def by_image(cls, tokens: Tokens) -> "Grouping":
        """Group the tokens of each image, with the processor's markers between its tiles."""
        image_of: dict[int, int] = {}
        for image in range(len(tokens.images)):
            positions = [k for k, box in enumerate(tokens.boxes) if box and box.image == image]
            if positions:
                image_of |= dict.fromkeys(range(positions[0], positions[-1] + 1), image)
        # Each text token gets a negative key of its own, so that it stays alone.
        runs = groupby(range(len(tokens)), lambda k: image_of.get(k, -1 - k))
        names = {k: f"[image {image}]" for k, image in image_of.items()}
        return cls.make(tokens, [list(run) for _, run in runs], names)

    @classmethod
    def by_character(cls, tokens: Tokens) -> "Grouping":
        """Group the tokens that share a character."""
        groups: Groups = []
        for k, piece in enumerate(tokens.pieces):
            if piece or not groups:
                groups.append([])
            groups[-1].append(k)
        return cls.make(tokens, groups)

    @classmethod
    def as_read(cls, tokens: Tokens) -> "Grouping":
        """Group what a reader sees as one: a character of several tokens, or a whole image."""
        images = cls.by_image(tokens)
        characters = cls.by_character(images.tokens)
        return cls(characters.tokens, [characters.of[k] for k in images.of])

    @classmethod
    def by_name(cls, tokens: Tokens, names: Sequence[str], boundary: int = 0) -> "Grouping":
        """Order existing named spans as in `names`, and put all other tokens into one rest.

        With a `boundary`, the source and the decoder's input each get a rest of their own.
        """
        if boundary:
            positions = tokens.names
            in_source = [name for name in names if positions[name] < boundary]
            in_prefix = [name for name in names if name not in in_source]
            order = [*in_source, REST, *in_prefix, RESTS[1]]
        else:
            order = [*names, REST]
        groups = []
        for k in range(len(tokens)):
            if tokens.named[k]:
                label = tokens.strings[k]
            elif k < boundary:
                label = REST
            else:
                label = order[-1]
            groups.append(order.index(label))
        return cls(Tokens.of_names(order), groups)

    def new_position(self, position: int | None) -> int | None:
        """Return the group that holds a position. None stays None."""
        return None if position is None else self.of[position]

    @property
    def starts(self) -> list[int]:
        """The first position of each group, if the groups are in order."""
        return [k for k, group in enumerate(self.of) if not k or group != self.of[k - 1]]

    @property
    def leaves_first_alone(self) -> bool:
        """Whether the first token is an unnamed group of its own, and still comes first."""
        return self.of.count(0) == 1 and self.of[0] == 0 and not self.tokens.named[0]

    def add(self, values: Tensor, axis: int = -1) -> Tensor:
        """Sum the values of each group along an axis."""
        shape = list(values.shape)
        shape[axis] = len(self.tokens)
        return values.new_zeros(shape).index_add_(axis, torch.tensor(self.of, device="cpu"), values)

    def average(self, values: Float[Tensor, "*any dest src"]) -> Float[Tensor, "*any group src"]:
        """Average the rows of each group."""
        sizes = torch.tensor(self.of, device="cpu").bincount(minlength=len(self.tokens))
        return self.add(values, -2) / sizes.clamp_min(1)[:, None]


def _named_spans(tokens: Tokens, spans: Spans) -> Mapping[str, Span]:
    """Return the spans by name, with "messages" and "regions" spelled out."""
    if spans == "messages":
        messages = tokens.by_author()
        if not messages:
            raise AltiError(
                "This result's input was no list of messages. Explain the chat itself, or name "
                'the spans: {"question": "Who is it?"}.'
            )
        return messages
    if spans == "regions":
        regions = boxes.regions(tokens.boxes, tokens.images)
        if not regions:
            raise AltiError("Regions are parts of an image, and this result has none.")
        return regions
    if not isinstance(spans, Mapping):
        raise AltiError(
            'Spans are "messages", "regions", or a dict of names to text or positions: '
            '{"subject": "keys"}.'
        )
    return spans


def zero_first(shares: Float[Tensor, "*any src"]) -> Float[Tensor, "*any src"]:
    """Return a copy of the shares with 0 at the first position."""
    return torch.nn.functional.pad(shares[..., 1:], (1, 0))


def without_first(shares: Float[Tensor, "*any src"], edited: bool) -> Float[Tensor, "*any src"]:
    """Drop the first share, and rescale so that the rest and any edits' shares sum to 1."""
    rest = shares[..., 1:]
    total = 1 - shares[..., :1] if edited else rest.sum(-1, keepdim=True)
    return rest / total.where(total != 0, 1)


def tokens_without_bos(tokens: Tokens) -> Tokens:
    """Return the tokens without the BOS."""
    if len(tokens) == 1:
        raise AltiError("The BOS is the only token, so nothing is left without it.")
    return tokens.take(range(1, len(tokens)))


def head_labels(layers: int, heads: int) -> list[str]:
    return [f"L{layer}H{head}" for layer in range(layers) for head in range(heads)]


def top_heads(scores: Float[Tensor, "layer head"], k: int) -> list[tuple[str, float]]:
    """Return the labels and scores of the `k` highest heads, or the lowest if `k` is negative."""
    ranked = zip(head_labels(*scores.shape), scores.flatten().tolist(), strict=True)
    return sorted(ranked, key=lambda pair: pair[1], reverse=k > 0)[: abs(k)]
