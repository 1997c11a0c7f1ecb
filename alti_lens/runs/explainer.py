"""Explain a shard's rows. A row that fails gets its reason, and the others go on."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from ..api import choose
from ..errors import AltiError, check_choice, check_count, is_out_of_memory, warn
from ..host.adapters import Host
from ..host.edits.metrics import signature
from ..methods.alti import logit, plus
from ..methods.alti import shares as alti
from ..methods.citations import cases
from ..methods.citations import scoring as cite
from ..methods.tokens import attribution as attribute
from ..request import metrics, questions, readings
from ..request.questions import Question
from ..request.request import Request
from ..results import Batch, sums
from ..text import chats, inputs, sources, targets
from ..text.positions import Row
from ..text.targets import Target
from .screening import Screen
from .source import FORMS, Source

_NUMBER, _NUMBERS, _TEXTS = pa.float32(), pa.list_(pa.float32()), pa.list_(pa.string())
_MATRIX = pa.list_(_NUMBERS)
_COMMON = {"str_tokens": _TEXTS, "token_ids": pa.list_(pa.int32()), "scores": _NUMBERS}
_COLUMNS = {
    "alti": {"pos": pa.int32(), "top_share": _NUMBER, "sink": _NUMBER},
    "alti-logit": {
        "answer_token": pa.string(),
        "incorrect_token": pa.string(),
        **dict.fromkeys(("logit", "bias", "sink", "probability"), _NUMBER),
        "mlp": _NUMBERS,
    },
    "alti-plus": {
        "target_text": pa.string(),
        "target_tokens": _TEXTS,
        "target_ids": pa.list_(pa.int32()),
        **dict.fromkeys(("hallucination", "logprob"), _NUMBER),
        "token_hallucination": _NUMBERS,
        "sink": _NUMBERS,
        "flagged": pa.bool_(),
    },
    "cite": {
        "answer_text": pa.string(),
        **dict.fromkeys(("sources", "statements", "top_sources"), _TEXTS),
        "scores": _MATRIX,
        "measured": pa.list_(pa.list_(pa.bool_())),
        "asked": pa.string(),
        "support": _NUMBERS,
        "least_support": _NUMBER,
    },
}
# Every other method of `al.attribute` has these.
_ATTRIBUTED = {"answer_token": pa.string(), "incorrect_token": pa.string(), "top_score": _NUMBER}
METHODS = tuple(dict.fromkeys((*_COLUMNS, *attribute.METHODS, "best")))
_MATRICES = {
    "alti": {"rollout": _MATRIX, "layers": pa.list_(_MATRIX)},
    "alti-logit": {"by_layer": _MATRIX, "direct": pa.list_(_MATRIX)},
    "alti-plus": {"source_shares": _MATRIX, "prefix_shares": _MATRIX},
    "cite": {"by_token": _MATRIX},
}
MATRIX_COLUMNS = {name for columns in _MATRICES.values() for name in columns}
_SECOND_TEXTS = ("pair", "text_pair", "text2", "hypothesis", "passage", "context")
_PICTURES = ("image", "images", "image_path", "picture")
# Forward passes between two updates of the progress bar.
_PASSES = 2


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that changes a run's table, apart from the model and the input."""

    method: str
    prepend_bos: bool | None
    verbatim: bool
    matrices: bool
    paper: bool
    invariant: bool | None
    target_language: str | None
    max_new_tokens: int
    source_language: str | None
    chat_options: Mapping[str, Any] | None
    at: str | None
    metric: str | None  # "logprob", or "function"
    sources: str | None
    prefix: str | None
    embedder: str | None


@dataclass(frozen=True)
class _Job:
    index: int
    row: Row
    question: Question | None = None
    target: Target | None = None
    case: cases.Answered | None = None
    text: str = ""

    @property
    def length(self) -> int:
        return len(self.row.ids) + (len(self.target.ids) if self.target else 0)


def roles_for(host: Host, rows: Source) -> Sequence[str]:
    """Give the roles of a run's columns, some of which depend on the model.

    A column `pair` is the second text for a task head, and a column `image` holds paths for a model
    that sees pictures. For any other model they are carried along.
    """
    if "image" in rows.roles:
        host.vocabulary.require_vision()
    elif host.setting("vision_config") and (
        name := next((name for name in rows.types if name.casefold() in _PICTURES), None)
    ):
        if name != "image" or rows.types[name] != pa.string():
            raise AltiError(
                f"The column {name!r} may hold pictures. If it holds their paths, say "
                f"--image-column {name} (in Python, columns=). If not, give it another name."
            )
        host.vocabulary.require_vision()
        return (*rows.roles, "image")
    if "pair" in rows.roles and not host.vocabulary.conventions.reads_pairs:
        raise AltiError(f"{host.name} reads one text, not a pair. Join the two in one column.")
    name = next((name for name in rows.types if name.casefold() in _SECOND_TEXTS), None)
    if not name or "pair" in rows.roles or host.task.has_vocabulary:
        return rows.roles
    if name == "pair" and rows.types[name] == pa.string():
        return (*rows.roles, "pair")
    raise AltiError(
        f"The column {name!r} may be the second text of a pair. If so, say --pair-column {name} "
        "(in Python, columns=). If not, give it another name."
    )


def method_for(host: Host, method: str | None, rows: Source, aims: bool) -> str:
    has_answer, has_target = (
        bool({"answer", "incorrect"} & rows.types.keys()),
        "target" in rows.types,
    )
    method = method and check_choice("method", method, METHODS)
    if aims and method in ("alti", "alti-plus", "cite"):
        raise AltiError(f"{method} takes no direction=, metric= or at=. Leave them or it out.")
    method = method or ("alti-logit" if aims else None)
    if has_target and not host.task.has_vocabulary and "target" in rows.layout.required:
        raise AltiError(
            "This model generates no target. For the second text of a pair, use --pair-column."
        )
    if method is None and has_answer and has_target:
        raise AltiError("The input has both answers and targets. Choose with --method.")
    if method is None and has_target and host.kind != "encoder":
        targets = set(rows.shard(0)["target"].to_pylist())
        if rows.rows > 1 and targets <= {"0", "1", "-1"}:
            raise AltiError(
                "The column 'target' holds labels, not text to force. Rename it, or give --method "
                "alti-plus if they are text."
            )
    is_asked = ("text", "chat") in rows.forms or "image" in rows.roles
    generates = (has_target or is_asked) and host.kind != "encoder"
    if method == "best":
        return attribute.best(host)
    return method or choose(host, has_answer, generates, "pair" in rows.roles)


def check_forms(host: Host, rows: Source, verbatim: bool) -> None:
    """Refuse integers that could be token ids or digits, and warn of blank contrasts."""
    for role in ("answer", "incorrect"):
        if (role, "integer") in rows.forms and host.task.has_vocabulary and not verbatim:
            cells = {cell for cell in rows.shard(0)[role].to_pylist() if cell}
            if all(len(host.vocabulary.token_after("a", f" {cell}")) == 1 for cell in cells):
                raise AltiError(
                    f"The column {role!r} holds integers, which could be digits or token ids. For "
                    "digits, store the column as text. For ids, pass verbatim=True."
                )
    if ("incorrect", "blank") in rows.forms:
        warn(
            "Some rows have a blank incorrect answer, so theirs is a lone logit, not a difference."
        )


class Explainer:
    def __init__(
        self,
        host: Host,
        settings: Settings,
        batch_tokens: int | None,
        aim: Any,
        beside: Path | None = None,
    ) -> None:
        """Prepare a run's call and columns.

        `beside` is the input file's folder, where its pictures may be.
        """
        self.beside = beside
        check_count("max_new_tokens", settings.max_new_tokens)
        self.settings = settings
        request = Request(
            host,
            measure="l2_norm" if settings.method == "l2-norm" else "l1",
            paper=settings.paper,
            invariant=settings.invariant,
            rows_alone=True,
            batch_tokens=batch_tokens,
        )
        is_shares = settings.method in ("alti", "alti-plus", "l2-norm")
        self.request = request.for_shares() if is_shares else request.for_logits()
        self.request, self.metric = metrics.resolve(self.request, *aim)
        self.bos = self.request.bos(settings.prepend_bos)
        self.columns = _COMMON | _COLUMNS.get(settings.method, _ATTRIBUTED)
        if settings.method not in _COLUMNS:
            attribute.require_usable(self.request, settings.method)
        if settings.method == "alti-plus":
            plus.require_generator(self.request)
            self.screen = Screen(self.request, settings.prefix, settings.embedder)
            self.columns |= self.screen.columns
        self.columns |= _MATRICES.get(settings.method, {}) if settings.matrices else {}
        self.columns["error"] = pa.string()
        if host.tower and settings.method != "cite":
            self.columns["boxes"] = _MATRIX
        self.request.vocabulary.choose(settings.source_language, settings.chat_options)
        if settings.method == "cite":
            cases.require_decoder(self.request)
            check_choice(
                "sources", settings.sources or "passages", (*sources.UNITS, "passages", "regions")
            )
        self.info = self.request.about(self._job(0, self._trial()).row)["info"]

    def signature(self) -> str | None:
        """Hash the user's metrics. Two features that are off in the first rows differ by this."""
        each = self.metric if isinstance(self.metric, list | tuple) else [self.metric]
        if not callable(each[0]):
            return None
        question = self._job(0, self._trial()).question
        assert question is not None
        ((_, feed, asked),) = readings.batches(self.request, [question], "")
        with torch.no_grad():
            like = readings.read(self.request, feed, asked)[0, 0]
        signatures = {metric: signature(metric, like) for metric in dict.fromkeys(each)}
        return hashlib.sha256("".join(map(signatures.__getitem__, each)).encode()).hexdigest()[:32]

    def probe(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Compute a few numbers for these rows, by which a resumed run knows the model."""
        groups: list[list[float]] = []
        for row in rows:
            cells = self.explain([row], lambda _: None).to_pylist()[0]
            groups.append(
                torch.tensor(cells["scores"] or [], device="cpu").flatten()[-32:].tolist()
            )
            groups.append([cells.get(k) or 0 for k in ("logit", "logprob")])
        numbers = [number for group in groups for number in group]
        if not any(numbers):
            # What is wrong with the model or the settings must stop the run, not fail every row.
            self._explain([self._job(0, self._trial())])
        return {
            "numbers": numbers,
            "groups": [len(group) for group in groups],
            "tolerance": 2e-3 if self.request.host.weight.element_size() > 2 else 5e-2,
        }

    def explain(self, rows: list[dict[str, Any]], advance: Callable[[int], Any]) -> pa.Table:
        cells: dict[int, dict[str, Any]] = {}
        jobs = []
        for index, row in enumerate(rows):
            try:
                jobs.append(self._job(index, row))
            except AltiError as error:
                cells[index] = {"error": str(error)}
        advance(len(cells))

        # Rows with a target and rows without one go through different calls.
        for forced in (True, False):
            chosen = [job for job in jobs if (job.target is not None) == forced]
            groups = self.request.group([job.length for job in chosen])
            for start in range(0, len(groups), _PASSES):
                batch = [chosen[k] for group in groups[start : start + _PASSES] for k in group]
                self._fill(batch, cells)
                advance(len(batch))
        schema = pa.schema(self.columns)
        return pa.Table.from_pylist([cells[index] for index in range(len(rows))], schema)

    def _trial(self) -> dict[str, Any]:
        mask = getattr(self.request.vocabulary.tokenizer, "mask_token", None)
        fills_masks = self.request.host.kind == "encoder" and self.request.host.task.has_vocabulary
        text = mask if mask and fills_masks else "a"
        more = {"alti-plus": {"target": "a"}, "cite": {"answer": "a"}}
        return {"text": text, "row": 0, FORMS: "{}"} | more.get(self.settings.method, {})

    def _job(self, index: int, cells: dict[str, Any]) -> _Job:
        settings, vocabulary, forms = (
            self.settings,
            self.request.vocabulary,
            json.loads(cells[FORMS]),
        )
        text = cells["text"] if (cells["text"] or "").strip() else ""
        is_chat = forms.get("text") == "chat"
        if "image" in cells:
            if is_chat or not text or settings.prefix:
                raise AltiError("A picture needs a question as plain text, and no prefix.")
            cells = cells | {"image": self._picture(cells["image"])}
            if settings.method != "cite":
                text, is_chat = json.dumps([chats.asking(text, [cells["image"]])]), True
        if settings.method == "cite":
            case = self._case(json.loads(text) if is_chat else text, cells, forms)
            return _Job(index, case.row, case=case)
        if settings.prefix:
            if is_chat:
                raise AltiError("A chat takes no prefix. Put the instruction in its messages.")
            text = self.screen.prompt(text)
        given = json.loads(text) if is_chat else text
        given = (given, cells["pair"] or "") if "pair" in cells else given
        row = inputs.one(vocabulary, given, None if is_chat else self.bos)
        context = vocabulary.tokens(row.ids[-1:]).pieces[0] if is_chat else text
        if settings.method not in ("alti", "alti-plus"):
            if forms.get("answer") == "blank":
                raise AltiError(
                    "The answer is blank. Fill it in, or remove the column to explain each "
                    "top prediction."
                )
            answer, incorrect = (
                self._answer(cells.get(r), forms.get(r), context) for r in ("answer", "incorrect")
            )
            metric = (
                self.metric[cells["row"]] if isinstance(self.metric, list | tuple) else self.metric
            )
            row = row.without_reply()[0] if answer is None else replace(row, reply=None)
            return _Job(
                index,
                row,
                questions.ask(
                    self.request,
                    row,
                    answer,
                    incorrect,
                    metric=metric,
                    language=settings.target_language,
                ),
            )
        if settings.method == "alti-plus" and (row.reply or "target" in cells):
            if row.reply and cells.get("target"):
                raise AltiError(
                    "The chat ends with the assistant's message, and has a target too. Give one."
                )
            row, reply = row.without_reply()
            target = reply or self._spaced(cells["target"], context) or ""
            forced = targets.given(vocabulary, row, target, settings.target_language, "The target")
            return _Job(index, row, target=forced, text=text)
        return _Job(index, row, text=text)

    def _picture(self, cell: str | None) -> str:
        """Find a row's picture, beside the input file or from the working folder."""
        if not cell:
            raise AltiError("The image is blank. Give a picture's path.")
        paths = [
            Path(folder, os.path.expanduser(cell.strip())) for folder in (self.beside or ".", ".")
        ]
        found = {os.path.realpath(path) for path in paths if os.path.isfile(path)}
        if len(found) > 1:
            raise AltiError(f"{cell} could be {' or '.join(sorted(found))}. Give its whole path.")
        return found.pop() if found else cell

    def _case(self, text: Any, cells: dict[str, Any], forms: dict[str, str]) -> cases.Answered:
        settings, answer = self.settings, cells.get("answer")
        limit, unit, bos = settings.max_new_tokens, settings.sources, self.bos
        if forms.get("answer") in ("set", "blank"):
            raise AltiError(
                "The answer must be one text. Give it, or remove the column for the model's own."
            )
        if not isinstance(text, str) and (cells.get("context") or cells.get("system")):
            raise AltiError("The row has messages, and a context or system prompt too. Give one.")
        pictures = [cells["image"]] if "image" in cells else []
        if not pictures and (not text or "context" not in cells or not isinstance(text, str)):
            answer = self._spaced(answer, text if isinstance(text, str) else " ")
            unit = "messages" if unit == "passages" else unit or "sentences"
            return cases.prepare(self.request, text, answer, unit, limit=limit, prepend_bos=bos)
        given = cells.get("context") or ""
        passages = json.loads(given) if forms.get("context") == "passages" else [given]
        if not (passages := [passage for passage in passages if passage.strip()]) and not pictures:
            raise AltiError("The context is blank, so there is nothing to cite. Fill it in.")
        return cases.retrieval(
            self.request,
            text,
            passages,
            system=cells.get("system"),
            unit=unit,
            pictures=pictures,
            answer=answer,
            limit=limit,
            prepend_bos=bos,
        )

    def _answer(self, cell: Any, form: str | None, context: str) -> Any:
        if form == "set":
            return {
                self._spaced(item, context) if isinstance(item, str) else item
                for item in json.loads(cell)
            }
        return int(cell) if form == "integer" else self._spaced(cell, context)

    def _spaced(self, cell: str | None, text: str) -> str | None:
        """Give a word the leading space that spreadsheets lose, unless the text ends in one."""
        if cell is None or self.settings.verbatim or not cell.strip():
            return cell
        if self.request.vocabulary.conventions.reads_pairs or self.request.host.kind != "decoder":
            return cell.strip()
        return inputs.spaced(cell, text)

    def _fill(self, jobs: list[_Job], cells: dict[int, dict[str, Any]]) -> None:
        try:
            results, names = self._explain(jobs), self.columns.keys() - {"error", "flagged"}
            made = (
                self.screen.cells(results, [job.text for job in jobs])
                if self.settings.method == "alti-plus"
                else map(self._cells, results)
            )
            for job, result, own in zip(jobs, results, made, strict=True):
                own = own | {"boxes": [box and list(box) for box in result._tokens.boxes] or None}
                cells[job.index] = {
                    n: inputs.plain(own[n] if n in own else getattr(result, n)) for n in names
                }
            return
        except (AltiError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, AltiError) else "Out of memory, even alone."
        # Outside the handler, so that the failed pass's tensors are freed first.
        if len(jobs) == 1:
            cells[jobs[0].index] = {"error": reason}
        else:
            self._fill(jobs[: len(jobs) // 2], cells)
            self._fill(jobs[len(jobs) // 2 :], cells)

    def _explain(self, jobs: list[_Job]) -> list[Any]:
        settings, rows = self.settings, [job.row for job in jobs]
        if settings.method == "cite":
            return [cite.explain(self.request, job.case, None) for job in jobs if job.case]
        if settings.method == "alti":
            return alti.explain(self.request, rows, every_layer=True)
        if settings.method == "alti-logit":
            whys = logit.explain(self.request, [job.question for job in jobs if job.question])
            return [sums.of_entities(why) if isinstance(why, Batch) else why for why in whys]
        if settings.method != "alti-plus":
            return self._attributed([job.question for job in jobs if job.question])
        wanted = [job.target for job in jobs if job.target]
        limit, language = settings.max_new_tokens, settings.target_language
        return plus.explain(
            self.request, rows, wanted or plus.generated(self.request, rows, limit, language)
        )

    def _attributed(self, asked: list[Question]) -> list[Any]:
        results = attribute.explain(self.request, asked, self.settings.method)
        return [
            sums.added(one, answer="; ".join(filter(None, (r.answer for r in one))))
            if isinstance(one, Batch)
            else one
            for one in results
        ]

    def _cells(self, result: Any) -> dict[str, Any]:
        """Give the cells that are not a field of the result."""
        if self.settings.method == "alti":
            tokens = result._tokens
            shares = zip(result.scores.tolist(), tokens.special, tokens.authors, strict=True)
            is_paper = self.settings.paper
            ranked = (s for s, special, author in shares if not special and (author or is_paper))
            own = {"top_share": max(ranked, default=0)}
            return own | ({"rollout": result.rollout()} if self.settings.matrices else {})
        if self.settings.method != "cite":
            best = next((ranked.score for ranked in result.top(1)), 0)
            return {
                "answer_token": result.answer,
                "incorrect_token": result.incorrect,
                "top_score": best,
            }
        return {
            "answer_text": result.answer,
            "asked": result._asked,
            "top_sources": [result.sources[k] for k in result.scores.argmax(1)],
            "least_support": result.support.min(),
            "by_token": result._by_token,
        }
