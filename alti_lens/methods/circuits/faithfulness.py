"""Test how much of a behaviour a circuit keeps."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...equations.circuits import without_dead_ends
from ...errors import AltiError
from ...host.interventions.reading import refusal
from ...host.rounding import tolerance_of
from ...request import memory
from ...results.circuit import Circuit
from ...results.circuit_test import MIB_FRACTIONS, CircuitTest
from ...results.intervals import RunningMean
from ...text import inputs
from ...trace.graph import Graph, head_name
from .edges import Ablation
from .task import CircuitTask

Kept = Bool[Tensor, "sender receiver"]


def tested(
    task: CircuitTask, circuit: Any, fractions: Sequence[float] | None, ablate: str
) -> CircuitTest:
    """Return the faithfulness of a circuit, or of its top edges at each size."""
    graph, scores = task.model.graph, read_scores(task.model.graph, circuit)
    if scores is None:
        if fractions is not None:
            raise AltiError(
                "fractions= ranks edges by their scores, and a list has none. Leave it out."
            )
        circuits = [listed_edges(graph, circuit)]
        sizes = [float(circuits[0].sum() / graph.edges.sum())]
    else:
        sizes = read_fractions(MIB_FRACTIONS if fractions is None else fractions)
        # MIB's CPR ranks by signed score, and its CMD by absolute score.
        rankings = [scores.abs(), scores] if tuple(sizes) == MIB_FRACTIONS else [scores.abs()]
        circuits = [top_edges(graph, ranking, size) for ranking in rankings for size in sizes]
    whole, empty, *kept = values_with(task, circuits, ablate)
    if (whole - empty).mean().abs() <= 1e-5 * whole.abs().mean():
        raise AltiError(
            "The objective is the same with every edge and with none, so nothing can be faithful "
            "to it. Give corrupted prompts that change the answer."
        )
    gains = torch.stack(kept) - empty
    faithfulness = gains.mean(1) / (whole - empty).mean()
    # The error of a ratio of means, to first order.
    residuals = (gains - faithfulness[:, None] * (whole - empty)) / (whole - empty).mean()
    count = len(sizes)
    about = task.about()
    about["_tokens"] = task.request.vocabulary.tokens_of(task.pairs[0].question.row)
    return CircuitTest(
        faithfulness=faithfulness[:count].clone(),
        values=torch.stack(kept[:count]).mean(1),
        whole=whole.mean(),
        empty=empty.mean(),
        fractions=tuple(sizes),
        n_edges=tuple(int(one.sum()) for one in circuits[:count]),
        ablate=ablate,
        _signed=faithfulness[count:].clone() if len(kept) > count else None,
        _faithfulness_error=RunningMean().add(residuals[:count].T).error,
        **about,
    )


def values_with(
    task: CircuitTask, circuits: list[Kept], ablate: str
) -> Float[Tensor, "circuit row"]:
    """Give each row's objective in the whole model, with no edges, and in each circuit."""
    graph, host = task.model.graph, task.request.host
    mean = None if ablate == "counterfactual" else _mean_run(task)
    if mean and ablate == "zero":
        # The heads' shared bias is no sender's, and stays.
        outputs, streams = mean
        written = outputs.cumsum(1)
        ends = [
            k
            for layer in range(graph.layers)
            for k in (graph.heads_of(layer).start - 1, graph.heads_of(layer).stop - 1)
        ]
        streams = [u - written[:, k] for u, k in zip(streams, [*ends, -1], strict=False)]
        mean = torch.zeros_like(outputs), streams
    values = torch.empty(2 + len(circuits), len(task.pairs), dtype=torch.float32, device="cpu")
    for batch in task.batches("testing", memory.for_forward(host)):
        test = (
            Ablation.by_counterfactual(batch.runs) if mean is None else Ablation(batch.runs, *mean)
        )
        whole, empty = test.value(graph.edges), test.value(torch.zeros_like(graph.edges))
        allowed = 20 * tolerance_of(host.weight) * (1 + test.whole.abs() + empty.abs())
        if not ((whole - test.whole).abs() <= allowed).all():
            raise refusal(host, "with every edge kept, it does not give its own output")
        each = [whole, empty]
        for kept in circuits:
            if kept.equal(graph.edges):
                each.append(whole)
            else:
                each.append(test.value(kept) if kept.any() else empty)
        values[:, batch.indices] = batch.by_pair(torch.stack(each, 1)).T
    return values


@torch.no_grad()
def _mean_run(task: CircuitTask) -> tuple[Tensor, list[Tensor]]:
    """Return each sender's output, and each stream, as a mean over the clean prompts' tokens."""
    prompts = [replace(p, question=replace(p.question, long_answer=None)) for p in task.pairs]
    task, totals = replace(task, pairs=prompts), list[Tensor]()
    for batch in task.batches("averaging", memory.for_forward(task.request.host)):
        runs = batch.runs
        outputs, streams = task.model.outputs(task.model.record(runs.reader(runs.clean)))
        real = runs.clean[task.request.last].mask.to(outputs.device)
        sums = [outputs.transpose(1, 2)[real].sum(0), *(u[real].sum(0) for u in streams)]
        totals = [*map(torch.add, totals, sums)] if totals else sums
    count = sum(pair.question.length for pair in prompts)
    return totals[0][None, :, None] / count, [u[None, None] / count for u in totals[1:]]


def read_scores(graph: Graph, circuit: Any) -> Float[Tensor, "sender receiver"] | None:
    """Read a circuit's scores, with NaN for an edge that has none. None for a list."""
    if isinstance(circuit, os.PathLike) or (isinstance(circuit, str) and circuit.endswith(".json")):
        try:
            circuit = json.loads(Path(circuit).expanduser().read_bytes())["edges"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise AltiError(
                f"{circuit} is no importances.json in MIB's format ({error!r})."
            ) from error
    if isinstance(circuit, Mapping):
        scores = torch.full(graph.edges.shape, torch.nan, dtype=torch.float32, device="cpu")
        for edge, score in circuit.items():
            scores[graph.edge(edge)] = float(
                score["score"] if isinstance(score, Mapping) else score
            )
        return scores
    scores = circuit.scores if isinstance(circuit, Circuit) else circuit
    if not isinstance(scores, Tensor):
        return None
    if scores.shape != graph.edges.shape:
        raise AltiError(
            f"The circuit's scores have shape {list(scores.shape)}, and this model's graph has "
            f"{list(graph.edges.shape)}. Use a circuit of this model."
        )
    return scores.detach().cpu().float()


def read_fractions(given: Any) -> list[float]:
    given = inputs.plain(given)
    fractions = list(given) if isinstance(given, list | tuple) else [given]
    if not fractions or not all(isinstance(f, Real) and 0 <= float(f) <= 1 for f in fractions):
        raise AltiError(f"fractions={given!r} must be numbers from 0 to 1.")
    return [*map(float, fractions)]


def top_edges(graph: Graph, ranking: Tensor, fraction: float) -> Kept:
    """Keep this fraction of the edges, highest first. Refuse if too few have a score."""
    is_scored, total = graph.edges & ~ranking.isnan(), int(graph.edges.sum())
    count = int(fraction * total + 1e-9)
    if count == total:
        return without_dead_ends(graph, graph.edges)
    if count > (scored := int(is_scored.sum())):
        raise AltiError(
            f"A fraction of {fraction:g} keeps {count:,} edges, and only {scored:,} have a score "
            "to be ranked by. Give smaller fractions=, or the edges as a list, such as "
            "[edge[:2] for edge in circuit.top()]."
        )
    order = ranking.where(is_scored, -torch.inf).flatten().argsort(descending=True, stable=True)
    kept = torch.zeros_like(graph.edges)
    kept.view(-1)[order[:count]] = True
    return without_dead_ends(graph, kept)


def listed_edges(graph: Graph, names: Any) -> Kept:
    if not isinstance(names, Iterable):
        raise AltiError("circuit must be a result of al.circuit, or a list such as ['L9H9'].")
    kept = torch.zeros_like(graph.edges)
    for name in [names] if isinstance(names, str) else names:
        name = head_name(name)
        if isinstance(name, str) and "->" not in name:
            kept[[0, graph.sender(name)]] = True
        else:
            kept[graph.edge(name)] = True
    return kept & graph.edges
