"""Explain a shard's rows. A row that fails gets its reason, and the others go on."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from ..calls import questions
from ..calls.call import Call, check_count
from ..errors import AltiError, check_choice
from ..explain import choose
from ..explain.alti import alti
from ..explain.logit import alti_logit
from ..explain.plus import alti_plus
from ..text import inputs, targets
from ..text.inputs import Row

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
    ids: Any
    answer: int | None = None
    incorrect: int | None = None
    target: list[int] | None = None

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.target or ())


def method_for(kind: str, method: str | None, columns: list[str]) -> str:
    has_answer = "answer" in columns or "incorrect" in columns
    if method is None and has_answer and "target" in columns:
        raise AltiError("The input has both answers and targets. Choose with --method.")
    method = method or choose(kind, has_answer, "target" in columns and kind != "encoder")
    check_choice("method", method, tuple(_COLUMNS))
    return method


class Task:
    def __init__(self, model: Any, settings: Settings, batch_tokens: int) -> None:
        check_count("max_new_tokens", settings.max_new_tokens)
        self.model, self.settings, self.batch_tokens = model, settings, batch_tokens
        self.call = Call(model, "l1", settings.invariant, None, batch_tokens, False)
        self.columns = _COMMON | _COLUMNS[settings.method]
        self.columns |= _MATRICES[settings.method] if settings.matrices else {}
        self.columns["error"] = pa.string()
        # What is wrong with the model or the settings must stop the run, not fail every row.
        ids = self._encode(self._trial_text()).ids
        target = [ids[-1]] if settings.method == "alti-plus" else None
        if self.call.host.kind == "encoder-decoder":
            targets.opening(self.call.vocabulary, settings.target_language)
        self.info = self._explain([_Job(0, ids, target=target)])[0].info

    def explain(self, rows: list[dict[str, Any]], advance: Callable[[int], Any]) -> pa.Table:
        found: dict[int, dict[str, Any]] = {}
        jobs = []
        for index, row in enumerate(rows):
            try:
                jobs.append(self._job(index, row))
            except AltiError as error:
                found[index] = {"error": str(error)}
        advance(len(found))

        # Rows with a target and rows without one go through different calls.
        for forced in (True, False):
            chosen = [job for job in jobs if (job.target is not None) == forced]
            groups = self.call.group([job.length for job in chosen])
            for start in range(0, len(groups), _PASSES):
                batch = [chosen[k] for group in groups[start : start + _PASSES] for k in group]
                self._fill(batch, found)
                advance(len(batch))
        schema = pa.schema(self.columns)
        return pa.Table.from_pylist([found[index] for index in range(len(rows))], schema)

    def _trial_text(self) -> str:
        mask = getattr(self.call.vocabulary.tokenizer, "mask_token", None)
        return mask if mask and self.call.host.kind == "encoder" else "a"

    def _encode(self, text: str) -> Row:
        return inputs.encode(self.call.vocabulary, text, self.settings.prepend_bos, what="text")[0][
            0
        ]

    def _job(self, index: int, row: dict[str, Any]) -> _Job:
        text, language = row["text"] or "", self.settings.target_language
        encoded = self._encode(text if text.strip() else "")
        answer, incorrect, target = (
            self._spaced(row.get(r), text) for r in ("answer", "incorrect", "target")
        )
        if self.settings.method == "alti-logit":
            asked = questions.ask(self.call, language, encoded, answer, incorrect, -1, None, None)
            good, bad = (ids[0] if ids else None for ids in (asked.answers, asked.incorrect))
            return _Job(index, encoded.ids, good, bad)
        if self.settings.method == "alti-plus" and "target" in row:
            forced = targets.given(self.call.vocabulary, target or "", language, "The target")
            return _Job(index, encoded.ids, target=forced.ids)
        return _Job(index, encoded.ids)

    def _spaced(self, cell: str | None, text: str) -> str | None:
        """Spreadsheets lose a leading space, so a word gets one unless the text ends in one."""
        if cell is None or self.settings.verbatim or not cell.strip():
            return cell
        cell = cell.rstrip()
        if (
            self.call.host.kind != "decoder"
            and "Roberta" not in type(self.call.host.inner).__name__
        ):
            return cell.strip()
        word = cell.lstrip()
        if word[0].isalnum() and unicodedata.east_asian_width(word[0]) != "W":
            return word if text[-1:].isspace() else f" {word}"
        return cell

    def _fill(self, jobs: list[_Job], found: dict[int, dict[str, Any]]) -> None:
        try:
            for job, result in zip(jobs, self._explain(jobs), strict=True):
                found[job.index] = self._cells(result)
            return
        except (AltiError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, AltiError) else "Out of memory, even alone."
        # Outside the handler, so that the failed pass's tensors are freed first.
        if len(jobs) == 1:
            found[jobs[0].index] = {"error": reason}
        else:
            self._fill(jobs[: len(jobs) // 2], found)
            self._fill(jobs[len(jobs) // 2 :], found)

    def _explain(self, jobs: list[_Job]) -> Any:
        settings, ids = self.settings, [job.ids for job in jobs]
        common: dict[str, Any] = {
            "invariant": settings.invariant,
            "batch_tokens": self.batch_tokens,
            "progress": False,
        }
        if settings.method == "alti":
            return alti(self.model, ids, **common)
        common["target_language"] = settings.target_language
        if settings.method == "alti-logit":
            answers, incorrect = [job.answer for job in jobs], [job.incorrect for job in jobs]
            return alti_logit(self.model, ids, answers, incorrect, **common)
        forced = [job.target for job in jobs if job.target] or None
        return alti_plus(self.model, ids, forced, max_new_tokens=settings.max_new_tokens, **common)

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
