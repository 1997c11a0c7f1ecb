"""Do cross-attention's contributions align words as people do? (Ferrando et al. 2022, ALTI+)"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Unpack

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
from .scoreboard import Table, chosen, score_row
from .statistics import Array
from .translations import Translator

BEST = "alti-pooled"
_PUBLISHED = {"alti": 0.260, "attention": 0.282}
_MEASURE = "alignment_error_rate"
Links = set[tuple[int, int]]


class Gold(NamedTuple):
    source: str
    target: str
    sure: Links
    possible: Links  # with the sure ones


def alignment(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    template: str | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Give the alignment error rate (lower is better) of each decoder layer.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a folder with a .talp file of links, a .src (or .de) and a .tgt (or .en) file; or a
            table with the columns source, target and links. By default the public set.
        methods: alti, attention or alti-pooled. Or your `function(result)`, which gives a matrix
            `[target, src]`.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        template: the model's input, with {} for the source. By default German to English.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        progress: say which column was taken for what, and show a bar.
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
    methods = chosen(methods, (*_PUBLISHED, "alti-plus", BEST), _PUBLISHED, BEST)
    subset, gold, is_public = _read(data, rows, limit, progress, reading)
    request = samples.begin(model)
    if request.host.kind != "encoder-decoder":
        raise AltiError("Alignments need cross-attention. Use a model like google/flan-t5-small.")
    translator = Translator(request, template, source_language, target_language)
    skipped: Counter[str] = Counter()
    pairs = []
    for pair in translator.pairs([(g.source, g.target) for g in gold], skipped):
        counts = len(pair.words), len(request.vocabulary.tokens(pair.target.ids).spoken_words())
        if counts == tuple(len(side.split()) for side in gold[pair.index][:2]):
            pairs.append(pair)
        else:
            skipped["the tokenizer does not keep the words apart"] += 1
    if not pairs:
        raise AltiError(f"No row can be evaluated: {'; '.join(skipped)}. Check the data.")

    tallies: dict[tuple[str, Any], list[tuple[int, int]]] = {}
    for chunk, results in translator.explained(pairs, progress):
        examples: list[Example] = [
            {"encoder": Row(p.source), "decoder": Row(p.target.decoder_input)} for p in chunk
        ]
        patterns = (
            attention.patterns(request, examples, cross=True) if "attention" in methods else chunk
        )
        for pair, result, pattern in zip(chunk, results, patterns, strict=True):
            own = [k for word in pair.words for k in word]
            source, (*_, sure, possible) = result._tokens.take(own), gold[pair.index]
            for name, method in methods.items():
                for layer, weights in _matrices(method, result, pattern):
                    links = {link[:2] for link in align(weights[:, own], source, result._target)}
                    tally = len(links & sure) + len(links & possible), len(links) + len(sure)
                    tallies.setdefault((name, layer), []).append(tally)

    table = []
    for (name, layer), counted in tallies.items():
        estimates = {_MEASURE: statistics.bootstrap(_error_rate, counted, seed=subset)}
        table.append(score_row(name, subset, estimates, len(counted), skipped, layer=layer))
    summary = []
    for name in methods:
        if len(layers := [row for row in table if row["method"] == name]) > 1:
            published = _PUBLISHED.get(name) if is_public else None
            marks = dict.fromkeys(("published", f"{_MEASURE}_published"), published)
            summary.append(
                min(layers, key=lambda row: row["score"]) | marks | {"subset": "best layer"}
            )
    notes = [translator.note, "Lower is better."]
    if any(row["published"] for row in summary):
        notes.append("Published figures are for the authors' own model (Ferrando et al. 2022).")
    return Table("Word alignment", request.host.name, (_MEASURE,), table, summary, notes)


def _matrices(method: Any, result: PlusResult, pattern: Any) -> Iterator[tuple[Any, Tensor]]:
    assert result.cross is not None
    if callable(method):
        matrix = method(result)
        if getattr(matrix, "shape", None) != result.source.shape:
            raise AltiError("A method must give a matrix with the shape of result.source.")
        yield "all", torch.as_tensor(matrix, device="cpu").float().cpu()
    elif method == BEST:
        yield "all", pooled(result.cross[..., :-1])
    else:
        yield from enumerate(pattern if method == "attention" else result.cross[..., :-1])


def _error_rate(tallies: Array) -> float:
    return float(1 - tallies[:, 0].sum() / tallies[:, 1].sum())


def _read(
    data: datasets.Data,
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> tuple[str, list[Gold], bool]:
    sides = ((".talp",), (".src", ".de"), (".tgt", ".en"))
    given = None if data is None else Path(data).expanduser()
    if given and given.is_file() and given.suffix != ".talp":
        layout = roles.layout(roles.ALIGNMENT, **reading)
        records = datasets.read(given, layout, rows, limit, progress).records
        cells = ([datasets.text(r, role.name) for role in roles.ALIGNMENT] for r in records)
        return given.stem, [_gold(r.where, *c) for r, c in zip(records, cells, strict=True)], False

    folder = given.parent if given and given.is_file() else given
    paths = datasets.locate(folder, ["alignment_de_en"], [e[1:] for side in sides for e in side])
    by_side = [[path for path in paths if path.suffix in side] for side in sides]
    by_side[0] = [given] if given and given.is_file() else by_side[0]
    if any(len(side) != 1 for side in by_side):
        raise AltiError(
            f"{folder} must hold one .talp, one .src (or .de) and one .tgt (or .en) file."
        )
    links, sources, targets = (list(lines.raw(side[0])) for side in by_side)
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
    gold = [_gold(f"{by_side[0][0].name}, line {k}", *line) for k, line in numbered]
    return by_side[0][0].stem, gold, datasets.is_public(*(side[0] for side in by_side))


def _gold(where: str, source: str, target: str, links: str) -> Gold:
    gold, sizes = Gold(source, target, set(), set()), (len(source.split()), len(target.split()))
    for link in links.split():
        match = re.fullmatch(r"(\d{1,6})([-p])(\d{1,6})", link)
        if not match or not (0 < int(match[1]) <= sizes[0] and 0 < int(match[3]) <= sizes[1]):
            raise AltiError(
                f"{where}: {link[:30]!r} is no link among {sizes[0]} and {sizes[1]} words. Write "
                "source-target for a sure link and put p for - in a possible one, counting from 1."
            )
        for kept in (gold.possible, gold.sure)[: 1 + (match[2] == "-")]:
            kept.add((int(match[1]) - 1, int(match[3]) - 1))
    return gold
