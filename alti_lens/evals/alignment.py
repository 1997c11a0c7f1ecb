"""The alignment test: do cross-attention's contributions align words as people do?

From Ferrando et al. (2022), "Towards Opening the Black Box of Neural Machine Translation" (ALTI+).

1. Force the model through each translation, and take a [target, source] matrix from each decoder
   layer: the contributions of its cross-attention, or its attention weights.
2. Link each target word to the source word with the most weight.
3. Compare these links A with the annotators' sure links S and possible links P, over all sentences.
   The alignment error rate is 1 - (|A & S| + |A & P|) / (|A| + |S|).
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Unpack

import torch
from torch import Tensor

from ..equations.plus import pooled
from ..errors import AltiError
from ..methods.tokens import attention
from ..request.request import Example
from ..results import PlusResult
from ..results.plus import align
from ..tables import lines, roles
from ..text.positions import Row
from . import datasets, samples, statistics
from .scoreboard import MethodChoice, MethodChoices, Table, choose_methods, score_row
from .statistics import Array
from .translations import Translator

BEST = "alti-pooled"
_PUBLISHED = {"alti": 0.260, "attention": 0.282}
_MEASURE = "alignment_error_rate"
Links = set[tuple[int, int]]  # (source word, target word), counted from 0
_SUFFIXES = ((".talp",), (".src", ".de"), (".tgt", ".en"))  # of the links, sources and targets


class Gold(NamedTuple):
    """A sentence pair with its annotated links between words."""

    source: str
    target: str
    sure: Links
    possible: Links  # includes the sure links


def alignment(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    template: str | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure the alignment error rate (lower is better) of each decoder layer.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a folder with a .talp file of links, a .src (or .de) and a .tgt (or .en) file; or a
            table with the columns source, target and links. By default the public set.
        methods: alti, attention or alti-pooled. Or your `function(result)`, which returns a matrix
            `[target, src]`.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        template: the model's input, with {} for the source. By default German to English.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> t5 = al.load("google-t5/t5-small")
    >>> _ = Path("mine.csv").write_text("source,target,links\nHaus,house,1-1")
    >>> al.evals.alignment(t5, "mine.csv", methods="best").rows[0]["score"]
    0.0
    """
    methods = choose_methods(methods, (*_PUBLISHED, "alti-plus", BEST), _PUBLISHED, BEST)
    subset, gold, is_public = _read_gold(data, rows, limit, progress, reading)
    request = samples.start_request(model)
    if request.host.kind != "encoder-decoder":
        raise AltiError("Alignments need cross-attention. Use a model like google/flan-t5-small.")
    translator = Translator(request, template, source_language, target_language)
    skipped: Counter[str] = Counter()
    pairs = []
    for pair in translator.encode([(row.source, row.target) for row in gold], skipped):
        # Links count the words between spaces, so the tokens must group into as many words.
        texts = gold[pair.index]
        target_words = request.vocabulary.tokens(pair.target.ids).spoken_words()
        word_counts = len(pair.words), len(target_words)
        if word_counts == (len(texts.source.split()), len(texts.target.split())):
            pairs.append(pair)
        else:
            skipped["the tokenizer does not keep the words apart"] += 1
    if not pairs:
        raise AltiError(f"No row can be evaluated: {'; '.join(skipped)}. Check the data.")

    # For each method and layer, each sentence's part of the rate's numerator and denominator.
    tallies: dict[tuple[str, int | str], list[tuple[int, int]]] = {}
    for chunk, results in translator.explain(pairs, progress):
        patterns: Sequence[Tensor | None] = [None] * len(chunk)
        if "attention" in methods:
            examples: list[Example] = [
                {"encoder": Row(pair.source), "decoder": Row(pair.target.decoder_input)}
                for pair in chunk
            ]
            patterns = attention.patterns(request, examples, cross=True)
        for pair, result, pattern in zip(chunk, results, patterns, strict=True):
            positions = [k for word in pair.words for k in word]
            source = result._tokens.take(positions)
            sure, possible = gold[pair.index].sure, gold[pair.index].possible
            for name, method in methods.items():
                for layer, weights in _matrices(method, result, pattern):
                    aligned = align(weights[:, positions], source, result._target)
                    links = {link[:2] for link in aligned}
                    tally = len(links & sure) + len(links & possible), len(links) + len(sure)
                    tallies.setdefault((name, layer), []).append(tally)

    table = []
    for (name, layer), by_sentence in tallies.items():
        estimates = {_MEASURE: statistics.bootstrap(_error_rate, by_sentence, seed=subset)}
        table.append(score_row(name, subset, estimates, len(by_sentence), skipped, layer=layer))
    summary = []
    for name in methods:
        layer_rows = [row for row in table if row["method"] == name]
        if len(layer_rows) > 1:
            best = min(layer_rows, key=lambda row: row["score"]) | {"subset": "best layer"}
            if is_public:
                best["published"] = best[f"{_MEASURE}_published"] = _PUBLISHED.get(name)
            summary.append(best)
    notes = [translator.note, "Lower is better."]
    if any(row["published"] for row in summary):
        notes.append("Published figures are for the authors' own model (Ferrando et al. 2022).")
    return Table("Word alignment", request.host.name, (_MEASURE,), table, summary, notes)


def _matrices(
    method: MethodChoice, result: PlusResult, pattern: Tensor | None
) -> Iterator[tuple[int | str, Tensor]]:
    """Yield (layer, [target, source] matrix). A method with a single matrix has the layer "all"."""
    assert result.cross is not None
    if callable(method):
        matrix = method(result)
        if getattr(matrix, "shape", None) != result.source.shape:
            raise AltiError("A method must give a matrix with the shape of result.source.")
        yield "all", torch.as_tensor(matrix, device="cpu").float().cpu()
    elif method == BEST:
        yield "all", pooled(result.cross[..., :-1])
    elif method == "attention":
        assert pattern is not None
        yield from enumerate(pattern)
    else:
        yield from enumerate(result.cross[..., :-1])


def _error_rate(tallies: Array) -> float:
    return float(1 - tallies[:, 0].sum() / tallies[:, 1].sum())


def _read_gold(
    data: datasets.Data,
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> tuple[str, list[Gold], bool]:
    """Return the data's name, its sentence pairs, and whether it is the public set."""
    path = None if data is None else Path(data).expanduser()
    if path and path.is_file() and path.suffix != ".talp":
        layout = roles.layout(roles.ALIGNMENT, **reading)
        gold = []
        for record in datasets.read(path, layout, rows, limit, progress).records:
            cells = [datasets.text(record, role.name) for role in roles.ALIGNMENT]
            gold.append(_parse_gold(record.where, *cells))
        return path.stem, gold, False

    links_file, source_file, target_file = _three_files(path)
    links = list(lines.read_lines(links_file))
    sources = list(lines.read_lines(source_file))
    targets = list(lines.read_lines(target_file))
    # Drop the blank lines after the last sentence. Earlier ones count: a sentence may have no link.
    size = max((k + 1 for k, line in enumerate(sources) if line.strip()), default=0)
    for texts in (sources, targets, links):
        while len(texts) > size and not texts[-1].strip():
            texts.pop()
    if not len(links) == len(sources) == len(targets):
        raise AltiError(
            f"The links have {len(links)} lines, the sources {len(sources)} and the targets "
            f"{len(targets)}. Give each one line for each sentence."
        )
    numbered = datasets.choose(enumerate(zip(sources, targets, links, strict=True), 1), rows, limit)
    gold = [_parse_gold(f"{links_file.name}, line {k}", *texts) for k, texts in numbered]
    return links_file.stem, gold, datasets.is_public(links_file, source_file, target_file)


def _three_files(path: Path | None) -> list[Path]:
    """Return the files of links, sources and targets, given their folder or the file of links."""
    folder, links_file = path, None
    if path and path.is_file():
        folder, links_file = path.parent, path
    endings = [suffix[1:] for suffixes in _SUFFIXES for suffix in suffixes]
    files = datasets.locate(folder, ["alignment_de_en"], endings)
    candidates = [[file for file in files if file.suffix in suffixes] for suffixes in _SUFFIXES]
    if links_file:
        candidates[0] = [links_file]
    if any(len(matches) != 1 for matches in candidates):
        raise AltiError(
            f"{folder} must hold one .talp, one .src (or .de) and one .tgt (or .en) file."
        )
    return [matches[0] for matches in candidates]


def _parse_gold(where: str, source: str, target: str, links: str) -> Gold:
    """Parse links such as "1-1 2p3", where "-" marks a sure link and "p" a possible one."""
    gold = Gold(source, target, set(), set())
    sizes = len(source.split()), len(target.split())
    for link in links.split():
        match = re.fullmatch(r"(\d{1,6})([-p])(\d{1,6})", link)
        if not match or not (0 < int(match[1]) <= sizes[0] and 0 < int(match[3]) <= sizes[1]):
            raise AltiError(
                f"{where}: {link[:30]!r} is no link among {sizes[0]} and {sizes[1]} words. Write "
                "source-target for a sure link and put p for - in a possible one, counting from 1."
            )
        words = int(match[1]) - 1, int(match[3]) - 1
        gold.possible.add(words)
        if match[2] == "-":
            gold.sure.add(words)
    return gold
