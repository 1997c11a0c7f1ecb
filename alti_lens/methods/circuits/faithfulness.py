"""Measure how much of a behaviour a circuit keeps.

1. Choose the circuit's edges: those that the user lists, or the top-scoring ones at each size.
2. Run the model with all edges, with none, and with the circuit's. Every other edge is ablated: it
   carries its sender's output on the corrupted prompt, its mean output, or zero.
3. Faithfulness is `(circuit - none) / (all - none)`, of the objective's means over the data set.

The default sizes and the summaries CPR and CMD follow Mueller et al. (2025), "MIB: A Mechanistic
Interpretability Benchmark".
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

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

EdgeMask = Bool[Tensor, "sender receiver"]


def measure_faithfulness(
    task: CircuitTask, circuit: object, fractions: Sequence[float] | None, ablate: str
) -> CircuitTest:
    """Return the faithfulness of a circuit, or of its top edges at each size."""
    graph = task.model.graph
    scores = read_scores(graph, circuit)
    if scores is None:
        if fractions is not None:
            raise AltiError(
                "fractions= ranks edges by their scores, and a list has none. Leave it out."
            )
        circuits = [listed_edges(graph, circuit)]
        sizes = [float(circuits[0].sum() / graph.edges.sum())]
    else:
        if fractions is None:
            fractions = MIB_FRACTIONS
        sizes = read_fractions(fractions)
        rankings = [scores.abs()]
        if tuple(sizes) == MIB_FRACTIONS:
            rankings.append(
                scores
            )  # MIB's CMD ranks by absolute score, and its CPR by signed score.
        circuits = [top_edges(graph, ranking, size) for ranking in rankings for size in sizes]
    whole, empty, *kept = values_with(task, circuits, ablate)
    gaps = whole - empty
    if gaps.mean().abs() <= 1e-5 * whole.abs().mean():
        raise AltiError(
            "The objective is the same with every edge and with none, so nothing can be faithful "
            "to it. Give corrupted prompts that change the answer."
        )
    gains = torch.stack(kept) - empty
    faithfulness = gains.mean(1) / gaps.mean()
    # The error of a ratio of means, to first order.
    residuals = (gains - faithfulness[:, None] * gaps) / gaps.mean()
    count = len(sizes)  # Any circuits after these are ranked by signed score.
    signed = None
    if len(kept) > count:
        signed = faithfulness[count:].clone()
    about = task.about()
    about["_tokens"] = task.request.vocabulary.tokens_of(task.pairs[0].question.row)
    return CircuitTest(
        faithfulness=faithfulness[:count].clone(),
        values=torch.stack(kept[:count]).mean(1),
        whole=whole.mean(),
        empty=empty.mean(),
        fractions=tuple(sizes),
        n_edges=tuple(int(edges.sum()) for edges in circuits[:count]),
        ablate=ablate,
        _signed=signed,
        _faithfulness_error=RunningMean().add(residuals[:count].T).error,
        **about,
    )


def values_with(
    task: CircuitTask, circuits: list[EdgeMask], ablate: str
) -> Float[Tensor, "circuit row"]:
    """Return each row's objective with all edges, then with none, then in each circuit."""
    graph, host = task.model.graph, task.request.host
    replacement = None  # The outputs and streams that all rows share, unless each has its own.
    if ablate != "counterfactual":
        replacement = _mean_run(task)
        if ablate == "zero":
            replacement = _zeroed(graph, *replacement)

    values = torch.empty(2 + len(circuits), len(task.pairs), dtype=torch.float32, device="cpu")
    for batch in task.batches("testing", memory.for_forward(host)):
        if replacement is None:
            ablation = Ablation.by_counterfactual(batch.runs)
        else:
            ablation = Ablation(batch.runs, *replacement)
        whole = ablation.value(graph.edges)
        empty = ablation.value(torch.zeros_like(graph.edges))
        allowed = 20 * tolerance_of(host.weight) * (1 + ablation.unablated.abs() + empty.abs())
        if not ((whole - ablation.unablated).abs() <= allowed).all():
            raise refusal(host, "with every edge kept, it does not give its own output")
        by_circuit = [whole, empty]
        for kept in circuits:
            if kept.equal(graph.edges):
                by_circuit.append(whole)
            elif kept.any():
                by_circuit.append(ablation.value(kept))
            else:
                by_circuit.append(empty)
        values[:, batch.indices] = batch.by_pair(torch.stack(by_circuit, 1)).T
    return values


def _zeroed(graph: Graph, outputs: Tensor, streams: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return zero for every sender's output, and each residual stream without those outputs.

    The streams are not zero, since the heads' shared bias belongs to no sender.
    """
    last_senders = []  # The last sender that has written to each stream.
    for layer in range(graph.layers):
        heads = graph.heads_of(layer)
        last_senders += [heads.start - 1, heads.stop - 1]
    last_senders.append(-1)
    written = outputs.cumsum(1)
    biases = [stream - written[:, k] for stream, k in zip(streams, last_senders, strict=False)]
    return torch.zeros_like(outputs), biases


@torch.no_grad()
def _mean_run(task: CircuitTask) -> tuple[Tensor, list[Tensor]]:
    """Return each sender's output and each residual stream, averaged over the clean tokens."""
    # Only the prompts count, so a long answer is not forced.
    prompts = [
        replace(pair, question=replace(pair.question, long_answer=None)) for pair in task.pairs
    ]
    task = replace(task, pairs=prompts)
    totals: list[Tensor] = []  # Of the outputs, and then of each stream.
    for batch in task.batches("averaging", memory.for_forward(task.request.host)):
        runs = batch.runs
        outputs, streams = task.model.outputs(task.model.record(runs.reader(runs.clean)))
        is_real = runs.clean[task.request.last].mask.to(outputs.device)
        sums = [tensor[is_real].sum(0) for tensor in (outputs.transpose(1, 2), *streams)]
        totals = list(map(torch.add, totals, sums)) if totals else sums
    count = sum(pair.question.length for pair in prompts)
    of_outputs, *of_streams = totals
    return of_outputs[None, :, None] / count, [total[None, None] / count for total in of_streams]


def read_scores(graph: Graph, circuit: object) -> Float[Tensor, "sender receiver"] | None:
    """Return the edges' scores from a `Circuit`, a tensor, a dict or MIB's JSON file.

    An edge without a score gets NaN. Return None for anything else, such as a list of names.
    """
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
            if isinstance(score, Mapping):
                score = score["score"]
            scores[graph.edge(edge)] = float(score)
        return scores
    if isinstance(circuit, Circuit):
        scores = circuit.scores
    elif isinstance(circuit, Tensor):
        scores = circuit
    else:
        return None
    if scores.shape != graph.edges.shape:
        raise AltiError(
            f"The circuit's scores have shape {list(scores.shape)}, and this model's graph has "
            f"{list(graph.edges.shape)}. Use a circuit of this model."
        )
    return scores.detach().cpu().float()


def read_fractions(value: object) -> list[float]:
    """Return one fraction or several as a list of floats. Refuse any outside 0 to 1."""
    value = inputs.plain(value)
    fractions = list(value) if isinstance(value, list | tuple) else [value]
    if not fractions or not all(isinstance(f, Real) and 0 <= float(f) <= 1 for f in fractions):
        raise AltiError(f"fractions={value!r} must be numbers from 0 to 1.")
    return [float(fraction) for fraction in fractions]


def top_edges(graph: Graph, ranking: Tensor, fraction: float) -> EdgeMask:
    """Return this fraction of the edges, best first, less dead ends. Too few scores are refused."""
    is_scored = graph.edges & ~ranking.isnan()
    total = int(graph.edges.sum())
    count = int(fraction * total + 1e-9)
    if count == total:
        return without_dead_ends(graph, graph.edges)
    scored = int(is_scored.sum())
    if count > scored:
        raise AltiError(
            f"A fraction of {fraction:g} keeps {count:,} edges, and only {scored:,} have a score "
            "to be ranked by. Give smaller fractions=, or the edges as a list, such as "
            "[edge[:2] for edge in circuit.top()]."
        )
    order = ranking.where(is_scored, -torch.inf).flatten().argsort(descending=True, stable=True)
    kept = torch.zeros_like(graph.edges)
    kept.view(-1)[order[:count]] = True
    return without_dead_ends(graph, kept)


def listed_edges(graph: Graph, names: object) -> EdgeMask:
    """Return the named edges. A sender's name keeps all its edges, and the embedding's too."""
    if not isinstance(names, Iterable):
        raise AltiError("circuit must be a result of al.circuit, or a list such as ['L9H9'].")
    kept = torch.zeros_like(graph.edges)
    if isinstance(names, str):
        names = [names]
    for name in names:
        name = head_name(name)
        if isinstance(name, str) and "->" not in name:
            kept[[0, graph.sender(name)]] = True
        else:
            kept[graph.edge(name)] = True
    return kept & graph.edges
