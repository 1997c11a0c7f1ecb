"""A finished run's summary, its page of extreme rows, and its CSV export. All are streamed."""

import csv
import heapq
import json
from dataclasses import replace
from html import escape
from typing import Any

import torch

from .. import files
from ..results.grouping import Grouping
from ..text.positions import Row
from ..text.tokens import Tokens
from ..text.vocabulary import Vocabulary
from ..views import html, interactive, scenes, text
from ..views.colours import Scale
from ..views.panels import FigureSpec, Heading, Strip
from .explainer import MATRIX_COLUMNS
from .folder import Folder
from .screening import ranked_by

_PRINTED, _SHOWN, _LISTED = 5, 10, 100
_QUOTED = 100  # characters of a text in a line of the table
_UNUSED = 0.8  # the omission score from which a word is named
# The column that ranks rows, whether its high values are the worst, and what that is called.
_RANKING = {
    "alti": ("top_share", True, "most reliant on one token"),
    "alti-logit": ("logit", False, "lowest logits"),
    "alti-plus": ("hallucination", True, "likeliest hallucinations"),
    "cite": ("least_support", False, "least supported answers"),
}
Cells = dict[str, Any]


def summarise(
    folder: Folder,
    shards: int,
    method: str,
    model: str,
    vocabulary: Vocabulary,
    flags: dict[str, Any],
) -> dict[str, Any]:
    column, high_is_bad, called = _RANKING.get(method, ("top_score", False, "lowest top scores"))
    if method == "alti-plus":
        column = ranked_by(folder)
    rows, failed, total = 0, 0, 0.0
    extremes: list[list[tuple[float, int, Cells]]] = [[], []]
    errors: list[Cells] = []
    for table in map(folder.read, range(shards)):
        ours = table.column_names[: table.column_names.index("error") + 1]  # The user's follow.
        table = table.select([name for name in ours if name not in MATRIX_COLUMNS])
        values = [(v, k) for k, v in enumerate(table[column].to_pylist()) if v is not None]
        for kept, sign in zip(extremes, (1, -1), strict=True):
            count = _LISTED if (sign > 0) == high_is_bad else _SHOWN
            ends = heapq.nlargest(count, ((sign * v, -k) for v, k in values))
            kept += [(v, k - rows, table.slice(-k, 1).to_pylist()[0]) for v, k in ends]
            kept[:] = heapq.nlargest(count, kept, key=lambda entry: entry[:2])
        bad = table.select(["row", "error"]).drop_null()
        errors += bad.slice(0, _SHOWN - len(errors)).to_pylist()
        rows, failed = rows + len(table), failed + len(bad)
        total += sum(v for v, _ in values)

    highest, lowest = ([row for *_, row in kept] for kept in extremes)
    summary = {
        "rows": rows,
        "failed": failed,
        "ranked_by": column,
        "mean": total / (rows - failed) if rows > failed else None,
        "highest_rows": [row["row"] for row in highest[:_SHOWN]],
        "lowest_rows": [row["row"] for row in lowest[:_SHOWN]],
        "first_errors": errors,
        **flags,
    }
    if method == "alti-plus":
        summary["worst"] = [_in_words(row, column) for row in highest[:_PRINTED]]
    worst, best = (highest, lowest) if high_is_bad else (lowest, highest)
    listed = list({row["row"]: row for row in worst + best[::-1]}.values())
    has_contrast = any(row.get("incorrect_token") for row in listed)
    measure = "logit difference" if column == "logit" and has_contrast else column.replace("_", " ")
    settings = (folder.manifest() or {})["settings"]
    if column == "logit" and settings["metric"]:
        measure = "log-probability" if settings["metric"] == "logprob" else "metric"
    called = f"lowest values of the {measure}" if column == "logit" else called
    answer = f"{rows:,} rows, of which {failed:,} failed. The {called} come first."
    if len(listed) < rows - failed:
        answer += f" This page keeps the worst {_LISTED} and the best {_SHOWN}."
    heading = Heading(f"Which rows stand out, by {method} on {model}?", answer, unit=measure)
    page = _page(heading, listed, column, _failures(errors, failed), vocabulary)
    files.write(folder.path / "_report.html", page)
    files.write(folder.path / "_summary.json", json.dumps(summary, indent=2) + "\n")
    return summary


def _in_words(row: Cells, column: str) -> Cells:
    words = zip(row.get("source_words", ()), row.get("word_omission", ()), strict=True)
    return {
        "row": row["row"],
        "score": row[column],
        "source": text.clipped(row["text"], 2 * _QUOTED),
        "target": text.clipped(row["target_text"], 2 * _QUOTED),
        "unused": [text.visible(word) for word, score in words if score >= _UNUSED],
    }


def _failures(errors: list[Cells], failed: int) -> list[str]:
    lines = [text.visible(f"Row {error['row']} failed: {error['error']}") for error in errors]
    if failed > len(errors):
        lines.append(f"Those are the first {len(errors)} of {failed:,}. The column error has all.")
    return lines


def _page(
    heading: Heading, rows: list[Cells], column: str, failures: list[str], vocabulary: Vocabulary
) -> str:
    title = text.visible(heading.question)
    lines, still = [], [f"<h3>{escape(title)} {escape(heading.answer)}</h3>"]
    for k, row in enumerate(rows):
        strips = _strips(row, column, vocabulary)
        tokens = strips[0].tokens
        given = tokens.text(j for j in range(len(tokens)) if tokens.authors[j])
        given = row.get("asked") or row["text"] if "sources" in row else given
        said = row.get("target_text", row.get("answer_token", row.get("answer_text"))) or ""
        said += f" over {row['incorrect_token']}" if row.get("incorrect_token") else ""
        cells = [row["row"], row[column], *(text.clipped(q, _QUOTED) for q in (given, said))]
        lines.append({"cells": cells, "scene": scenes.of_picture(FigureSpec([*strips], ""))})
        if k < _SHOWN:
            name = escape(f"Row {row['row']}: {heading.unit} {row[column]:.3f} {cells[-1]}")
            still += [f"<b>{name}</b>", *(html.strip(_by_word(strip)) for strip in strips)]
    still += [f"<p>{escape(line)}</p>" for line in failures]
    scene = {
        "kind": "report",
        "heading": {"question": title, "answer": heading.answer},
        "columns": [
            "row",
            heading.unit,
            "question" if "asked" in (rows or [{}])[0] else "input",
            "output",
        ],
        "rows": lines,
        "failures": failures,
    }
    return html.page(interactive.draw(scene, html.card("".join(still))), title)


def _strips(row: Cells, column: str, vocabulary: Vocabulary) -> list[Strip]:
    def strip(title: str, tokens: Tokens, values: Any) -> Strip:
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


def _by_word(strip: Strip) -> Strip:
    groups = Grouping.by(strip.tokens, None)
    values = (
        groups.average(strip.values[:, None])[:, 0] if strip.is_rate else groups.add(strip.values)
    )
    return replace(strip, tokens=groups.tokens, values=values)


def export_csv(folder: Folder, shards: int, path: files.PathLike) -> None:
    # With a byte-order mark, Excel reads it as UTF-8.
    with files.atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for index, table in enumerate(map(folder.read, range(shards))):
            if index == 0:
                writer.writerow(map(_cell, table.column_names))
            writer.writerows(map(_cell, row.values()) for row in table.to_pylist())


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return files.as_spreadsheet_text(value)
