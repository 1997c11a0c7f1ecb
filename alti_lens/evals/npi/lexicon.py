"""Read the generator's words from lexicon.txt, with their forms and their semantic classes."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    part: str  # noun, verb or adjective
    # For a noun, its class. For a verb or an adjective, the classes of the nouns that it takes.
    classes: tuple[str, ...]
    form: str
    # A noun's plural, or an adjective's superlative if that is one word.
    other: str | None


@cache
def entries() -> tuple[Entry, ...]:
    """Return all words. A heading in the file gives the part of speech and the classes."""
    listed, heading = [], [""]
    for line in Path(__file__).with_name("lexicon.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            heading = line.strip("[]").split()
        elif not line.startswith("#"):
            for word in line.split():
                form, _, other = word.partition("/")
                if not other and heading[0] == "noun":
                    other = _plural(form)
                listed.append(Entry(heading[0], tuple(heading[1:]), form, other or None))
    return tuple(listed)


@cache
def select(part: str, kind: str | None = None) -> list[Entry]:
    """Return the words of one part of speech, or only those of the class `kind`."""
    return [e for e in entries() if e.part == part and (kind is None or kind in e.classes)]


def _plural(noun: str) -> str:
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{noun}es"
    return f"{noun}s"
