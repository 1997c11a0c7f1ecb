"""`Batch`: the results for several inputs, each without its padding."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import Tensor

from ..errors import AltiError
from .base import Result, Scored, Shares
from .combining import aligned, check_alike, combine
from .grouping import Spans
from .intervals import RunningMean, with_bounds
from .shown import OutputMethods, views

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

T = TypeVar("T")


class Batch(OutputMethods, Sequence[T]):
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
        if isinstance(index, slice):
            return Batch(self._results[index])
        return self._results[index]

    def __getattr__(self, name: str) -> Any:
        # `to_tokens` returns shape [1, n], so a batch of one stands in for its only result.
        if name.startswith("_") or len(self) != 1:
            raise AttributeError(
                f"A Batch has no {name!r}. Index it, or use its mean() or stack()."
            )
        return getattr(self._results[0], name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batch) and self._results == other._results

    __hash__ = None  # type: ignore[assignment]

    def __sub__(self, other: "Batch[Any]") -> "Batch[T]":
        if isinstance(other, Result):
            other = Batch([other])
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
            name: the field, such as "scores" or "heads".
            pad: the value that pads shorter tensors at their end.

        Returns:
            The tensors, on a new first axis.

        Raises:
            AltiError: if they differ in length and there is no `pad`.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> batch.stack("mlp").shape
        torch.Size([2, 12])
        """
        self._require_results()
        results: Sequence[object] = self
        singles = self._single_results()
        has_spans = len(singles) == len(self) and all(result._tokens.names for result in singles)
        if has_spans and _has_positions(singles[0], name):
            results = aligned(singles, "stack")
        tensors = [_field(result, name, pad) for result in results]
        shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
        if all(list(tensor.shape) == shape for tensor in tensors):
            return torch.stack(tensors)
        if pad is None:
            raise AltiError(
                f"The results' {name} differ in length. Use stack({name!r}, pad=float('nan')), "
                "or inputs of one length."
            )
        stacked = torch.full((len(tensors), *shape), pad, dtype=torch.float32, device="cpu")
        for row, tensor in zip(stacked, tensors, strict=True):
            row[tuple(map(slice, tensor.shape))] = tensor
        return stacked

    @overload
    def mean(self, name: None = None) -> T: ...
    @overload
    def mean(self, name: str) -> Tensor: ...
    def mean(self, name: str | None = None) -> object:
        """Return the mean over the results.

        Args:
            name: a field, such as "mlp".

        Returns:
            A result that holds the means. If you pass a `name`, only that field's mean.

        Raises:
            AltiError: if the results differ in kind or length.

        >>> batch = al.alti_logit(al.load("gpt2"), ["The keys", "The dogs"], " are", " is")
        >>> batch.mean().str_tokens[-1]
        ' keys|dogs'
        """
        self._require_results()
        results = self._single_results()
        if name is not None:
            if results:
                check_alike(results, "mean")
            return self.stack(name).mean(0)
        if len(results) != len(self):
            raise AltiError("This batch holds batches. Take the mean of each, or name a field.")
        return combine(results, lambda values: _total(values) / len(values), "mean")

    def intervals(self, name: str = "scores") -> "DataFrame":
        """Return 95% confidence intervals of one field's mean over the results.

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
        # Its table supplies the labels. The tokens of a mean list the alternatives.
        first: Any = self[0]
        if _has_positions(first, name):
            first = self.mean()
        frame = first.to_frame(name).assign(score=running.mean.flatten().numpy())
        return with_bounds(frame, running.error)

    def plot_intervals(
        self, name: str = "scores", k: int = 20, *, ax: "Axes | None" = None
    ) -> "Figure":
        """Draw the largest means of one field, with their 95% confidence intervals as error bars.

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
        """Return the sum of the results, such as those for the tokens of a `target`.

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
        if any(not isinstance(result, Scored) or isinstance(result, Shares) for result in self):
            raise AltiError("Only results of alti_logit and attribute add up. Use mean().")
        total = combine(results, _total, "sum")
        if getattr(total, "answer", None) and len({result._tokens for result in results}) == 1:
            total = replace(total, answer=_joined(result.answer for result in results))
        return total

    def on_prompt(self) -> "Batch[T]":
        """Return the results for the tokens of a `target`, each over the prompt's tokens alone.

        Returns:
            A batch in which each result has what the target's earlier tokens add in `from_answer`.

        Raises:
            AltiError: if the results are not those of one `target`.

        >>> parts = al.alti_logit(al.load("gpt2"), "I live in", target=" New York")
        >>> parts.on_prompt()[1].str_tokens[-1]
        ' in'
        """
        if not self._is_one_answer:
            raise AltiError(
                "These results are not for the tokens of one answer. Call al.alti_logit or "
                "al.attribute with a target= of several tokens, and merge() only afterwards."
            )
        results: Any = self
        length = len(results[0]._tokens) - len(self) + 1
        return Batch(result._on_prompt(length) for result in results)

    @property
    def _is_one_answer(self) -> bool:
        """Whether each result predicts the next token of one input, up to and past its end."""
        results: list[Any] = self._single_results()
        if len(results) < max(2, len(self)) or len({type(result) for result in results}) > 1:
            return False
        tokens = results[0]._tokens
        first = len(tokens) - len(results)
        return (
            hasattr(results[0], "_on_prompt")
            and first >= 0
            and all(map(_spells, tokens.strings[first + 1 :], results))
            and all(result._tokens == tokens and not result.incorrect for result in results)
            and all(result._read_position == k for k, result in enumerate(results, first))
            and len({result._explains for result in results}) == 1
        )

    def merge(self, spans: Spans | Sequence[Spans] | None = None) -> "Batch[T]":
        """Merge each result's tokens into words or named spans.

        Args:
            spans: a dict from each span's name to its text, positions or `Box`. "messages" merges
                each message of a chat, and "regions" each region of an image. By default, tokens
                merge into words. Pass a list to give each result its own spans.

        Returns:
            A batch of the merged results. A batch of one returns that result itself.

        Raises:
            AltiError: if a span is not in a text, occurs twice or overlaps another.

        >>> parts = al.alti_logit(al.load("gpt2"), "I live in", target=" New York")
        >>> parts.merge({"who": "I live"})[1].str_tokens[1]
        'who'
        """
        results: Any = self
        spans_by_result: Sequence[object] = [spans] * len(self)
        if isinstance(spans, list | tuple):
            spans_by_result = spans
        if len(spans_by_result) != len(self):
            raise AltiError(
                f"There are spans for {len(spans_by_result)} of {len(self)} results. "
                "Give each its own."
            )
        pairs = zip(results, spans_by_result, strict=True)
        merged = [result.merge(its_spans) for result, its_spans in pairs]
        return merged[0] if len(merged) == 1 else Batch(merged)

    def _single_results(self) -> list[Result]:
        """Return the items that are results, and not batches themselves."""
        return [result for result in self if isinstance(result, Result)]

    def _require_results(self) -> None:
        if not self:
            raise AltiError("The batch is empty.")


def _total(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])


def _spells(token: str, result: Any) -> bool:
    """Tell whether a token is a result's answer. A part of a character has no text to compare."""
    return result.answer is not None and (token == result.answer or "\ufffd" in token)


def _joined(answers: Iterable[str]) -> str:
    """Join tokens' texts, and make characters of the escaped bytes that belong together."""

    def decoded(match: re.Match[str]) -> str:
        return bytes.fromhex(match[0].replace("\\x", "")).decode(errors="backslashreplace")

    return re.sub(r"(\\x[89a-f][0-9a-f])+", decoded, "".join(answers))


def _field(result: object, name: str, pad: float | None) -> Tensor:
    """Return a result's tensor of this name. For a nested batch, return their stack."""
    if isinstance(result, Batch):
        return result.stack(name, pad)
    value = getattr(result, name, None)
    if name == "rollout" and value:
        value = value()
    if not isinstance(value, Tensor):
        names = [k for k, v in vars(result).items() if isinstance(v, Tensor) and k[0] != "_"]
        raise AltiError(f"{type(result).__name__} has no tensor {name!r}. Use one of {names}.")
    return value


def _has_positions(result: Result, name: str) -> bool:
    return "src" in result._AXES.get(name, ())
