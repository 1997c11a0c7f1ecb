"""Screen ALTI+ results for hallucinations: compute a run's scores, and flag rows by a threshold."""

from dataclasses import replace

import pyarrow as pa

from ..equations import screening
from ..errors import AltiError
from ..host.loading.embedder import Embedder
from ..request.request import Request
from ..results import PlusResult
from ..results.calibration import calibrate
from .folder import Folder
from .source import ShardedRows

_NUMBER = pa.float32()
_COLUMNS = {
    **dict.fromkeys(("suspicion", "coverage", "repetition", "omission_score"), _NUMBER),
    "source_words": pa.list_(pa.string()),
    "word_omission": pa.list_(_NUMBER),
}


class Screen:
    """Computes the hallucination columns. Cross-attention, where a model has it, adds more."""

    def __init__(self, request: Request, prefix: str | None, embedder: str | None) -> None:
        has_cross = request.host.kind == "encoder-decoder"
        if embedder and not has_cross:
            raise AltiError(
                "The combined score needs cross-attention. Leave out the embedder, or use a "
                "model such as google/flan-t5-small."
            )
        prefix = (prefix or "").lstrip()
        if prefix and not prefix[-1].isspace():
            prefix += " "
        self.instruction = prefix
        self.embed = Embedder(embedder, request.host.device) if embedder else None
        self.columns: dict[str, pa.DataType] = {}
        if has_cross:
            self.columns |= _COLUMNS
        if embedder:
            self.columns["similarity"] = _NUMBER

    def prompt(self, source: str) -> str:
        """Put the instruction before a source, unless it is there already."""
        if not self.instruction:
            return source
        source = source.lstrip().removeprefix(self.instruction.rstrip()).lstrip()
        if not source:
            raise AltiError("The source is empty. Fill it in.")
        return self.instruction + source

    def cells(self, results: list[PlusResult], prompts: list[str]) -> list[dict[str, object]]:
        """Return the screening columns of each result."""
        similarities = [None] * len(results)
        if self.embed:
            sources = self.embed([prompt.removeprefix(self.instruction) for prompt in prompts])
            similarities = (sources * self.embed([r.target_text for r in results])).sum(1).tolist()
        return [self._cells(*pair) for pair in zip(results, similarities, strict=True)]

    def _cells(self, result: PlusResult, similarity: float | None) -> dict[str, object]:
        all_words = result._tokens.spoken_words()
        n_instruction_words = len(self.instruction.split())
        words = all_words[n_instruction_words:]
        # The instruction is no part of the source's share.
        source = result.source.clone()
        source[:, [k for word in all_words[:n_instruction_words] for k in word]] = 0
        verdict = replace(result, source=source).hallucination()
        cells: dict[str, object] = {
            "hallucination": verdict.score,
            "token_hallucination": verdict.token_scores,
            "logprob": verdict.logprob,
            "source_shares": result.source,
            "prefix_shares": result.prefix,
        }
        if not self.columns:
            return cells
        if not words:
            raise AltiError("The source has no word that the model can read. Mend or remove it.")
        coverage = result.coverage([k for word in words for k in word])
        repetition = screening.repetition(result.target_ids)
        omitted = screening.omissions(result._cross("omission")[:, result.n_forced :], words)
        return cells | {
            "suspicion": screening.suspicion(coverage, repetition, similarity),
            "coverage": coverage,
            "repetition": repetition,
            "similarity": similarity,
            "omission_score": omitted.mean(),
            "source_words": [result._tokens.text(word).strip() for word in words],
            "word_omission": omitted,
        }


def check(threshold: float | None, rows: ShardedRows) -> None:
    """Refuse a threshold outside 0 to 1, or labels from which none can be chosen."""
    if threshold is not None and not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise AltiError(f"The threshold {threshold!r} is not a number from 0 to 1.")
    if "label" in rows.roles and threshold is None:
        labels = {x for k in range(len(rows)) for x in rows.shard(k)["label"].to_pylist()}
        if not labels >= {"0", "1"}:
            raise AltiError(
                "To choose a threshold, some labels must be 1, for a hallucination, and some 0. "
                "Label more rows, or give --threshold."
            )


def ranked_by(folder: Folder) -> str:
    """Name the column that ranks the rows.

    The user's own columns follow the column `error`, so a "suspicion" among those does not count.
    """
    names = folder.read(0).column_names
    return "suspicion" if "suspicion" in names[: names.index("error")] else "hallucination"


def flag(
    folder: Folder, shards: int, threshold: float | None, has_labels: bool
) -> dict[str, float | None]:
    """Fill the column `flagged` in every shard, and return its statistics for the summary.

    Without a threshold, the labels choose one. The column is recomputed on every call, so the
    threshold may change when a run is called again.
    """
    names = folder.read(0).column_names
    column = ranked_by(folder)
    scores_and_labels: list[tuple[float, bool]] = []
    if has_labels:
        for table in map(folder.read, range(shards)):
            for row in table.select([column, "label"]).drop_null().to_pylist():
                scores_and_labels.append((row[column], row["label"] == "1"))
    labels = [label for _, label in scores_and_labels]
    if threshold is None and has_labels:
        threshold = calibrate([score for score, _ in scores_and_labels], labels).threshold
    flagged = 0
    for index, table in enumerate(map(folder.read, range(shards))):
        scores = table[column].to_pylist()
        flags = [None if None in (score, threshold) else score >= threshold for score in scores]
        flagged += flags.count(True)
        if flags != table["flagged"].to_pylist():
            values = pa.array(flags, pa.bool_())
            folder.write(index, table.set_column(names.index("flagged"), "flagged", values))
    if threshold is None:
        return {}
    caught = [label for score, label in scores_and_labels if score >= threshold]
    positives = sum(labels)
    return {
        "threshold": threshold,
        "flagged": flagged,
        "labelled": len(labels),
        "recall": sum(caught) / positives if positives else None,
        "precision": sum(caught) / len(caught) if caught else None,
    }
