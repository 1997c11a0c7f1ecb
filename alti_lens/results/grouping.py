"""Read tokens as words or named spans: sources add, destinations average."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    tokens: Tokens
    of: list[int]  # each old position's group

    @classmethod
    def make(cls, tokens: Tokens, groups: Groups, names: Mapping[int, str] = {}) -> "Grouping":
        of = {k: index for index, group in enumerate(groups) for k in group}
        return cls(tokens.merged(groups, names), [of[k] for k in range(len(tokens))])

    @classmethod
    def by(
        cls, tokens: Tokens, spans: Spans | None, boundary: int = 0, copies: int = 1
    ) -> "Grouping":
        """Group by word, or else by the spans with every other token alone.

        None crosses `boundary`, but for a span of a text that the tokens hold `copies` of.
        """
        if spans is None:
            sides = (range(boundary), range(boundary, len(tokens)))
            groups = [
                [side[k] for k in word] for side in sides for word in tokens.take(side).words()
            ]
            return cls.make(tokens, groups)
        if spans == "messages" and not (spans := tokens.by_author()):
            raise AltiError(
                "This result's input was no list of messages. Explain the chat itself, or name "
                'the spans: {"question": "Who is it?"}.'
            )
        if spans == "regions" and not (spans := boxes.regions(tokens.boxes, tokens.images)):
            raise AltiError("Regions are parts of a picture, and this result has none.")
        if not isinstance(spans, Mapping):
            raise AltiError(
                'Spans are "messages", "regions", or a dict of names to text or positions: '
                '{"subject": "keys"}.'
            )
        named = {name: tokens.find(span, copies) for name, span in spans.items()}
        owner: dict[int, str] = {}
        for name, group in named.items():
            if copies == 1 and group[0] < boundary <= group[-1]:
                raise AltiError(f"The span {name!r} lies in both source and prefix. Split it.")
            for k in group:
                if owner.setdefault(k, name) != name:
                    raise AltiError(
                        f"The spans {owner[k]!r} and {name!r} share position {k}. Shorten one."
                    )
        groups = [*named.values(), *([k] for k in range(len(tokens)) if k not in owner)]
        return cls.make(tokens, sorted(groups), {g[0]: str(name) for name, g in named.items()})

    @classmethod
    def by_name(cls, tokens: Tokens, names: Sequence[str], boundary: int = 0) -> "Grouping":
        """Group by these named spans, with all else as one: on each side, if there is a
        boundary.
        """
        own = tokens.names
        before = [name for name in names if own[name] < boundary]
        rests = RESTS if boundary else (REST, REST)
        order = (
            ([*before, REST] if boundary else [])
            + [n for n in names if n not in before]
            + [rests[1]]
        )
        labels = (
            tokens.strings[k] if tokens.named[k] else rests[k >= boundary]
            for k in range(len(tokens))
        )
        return cls(Tokens.of_names(order), [order.index(label) for label in labels])

    @property
    def leaves_first_alone(self) -> bool:
        return self.of.count(0) == 1 and self.of[0] == 0 and not self.tokens.named[0]

    def add(self, u: Tensor, axis: int = -1) -> Tensor:
        shape = list(u.shape)
        shape[axis] = len(self.tokens)
        return u.new_zeros(shape).index_add_(axis, torch.tensor(self.of, device="cpu"), u)

    def average(self, u: Float[Tensor, "*any dest src"]) -> Float[Tensor, "*any group src"]:
        return (
            self.add(u, -2)
            / torch.tensor(self.of, device="cpu")
            .bincount(minlength=len(self.tokens))
            .clamp_min(1)[:, None]
        )


def zero_first(shares: Float[Tensor, "*any src"]) -> Float[Tensor, "*any src"]:
    """Copy shares, with nothing for the first position."""
    return torch.nn.functional.pad(shares[..., 1:], (1, 0))


def without_first(shares: Float[Tensor, "*any src"], edited: bool) -> Float[Tensor, "*any src"]:
    """Drop the first share, and scale the rest to sum to 1 again with what edits hold."""
    total = 1 - shares[..., :1] if edited else shares[..., 1:].sum(-1, keepdim=True)
    return shares[..., 1:] / total.where(total != 0, 1)


def after_first(tokens: Tokens) -> Tokens:
    if len(tokens) == 1:
        raise AltiError("The BOS is the only token, so nothing is left without it.")
    return tokens.take(range(1, len(tokens)))


def head_labels(layers: int, heads: int) -> list[str]:
    return [f"L{layer}H{head}" for layer in range(layers) for head in range(heads)]


def top_heads(scores: Float[Tensor, "layer head"], k: int) -> list[tuple[str, float]]:
    ranked = zip(head_labels(*scores.shape), scores.flatten().tolist(), strict=True)
    return sorted(ranked, key=lambda pair: pair[1], reverse=k > 0)[: abs(k)]
