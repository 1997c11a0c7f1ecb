"""Sentences in paradigms, and the minimal pairs among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...errors import AltiError

# By the folder names of the published set.
ENVIRONMENTS = (
    "adverbs",
    "conditionals",
    "determiner_negation_biclausal",
    "only",
    "quantifiers",
    "questions",
    "sentential_negation_biclausal",
    "simplequestions",
    "superlative",
)
SPLITS = ("train", "dev", "test")
CONTRASTS = ("npi", "licensor", "scope")
Offsets = tuple[int, int]


@dataclass(frozen=True)
class Sentence:
    """Spans are `text[start:stop]`, and None where they are not known.

    >>> sentence = al.evals.npi.generate(1, environments=["only"])[-1]
    >>> sentence.text[slice(*sentence.npi_span)]
    'any'
    """

    text: str
    acceptable: bool
    environment: str = ""
    split: str = ""
    paradigm: str = ""
    licensor: bool = False
    scope: bool = False  # whether the NPI's place is in the scope of the licensor's place
    npi: bool = False
    licensor_span: Offsets | None = None  # the licensor, or its stand-in
    npi_span: Offsets | None = None  # the NPI, or its replacement
    scope_span: Offsets | None = None


@dataclass(frozen=True)
class MinimalPair:
    environment: str
    contrast: str
    good: str
    bad: str

    @property
    def is_cloze(self) -> bool:
        good, bad = self.good.split(), self.bad.split()
        return len(good) == len(bad) and sum(map(str.__ne__, good, bad)) == 1


Paradigm = dict[tuple[bool, bool, bool], Sentence]


def environment(name: str) -> str:
    """Give an environment's name for any spelling of it, such as determiner-negation."""

    def key(text: str) -> str:
        return (
            "".join(filter(str.isalpha, text.lower())).removesuffix("biclausal").removesuffix("s")
        )

    match = next((known for known in ENVIRONMENTS if key(known) == key(name)), None)
    if match is None:
        raise AltiError(f"{name!r} is not an environment. Use one of {', '.join(ENVIRONMENTS)}.")
    return match


def paradigms(sentences: Iterable[Sentence]) -> list[Paradigm]:
    """Group sentences into paradigms, each keyed by (licensor, scope, npi)."""
    grouped: dict[tuple[str, str], Paradigm] = {}
    for s in sentences:
        grouped.setdefault((s.environment, s.paradigm), {})[s.licensor, s.scope, s.npi] = s
    return list(grouped.values())


def pairs(sentences: Sequence[Sentence]) -> list[MinimalPair]:
    """Give every two sentences of a paradigm that differ in one feature and in acceptability."""
    return [
        MinimalPair(good.environment, contrast, good.text, bad.text)
        for paradigm in paradigms(sentences)
        for good in paradigm.values()
        for bad in paradigm.values()
        if good.acceptable and not bad.acceptable
        for contrast, *more in [[c for c in CONTRASTS if getattr(good, c) != getattr(bad, c)]]
        if not more
    ]


def first(sentences: Iterable[Sentence], limit: int | None) -> list[Sentence]:
    """Take the first `limit` sentences, and a few more so that no paradigm is cut."""
    kept: list[Sentence] = []
    for s in sentences:
        if limit and len(kept) >= limit and (not s.paradigm or s.paradigm != kept[-1].paradigm):
            break
        kept.append(s)
    return kept
