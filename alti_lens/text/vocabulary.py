"""Convert text to ids and back with the model's tokenizer.

TransformerLens's `to_tokens` is not used, because it drops and moves special tokens.
"""

import functools
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import accumulate, pairwise, takewhile
from typing import Any, Protocol

from ..errors import AltiError, advice, option
from ..trace import Kind
from . import chats
from .positions import Origins, Row
from .tokens import USER, Tokens

_REPLACEMENT_CHARACTER = "\ufffd"
_WORD_START = "\u2581"
_CHUNK_CHARACTERS, _MOST_TOKENS = 50_000, 2**19
_CONTEXT = 16  # tokens: more than any that a tokenizer looks back over
# Byte-level tokenizers write the bytes that cannot be printed as the characters from 256 on.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + k): byte for k, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}
# A tokenizer holds its languages as state, and the fast ones refuse a second thread.
_tokenizing = threading.RLock()


class Vision(Protocol):
    """The processor and vision tower that turn images into the language model's input."""

    @property
    def processor(self) -> object:
        """The model's processor, or None if it has none at hand."""

    def require_processor(self) -> object:
        """Return the processor, or raise an error that says why there is none."""

    def row_of(self, text: str, images: Sequence[Any], options: Mapping[str, object], /) -> Row:
        """Return the row of a rendered chat, whose images are PIL images or paths."""

    def row_from(self, encoding: Mapping[str, Any], /) -> Row:
        """Return the row of the processor's output for one prompt."""


@dataclass(frozen=True)
class Conventions:
    """What a model expects of its input, beyond what its tokenizer says."""

    kind: Kind
    d_vocab: int
    n_ctx: int | None
    segments: int  # the number of token types
    prepend_bos: bool | None  # None: only if the tokenizer adds a BOS
    special_ids: Mapping[str, Any]  # from the config, for a model without a tokenizer
    decoder_start: int | None
    forced_first: int | None  # a first target token that the model has no choice in
    starts_from_last_label: bool
    target_opens_with_bos: bool
    generates: bool = True  # whether its head predicts tokens
    reads_pairs: bool = False  # whether a tuple of two texts is one input
    needs_pairs: bool = False  # whether a single text is no input, as in a zero-shot pipeline
    tokenise: Callable[[str], Row] | None = None  # an embedder's own way to read a text
    embeds: bool = False  # whether it is an embedder, which reads each text of a pair separately
    vision: Vision | None = None  # for a model that can be explained on images

    @property
    def never_chosen(self) -> list[int]:
        """Ids to ban in generation. BART would repeat its forced BOS and then start mid-text."""
        if self.target_opens_with_bos and self.forced_first is not None:
            return [self.forced_first]
        return []


class Vocabulary:
    """A model's tokenizer, with the model's conventions and this call's options for text."""

    def __init__(self, tokenizer: Any, conventions: Conventions) -> None:
        self.optional = tokenizer  # The tokenizer, or None. `self.tokenizer` raises for None.
        self.conventions = conventions
        self.kind = conventions.kind
        self._labels: dict[int, tuple[str, str]] = {}
        self.source_language: str | None = None
        self.chat_options: Mapping[str, object] = {}

    def choose(
        self, source_language: str | None, chat_options: Mapping[str, object] | None
    ) -> None:
        """Set the source language and the chat template's options for this call."""
        if source_language is not None:
            if not hasattr(self.optional, "src_lang"):
                name = advice("source_language", "--source-language")
                raise AltiError(f"This model has no language tags. Leave {name} out.")
            self.language_id(source_language)
        if not isinstance(chat_options or {}, Mapping):
            raise AltiError('chat_options must be a dict, such as {"enable_thinking": False}.')
        self.source_language, self.chat_options = source_language, chat_options or {}

    @property
    def tokenizer(self) -> Any:
        if self.optional is None:
            raise AltiError(
                "This model has no tokenizer, so it cannot read text. Give token ids, or set "
                "model.tokenizer."
            )
        return self.optional

    def special_id(self, name: str) -> int | None:
        """Return the id of a special token such as "bos" or "pad", or None if there is none."""
        if self.optional is None:
            return self.conventions.special_ids.get(name)
        return getattr(self.optional, f"{name}_token_id", None)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        if self.optional is None:
            return frozenset()
        added = self.optional.added_tokens_decoder
        return frozenset(self.optional.all_special_ids) | {k for k in added if added[k].special}

    @functools.cached_property
    def first_id(self) -> int | None:
        """The token that opens every input, such as a BOS or [CLS], and so draws attention."""
        if self.kind == "encoder":
            first = self.special_id("cls")
        else:
            first = next(iter(self._opening), None)
        if first is None:
            return self.special_id("bos")
        return first

    def encode_without_specials(self, text: str, as_target: bool = False) -> list[int]:
        """Return a text's ids without adding special tokens."""
        side = {"text_target" if as_target else "text": text}
        return list(self._encoded(**side, add_special_tokens=False)["input_ids"])

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the character range of each id that `bare` returns."""
        if not self.tokenizer.is_fast:
            raise AltiError(
                "This tokenizer cannot say which characters a token covers. Set model.tokenizer to "
                "a fast one."
            )
        encoded = self._encoded(text=text, add_special_tokens=False, return_offsets_mapping=True)
        return list(encoded["offset_mapping"])

    def _encoded(self, **arguments: object) -> Any:
        """Call the tokenizer, one thread at a time."""
        for text in arguments.values():
            if isinstance(text, str) and len(text) > _CHUNK_CHARACTERS:
                self._refuse_long(text)
        with _tokenizing:
            return self.tokenizer(**arguments, verbose=False)

    def _refuse_long(self, text: str) -> None:
        """Refuse a text that is far too long for the model.

        Tokens are counted in chunks, as a tokenizer needs a hundred times a text's size in memory.
        """
        limit, count = self.conventions.n_ctx or _MOST_TOKENS, 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            count += len(self.encode_without_specials(text[start : start + _CHUNK_CHARACTERS]))
            if count > 2 * limit + 1000:
                raise AltiError(
                    f"The text has {len(text):,} characters, far more than the model's context of "
                    f"{limit} tokens. Nothing is truncated for you: shorten it."
                )

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What a decoder's tokenizer puts before every text, where that is not just the BOS."""
        if self.optional is None or self.kind != "decoder":
            return []
        ids = list(takewhile(self.special_ids.__contains__, self._encoded(text="a")["input_ids"]))
        if set(ids) <= {self.special_id("bos"), self.special_id("unk")}:
            return []
        return ids

    @functools.cached_property
    def closing(self) -> list[int]:
        """What the tokenizer puts after every text, unless the model is to go on from there."""
        if self.optional is None or (self.kind == "decoder" and self.conventions.generates):
            return []
        ids = self._encoded(text="a")["input_ids"]
        return list(takewhile(self.special_ids.__contains__, reversed(ids)))[::-1]

    def prompt(self, text: str, prepend_bos: bool | None) -> list[int]:
        """Return a decoder's ids for a text. No BOS is added to a text that starts with one."""
        ids, bos = self.encode_without_specials(text) + self.closing, self.special_id("bos")
        opening = self._opening
        if not opening and bos is not None:
            opening = [bos]
        if prepend_bos and not opening:
            name = advice("prepend_bos", "--bos")
            raise AltiError(f"This model has no BOS token. Leave {name} out.")
        if prepend_bos is None:
            prepend_bos = self.conventions.prepend_bos or bool(self._opening)
            if self.conventions.prepend_bos is None:
                prepend_bos = prepend_bos or self._encoded(text="a")["input_ids"][0] == bos
        if prepend_bos and ids[: len(opening)] != opening:
            return opening + ids
        return ids

    @property
    def _processor(self) -> object:
        if self.conventions.vision is None:
            return None
        return self.conventions.vision.processor

    @functools.cached_property
    def template(self) -> chats.Template:
        """The processor's chat template if it has one, and otherwise the tokenizer's."""
        processor = self._processor
        if getattr(processor, "chat_template", None):
            return chats.Template(processor, self.chat_options)
        return chats.Template(self.tokenizer, self.chat_options)

    @property
    def has_template(self) -> bool:
        owners = self._processor, self.optional
        return any(getattr(owner, "chat_template", None) for owner in owners)

    def require_vision(self) -> Vision:
        """Return the model's processor and vision tower, or refuse if it cannot take images."""
        if self.conventions.vision is None:
            raise AltiError(
                "The input has an image, and this model is not one whose images can be "
                "explained. Those are SmolVLM, Idefics3, LLaVA, Gemma 3, Qwen2-VL and Qwen2.5-VL."
            )
        return self.conventions.vision

    @functools.cached_property
    def _template_texts(self) -> tuple[list[str], list[str]]:
        if not self.has_template:
            return [], []
        return self.template.fixed_texts()

    def written_in(self, text: str) -> list[chats.CharacterRange] | None:
        """Locate the user's texts in a rendered chat. Return None for any other text."""
        bos = getattr(self.optional, "bos_token", None) or ""
        offsets = [0]
        if text.startswith(bos):  # The BOS may be the template's, or have been added later.
            offsets.append(len(bos))
        for offset in offsets:
            stretches = chats.written_in(text[offset:], *self._template_texts)
            if stretches is not None:
                return [(offset + start, offset + stop) for start, stop in stretches]
        return None

    def row_of(self, rendered: chats.Rendered) -> Row:
        """Tokenise a rendered chat, which holds all its special tokens already."""
        if rendered.images:
            row = self.require_vision().row_of(rendered.text, rendered.images, self.chat_options)
        else:
            row = Row(self.encode_without_specials(rendered.text))
        if not self.tokenizer.is_fast:
            return row
        return replace(row, authors=_authors(self.characters(rendered.text, row), rendered.written))

    def characters(self, text: str, row: Row) -> list[chats.CharacterRange]:
        """Return each token's character range in `text`. A BOS or image token has an empty one."""
        offsets = self.offsets(text)
        stretches = [(0, 0)] * len(row.ids)
        if row.sight is None:
            return stretches[len(offsets) :] + offsets
        # The processor has written a run of tokens in the place of each image's placeholder.
        for match in SequenceMatcher(
            None, self.encode_without_specials(text), row.ids, False
        ).get_matching_blocks():
            stretches[match.b : match.b + match.size] = offsets[match.a : match.a + match.size]
        return stretches

    def tokens_of(self, row: Row) -> Tokens:
        """Return a row's unmasked tokens, with their authors and any image boxes."""
        tokens = self.tokens(row.shown)
        authors = list(tokens.authors)
        known = self._known_authors(row, tokens)
        for k, author in enumerate(known[: len(authors)]):
            if authors[k]:  # A special token has no author, even inside a message.
                authors[k] = author
        if tokens.ids[0] == self.first_id:
            authors[0] = ""
        if row.sight:
            image_boxes = iter(row.sight.boxes)
            image_id = row.sight.token_id
            boxes = tuple(next(image_boxes) if id == image_id else None for id in tokens.ids)
            for k, box in enumerate(boxes):
                if box:
                    authors[k] = f"picture {box.image}"
            tokens = replace(tokens, boxes=boxes, images=row.sight.images)
        return replace(tokens, authors=tuple(authors))

    def _known_authors(self, row: Row, tokens: Tokens) -> Sequence[str]:
        """Return the authors that a row records, or else infer them if it is a rendered chat."""
        recorded = [author for k, author in enumerate(row.authors) if k not in row.hidden]
        if recorded:
            return recorded
        written = self.written_in("".join(tokens.pieces))
        if written is None:
            return []
        characters = pairwise([0, *accumulate(map(len, tokens.pieces))])
        return _authors(list(characters), [(stretch, USER) for stretch in written])

    def sentence(self, text: str, pair: str | None = None) -> Row:
        """Tokenise one text or a pair, with the tokenizer's own special tokens."""
        default_language = str(getattr(self.optional, "src_lang", ""))
        if self.source_language is None and default_language.startswith("en"):
            raise AltiError(
                f"The source would be tagged {self.tokenizer.src_lang}, which is only the "
                f"tokenizer's default. Name its language with {option('source_language')}."
            )
        with self._with_language("src_lang", self.source_language):
            encoded = self._encoded(text=text, text_pair=pair)
        origins, types = None, None
        if self.tokenizer.is_fast:
            (encoding,) = encoded.encodings
            texts = (text,) if pair is None else (text, pair)
            origins = Origins(texts, encoding.sequence_ids, encoding.word_ids, encoding.offsets)
        if self.conventions.segments > 1:
            types = encoded.get("token_type_ids")
        return Row(list(encoded["input_ids"]), types, origins=origins)

    def after(self, context: Sequence[int] | str, text: str) -> list[int]:
        """Return the ids of `text` as it is tokenised when it follows `context`."""
        if not isinstance(context, str):
            last = self.tokens(context[-_CONTEXT:])
            kept = (k for k in range(len(last)) if self.kind == "decoder" or not last.special[k])
            context = last.text(kept)
        if context:
            ids = self._continuation(context, text)
            if ids:
                return ids

        # There is no context, or its last token merges with the text.
        alone = self.encode_without_specials(text, self.kind == "encoder-decoder")
        spaces = len(text) - len(text.lstrip(" "))
        if context and self._leading_spaces(alone) > spaces:
            # The tokenizer has added a space. Try contexts that the text is unlikely to merge with.
            for anchor in ("\n", "0", "q"):
                ids = self._continuation(anchor, text)
                if ids and self._leading_spaces(ids) == spaces:
                    return ids
            return alone
        if self._leading_spaces(alone) > max(spaces, 1):
            return alone[1:]
        return alone

    def token_after(self, context: Sequence[int] | str, text: str) -> list[int]:
        """Return the ids of `after`, but prefer one token if `text` is one without its context."""
        ids = self.after(context, text)
        if len(ids) > 1:
            alone = self.after("", text)
            if len(alone) == 1:
                return alone
        return ids

    def _continuation(self, context: str, text: str) -> list[int]:
        """Return the ids that `text` adds to `context`, or none if it changes the context's ids."""
        as_target = self.kind == "encoder-decoder"
        context_ids = self.encode_without_specials(context, as_target)
        joint_ids = self.encode_without_specials(context + text, as_target)
        if joint_ids[: len(context_ids)] != context_ids:
            return []
        return joint_ids[len(context_ids) :]

    def _leading_spaces(self, ids: list[int]) -> int:
        text = "".join(self._label(id)[1] for id in ids[:4])
        return len(text) - len(text.lstrip(" "))

    def translation(self, text: str, language: str | None) -> list[int]:
        """Return an encoder-decoder's labels for a target text, with their special tokens."""
        self.language_id(language)
        with self._with_language("tgt_lang", language):
            return list(self._encoded(text_target=text)["input_ids"])

    def language_id(self, language: str | None) -> int | None:
        """Return the id of a language's tag, or None if the model has no language tags."""
        if not hasattr(self.optional, "tgt_lang"):
            if language is not None:
                name = advice("target_language", "--target-language")
                raise AltiError(f"This model has no language tags. Leave {name} out.")
            return None
        language = language or self.tokenizer.tgt_lang
        if language is None:
            raise AltiError(
                "This model translates into many languages. Name one, such as "
                f"{option('target_language', 'deu_Latn')} (NLLB), 'de' (M2M100) or 'de_DE' (mBART)."
            )
        tag = getattr(self.tokenizer, "lang_code_to_token", {}).get(language, language)
        id = self.tokenizer.convert_tokens_to_ids(tag)
        if id not in self.special_ids or id == self.tokenizer.unk_token_id:
            raise AltiError(f"{language!r} is not among this model's language tags: see its card.")
        return int(id)

    @contextmanager
    def _with_language(self, side: str, language: str | None) -> Iterator[None]:
        """Set the tokenizer's `src_lang` or `tgt_lang` within this block."""
        with _tokenizing:
            if language is None:
                yield
                return
            before = getattr(self.tokenizer, side)
            try:
                setattr(self.tokenizer, side, language)
                yield
            finally:
                setattr(self.tokenizer, side, before)

    def string(self, id: int) -> str:
        """Spell a token, as its bytes if it is only a part of a character."""
        string = self._label(id)[0]
        if _REPLACEMENT_CHARACTER in string:
            return self._as_bytes(id)
        return string

    def _as_bytes(self, id: int) -> str:
        """Spell a token with escapes for the bytes that are no whole character."""
        raw = self.tokenizer.convert_ids_to_tokens(id)
        if re.fullmatch("<0x..>", raw):
            return f"\\x{raw[3:5].lower()}"
        if not set(raw) <= _BYTES.keys():
            return self._label(id)[0]
        return bytes(map(_BYTES.__getitem__, raw)).decode(errors="backslashreplace")

    def tokens(self, ids: Sequence[int]) -> Tokens:
        """Return the tokens of `ids`. `tokens_of` also knows a row's messages and images."""
        labels = [self._label(id) for id in ids]
        pieces = [piece for _, piece in labels]
        for start, piece in enumerate(pieces):
            if _REPLACEMENT_CHARACTER in piece:  # Look for the tokens that complete the character.
                for stop in range(start + 2, min(start + 16, len(ids)) + 1):
                    text = self._decode(ids[start:stop])
                    if _REPLACEMENT_CHARACTER not in text:
                        pieces[start:stop] = [text] + [""] * (stop - start - 1)
                        break
                else:
                    pieces[start] = self._as_bytes(ids[start])
        special = tuple(id in self.special_ids and id != self.unknown for id in ids)
        strings = tuple(string for string, _ in labels)
        mask = self.special_id("mask")
        authors = tuple(
            "" if is_special and id != mask else USER
            for id, is_special in zip(ids, special, strict=True)
        )
        return Tokens(tuple(ids), strings, tuple(pieces), special, (False,) * len(ids), authors)

    @functools.cached_property
    def unknown(self) -> int | None:
        """The id of the unknown token, or None if that also serves as the BOS or EOS."""
        id = self.special_id("unk")
        if id in (self.special_id("bos"), self.special_id("eos")):
            return None
        return id

    @functools.cached_property
    def _is_wordpiece(self) -> bool:
        model = getattr(getattr(self.optional, "backend_tokenizer", None), "model", None)
        return type(model).__name__ == "WordPiece"

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _label(self, id: int) -> tuple[str, str]:
        """Return `_spell(id)`, cached."""
        if id not in self._labels:
            self._labels[id] = self._spell(id)
        return self._labels[id]

    def _spell(self, id: int) -> tuple[str, str]:
        """Return a token's spelling on its own, and its spelling in running text."""
        raw = None
        if self.optional is not None:
            raw = self.optional.convert_ids_to_tokens(id)
        if raw is None:  # There is no tokenizer, or this id only pads the embedding matrix.
            return f"<{id}>", f" <{id}>"
        if self._is_wordpiece:
            if raw.startswith("##"):
                return raw, raw[2:]
            return raw, f" {raw}"
        if raw.startswith(_WORD_START):  # Decoded alone, a SentencePiece token loses its space.
            text = raw.replace(_WORD_START, " ")
            return text, text
        text = self._decode([id])
        return text, text


def is_usable(tokenizer: Any) -> bool:
    """Tell whether a tokenizer knows any text. transformers 5 builds an empty one from no files."""
    return tokenizer is not None and len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1


def _authors(
    characters: Sequence[chats.CharacterRange], written: list[tuple[chats.CharacterRange, str]]
) -> tuple[str, ...]:
    """Return for each token the author of the text that it overlaps, or else an empty string."""
    starts, authors = [start for (start, _), _ in written], []
    for start, stop in characters:
        k = bisect_right(starts, max(start, stop - 1)) - 1
        if k < 0:
            authors.append("")
            continue
        (_, written_stop), author = written[k]
        authors.append(author if start < written_stop else "")
    return tuple(authors)
