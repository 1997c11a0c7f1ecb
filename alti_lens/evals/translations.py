"""Force a model through given translations."""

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
    index: int  # among the given rows
    source: list[int]
    target: Target
    words: Groups  # the positions of the source's own words, without the template's


class Translator:
    def __init__(
        self, request: Request, template: str | None, source: str | None, language: str | None
    ) -> None:
        host = request.host
        if host.kind == "encoder":
            raise AltiError(
                "This test needs a model that translates, such as google/flan-t5-small."
            )
        if template is None:
            template = host.family.translation_prompt
            template = "German: {}\nEnglish:" if host.kind == "decoder" else template
        if template.count("{}") != 1:
            raise AltiError(f"The template {template!r} must hold one {{}}, where the source goes.")
        request.vocabulary.choose(source, None)
        request.vocabulary.language_id(language)
        self.request, self.template, self.language = request, template, language

    @property
    def note(self) -> str:
        vocabulary = self.request.vocabulary
        tag = vocabulary.source_language or getattr(vocabulary.tokenizer, "src_lang", None)
        return f"The model's input is {self.template!r}{f', tagged {tag}' if tag else ''}."

    def pairs(self, texts: Sequence[tuple[str, str]], skipped: Counter[str]) -> list[Translation]:
        vocabulary, is_decoder = self.request.vocabulary, self.request.host.kind == "decoder"
        before, after = (f"{self.template.split('{}')[0]}x", f"x{self.template.split('{}')[1]}")
        first, last = len(before.split()) - 1, 1 - len(after.split())
        usable = []
        for index, (source, target) in enumerate(texts):
            if not source.strip() or not target.strip():
                skipped["the source or the translation is empty"] += 1
                continue
            try:
                ids = inputs.one(vocabulary, self.template.replace("{}", source.strip())).ids
                forced = targets.given(
                    vocabulary,
                    Row(ids),
                    (" " if is_decoder else "") + target.strip(),
                    self.language,
                    "",
                )
                inputs.check(vocabulary, ids + forced.ids * is_decoder, "")
            except AltiError:
                skipped["the row is longer than the context, or has no tokens"] += 1
                continue
            if own := vocabulary.tokens(ids).spoken_words()[first : last or None]:
                usable.append(Translation(index, ids, forced, own))
            else:
                skipped["the source has no tokens"] += 1
        return usable

    def explained(
        self, pairs: Sequence[Translation], progress: bool
    ) -> Iterator[tuple[list[Translation], list[PlusResult]]]:
        """Explain pairs in chunks of similar length, and so not in the given order."""
        by_length = sorted(pairs, key=lambda pair: (len(pair.source) // 8, len(pair.target.ids)))
        with samples.bar(len(pairs), "explaining", progress) as bar:
            for chunk in samples.chunks(by_length, 64):
                yield (
                    chunk,
                    plus.explain(
                        self.request, [Row(p.source) for p in chunk], [p.target for p in chunk]
                    ),
                )
                bar.update(len(chunk))
