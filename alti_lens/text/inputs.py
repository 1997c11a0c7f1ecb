"""Turn any input (text, chats, ids or a tokenizer's output) into checked rows of token ids."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import length_hint
from typing import Any, TypeGuard

from torch import Tensor

from ..errors import AltiError, advice
from . import chats, padding
from .chats import Chat
from .positions import Row
from .vocabulary import Vocabulary

# One input: a text, a pair of texts, a chat, a tokenizer's or processor's output, or token ids.
SingleInput = str | tuple[str, str] | Chat | Mapping[str, Any] | Sequence[int] | Tensor
Input = SingleInput | Sequence[SingleInput]


_USED_KEYS = ("input_ids", "attention_mask", "token_type_ids")
_IGNORED_KEYS = ("offset_mapping", "special_tokens_mask", "length", "assistant_masks", "labels")
_IMAGE_MARKS = "mm_token_type_ids"  # They are all zero where a processor was given no image.
_MEDIA = re.compile(
    "(image|img|picture|photo|video|audio|attachment|file)s?"
    "(_?(url|path|file|name|data|bytes|base64|b64|list)s?)?",
    re.IGNORECASE,
)


def plain(value: object) -> Any:
    """Turn tensors, arrays and series into Python's own numbers and lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def is_ids(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, list | tuple) and all(type(plain(k)) is int for k in value)


def split(vocabulary: Vocabulary, input: object, what: str = "input") -> tuple[list[Any], bool]:
    """Return the items of a batch, and whether `input` was a single item instead."""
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
    items = []
    for item in input:
        if _is_tokenised(item):
            items += _rows_of(item)[0]
        else:
            items.append(plain(item))
    return items, False


def is_encoding(value: object) -> TypeGuard[Mapping[str, Any]]:
    """Tell whether this is what a tokenizer, a chat template or a processor returns."""
    return isinstance(value, Mapping) and "input_ids" in value


def has_pixels(value: object) -> TypeGuard[Mapping[str, object]]:
    """Tell whether this is what a processor returns for a prompt with images."""
    return is_encoding(value) and "pixel_values" in value


def _is_tokenised(value: object) -> TypeGuard[Mapping[str, object]]:
    return is_encoding(value) and not has_pixels(value)


def _rows_of(encoding: Mapping[str, object]) -> tuple[list[dict[str, object]], bool]:
    """Split a tokenizer's output into a dict for each row, and tell whether it was unbatched."""
    unknown = set(encoding) - {*_USED_KEYS, *_IGNORED_KEYS, _IMAGE_MARKS}
    if unknown:
        raise AltiError(
            f"The input holds {sorted(unknown)}, which this model's explanation would not see. "
            f"Give only {', '.join(_USED_KEYS)}."
        )
    columns = {name: plain(encoding[name]) for name in _USED_KEYS if name in encoding}
    if is_ids(columns["input_ids"]):
        return [columns], True
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(plain, row), strict=True)) for row in rows], False


def _refuse_str_tokens(vocabulary: Vocabulary, items: Sequence[str], what: str) -> None:
    """Refuse the tokens of one text, which would pass for a batch of very short prompts."""
    if len(items) < 2 or vocabulary.optional is None or not all(type(s) is str for s in items):
        return
    starts_with_special = items[0] in vocabulary.tokenizer.all_special_tokens
    looks_like_running_text = not items[0].startswith(" ") and any(
        item.startswith(" ") for item in items
    )
    if starts_with_special or (
        looks_like_running_text
        and all(len(vocabulary.encode_without_specials(item)) <= 2 for item in items)
    ):
        raise AltiError(
            f"The {what} looks like the tokens of one text, as from to_str_tokens, and each would "
            "be explained as a prompt of its own. Give the text, or its token ids."
        )


def encode(
    vocabulary: Vocabulary,
    input: Input,
    prepend_bos: bool | None = None,
    attention_mask: object = None,
    token_type_ids: object = None,
    what: str = "input",
) -> tuple[list[Row], bool]:
    """Return the checked rows of an input, and whether it was a single item and not a batch.

    Ids that come without an attention mask are searched for padding. `what` names the input in
    errors.
    """
    items, is_single = split(vocabulary, input, what)
    if prepend_bos is not None and vocabulary.kind != "decoder":
        raise AltiError(
            f"{_bos_option()} is for decoder-only models. This one gets its tokenizer's special "
            "tokens; give ids to choose others."
        )
    masks = _per_token("attention_mask", attention_mask, len(items))
    types = _per_token("token_type_ids", token_type_ids, len(items))
    for k, item in enumerate(items):
        if has_pixels(item) or (is_chat(item) and chats.images_of(item)):
            if masks[k] or types[k]:
                raise AltiError("With images, leave attention_mask and token_type_ids out.")
        elif is_encoding(item):
            items[k], masks[k] = item["input_ids"], masks[k] or item.get("attention_mask")
            types[k] = types[k] or item.get("token_type_ids")
    unmasked = [k for k, item in enumerate(items) if item and is_ids(item) and masks[k] is None]
    if unmasked:
        inferred = padding.masks(vocabulary, [[*map(plain, items[k])] for k in unmasked])
        for k, mask in zip(unmasked, inferred, strict=True):
            masks[k] = mask
    rows = []
    for k, item in enumerate(items):
        name = f"The {what}" if is_single else f"Row {k} of the {what}"
        row = _encode_item(vocabulary, item, prepend_bos, name)
        if types[k] is not None:
            row = replace(row, types=_checked_per_token("token_type_ids", types[k], row, name))
        if masks[k] is not None:
            row = _masked(
                row, _checked_per_token("attention_mask", _binary_mask(masks[k]), row, name), name
            )
        check(vocabulary, row.ids, name)
        rows.append(_with_usable_types(vocabulary, row))
    if prepend_bos and any(row.ids[0] != vocabulary.first_id for row in rows) and is_ids(items[0]):
        raise AltiError(
            "Ids are used as given, and these have no BOS. Put its id in, or leave "
            f"{_bos_option()} out."
        )
    return rows, is_single


def encode_single(
    vocabulary: Vocabulary, item: SingleInput, prepend_bos: bool | None = None
) -> Row:
    """Return the checked row of a single input."""
    return encode(vocabulary, item, prepend_bos, what="text")[0][0]


def check(vocabulary: Vocabulary, ids: Sequence[int], name: str) -> None:
    """Refuse ids that are empty, too many for the model's context, or outside its vocabulary."""
    if not ids:
        raise AltiError(f"{name} is empty. Give some text or token ids.")
    n_ctx, d_vocab = vocabulary.conventions.n_ctx, vocabulary.conventions.d_vocab
    if n_ctx is not None and len(ids) > n_ctx:
        raise AltiError(
            f"{name} has {len(ids)} tokens, more than the model's context of {n_ctx}. "
            "Nothing is truncated for you: shorten it."
        )
    lowest, highest = min(ids), max(ids)
    if lowest < 0 or highest >= d_vocab:
        invalid = lowest if lowest < 0 else highest
        raise AltiError(
            f"{name} holds the id {invalid}, outside the vocabulary (0 to "
            f"{d_vocab - 1}). Use ids from this model's tokenizer, without -100 for padding."
        )


def check_text(text: str, name: str) -> None:
    """Refuse a text that is empty or not valid Unicode."""
    if not text:
        raise AltiError(f"{name} is empty. Give some text or token ids.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AltiError(
            f"{name} is not valid Unicode at character {error.start}. Save it as UTF-8."
        ) from None


def _encode_item(vocabulary: Vocabulary, item: object, prepend_bos: bool | None, name: str) -> Row:
    """Return the row of one item of any kind."""
    if is_ids(item):
        return Row([plain(id) for id in item])
    if has_pixels(item):
        return vocabulary.require_vision().row_from(item)
    if is_chat(item):
        return _encode_chat(vocabulary, item, name)
    if isinstance(item, str):
        return _encode_texts(vocabulary, [item], prepend_bos, name)
    if vocabulary.conventions.reads_pairs and _is_pair(item):
        return _encode_texts(vocabulary, item, prepend_bos, name)
    raise _wrong_type(item, name)


def _encode_texts(
    vocabulary: Vocabulary, texts: Sequence[str], prepend_bos: bool | None, name: str
) -> Row:
    """Tokenise one text, or a pair of texts, as the model expects."""
    conventions = vocabulary.conventions
    is_decoder = vocabulary.kind == "decoder"
    is_single = len(texts) == 1
    if conventions.needs_pairs and is_single:
        raise AltiError(
            "A zero-shot pipeline runs its model on a text together with a hypothesis for each "
            'label. Pass one such pair, as in (text, "This example is sports.").'
        )
    for text in texts:
        check_text(text if is_decoder else text.strip(), name)

    if conventions.tokenise and is_single:
        if prepend_bos is not None:
            raise AltiError(
                f"An embedder chooses its own special tokens. Leave {_bos_option()} out."
            )
        return conventions.tokenise(texts[0])
    is_prompt = conventions.generates or prepend_bos is not None
    if is_decoder and is_single and is_prompt:
        return Row(vocabulary.prompt(texts[0], prepend_bos))
    if conventions.embeds:  # An embedder runs on each text of a pair separately.
        halves = tuple(encode_single(vocabulary, text, prepend_bos) for text in texts)
        return replace(halves[0], halves=halves)

    row = vocabulary.sentence(*texts)
    mask = getattr(vocabulary.tokenizer, "mask_token", None)
    if not mask:
        return row
    before_masks = tuple(part for text in texts for part in text.split(mask)[:-1])
    return replace(row, before_masks=before_masks)


def _bos_option() -> str:
    return advice("prepend_bos", "--bos")


def check_chat(vocabulary: Vocabulary, messages: Chat, name: str) -> None:
    """Refuse a malformed chat, or a chat of which the template would silently drop a part."""
    if chats.images_of(messages):
        vocabulary.require_vision().require_processor()
    _refuse_stray_media(vocabulary.chat_options, advice("chat_options", "--chat-options"))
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


def _refuse_stray_media(fields: Mapping[str, object], name: str) -> None:
    """Refuse an image or other file that stands where no processor looks for one."""
    for key, value in fields.items():
        if _MEDIA.fullmatch(str(key)) and value is not None and length_hint(value, 1):
            raise AltiError(
                f"{name} holds {key!r}, which the model would never see. Make each image a part "
                'of the content: [{"type": "image", "image": image}, {"type": "text", "text": '
                "text}]."
            )


def _encode_chat(vocabulary: Vocabulary, messages: Chat, name: str) -> Row:
    """Tokenise a chat as the model's usual call does."""
    check_chat(vocabulary, messages, name)
    template = vocabulary.template
    has_reply = messages[-1]["role"] == "assistant"
    if has_reply and chats.images_of(messages[-1:]):
        raise AltiError(f"{name} has an image in its reply. Move it to the user's message.")
    # A reward model or an embedder gets the finished chat, without a generation prompt.
    if not vocabulary.conventions.generates or (template.ending and not has_reply):
        return vocabulary.row_of(template.render(messages, **template.ending))
    if not has_reply:
        return vocabulary.row_of(template.render(messages, add_generation_prompt=True))
    if any(template.ending.values()):  # The user's options say that the last message is no target.
        return vocabulary.row_of(template.render(messages, **template.ending))
    rendered, reply_text = template.prompt_and_reply(messages)
    prompt = vocabulary.row_of(rendered)
    if not reply_text:
        return prompt
    reply = vocabulary.after(prompt.ids, reply_text)
    author = f"{len(messages) - 1}: assistant"
    authors = prompt.authors
    if authors:
        authors += (author,) * len(reply)
    row = replace(prompt, ids=prompt.ids + reply, authors=authors)
    if not messages[-1].get("tool_calls"):
        with suppress(AltiError):  # transformers cannot continue a message that a template cuts.
            row = vocabulary.row_of(template.render(messages, continue_final_message=True))
    return replace(row, reply=(prompt, reply))


def _is_pair(item: object) -> TypeGuard[tuple[str, str]]:
    return isinstance(item, tuple) and len(item) == 2 and all(isinstance(s, str) for s in item)


def is_chat(item: object) -> TypeGuard[Chat]:
    """Tell whether this is a list of messages."""
    if not isinstance(item, list | tuple):
        return False
    return all(isinstance(message, Mapping) and not is_encoding(message) for message in item)


def _wrong_type(item: object, name: str) -> AltiError:
    kind = type(item).__name__
    if isinstance(item, list | tuple) and item:
        kind += f" of {type(item[0]).__name__}"
    return AltiError(
        f"{name} must be text, whole-number token ids, or a list of those, not {kind}."
    )


def _per_token(name: str, value: object, rows: int) -> list[Any]:
    """Split an argument such as `attention_mask` into a list for each row, or None for each."""
    if value is None:
        return [None] * rows
    table = plain(value)
    if isinstance(table, list | tuple) and table:
        table = [plain(row) for row in table]
        if not isinstance(table[0], list | tuple):
            table = [table]
        if len(table) == rows:
            return table
    raise AltiError(f"{name} must have one row for each of the input's {rows}.")


def _checked_per_token(argument: str, values: Sequence[float], row: Row, name: str) -> list[int]:
    """Return `values` as integers, or refuse unless there is one whole number for each token."""
    if len(values) != len(row.ids):
        raise AltiError(
            f"{name} has {len(row.ids)} tokens, but its {argument} has {len(values)}. Give ids "
            "of the same shape."
        )
    if not all(isinstance(v, int | float) and v % 1 == 0 for v in values):
        raise AltiError(f"{argument} must hold one whole number for each token.")
    return [int(v) for v in values]


def _binary_mask(mask: Sequence[float]) -> Sequence[float]:
    """Turn an additive mask (0 for a token, very negative for padding) into a boolean one."""
    is_additive = all(isinstance(v, int | float) and (v == 0 or v <= -1e4) for v in mask)
    if is_additive and any(mask):
        return [v == 0 for v in mask]
    return mask


def _masked(row: Row, mask: list[int], name: str) -> Row:
    """Apply an attention mask: strip the padding at both ends, and hide the masked inner tokens."""
    if not set(mask) <= {0, 1}:
        raise AltiError("attention_mask must hold 1 for a token and 0 for padding.")
    if 1 not in mask:
        raise AltiError(f"{name} is empty: its attention_mask is all zero.")
    before, after = mask.index(1), mask[::-1].index(1)
    kept = slice(before, len(mask) - after)
    hidden = frozenset(k for k, shown in enumerate(mask[kept]) if not shown)
    if row.types:
        row = replace(row, types=row.types[kept])
    if before or after or hidden:  # The origins describe the row with all of its tokens.
        row = replace(row, origins=None)
    return replace(
        row, ids=row.ids[kept], authors=row.authors[kept], hidden=hidden, margins=(before, after)
    )


def _with_usable_types(vocabulary: Vocabulary, row: Row) -> Row:
    """Drop token types that are all zero, and refuse types that the model does not have."""
    if not row.types or not any(row.types):
        return replace(row, types=None)
    count = vocabulary.conventions.segments
    if min(row.types) < 0 or max(row.types) >= count:
        raise AltiError(
            f"This model has {count} segment type(s), so token_type_ids must be below {count}. "
            "Leave them out."
        )
    return row


def labels(str_tokens: object, rows: int) -> list[list[str]]:
    """Return each row's labels from `str_tokens=`. A flat list labels every row."""
    table = [plain(row) for row in plain(str_tokens)]
    is_nested = table and isinstance(table[0], list | tuple)
    if not is_nested:
        table = [table] * rows
    if len(table) != rows or isinstance(str_tokens, str):
        raise AltiError(
            f"str_tokens must be a label for each token, or such a list for each of {rows} rows."
        )
    return [list(map(str, row)) for row in table]
