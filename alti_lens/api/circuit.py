"""`al.circuit`: score the edges between a decoder's heads and MLPs."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import AltiError
from ..methods import registry
from ..methods.circuits import scoring
from ..methods.circuits.task import CircuitTask
from ..request.argument_types import (
    Ablation,
    Answers,
    ChatOptions,
    CircuitMetrics,
    Direction,
    EdgeName,
    Labels,
    Mask,
    Model,
    NamedSpans,
    Patching,
    Position,
    Tokenizer,
)
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results.circuit import Circuit
from ..text.inputs import Input


def circuit(
    model: Model,
    clean: Input,
    corrupted: Input | None = None,
    answer_tokens: Answers = None,
    incorrect_tokens: Answers = None,
    *,
    method: str | None = None,
    ablate: Ablation = "counterfactual",
    reference: Input | None = None,
    positions: bool = False,
    edges: Sequence[EdgeName] | None = None,
    steps: int | None = None,
    patching: Patching | None = None,
    spans: NamedSpans | None = None,
    str_tokens: Labels | None = None,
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
) -> Circuit:
    """Score the edges between a decoder's heads and MLPs, to find the circuit behind a behaviour.

    An edge leads from a sender (the embedding, a head or an MLP) to a receiver (a later head, a
    later MLP or the objective). The objective is the number to explain, such as a logit difference.
    The gap is the objective on the clean prompt minus the objective on the corrupted prompt. The
    patching methods and the secants score how much of that gap passes along each edge.

    Pass the result to `evaluate_circuit` to test whether its top edges reproduce the behaviour.

    Args:
        model: A TransformerLens or Hugging Face decoder, such as `al.load` returns.
        clean: One prompt, or several prompts of any lengths.
        corrupted: For each clean prompt, a prompt with as many tokens in which the evidence is
            changed. If you leave this out, another clean prompt stands in for each.
        answer_tokens: The token or class to explain, in any form that `alti_logit` takes.
        incorrect_tokens: A second answer, whose logit is subtracted, as in `alti_logit`.
        method: `"secants"` or `"segmented-secants"`, whose scores sum to the gap;
            `"attribution-patching"`; `"eap-ig"`; `"activation-patching"`, which takes a forward
            pass for each edge and also makes a causal trace; or ALTI's own `"routes"`. The default
            is the secants, or attribution patching against a mean or zero.
        ablate: What the clean run is compared with, as in `evaluate_circuit`.
        reference: The prompts that a mean is taken over. The default is the clean prompts.
        positions: Whether to score each edge at each position, or at each of `spans`.
        edges: The edges that `"activation-patching"` tests, such as `"L7H3->L9H9.q"`. The default
            is the default method's top 20. If you name edges, the causal trace is made only for
            `spans`. Pass `[]` for the trace alone.
        steps: The number of points of `"eap-ig"`, by default 5, or of segments, by default 2.
        patching: The direction of attribution patching and activation patching. `"noising"`, the
            default, corrupts one activation of the clean run. `"denoising"` restores one activation
            of the corrupted run.
        spans: Named groups of tokens, such as `{"IO": "Mary", "END": -1}`, for all rows or for
            each. They take the place of positions, so that prompts of any lengths line up.
        str_tokens: A label for each clean token, for a model without a tokenizer.
        direction: A vector. Its dot product with the activation is explained in place of an answer.
        metric: As in `alti_logit`, one for all rows or one for each. It need not be linear.
            `"kl"` is the KL divergence from the clean run's distribution.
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
        A `Circuit`, whose scores are means over the prompts.

    Raises:
        AltiError: If the clean and the corrupted prompts do not pair off, or the model cannot be
            split into edges.

    >>> clean = "When Mary and John went to the store, John gave a drink to"
    >>> corrupted = clean.replace(", John", ", Mary")
    >>> graph = al.circuit(al.load("gpt2"), clean, corrupted, " Mary", " John")
    >>> graph.upstream("logits")[0].sender
    'L9H9'
    """
    chosen = registry.find(method or scoring.default_method(ablate), "edges")
    chosen = chosen.with_options(steps=steps, patching=patching)
    if edges is not None and chosen.name != "activation-patching":
        raise AltiError('edges= is for method="activation-patching". The others score all edges.')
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
            str_tokens=str_tokens,
        )
        if positions:
            task = task.with_places()
        scoring.require_defined(chosen, task)
        if chosen.name == "activation-patching":
            return scoring.patch_edges(task, chosen, edges)
        return scoring.score_edges(task, chosen)
