"""Cases for citations, made from questions in SQuAD's format."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from ..errors import AltiError
from ..tables import lines
from ..text.sources import sentences

KINDS = ("plain", "decoy", "two", "own", "long")
_LONG = 9000  # characters: about 2,000 tokens
# Each holds the answer's words, and answers no question.
_DECOYS = (
    'Someone had scribbled "{}" in the margin of an old newspaper.',
    "A quiz show once used {} as one of its wrong options.",
    "The title of the new album, {}, was chosen by a vote of the fans.",
    "Nobody at the dinner could explain why the host kept repeating {} all evening.",
)


@dataclass(frozen=True)
class Item:
    article: int
    paragraph: str
    question: str
    answer: str


@dataclass(frozen=True)
class Case:
    paragraphs: list[str]
    question: str
    answer: str | None  # None: the model's own


def read(path: Path) -> list[Item]:
    """In an order that is random but always the same, so that the first few span the articles."""
    try:
        items = [
            Item(k, part["context"].strip(), asked["question"].strip(), asked["answers"][0]["text"])
            for k, article in enumerate(json.loads("".join(lines.raw(path, limit=2**31)))["data"])
            for part in article["paragraphs"]
            for asked in part["qas"]
            if asked["answers"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise AltiError(
            f"{path.name} is not in SQuAD's format ({error!r}). It needs data, paragraphs, "
            "context, qas, question and answers."
        ) from error
    if len({item.paragraph for item in items}) < 3:
        raise AltiError(f"{path.name} has questions on fewer than three paragraphs. Give more.")
    random.Random(0).shuffle(items)
    return items


def make(items: list[Item], index: int, kind: str) -> Case:
    """Also "swapped", which is "plain" with another paragraph in the place of the answer's."""
    item, draw = items[index], random.Random(index)
    others = list({i.paragraph: i for i in items if i.paragraph != item.paragraph}.values())
    draw.shuffle(others)
    # One of the same article is the harder distractor, and one of another holds no answer.
    others.sort(key=lambda other: other.article != item.article)
    other, place = others[0], draw.random()
    own, rest = item.paragraph, [other.paragraph]
    question, answer = item.question, None if kind == "own" else item.answer
    if kind == "swapped":
        own = others[-1].paragraph
    elif kind == "decoy":
        start = draw.choice(sentences(rest[0]))[0]
        rest[0] = f"{rest[0][:start]}{draw.choice(_DECOYS).format(answer)} {rest[0][start:]}"
    elif kind == "two":
        question, answer = f"{question} And: {other.question}", f"{answer}, and {other.answer}"
    elif kind == "long":
        for more in others[1:]:
            rest += [more.paragraph] * (sum(map(len, [own, *rest])) < _LONG)
    rest.insert(int(place * (len(rest) + 1)), own)
    return Case(rest, question, answer)
