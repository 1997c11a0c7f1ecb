"""A finished run's summary, its page of extreme rows, and its CSV export. All are streamed."""

import csv
import heapq
import json
from html import escape
from typing import Any

import torch

from .. import files
from ..text.tokens import Tokens
from ..text.vocabulary import Vocabulary
from ..views import html, text
from ..views.colours import Scale
from ..views.panels import Strip
from .folder import Folder

_SHOWN = 10
# The column that ranks rows, and what its highest and lowest values are called.
_RANKING = {
    "alti": ("top_share", "Most reliant on one token", "Most evenly spread"),
    "alti-logit": ("logit", "Highest logits", "Lowest logits"),
    "alti-plus": ("hallucination", "Likeliest hallucinations", "Most reliant on the source"),
}


def summarise(folder: Folder, shards: int, method: str, vocabulary: Vocabulary) -> dict[str, Any]:
    column, *titles = _RANKING[method]
    rows, failed, total = 0, 0, 0.0
    extremes: list[list[tuple[float, int, dict[str, Any]]]] = [[], []]
    errors: list[dict[str, Any]] = []
    for table in map(folder.read, range(shards)):
        values = [(v, k) for k, v in enumerate(table[column].to_pylist()) if v is not None]
        for kept, sign in zip(extremes, (1, -1), strict=True):
            best = heapq.nlargest(_SHOWN, ((sign * v, -k) for v, k in values))
            kept += [(v, k - rows, table.slice(-k, 1).to_pylist()[0]) for v, k in best]
            kept[:] = heapq.nlargest(_SHOWN, kept, key=lambda entry: entry[:2])
        bad = table.select(["row", "error"]).drop_null()
        errors += bad.slice(0, _SHOWN - len(errors)).to_pylist()
        rows, failed = rows + len(table), failed + len(bad)
        total += sum(v for v, _ in values)

    summary = {
        "rows": rows,
        "failed": failed,
        "ranked_by": column,
        "mean": total / (rows - failed) if rows > failed else None,
        "highest_rows": [row["row"] for *_, row in extremes[0]],
        "lowest_rows": [row["row"] for *_, row in extremes[1]],
        "first_errors": errors,
    }
    body = [f"<h1>{rows:,} rows, {failed:,} failed</h1>"]
    for title, kept in zip(titles, extremes, strict=True):
        body += [f"<h2>{title}</h2>", *(_row(row, column, vocabulary) for *_, row in kept)]
    if errors:
        body.append("<h2>First failures</h2>")
        body += [f"<p>Row {e['row']}: {escape(text.visible(e['error']))}</p>" for e in errors]
    files.write(folder.path / "_report.html", html.page(html.card("".join(body))))
    files.write(folder.path / "_summary.json", json.dumps(summary, indent=2) + "\n")
    return summary


def _row(row: dict[str, Any], column: str, vocabulary: Vocabulary) -> str:
    def strip(tokens: Tokens, values: list[float], scale: Scale | None = None) -> str:
        scores = torch.tensor(values)
        return html.strip(Strip("", tokens, scores, scale or Scale.of(scores, column == "logit")))

    answer = text.visible(f" for '{row['answer_token']}'") if column == "logit" else ""
    parts = [f"<b>Row {row['row']}: {column} {row[column]:.3f}{escape(answer)}</b>"]
    parts.append(strip(vocabulary.tokens(row["token_ids"]), row["scores"]))
    if column == "hallucination":
        said = row["target_tokens"]  # Format 1 has no ids for them.
        target = (
            vocabulary.tokens(row["target_ids"])
            if "target_ids" in row
            else Tokens((-1,) * len(said), said, said, *[(False,) * len(said)] * 2)
        )
        parts.append(strip(target, row["token_hallucination"], Scale(0, 1)))
    return f'<div style="margin-bottom:10px">{"".join(parts)}</div>'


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
    if isinstance(value, str) and (
        value[:1] in ("\t", "\r") or value.lstrip()[:1] in tuple("=+-@")
    ):
        return f"'{value}"  # Or a spreadsheet would run it as a formula.
    return value
