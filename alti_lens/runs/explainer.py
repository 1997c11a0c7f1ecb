"""Explain a shard's rows. A row that fails gets an error message, and the others go on."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from ..errors import AltiError, check_choice, check_count, is_out_of_memory
from ..host.adapters import Host
from ..host.edits.metrics import signature
from ..methods import choice, registry
from ..methods.alti import logit, plus, shares
from ..methods.citations import cases, scoring
from ..methods.tokens import attribution
from ..request import metrics, readings
from ..request.questions import Question
from ..request.request import Request
from ..results import AltiResult, Attribution, Batch, Citations, LogitResult, PlusResult, sums
from ..tables import Record
from ..tables.cells import Reader
from ..text import inputs, sources
from .folder import ProbeNumbers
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
        **dict.fromkeys(("logit", "centred_logit", "bias", "sink", "probability"), _NUMBER),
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

Cells = dict[str, object]  # one row of the output, by column
RowResult = AltiResult | Attribution | Citations | LogitResult | PlusResult


class Explainer:
    """Runs one method on rows, and returns the results as the columns of a table."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        reader: Reader,
        *,
        direction: Any,
        metric: Any,
        n_rows: int,
        batch_tokens: int | None,
        input_folder: Path | None,
    ) -> None:
        """Check that the model supports the settings, and choose the output columns.

        Relative paths of images are looked up in `input_folder` too.
        """
        check_count("max_new_tokens", settings.max_new_tokens)
        self.settings = settings
        self.method = registry.for_commands()[settings.method]
        request = Request(
            host,
            measure="l2_norm" if settings.method == "l2-norm" else "l1",
            paper=settings.paper,
            invariant=settings.invariant,
            rows_alone=True,
            batch_tokens=batch_tokens,
        )
        self.request, self.metric = metrics.resolve(
            request.in_form(self.method.form), direction, metric, settings.at, n_rows
        )
        if settings.method not in _COLUMNS:
            choice.require_usable(host, self.method, "tokens")
        self.screen: Screen | None = None
        if settings.method == "alti-plus":
            plus.require_generator(self.request)
            self.screen = Screen(self.request, settings.prefix, settings.embedder)
        self.columns = self._output_columns()
        self.request.vocabulary.choose(settings.source_language, settings.chat_options)
        if settings.method == "cite":
            cases.require_decoder(self.request)
            units = (*sources.UNITS, "passages", "regions")
            check_choice("sources", settings.sources or "passages", units)
        self.jobs = Jobs(self.request, settings, reader, self.metric, self.screen, input_folder)
        self.info = self.request.about(self.jobs.trial().row)["info"]

    def _output_columns(self) -> dict[str, pa.DataType]:
        method = self.settings.method
        columns = _COMMON | _COLUMNS.get(method, _ATTRIBUTED)
        if self.screen:
            columns |= self.screen.columns
        if self.settings.matrices:
            columns |= _MATRICES.get(method, {})
        columns["error"] = pa.string()
        if self.request.host.tower and method != "cite":
            columns["boxes"] = _MATRIX
        return columns

    @property
    def invariant(self) -> bool:
        """The manifest's value of `invariant`. A method that ignores it records the default."""
        if self.request.invariant is None:
            return not self.settings.paper
        return self.request.invariant

    def signature(self) -> str | None:
        """Return a hash of the user's metric functions, or None if there are none.

        It tells apart metrics that `probe` cannot, such as two features that are both inactive in
        the first rows.
        """
        functions = self.metric if isinstance(self.metric, list | tuple) else [self.metric]
        if not callable(functions[0]):
            return None
        question = self.jobs.trial().question
        assert question is not None
        ((_, model_inputs, questions),) = readings.batches(self.request, [question], "")
        with torch.no_grad():
            activation = readings.read(self.request, model_inputs, questions)[0, 0]
        hashes = {metric: signature(metric, activation) for metric in dict.fromkeys(functions)}
        joined = "".join(hashes[metric] for metric in functions)
        return hashlib.sha256(joined.encode()).hexdigest()[:32]

    def probe(self, rows: list[Record]) -> ProbeNumbers:
        """Compute a few numbers for these rows, with which a resumed run recognises the model."""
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

    def explain(self, rows: list[Record], advance: Callable[[int], object]) -> pa.Table:
        """Return a table with a row for each of `rows`. `advance` gets counts of finished rows."""
        cells: dict[int, Cells] = {}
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

    def _fill(self, jobs: list[Job], cells: dict[int, Cells]) -> None:
        """Store each job's output in `cells`. A batch that fails is halved, to isolate bad rows."""
        try:
            rows = self._output_rows(jobs)
        except AltiError as error:
            reason = str(error)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) and isinstance(error, RuntimeError):
                raise
            reason = "Out of memory, even alone."
        else:
            for job, row in zip(jobs, rows, strict=True):
                cells[job.index] = row
            return
        # Outside the handler, so that the failed pass's tensors are freed first.
        if len(jobs) == 1:
            cells[jobs[0].index] = {"error": reason}
        else:
            self._fill(jobs[: len(jobs) // 2], cells)
            self._fill(jobs[len(jobs) // 2 :], cells)

    def _output_rows(self, jobs: list[Job]) -> list[Cells]:
        """Explain the jobs, and return their output rows as plain Python values."""
        results = self._explain(jobs)
        if self.screen:
            outputs = [result for result in results if isinstance(result, PlusResult)]
            computed = self.screen.cells(outputs, [job.text for job in jobs])
        else:
            computed = [self._computed_cells(result) for result in results]
        rows = []
        for result, cells in zip(results, computed, strict=True):
            cells["boxes"] = [box and list(box) for box in result._tokens.boxes] or None
            names = self.columns.keys() - {"error", "flagged"}
            for name in names - cells.keys():
                cells[name] = getattr(result, name)
            rows.append({name: inputs.plain(cells[name]) for name in names})
        return rows

    def _explain(self, jobs: list[Job]) -> Sequence[RowResult]:
        """Run the method, and return one result for each job."""
        request, settings = self.request, self.settings
        rows = [job.row for job in jobs]
        if settings.method == "cite":
            return [scoring.explain(request, job.case, None) for job in jobs if job.case]
        if settings.method == "alti":
            return shares.explain(request, rows, every_layer=True)
        if settings.method == "alti-plus":
            targets = [job.target for job in jobs if job.target]
            if not targets:
                targets = plus.generated(
                    request, rows, settings.max_new_tokens, settings.target_language
                )
            return plus.explain(request, rows, targets)
        questions = [job.question for job in jobs if job.question]
        if settings.method == "alti-logit":
            return list(map(_as_one, questions, logit.explain(request, questions)))
        return list(
            map(_as_one, questions, attribution.explain(request, questions, settings.method))
        )

    def _computed_cells(self, result: RowResult) -> Cells:
        """Return the cells that are not a field of the result. `Screen` does so for ALTI+."""
        if isinstance(result, AltiResult):
            tokens = result._tokens
            candidates = [
                share
                for k, share in enumerate(result.scores.tolist())
                if not tokens.special[k] and (tokens.authors[k] or self.settings.paper)
            ]
            cells: Cells = {"top_share": max(candidates, default=0)}
            if self.settings.matrices:
                cells["rollout"] = result.rollout()
            return cells
        if isinstance(result, Citations):
            return {
                "answer_text": result.answer,
                "asked": result._asked,
                "top_sources": [result.sources[k] for k in result.scores.argmax(1)],
                "support": result._support,
                "least_support": None if result._support is None else result.support.min(),
                "by_token": result._by_token,
            }
        assert not isinstance(result, PlusResult)
        return {
            "answer_token": result.answer,
            "incorrect_token": result.incorrect,
            "top_score": next((ranked.score for ranked in result.top(1)), 0),
        }


def _as_one(question: Question, result: LogitResult | Attribution | Batch[Any]) -> RowResult:
    """Add the results for a text's entities, or for a reply's tokens, into the row's one result."""
    if not isinstance(result, Batch):
        return result
    if not question.predictions:
        return result.sum()
    if isinstance(result[0], LogitResult):
        return sums.of_entities(result)
    return sums.add_results(
        result, answer="; ".join(filter(None, (part.answer for part in result)))
    )
