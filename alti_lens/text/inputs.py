"""Whatever a user gives as input, as checked rows of ids."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import length_hint
from typing import Any

from torch import Tensor

from ..errors import AltiError
from . import chats, padding
from .chats import Chat
from .positions import Row
from .vocabulary import Vocabulary

One = str | tuple[str, str] | Chat | Mapping[str, Any] | Sequence[int] | Tensor
Input = One | Sequence[One]


_READ = ("input_ids", "attention_mask", "token_type_ids")
_UNREAD = ("offset_mapping", "special_tokens_mask", "length", "assistant_masks", "labels")
_IMAGE_MARKS = "mm_token_type_ids"  # They are all zero where a processor was given no picture.
_MEDIA = re.compile(
    "(image|img|picture|photo|video|audio|attachment|file)s?"
    "(_?(url|path|file|name|data|bytes|base64|b64|list)s?)?",
    re.IGNORECASE,
)


def plain(value: Any) -> Any:
    """Turn tensors, arrays and series into Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(plain(k)) is int for k in value)


def split(vocabulary: Vocabulary, input: Any, what: str = "input") -> tuple[list[Any], bool]:
    """Give the items of a batch, and whether `input` was a single item instead."""
    input = plain(input)
    if isinstance(input, str) or (input and (is_ids(input) or is_chat(input))):
        return [input], True
    if vocabulary.conventions.reads_pairs and _is_pair(input):
        return [input], True
    if has_pixels(input):
        return [input], True
    if is_encoding(input):
        return _rows_of(input)
    if isinstance(input, Mapping):
        raise AltiError(f"The {what} is a mapping without input_ids. For a chat, give a list.")
    if not isinstance(input, Sequence) or isinstance(input, bytes):
        raise _wrong_type(input, f"The {what}")
    if not input:
        raise AltiError(f"The {what} is empty. Give some text or token ids.")
    _refuse_str_tokens(vocabulary, input, what)
    each = (_rows_of(item)[0] if _is_tokenised(item) else [plain(item)] for item in input)
    return [item for items in each for item in items], False


def is_encoding(value: Any) -> bool:
    """Tell whether this is what a tokenizer, a chat template or a processor returns."""
    return isinstance(value, Mapping) and "input_ids" in value


def has_pixels(value: Any) -> bool:
    """Tell whether this is what a processor returns for a prompt with pictures."""
    return is_encoding(value) and "pixel_values" in value


def _is_tokenised(value: Any) -> bool:
    return is_encoding(value) and not has_pixels(value)


def _rows_of(encoding: Mapping[str, Any]) -> tuple[list[Any], bool]:
    """Split a tokenizer's output into one for each row, and tell whether it was for one text."""
    if unknown := set(encoding) - {*_READ, *_UNREAD, _IMAGE_MARKS}:
        raise AltiError(
            f"The input holds {sorted(unknown)}, which this model's explanation would not see. "
            f"Give only {', '.join(_READ)}."
        )
    columns = {name: plain(encoding[name]) for name in _READ if name in encoding}
    if is_ids(columns["input_ids"]):
        return [columns], True
    lines = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(plain, line), strict=True)) for line in lines], False


def _refuse_str_tokens(vocabulary: Vocabulary, items: Sequence[Any], what: str) -> None:
    """Refuse the tokens of one text, which would pass for a batch of very short prompts."""
    if len(items) < 2 or vocabulary.optional is None or not all(type(s) is str for s in items):
        return
    starts_marked = items[0] in vocabulary.tokenizer.all_special_tokens
    runs_on = not items[0].startswith(" ") and any(item.startswith(" ") for item in items)
    if starts_marked or (runs_on and all(len(vocabulary.bare(item)) <= 2 for item in items)):
        raise AltiError(
            f"The {what} looks like the tokens of one text, as from to_str_tokens, and each would "
            "be explained as a prompt of its own. Give the text, or its token ids."
        )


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
    for k, item in enumerate(items):
        if has_pixels(item) or (is_chat(item) and chats.images_of(item)):
            if masks[k] or types[k]:
                raise AltiError("With pictures, leave attention_mask and token_type_ids out.")
        elif is_encoding(item):
            items[k], masks[k] = item["input_ids"], masks[k] or item.get("attention_mask")
            types[k] = types[k] or item.get("token_type_ids")
    unmasked = [k for k, item in enumerate(items) if item and is_ids(item) and masks[k] is None]
    if unmasked:
        found = padding.masks(vocabulary, [[*map(plain, items[k])] for k in unmasked])
        for k, mask in zip(unmasked, found, strict=True):
            masks[k] = mask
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
    if prepend_bos and any(row.ids[0] != vocabulary.first_id for row in rows) and is_ids(items[0]):
        raise AltiError(
            "Ids are used as given, and these have no BOS. Put its id in, or leave prepend_bos out."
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
    if has_pixels(item):
        return vocabulary.require_vision().row_from(item)
    if is_chat(item):
        return _chat(vocabulary, item, name)
    if not isinstance(item, str) and not (vocabulary.conventions.reads_pairs and _is_pair(item)):
        raise _wrong_type(item, name)
    if vocabulary.conventions.needs_pairs and isinstance(item, str):
        raise AltiError(
            "A zero-shot pipeline runs its model on a text together with a hypothesis for each "
            'label. Pass one such pair, as in (text, "This example is sports.").'
        )
    texts = [item] if isinstance(item, str) else item
    for text in texts:
        check_text(text if kind == "decoder" else text.strip(), name)
    if (tokenise := vocabulary.conventions.tokenise) and isinstance(item, str):
        if prepend_bos is not None:
            raise AltiError("An embedder chooses its own special tokens. Leave prepend_bos out.")
        return tokenise(item)
    is_prompt = vocabulary.conventions.generates or prepend_bos is not None
    if kind == "decoder" and isinstance(item, str) and is_prompt:
        return Row(vocabulary.prompt(item, prepend_bos))
    if vocabulary.conventions.embeds:  # The two texts of a pair never run as one.
        halves = tuple(one(vocabulary, text, prepend_bos) for text in texts)
        return replace(halves[0], halves=halves)
    row = vocabulary.sentence(texts[0], texts[1] if len(texts) > 1 else None)
    mask = getattr(vocabulary.tokenizer, "mask_token", None)
    before_masks = tuple(part for text in texts if mask for part in text.split(mask)[:-1])
    return replace(row, before_masks=before_masks)


def check_chat(vocabulary: Vocabulary, messages: Chat, name: str) -> None:
    """Refuse a chat of which the template would lose a part without a word."""
    if chats.images_of(messages):
        vocabulary.require_vision().require_processor()
    _refuse_stray_media(vocabulary.chat_options, "chat_options")
    for k, message in enumerate(messages):
        if "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise AltiError("Each chat message needs a 'role', and a 'content' or 'tool_calls'.")
        _refuse_stray_media(message, f"Message {k}")
        content, parts = message.get("content"), chats.parts_of(message)
        is_read_whole = isinstance(content, str | None) or len(parts) == length_hint(content, 1)
        if vocabulary.conventions.vision and not is_read_whole:
            raise AltiError(
                f"The content of message {k} must be text or a list of parts, such as "
                '{"type": "text", "text": text} and {"type": "image", "image": image}.'
            )
        for part in parts:
            if part.get("type", "text") not in ("text", "image"):
                raise AltiError(
                    f"{name} has a part of the type {part['type']!r} in message {k}, and only "
                    "'text' and 'image' can be explained. Take it out."
                )
            if part.get("type") != "image" and message["role"] != "tool":
                _refuse_stray_media(part, f"A text part of message {k}")
            check_text(part.get("text") or " ", f"Message {k}")


def _refuse_stray_media(fields: Mapping[str, Any], name: str) -> None:
    """Refuse an image or other file that stands where no processor looks for one."""
    for key, value in fields.items():
        if _MEDIA.fullmatch(str(key)) and value is not None and length_hint(value, 1):
            raise AltiError(
                f"{name} holds {key!r}, which the model would never see. Make each image a part "
                'of the content: [{"type": "image", "image": image}, {"type": "text", "text": '
                "text}]."
            )


def _chat(vocabulary: Vocabulary, messages: Chat, name: str) -> Row:
    """Tokenise a chat as the model's usual call does."""
    check_chat(vocabulary, messages, name)
    template = vocabulary.template
    has_reply = messages[-1]["role"] == "assistant"
    if has_reply and chats.images_of(messages[-1:]):
        raise AltiError(f"{name} has a picture in its reply. Move it to the user's message.")
    # A reward model or an embedder reads the closed chat.
    if not vocabulary.conventions.generates or (template.ending and not has_reply):
        return vocabulary.row_of(template.render(messages, **template.ending))
    if not has_reply:
        return vocabulary.row_of(template.render(messages, add_generation_prompt=True))
    if any(template.ending.values()):  # The user says that this message is no target.
        return vocabulary.row_of(template.render(messages, **template.ending))
    rendered, said = template.prompt_and_reply(messages)
    prompt = vocabulary.row_of(rendered)
    if not said:
        return prompt
    reply = vocabulary.after(prompt.ids, said)
    author = f"{len(messages) - 1}: assistant"
    authors = prompt.authors and prompt.authors + (author,) * len(reply)
    row = replace(prompt, ids=prompt.ids + reply, authors=authors)
    if not messages[-1].get("tool_calls"):
        with suppress(AltiError):  # transformers cannot continue a message that a template cuts.
            row = vocabulary.row_of(template.render(messages, continue_final_message=True))
    return replace(row, reply=(prompt, reply))


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(s, str) for s in item)


def is_chat(item: Any) -> bool:
    is_list = isinstance(item, list | tuple)
    return is_list and all(isinstance(m, Mapping) and not is_encoding(m) for m in item)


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
    """Turn an additive mask, which is 0 for a token and very negative for padding, into ones and
    zeros.
    """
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
    authors, origins = row.authors[kept], None if before or after or hidden else row.origins
    row = replace(row, ids=row.ids[kept], types=types, authors=authors, origins=origins)
    return replace(row, hidden=hidden, margins=(before, after))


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


def labels(str_tokens: Any, rows: int) -> list[list[str]]:
    """Give each row its labels from `str_tokens=`."""
    table = [plain(line) for line in plain(str_tokens)]
    table = table if table and isinstance(table[0], list | tuple) else [table] * rows
    if len(table) != rows or isinstance(str_tokens, str):
        raise AltiError(
            f"str_tokens must be a label for each token, or such a list for each of {rows} rows."
        )
    return [list(map(str, line)) for line in table]
