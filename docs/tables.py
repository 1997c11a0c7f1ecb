"""Write the tables of docs/models.md that come from the registry: `python docs/tables.py`."""

import re
from pathlib import Path

from alti_lens.methods import registry

PAGE = Path(__file__).with_name("models.md")
KINDS = ("decoder", "decoder with mixers", "encoder", "encoder-decoder")
FUNCTION_OF_UNIT = {
    "tokens": "attribute",
    "heads": "compare",
    "edges": "circuit",
    "sources": "cite",
}


def takes(entry, kind):
    """Tell whether a function or a method of the registry takes this kind of model."""
    if kind == "decoder with mixers":
        return "decoder" in entry.kinds and entry.takes_mixers
    return kind in entry.kinds


def table(header, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def functions():
    rows = [
        [f"`al.{name}`", *("yes" if takes(entry, kind) else "" for kind in KINDS)]
        for name, entry in registry.FUNCTIONS.items()
    ]
    return table(["function", *KINDS], rows)


def methods():
    rows = []
    for method in registry.METHODS:
        names = [name for unit, name in FUNCTION_OF_UNIT.items() if method.scores(unit)]
        entries = [registry.FUNCTIONS[name] for name in names]
        kinds = [
            kind
            for kind in KINDS
            if takes(method, kind) and any(takes(entry, kind) for entry in entries)
        ]
        functions = ", ".join(f"`{name}`" for name in names)
        rows.append([f"`{method.name}`", functions, *("yes" if k in kinds else "" for k in KINDS)])
    return table(["method", "functions", *KINDS], rows)


def updated(text):
    """Return the page with each marked table written anew."""
    for make in (functions, methods):
        mark = f"<!-- docs/tables.py writes the {make.__name__}. -->\n\n"
        text = re.sub(rf"{re.escape(mark)}(\|.*\n)+", f"{mark}{make()}\n", text)
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
