"""Explain a shard's rows. A row that fails gets its reason, and the others go on."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from ..calls import questions
from ..calls.call import Call
from ..calls.questions import Question
from ..errors import AltiError, check_choice, check_count
from ..explain import alti, choose, logit, plus
from ..host.adapters import Host
from ..text import inputs, targets
from ..text.positions import Row
from ..text.targets import Target

_NUMBER, _NUMBERS, _TEXTS = pa.float32(), pa.list_(pa.float32()), pa.list_(pa.string())
_MATRIX = pa.list_(_NUMBERS)
_COMMON = {"str_tokens": _TEXTS, "token_ids": pa.list_(pa.int32()), "scores": _NUMBERS}
_COLUMNS = {
    "alti": {"pos": pa.int32(), "top_share": _NUMBER},
    "alti-logit": {
        "answer_token": pa.string(),
        "incorrect_token": pa.string(),
        **dict.fromkeys(("logit", "bias"), _NUMBER),
        "mlp": _NUMBERS,
    },
    "alti-plus": {
        "target_text": pa.string(),
        "target_tokens": _TEXTS,
        **dict.fromkeys(("hallucination", "logprob"), _NUMBER),
        "token_hallucination": _NUMBERS,
    },
}
_MATRICES = {
    "alti": {"rollout": _MATRIX, "layers": pa.list_(_MATRIX)},
    "alti-logit": {"by_layer": _MATRIX, "direct": pa.list_(_MATRIX)},
    "alti-plus": {"source_shares": _MATRIX, "prefix_shares": _MATRIX},
}
# Forward passes between two updates of the progress bar.
_PASSES = 2


@dataclass(frozen=True)
class Settings:
    """All that changes a run's table, apart from the model and the input."""

    method: str
    prepend_bos: bool | None
    verbatim: bool
    matrices: bool
    invariant: bool
    target_language: str | None
    max_new_tokens: int


@dataclass(frozen=True)
class _Job:
    index: int
    row: Row
    question: Question | None = None
    target: Target | None = None

    @property
    def length(self) -> int:
        return len(self.row.ids) + (len(self.target.ids) if self.target else 0)


def method_for(kind: str, method: str | None, columns: list[str]) -> str:
    has_answer = "answer" in columns or "incorrect" in columns
    if method is None and has_answer and "target" in columns:
        raise AltiError("The input has both answers and targets. Choose with --method.")
    method = method or choose(kind, has_answer, "target" in columns and kind != "encoder")
    return check_choice("method", method, _COLUMNS)


class Explainer:
    def __init__(self, host: Host, settings: Settings, batch_tokens: int) -> None:
        check_count("max_new_tokens", settings.max_new_tokens)
        self.settings = settings
        self.call = Call(host, invariant=settings.invariant, batch_tokens=batch_tokens)
        self.columns = _COMMON | _COLUMNS[settings.method]
        self.columns |= _MATRICES[settings.method] if settings.matrices else {}
        self.columns["error"] = pa.string()
        if settings.method == "alti-plus":
            plus.require_generator(self.call)
        # What is wrong with the model or the settings must stop the run, not fail every row.
        trial = {"text": self._trial_text()} | (
            {"target": "a"} if settings.method == "alti-plus" else {}
        )
        self.info = self._explain([self._job(0, trial)])[0].info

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
            groups = self.call.group([job.length for job in chosen])
            for start in range(0, len(groups), _PASSES):
                batch = [chosen[k] for group in groups[start : start + _PASSES] for k in group]
                self._fill(batch, cells)
                advance(len(batch))
        schema = pa.schema(self.columns)
        return pa.Table.from_pylist([cells[index] for index in range(len(rows))], schema)

    def _trial_text(self) -> str:
        mask = getattr(self.call.vocabulary.tokenizer, "mask_token", None)
        return mask if mask and self.call.host.kind == "encoder" else "a"

    def _job(self, index: int, row: dict[str, Any]) -> _Job:
        text, language = row["text"] or "", self.settings.target_language
        encoded = inputs.one(
            self.call.vocabulary, text if text.strip() else "", self.settings.prepend_bos
        )
        answer, incorrect, target = (
            self._spaced(row.get(r), text) for r in ("answer", "incorrect", "target")
        )
        if self.settings.method == "alti-logit":
            return _Job(
                index,
                encoded,
                questions.ask(self.call, encoded, answer, incorrect, language=language),
            )
        if self.settings.method == "alti-plus" and "target" in row:
            forced = targets.given(
                self.call.vocabulary, encoded, target or "", language, "The target"
            )
            return _Job(index, encoded, target=forced)
        return _Job(index, encoded)

    def _spaced(self, cell: str | None, text: str) -> str | None:
        """Spreadsheets lose a leading space, so a word gets one unless the text ends in one."""
        if cell is None or self.settings.verbatim or not cell.strip():
            return cell
        cell = cell.rstrip()
        if self.call.host.kind != "decoder":
            return cell.strip()
        word = cell.lstrip()
        if word[0].isalnum() and unicodedata.east_asian_width(word[0]) != "W":
            return word if text[-1:].isspace() else f" {word}"
        return cell

    def _fill(self, jobs: list[_Job], cells: dict[int, dict[str, Any]]) -> None:
        try:
            for job, result in zip(jobs, self._explain(jobs), strict=True):
                cells[job.index] = self._cells(result)
            return
        except (AltiError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_out_of_memory(error):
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
        if settings.method == "alti":
            return alti.explain(self.call, rows, every_layer=True)
        if settings.method == "alti-logit":
            return logit.explain(self.call, [job.question for job in jobs if job.question])
        wanted = [job.target for job in jobs if job.target]
        limit, language = settings.max_new_tokens, settings.target_language
        return plus.explain(
            self.call, rows, wanted or plus.generated(self.call, rows, limit, language)
        )

    def _cells(self, result: Any) -> dict[str, Any]:
        if self.settings.method == "alti":
            special = torch.tensor(result._tokens.special)
            own = {"top_share": result.scores.masked_fill(special, 0).max()}
            own |= {"rollout": result.rollout()} if self.settings.matrices else {}
        elif self.settings.method == "alti-logit":
            own = {"answer_token": result.answer, "incorrect_token": result.incorrect}
        else:
            verdict = result.hallucination()
            own = {
                "hallucination": verdict.score,
                "token_hallucination": verdict.token_scores,
                "logprob": verdict.logprob,
                "source_shares": result.source,
                "prefix_shares": result.prefix,
            }
        names = self.columns.keys() - {"error"}
        return {n: inputs.plain(own[n] if n in own else getattr(result, n)) for n in names}


def _is_out_of_memory(error: RuntimeError) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in words)
