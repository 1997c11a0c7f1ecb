"""A finished run's summary, its page of extreme rows, and its CSV export. All are streamed."""

import csv
import heapq
import json
from collections.abc import Iterator
from html import escape
from typing import Any

import pyarrow.parquet as pq
import torch

from .. import files
from ..text.tokens import Tokens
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


def _shards(folder: Folder, count: int) -> Iterator[Any]:
    for index in range(count):
        with pq.ParquetFile(folder.shard(index)) as file:
            yield file.read()


def summarise(folder: Folder, shards: int, method: str) -> dict[str, Any]:
    column, *titles = _RANKING[method]
    rows, failed, total = 0, 0, 0.0
    extremes: list[list[tuple[float, int, dict[str, Any]]]] = [[], []]
    errors: list[dict[str, Any]] = []
    for table in _shards(folder, shards):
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
        body += [f"<h2>{title}</h2>", *(_row(row, column) for *_, row in kept)]
    if errors:
        body.append("<h2>First failures</h2>")
        body += [f"<p>Row {e['row']}: {escape(text.visible(e['error']))}</p>" for e in errors]
    files.write(folder.path / "_report.html", html.page(html.card("".join(body))))
    files.write(folder.path / "_summary.json", json.dumps(summary, indent=2) + "\n")
    return summary


def _row(row: dict[str, Any], column: str) -> str:
    def strip(strings: list[str], values: list[float], scale: Scale | None = None) -> str:
        # Word pieces carry no spaces of their own.
        spaced = any(s.startswith(" ") for s in strings)
        pieces = tuple(s if spaced else f"{s} " for s in strings)
        tokens = Tokens((-1,) * len(strings), pieces, pieces, *[(False,) * len(strings)] * 2)
        scores = torch.tensor(values)
        return html.strip(Strip("", tokens, scores, scale or Scale.of(scores, column == "logit")))

    answer = f" for {row['answer_token']!r}" if column == "logit" else ""
    parts = [f"<b>Row {row['row']}: {column} {row[column]:.3f}{escape(answer)}</b>"]
    parts.append(strip(row["str_tokens"], row["scores"]))
    if column == "hallucination":
        parts.append(strip(row["target_tokens"], row["token_hallucination"], Scale(0, 1)))
    return f'<div style="margin-bottom:10px">{"".join(parts)}</div>'


def export_csv(folder: Folder, shards: int, path: files.PathLike) -> None:
    # With a byte-order mark, Excel reads it as UTF-8.
    with files.atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for index, table in enumerate(_shards(folder, shards)):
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
