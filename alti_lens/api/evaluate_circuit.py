"""`al.evaluate_circuit`: how much of a behaviour is left when all else is ablated."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from ..errors import AltiError, check_choice
from ..host.adapters import adapt
from ..methods.circuits import faithfulness as testing
from ..methods.circuits.task import Task
from ..request import pairs
from ..request.request import Request
from ..results.circuit_test import MIB_FRACTIONS, CircuitTest
from ..results.intervals import RunningMean
from ..text import inputs
from .logit import Answer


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
    request = Request(adapt(model, tokenizer), batch_tokens=batch_tokens, progress=progress)
    request.vocabulary.choose(None, chat_options)
    request, asked, twins = pairs.ask(
        request,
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
    task = Task.of(request, asked, None if needs_stand_ins else twins)
    graph, scores = task.model.graph, testing.read_scores(task.model.graph, circuit)
    if scores is None:
        if fractions is not None:
            raise AltiError(
                "fractions= ranks edges by their scores, and a list has none. Leave it out."
            )
        circuits = [testing.listed_edges(graph, circuit)]
        sizes = [float(circuits[0].sum() / graph.edges.sum())]
    else:
        sizes = testing.read_fractions(MIB_FRACTIONS if fractions is None else fractions)
        # MIB's CPR ranks by signed score, and its CMD by absolute score.
        rankings = [scores.abs(), scores] if tuple(sizes) == MIB_FRACTIONS else [scores.abs()]
        circuits = [
            testing.top_edges(graph, ranking, size) for ranking in rankings for size in sizes
        ]
    whole, empty, *kept = testing.values_with(task, circuits, ablate)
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
        **task.about(request.vocabulary.tokens_of(task.asked[0].row)),
    )
