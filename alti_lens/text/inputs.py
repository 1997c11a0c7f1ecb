"""Whatever a user gives as input, as checked rows of ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import AltiError, warn
from ..host.adapters.base import Host, Padded
from .vocabulary import Chat, Vocabulary

One = str | tuple[str, str] | Chat | Sequence[int] | Tensor
Input = One | Sequence[One]


@dataclass(frozen=True)
class Row:
    ids: list[int]
    types: list[int] | None = None
    # Masked tokens inside the row. They keep their places in the run, and leave the result.
    hidden: frozenset[int] = frozenset()
    # The padding that the user put before and after it.
    margins: tuple[int, int] = (0, 0)

    @property
    def shown(self) -> list[int]:
        return [id for k, id in enumerate(self.ids) if k not in self.hidden]


def plain(value: Any) -> Any:
    """Tensors, arrays and series as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(plain(k)) is int for k in value)


def split(host: Host, input: Any, what: str = "input") -> tuple[list[Any], bool]:
    """The items of a batch, and whether `input` was a single item instead."""
    input = plain(input)
    if isinstance(input, str) or (input and (is_ids(input) or _is_chat(input))):
        return [input], True
    if host.kind == "encoder" and _is_pair(input):
        return [input], True
    if isinstance(input, Mapping):
        raise AltiError(
            f"The {what} is a mapping. For a tokenizer's output, give its ids and "
            "attention_mask=; for a chat, give a list of messages."
        )
    if not isinstance(input, Sequence) or isinstance(input, bytes):
        raise _wrong_type(input, f"The {what}")
    if not input:
        raise AltiError(f"The {what} is empty. Give some text or token ids.")
    return [plain(item) for item in input], False


def encode(
    vocabulary: Vocabulary,
    input: Input,
    prepend_bos: bool | None = None,
    attention_mask: Any = None,
    token_type_ids: Any = None,
    what: str = "input",
) -> tuple[list[Row], bool]:
    host = vocabulary.host
    items, single = split(host, input, what)
    if prepend_bos is not None and host.kind != "decoder":
        raise AltiError(
            "prepend_bos is for decoder-only models. This one gets its tokenizer's special "
            "tokens; give ids to choose others."
        )
    masks = _per_token("attention_mask", attention_mask, len(items))
    types = _per_token("token_type_ids", token_type_ids, len(items))
    rows = []
    for k, item in enumerate(items):
        name = f"The {what}" if single else f"Row {k} of the {what}"
        row = _encode(vocabulary, item, prepend_bos, name)
        if types[k] is not None:
            row = replace(row, types=_fitted("token_type_ids", types[k], row, name))
        if masks[k] is not None:
            row = _masked(row, _fitted("attention_mask", masks[k], row, name), name)
        check(host, row.ids, name)
        rows.append(_with_usable_types(host, row))
    if attention_mask is None and hasattr(input, "shape") and len(rows) > 1:
        warn_of_padding(vocabulary, [row.ids for row in rows], "attention_mask")
    if prepend_bos and any(row.ids[0] != vocabulary.first_id for row in rows) and is_ids(items[0]):
        warn(
            "Ids are used as given, so prepend_bos=True added nothing. Put the BOS id in yourself."
        )
    return rows, single


def check(host: Host, ids: Sequence[int], name: str) -> None:
    if not ids:
        raise AltiError(f"{name} is empty. Give some text or token ids.")
    if host.n_ctx is not None and len(ids) > host.n_ctx:
        raise AltiError(
            f"{name} has {len(ids)} tokens, more than the model's context of {host.n_ctx}. "
            "Nothing is truncated for you: shorten it."
        )
    if (low := min(ids)) < 0 or max(ids) >= host.d_vocab:
        raise AltiError(
            f"{name} holds the id {low if low < 0 else max(ids)}, outside the vocabulary (0 to "
            f"{host.d_vocab - 1}). Use ids from this model's tokenizer, without -100 for padding."
        )


def check_text(text: str, name: str) -> None:
    if not text:
        raise AltiError(f"{name} is empty. Give some text or token ids.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AltiError(
            f"{name} is not valid Unicode at character {error.start}. Save it as UTF-8."
        ) from None


def pad(rows: Sequence[Row], *, as_given: bool = False, left: bool = False) -> Padded:
    """Pad on the right, which changes no real position; or lay the rows out as a cache has them."""
    margins = [row.margins if as_given else (0, 0) for row in rows]
    width = max(len(row.ids) + sum(margin) for row, margin in zip(rows, margins, strict=True))

    def table(values: Sequence[Sequence[int]]) -> Tensor:
        starts = (width - len(v) if left else m[0] for v, m in zip(values, margins, strict=True))
        lines = ([0] * start + list(v) for v, start in zip(values, starts, strict=True))
        return torch.tensor([line + [0] * (width - len(line)) for line in lines], device="cpu")

    mask = table([[k not in row.hidden for k in range(len(row.ids))] for row in rows]).bool()
    types = None
    if any(row.types for row in rows):
        types = table([row.types or [0] * len(row.ids) for row in rows])
    return Padded(table([row.ids for row in rows]), mask, types)


def _encode(vocabulary: Vocabulary, item: Any, prepend_bos: bool | None, name: str) -> Row:
    kind = vocabulary.host.kind
    if is_ids(item):
        return Row([plain(id) for id in item])
    if _is_chat(item):
        return Row(vocabulary.chat(item))
    if not isinstance(item, str) and not (kind == "encoder" and _is_pair(item)):
        raise _wrong_type(item, name)
    texts = [item] if isinstance(item, str) else item
    for text in texts:
        check_text(text if kind == "decoder" else text.strip(), name)
    if kind == "decoder":
        return Row(vocabulary.prompt(item, prepend_bos))
    ids, types = vocabulary.sentence(texts[0], texts[1] if len(texts) > 1 else None)
    return Row(ids, types if _segments(vocabulary.host) > 1 else None)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(s, str) for s in item)


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(m, Mapping) for m in item)


def _wrong_type(item: Any, name: str) -> AltiError:
    found = type(item).__name__
    if isinstance(item, list | tuple) and item:
        found += f" of {type(item[0]).__name__}"
    return AltiError(
        f"{name} must be text, whole-number token ids, or a list of those, not {found}."
    )


def _per_token(name: str, value: Any, rows: int) -> list[Any]:
    if value is None:
        return [None] * rows
    table = plain(value)
    if isinstance(table, list | tuple) and table:
        table = [plain(line) for line in table]
        table = table if isinstance(table[0], list | tuple) else [table]
        if len(table) == rows:
            return table
    raise AltiError(f"{name} must have one row for each of the input's {rows}.")


def _fitted(argument: str, values: Sequence[Any], row: Row, name: str) -> list[int]:
    if len(values) != len(row.ids):
        raise AltiError(
            f"{name} has {len(row.ids)} tokens, but its {argument} has {len(values)}. Give ids "
            "of the same shape."
        )
    if not all(isinstance(v, int | float) and v == int(v) for v in values):
        raise AltiError(f"{argument} must hold one whole number for each token.")
    return [int(v) for v in values]


def _masked(row: Row, mask: list[int], name: str) -> Row:
    if not set(mask) <= {0, 1}:
        raise AltiError("attention_mask must hold 1 for a token and 0 for padding.")
    if 1 not in mask:
        raise AltiError(f"{name} is empty: its attention_mask is all zero.")
    before, after = mask.index(1), mask[::-1].index(1)
    kept = slice(before, len(mask) - after)
    hidden = frozenset(k for k, shown in enumerate(mask[kept]) if not shown)
    return Row(row.ids[kept], row.types and row.types[kept], hidden, (before, after))


def _segments(host: Host) -> int:
    is_hooked_bert = (host.flavour, host.kind) == ("hooked", "encoder")
    return int(host.setting("type_vocab_size", 2 if is_hooked_bert else 1))


def _with_usable_types(host: Host, row: Row) -> Row:
    if not row.types or not any(row.types):
        return replace(row, types=None)
    count = _segments(host)
    if min(row.types) < 0 or max(row.types) >= count:
        raise AltiError(
            f"This model has {count} segment type(s), so token_type_ids must be below {count}. "
            "Leave them out."
        )
    return row


def warn_of_padding(vocabulary: Vocabulary, rows: list[list[int]], mask: str) -> None:
    if vocabulary.optional is None:
        return
    pad_id = vocabulary.special_id("pad")
    # Where padding doubles as the BOS, one of it at the start is no padding.
    start = [pad_id] * (2 if pad_id == vocabulary.first_id else 1)
    if any(ids[-1:] == [pad_id] or ids[: len(start)] == start for ids in rows):
        warn(
            f"These ids look padded, but there is no {mask}, so the padding is explained as "
            f"text. Pass {mask}=, or give a list of strings."
        )
