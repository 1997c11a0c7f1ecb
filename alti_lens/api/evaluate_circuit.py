"""`al.evaluate_circuit`: how much of a behaviour is left when all else is ablated."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import AltiError, check_count
from ..methods.circuits.faithfulness import measure_faithfulness
from ..methods.circuits.task import CircuitTask
from ..request.argument_types import (
    Ablation,
    Answers,
    ChatOptions,
    CircuitLike,
    CircuitMetrics,
    Direction,
    Mask,
    Model,
    NamedSpans,
    Position,
    Tokenizer,
)
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results.circuit_test import CircuitTest
from ..text.inputs import Input


def evaluate_circuit(
    model: Model,
    circuit: CircuitLike,
    clean: Input,
    corrupted: Input | None = None,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    fractions: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    invert: bool = False,
    control: int = 0,
    seed: int | None = None,
    ablate: Ablation = "counterfactual",
    reference: Input | None = None,
    spans: NamedSpans | None = None,
    direction: Direction | None = None,
    metric: CircuitMetrics = None,
    at: str | None = None,
    pos: Position = -1,
    prepend_bos: bool | None = None,
    chat_options: ChatOptions | None = None,
    attention_mask: Mask | None = None,
    tokenizer: Tokenizer | None = None,
    batch_tokens: int | None = None,
    progress: bool = True,
) -> CircuitTest:
    """Measure how much of a behaviour is left when every edge outside a circuit is ablated.

    The measure is faithfulness. It is 1 if the circuit alone reaches the whole model's objective,
    and 0 if it does no better than a model with every edge ablated. If you pass scores, circuits of
    several sizes are tested, as in the MIB benchmark.

    Args:
        model: A TransformerLens or Hugging Face decoder, such as `al.load` returns.
        circuit: Either scores, whose top edges are kept, or the circuit's members. Scores are a
            `Circuit`, a tensor like its `scores`, a dict from edges to numbers, or the path of a
            file in MIB's format. Members are a list, or a dict of lists, of heads (`"L9H9"` or
            `(9, 9)`), MLPs, neurons (`"L10N1085"`), edges (`"L7H3->L9H9.q"`) and longer paths; or a
            mask of edges or of heads. A name may end in a position or span, as in `"L9H9@14"`. A
            listed node keeps all its outgoing edges, and the embedding then keeps its edges too.
        clean: One prompt, or several prompts of any lengths.
        corrupted: The corrupted prompts, as in `al.circuit`. Only counterfactual ablation reads
            them.
        answer_tokens: The token or class to explain, in any form that `alti_logit` takes.
        incorrect_tokens: A second answer, whose logit is subtracted, as in `alti_logit`.
        fractions: The fractions of all edges to keep, ranked by absolute score. The default is
            MIB's ten fractions.
        sizes: The numbers of edges to keep, in place of `fractions`.
        invert: Whether to ablate the circuit and keep everything else. This tests necessity: the
            faithfulness is then what is left without the circuit.
        control: The number of random circuits of the same size to test too. Their mean
            faithfulness is the result's `control`.
        seed: The seed of those random circuits. The default is 0.
        ablate: What an ablated edge carries. `"counterfactual"` is its sender's output in the
            corrupted run. `"mean"` is that sender's mean output at the same position, in prompts of
            the same length, or in the same span. `"pooled-mean"` is its mean over all tokens, and
            `"zero"` is zero.
        reference: The prompts that a mean is taken over. The default is the clean prompts.
        spans: Named groups of tokens, as in `al.circuit`, for means and for names such as
            `"L9H9@END"`.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: As in `alti_logit`, one for all rows or one for each. It needs no gradient, so
            it may be an accuracy. `"kl"` is the KL divergence from the clean run's distribution.
        at: The hook point whose activation is read, as in `alti_logit`. The receiver "logits" then
            stands for that hook point.
        pos: The position of the prediction: one for all rows, or one for each row.
        prepend_bos: Whether a decoder's text starts with the beginning-of-sequence (BOS) token. The
            default follows the model.
        chat_options: Arguments for the chat template, such as `{"enable_thinking": False}`.
        attention_mask: For padded ids, 1 at each real token and 0 at padding. It applies to the
            clean and the corrupted ids.
        tokenizer: The tokenizer, for a model that does not hold its own.
        batch_tokens: The most tokens, padding included, in one forward pass.
        progress: Whether to show a progress bar when the work takes a while.

    Returns:
        A `CircuitTest`, with the faithfulness at each size.

    Raises:
        AltiError: If the circuit is not of this model, it scores fewer edges than a fraction keeps,
            or ablating every edge does not change the objective.

    >>> clean = "When Mary and John went to the store, John gave a drink to"
    >>> pair = clean, clean.replace(", John", ", Mary"), " Mary", " John"
    >>> al.evaluate_circuit(al.load("gpt2"), [], *pair).faithfulness
    tensor([0.])
    """
    if control:
        check_count("control", control)
    elif seed is not None:
        raise AltiError("seed= draws the random circuits of control=. Add that, or leave it out.")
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
        task = CircuitTask.parse(
            request,
            clean,
            corrupted,
            objective,
            ablate=ablate,
            reference=reference,
            spans=spans,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
        )
        return measure_faithfulness(
            task,
            circuit,
            fractions=fractions,
            sizes=sizes,
            invert=bool(invert),
            n_controls=int(control or 0),
            seed=seed or 0,
        )
