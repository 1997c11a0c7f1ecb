"""The study's sentences: generated, or read from the files of Warstadt et al. (2019)."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import inf
from pathlib import Path

from ... import tables
from ...errors import AltiError
from ...tables import FileLayout, Record
from .. import datasets
from ..datasets import download
from . import generator, grammar
from .grammar import CONTRASTS, ENVIRONMENTS, MinimalPair, Offsets, Sentence

_SIZES = {"train": 10_000, "dev": 1_000, "test": 1_000}
_FILES = {"train": ("train.tsv",), "dev": ("dev.tsv",), "test": ("test_full.tsv", "test.tsv")}
_CLOZE = "npi_cloze_pairs.tsv"


class Corpus:
    def __init__(self, data: datasets.Data, limit: int | None, train_limit: int | None) -> None:
        self.path = None if data is None else Path(data).expanduser()
        if self.path is not None and not self.path.exists():
            raise AltiError(f"{self.path} does not exist. Give the folder of the published set.")
        if self.path is not None and (self.path / "npi").is_dir():
            self.path /= "npi"
        self.limits = {"train": train_limit or limit, "dev": limit, "test": limit}
        self._known: dict[tuple[str, str], list[Sentence]] = {}

    def split(self, environment: str, split: str) -> list[Sentence]:
        if (environment, split) not in self._known:
            limit = self.limits[split]
            if self.path is None:
                every = chain.from_iterable(generator.stream(environment, 0))
                size = min(limit or _SIZES[split], _SIZES[split])
                sentences = grammar.first((s for s in every if s.split == split), size)
            else:
                sentences = _with_spans(grammar.first(self._published(environment, split), limit))
            self._known[environment, split] = sentences
        return self._known[environment, split]

    def cloze(self, environments: list[str], with_scope: bool) -> list[MinimalPair]:
        """Give the pairs that differ in one word.

        Pairs for scope serve only whole-sentence scores.
        """
        file = self.path if self.path is None or self.path.is_file() else self.path / _CLOZE
        listed = file is not None and file.is_file()
        pairs = []
        if listed:
            assert file is not None
            counts: Counter[tuple[str, str]] = Counter()
            for pair in _pairs(file):
                counts[pair.environment, pair.contrast] += 1
                wanted = counts[pair.environment, pair.contrast] <= (self.limits["test"] or inf)
                pairs += [pair] * (wanted and pair.environment in environments)
        if not listed or (with_scope and self.path is not None and (self.path / "splits").is_dir()):
            for pair in grammar.pairs([s for e in environments for s in self.split(e, "test")]):
                pairs += [pair] * (
                    with_scope if pair.contrast == "scope" else pair.is_cloze and not listed
                )
        return pairs

    def cola(self, folder: datasets.Data) -> tuple[list[Sentence], list[Sentence]]:
        beside = None if self.path is None else self.path.resolve().parent / "cola"
        folder = folder or (beside if beside and beside.is_dir() else None)
        splits = []
        for split in ("train", "dev"):
            name = f"in_domain_{split}.tsv"
            path = Path(folder, name).expanduser() if folder else download("cola", name, "--cola")
            rows = [Sentence(_text(r, "sentence"), r.flag("label")) for r in _rows(path)]
            # Evenly spread, since the file goes source by source.
            size = min(self.limits[split] or len(rows), len(rows))
            splits.append([rows[k * len(rows) // size] for k in range(size)])
        return splits[0], splits[1]

    def _published(self, environment: str, split: str) -> Iterator[Sentence]:
        assert self.path is not None
        folder = self.path / "splits" if (self.path / "splits").is_dir() else self.path
        paths = [folder / environment / name for name in _FILES[split]]
        if (path := next((p for p in paths if p.is_file()), None)) is None:
            raise AltiError(
                f"There is no {paths[0]}. Give a folder with splits/ENVIRONMENT/{paths[0].name}."
            )
        for record in _rows(path):
            about = dict(re.findall(r"(\w+)=([^-]*)", _text(record, "about")))
            features = [about.get(name) for name in ("licensor", "scope", "npi_present")]
            if not set(features) <= {"0", "1"} or not about.get("paradigm"):
                raise AltiError(
                    f"{record.where}: the first cell must name licensor, scope and npi_present "
                    "(each 0 or 1) and paradigm, as in licensor=1-scope=0-npi_present=1-paradigm=7."
                )
            licensor, scope, npi = (value == "1" for value in features)
            text, acceptable = _text(record, "sentence"), record.flag("label")
            paradigm = f"{about.get('npi', '')}{about['paradigm']}"
            yield Sentence(text, acceptable, environment, split, paradigm, licensor, scope, npi)


def _rows(
    path: Path, columns: tuple[str, ...] = ("about", "label", "mark", "sentence")
) -> Iterator[Record]:
    layout = FileLayout({c: c for c in columns}, format="tsv", quotes=False, headless=columns)
    empty = True
    # With its folder, since every environment's files have the same names.
    folder = f"{path.parent.name}/"
    try:
        for record in tables.read(path, layout):
            empty = False
            yield replace(record, where=folder + record.where)
    except AltiError as error:
        raise AltiError(f"{folder * str(error).startswith(path.name)}{error}") from error
    if empty:
        raise AltiError(f"{path} has no rows. Copy it again.")


def _text(record: Record, column: str) -> str:
    if not (text := datasets.text(record, column).strip()):
        raise AltiError(
            f"{record.where} has no {column}. Give it {len(record.values)} cells, between tabs."
        )
    return text


def _pairs(path: Path) -> Iterator[MinimalPair]:
    for record in _rows(path, ("environment", "first", "second", "label", "case")):
        texts = _text(record, "first"), _text(record, "second")
        second_is_good, case = record.flag("label"), _text(record, "case")
        contrasts = [c for c in CONTRASTS if re.search(rf"{c}(_present)?=(0-1|1-0)", case)]
        name = re.match(r"env=(.+?)_licensor=", case)
        try:
            (contrast,), environment = contrasts, grammar.environment(name[1] if name else "")
        except (ValueError, AltiError):
            raise AltiError(
                f"{record.where}: the case must name an environment ({', '.join(ENVIRONMENTS)}) "
                "and one contrast, as in env=only_licensor=0-1_scope=1_npi_present=1."
            ) from None
        yield MinimalPair(environment, contrast, texts[second_is_good], texts[not second_is_good])


def _with_spans(sentences: list[Sentence]) -> list[Sentence]:
    """Find the licensor's and the NPI's spans.

    The files mark no spans, but a sentence's neighbours in its paradigm show them.
    """
    marked = []
    for paradigm in grammar.paradigms(sentences):
        for (licensor, scope, npi), s in paradigm.items():
            npi_span = _difference(s, paradigm.get((licensor, scope, not npi)))
            # A simple question is licensed by its word order, which has no span.
            has_span = s.environment != "simplequestions"
            other = paradigm.get((not licensor, scope, npi)) if has_span else None
            marked.append(replace(s, npi_span=npi_span, licensor_span=_difference(s, other)))
    if len(marked) != len(sentences):
        raise AltiError(
            f"In {sentences[0].environment}, {sentences[0].split}, a paradigm has two sentences "
            "with the same features. Give each paradigm its own number."
        )
    return marked


def _difference(sentence: Sentence, other: Sentence | None) -> Offsets | None:
    if other is None:
        return None
    own, theirs = (list(re.finditer(r"\w+", s.text)) for s in (sentence, other))
    for end in (0, -1):
        while own and theirs and own[end][0].lower() == theirs[end][0].lower():
            own.pop(end), theirs.pop(end)
    return (own[0].start(), own[-1].end()) if own else None
