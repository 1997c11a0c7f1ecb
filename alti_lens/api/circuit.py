"""`al.circuit`: score the edges between a decoder's heads and MLPs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ..errors import AltiError
from ..methods import registry
from ..methods.circuits.task import CircuitTask, scored
from ..request import pairs
from ..request.objective import ObjectiveArguments
from ..request.request import Request
from ..results.circuit import Circuit
from ..text import inputs
from .logit import Answer

_PATCHED = 20  # How many of the secants' edges are really patched, unless some are chosen.


def circuit(
    model: Any,
    clean: inputs.Input,
    corrupted: inputs.Input | None = None,
    answer_tokens: Answer = None,
    incorrect_tokens: Answer = None,
    *,
    method: str = "secants",
    edges: Sequence[Any] | None = None,
    steps: int | None = None,
    patching: Literal["noising", "denoising"] | None = None,
    spans: Any = None,
    str_tokens: Sequence[Any] | None = None,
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
) -> Circuit:
    """Score each edge from the embedding, a head or an MLP to a later head, MLP or the objective.

    Args:
        model: a decoder.
        clean: one prompt, or several of any lengths.
        corrupted: each with its evidence changed, and as long. Without it, another of the clean
            prompts stands in for each.
        answer_tokens: as in `alti_logit`.
        incorrect_tokens: as in `alti_logit`.
        method: "secants", whose scores sum to the gap; "attribution-patching"; "eap-ig";
            "activation-patching", which takes a pass for each edge; or ALTI's own "routes".
        edges: for "activation-patching", such as "L7H3->L9H9.q". By default the secants' top 20.
        steps: for "eap-ig", the points on its path. By default 5.
        patching: for attribution and activation patching. "noising", the default, corrupts one
            activation of the clean run. "denoising" restores one in the corrupted run.
        spans: for `by_position`, as in `compare`.
        str_tokens: a label for each clean token, for a model without a tokenizer.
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
        A `Circuit`, with the mean over the prompts.

    Raises:
        AltiError: if the prompts do not pair off, or for a model that cannot be split in this way.

    >>> clean = "When Mary and John went to the store, John gave a drink to"
    >>> corrupted = clean.replace(", John", ", Mary")
    >>> graph = al.circuit(al.load("gpt2"), clean, corrupted, " Mary", " John")
    >>> graph.upstream("logits")[0].sender
    'L9H9'
    """
    chosen = registry.find(method, "edges").with_options(steps=steps, patching=patching)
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
        request, given = pairs.parse(
            request,
            clean,
            corrupted,
            objective,
            prepend_bos=prepend_bos,
            attention_mask=attention_mask,
            spans=spans,
            str_tokens=str_tokens,
        )
        task = CircuitTask.of(request, given, needs_twins=corrupted is None)
        if chosen.name != "activation-patching":
            return scored(task, chosen)
        if edges is None:
            edges = scored(task, registry.find("secants", "edges")).top(_PATCHED)
        names = [edges] if isinstance(edges, str) else edges
        return scored(task, chosen, edges=[*map(task.model.graph.edge, names)])
