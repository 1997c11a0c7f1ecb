"""The study's sentences, their paradigms, and the minimal pairs among them.

A negative polarity item (NPI) such as "any" is acceptable only in the scope of a licensor such as
"no". An environment is one kind of licensor. A paradigm is one sentence in all combinations of
three features: the licensor is present, the NPI is present, and the NPI's place is in scope.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from ...errors import AltiError

# Named after the folders of the published set.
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
    """One sentence of the study, with its acceptability and its features.

    A span is a pair of character offsets, for `text[start:stop]`, or None if it is not known.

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
    """An acceptable and an unacceptable sentence that differ only in the feature `contrast`."""

    environment: str
    contrast: str
    good: str
    bad: str

    @property
    def is_cloze(self) -> bool:
        """Whether the sentences differ in exactly one word, so that a mask can hide that word."""
        good, bad = self.good.split(), self.bad.split()
        return len(good) == len(bad) and sum(map(str.__ne__, good, bad)) == 1


Paradigm = dict[tuple[bool, bool, bool], Sentence]  # by (licensor, scope, npi)


def environment(name: str) -> str:
    """Return an environment's name for any spelling of it, such as determiner-negation."""
    for known in ENVIRONMENTS:
        if _normalised(known) == _normalised(name):
            return known
    raise AltiError(f"{name!r} is not an environment. Use one of {', '.join(ENVIRONMENTS)}.")


def _normalised(name: str) -> str:
    letters = "".join(filter(str.isalpha, name.lower()))
    return letters.removesuffix("biclausal").removesuffix("s")


def paradigms(sentences: Iterable[Sentence]) -> list[Paradigm]:
    """Group sentences into paradigms, each keyed by (licensor, scope, npi)."""
    grouped: dict[tuple[str, str], Paradigm] = {}
    for sentence in sentences:
        paradigm = grouped.setdefault((sentence.environment, sentence.paradigm), {})
        paradigm[sentence.licensor, sentence.scope, sentence.npi] = sentence
    return list(grouped.values())


def pairs(sentences: Sequence[Sentence]) -> list[MinimalPair]:
    """Return every two sentences of a paradigm that differ in one feature and in acceptability."""
    minimal_pairs = []
    for paradigm in paradigms(sentences):
        for good, bad in product(paradigm.values(), repeat=2):
            if not good.acceptable or bad.acceptable:
                continue
            differing = [name for name in CONTRASTS if getattr(good, name) != getattr(bad, name)]
            if len(differing) == 1:
                pair = MinimalPair(good.environment, differing[0], good.text, bad.text)
                minimal_pairs.append(pair)
    return minimal_pairs


def first(sentences: Iterable[Sentence], limit: int | None) -> list[Sentence]:
    """Return the first `limit` sentences, and a few more so that no paradigm is cut."""
    kept: list[Sentence] = []
    for sentence in sentences:
        if limit and len(kept) >= limit:
            continues_paradigm = sentence.paradigm and sentence.paradigm == kept[-1].paradigm
            if not continues_paradigm:
                break
        kept.append(sentence)
    return kept
