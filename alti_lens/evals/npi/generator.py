"""Generate NPI paradigms from templates, as Warstadt et al. (2019) do. A seed fixes the result.

1. Draw words from the lexicon into a template for the environment.
2. Fill the template's three slots in every way: `$L` with the licensor or a stand-in that licenses
   nothing, and `$A` (in scope) or `$B` (out of scope) with the NPI or a replacement.
3. Remove the marks, and keep their positions as spans: `<...>` is the licensor, `[...]` its scope,
   and `(...)` the NPI.

Clauses are in the perfect, with no modal, which keeps out the free-choice reading of "any". Without
the NPI, a licensor should be about as likely as its stand-in; benchmarks/npi.py checks that.
"""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from string import Template

from ...errors import check_count
from . import lexicon
from .grammar import ENVIRONMENTS, Offsets, Sentence, environment

_REPLACEMENTS = {
    "any": ("the", "these", "those"),
    "ever": ("actually", "personally", "previously", "recently"),
}
# "Rarely recently" would be odd, and the other adverbs call for "not" by themselves.
_FOR_EVER = {"adverbs": ("actually", "personally"), "sentential_negation_biclausal": ("recently",)}
# Verbs for the matrix clause. They license nothing themselves.
_TELLS = ("told", "informed", "shown")
_STATES = (
    "confirmed",
    "determined",
    "discovered",
    "established",
    "explained",
    "revealed",
    "verified",
)
# For questions, verbs after which "whether" is about as likely as "that".
_CONSULTS = ("discussed with",)
_WEIGHS = ("assessed", "discussed", "evaluated", "tested")
_MARKS = {"licensor_span": ("<", ">"), "npi_span": ("(", ")"), "scope_span": ("[", "]")}


def generate(
    paradigms: int = 2000, *, environments: Sequence[str] = ENVIRONMENTS, seed: int = 0
) -> list[Sentence]:
    """Generate whole paradigms for each environment, half with "any" and half with "ever".

    Args:
        paradigms: the number of paradigms for each environment.
        environments: any of `ENVIRONMENTS`.
        seed: the same seed gives the same sentences.

    Returns:
        The sentences; with the defaults, the paper's 136,000. Splits go by paradigm, 10 : 1 : 1.

    Raises:
        AltiError: for an unknown environment.

    >>> len(al.evals.npi.generate(2, environments=["only"]))
    16
    """
    check_count("paradigms", paradigms)
    if isinstance(environments, str):
        environments = [environments]
    sentences = []
    for name in dict.fromkeys(map(environment, environments)):
        for paradigm in islice(stream(name, seed), paradigms):
            sentences += paradigm
    return sentences


def stream(name: str, seed: int) -> Iterator[list[Sentence]]:
    """Yield an environment's paradigms without end. No two paradigms share a sentence."""
    rng = random.Random(f"{name} {seed}")
    texts_so_far: set[str] = set()
    for index in count():
        npi = ("any", "ever")[index % 2]
        # Of every twelve pairs of paradigms, ten are for training.
        split = {10: "dev", 11: "test"}.get(index // 2 % 12, "train")
        while True:
            paradigm = _paradigm(_Draft(rng, npi), name, split, str(index))
            texts = [sentence.text for sentence in paradigm]
            if texts_so_far.isdisjoint(texts):
                break
        texts_so_far.update(texts)
        yield paradigm


class _Draft:
    """Draws the words and phrases of one paradigm. No word of the lexicon is drawn twice."""

    def __init__(self, rng: random.Random, npi: str) -> None:
        self.rng = rng
        self.choice = rng.choice
        self.npi = npi
        self.used: set[str] = set()
        self.is_past = self.coin(0.25)

    def coin(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def word(self, part: str, kind: str | None = None, *, graded: bool = False) -> lexicon.Entry:
        """Draw an unused word. With `graded`, it must have a superlative of one word."""
        while True:
            entry = self.choice(lexicon.select(part, kind))
            if entry.form not in self.used and (entry.other or not graded):
                self.used.add(entry.form)
                return entry

    def noun(self, kind: str, plural: bool) -> str:
        """Draw a noun of a class, sometimes with an adjective."""
        entry = self.word("noun", kind)
        adjective = ""
        if self.coin(0.15):
            adjective = self.word("adjective", kind).form
        form = entry.other if plural else entry.form
        return f"{adjective} {form}"

    def subject(self, plural: bool | None = None) -> tuple[str, str]:
        """Draw a person, and return it with the auxiliary that agrees."""
        if plural is None:
            plural = self.coin()
        noun = self.noun("person", plural)
        if self.is_past:
            return noun, "had"
        if plural:
            return noun, "have"
        return noun, "has"

    def predicate(self, slot: str, plural: bool = False) -> str:
        """Draw a verb and its object, with `slot` where the NPI would stand."""
        verb = self.word("verb")
        kind = self.choice(verb.classes)
        if self.npi == "any":
            return f"{verb.form} {slot} {self.noun(kind, True)}"
        return f"{slot} {verb.form} the {self.noun(kind, plural or self.coin())}"

    def embed(
        self, clause: str, tells: Sequence[str] = _TELLS, states: Sequence[str] = _STATES
    ) -> str:
        """Put a clause under a matrix clause, with the slot `$B` either before or after it."""
        noun, has = self.subject()
        if self.coin():
            return f"the {noun} who {self.choice(states)} {clause} {has} {self.predicate('$B')}."
        if self.npi == "any":
            return f"the {noun} {has} {self.choice(tells)} $B {self.noun('person', True)} {clause}."
        return f"the {noun} {has} $B {self.choice(states)} {clause}."


def _template(draft: _Draft, name: str) -> tuple[str, str, str]:
    """Return a template for an environment, its licensor, and the licensor's stand-in."""
    plural = draft.coin()
    noun, has = draft.subject(plural)
    some = draft.choice(("some", "several", "many") if plural else ("one", "some"))
    inner = draft.predicate("$A", plural=name == "adverbs")
    match name:
        case "adverbs":
            never = draft.choice(("rarely", "seldom", "never"))
            often = draft.choice(("often", "sometimes", "frequently", "regularly", "occasionally"))
            if draft.coin():
                template = f"the {noun} who {has} <$L> [{inner}] {has} {draft.predicate('$B')}."
            else:
                template = draft.embed(f"that the {noun} {has} <$L> [{inner}]")
            return template, never, often
        case "conditionals":
            clause = f"<$L> [the {noun} {has} {inner}]"
            main = f"the {' '.join(draft.subject())} {draft.predicate('$B')}"
            template = f"{clause}, {main}." if draft.coin() else f"{main} {clause}."
            return template, "if", draft.choice(("although", "though", "whereas"))
        case "determiner_negation_biclausal":
            return draft.embed(f"that <$L> [{noun} {has} {inner}]"), "no", some
        case "only":
            return draft.embed(f"that <$L> the {noun} [{has} {inner}]"), "only", "even"
        case "quantifiers":
            if plural:
                every = "all"
                some = draft.choice(("certain", "various", "numerous"))
            else:
                every = draft.choice(("every", "each"))
            return f"<$L> [{noun} who {has} {inner}] {has} {draft.predicate('$B')}.", every, some
        case "questions":
            template = draft.embed(f"<$L> [the {noun} {has} {inner}]", _CONSULTS, _WEIGHS)
            return template, "whether", "that"
        case "sentential_negation_biclausal":
            also = {"any": "already", "ever": "also"}[draft.npi]
            return draft.embed(f"that the {noun} {has} <$L> [{inner}]"), "not", also
        case "simplequestions":
            # The word order is the licensor, so the slot takes the whole sentence.
            return "$L", f"<{has}> [the {noun} {inner}]?", f"[the {noun} <{has}> {inner}]."
    return _superlative_template(draft, noun, has)


def _superlative_template(draft: _Draft, noun: str, has: str) -> tuple[str, str, str]:
    kind = draft.choice(draft.word("verb").classes)
    superlative = str(draft.word("adjective", kind, graded=True).other)
    thing = draft.word("noun", kind).form
    outer = draft.word("verb", kind).form
    inner = draft.word("verb", kind).form
    if draft.npi == "any":
        first = " ".join(draft.subject(True))
        second = " ".join(draft.subject(True))
        template = f"$B {first} {outer} the <$L> [{thing} that $A {second} {inner}]."
    else:
        second = " ".join(draft.subject())
        template = f"the {noun} {has} $B {outer} the <$L> [{thing} that the {second} $A {inner}]."
    # The stand-in is the comparative, since the plain adjective is far more common than either.
    return template, superlative, superlative.removesuffix("st") + "r"


def _paradigm(draft: _Draft, name: str, split: str, index: str) -> list[Sentence]:
    """Draw one template, and return its sentence for each combination of the features."""
    template, licensor_word, stand_in = _template(draft, name)
    replacements = _REPLACEMENTS[draft.npi]
    if draft.npi == "ever":
        filler = ""  # for the slot that holds neither the NPI nor its replacement
        replacements = _FOR_EVER.get(name, replacements)
    else:
        filler = "the"
        # With "the" as the replacement too, both scopes would give the same sentence.
        if name != "simplequestions":
            replacements = replacements[1:]
    replacement = draft.choice(replacements)
    scopes = (True,) if name == "simplequestions" else (False, True)
    sentences = []
    for licensor, scope, npi in product((False, True), scopes, (False, True)):
        marked = Template(template).safe_substitute(L=licensor_word if licensor else stand_in)
        word = draft.npi if npi else replacement
        if scope:
            marked = Template(marked).substitute(A=f"({word})", B=filler)
        else:
            marked = Template(marked).substitute(A=filler, B=f"({word})")
        text, spans = _unmark(marked)
        acceptable = not npi or (licensor and scope)
        sentences.append(
            Sentence(text, acceptable, name, split, index, licensor, scope, npi, **spans)
        )
    return sentences


def _unmark(marked: str) -> tuple[str, dict[str, Offsets]]:
    """Return the capitalised text without its marks, and the span that each pair of marks held."""
    marked = " ".join(marked.split()).replace("[ ", "[")
    # Removing the k earlier marks moves a mark's position k characters to the left.
    offsets = {mark[0]: mark.start() - k for k, mark in enumerate(re.finditer(r"[][<>()]", marked))}
    spans = {name: (offsets[left], offsets[right]) for name, (left, right) in _MARKS.items()}
    text = re.sub(r"[][<>()]", "", marked)
    return text[0].upper() + text[1:], spans
