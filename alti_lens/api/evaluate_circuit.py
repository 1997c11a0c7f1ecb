"""`al.evaluate_circuit`: how much of a behaviour is left when all else is ablated."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..equations.circuits import without_dead_ends
from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..host.capture.checks import tolerance
from ..host.interventions.reading import refusal
from ..methods.circuits.edges import Ablation
from ..request import pairs
from ..request.request import Call
from ..results.circuit import Circuit
from ..results.circuit_test import MIB_FRACTIONS, CircuitTest
from ..results.intervals import RunningMean
from ..text import inputs
from ..trace.graph import Graph, head_name
from .circuit import Task
from .logit import Answer

Kept = Bool[Tensor, "sender receiver"]


def evaluate_circuit(
    model: Any,
    circuit: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    fractions: Sequence[float] | None = None,
    ablate: Literal["counterfactual", "mean", "zero"] = "counterfactual",
    direction: Any = None,
    metric: Any = None,
    at: str | None = None,
    pos: int | Sequence[int] = -1,
    prepend_bos: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    attention_mask: Any = None,
    tokenizer: Any = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> CircuitTest:
    """Run the model with every edge outside a circuit ablated, and say how faithful that is.

    Args:
        model: a decoder.
        circuit: scores, whose top edges are kept: a `Circuit`, a dict from edges to scores, or the
            path of MIB's `importances.json`. Or a list of what to keep: edges such as
            "L7H3->L9H9.q", and heads or MLPs. A listed head or MLP sends to all, and then so does
            the embedding.
        clean: one prompt, or several of any lengths.
        corrupted: as in `circuit`. Only counterfactual ablation reads it.
        answer_tokens: as in `alti_logit`.
        incorrect_tokens: as in `alti_logit`.
        fractions: the parts of all edges to keep, by absolute score. By default MIB's ten.
        ablate: what an edge outside carries: its sender's output in the corrupted run, that
            output's mean over all clean tokens, or zero.
        direction: as in `alti_logit`.
        metric: as in `alti_logit`, for all rows or for each. It need not be linear.
        at: as in `alti_logit`. The receiver "logits" then stands for that place.
        pos: where the prediction is made, for all rows or for each.
        prepend_bos: for text; by default what the model does.
        chat_options: what the chat template takes, such as `{"enable_thinking": False}`.
        attention_mask: 1 for each real token of padded ids, clean and corrupted alike.
        tokenizer: for a model that does not hold its own.
        batch_tokens: the most tokens, padding included, in one forward pass.
        progress: show a bar for work that takes a while.

    Returns:
        A `CircuitTest`.

    Raises:
        AltiError: if the circuit is not of this model or scores fewer edges than a fraction keeps,
            or if the objective is the same with no edges.

    >>> clean = "When Mary and John went to the store, John gave a drink to"
    >>> pair = clean, clean.replace(", John", ", Mary"), " Mary", " John"
    >>> al.evaluate_circuit(al.load("gpt2"), [], *pair).faithfulness
    tensor([0.])
    """
    ablate = check_choice("ablate", ablate, ("counterfactual", "mean", "zero"))  # type: ignore[assignment]
    call = Call(adapt(model, tokenizer), batch_tokens=batch_tokens, progress=progress)
    call.vocabulary.choose(None, chat_options)
    asked, twins = pairs.ask(
        call,
        clean,
        corrupted,
        answer_tokens,
        incorrect_tokens,
        pos=pos,
        direction=direction,
        metric=metric,
        at=at,
        prepend_bos=prepend_bos,
        attention_mask=attention_mask,
    )
    needs_stand_ins = corrupted is None and ablate == "counterfactual"
    task = Task.of(call, asked, None if needs_stand_ins else twins)
    graph, scores = task.model.graph, _scores(task.model.graph, circuit)
    if scores is None:
        if fractions is not None:
            raise AltiError(
                "fractions= ranks edges by their scores, and a list has none. Leave it out."
            )
        circuits = [_listed(graph, circuit)]
        sizes = [float(circuits[0].sum() / graph.edges.sum())]
    else:
        sizes = _fractions(MIB_FRACTIONS if fractions is None else fractions)
        # MIB's CPR ranks by signed score, and its CMD by absolute score.
        rankings = [scores.abs(), scores] if tuple(sizes) == MIB_FRACTIONS else [scores.abs()]
        circuits = [_top(graph, ranking, size) for ranking in rankings for size in sizes]
    whole, empty, *kept = _values(task, circuits, ablate)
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
        **task.about(call.vocabulary.tokens_of(task.asked[0].row)),
    )


def _values(task: Task, circuits: list[Kept], ablate: str) -> Float[Tensor, "circuit row"]:
    """Give each row's objective in the whole model, with no edges, and in each circuit."""
    graph = task.model.graph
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
    values = torch.empty(2 + len(circuits), len(task.asked), dtype=torch.float32, device="cpu")
    for group, batch in task.batches("testing"):
        test = Ablation.by_counterfactual(batch) if mean is None else Ablation(batch, *mean)
        whole, empty = test.value(graph.edges), test.value(torch.zeros_like(graph.edges))
        allowed = 20 * tolerance(task.call.host.weight) * (1 + test.whole.abs() + empty.abs())
        if not ((whole - test.whole).abs() <= allowed).all():
            raise refusal(task.call.host, "with every edge kept, it does not give its own output")
        values[:2, group] = torch.stack([whole, empty])
        for k, kept in enumerate(circuits, 2):
            is_whole = kept.equal(graph.edges)
            values[k, group] = whole if is_whole else test.value(kept) if kept.any() else empty
    return values


@torch.no_grad()
def _mean_run(task: Task) -> tuple[Tensor, list[Tensor]]:
    """Give each sender's output, and each stream, as a mean over all clean tokens."""
    totals: Any = None
    for _, batch in task.batches("averaging"):
        outputs, streams = task.model.outputs(task.model.record(batch.reader(batch.clean)))
        real = batch.clean[task.call.last].mask.to(outputs.device)
        sums = [outputs.transpose(1, 2)[real].sum(0), *(u[real].sum(0) for u in streams)]
        totals = sums if totals is None else [*map(torch.add, totals, sums)]
    count = sum(len(question.row.shown) for question in task.asked)
    return totals[0][None, :, None] / count, [u[None, None] / count for u in totals[1:]]


def _scores(graph: Graph, circuit: Any) -> Float[Tensor, "sender receiver"] | None:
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


def _fractions(given: Any) -> list[float]:
    given = inputs.plain(given)
    fractions = list(given) if isinstance(given, list | tuple) else [given]
    if not fractions or not all(isinstance(f, Real) and 0 <= float(f) <= 1 for f in fractions):
        raise AltiError(f"fractions={given!r} must be numbers from 0 to 1.")
    return [*map(float, fractions)]


def _top(graph: Graph, ranking: Tensor, fraction: float) -> Kept:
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


def _listed(graph: Graph, names: Any) -> Kept:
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
