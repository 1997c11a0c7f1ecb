"""Does an explanation point at the word that linguists say decides? (Ferrando et al. 2023)"""

from functools import cache
from itertools import count
from typing import Any

import numpy

from .. import baselines
from ..baselines.probes import Case
from ..errors import AltiError
from ..tables import Layout, Record
from . import datasets, samples, scoreboard, statistics
from .scoreboard import Table

BEST = "alti-logit-support"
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
) -> Table:
    """The mean reciprocal rank of the evidence among a decoder's tokens, on BLiMP and IOI.

    Args:
        data: with the columns text, answer, incorrect and evidence, or BLiMP's own.
        methods: those of `al.attribute`.
        prepend_bos: by default only for alti-logit-support. A BOS is never ranked.
    """
    methods = scoreboard.chosen(methods, baselines.METHODS, _BLIMP, BEST)
    layout = Layout(samples.COLUMNS, ("answer", "evidence"))
    files = {
        p.stem: datasets.read(p, layout, rows, limit)
        for p in datasets.locate(data, ("blimp", "ioi"))
    }
    call = samples.begin(model)
    if call.host.kind != "decoder":
        raise AltiError("The evidence test is for decoder-only models, such as gpt2.")

    def marks(case: Case, record: Record) -> tuple[Any, Any]:
        # Only in the anaphor files is the whole phrase the evidence.
        is_anaphor = "anaphor" in str(record.values.get("UID", record.where))
        phrase = datasets.text(record, "phrase") if is_anaphor else ""
        tokens = call.vocabulary.tokens(case.row.ids)
        found = numpy.array(samples.covering(tokens, phrase or datasets.text(record, "evidence")))
        if not found.any():
            raise samples.Skip("the evidence is not in the text")
        ranked = ~numpy.array(tokens.special)
        return ranked, found[ranked]

    @cache
    def subsets(bos: bool) -> list[samples.Subset]:
        found = [samples.subset(call, name, records, bos, marks) for name, records in files.items()]
        samples.require_rows(found)
        return found

    table, summary, with_bos = [], [], []
    for name, method in methods.items():
        bos = method == BEST if prepend_bos is None else prepend_bos
        with_bos += [name] * bos
        averaged, seeds = [], count()
        with samples.bar(sum(len(s.cases) for s in subsets(bos)), name, progress) as bar:
            for subset in subsets(bos):
                values: list[float] = []
                for chunk in samples.chunks(list(zip(subset.cases, subset.records, strict=True))):
                    scores = baselines.score(call, [c for c, _ in chunk], method, seed=next(seeds))
                    for found, pair in zip(scores, chunk, strict=True):
                        ranked, is_evidence = marks(*pair)
                        values.append(
                            statistics.reciprocal_rank(found.numpy()[ranked], is_evidence)
                        )
                    bar.update(len(chunk))
                estimates = {_MEASURE: statistics.mean(values, subset.name)}
                is_ioi = subset.name == _IOI_FILE
                published = [_IOI[name]] if is_ioi and name in _IOI and not bos else []
                table.append(
                    scoreboard.row(
                        name, subset.name, estimates, len(values), subset.skipped, published
                    )
                )
                averaged += [(table[-1], estimates)] * (not is_ioi and bool(values))
        if len(averaged) > 1:
            whole = {f"{r['subset']}.csv" for r, _ in averaged} == set(
                datasets.ORIGINS["blimp"]["sha256"]
            )
            published = [_BLIMP[name]] if whole and name in _BLIMP and not bos else []
            summary.append(
                scoreboard.mean_row([r for r, _ in averaged], [e for _, e in averaged], published)
            )

    notes = ["Published figures are for GPT-2 (Ferrando et al. 2023). The mean leaves out IOI."]
    notes += [f"With a BOS, which is not ranked: {', '.join(with_bos)}."] * bool(with_bos)
    table.sort(key=lambda row: list(files).index(row["subset"]))
    return Table("Evidence", call.host.name, (_MEASURE,), table, summary, notes)
