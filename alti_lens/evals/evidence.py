"""Does an explanation point at the word that linguists say decides? (Ferrando et al. 2023)"""

from dataclasses import replace
from functools import cache
from typing import Any, Unpack

import numpy
from torch import Tensor

from ..errors import AltiError
from ..methods import registry
from ..request.questions import Question
from ..tables import Record, roles
from . import datasets, ranking, samples, statistics
from .scoreboard import Table, chosen, score_row

BEST = "value-support"
_MEASURE = "reciprocal_rank"
_BLIMP = {
    "alti-logit": 0.739,
    "logit": 0.731,
    "erasure": 0.625,
    "gradient-norm": 0.546,
    "gradient-x-input": 0.475,
    "random": 0.512,
}
_IOI = {"alti-logit": 1.0, "logit": 1.0, "erasure": 0.865}
_IOI_FILE = "ioi_dataset"


def evidence(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    prepend_bos: bool | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Give the mean reciprocal rank of the evidence among a decoder's tokens, on BLiMP and IOI.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a file or folder with the columns text, answer, incorrect and evidence, or BLiMP's
            own. By default the public sets, downloaded once.
        methods: those of `al.attribute`, or "best". By default the paper's.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        prepend_bos: use a BOS and the default book-keeping, not the paper's. By default only for
            "best". A BOS is never ranked.
        progress: say which column was taken for what, and show a bar.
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
    methods = chosen(methods, registry.methods("tokens"), _BLIMP, BEST)
    paths = datasets.locate(data, ("blimp", "ioi"))
    files = samples.texts(paths, roles.EVIDENCE, rows, limit, progress, reading)
    public = {path.stem for path in paths if datasets.is_public(path)}
    request = samples.begin(model)
    if request.host.kind != "decoder":
        raise AltiError("The evidence test is for decoder-only models, such as gpt2.")

    def marks(question: Question, record: Record) -> tuple[Any, Any]:
        # Only in the anaphor files is the whole phrase the evidence.
        is_anaphor = "anaphor" in str(record.values.get("UID", record.where))
        phrase = datasets.text(record, "phrase") if is_anaphor else ""
        tokens = request.vocabulary.tokens(question.row.ids)
        covered = numpy.array(samples.covering(tokens, phrase or datasets.text(record, "evidence")))
        if not covered.any():
            raise samples.Skip("the evidence is not in the text")
        ranked = ~numpy.array(tokens.special)
        return ranked, covered[ranked]

    @cache
    def subsets(bos: bool) -> list[samples.Subset]:
        usable = [samples.subset(request, *item, bos, marks) for item in files.items()]
        samples.require_rows(usable)
        return usable

    def judge(subset: samples.Subset, start: int, scores: list[Tensor]) -> list[float]:
        rows = map(marks, subset.questions[start:], subset.records[start:])
        pairs = zip(scores, rows, strict=False)
        return [
            statistics.reciprocal_rank(u.numpy()[ranked], is_evidence)
            for u, (ranked, is_evidence) in pairs
        ]

    table, summary, with_bos = [], [], []
    for name, method in methods.items():
        bos = method in (BEST, "alti-logit-support") if prepend_bos is None else prepend_bos
        with_bos += [name] * bos
        form = replace(request, paper=request.paper and not bos and method != BEST)
        ioi, blimp = (
            [known[name]] if name in known and form.paper else [] for known in (_IOI, _BLIMP)
        )
        estimated = []
        for subset, ranks in ranking.judged(form, name, method, subsets(bos), judge, 256, progress):
            estimates = {_MEASURE: statistics.mean(ranks)}
            is_ioi = subset.name == _IOI_FILE
            table.append(
                score_row(
                    name,
                    subset.name,
                    estimates,
                    len(ranks),
                    subset.skipped,
                    ioi * (is_ioi and subset.name in public),
                )
            )
            if not is_ioi:
                estimated.append((subset, estimates))
        whole = {f"{s.name}.csv" for s, _ in estimated if s.name in public} == set(
            datasets.ORIGINS["blimp"]["sha256"]
        )
        summary += ranking.mean_rows(
            name,
            estimated,
            blimp * (whole and len(estimated) == len(datasets.ORIGINS["blimp"]["sha256"])),
        )

    notes = [
        "Published figures are for GPT-2 (Ferrando et al. 2023). The mean leaves out IOI."
    ] * bool(public)
    notes += [
        f"In the default form, with a BOS, which is not ranked: {', '.join(with_bos)}."
    ] * bool(with_bos)
    table.sort(key=lambda row: list(files).index(row["subset"]))
    return Table("Evidence", request.host.name, (_MEASURE,), table, summary, notes)
