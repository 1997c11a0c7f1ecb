"""Text to ids and back, by the model's tokenizer. `to_tokens` drops and moves special tokens."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import AltiError
from ..trace import Kind
from .tokens import Tokens

Chat = Sequence[Mapping[str, Any]]
_PARTIAL = "\ufffd"
_WORD_START = "\u2581"


@dataclass(frozen=True)
class Conventions:
    """What a model expects of its input, beyond what its tokenizer says."""

    kind: Kind
    d_vocab: int
    n_ctx: int | None
    segments: int
    prepend_bos: bool
    special_ids: Mapping[str, Any]  # for a model without a tokenizer
    decoder_start: int | None
    forced_first: int | None  # a first target token that the model has no choice in
    starts_from_last_label: bool
    target_opens_with_bos: bool


class Vocabulary:
    def __init__(self, tokenizer: Any, conventions: Conventions) -> None:
        self.optional, self.conventions, self.kind = tokenizer, conventions, conventions.kind
        self._labels: dict[int, tuple[str, str]] = {}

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
        cls = self.special_id("cls") if self.kind == "encoder" else None
        return self.special_id("bos") if cls is None else cls

    def bare(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def prompt(self, text: str, prepend_bos: bool | None) -> list[int]:
        ids, bos = self.bare(text), self.special_id("bos")
        if prepend_bos and bos is None:
            raise AltiError("This model has no BOS token. Leave prepend_bos out.")
        if prepend_bos is None:
            prepend_bos = self.conventions.prepend_bos
        return [bos, *ids] if prepend_bos and bos is not None and ids[:1] != [bos] else ids

    def chat(self, messages: Chat) -> list[int]:
        if not getattr(self.tokenizer, "chat_template", None):
            raise AltiError("This model has no chat template. Give its prompt as a string.")
        if not all({"role", "content"} <= message.keys() for message in messages):
            raise AltiError("Each chat message needs a 'role' and a 'content'.")
        options = {"tokenize": False, "add_generation_prompt": True}
        return self.bare(self.tokenizer.apply_chat_template(list(messages), **options))

    def sentence(self, text: str, pair: str | None) -> tuple[list[int], list[int] | None]:
        """Ids with the tokenizer's special tokens, and the segment of each."""
        encoded = self.tokenizer(text, pair, verbose=False)
        return list(encoded["input_ids"]), encoded.get("token_type_ids")

    def continuation(self, text: str) -> list[int]:
        ids = self.bare(text)
        # SentencePiece adds a space of its own before the one that the text starts with.
        if text.startswith(" ") and not text.startswith("  ") and len(ids) > 1:
            first, second = self.tokenizer.convert_ids_to_tokens(ids[:2])
            if first == _WORD_START and second.startswith(_WORD_START):
                return ids[1:]
        return ids

    def translation(self, text: str, language: str | None) -> list[int]:
        with self._target_language(language):
            return list(self.tokenizer(text_target=text, verbose=False)["input_ids"])

    def language_id(self, language: str | None) -> int | None:
        """The tag that chooses the target language, in models that have such tags."""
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
    def _target_language(self, language: str | None) -> Iterator[None]:
        if self.language_id(language) is None or language is None:
            yield
            return
        before, self.tokenizer.tgt_lang = self.tokenizer.tgt_lang, language
        try:
            yield
        finally:
            self.tokenizer.tgt_lang = before

    def string(self, id: int) -> str:
        return self._label(id)[0]

    def tokens(self, ids: Sequence[int]) -> Tokens:
        labels = [self._label(id) for id in ids]
        pieces = [piece for _, piece in labels]
        for start, piece in enumerate(pieces):
            if _PARTIAL in piece:
                for stop in range(start + 2, min(start + 16, len(ids)) + 1):
                    if _PARTIAL not in (text := self._decode(ids[start:stop])):
                        pieces[start:stop] = [text] + [""] * (stop - start - 1)
                        break
        special = tuple(id in self.special_ids and id != self._unknown for id in ids)
        return Tokens(tuple(ids), tuple(string for string, _ in labels), tuple(pieces), special)

    @functools.cached_property
    def _unknown(self) -> int | None:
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
    """From a folder without tokenizer files, transformers 5 builds one that knows no text."""
    return tokenizer is not None and len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1
