"""`alti-lens run`: attribute every row of a data set, into a folder of Parquet files."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..tables import roles
from . import options as shared
from . import reading

# The options that `al.run` takes under the same names.
_PASSED_ON = (
    "method",
    "matrices",
    "target_language",
    "max_new_tokens",
    "csv",
    "shard_rows",
    "batch_tokens",
    "source_language",
    "chat_options",
    "sources",
    "prefix",
    "embedder",
    "threshold",
    "paper",
)


def register(commands: shared.Commands) -> None:
    """Add the command `run` and its options."""
    parser = commands.add_parser(
        "run",
        help="attribute a data set",
        description="Attribute every row of a file, into Parquet. The columns are text with "
        "optional answer and incorrect, or source and target; a chat is messages. "
        "For --method cite they are question, context and answer, or messages. "
        "The same command resumes a run. "
        "For many workers: torchrun --nproc-per-node N -m alti_lens run ...",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the rows; - reads standard input")
    parser.add_argument(
        "targets", type=Path, nargs="?", metavar="TARGETS", help="a parallel text file"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the table")
    parser.add_argument("--csv", metavar="FILE", help="also export the finished table")
    parser.add_argument("--matrices", action="store_true", help="store matrices, not only scores")
    shared.add_method(parser, with_cite=True)
    shared.add_sources(parser)
    parser.add_argument("--shard-rows", type=shared.count, metavar="N", help="default: 512")
    parser.add_argument(
        "--batch-tokens", type=shared.count, metavar="N", help="default: what suits the device"
    )

    reading.add(parser, (*roles.RUN, *roles.CITE))
    add = parser.add_argument_group("screening translations").add_argument
    add("--prefix", metavar="TEXT", help="an instruction to put before each source")
    add("--embedder", metavar="MODEL", help="such as sentence-transformers/LaBSE")
    add("--threshold", type=float, metavar="X", help="flag the rows from this score up")
    shared.add_model(parser, "gpt2, or for cite a small chat model")
    parser.set_defaults(run=run, model=None)


def run(options: argparse.Namespace) -> None:
    """Attribute this worker's rows, and report on the run if it has finished."""
    import torch

    from ..runs import runner
    from ..runs.workers import Worker

    local_rank = Worker.from_environment().local_rank
    if options.device is None and local_rank is not None and torch.cuda.is_available():
        options.device = f"cuda:{local_rank % torch.cuda.device_count()}"
    if not options.model:
        options.model = shared.CHAT_MODEL if options.method == "cite" else "gpt2"
    data = (options.file, options.targets) if options.targets else options.file
    summary = runner.run(
        lambda: shared.load(options),
        data,
        options.out,
        prepend_bos=options.bos,
        **reading.take(options),
        **{name: getattr(options, name) for name in _PASSED_ON},
    )
    if summary.failed is None:
        print(
            f"This worker is done. The last one to finish reports on {summary.out}.",
            file=sys.stderr,
        )
    else:
        _print_worst(json.loads((summary.out / "_summary.json").read_text("utf-8")))
        hint = " (see the column `error`)" if summary.failed else ""
        print(
            f"{summary.rows:,} row(s) in {summary.out}, {summary.failed:,} failed{hint}. "
            f"The extreme rows are in {summary.out / '_report.html'}"
        )


def _print_worst(summary: dict[str, Any]) -> None:
    """Print the worst translations of a screening run, and how many rows were flagged."""
    for row in summary.get("worst", ()):
        print(f"Row {row['row']}: {summary['ranked_by']} {row['score']:.3f}")
        print(f"  source: {row['source']}\n  target: {row['target']}")
        if row["unused"]:
            print(f"  unused: {' '.join(row['unused'])}")
        print()
    if "threshold" in summary:
        print(f"{summary['flagged']:,} row(s) flagged, from {summary['threshold']:.4f} up.")
    rates = [
        f"{name} {summary[name]:.2f}"
        for name in ("recall", "precision")
        if summary.get(name) is not None
    ]
    if rates:
        print(f"On the {summary['labelled']:,} labelled rows: {', '.join(rates)}.")
