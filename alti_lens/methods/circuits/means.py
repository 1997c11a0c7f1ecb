"""The baseline of mean ablation: each node's mean output over some reference prompts.

Wang et al. (2022) take that mean at each position of a template, so that ablation removes what
varies between the prompts and keeps the template itself. So tokens are sorted into classes, and
each token gets the mean of its class:

    by position   the tokens at one position, in prompts of one length
    by span       the tokens of one named span; the first token and the last are classes too
    pooled        all tokens, which is what the MIB benchmark calls the mean
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ...errors import AltiError, advice, option
from ...host.interventions.edges import Activations, Recorded
from ...request.pairs import Pair
from ...request.questions import Objective, Question
from .batch import GraphBatch

Grouped = Literal["position", "span", "pooled"]
_KEPT_ANSWERS = 16  # Each forced answer has means of its own, and this many are held at a time.


@dataclass(frozen=True)
class _Table:
    """The mean activations of each class of token."""

    index: dict[Hashable, int]
    means: Activations  # With the classes in the place of the rows and positions.


class Means:
    """The means over the `reference` prompts. `batches` turns prompts into batches to run."""

    def __init__(
        self,
        reference: Sequence[Pair],
        grouped: Grouped,
        batches: Callable[[Sequence[Pair]], Iterator[GraphBatch]],
    ) -> None:
        self.reference, self.grouped, self.batches = reference, grouped, batches
        self._table = functools.lru_cache(_KEPT_ANSWERS)(self._measure)

    def __call__(self, batch: GraphBatch, _clean: Recorded) -> Activations:
        mask, rows = batch.clean[batch.request.last].mask, []
        for pair, is_real in zip(batch.pairs, mask, strict=True):
            forced = pair.question.row.shown[pair.question.length :]
            table = self._table(() if self.grouped == "pooled" else tuple(forced))
            classes = torch.zeros_like(is_real, dtype=torch.int64)  # Padding may have any.
            indices = [table.index[key] for key in self._classes(pair)]
            classes[is_real] = classes.new_tensor(indices)
            rows.append([means[classes.to(means.device)] for means in table.means.by_token()])
        stacked = [torch.stack(tensors) for tensors in zip(*rows, strict=True)]
        return table.means.with_tensors(stacked)

    def require_means_for(self, pairs: Sequence[Pair], is_own_reference: bool) -> None:
        """Refuse prompts that have no mean, or whose mean would be their own activations."""
        distinct = {tuple(pair.question.row.ids): pair for pair in self.reference}.values()
        counts = Counter(key for pair in distinct for key in set(self._classes(pair)))
        fewest = 2 if is_own_reference and self.grouped != "pooled" else 1
        for k, pair in enumerate(pairs):
            if all(counts[key] >= fewest for key in self._classes(pair)):
                continue
            kind = f"of its length, {pair.question.length} tokens"
            remedy = "Give more prompts of each length, or spans= to take a mean for each span"
            if self.grouped == "span":
                kind, remedy = "with the same kinds of token", "Give more prompts"
            others = "other" if is_own_reference else "reference"
            remedy = advice(
                f"{remedy}. reference= takes the mean over other prompts",
                "Give more prompts of each length",
            )
            raise AltiError(
                f"Mean ablation takes a mean for each {self.grouped}, and row {k} has no {others} "
                f"prompt {kind}. {remedy}. {option('ablate', 'pooled-mean')} takes one mean for "
                "all positions."
            )

    def _classes(self, pair: Pair) -> list[Hashable]:
        """Return the class of each token of a prompt, and of the answer that is forced after it."""
        length, forced = pair.question.length, pair.question.forced
        if self.grouped == "pooled":
            return ["all"] * (length + forced)
        if self.grouped == "position":
            return [(length, position) for position in range(length + forced)]
        # Outside the named spans, the attention sink and the predicting token are unlike the rest.
        classes: list[Hashable] = list(pair.groups.of)
        rest = len(pair.groups.tokens) - 1
        for position, name in ((-1, "last"), (0, "first")):
            if classes[position] == rest:
                classes[position] = name
        return classes + [("answer", position) for position in range(forced)]

    @torch.no_grad()
    def _measure(self, forced: tuple[int, ...]) -> _Table:
        """Run the reference prompts with these answer tokens after them, and average by class."""
        prompts = []
        for pair in self.reference:
            row = pair.question.row.followed_by(forced)
            question = Question(row, [Objective(len(row.shown) - 1)], forced=len(forced))
            prompts.append(replace(pair, question=question, corrupted=row))
        counts = Counter(key for pair in prompts for key in self._classes(pair))
        index = {key: k for k, key in enumerate(counts)}

        means: list[Tensor] = []
        for batch in self.batches(prompts):
            activations = batch.model.activations(batch.model.record(batch.reader(batch.clean)))
            is_real = batch.clean[batch.request.last].mask
            keys = [key for pair in batch.pairs for key in self._classes(pair)]
            classes = torch.tensor([index[key] for key in keys], device="cpu")
            tensors = [
                tensor[is_real.to(tensor.device)].float() for tensor in activations.by_token()
            ]
            means = means or [tensor.new_zeros(len(index), *tensor.shape[1:]) for tensor in tensors]
            for total, tensor in zip(means, tensors, strict=True):
                total.index_add_(0, classes.to(total.device), tensor)
        for total in means:
            total.flatten(1).div_(total.new_tensor(list(counts.values()))[:, None])
        return _Table(index, activations.with_tensors(means))
