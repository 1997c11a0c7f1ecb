"""Whatever a user gives as input, as checked rows of ids."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..errors import AltiError, warn
from .positions import Row
from .vocabulary import Chat, Vocabulary

One = str | tuple[str, str] | Chat | Sequence[int] | Tensor
Input = One | Sequence[One]


def plain(value: Any) -> Any:
    """Tensors, arrays and series as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(plain(k)) is int for k in value)


def split(vocabulary: Vocabulary, input: Any, what: str = "input") -> tuple[list[Any], bool]:
    """The items of a batch, and whether `input` was a single item instead."""
    input = plain(input)
    if isinstance(input, str) or (input and (is_ids(input) or is_chat(input))):
        return [input], True
    if vocabulary.conventions.reads_pairs and _is_pair(input):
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
    items, single = split(vocabulary, input, what)
    if prepend_bos is not None and vocabulary.kind != "decoder":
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
            row = _masked(row, _fitted("attention_mask", _binary(masks[k]), row, name), name)
        check(vocabulary, row.ids, name)
        rows.append(_with_usable_types(vocabulary, row))
    if attention_mask is None:
        given = [row.ids for row, item in zip(rows, items, strict=True) if is_ids(item)]
        warn_of_padding(vocabulary, given, "attention_mask")
    if prepend_bos and any(row.ids[0] != vocabulary.first_id for row in rows) and is_ids(items[0]):
        warn(
            "Ids are used as given, so prepend_bos=True added nothing. Put the BOS id in yourself."
        )
    return rows, single


def one(vocabulary: Vocabulary, item: One, prepend_bos: bool | None = None) -> Row:
    return encode(vocabulary, item, prepend_bos, what="text")[0][0]


def check(vocabulary: Vocabulary, ids: Sequence[int], name: str) -> None:
    if not ids:
        raise AltiError(f"{name} is empty. Give some text or token ids.")
    n_ctx, d_vocab = vocabulary.conventions.n_ctx, vocabulary.conventions.d_vocab
    if n_ctx is not None and len(ids) > n_ctx:
        raise AltiError(
            f"{name} has {len(ids)} tokens, more than the model's context of {n_ctx}. "
            "Nothing is truncated for you: shorten it."
        )
    if (low := min(ids)) < 0 or max(ids) >= d_vocab:
        raise AltiError(
            f"{name} holds the id {low if low < 0 else max(ids)}, outside the vocabulary (0 to "
            f"{d_vocab - 1}). Use ids from this model's tokenizer, without -100 for padding."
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


def _encode(vocabulary: Vocabulary, item: Any, prepend_bos: bool | None, name: str) -> Row:
    kind = vocabulary.kind
    if is_ids(item):
        return Row([plain(id) for id in item])
    if is_chat(item):
        prompt, reply = vocabulary.chat(item)
        return Row(prompt + reply, reply=len(reply))
    if not isinstance(item, str) and not (vocabulary.conventions.reads_pairs and _is_pair(item)):
        raise _wrong_type(item, name)
    texts = [item] if isinstance(item, str) else item
    for text in texts:
        check_text(text if kind == "decoder" else text.strip(), name)
    if kind == "decoder" and isinstance(item, str):
        return Row(vocabulary.prompt(item, prepend_bos))
    ids, types = vocabulary.sentence(texts[0], texts[1] if len(texts) > 1 else None)
    mask = getattr(vocabulary.tokenizer, "mask_token", None)
    before_masks = tuple(part for text in texts if mask for part in text.split(mask)[:-1])
    apart = texts if vocabulary.conventions.embeds and len(texts) > 1 else ()
    halves = tuple(one(vocabulary, text) for text in apart)
    types = types if vocabulary.conventions.segments > 1 else None
    return Row(ids, types, before_masks=before_masks, halves=halves)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(s, str) for s in item)


def is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(m, Mapping) for m in item)


def _wrong_type(item: Any, name: str) -> AltiError:
    kind = type(item).__name__
    if isinstance(item, list | tuple) and item:
        kind += f" of {type(item[0]).__name__}"
    return AltiError(
        f"{name} must be text, whole-number token ids, or a list of those, not {kind}."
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
    if not all(isinstance(v, int | float) and v % 1 == 0 for v in values):
        raise AltiError(f"{argument} must hold one whole number for each token.")
    return [int(v) for v in values]


def _binary(mask: Sequence[Any]) -> Sequence[Any]:
    """An additive mask is 0 for a token, and very negative for padding."""
    numbers = all(isinstance(v, int | float) and (v == 0 or v <= -1e4) for v in mask)
    return [v == 0 for v in mask] if numbers and any(mask) else mask


def _masked(row: Row, mask: list[int], name: str) -> Row:
    if not set(mask) <= {0, 1}:
        raise AltiError("attention_mask must hold 1 for a token and 0 for padding.")
    if 1 not in mask:
        raise AltiError(f"{name} is empty: its attention_mask is all zero.")
    before, after = mask.index(1), mask[::-1].index(1)
    kept = slice(before, len(mask) - after)
    hidden = frozenset(k for k, shown in enumerate(mask[kept]) if not shown)
    types = row.types and row.types[kept]
    return replace(row, ids=row.ids[kept], types=types, hidden=hidden, margins=(before, after))


def _with_usable_types(vocabulary: Vocabulary, row: Row) -> Row:
    if not row.types or not any(row.types):
        return replace(row, types=None)
    count = vocabulary.conventions.segments
    if min(row.types) < 0 or max(row.types) >= count:
        raise AltiError(
            f"This model has {count} segment type(s), so token_type_ids must be below {count}. "
            "Leave them out."
        )
    return row


def warn_of_padding(
    vocabulary: Vocabulary, rows: list[list[int]], mask: str, may_end: bool = False
) -> None:
    """`may_end` is for a target, whose last token may well be the end token."""
    pad, eos = vocabulary.special_id("pad"), vocabulary.special_id("eos")
    # Where a tokenizer has no padding token, people pad with its end token, or with zeros.
    fillers = {pad} if pad is not None or vocabulary.kind != "decoder" else {eos}
    rectangular = len(rows) > 1 and len({*map(len, rows)}) == 1
    fillers |= {0} if rectangular and not all(0 in (ids[0], ids[-1]) for ids in rows) else set()

    def padded(ids: list[int], filler: Any) -> bool:
        is_bos = filler == vocabulary.first_id and (
            not rectangular or all(r[0] == filler for r in rows)
        )
        start, end = [filler] * (1 + is_bos), [filler] * (1 + (may_end and filler == eos))
        return len(ids) > 1 and (
            ids[-len(end) :] == end or (ids[: len(start)] == start and not may_end)
        )

    if any(padded(ids, filler) for ids in rows for filler in fillers):
        warn(
            f"These ids look padded, but there is no {mask}, so the padding is explained as "
            f"text. Pass {mask}= (all ones, if it is text), or give a list of strings."
        )


def labels(str_tokens: Any, rows: int) -> list[list[str]]:
    """`str_tokens=`, for each row."""
    table = [plain(line) for line in plain(str_tokens)]
    table = table if table and isinstance(table[0], list | tuple) else [table] * rows
    if len(table) != rows or isinstance(str_tokens, str):
        raise AltiError(
            f"str_tokens must be a label for each token, or such a list for each of {rows} rows."
        )
    return [list(map(str, line)) for line in table]
