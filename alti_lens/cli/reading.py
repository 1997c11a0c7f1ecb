"""The options of every command that reads a task file."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..tables import Role, roles
from . import options as shared

_COLUMN_HELP = {
    "label": "1 for a hallucination, else 0; in a run it chooses a threshold",
    "phrase": "the whole evidence, in BLiMP's anaphor files (default: target_phrase)",
}


def add(parser: argparse.ArgumentParser, task: Sequence[Role]) -> None:
    """Add `--ROLE-column` for each role, and the options that settle how a file is read."""
    about = "An empty NAME says that no column plays the role."
    add = parser.add_argument_group("reading", about).add_argument
    for name in dict.fromkeys(name for role in task for name in (role.name, *role.also)):
        add(f"--{name}-column", metavar="NAME", help=_COLUMN_HELP.get(name, f"default: {name}"))
    if any(role.name == "answer" for role in task):
        add("--verbatim", action="store_true", help="add or move no space before an answer")
        about = "whether whole numbers in answers are token ids, or digits"
        add("--ids", action=argparse.BooleanOptionalAction, help=about)
    add("--format", help="csv, tsv, json, parquet, xlsx or txt (default: by name)")
    add("--encoding", help="default: UTF-8 or UTF-16, else Windows-1252")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes wrap cells")
    add("--sheet", help="the sheet of an xlsx file")
    add("--key", help="the key of a JSON object that holds the rows")
    add("--header-row", type=shared.count, metavar="N", help="the header's line")


def take(options: argparse.Namespace) -> Any:
    """Remove the reading options from `options`. Return those that are set, as keywords."""
    values = vars(options)
    flags = [name for name in values if name.endswith("_column")]
    columns = {name.removesuffix("_column").replace("_", "-"): values.pop(name) for name in flags}
    arguments = {name: values.pop(name, None) for name in roles.ReadOptions.__annotations__}
    named_columns = {role: name for role, name in columns.items() if name is not None}
    arguments["columns"] = named_columns or None
    return {name: value for name, value in arguments.items() if value is not None}
