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
    """The sentences of each environment and split: read from `data`, or generated without it."""

    def __init__(self, data: datasets.Data, limit: int | None, train_limit: int | None) -> None:
        self.path: Path | None = None
        if data is not None:
            self.path = Path(data).expanduser()
            if not self.path.exists():
                raise AltiError(
                    f"{self.path} does not exist. Give the folder of the published set."
                )
            if (self.path / "npi").is_dir():
                self.path /= "npi"
        self.limits = {"train": train_limit or limit, "dev": limit, "test": limit}
        self._loaded: dict[tuple[str, str], list[Sentence]] = {}

    def split(self, environment: str, split: str) -> list[Sentence]:
        """Return an environment's train, dev or test sentences."""
        if (environment, split) not in self._loaded:
            limit = self.limits[split]
            if self.path is None:
                endless = chain.from_iterable(generator.stream(environment, 0))
                size = min(limit or _SIZES[split], _SIZES[split])
                sentences = grammar.first((s for s in endless if s.split == split), size)
            else:
                sentences = _with_spans(grammar.first(self._published(environment, split), limit))
            self._loaded[environment, split] = sentences
        return self._loaded[environment, split]

    def cloze(self, environments: list[str], with_scope: bool) -> list[MinimalPair]:
        """Return the test pairs that differ in one word, from the published list if there is one.

        `with_scope` adds the pairs that differ in scope, where the data has whole paradigms. Those
        differ in more than one word, so only a model that scores whole sentences can use them.
        """
        list_file = self.path
        if list_file is not None and not list_file.is_file():
            list_file /= _CLOZE
        if list_file is None or not list_file.is_file():
            pairs = []
            for pair in self._test_pairs(environments):
                is_wanted = with_scope if pair.contrast == "scope" else pair.is_cloze
                if is_wanted:
                    pairs.append(pair)
            return pairs

        pairs = self._listed_pairs(list_file, environments)
        if with_scope and self.path is not None and (self.path / "splits").is_dir():
            pairs += [pair for pair in self._test_pairs(environments) if pair.contrast == "scope"]
        return pairs

    def _test_pairs(self, environments: list[str]) -> list[MinimalPair]:
        sentences = [sentence for name in environments for sentence in self.split(name, "test")]
        return grammar.pairs(sentences)

    def _listed_pairs(self, path: Path, environments: list[str]) -> list[MinimalPair]:
        """Read a file of pairs, up to the test limit for each environment and contrast."""
        limit = self.limits["test"] or inf
        counts: Counter[tuple[str, str]] = Counter()
        pairs = []
        for pair in _pairs(path):
            key = pair.environment, pair.contrast
            counts[key] += 1
            if counts[key] <= limit and pair.environment in environments:
                pairs.append(pair)
        return pairs

    def cola(self, folder: datasets.Data) -> tuple[list[Sentence], list[Sentence]]:
        """Return CoLA's train and dev sentences: from `folder`, beside the data, or downloaded."""
        if not folder and self.path is not None:
            beside = self.path.resolve().parent / "cola"
            if beside.is_dir():
                folder = beside
        splits = []
        for split in ("train", "dev"):
            name = f"in_domain_{split}.tsv"
            path = Path(folder, name).expanduser() if folder else download("cola", name, "--cola")
            rows = [Sentence(_text(row, "sentence"), row.flag("label")) for row in _rows(path)]
            # Take evenly spaced rows, since the file is sorted by the sentences' source.
            size = min(self.limits[split] or len(rows), len(rows))
            splits.append([rows[k * len(rows) // size] for k in range(size)])
        return splits[0], splits[1]

    def _published(self, environment: str, split: str) -> Iterator[Sentence]:
        """Yield the sentences of one file of the published set."""
        assert self.path is not None
        folder = self.path
        if (folder / "splits").is_dir():
            folder /= "splits"
        paths = [folder / environment / name for name in _FILES[split]]
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            raise AltiError(
                f"There is no {paths[0]}. Give a folder with splits/ENVIRONMENT/{paths[0].name}."
            )
        for record in _rows(path):
            fields = dict(re.findall(r"(\w+)=([^-]*)", _text(record, "about")))
            features = [fields.get(name) for name in ("licensor", "scope", "npi_present")]
            if not set(features) <= {"0", "1"} or not fields.get("paradigm"):
                raise AltiError(
                    f"{record.where}: the first cell must name licensor, scope and npi_present "
                    "(each 0 or 1) and paradigm, as in licensor=1-scope=0-npi_present=1-paradigm=7."
                )
            licensor, scope, npi = (value == "1" for value in features)
            text, acceptable = _text(record, "sentence"), record.flag("label")
            paradigm = f"{fields.get('npi', '')}{fields['paradigm']}"
            yield Sentence(text, acceptable, environment, split, paradigm, licensor, scope, npi)


def _rows(
    path: Path, columns: tuple[str, ...] = ("about", "label", "mark", "sentence")
) -> Iterator[Record]:
    """Yield the rows of a TSV file without a header, and refuse an empty file."""
    layout = FileLayout({c: c for c in columns}, format="tsv", quotes=False, headless=columns)
    empty = True
    # Messages name the folder too, since every environment's files have the same names.
    folder = f"{path.parent.name}/"
    try:
        for record in tables.read(path, layout):
            empty = False
            yield replace(record, where=folder + record.where)
    except AltiError as error:
        message = str(error)
        if message.startswith(path.name):
            message = folder + message
        raise AltiError(message) from error
    if empty:
        raise AltiError(f"{path} has no rows. Copy it again.")


def _text(record: Record, column: str) -> str:
    """Return a cell's text, and refuse a blank cell."""
    text = datasets.text(record, column).strip()
    if not text:
        raise AltiError(
            f"{record.where} has no {column}. Give it {len(record.values)} cells, between tabs."
        )
    return text


def _pairs(path: Path) -> Iterator[MinimalPair]:
    """Yield the minimal pairs of a file in the published format."""
    for record in _rows(path, ("environment", "first", "second", "label", "case")):
        texts = _text(record, "first"), _text(record, "second")
        second_is_good, case = record.flag("label"), _text(record, "case")
        contrasts = [c for c in CONTRASTS if re.search(rf"{c}(_present)?=(0-1|1-0)", case)]
        name = re.match(r"env=(.+?)_licensor=", case)
        try:
            (contrast,) = contrasts
            environment = grammar.environment(name[1] if name else "")
        except (ValueError, AltiError):
            raise AltiError(
                f"{record.where}: the case must name an environment ({', '.join(ENVIRONMENTS)}) "
                "and one contrast, as in env=only_licensor=0-1_scope=1_npi_present=1."
            ) from None
        yield MinimalPair(environment, contrast, texts[second_is_good], texts[not second_is_good])


def _with_spans(sentences: list[Sentence]) -> list[Sentence]:
    """Return the sentences with the licensor's and the NPI's spans filled in.

    The files mark no spans, but a sentence's neighbours in its paradigm show them.
    """
    marked = []
    for paradigm in grammar.paradigms(sentences):
        for (licensor, scope, npi), sentence in paradigm.items():
            npi_span = _difference(sentence, paradigm.get((licensor, scope, not npi)))
            licensor_span = None
            # A simple question is licensed by its word order, which has no span.
            if sentence.environment != "simplequestions":
                licensor_span = _difference(sentence, paradigm.get((not licensor, scope, npi)))
            marked.append(replace(sentence, npi_span=npi_span, licensor_span=licensor_span))
    if len(marked) != len(sentences):
        raise AltiError(
            f"In {sentences[0].environment}, {sentences[0].split}, a paradigm has two sentences "
            "with the same features. Give each paradigm its own number."
        )
    return marked


def _difference(sentence: Sentence, other: Sentence | None) -> Offsets | None:
    """Return the span that is left of `sentence` without the start and end that `other` shares."""
    if other is None:
        return None
    words = list(re.finditer(r"\w+", sentence.text))
    other_words = list(re.finditer(r"\w+", other.text))
    for end in (0, -1):
        while words and other_words and words[end][0].lower() == other_words[end][0].lower():
            words.pop(end)
            other_words.pop(end)
    if not words:
        return None
    return words[0].start(), words[-1].end()
