"""Interpret a task file's cells as text, token ids, lists of answers, chats and images."""

import ast
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import AltiError, warn
from ..text import inputs
from ..text.vocabulary import Vocabulary
from .layout import ROW_LIMIT, FileLayout, Record, is_blank

# A text or a token id, or a set of them, which stands for their mean.
Answer = str | int | set[str | int] | None
ANSWERS = ("answer", "incorrect")
_PROMPTS = ("text", "clean", "corrupted")
_MAX_DEPTH = 32  # How deeply a cell's lists and dicts may be nested.
# One item of a printed list: a quoted string or a whole number.
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\d++"""
# A column's name that says that it holds token ids, such as `answer_id` or `correctIdx`.
_ID_COLUMN = re.compile(r"(?i:(^|[\W_]|token)(ids?|idx))$|[a-z](Ids?|IDs?|Idx)$")
# Tokenizers keep their lowest ids for markers and single characters, which are rarely answers.
_LOWEST_WORD_ID = 100
# Invisible differences that change a text's tokens, each with the function that finds it.
_ODDITIES: dict[str, Callable[[str], object]] = {
    "a non-breaking space": re.compile("\xa0").search,
    "a tab at its end": re.compile(r"\t\Z").search,
    "an accent apart from its letter": lambda text: not unicodedata.is_normalized("NFC", text),
}


def warn_of_oddities(records: Iterable[Record]) -> Iterator[Record]:
    """Yield the rows, and warn once of each invisible character that changes a prompt's tokens."""
    pending = dict(_ODDITIES)
    for record in records:
        cells = (record.values.get(role) for role in _PROMPTS)
        texts = [cell for cell in cells if isinstance(cell, str)]
        present = [oddity for oddity, is_in in pending.items() if any(map(is_in, texts))]
        for oddity in present:
            del pending[oddity]
            warn(
                f"{record.where}: the text has {oddity}, as later rows may. It is kept, and may "
                "change the tokens. Remove it if you did not mean it."
            )
        yield record


def checked(record: Record, roles: Sequence[str]) -> Record:
    """Return the row with text or None in each role's cell. Refuse a cell that cannot be text.

    A chat, a list or an integer is written as JSON, and `forms` records which of them it was.
    """
    values, forms = dict(record.values), {}
    for name, value in values.items():
        if isinstance(value, list | dict) and _depth(value) > _MAX_DEPTH:
            raise AltiError(
                f"{record.where}: {name} is nested more than {_MAX_DEPTH} deep. Flatten it."
            )
    for role in values.keys() & roles:
        value = inputs.plain(values[role])
        if role == "label":
            value = None if is_blank(value) else str(int(record.flag(role)))
        elif role in _PROMPTS and _messages(value):
            value = json.dumps(_messages(value), ensure_ascii=False, default=str)
            forms[role] = "chat"
        elif role == "context" and _passages(value) is not None:
            value = json.dumps(_passages(value), ensure_ascii=False)
            forms[role] = "passages"
        elif role in ANSWERS and isinstance(value, set | frozenset | list):
            items = sorted(map(inputs.plain, value), key=str)
            if items:
                value = json.dumps(items, default=str)
                forms[role] = "set"
            else:
                value = None
                forms[role] = "blank"
        elif type(value) is int:
            value = str(value)
            forms[role] = "integer"
        elif not value and isinstance(value, str | None):
            forms[role] = "blank"
        if value is not None and not isinstance(value, str):
            raise AltiError(
                f"{record.where}: the {role} is the {type(value).__name__} {str(value)[:40]}, and "
                "what was typed is lost. Store the column as text."
            )
        if len(value or "") > ROW_LIMIT:
            raise AltiError(
                f"{record.where}: the {role} has more than {ROW_LIMIT:,} characters, the limit "
                "for a row. Split or remove it."
            )
        if value and not value.isascii() and value != value.encode(errors="replace").decode():
            raise AltiError(f"{record.where}: the {role} is not valid Unicode. Mend or remove it.")
        values[role] = value or None
    return replace(record, values=values, forms=forms)


def chat(record: Record, role: str = "text") -> list[dict[str, Any]]:
    """Return the messages in a cell, or none if it holds plain text."""
    if record.forms.get(role) != "chat":
        return []
    return json.loads(record.values[role])


def image(cell: str | None, beside: Path | None) -> str:
    """Return the path of a row's image, which is beside the input file or in the working folder."""
    if not cell:
        raise AltiError("The image is blank. Give an image's path.")
    paths = [Path(folder, os.path.expanduser(cell.strip())) for folder in (beside or ".", ".")]
    found = {os.path.realpath(path) for path in paths if os.path.isfile(path)}
    if len(found) > 1:
        raise AltiError(f"{cell} could be {' or '.join(sorted(found))}. Give its whole path.")
    if not found:
        return cell  # Whoever opens the image reports that it is missing.
    return found.pop()


@dataclass(frozen=True)
class Reader:
    """Turns the cells of checked rows into a prompt and its answers, for one model."""

    vocabulary: Vocabulary
    verbatim: bool = False
    id_roles: Sequence[str] = ()  # The roles whose columns hold token ids.
    ids: bool | None = None  # Whether the user said that whole numbers are token ids.

    @classmethod
    def of(
        cls, vocabulary: Vocabulary, layout: FileLayout, records: Sequence[Record], has_tokens: bool
    ) -> "Reader":
        """Return a reader for these rows. Refuse if a column could hold token ids or digits."""
        id_roles = []
        must_check_numbers = has_tokens and layout.ids is None and not layout.verbatim
        for role in ANSWERS:
            column = layout.found.taken.get(role)
            if column is None:
                continue
            if layout.ids or (layout.ids is None and _ID_COLUMN.search(column)):
                id_roles.append(role)
            elif must_check_numbers and _may_be_either(vocabulary, layout, records, role):
                raise AltiError(
                    f"The column {column!r} holds whole numbers, which could be digits or token "
                    "ids. Give --ids for ids, or --no-ids for digits (in Python, True or False "
                    "for `ids`)."
                )
        return cls(vocabulary, layout.verbatim, id_roles, layout.ids)

    def prompt(self, text: str, answers: Sequence[Answer] = ()) -> str:
        """Return a prompt without the space at its end, which belongs to the next word."""
        if self.verbatim or not text.endswith(" "):
            return text
        # A token id cannot take the space, so the prompt keeps it unless the token has its own.
        ids = [item for answer in answers for item in _items(answer) if isinstance(item, int)]
        known = [id for id in ids if 0 <= id < self.vocabulary.conventions.d_vocab]
        if self._answer_continues_prompt and any(
            self.vocabulary.string(id)[:1] != " " for id in known
        ):
            return text
        is_indentation = text.rstrip(" ").endswith("\n")
        if is_indentation:
            return text[:-1]
        return text.rstrip(" ")

    def spaced(self, cell: str | None, text: str) -> str | None:
        """Return a cell as it follows `text`, whose trailing space it takes over.

        A word also gets back the leading space that a spreadsheet loses, unless its script is a
        wide one such as Chinese, which puts no spaces between words.
        """
        if cell is None or self.verbatim or not cell.strip():
            return cell
        word = cell.strip()
        if not self._answer_continues_prompt:
            return word
        if text.endswith(" "):
            return f" {word}"
        if word[0].isalnum() and unicodedata.east_asian_width(word[0]) != "W":
            if text[-1:].isspace():
                return word
            return f" {word}"
        return cell.rstrip()

    def answers(self, record: Record, text: str) -> tuple[Answer, Answer]:
        """Return a row's answer and incorrect answer after `text`. A blank one is refused."""
        return self._answer(record, "answer", text), self._answer(record, "incorrect", text)

    @property
    def _answer_continues_prompt(self) -> bool:
        """Whether the model's answer follows its prompt in one text."""
        return self.vocabulary.kind == "decoder" and not self.vocabulary.conventions.reads_pairs

    def _answer(self, record: Record, role: str, text: str) -> Answer:
        """Return the answer in one role's cell, or None if the row has no such column."""
        cell, form = record.values.get(role), record.forms.get(role)
        if form == "blank" or (cell and not cell.strip(" ") and not self.verbatim):
            name = "answer" if role == "answer" else "incorrect answer"
            raise AltiError(f"The {name} is blank. Fill it in, or remove the column.")
        if cell is None:
            return None
        listed = _as_list(cell)
        if not listed:
            item = int(cell) if form == "integer" else cell
            return self._item(item, role, text)
        items = {self._item(item, role, text) for item in listed}
        first = next(iter(items))
        if len(items) == 1 and isinstance(first, str) and self._answer_continues_prompt:
            # A set holds single tokens, but a list of one may hold a longer answer.
            n_tokens = len(self.vocabulary.token_after(text, first))
            if n_tokens > 1:
                return first
        return items

    def _item(self, item: object, role: str, text: str) -> str | int:
        """Return one answer as a token id, or as text with the space that it needs."""
        if type(item) not in (str, int):
            raise AltiError(f"The {role} holds {item!r}. Give texts or token ids.")
        if role in self.id_roles:
            # pandas writes 389.0 in a column that has a blank.
            if not re.fullmatch(r"\s*\d{1,18}(\.0)?\s*", str(item)):
                raise AltiError(f"The {role} {item!r} is no token id. For text, give --no-ids.")
            return int(str(item).strip().removesuffix(".0"))
        if isinstance(item, int) and self.ids is None:
            return item
        return self.spaced(str(item), text) or ""


def _may_be_either(
    vocabulary: Vocabulary, layout: FileLayout, records: Sequence[Record], role: str
) -> bool:
    """Tell whether a column's whole numbers make sense both as digits and as token ids."""
    filled = [row for row in records if not is_blank(row.values.get(role))]
    integers = {row.values[role] for row in filled if row.forms.get(role) == "integer"}
    if integers:
        return all(len(vocabulary.token_after("a", f" {n}")) == 1 for n in integers)
    # Where cells have types, a string is text. But JSON's 389.0 was a number.
    pattern = r"(0|[1-9]\d{0,8})(\.0)?"
    if layout.found.has_types:
        pattern = r"[1-9]\d{0,8}\.0"
    cells = [row.values[role].strip() for row in filled]
    numbers = [float(cell) for cell in cells if re.fullmatch(pattern, cell)]
    # A stray "n/a" must not turn a column of ids into text.
    if 2 * len(numbers) <= len(cells):
        return False
    return _LOWEST_WORD_ID <= max(numbers) < vocabulary.conventions.d_vocab


def _items(answer: Answer) -> set[str | int | None]:
    return {*answer} if isinstance(answer, set) else {answer}


def _messages(cell: object) -> list[dict[str, Any]]:
    """Return the messages of a chat, which a CSV holds as JSON. Any other cell has none."""
    messages = _as_list(cell) or []
    if not inputs.is_chat(messages):
        return []
    if isinstance(cell, str) and not all("role" in message for message in messages):
        return []
    return [{k: v for k, v in message.items() if v is not None} for message in messages]


def _passages(cell: object) -> list[str] | None:
    """Return the strings of a cell that is a list of strings, or else None."""
    items = _as_list(cell)
    if items is None or not all(isinstance(item, str) for item in items):
        return None
    return items


def _as_list(cell: object) -> list[Any] | None:
    """Return the items of a cell that is a list, or else None.

    A CSV holds a list as JSON, or in the way that pandas prints a list or an array.
    """
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        # An array has no commas, so Python would join its strings into one.
        if re.fullmatch(rf"\s*\[\s*(?:(?:{_ITEM})\s*,?\s*)*+\]\s*", cell):
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(item) for item in re.findall(_ITEM, cell)]
    if isinstance(cell, list | tuple):
        return list(cell)
    return None


def _depth(value: object) -> int:
    """Return how deeply lists and dicts are nested in a value, without recursion."""
    depth = 0
    level = [value]
    while any(isinstance(item, list | dict) for item in level):
        depth += 1
        below: list[object] = []
        for item in level:
            if isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list):
                below.extend(item)
        level = below
    return depth
