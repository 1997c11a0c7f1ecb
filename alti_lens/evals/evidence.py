"""The evidence test: does an explanation point at the word that decides the prediction?

From Ferrando et al. (2023), "Explaining How Transformers Use Context to Build Predictions".

1. Each row has a prompt, a right and a wrong next word, and the evidence: the word of the prompt
   that grammar makes decisive, such as the subject of a verb.
2. A method scores the prompt's tokens for the right word's logit minus the wrong word's.
3. Rank the tokens by score, without the special ones, and take one over the evidence's best rank.
4. Average over each file's rows, and then over the files other than IOI.
"""

from dataclasses import replace
from functools import cache
from typing import Unpack

import numpy
from numpy.typing import NDArray
from torch import Tensor

from ..errors import AltiError
from ..methods import registry
from ..request.questions import Question
from ..tables import Record, roles
from . import datasets, ranking, samples, statistics
from .scoreboard import MethodChoices, Table, choose_methods, score_row

BEST = "value-support"
_MEASURE = "reciprocal_rank"
_PUBLISHED_BLIMP = {
    "alti-logit": 0.739,
    "logit": 0.731,
    "erasure": 0.625,
    "gradient-norm": 0.546,
    "gradient-x-input": 0.475,
    "random": 0.512,
}
_PUBLISHED_IOI = {"alti-logit": 1.0, "logit": 1.0, "erasure": 0.865}
_IOI_FILE = "ioi_dataset"


def evidence(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    prepend_bos: bool | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure the mean reciprocal rank of the evidence among a decoder's input tokens.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a file or folder with the columns text, answer, incorrect and evidence, or BLiMP's
            own. By default BLiMP and IOI, downloaded once.
        methods: those of `al.attribute`, or "best". By default the paper's.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        prepend_bos: start with a BOS token and use `paper=False`. By default this is done only for
            "best" and "alti-logit-support". A BOS is never ranked.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> _ = Path("mine.csv").write_text("text,answer,incorrect,evidence\nThe keys,are,is,keys")
    >>> al.evals.evidence(al.load("gpt2"), "mine.csv", methods="alti-logit").rows[0]["score"]
    1.0
    """
    methods = choose_methods(methods, registry.methods("tokens"), _PUBLISHED_BLIMP, BEST)
    paths = datasets.locate(data, ("blimp", "ioi"))
    files = samples.read_texts(paths, roles.EVIDENCE, rows, limit, progress, reading)
    public = {path.stem for path in paths if datasets.is_public(path)}
    request = samples.start_request(model)
    if request.host.kind != "decoder":
        raise AltiError("The evidence test is for decoder-only models, such as gpt2.")

    def evidence_masks(
        question: Question, record: Record
    ) -> tuple[NDArray[numpy.bool_], NDArray[numpy.bool_]]:
        """Return which tokens are ranked, and which of the ranked tokens are the evidence."""
        phrase = ""
        # Only in the anaphor files is the whole phrase the evidence.
        if "anaphor" in str(record.values.get("UID", record.where)):
            phrase = datasets.text(record, "phrase")
        tokens = request.vocabulary.tokens(question.row.ids)
        covered = numpy.array(samples.covering(tokens, phrase or datasets.text(record, "evidence")))
        if not covered.any():
            raise samples.Skip("the evidence is not in the text")
        is_ranked = ~numpy.array(tokens.special)
        return is_ranked, covered[is_ranked]

    @cache
    def subsets(bos: bool) -> list[samples.Subset]:
        usable = [
            samples.make_subset(request, name, file, bos, evidence_masks)
            for name, file in files.items()
        ]
        samples.require_rows(usable)
        return usable

    def reciprocal_ranks(subset: samples.Subset, start: int, chunk: list[Tensor]) -> list[float]:
        ranks = []
        for k, scores in enumerate(chunk, start):
            is_ranked, is_evidence = evidence_masks(subset.questions[k], subset.records[k])
            ranks.append(statistics.reciprocal_rank(scores.numpy()[is_ranked], is_evidence))
        return ranks

    table, summary, methods_with_bos = [], [], []
    for name, method in methods.items():
        bos = prepend_bos
        if bos is None:
            bos = method in (BEST, "alti-logit-support")
        if bos:
            methods_with_bos.append(name)
        as_in_paper = request.paper and not bos and method != BEST
        method_request = replace(request, paper=as_in_paper)
        judged = ranking.judge_method(
            method_request, name, method, subsets(bos), reciprocal_ranks, 256, progress
        )

        averaged = []
        for subset, ranks in judged:
            estimates = {_MEASURE: statistics.mean(ranks)}
            published = []
            if subset.name != _IOI_FILE:
                averaged.append((subset, estimates))
            elif as_in_paper and subset.name in public and name in _PUBLISHED_IOI:
                published = [_PUBLISHED_IOI[name]]
            table.append(
                score_row(name, subset.name, estimates, len(ranks), subset.skipped, published)
            )

        published_mean = []
        is_blimp = _is_all_of_blimp([subset.name for subset, _ in averaged], public)
        if as_in_paper and is_blimp and name in _PUBLISHED_BLIMP:
            published_mean = [_PUBLISHED_BLIMP[name]]
        summary += ranking.mean_rows(name, averaged, published_mean)

    notes = []
    if public:
        notes.append(
            "Published figures are for GPT-2 (Ferrando et al. 2023). The mean leaves out IOI."
        )
    if methods_with_bos:
        notes.append(
            f"With our defaults and a BOS, which is not ranked: {', '.join(methods_with_bos)}."
        )
    table.sort(key=lambda row: list(files).index(row["subset"]))
    return Table("Evidence", request.host.name, (_MEASURE,), table, summary, notes)


def _is_all_of_blimp(names: list[str], public: set[str]) -> bool:
    """Tell whether the named subsets are exactly the public BLiMP files that the paper averages."""
    blimp_files = set(datasets.ORIGINS["blimp"]["sha256"])
    return set(names) <= public and {f"{name}.csv" for name in names} == blimp_files
