"""Write a finished run's summary, its page of extreme rows, and its CSV export.

Shards are read one at a time, so a run may be larger than memory.
"""

import csv
import heapq
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from html import escape
from typing import Any

import pyarrow as pa
import torch

from .. import files
from ..results import AltiResult, Attribution, LogitResult
from ..results.base import Scored
from ..results.edits import ByHook
from ..results.grouping import Grouping
from ..results.objectives import objective_name
from ..text.positions import Row
from ..text.tokens import Tokens
from ..text.vocabulary import Vocabulary
from ..views import html, interactive, layouts, scenes, text
from ..views.colours import Scale
from ..views.layouts.common import other_terms, quoted, token_strip
from ..views.panels import FigureSpec, Heading, Strip
from .explainer import MATRIX_COLUMNS, Explainer
from .folder import Folder
from .screening import ranked_by

_PRINTED = 5  # worst rows that the summary quotes
_SHOWN = 10  # best rows on the page; also the rows drawn without a script, and the errors kept
_LISTED = 100  # worst rows on the page
_QUOTED = 100  # characters of a text in a line of the table
_ROUNDING = 1e-3  # by which a row's shares may miss 1
_UNUSED = 0.8  # the omission score from which a word counts as unused
# The column that ranks rows, whether its high values are the worst, and what that is called.
_RANKING = {
    "alti": ("top_share", True, "most reliant on one token"),
    "alti-logit": ("logit", False, "lowest logits"),
    "alti-plus": ("hallucination", True, "likeliest hallucinations"),
    "cite": ("least_support", False, "least supported answers"),
}
_MEANINGS = {
    "logit": "A token's logit includes the mean logit, which a softmax ignores.",
    "centred logit": "A centred logit is the answer's logit minus the mean logit.",
    "logit difference": "Below 0, the model prefers the second of the two answers.",
    "top share": "The top share is the largest share that one token has in the last vector.",
    "hallucination": "The hallucination score is the share that does not come from the source.",
    "least support": "A statement's support is what it loses per token without its sources.",
}
_RANK = "rank"  # The key under which a listed row holds the value that it is ranked by.
OutputRow = dict[str, Any]  # one row of the output, by column


@dataclass
class _Tally:
    """What one pass over the shards finds out about the column that ranks the rows."""

    rows: int = 0
    failed: int = 0
    ranked: int = 0  # The rows that have a value in the column.
    total: float = 0.0
    highest: list[OutputRow] = field(default_factory=list)  # highest first
    lowest: list[OutputRow] = field(default_factory=list)  # lowest first
    first_errors: list[OutputRow] = field(default_factory=list)


def summarise(
    folder: Folder, shards: int, explainer: Explainer, flags: Mapping[str, object]
) -> int:
    """Write `_report.html` and `_summary.json`, and return the number of rows that failed.

    `flags` holds the statistics of `screening.flag`, which join the summary.
    """
    method = explainer.settings.method
    column, high_is_bad, worst_name = _RANKING.get(
        method, ("top_score", False, "lowest top scores")
    )
    if method == "alti-plus":
        column = ranked_by(folder)
    if column == "logit" and _has_centred_logits(folder, shards):
        column = "centred_logit"  # The mean logit would decide the order, and means nothing.
    tally = _tally(folder, shards, column, high_is_bad)
    explained = tally.rows - tally.failed
    summary = {
        "rows": tally.rows,
        "failed": tally.failed,
        "ranked_by": column,
        "mean": tally.total / tally.ranked if tally.ranked else None,
        "highest_rows": [row["row"] for row in tally.highest[:_SHOWN]],
        "lowest_rows": [row["row"] for row in tally.lowest[:_SHOWN]],
        "first_errors": [{"row": row["row"], "error": row["error"]} for row in tally.first_errors],
        **flags,
    }
    if method == "alti-plus":
        summary["worst"] = [_in_words(row) for row in tally.highest[:_PRINTED]]

    worst, best = tally.lowest, tally.highest
    if high_is_bad:
        worst, best = best, worst
    listed = list({row["row"]: row for row in worst + best[::-1]}.values())  # each row once
    measure = column.replace("_", " ")
    if column == "logit":
        has_contrast = any(row["incorrect_token"] for row in listed)
        measure = objective_name(explainer.settings.metric, has_contrast)
    if method == "alti-logit":
        worst_name = f"lowest values of the {measure}"
    answer = f"{tally.rows:,} rows, of which {tally.failed:,} failed. The {worst_name} come first."
    if tally.ranked < explained:
        answer += (
            f" {explained - tally.ranked:,} rows have no {measure}, since their question is "
            "unknown. Put the question and the context in columns of their own."
        )
    if len(listed) < tally.ranked:
        answer += f" This page keeps the worst {_LISTED} and the best {_SHOWN}."
    question = f"Which rows stand out, by {method} on {explainer.info.model}?"
    explanation = f"{_MEANINGS.get(measure, '')} Click a row to open it, or a column to sort by it."
    heading = Heading(question, answer, measure, explanation.strip())
    page = _page(heading, listed, high_is_bad, tally, explainer)
    files.write(folder.path / "_report.html", page)
    files.write(folder.path / "_summary.json", json.dumps(summary, indent=2) + "\n")
    return tally.failed


def _has_centred_logits(folder: Folder, shards: int) -> bool:
    """Tell whether some row has a centred logit, as a lone answer has."""
    return any(
        "centred_logit" in table.column_names and table["centred_logit"].null_count < len(table)
        for table in map(partial(_own_columns, folder), range(shards))
    )


def _own_columns(folder: Folder, shard: int) -> pa.Table:
    """Return a shard without its matrices, and without the user's columns, which follow ours."""
    table = folder.read(shard)
    ours = table.column_names[: table.column_names.index("error") + 1]
    return table.select([name for name in ours if name not in MATRIX_COLUMNS])


def _tally(folder: Folder, shards: int, column: str, high_is_bad: bool) -> _Tally:
    """Count the rows, and keep those with the highest and the lowest values in `column`."""
    tally = _Tally()
    # Each entry is (sign * value, -row number, row). So of equal values, the earlier row wins.
    extremes: dict[int, list[tuple[float, int, OutputRow]]] = {1: [], -1: []}
    for table in map(partial(_own_columns, folder), range(shards)):
        ranks = table[column]
        if column == "centred_logit":  # In a contrast, the mean logit cancels by itself.
            ranks = ranks.fill_null(table["logit"])
        values = {k: value for k, value in enumerate(ranks.to_pylist()) if value is not None}
        for sign, kept in extremes.items():
            count = _LISTED if (sign > 0) == high_is_bad else _SHOWN
            keys = ((sign * value, -k) for k, value in values.items())
            for signed_value, minus_k in heapq.nlargest(count, keys):
                row = table.slice(-minus_k, 1).to_pylist()[0] | {_RANK: values[-minus_k]}
                kept.append((signed_value, minus_k - tally.rows, row))
            kept[:] = heapq.nlargest(count, kept, key=lambda entry: entry[:2])
        failures = table.filter(table["error"].is_valid())
        tally.first_errors += failures.slice(0, _SHOWN - len(tally.first_errors)).to_pylist()
        tally.rows += len(table)
        tally.failed += len(failures)
        tally.ranked += len(values)
        tally.total += sum(values.values())
    tally.highest = [row for *_, row in extremes[1]]
    tally.lowest = [row for *_, row in extremes[-1]]
    return tally


def _in_words(row: OutputRow) -> OutputRow:
    """Return the summary's entry for one suspect output of ALTI+."""
    words = zip(row.get("source_words", ()), row.get("word_omission", ()), strict=True)
    return {
        "row": row["row"],
        "score": row[_RANK],
        "source": text.clipped(row["text"], 2 * _QUOTED),
        "target": text.clipped(row["target_text"], 2 * _QUOTED),
        "unused": [text.visible(word) for word, score in words if score >= _UNUSED],
    }


def _page(
    heading: Heading,
    rows: list[OutputRow],
    is_descending: bool,
    tally: _Tally,
    explainer: Explainer,
) -> str:
    """Return the report's HTML: an interactive table, and a static fallback with the first rows."""
    title = text.visible(heading.question)
    table_rows = []
    static = [f"<h3>{escape(title)} {escape(heading.answer)}</h3>"]
    for k, row in enumerate(rows):
        row_heading, strips = _opened(row, explainer)
        prompt = text.clipped(_input_text(row, strips[0].tokens), _QUOTED)
        output = text.clipped(_output_text(row), _QUOTED)
        scene = scenes.of_figure(FigureSpec([*strips], "", row_heading))
        table_rows.append({"cells": [row["row"], row[_RANK], prompt, output], "scene": scene})
        if k < _SHOWN:
            name = escape(f"Row {row['row']}: {heading.unit} {row[_RANK]:.3f} {output}")
            by_word = (strip.grouped(Grouping.by(strip.tokens, None)) for strip in strips)
            static += [f"<b>{name}</b>", *map(html.strip, by_word)]

    failures = [
        (
            row["row"],
            text.clipped(str(row.get("text") or "(empty)"), _QUOTED),
            text.visible(row["error"]),
        )
        for row in tally.first_errors
    ]
    failed = f"{tally.failed:,} rows failed."
    if tally.failed > len(failures):
        failed += f" These are the first {len(failures)}, and the column error has all."
    if failures:
        lines = [failed, *(f"Row {k}, {prompt}: {error}" for k, prompt, error in failures)]
        static += [f"<p>{escape(line)}</p>" for line in lines]
    input_name = "question" if rows and "asked" in rows[0] else "input"
    scene = {
        "kind": "report",
        "heading": scenes.of_heading(heading),
        "columns": ["row", heading.unit, input_name, "output"],
        "descending": is_descending,
        "rows": table_rows,
        "failed": failed,
        "failures": failures,
    }
    return html.page(interactive.draw(scene, html.card("".join(static))), title)


def _opened(row: OutputRow, explainer: Explainer) -> tuple[Heading | None, list[Strip]]:
    """Return the heading and the strips that a row shows when it is opened."""
    vocabulary = explainer.request.vocabulary
    if explainer.settings.method in ("alti-plus", "cite"):
        return None, _strips(row, vocabulary)
    result = _as_result(row, explainer)
    is_signed = isinstance(result, LogitResult) or bool(result.scores.min() < 0)
    strip = token_strip(result, "Scores", result.scores, is_signed, others=other_terms(result))
    return layouts.heading(result), [strip]


def _as_result(row: OutputRow, explainer: Explainer) -> Scored:
    """Return a row as a result without its matrices, so that it is put into the same words."""
    method = explainer.settings.method
    numbers: dict[str, Any] = {
        name: torch.tensor(row[name], device="cpu")
        for name in ("scores", "mlp", "logit", "centred_logit", "bias", "sink", "probability")
        if row.get(name) is not None
    }
    scores, sink = numbers.pop("scores"), numbers.pop("sink", None)
    tokens = explainer.request.vocabulary.tokens_of(Row(row["token_ids"]))
    fields: dict[str, Any] = {"scores": scores, "info": explainer.info, "_tokens": tokens}
    if method == "alti":
        edited = 1 - scores.sum() - (sink or 0)  # A run has no column for the edits' shares.
        if explainer.info.hooks and edited > _ROUNDING:
            fields["edits"] = ByHook({" or ".join(explainer.info.hooks): edited})
        return AltiResult(layers=None, pos=row["pos"], _rollout=None, _sink=sink or None, **fields)
    fields |= {"answer": row["answer_token"], "incorrect": row["incorrect_token"]}
    fields |= {"metric": explainer.settings.metric, "at": explainer.settings.at}
    if method != "alti-logit":
        return Attribution(method=method, **fields)
    fields |= dict.fromkeys(("by_layer", "direct", "patched", "embed"), scores.new_zeros(0))
    fields |= dict.fromkeys(("answer_id", "incorrect_id", "pos", "soft_cap"))
    return LogitResult(n_source=0, _sink=sink or None, **(fields | numbers))


def _input_text(row: OutputRow, tokens: Tokens) -> str:
    """Return the question of a cited row. For other rows, return the text that the user wrote."""
    if "sources" in row:
        return row.get("asked") or row["text"]
    return tokens.text(j for j in range(len(tokens)) if tokens.authors[j])


def _output_text(row: OutputRow) -> str:
    if row.get("incorrect_token"):
        return f"{quoted(row['answer_token'])} over {quoted(row['incorrect_token'])}"
    return row.get("target_text", row.get("answer_token", row.get("answer_text"))) or ""


def _strips(row: OutputRow, vocabulary: Vocabulary) -> list[Strip]:
    """Return the strips of coloured tokens that show a row of citations or of ALTI+."""

    def strip(title: str, tokens: Tokens, values: torch.Tensor | Sequence[float]) -> Strip:
        scores = torch.as_tensor(values, device="cpu")
        return Strip(
            title, tokens, scores, Scale.beside(scores, bool(scores.min() < 0), tokens.sinks)
        )

    if "sources" in row:
        return [
            strip(
                "Sources",
                Tokens.of_names(row["sources"]),
                torch.tensor(row["scores"], device="cpu").sum(0),
            ),
            strip("Each statement's support", Tokens.of_names(row["statements"]), row["support"]),
        ]
    strips = [strip("Scores", vocabulary.tokens_of(Row(row["token_ids"])), row["scores"])]
    if "token_hallucination" in row:
        target = vocabulary.tokens(row["target_ids"])
        scores = torch.tensor(row["token_hallucination"], device="cpu")
        strips.append(
            Strip("The share that is not the source's", target, scores, Scale(0, 1), True)
        )
    if "word_omission" in row:
        words = Tokens.of_names(row["source_words"])
        scores = torch.tensor(row["word_omission"], device="cpu")
        strips.append(Strip("Source words that go unused", words, scores, Scale(0, 1), True))
    return strips


def export_csv(folder: Folder, shards: int, path: files.PathLike) -> None:
    """Write all shards into one CSV file. Lists and dicts become JSON."""
    # With a byte-order mark, Excel reads it as UTF-8.
    with files.atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for index, table in enumerate(map(folder.read, range(shards))):
            if index == 0:
                writer.writerow(map(_cell, table.column_names))
            writer.writerows(map(_cell, row.values()) for row in table.to_pylist())


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return files.as_spreadsheet_text(value)
