"""`al.evaluate_circuit`: how much of a behaviour is left when all else is ablated."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import check_choice
from ..methods.circuits.faithfulness import tested
from ..methods.circuits.task import CircuitTask
from ..request import pairs
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results.circuit_test import CircuitTest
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
    request = Request.of(
        model, tokenizer, chat_options=chat_options, batch_tokens=batch_tokens, progress=progress
    )
    objective = ObjectiveArguments(
        answer_tokens=answer_tokens,
        incorrect_tokens=incorrect_tokens,
        direction=direction,
        metric=metric,
        at=at,
        pos=pos,
    )
    with request.without_autocast():
        request, given = pairs.parse(
            request,
            clean,
            corrupted,
            objective,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
        )
        task = CircuitTask.of(
            request, given, needs_twins=corrupted is None and ablate == "counterfactual"
        )
        return tested(task, circuit, fractions, ablate)
