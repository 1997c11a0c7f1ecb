"""Turn each row of a run into the input that its method takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import AltiError
from ..methods.citations import cases
from ..request import questions
from ..request.questions import Question
from ..request.request import Request
from ..tables import Record, cells
from ..text import chats, inputs, targets
from ..text.positions import Row
from ..text.targets import Target
from .screening import Screen


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that affects a run's table, apart from the model and the input."""

    method: str
    prepend_bos: bool | None
    verbatim: bool
    ids: bool | None
    matrices: bool
    paper: bool
    invariant: bool | None
    target_language: str | None
    max_new_tokens: int
    source_language: str | None
    chat_options: Mapping[str, object] | None
    at: str | None
    metric: str | None  # "logprob", or "function"
    sources: str | None
    prefix: str | None
    embedder: str | None


@dataclass(frozen=True)
class Job:
    """One row, ready for its method. At most one of `question`, `target` and `case` is set."""

    index: int
    row: Row
    question: Question | None = None
    target: Target | None = None
    case: cases.CitationCase | None = None
    text: str = ""

    @property
    def length(self) -> int:
        return len(self.row.ids) + (len(self.target.ids) if self.target else 0)


@dataclass(frozen=True)
class Jobs:
    """Makes the job of each row."""

    request: Request
    settings: Settings
    reader: cells.Reader
    metric: Any  # One for all rows, or a list with one for each.
    screen: Screen | None
    input_folder: Path | None  # The input file's folder, where its images may be.

    @property
    def bos(self) -> bool | None:
        return self.request.bos(self.settings.prepend_bos)

    def trial(self) -> Job:
        """Return the job of a dummy row that any model can explain."""
        mask = getattr(self.request.vocabulary.tokenizer, "mask_token", None)
        fills_masks = self.request.host.kind == "encoder" and self.request.host.task.has_vocabulary
        text = mask if mask and fills_masks else "a"
        outputs = {"alti-plus": {"target": "a"}, "cite": {"answer": "a"}}
        values = {"text": text, "row": 0} | outputs.get(self.settings.method, {})
        return self.of(0, Record("a trial", values))

    def of(self, index: int, record: Record) -> Job:
        """Return a row's job. `index` is its place among the rows that are explained together."""
        settings, values = self.settings, record.values
        chat = cells.chat(record)
        text = values["text"] or ""
        if not text.strip():
            text = ""
        if "image" in values:
            if chat or not text or settings.prefix:
                raise AltiError("An image needs a question as plain text, and no prefix.")
            values = values | {"image": cells.image(values["image"], self.input_folder)}
            if settings.method != "cite":
                chat = [chats.user_message(self.reader.prompt(text), [values["image"]])]
        if settings.method == "cite":
            case = self._case(chat or text, values, record.forms)
            return Job(index, case.row, case=case)
        if self.screen and settings.prefix:
            if chat:
                raise AltiError("A chat takes no prefix. Put the instruction in its messages.")
            text = self.screen.prompt(text)

        reads_answers = settings.method not in ("alti", "alti-plus")
        answers: tuple[cells.Answer, cells.Answer] = None, None
        if chat:
            row = self._row(chat, values, None)
            # A template's trailing space stays where it is, so the answer gets none.
            preceding_text = (
                self.request.vocabulary.tokens(row.ids[-1:]).pieces[0].replace(" ", "\n")
            )
            if reads_answers:
                answers = self.reader.answers(record, preceding_text)
        else:
            preceding_text = text
            if reads_answers:
                answers = self.reader.answers(record, preceding_text)
            text = self.reader.prompt(text, answers)
            row = self._row(text, values, self.bos)

        if reads_answers:
            return Job(index, row, self._question(row, *answers, values["row"]))
        if settings.method == "alti-plus" and (row.reply or "target" in values):
            if row.reply and values.get("target"):
                raise AltiError(
                    "The chat ends with the assistant's message, and has a target too. Give one."
                )
            row, reply = row.without_reply()
            target = reply or self.reader.spaced(values["target"], preceding_text) or ""
            vocabulary, language = self.request.vocabulary, settings.target_language
            forced = targets.encode_target(vocabulary, row, target, language, "The target")
            return Job(index, row, target=forced, text=text)
        return Job(index, row, text=text)

    def _row(self, prompt: Any, values: dict[str, Any], bos: bool | None) -> Row:
        """Tokenise a text or a chat, with the row's second text if it has one."""
        if "pair" in values:
            prompt = prompt, self.reader.prompt(values["pair"] or "")
        return inputs.encode_single(self.request.vocabulary, prompt, bos)

    def _question(
        self, row: Row, answer: cells.Answer, incorrect: cells.Answer, number: int
    ) -> Question:
        metric = self.metric
        if isinstance(metric, list | tuple):
            metric = metric[number]
        language = self.settings.target_language
        return questions.parse_question(
            self.request, row, answer, incorrect, metric=metric, language=language
        )

    def _case(
        self, prompt: str | chats.Chat, values: dict[str, Any], forms: Mapping[str, str]
    ) -> cases.CitationCase:
        """Prepare a row for `cite`: a question with its context or image, or a whole prompt."""
        if forms.get("answer") in ("set", "blank"):
            raise AltiError(
                "The answer must be one text. Give it, or remove the column for the model's own."
            )
        if not isinstance(prompt, str):
            if values.get("context") or values.get("system"):
                raise AltiError(
                    "The row has messages, and a context or system prompt too. Give one."
                )
            return self._whole_prompt_case(prompt, values.get("answer"))
        images = [values["image"]] if "image" in values else []
        if not images and not (prompt and "context" in values):
            return self._whole_prompt_case(prompt, values.get("answer"))

        context = values.get("context") or ""
        passages = json.loads(context) if forms.get("context") == "passages" else [context]
        passages = [passage for passage in passages if passage.strip()]
        if not passages and not images:
            raise AltiError("The context is blank, so there is nothing to cite. Fill it in.")
        return cases.retrieval(
            self.request,
            prompt,
            passages,
            system=values.get("system"),
            unit=self.settings.sources,
            images=images,
            answer=values.get("answer"),
            limit=self.settings.max_new_tokens,
            prepend_bos=self.bos,
        )

    def _whole_prompt_case(
        self, prompt: str | chats.Chat, answer: str | None
    ) -> cases.CitationCase:
        """Prepare a row whose sources are parts of the prompt itself."""
        if isinstance(prompt, str):
            answer = self.reader.spaced(answer, prompt)
            prompt = self.reader.prompt(prompt)
        else:
            answer = self.reader.spaced(answer, "\n")  # The answer to a chat gets no leading space.
        unit = self.settings.sources or "sentences"
        if unit == "passages":
            unit = "messages"
        limit = self.settings.max_new_tokens
        return cases.prepare(self.request, prompt, answer, unit, limit=limit, prepend_bos=self.bos)
