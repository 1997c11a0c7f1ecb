"""Seeded NPI paradigms from templates.

In a template, `<...>` is the licensor's place and `[...]` its scope. `$L` is the licensor or its
stand-in, `$A` the NPI's place in scope, and `$B` its place outside. Clauses are in the perfect,
with no modal, which keeps out the free-choice reading of "any". Without the NPI, a licensor should
be about as likely as its stand-in; benchmarks/npi.py checks that.
"""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from string import Template

from ...errors import check_count
from . import lexicon
from .grammar import ENVIRONMENTS, Sentence, environment

_REPLACEMENTS = {
    "any": ("the", "these", "those"),
    "ever": ("actually", "personally", "previously", "recently"),
}
# "Rarely recently" would be odd, and the other adverbs call for "not" by themselves.
_FOR_EVER = {"adverbs": ("actually", "personally"), "sentential_negation_biclausal": ("recently",)}
# These license nothing themselves.
_TELLS = ("told", "informed", "shown")
_STATES = ["confirmed", "determined", "discovered", "established", "explained"]
_STATES += ["revealed", "verified"]
# For questions, verbs after which "whether" is about as likely as "that".
_CONSULTS = ("discussed with",)
_WEIGHS = ("assessed", "discussed", "evaluated", "tested")
_MARKS = {"licensor_span": ("<", ">"), "npi_span": ("(", ")"), "scope_span": ("[", "]")}


def generate(
    paradigms: int = 2000, *, environments: Sequence[str] = ENVIRONMENTS, seed: int = 0
) -> list[Sentence]:
    """Generate whole paradigms for each environment, half with "any" and half with "ever".

    Args:
        paradigms: how many for each environment.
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
    names = dict.fromkeys(
        map(environment, [environments] if isinstance(environments, str) else environments)
    )
    return [s for name in names for group in islice(stream(name, seed), paradigms) for s in group]


def stream(name: str, seed: int) -> Iterator[list[Sentence]]:
    chance, seen = random.Random(f"{name} {seed}"), set[str]()
    for index in count():
        split = {10: "dev", 11: "test"}.get(index // 2 % 12, "train")
        while True:
            group = _paradigm(_Draft(chance, ("any", "ever")[index % 2]), name, split, str(index))
            if seen.isdisjoint(s.text for s in group):
                break
        seen.update(s.text for s in group)
        yield group


class _Draft:
    """One paradigm's words. No word is used twice in it."""

    def __init__(self, chance: random.Random, npi: str) -> None:
        self.chance, self.npi, self.used = chance, npi, set[str]()
        self.choice, self.past = chance.choice, chance.random() < 0.25

    def coin(self, bias: float = 0.5) -> bool:
        return self.chance.random() < bias

    def word(self, part: str, kind: str | None = None, *, graded: bool = False) -> lexicon.Entry:
        while True:
            entry = self.choice(lexicon.select(part, kind))
            if entry.form not in self.used and (entry.other or not graded):
                self.used.add(entry.form)
                return entry

    def noun(self, kind: str, plural: bool) -> str:
        entry = self.word("noun", kind)
        adjective = self.word("adjective", kind).form if self.coin(0.15) else ""
        return f"{adjective} {entry.other if plural else entry.form}"

    def subject(self, plural: bool | None = None) -> tuple[str, str]:
        """Give a person, and the auxiliary that agrees."""
        plural = self.coin() if plural is None else plural
        return self.noun("person", plural), "had" if self.past else "have" if plural else "has"

    def predicate(self, place: str, plural: bool = False) -> str:
        verb = self.word("verb")
        kind = self.choice(verb.classes)
        if self.npi == "any":
            return f"{verb.form} {place} {self.noun(kind, True)}"
        return f"{place} {verb.form} the {self.noun(kind, plural or self.coin())}"

    def embed(
        self, clause: str, tells: Sequence[str] = _TELLS, states: Sequence[str] = _STATES
    ) -> str:
        """Put a clause under a matrix clause, with the outer place either before or after it."""
        noun, has = self.subject()
        if self.coin():
            return f"the {noun} who {self.choice(states)} {clause} {has} {self.predicate('$B')}."
        if self.npi == "any":
            return f"the {noun} {has} {self.choice(tells)} $B {self.noun('person', True)} {clause}."
        return f"the {noun} {has} $B {self.choice(states)} {clause}."


def _template(d: _Draft, name: str) -> tuple[str, str, str]:
    """Give a template, its licensor and its stand-in."""
    plural = d.coin()
    noun, has = d.subject(plural)
    some = d.choice(("some", "several", "many") if plural else ("one", "some"))
    inner = d.predicate("$A", name == "adverbs")
    match name:
        case "adverbs":
            never = d.choice(("rarely", "seldom", "never"))
            often = d.choice(("often", "sometimes", "frequently", "regularly", "occasionally"))
            if d.coin():
                return (
                    f"the {noun} who {has} <$L> [{inner}] {has} {d.predicate('$B')}.",
                    never,
                    often,
                )
            return d.embed(f"that the {noun} {has} <$L> [{inner}]"), never, often
        case "conditionals":
            clause = f"<$L> [the {noun} {has} {inner}]"
            main = f"the {' '.join(d.subject())} {d.predicate('$B')}"
            whole = f"{clause}, {main}." if d.coin() else f"{main} {clause}."
            return whole, "if", d.choice(("although", "though", "whereas"))
        case "determiner_negation_biclausal":
            return d.embed(f"that <$L> [{noun} {has} {inner}]"), "no", some
        case "only":
            return d.embed(f"that <$L> the {noun} [{has} {inner}]"), "only", "even"
        case "quantifiers":
            every = "all" if plural else d.choice(("every", "each"))
            some = d.choice(("certain", "various", "numerous")) if plural else some
            return f"<$L> [{noun} who {has} {inner}] {has} {d.predicate('$B')}.", every, some
        case "questions":
            return (
                d.embed(f"<$L> [the {noun} {has} {inner}]", _CONSULTS, _WEIGHS),
                "whether",
                "that",
            )
        case "sentential_negation_biclausal":
            also = "already" if d.npi == "any" else "also"
            return d.embed(f"that the {noun} {has} <$L> [{inner}]"), "not", also
        case "simplequestions":
            return "$L", f"<{has}> [the {noun} {inner}]?", f"[the {noun} <{has}> {inner}]."
    kind = d.choice(d.word("verb").classes)
    adjective, thing = d.word("adjective", kind, graded=True), d.word("noun", kind).form
    outer, relative = (d.word("verb", kind).form for _ in range(2))
    if d.npi == "any":
        first, second = (" ".join(d.subject(True)) for _ in range(2))
        whole = f"$B {first} {outer} the <$L> [{thing} that $A {second} {relative}]."
    else:
        second = " ".join(d.subject())
        whole = f"the {noun} {has} $B {outer} the <$L> [{thing} that the {second} $A {relative}]."
    # The comparative, since the plain adjective is far more common than either.
    return whole, str(adjective.other), str(adjective.other).removesuffix("st") + "r"


def _paradigm(draft: _Draft, name: str, split: str, index: str) -> list[Sentence]:
    template, *licensors = _template(draft, name)
    replacements = _REPLACEMENTS[draft.npi]
    if draft.npi == "ever":
        replacements = _FOR_EVER.get(name, replacements)
    # The empty place holds "the", so with "the" here the two scopes would be one sentence.
    if draft.npi == "any" and name != "simplequestions":
        replacements = replacements[1:]
    words, blank = (draft.choice(replacements), draft.npi), "the" if draft.npi == "any" else ""
    scopes = (True,) if name == "simplequestions" else (False, True)
    sentences = []
    for licensor, scope, npi in product((False, True), scopes, (False, True)):
        marked = Template(template).safe_substitute(L=licensors[not licensor])
        places = dict(zip("AB" if scope else "BA", (f"({words[npi]})", blank), strict=True))
        text, spans = _unmark(Template(marked).substitute(places))
        acceptable = not npi or (licensor and scope)
        sentences.append(
            Sentence(text, acceptable, name, split, index, licensor, scope, npi, **spans)
        )
    return sentences


def _unmark(marked: str) -> tuple[str, dict[str, tuple[int, int]]]:
    marked = " ".join(marked.split()).replace("[ ", "[")
    marks = {m[0]: m.start() - k for k, m in enumerate(re.finditer(r"[][<>()]", marked))}
    text = re.sub(r"[][<>()]", "", marked)
    return text[0].upper() + text[1:], {
        name: (marks[a], marks[b]) for name, (a, b) in _MARKS.items()
    }
