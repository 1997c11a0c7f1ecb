"""Text to ids and back, by the model's tokenizer. `to_tokens` drops and moves special tokens."""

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

from ..errors import AltiError
from ..trace import Kind
from . import chats
from .positions import Origins, Row
from .tokens import USER, Tokens

_PARTIAL = "\ufffd"
_WORD_START = "\u2581"
_PIECE, _MOST_TOKENS = 50_000, 2**19
_CONTEXT = 16  # tokens: more than any that a tokenizer looks back over
# Byte-level tokenizers write the bytes that cannot be printed as the characters from 256 on.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + k): byte for k, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}
# A tokenizer holds its languages as state, and the fast ones refuse a second thread.
_tokenizing = threading.RLock()


class Vision(Protocol):
    """A model's own way from pictures to the input of its language model."""

    @property
    def processor(self) -> Any:
        """The model's processor, or None if it has none at hand."""

    def require_processor(self) -> Any:
        """Return the processor, or say why there is none."""

    def row_of(self, text: str, images: Sequence[Any], options: Mapping[str, Any]) -> Row:
        """Process a rendered chat, whose pictures are PIL images or paths."""

    def row_from(self, encoding: Mapping[str, Any]) -> Row:
        """Read what the processor has returned for one prompt."""


@dataclass(frozen=True)
class Conventions:
    """What a model expects of its input, beyond what its tokenizer says."""

    kind: Kind
    d_vocab: int
    n_ctx: int | None
    segments: int
    prepend_bos: bool | None  # None: where the tokenizer does so
    special_ids: Mapping[str, Any]  # for a model without a tokenizer
    decoder_start: int | None
    forced_first: int | None  # a first target token that the model has no choice in
    starts_from_last_label: bool
    target_opens_with_bos: bool
    generates: bool = True  # whether its head predicts tokens
    reads_pairs: bool = False  # whether a tuple of two texts is one input
    needs_pairs: bool = False  # whether a single text is no input, as in a zero-shot pipeline
    tokenise: Callable[[Any], Row] | None = None  # an embedder's own way to read a text
    embeds: bool = False  # whether each of those is then embedded by itself
    vision: Vision | None = None  # for a model that can be explained on pictures

    @property
    def never_chosen(self) -> list[int]:
        """BART's forced BOS. Left to itself, the model repeats it and then starts mid-text."""
        is_forced = self.target_opens_with_bos and self.forced_first is not None
        return [self.forced_first] if is_forced else []  # type: ignore[list-item]


class Vocabulary:
    def __init__(self, tokenizer: Any, conventions: Conventions) -> None:
        self.optional, self.conventions, self.kind = tokenizer, conventions, conventions.kind
        self._labels: dict[int, tuple[str, str]] = {}
        self.source_language: str | None = None
        self.chat_options: Mapping[str, Any] = {}

    def choose(self, source_language: str | None, chat_options: Mapping[str, Any] | None) -> None:
        """Set how this call's text is to be read."""
        if source_language is not None:
            if not hasattr(self.optional, "src_lang"):
                raise AltiError("This model has no language tags. Leave source_language out.")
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
        id = getattr(self.optional, f"{name}_token_id", None)
        return self.conventions.special_ids.get(name) if self.optional is None else id

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        if self.optional is None:
            return frozenset()
        added = self.optional.added_tokens_decoder
        return frozenset(self.optional.all_special_ids) | {k for k in added if added[k].special}

    @functools.cached_property
    def first_id(self) -> int | None:
        """The token that opens every input, and draws attention for that reason."""
        own = self.special_id("cls") if self.kind == "encoder" else next(iter(self._opening), None)
        return self.special_id("bos") if own is None else own

    def bare(self, text: str, as_target: bool = False) -> list[int]:
        side = {"text_target" if as_target else "text": text}
        return list(self._encoded(**side, add_special_tokens=False)["input_ids"])

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Give the characters of each id that `bare` gives."""
        if not self.tokenizer.is_fast:
            raise AltiError(
                "This tokenizer cannot say which characters a token covers. Set model.tokenizer to "
                "a fast one."
            )
        encoded = self._encoded(text=text, add_special_tokens=False, return_offsets_mapping=True)
        return list(encoded["offset_mapping"])

    def _encoded(self, **arguments: Any) -> Any:
        for text in arguments.values():
            if isinstance(text, str) and len(text) > _PIECE:
                self._refuse_long(text)
        with _tokenizing:
            return self.tokenizer(**arguments, verbose=False)

    def _refuse_long(self, text: str) -> None:
        """Refuse a text far too long, a piece at a time: a tokenizer needs a hundred times its
        size.
        """
        limit, count = self.conventions.n_ctx or _MOST_TOKENS, 0
        for start in range(0, len(text), _PIECE):
            count += len(self.bare(text[start : start + _PIECE]))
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
        return ids if set(ids) - {self.special_id("bos"), self.special_id("unk")} else []

    @functools.cached_property
    def closing(self) -> list[int]:
        """What the tokenizer puts after every text, unless the model is to go on from there."""
        if self.optional is None or (self.kind == "decoder" and self.conventions.generates):
            return []
        ids = self._encoded(text="a")["input_ids"]
        return list(takewhile(self.special_ids.__contains__, reversed(ids)))[::-1]

    def prompt(self, text: str, prepend_bos: bool | None) -> list[int]:
        """Give a decoder's ids for a text, with never more than one BOS."""
        ids, bos = self.bare(text) + self.closing, self.special_id("bos")
        opening = self._opening or ([] if bos is None else [bos])
        if prepend_bos and not opening:
            raise AltiError("This model has no BOS token. Leave prepend_bos out.")
        if prepend_bos is None:
            prepend_bos = self.conventions.prepend_bos or bool(self._opening)
            if self.conventions.prepend_bos is None:
                prepend_bos = prepend_bos or self._encoded(text="a")["input_ids"][0] == bos
        return opening + ids if prepend_bos and ids[: len(opening)] != opening else ids

    @functools.cached_property
    def template(self) -> chats.Template:
        processor = self.conventions.vision and self.conventions.vision.processor
        owner = processor if getattr(processor, "chat_template", None) else self.tokenizer
        return chats.Template(owner, self.chat_options)

    @property
    def has_template(self) -> bool:
        processor = self.conventions.vision and self.conventions.vision.processor
        return any(getattr(owner, "chat_template", None) for owner in (processor, self.optional))

    def require_vision(self) -> Vision:
        """Give the model's way to see pictures, or refuse."""
        if self.conventions.vision is None:
            raise AltiError(
                "The input has a picture, and this model is not one whose pictures can be "
                "explained. Those are SmolVLM, Idefics3, LLaVA, Gemma 3, Qwen2-VL and Qwen2.5-VL."
            )
        return self.conventions.vision

    @functools.cached_property
    def _template_words(self) -> tuple[list[str], list[str]]:
        return self.template.own_words() if self.has_template else ([], [])

    def written_in(self, text: str) -> list[chats.Stretch] | None:
        """Find what the user wrote in a rendered chat. None for any other text."""
        bos = getattr(self.optional, "bos_token", None) or ""
        for start in (0, len(bos)) if text.startswith(bos) else (0,):
            if (found := chats.written_in(text[start:], *self._template_words)) is not None:
                return [(start + a, start + b) for a, b in found]
        return None

    def row_of(self, rendered: chats.Rendered) -> Row:
        """Tokenise a rendered chat, which holds all its special tokens already."""
        if rendered.images:
            row = self.require_vision().row_of(rendered.text, rendered.images, self.chat_options)
        else:
            row = Row(self.bare(rendered.text))
        if not self.tokenizer.is_fast:
            return row
        return replace(row, authors=_authors(self.characters(rendered.text, row), rendered.written))

    def characters(self, text: str, row: Row) -> list[chats.Stretch]:
        """Give each token's characters in the row's text. A BOS or a picture's token has none."""
        offsets = self.offsets(text)
        found = [(0, 0)] * len(row.ids)
        if row.sight is None:
            return found[len(offsets) :] + offsets
        # The processor has written a run of tokens in the place of each picture's mark.
        for match in SequenceMatcher(None, self.bare(text), row.ids, False).get_matching_blocks():
            found[match.b : match.b + match.size] = offsets[match.a : match.a + match.size]
        return found

    def tokens_of(self, row: Row) -> Tokens:
        """Label a row's tokens, with who wrote each."""
        tokens = self.tokens(row.shown)
        known = [author for k, author in enumerate(row.authors) if k not in row.hidden]
        if not known and (written := self.written_in("".join(tokens.pieces))) is not None:
            characters = pairwise([0, *accumulate(map(len, tokens.pieces))])
            known = list(_authors(list(characters), [(stretch, USER) for stretch in written]))
        authors = [usual and own for usual, own in zip(tokens.authors, known, strict=False)]
        authors += tokens.authors[len(authors) :]
        if tokens.ids[0] == self.first_id:
            authors[0] = ""
        if row.sight:
            places, seen = iter(row.sight.boxes), row.sight.token_id
            boxes = tuple(next(places) if id == seen else None for id in tokens.ids)
            pairs = zip(boxes, authors, strict=True)
            authors = [f"picture {box.image}" if box else author for box, author in pairs]
            tokens = replace(tokens, boxes=boxes, images=row.sight.images)
        return replace(tokens, authors=tuple(authors))

    def sentence(self, text: str, pair: str | None) -> Row:
        """Tokenise one text or a pair, with the tokenizer's own special tokens."""
        if self.source_language is None and str(getattr(self.optional, "src_lang", "")).startswith(
            "en"
        ):
            raise AltiError(
                f"The source would be tagged {self.tokenizer.src_lang}, which is only the "
                "tokenizer's default. Name its language with source_language=."
            )
        with self._tagged("src_lang", self.source_language):
            encoded = self._encoded(text=text, text_pair=pair)
        origins = None
        if self.tokenizer.is_fast:
            (found,), texts = encoded.encodings, (text,) if pair is None else (text, pair)
            origins = Origins(texts, found.sequence_ids, found.word_ids, found.offsets)
        types = encoded.get("token_type_ids") if self.conventions.segments > 1 else None
        return Row(list(encoded["input_ids"]), types, origins=origins)

    def after(self, context: Sequence[int] | str, text: str) -> list[int]:
        """Give the ids that the tokenizer gives `text` where it follows `context`."""
        if not isinstance(context, str):
            last = self.tokens(context[-_CONTEXT:])
            shown = (k for k in range(len(last)) if self.kind == "decoder" or not last.special[k])
            context = last.text(shown)
        if context and (ids := self._beyond(context, text)):
            return ids
        # The two merge, so the text is taken as it would follow something that it cannot join.
        alone = self.bare(text, self.kind == "encoder-decoder")
        spaces = len(text) - len(text.lstrip(" "))
        if context and self._spaces(alone) > spaces:
            attempts = (self._beyond(anchor, text) for anchor in ("\n", "0", "q"))
            return next((ids for ids in attempts if ids and self._spaces(ids) == spaces), alone)
        return alone[1:] if self._spaces(alone) > max(spaces, 1) else alone

    def token_after(self, context: Sequence[int] | str, text: str) -> list[int]:
        """Give `after`'s ids, unless those are several and the text is one token as a
        word alone.
        """
        ids = self.after(context, text)
        return alone if len(ids) > 1 and len(alone := self.after("", text)) == 1 else ids

    def _beyond(self, context: str, text: str) -> list[int]:
        before, both = (
            self.bare(t, self.kind == "encoder-decoder") for t in (context, context + text)
        )
        return both[len(before) :] if both[: len(before)] == before else []

    def _spaces(self, ids: list[int]) -> int:
        text = "".join(self._label(id)[1] for id in ids[:4])
        return len(text) - len(text.lstrip(" "))

    def translation(self, text: str, language: str | None) -> list[int]:
        self.language_id(language)
        with self._tagged("tgt_lang", language):
            return list(self._encoded(text_target=text)["input_ids"])

    def language_id(self, language: str | None) -> int | None:
        """Give the tag that chooses the target language, in models that have such tags."""
        if not hasattr(self.optional, "tgt_lang"):
            if language is not None:
                raise AltiError("This model has no language tags. Leave target_language out.")
            return None
        language = language or self.tokenizer.tgt_lang
        if language is None:
            raise AltiError(
                "This model translates into many languages. Name one, such as "
                "target_language='deu_Latn' (NLLB), 'de' (M2M100) or 'de_DE' (mBART)."
            )
        tag = getattr(self.tokenizer, "lang_code_to_token", {}).get(language, language)
        id = self.tokenizer.convert_tokens_to_ids(tag)
        if id not in self.special_ids or id == self.tokenizer.unk_token_id:
            raise AltiError(f"{language!r} is not among this model's language tags: see its card.")
        return int(id)

    @contextmanager
    def _tagged(self, side: str, language: str | None) -> Iterator[None]:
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
        return self._as_bytes(id) if _PARTIAL in string else string

    def _as_bytes(self, id: int) -> str:
        raw = self.tokenizer.convert_ids_to_tokens(id)
        if re.fullmatch("<0x..>", raw):
            return f"\\x{raw[3:5].lower()}"
        if not set(raw) <= _BYTES.keys():
            return self._label(id)[0]
        return bytes(map(_BYTES.__getitem__, raw)).decode(errors="backslashreplace")

    def tokens(self, ids: Sequence[int]) -> Tokens:
        labels = [self._label(id) for id in ids]
        pieces = [piece for _, piece in labels]
        for start, piece in enumerate(pieces):
            if _PARTIAL in piece:
                for stop in range(start + 2, min(start + 16, len(ids)) + 1):
                    if _PARTIAL not in (text := self._decode(ids[start:stop])):
                        pieces[start:stop] = [text] + [""] * (stop - start - 1)
                        break
                else:
                    pieces[start] = self._as_bytes(ids[start])
        special = tuple(id in self.special_ids and id != self.unknown for id in ids)
        strings = tuple(string for string, _ in labels)
        mask = self.special_id("mask")
        authors = tuple(
            "" if s and id != mask else USER for id, s in zip(ids, special, strict=True)
        )
        return Tokens(tuple(ids), strings, tuple(pieces), special, (False,) * len(ids), authors)

    @functools.cached_property
    def unknown(self) -> int | None:
        """The unknown token stands for text, unless it doubles as a marker."""
        id = self.special_id("unk")
        return None if id in (self.special_id("bos"), self.special_id("eos")) else id

    @functools.cached_property
    def _is_wordpiece(self) -> bool:
        model = getattr(getattr(self.optional, "backend_tokenizer", None), "model", None)
        return type(model).__name__ == "WordPiece"

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _label(self, id: int) -> tuple[str, str]:
        if id not in self._labels:
            raw = None if self.optional is None else self.optional.convert_ids_to_tokens(id)
            if raw is None:  # No tokenizer, or a row that only pads the embedding.
                string, piece = f"<{id}>", f" <{id}>"
            elif self._is_wordpiece:
                string, piece = raw, raw[2:] if raw.startswith("##") else f" {raw}"
            else:
                # Decoded alone, a SentencePiece token loses its space.
                spaced = raw.startswith(_WORD_START)
                string = piece = raw.replace(_WORD_START, " ") if spaced else self._decode([id])
            self._labels[id] = string, piece
        return self._labels[id]


def is_usable(tokenizer: Any) -> bool:
    """Tell whether a tokenizer knows any text. transformers 5 builds an empty one from no files."""
    return tokenizer is not None and len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1


def _authors(
    characters: Sequence[chats.Stretch], written: list[tuple[chats.Stretch, str]]
) -> tuple[str, ...]:
    """Give each token the author of the stretch that it overlaps, or else ""."""
    starts, authors = [start for (start, _), _ in written], []
    for start, stop in characters:
        k = bisect_right(starts, max(start, stop - 1)) - 1
        authors.append(written[k][1] if k >= 0 and start < written[k][0][1] else "")
    return tuple(authors)
