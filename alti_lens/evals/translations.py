"""Run ALTI+ on given translations (teacher forcing), for the tests that need a translator."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import AltiError
from ..methods.alti import plus
from ..request.request import Request
from ..results import PlusResult
from ..text import inputs, targets
from ..text.positions import Row
from ..text.targets import Target
from ..text.tokens import Groups
from . import samples


@dataclass(frozen=True)
class Translation:
    """A tokenised source, in its template, and its given translation."""

    index: int  # the row's index in the data
    source: list[int]
    target: Target
    words: Groups  # the positions of the source's own words, without the template's


class Translator:
    """A model with the template and language tags that make it translate."""

    def __init__(
        self,
        request: Request,
        template: str | None,
        source_language: str | None,
        target_language: str | None,
    ) -> None:
        host = request.host
        if host.kind == "encoder":
            raise AltiError(
                "This test needs a model that translates, such as google/flan-t5-small."
            )
        if template is None:
            template = host.family.translation_prompt
            if host.kind == "decoder":
                template = "German: {}\nEnglish:"
        if template.count("{}") != 1:
            raise AltiError(f"The template {template!r} must hold one {{}}, where the source goes.")
        request.vocabulary.choose(source_language, None)
        request.vocabulary.language_id(target_language)  # Refuses an unknown tag.
        self.request = request
        self.template = template
        self.target_language = target_language

    @property
    def note(self) -> str:
        """A sentence for the table that says what the model was given."""
        vocabulary = self.request.vocabulary
        tag = vocabulary.source_language or getattr(vocabulary.tokenizer, "src_lang", None)
        if tag:
            return f"The model's input is {self.template!r}, tagged {tag}."
        return f"The model's input is {self.template!r}."

    def encode(self, texts: Sequence[tuple[str, str]], skipped: Counter[str]) -> list[Translation]:
        """Tokenise (source, translation) pairs, and count the unusable ones in `skipped`."""
        # Count the template's words on either side of the source. The "x" stands for the source's
        # first or last word, to which punctuation of the template may be attached.
        prefix, suffix = self.template.split("{}")
        words_before = len(f"{prefix}x".split()) - 1
        words_after = len(f"x{suffix}".split()) - 1
        usable = []
        for index, (source, target) in enumerate(texts):
            if not source.strip() or not target.strip():
                skipped["the source or the translation is empty"] += 1
                continue
            try:
                ids, forced = self._tokenise(source.strip(), target.strip())
            except AltiError:
                skipped["the row is longer than the context, or has no tokens"] += 1
                continue
            words = self.request.vocabulary.tokens(ids).spoken_words()
            source_words = words[words_before : -words_after or None]
            if source_words:
                usable.append(Translation(index, ids, forced, source_words))
            else:
                skipped["the source has no tokens"] += 1
        return usable

    def _tokenise(self, source: str, target: str) -> tuple[list[int], Target]:
        """Return the ids of the filled template, and the translation to force."""
        vocabulary = self.request.vocabulary
        is_decoder = self.request.host.kind == "decoder"
        ids = inputs.encode_single(vocabulary, self.template.replace("{}", source)).ids
        if is_decoder:
            target = f" {target}"
        forced = targets.encode_target(vocabulary, Row(ids), target, self.target_language, "")
        # A decoder-only model holds the source and the translation in one context.
        inputs.check(vocabulary, ids + forced.ids if is_decoder else ids, "")
        return ids, forced

    def explain(
        self, pairs: Sequence[Translation], progress: bool
    ) -> Iterator[tuple[Sequence[Translation], list[PlusResult]]]:
        """Yield chunks of pairs with their ALTI+ results, ordered by length to save padding."""
        by_length = sorted(pairs, key=lambda pair: (len(pair.source) // 8, len(pair.target.ids)))
        with samples.progress_bar(len(pairs), "explaining", progress) as bar:
            for chunk in samples.chunks(by_length, 64):
                sources = [Row(pair.source) for pair in chunk]
                yield chunk, plus.explain(self.request, sources, [pair.target for pair in chunk])
                bar.update(len(chunk))
