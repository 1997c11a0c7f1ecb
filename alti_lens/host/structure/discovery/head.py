"""Turn the traced layers after the last block into a `HeadWiring`.

This is a best guess. Every run checks it against the model's own logits.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..tasks import TaskHead
from ..wiring import HeadWiring, Pooling
from .layers import Paths
from .tracer import Block, Sum, Term

_ACTIVATIONS = ("linear", "gelu", "gelu_new", "relu", "silu", "tanh")


def final_norm(block: Block) -> Term | None:
    """Return the norm that is applied directly to a block's output, if there is one."""
    return next((t for t in block.after if t.kind == "norm" and t.source == {block.end: 1}), None)


def head_wiring(block: Block, logits: Sum, task: TaskHead, paths: Paths) -> HeadWiring | None:
    """Return the wiring of the head after the last block, or None if it has an unknown shape."""
    final = final_norm(block)
    terms: list[Any] = [term for term in block.after if term is not final]
    if not task.reads_whole_text:  # A pooler may run, though nothing reads it.
        terms = [term for term in terms if term.input.ndim == 3]
    kinds = " ".join(term.kind for term in terms)
    if kinds not in ("linear", "linear linear", "linear norm linear"):
        return None
    *hidden, unembed = terms
    head = _with_logit_steps(HeadWiring(paths[unembed.module], task=task), logits, unembed)
    if task.reads_whole_text:
        head = replace(head, pooling=_pooling((final or block.end).output, terms[0].input))  # type: ignore[union-attr]
    if not hidden:
        return replace(head, feature_scale=next(iter(unembed.source.values()), 1))
    if len(hidden) == 2:
        head = replace(head, norm=paths[hidden[1].module])
    activation = _activation(hidden[0].output, terms[1].input)
    return replace(head, dense=paths[hidden[0].module], activation=activation)


def _with_logit_steps(head: HeadWiring, logits: Sum, unembed: Term) -> HeadWiring:
    """Add the scale, bias and soft cap that follow the unembedding."""
    cap = None
    if [term.kind for term in logits] == ["tanh"]:
        ((term, cap),) = logits.items()
        logits = {inner: factor * cap for inner, factor in term.source.items()}
    bias = next((term.output for term in logits if term.kind == "constant"), None)
    is_last = all(term is unembed or term.kind == "constant" for term in logits)
    scale = logits.get(unembed, 1.0)
    return replace(head, logit_scale=scale, logit_cap=cap, bias=bias, is_last=is_last)


def _pooling(stream: Any, pooled: Tensor) -> Pooling:
    """Return the pooling of the residual stream that comes closest to the head's input."""
    if pooled.ndim == 3:
        return "last"  # Each position is scored, and then one is chosen.
    ways: dict[Pooling, Tensor] = {
        "first": stream[:, 0],
        "last": stream[:, -1],
        "mean": stream.mean(1),
    }
    return min(ways, key=lambda way: _distance(ways[way], pooled))


def _activation(before: Tensor, after: Tensor) -> str:
    """Return the name of the activation function that best maps `before` to `after`."""
    from transformers.activations import ACT2FN

    return min(_ACTIVATIONS, key=lambda name: _distance(ACT2FN[name](before), after))


def _distance(a: Tensor, b: Tensor) -> float:
    if a.shape != b.shape:
        return float("inf")
    return float((a.to(b) - b).float().norm())
