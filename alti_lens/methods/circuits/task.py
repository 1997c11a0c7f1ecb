"""A circuit's task: its prompts, its objective and its kind of ablation, in batches."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError, check_choice, option
from ...host.interventions.edges import SplitModel
from ...kernels.buffers import keep_freed_memory
from ...request import memory, pairs, readings
from ...request.argument_types import Labels, Mask, NamedSpans
from ...request.memory import MemoryNeeds
from ...request.objective import ObjectiveArguments
from ...request.pairs import Pair, PairBatch
from ...request.questions import Objective, Question
from ...request.request import Request
from ...results.circuit import ANSWER, KL_DIVERGENCE
from ...text.inputs import Input
from ...trace.graph import ROLES
from ..registry import ABLATIONS
from .batch import Baseline, GraphBatch, corrupted_run, zeros
from .means import Grouped, Means

_OUTPUT_BYTES = 2**28  # The bytes that the senders' outputs of one batch may take.


@dataclass(frozen=True)
class TaskBatch:
    """Some pairs of a task, as the runs whose scores add up to theirs."""

    indices: list[int]  # The pairs' indices in the task.
    owners: list[int]  # Each run's pair, counted within the batch.
    runs: GraphBatch

    def by_pair(self, by_run: Float[Tensor, " run *any"]) -> Float[Tensor, " pair *any"]:
        """Sum the values of each pair's runs."""
        if len(by_run) == len(self.indices):
            return by_run
        totals = by_run.new_zeros(len(self.indices), *by_run.shape[1:])
        return totals.index_add_(0, torch.tensor(self.owners, device=by_run.device), by_run)


@dataclass(frozen=True)
class CircuitTask:
    """A data set of pairs, and the model as a graph."""

    request: Request
    model: SplitModel
    pairs: Sequence[Pair]
    ablate: str = "counterfactual"
    baseline: Baseline = corrupted_run
    has_spans: bool = False
    is_kl: bool = False  # Whether the objective is the KL divergence from the clean run.
    places: tuple[str, ...] = ()  # The positions or spans of the edges, if they have any.

    @classmethod
    def parse(
        cls,
        request: Request,
        clean: Input,
        corrupted: Input | None,
        objective: ObjectiveArguments,
        *,
        ablate: str,
        reference: Input | None,
        spans: NamedSpans | None,
        prepend_bos: bool | None,
        attention_mask: Mask | None,
        str_tokens: Labels | None = None,
    ) -> "CircuitTask":
        """Return the task that the arguments of `al.circuit` or `al.evaluate_circuit` describe."""
        ablate = check_choice("ablate", ablate, ABLATIONS)
        if reference is not None and "mean" not in ablate:
            raise AltiError(
                'reference= holds the prompts that a mean is taken over. Add ablate="mean", or '
                "leave it out."
            )
        is_kl = isinstance(objective.metric, str) and objective.metric == "kl"
        if is_kl:
            _require_whole_distribution(objective)
            objective = replace(objective, metric=torch.sum)  # Each batch sets the real function.
        request, all_pairs = pairs.parse(
            request,
            clean,
            corrupted,
            objective,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
            spans=spans,
            str_tokens=str_tokens,
        )
        model = SplitModel(request.host, request.place, request.n_attention_layers)
        if ablate == "counterfactual" and corrupted is None:
            all_pairs = pairs.with_other_rows(all_pairs)
        task = cls(request, model, all_pairs, ablate, has_spans=spans is not None)
        if ablate == "zero":
            task = replace(task, baseline=zeros)
        elif ablate != "counterfactual":
            task = replace(task, baseline=task._means(reference, spans, prepend_bos))
        return replace(task, is_kl=is_kl)

    def _means(
        self, reference: Input | None, spans: NamedSpans | None, prepend_bos: bool | None
    ) -> Means:
        """Return the means over the reference prompts, or else over the clean prompts."""
        grouped: Grouped = "span" if self.has_spans else "position"
        if self.ablate == "pooled-mean":
            grouped = "pooled"
        prompts = self.pairs
        if reference is not None:
            rows, _ = self.request.encode(reference, prepend_bos, what="reference input")
            lengths = [len(row.shown) for row in rows]
            if lengths == [pair.question.length for pair in self.pairs]:
                # Prompts that pair off with the clean ones have their spans in the same places.
                groups = [pair.groups for pair in self.pairs]
            else:
                wanted = spans if grouped == "span" else None
                groups = pairs.group_tokens(self.request, rows, wanted, None)
            prompts = [*map(Pair, (Question(row, [Objective(0)]) for row in rows), rows, groups)]

        def batches(prompts: Sequence[Pair]) -> Iterator[GraphBatch]:
            needs = memory.for_forward(self.request.host)
            for batch in replace(self, pairs=prompts).batches("averaging", needs):
                yield batch.runs

        means = Means(prompts, grouped, batches)
        means.require_means_for(self.pairs, is_own_reference=reference is None)
        return means

    @property
    def is_lined_up(self) -> bool:
        """Whether the rows have the same positions, or else the same named spans."""
        return self.has_spans or len({pair.question.length for pair in self.pairs}) == 1

    def with_places(self) -> "CircuitTask":
        """Return the task with an edge at each position, or at each named span."""
        if not self.is_lined_up:
            raise AltiError(
                "These prompts differ in length, so their positions do not line up. Name the parts "
                'that do, as in spans={"IO": 2, "END": -1}, with a dict for each row if need be.'
            )
        groups = self.pairs[0].groups.tokens
        places = list(groups.strings) if self.has_spans else [*map(str, range(len(groups)))]
        if any(run.forced for pair in self.pairs for run in pair.question.runs):
            places.append(ANSWER)
        return replace(self, places=tuple(places))

    def count_neurons(self, layer: int) -> int:
        """Return the width of a layer's MLP, or 0 if it has no neurons before the objective."""
        widths = self._neuron_widths
        return widths[layer] if layer < len(widths) else 0

    @functools.cached_property
    def _neuron_widths(self) -> list[int]:
        if not all(layer.neurons for layer in self.model.layers):
            raise AltiError("Some layer of this model has no dense MLP. List whole MLPs instead.")
        rows = self.pairs if self.request.host.hooks else self.pairs[:1]
        batch = GraphBatch(self.request, rows, self.model, self.baseline)
        return [values.shape[-1] for values in self.model.record(batch.reader(batch.clean)).neurons]

    def batches(
        self, doing: str, needs: MemoryNeeds, patching: object = None
    ) -> Iterator[TaskBatch]:
        """Yield a few pairs at a time, so that memory does not grow with the data set."""
        request, graph = self.request, self.model.graph
        d_model = request.host.weight.shape[1]
        # Per token, in units of the residual stream: the senders' outputs, and the edges' scores.
        outputs = len(graph.senders)
        scores = graph.edges.numel() // d_model if self.places else 0
        affordable = max(1, _OUTPUT_BYTES // (4 * (outputs + 4 * scores) * d_model))
        default_tokens = min(memory.small_batch_tokens(request.host), affordable)
        request = replace(request, batch_tokens=request.batch_tokens or default_tokens)

        runs = [pair.runs() for pair in self.pairs]
        lengths = [len(own) * max(len(run.corrupted.ids) for run in own) for own in runs]
        groups = request.group(lengths)
        if request.host.hooks:
            _require_one_plain_batch(runs)
            groups = [list(range(len(runs)))]
        receivers = len(ROLES) * graph.heads  # Those of one layer.
        needs = replace(needs, streams=needs.streams + outputs + receivers + 8 * scores)
        memory.check(
            request.host, lengths, groups, needs, keeps_user_batch=bool(request.host.hooks)
        )
        keep_freed_memory()
        for group in request.track(groups, doing):
            chosen = self._with_metric([self.pairs[k] for k in group])
            batch_runs = [run for pair in chosen for run in pair.runs(patching)]
            n_places = len(self.places) or 1
            batch = GraphBatch(self.request, batch_runs, self.model, self.baseline, n_places)
            if request.host.hooks:
                probe = with_unlike_corrupted(batch)
                recorded = map(self.model.record, map(probe.reader, (probe.clean, probe.corrupted)))
                self.model.require_followed_hooks(*recorded)
            yield TaskBatch(group, [b for b, k in enumerate(group) for _ in runs[k]], batch)

    @torch.no_grad()
    def _with_metric(self, chosen: list[Pair]) -> list[Pair]:
        """Return the pairs, each with its own clean distribution if the objective is KL."""
        if not self.is_kl:
            return chosen
        batch = PairBatch(self.request, chosen)
        clean = readings.read(self.request, batch.clean, batch.asked)[:, 0].log_softmax(-1)
        with_metric = []
        for pair, logprobs in zip(chosen, clean, strict=True):
            metric = functools.partial(_kl_divergence, logprobs)
            objectives = [replace(pair.question.first_objective, metric=metric)]
            with_metric.append(
                replace(pair, question=replace(pair.question, objectives=objectives))
            )
        return with_metric

    def about(self) -> dict[str, Any]:
        """Return the fields that `Circuit` and `CircuitTest` share."""
        fields = pairs.about(self.request, self.pairs) | {
            "ablate": self.ablate,
            "places": self.places,
            "n_rows": len(self.pairs),
            **pairs.named_inputs(self.request, self.pairs[0]),
        }
        if self.ablate != "counterfactual":
            del fields["_corrupted"]
        if self.is_kl:
            fields |= {"objective": KL_DIVERGENCE, "_answer": None, "_incorrect": None}
        return fields


def with_unlike_corrupted(batch: GraphBatch) -> GraphBatch:
    """Return the batch with other tokens everywhere as its corrupted rows, to test hooks on."""
    vocabulary_size, unlike = len(batch.request.host.weight), []
    for pair in batch.pairs:
        ids = [(id + 1) % vocabulary_size for id in pair.question.row.ids]
        unlike.append(replace(pair, corrupted=replace(pair.corrupted, ids=ids)))
    return replace(batch, pairs=unlike, baseline=corrupted_run, n_places=1)


def _require_one_plain_batch(runs: list[list[Pair]]) -> None:
    """Refuse rows that the user's hooks would not meet in the shape in which they were given."""
    rows = [run.question.row for own in runs for run in own]
    is_padded = len({len(row.ids) for row in rows}) > 1 or any(any(row.margins) for row in rows)
    if is_padded or len(rows) > len(runs):
        raise AltiError(
            "Under your hooks, a circuit's prompts run as one batch without padding. Give prompts "
            "of one length, and contrast only answers of one token."
        )


def _require_whole_distribution(objective: ObjectiveArguments) -> None:
    others = objective.answer_tokens, objective.incorrect_tokens, objective.at
    if any(argument is not None for argument in others):
        raise AltiError(
            f"{option('metric', 'kl')} compares the whole distribution of the next token with the "
            "clean run's. Leave out the answers and at=."
        )


def _kl_divergence(
    clean_logprobs: Float[Tensor, " d_vocab"], logits: Float[Tensor, " d_vocab"]
) -> Float[Tensor, ""]:
    return (clean_logprobs.exp() * (clean_logprobs - logits.log_softmax(-1))).sum()
