"""Tokenise a target, which is the output to explain, and build the decoder input for it."""

from dataclasses import dataclass

from ..errors import AltiError
from . import inputs, padding
from .positions import Row
from .vocabulary import Conventions, Vocabulary


@dataclass(frozen=True)
class Target:
    """The token ids of an output to explain."""

    ids: list[int]
    # An encoder-decoder's first decoder input.
    start: int | None = None
    # How many of the first ids the model had no choice in: a language tag, or BART's <s>.
    forced: int = 0

    @property
    def decoder_input(self) -> list[int]:
        """The ids that the model reads to predict the target under teacher forcing."""
        return self.ids[:-1] if self.start is None else [self.start, *self.ids[:-1]]


def encode_target(
    vocabulary: Vocabulary, source: Row, item: object, language: str | None, name: str
) -> Target:
    """Return the target that the user passed as text or ids. `name` is its name in errors."""
    conventions = vocabulary.conventions
    if inputs.is_ids(item):
        ids = _as_labels(vocabulary, source, [inputs.plain(id) for id in item])
    elif not isinstance(item, str):
        raise AltiError(f"{name} must be text or token ids, not {type(item).__name__}.")
    elif vocabulary.kind == "decoder":
        inputs.check_text(item, name)
        ids = vocabulary.after(source.shown, item)
    else:
        inputs.check_text(item.strip(), name)
        ids = vocabulary.translation(item, language)
    inputs.check(vocabulary, ids, name)
    _refuse_unknown(vocabulary, ids, item, name)
    if vocabulary.kind == "decoder":
        return Target(ids)
    # mBART starts from its labels' last token: the end of sentence, or the language tag.
    ends_on_marker = ids[-1] in vocabulary.special_ids or conventions.decoder_start is None
    if conventions.starts_from_last_label and ends_on_marker:
        start = ids[-1]
    else:
        start = _start(conventions)
    return Target(ids, start, count_forced(vocabulary, ids))


def _as_labels(vocabulary: Vocabulary, source: Row, ids: list[int]) -> list[int]:
    """Remove what `generate` returns around its output: the prompt or start token, and padding."""
    if vocabulary.kind == "decoder":
        start, stop = source.margins[0], source.margins[0] + len(source.ids)
        if len(ids) > stop + source.margins[1] and ids[start:stop] == source.ids:
            ids = ids[stop + source.margins[1] :]
    else:
        # A language tag or a BOS at the start is a real label too, so only these are removed.
        never_labels = vocabulary.special_id("pad"), vocabulary.special_id("eos")
        start_token = vocabulary.conventions.decoder_start
        if len(ids) > 1 and ids[0] == start_token and start_token in never_labels:
            ids = ids[1:]
    return padding.without_padding(vocabulary, ids)


def _refuse_unknown(vocabulary: Vocabulary, ids: list[int], item: object, name: str) -> None:
    """Refuse a target of which more than half becomes the unknown token."""
    if vocabulary.unknown not in ids:
        return
    tokens = vocabulary.tokens(ids)
    words = [k for k in range(len(ids)) if not tokens.special[k] and tokens.pieces[k].strip()]
    known = [k for k in words if ids[k] != vocabulary.unknown]
    if isinstance(item, str):  # One unknown token may stand for a whole sentence.
        known_characters = "".join(tokens.text(known).split())
        all_characters = "".join(item.split())
        is_mostly_known = 2 * len(known_characters) >= len(all_characters)
    else:
        is_mostly_known = 2 * len(known) >= len(words)
    if not is_mostly_known:
        raise AltiError(
            f"{name} is mostly outside the model's vocabulary, so it would read unknown tokens in "
            "its place. Use a model that knows this language."
        )


def opening(vocabulary: Vocabulary, language: str | None) -> list[int]:
    """Return an encoder-decoder's decoder input before the model has chosen any token."""
    forced = vocabulary.conventions.forced_first
    if language is not None or forced is None:
        forced = vocabulary.language_id(language)
        if forced is not None and vocabulary.translation("a", language)[-1] == forced:
            return [forced]  # mBART-25 puts the tag last, and so starts from it.
    start = _start(vocabulary.conventions)
    if forced is None:
        return [start]
    return [start, forced]


def with_prefix(
    vocabulary: Vocabulary, prefix: object, language: str | None, name: str
) -> list[int]:
    """Return an encoder-decoder's decoder input after the model has generated `prefix`."""
    if prefix is None or prefix in ("", []):
        return opening(vocabulary, language)
    target = encode_target(vocabulary, Row([]), prefix, language, name)
    ids, eos = target.ids, vocabulary.special_id("eos")
    if isinstance(prefix, str) and eos in ids:
        last_eos = len(ids) - 1 - ids[::-1].index(eos)
        ids = ids[:last_eos]
    assert target.start is not None
    inputs.check(vocabulary, [target.start, *ids], name)
    return [target.start, *ids]


def _start(conventions: Conventions) -> int:
    if conventions.decoder_start is None:
        raise AltiError("The model's config has no decoder_start_token_id. Set it.")
    return conventions.decoder_start


def count_forced(vocabulary: Vocabulary, ids: list[int]) -> int:
    """Return 1 if a target starts with a forced token, such as a language tag, and otherwise 0."""
    tokenizer = vocabulary.optional
    tags = {vocabulary.conventions.forced_first}
    if hasattr(tokenizer, "tgt_lang"):
        tags |= vocabulary.special_ids - {tokenizer.eos_token_id, tokenizer.unk_token_id}
    elif vocabulary.conventions.target_opens_with_bos:
        tags.add(vocabulary.special_id("bos"))
    return int(ids[0] in tags and len(ids) > 1)
