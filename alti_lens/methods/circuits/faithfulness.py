"""Measure how much of a behaviour a circuit keeps, or how much is left without it.

1. Choose the circuit: the members that the user lists, or the top-scoring edges at each size.
2. Run the model with all edges, with none, and with the circuit alone. To test necessity, run it
   with everything but the circuit instead. What is left out is ablated: it carries its activation
   on the corrupted prompt, its mean, or zero.
3. Faithfulness is `(circuit - none) / (all - none)`, of the objective's means over the data set.
4. As a control, do the same for random circuits of the same size.

The default sizes and the summaries CPR and CMD follow Mueller et al. (2025), "MIB: A Mechanistic
Interpretability Benchmark".
"""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from jaxtyping import Float
from torch import Tensor

from ...equations import circuits
from ...errors import AltiError
from ...request import memory
from ...results.circuit_test import MIB_FRACTIONS, CircuitTest
from ...results.intervals import RunningMean
from ...text import inputs
from ...trace.graph import Graph
from . import selection
from .ablation import Ablation, Kept
from .selection import Members, Ranking
from .task import CircuitTask


def measure_faithfulness(
    task: CircuitTask,
    circuit: object,
    *,
    fractions: Sequence[float] | None,
    sizes: Sequence[int] | None,
    invert: bool,
    n_controls: int,
    seed: int,
) -> CircuitTest:
    """Return the faithfulness of a circuit, or of its top edges at each size."""
    task, chosen = selection.read(task, circuit)
    graph = task.model.graph
    total = int(graph.edges.sum()) * (len(task.places) or 1)
    by_sign: list[Members] = []
    if isinstance(chosen, Members):
        if fractions is not None or sizes is not None:
            raise AltiError(
                "fractions= and sizes= rank edges by their scores, and a list has none. Leave them "
                "out."
            )
        tested = [chosen]
        own_edges = chosen.own_edges(graph) if invert else chosen.alone(graph).edges
        n_edges = [int(own_edges.sum())]
        fractions = [n_edges[0] / total]
    else:
        fractions = _fractions(fractions, sizes, total)
        tested = _top(graph, chosen.abs(), fractions, invert)
        n_edges = [int(members.edges.sum()) for members in tested]
        # MIB's CMD ranks edges by their absolute scores, and its CPR by their signed scores.
        if tuple(fractions) == MIB_FRACTIONS and not invert and not task.places:
            signed = -chosen if task.is_kl else chosen  # A helpful edge lowers the divergence.
            by_sign = _top(graph, signed, fractions, invert)
    generator = torch.Generator().manual_seed(seed)
    controls = [members.shuffled(graph, generator) for _ in range(n_controls) for members in tested]

    keep = Members.removed if invert else Members.alone
    rows = _objectives(task, [keep(members, graph) for members in (*tested, *by_sign, *controls)])
    whole, empty, values = rows[0], rows[1], rows[2:]
    gap = (whole - empty).mean()
    if gap.abs() <= 1e-5 * whole.abs().mean():
        raise AltiError(
            "The objective is the same with every edge and with none, so nothing can be faithful "
            "to it. Give corrupted or reference prompts that change the answer."
        )
    counts = [len(tested), len(by_sign), len(controls)]
    faithfulness, of_signed, of_controls = circuits.faithfulness(values, whole, empty).split(counts)
    values = values[: len(tested)]
    # The error of a ratio of means, to first order.
    residuals = (values - empty - faithfulness[:, None] * (whole - empty)) / gap
    about = task.about()
    about["_tokens"] = task.request.vocabulary.tokens_of(task.pairs[0].question.row)
    return CircuitTest(
        faithfulness=faithfulness.clone(),
        values=values.mean(1),
        whole=whole.mean(),
        empty=empty.mean(),
        control=of_controls.view(n_controls, -1).mean(0) if controls else None,
        fractions=tuple(fractions),
        n_edges=tuple(n_edges),
        total_edges=total,
        invert=invert,
        _signed=of_signed.clone() if by_sign else None,
        _faithfulness_error=RunningMean().add(residuals.T).error,
        _objective_rows=rows[: 2 + len(tested)].clone(),
        **about,
    )


def _objectives(task: CircuitTask, runs: list[Kept]) -> Float[Tensor, "run row"]:
    """Return each row's objective with all edges, then with none, and then in each of `runs`."""
    values = torch.empty(2 + len(runs), len(task.pairs), dtype=torch.float32, device="cpu")
    for batch in task.batches("testing", memory.for_forward(task.request.host)):
        ablation = Ablation(batch.runs, with_neurons=any(kept.neurons for kept in runs))
        by_run = [ablation.whole, ablation.empty, *map(ablation.value, runs)]
        values[:, batch.indices] = batch.by_pair(torch.stack(by_run, 1)).T
    return values


def _fractions(fractions: object, sizes: object, total: int) -> list[float]:
    """Return the sizes to test as fractions of all `total` edges. The default is MIB's."""
    if sizes is None:
        given = _as_list(MIB_FRACTIONS if fractions is None else fractions)
        numbers = [float(value) for value in given if isinstance(value, Real)]
        if not given or len(numbers) < len(given) or not all(0 <= value <= 1 for value in numbers):
            raise AltiError(
                f"fractions={fractions!r} must be numbers from 0 to 1. For counts, use sizes=."
            )
        return numbers
    if fractions is not None:
        raise AltiError("fractions= and sizes= both say how many edges to keep. Give one of them.")
    given = _as_list(sizes)
    counts = [int(value) for value in given if isinstance(value, Integral)]
    if not given or len(counts) < len(given) or not all(0 <= count <= total for count in counts):
        raise AltiError(f"sizes={sizes!r} must be whole numbers of edges, from 0 to {total:,}.")
    return [count / total for count in counts]


def _as_list(value: object) -> list[object]:
    value = inputs.plain(value)
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _top(graph: Graph, ranking: Ranking, fractions: Sequence[float], invert: bool) -> list[Members]:
    """Return the circuit of each fraction of the edges, best first.

    A dead end does nothing in a circuit that runs alone, so there it is dropped.
    """
    exists = graph.edges[..., None].expand_as(ranking)
    is_scored = exists & ~ranking.isnan()
    total, scored = int(exists.sum()), int(is_scored.sum())
    order = ranking.where(is_scored, -torch.inf).flatten().argsort(descending=True, stable=True)
    members = []
    for fraction in fractions:
        count = int(fraction * total + 1e-6)
        if scored < count < total:
            raise AltiError(
                f"A fraction of {fraction:g} keeps {count:,} edges, and only {scored:,} have a "
                "score to be ranked by. Give smaller sizes=, or the edges as a list, such as "
                "circuit.top()."
            )
        edges = exists.clone(memory_format=torch.contiguous_format)
        if count < total:
            edges.view(-1)[order[count:]] = False
        if not invert:
            edges = circuits.without_dead_ends(graph, edges)
        members.append(Members.of_edges(edges))
    return members
