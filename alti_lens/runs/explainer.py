"""Explain a shard's rows. A row that fails gets its reason, and the others go on."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from ..errors import AltiError, check_choice, check_count, is_out_of_memory
from ..host.adapters import Host
from ..host.edits.metrics import signature
from ..methods import choice, registry
from ..methods.alti import logit, plus
from ..methods.alti import shares as alti
from ..methods.citations import cases
from ..methods.citations import scoring as cite
from ..methods.tokens import attribution as attribute
from ..request import metrics, readings
from ..request.questions import Question
from ..request.request import Request
from ..results import Batch, LogitResult, sums
from ..tables import Record
from ..tables.cells import Reader
from ..text import inputs, sources
from .jobs import Job, Jobs, Settings
from .screening import Screen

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
_MATRICES = {
    "alti": {"rollout": _MATRIX, "layers": pa.list_(_MATRIX)},
    "alti-logit": {"by_layer": _MATRIX, "direct": pa.list_(_MATRIX)},
    "alti-plus": {"source_shares": _MATRIX, "prefix_shares": _MATRIX},
    "cite": {"by_token": _MATRIX},
}
MATRIX_COLUMNS = {name for columns in _MATRICES.values() for name in columns}
# Forward passes between two updates of the progress bar.
_PASSES = 2


class Explainer:
    def __init__(
        self,
        host: Host,
        settings: Settings,
        batch_tokens: int | None,
        aim: Any,
        reader: Reader,
        beside: Path | None = None,
    ) -> None:
        """Prepare a run's call and columns.

        `beside` is the input file's folder, where its pictures may be.
        """
        check_count("max_new_tokens", settings.max_new_tokens)
        self.settings, self.method = settings, registry.for_commands()[settings.method]
        request = Request(
            host,
            measure="l2_norm" if settings.method == "l2-norm" else "l1",
            paper=settings.paper,
            invariant=settings.invariant,
            rows_alone=True,
            batch_tokens=batch_tokens,
        )
        self.request, self.metric = metrics.resolve(request.in_form(self.method.form), *aim)
        screen = None
        self.columns = _COMMON | _COLUMNS.get(settings.method, _ATTRIBUTED)
        if settings.method not in _COLUMNS:
            choice.require_usable(host, self.method, "tokens")
        if settings.method == "alti-plus":
            plus.require_generator(self.request)
            screen = self.screen = Screen(self.request, settings.prefix, settings.embedder)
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
        self.jobs = Jobs(self.request, settings, reader, self.metric, screen, beside)
        self.info = self.request.about(self.jobs.trial().row)["info"]

    @property
    def invariant(self) -> bool:
        """The form for the manifest. A method that has no form records the default."""
        chosen = self.request.invariant
        return not self.settings.paper if chosen is None else chosen

    def signature(self) -> str | None:
        """Hash the user's metrics. Two features that are off in the first rows differ by this."""
        each = self.metric if isinstance(self.metric, list | tuple) else [self.metric]
        if not callable(each[0]):
            return None
        question = self.jobs.trial().question
        assert question is not None
        ((_, model_inputs, asked),) = readings.batches(self.request, [question], "")
        with torch.no_grad():
            like = readings.read(self.request, model_inputs, asked)[0, 0]
        signatures = {metric: signature(metric, like) for metric in dict.fromkeys(each)}
        return hashlib.sha256("".join(map(signatures.__getitem__, each)).encode()).hexdigest()[:32]

    def probe(self, rows: list[Record]) -> dict[str, Any]:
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
            self._explain([self.jobs.trial()])
        return {
            "numbers": numbers,
            "groups": [len(group) for group in groups],
            "tolerance": 2e-3 if self.request.host.weight.element_size() > 2 else 5e-2,
        }

    def explain(self, rows: list[Record], advance: Callable[[int], Any]) -> pa.Table:
        cells: dict[int, dict[str, Any]] = {}
        jobs = []
        for index, row in enumerate(rows):
            try:
                jobs.append(self.jobs.of(index, row))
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

    def _fill(self, jobs: list[Job], cells: dict[int, dict[str, Any]]) -> None:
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

    def _explain(self, jobs: list[Job]) -> list[Any]:
        settings, rows = self.settings, [job.row for job in jobs]
        if settings.method == "cite":
            return [cite.explain(self.request, job.case, None) for job in jobs if job.case]
        if settings.method == "alti":
            return alti.explain(self.request, rows, every_layer=True)
        asked = [job.question for job in jobs if job.question]
        if settings.method == "alti-logit":
            return [*map(_as_one, asked, logit.explain(self.request, asked))]
        if settings.method != "alti-plus":
            return [*map(_as_one, asked, attribute.explain(self.request, asked, settings.method))]
        wanted = [job.target for job in jobs if job.target]
        limit, language = settings.max_new_tokens, settings.target_language
        return plus.explain(
            self.request, rows, wanted or plus.generated(self.request, rows, limit, language)
        )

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


def _as_one(question: Question, result: Any) -> Any:
    """Add the results for a text's entities, or for a reply's tokens, into the row's one result."""
    if not isinstance(result, Batch):
        return result
    if not question.predictions:
        return result.sum()
    if isinstance(result[0], LogitResult):
        return sums.of_entities(result)
    return sums.added(result, answer="; ".join(filter(None, (one.answer for one in result))))
