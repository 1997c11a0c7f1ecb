"""The hallucination test: does a low contribution from the source reveal a made-up translation?

From Dale et al. (2023), "Detecting and Mitigating Hallucinations in Machine Translation".

1. Force the model through each labelled translation, and compute ALTI+.
2. Turn each result into one score for each method, signed so that higher is more suspicious.
3. Report the ROC AUC of the scores against the labels: for any hallucination, and for translations
   that are fully detached from their source.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Unpack

import numpy
import torch

from ..equations import screening
from ..equations.plus import metrics
from ..errors import AltiError, warn
from ..host.loading.embedder import Embedder
from ..results import PlusResult
from ..tables import Record, roles
from . import datasets, samples, statistics
from .scoreboard import MethodChoice, MethodChoices, Table, choose_methods, score_row
from .translations import Translation, Translator

EMBEDDER = "sentence-transformers/LaBSE"
BEST = "combined"
_METRICS = tuple(metrics(torch.ones(2, 2, dtype=torch.float32, device="cpu")))
_DEFAULT = (*_METRICS, "log-probability", "embedding")
_ALIASES = {"alti-plus": "avg_sc", "alti": "avg_sc", "logprob": "log-probability"}
_KINDS = roles.HALLUCINATION_KINDS
_PUBLISHED = {
    "avg_sc": (0.849, 0.987),
    "log-probability": (0.830, 0.935),
    "embedding": (0.917, 0.985),
}


def hallucinations(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    template: str | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    embedder: str = EMBEDDER,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure the ROC AUC of each score, for any hallucination and for fully detached ones.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a file or folder with the columns source, target and label (1 for a hallucination). By
            default the corpus of Guerreiro et al.
        methods: the names of `metrics()`, log-probability, embedding, coverage, suspicion or
            combined. Or your `function(result)`, higher for a hallucination.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        template: the model's input, with {} for the source. By default German to English.
        source_language: the source's tag, for a model that reads many languages.
        target_language: the language tag, for a model that translates into many.
        embedder: a cross-lingual sentence-transformers model.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> t5 = al.load("google-t5/t5-small")
    >>> _ = Path("mine.csv").write_text("source,target,label\nJa,Yes,0\nJa,A cat,1")
    >>> al.evals.hallucinations(t5, "mine.csv", methods="avg_sc").rows[0]["n"]
    2
    """
    has_default_methods = methods is None
    methods = choose_methods(
        methods, (*_DEFAULT, *_ALIASES, "coverage", "suspicion", BEST), _DEFAULT, BEST
    )
    for name, method in methods.items():
        if isinstance(method, str):
            methods[name] = _ALIASES.get(method, method)
    paths = datasets.locate(data, ["hallucinations"])
    files = {}
    for path in paths:
        layout = roles.layout(roles.HALLUCINATIONS, **reading)
        files[path.stem] = datasets.read(path, layout, rows, limit, progress).records
    public = {path.stem for path in paths if datasets.is_public(path)}
    labels = {name: numpy.array(list(map(_labels, records))) for name, records in files.items()}
    translator = Translator(
        samples.start_request(model), template, source_language, target_language
    )
    notes = [translator.note]
    embed = None
    if "embedding" in methods or BEST in methods:
        try:
            embed = Embedder(embedder, translator.request.host.device)
            notes.append(f"The embedder is {embedder}.")
        except AltiError as error:
            if not has_default_methods:
                raise
            del methods["embedding"]
            notes.append(f"The embedding similarity is left out. {error}")
            warn(notes[-1])

    table = []
    measures = ("any", "detached")[: min(flags.shape[1] for flags in labels.values())]
    for subset, records in files.items():
        skipped: Counter[str] = Counter()
        texts = [(datasets.text(r, "source"), datasets.text(r, "target")) for r in records]
        pairs = translator.encode(texts, skipped)
        if not pairs:
            raise AltiError(f"No row of {subset} can be evaluated: {'; '.join(skipped)}.")
        scores = numpy.full((len(records), len(methods)), numpy.nan)
        for chunk, results in translator.explain(pairs, progress):
            similarities = _similarities(embed, [texts[pair.index] for pair in chunk])
            for pair, result, similarity in zip(chunk, results, similarities, strict=True):
                metric_values = result.metrics()
                scores[pair.index] = [
                    _suspicion(method, pair, result, metric_values, similarity)
                    for method in methods.values()
                ]

        for (name, method), column in zip(methods.items(), scores.T, strict=True):
            is_defined = numpy.isfinite(column)
            estimates = {}
            for k, measure in enumerate(measures):
                truth = labels[subset][is_defined, k]
                estimates[measure] = statistics.bootstrap(
                    statistics.roc_auc, column[is_defined], truth, seed=subset
                )
            count = int(is_defined.sum())
            left_out = skipped + Counter({"the score is not defined": len(pairs) - count})
            published: Sequence[float] = ()
            if subset in public and isinstance(method, str):
                published = _PUBLISHED.get(method, ())
            table.append(score_row(name, subset, estimates, count, left_out, published))

    if any(row[measure] is None for row in table for measure in measures):
        notes.append("A ROC AUC needs rows with both labels. Where there is none, use more rows.")
    if any(row["published"] for row in table):
        notes.append(
            "Published figures (Dale et al. 2023) are for LaBSE, and for the model that made these "
            "translations."
        )
    return Table(
        "Hallucinations, ROC AUC", translator.request.host.name, measures, table, [], notes
    )


def _similarities(embed: Embedder | None, texts: list[tuple[str, str]]) -> list[float]:
    """Return the cosine similarity of each source and its translation, or 0 without an embedder."""
    if embed is None:
        return [0.0] * len(texts)
    sources = embed([source for source, _ in texts])
    translations = embed([translation for _, translation in texts])
    return (sources * translations).sum(1).tolist()


def _labels(record: Record) -> list[bool]:
    """Return whether a row is a hallucination and, if the file says so, whether it is detached."""
    if all(kind in record.values for kind in _KINDS):
        flags = [record.flag(kind) for kind in _KINDS]
        return [any(flags), flags[-1]]
    if "label" not in record.values:
        raise AltiError(
            f"{record.where}: there is no column 'label'. Add one: 1 for a hallucination, else 0."
        )
    return [record.flag("label")]


def _suspicion(
    method: MethodChoice,
    pair: Translation,
    result: PlusResult,
    metric_values: dict[str, float],
    similarity: float,
) -> float:
    """Return a method's score for one translation. Higher means a likelier hallucination."""
    if callable(method):
        try:
            return float(method(result))
        except (TypeError, ValueError) as error:
            raise AltiError(
                f"A method must take a result and give one number ({error})."
            ) from error
    if method in metric_values:
        # Two metrics count the source tokens that are left unused. In the rest, low is bad.
        if "_below_" in method:
            return metric_values[method]
        return -metric_values[method]
    if method == "log-probability":
        return -result.hallucination().logprob
    if method == "embedding":
        return -similarity
    coverage = result.coverage([k for word in pair.words for k in word])
    if method == "coverage":
        return -coverage
    repetition = screening.repetition(result.target_ids)
    if method == BEST:
        return screening.suspicion(coverage, repetition, similarity)
    return screening.suspicion(coverage, repetition, None)
