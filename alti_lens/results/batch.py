"""Several results, each without its padding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from ..errors import AltiError
from .base import Result, Scored, Shares
from .combining import aligned, check_alike, combine
from .grouping import Spans
from .intervals import RunningMean, with_bounds
from .shown import Shown, views

T = TypeVar("T")


class Batch(Shown, Sequence[T]):
    """A sequence of results. Make one from your own with `Batch(results)`.

    >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
    >>> len(batch), batch[1].str_tokens[-1]
    (2, ' dogs')
    """

    _KIND = "batch"

    def __init__(self, results: Iterable[T]) -> None:
        self._results = tuple(results)

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "Batch[T]": ...
    def __getitem__(self, index: int | slice) -> "T | Batch[T]":
        return Batch(self._results[index]) if isinstance(index, slice) else self._results[index]

    def __getattr__(self, name: str) -> Any:
        # `to_tokens` gives [1, n], and people then mean the one result.
        if name.startswith("_") or len(self) != 1:
            raise AttributeError(
                f"A Batch has no {name!r}. Index it, or use its mean() or stack()."
            )
        return getattr(self._results[0], name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batch) and self._results == other._results

    __hash__ = None  # type: ignore[assignment]

    def __sub__(self, other: "Batch[Any]") -> "Batch[T]":
        other = Batch([other]) if isinstance(other, Result) else other
        if not isinstance(other, Batch) or len(other) != len(self):
            raise AltiError(f"A batch of {len(self)} can only be subtracted from one like it.")
        pairs: Any = zip(self, other, strict=True)
        return Batch(a - b for a, b in pairs)

    def __repr__(self) -> str:
        kinds = " or ".join(dict.fromkeys(type(result).__name__ for result in self))
        return f"Batch({len(self)} x {kinds or 'nothing'})"

    def stack(self, name: str = "scores", pad: float | None = None) -> Tensor:
        """Stack one field of every result.

        Args:
            name: the field.
            pad: what fills out shorter ones.

        Returns:
            The tensors, on a new first axis.

        Raises:
            AltiError: if they differ in length and there is no `pad`.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> batch.stack("mlp").shape
        torch.Size([2, 12])
        """
        self._require_results()
        results: Sequence[Any] = self
        if all(isinstance(result, Result) and result._tokens.names for result in self):
            results = aligned(self, "stack") if _has_positions(self[0], name) else self
        tensors = [_field(result, name, pad) for result in results]
        shape = [max(sizes) for sizes in zip(*(u.shape for u in tensors), strict=True)]
        if all(list(u.shape) == shape for u in tensors):
            return torch.stack(tensors)
        if pad is None:
            raise AltiError(
                f"The results' {name} differ in length. Use stack({name!r}, pad=float('nan')), "
                "or inputs of one length."
            )
        stacked = torch.full((len(tensors), *shape), pad, dtype=torch.float32, device="cpu")
        for row, u in zip(stacked, tensors, strict=True):
            row[tuple(map(slice, u.shape))] = u
        return stacked

    @overload
    def mean(self, name: None = None) -> T: ...
    @overload
    def mean(self, name: str) -> Tensor: ...
    def mean(self, name: str | None = None) -> Any:
        """Give the mean over the results.

        Args:
            name: a field, such as "mlp".

        Returns:
            The mean result; or with a `name`, that field's mean.

        Raises:
            AltiError: if the results differ in kind or length.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> batch.mean().str_tokens[-1]
        ' keys|dogs'
        """
        self._require_results()
        results = [result for result in self if isinstance(result, Result)]
        if name is not None:
            if results:
                check_alike(results, "mean")
            return self.stack(name).mean(0)
        if len(results) != len(self):
            raise AltiError("This batch holds batches. Take the mean of each, or name a field.")
        return combine(results, lambda values: sum(values[1:], values[0]) / len(values), "mean")

    def intervals(self, name: str = "scores") -> Any:
        """Give 95% intervals of one field's mean over the results.

        Args:
            name: the field, such as "heads".

        Returns:
            A tidy table of the mean `score`, with the columns `low` and `high`.

        Raises:
            AltiError: for fewer than two results, or results that differ in kind or length.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> list(batch.intervals())
        ['src', 'token', 'score', 'low', 'high']
        """
        running = RunningMean().add(self.stack(name))
        if running.mean.ndim == 0:
            import pandas

            return with_bounds(pandas.DataFrame({"score": [float(running.mean)]}), running.error)
        first: Any = self.mean() if _has_positions(self[0], name) else self[0]
        frame = first.to_frame(name).assign(score=running.mean.flatten().numpy())
        return with_bounds(frame, running.error)

    def plot_intervals(self, name: str = "scores", k: int = 20, *, ax: Any = None) -> Any:
        """Draw the largest means of one field, with their 95% intervals as error bars.

        Args:
            name: the field, such as "heads".
            k: how many bars.
            ax: the matplotlib axes to draw in.

        Returns:
            A matplotlib figure.

        Raises:
            AltiError: without matplotlib, or as `intervals` does.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> batch.plot_intervals("heads").savefig("heads.pdf")
        """
        return views().plot_intervals(self, name, k, ax)

    def sum(self) -> T:
        """Give the sum of the results, such as those for the tokens of a `target`.

        Returns:
            One result. ALTI-Logit's parts still add up to its `logit`.

        Raises:
            AltiError: if the results differ in kind or length, or are shares.

        >>> parts = al.alti_logit(al.load("gpt2"), "I live in", target=" New York")
        >>> parts.sum().answer
        ' New York'
        """
        self._require_results()
        results: Any = self
        if not all(isinstance(one, Scored) and not isinstance(one, Shares) for one in self):
            raise AltiError("Only results of alti_logit and attribute add up. Use mean().")
        total = combine(results, lambda values: sum(values[1:], values[0]), "sum")
        if getattr(total, "answer", None) and len({result._tokens for result in results}) == 1:
            total = replace(total, answer="".join(result.answer for result in results))
        return total

    def merge(self, spans: Spans | Sequence[Spans] | None = None) -> "Batch[T]":
        """Merge each result's tokens into words or named spans.

        Args:
            spans: names, each with its text, positions or `Box`; "messages", for a chat; or
                "regions", for pictures. By default, words. A list has the spans of each result.

        Returns:
            A batch of the merged results; for a batch of one, that result.

        Raises:
            AltiError: if a span is not in a text, occurs twice or overlaps another.

        >>> parts = al.alti_logit(al.load("gpt2"), "I live in", target=" New York")
        >>> parts.merge({"who": "I live"})[1].str_tokens[1]
        'who'
        """
        results: Any = self
        each: Any = spans if isinstance(spans, list | tuple) else [spans] * len(self)
        if len(each) != len(self):
            raise AltiError(
                f"There are spans for {len(each)} of {len(self)} results. Give each its own."
            )
        merged = [result.merge(own) for result, own in zip(results, each, strict=True)]
        return merged[0] if len(merged) == 1 else Batch(merged)

    def _require_results(self) -> None:
        if not self:
            raise AltiError("The batch is empty.")


def _field(result: Any, name: str, pad: float | None) -> Tensor:
    if isinstance(result, Batch):
        return result.stack(name, pad)
    value = getattr(result, name, None)
    value = value() if name == "rollout" and value else value
    if not isinstance(value, Tensor):
        names = [k for k, v in vars(result).items() if isinstance(v, Tensor) and k[0] != "_"]
        raise AltiError(f"{type(result).__name__} has no tensor {name!r}. Use one of {names}.")
    return value


def _has_positions(result: Any, name: str) -> bool:
    return "src" in result._AXES.get(name, ())
