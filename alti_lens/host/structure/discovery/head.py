"""Read what follows the last block. Every run checks the outcome against the model's logits."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..tasks import TaskHead
from ..wiring import HeadWiring
from .tracer import Block, Sum, Term

_ACTIVATIONS = ("linear", "gelu", "gelu_new", "relu", "silu", "tanh")


def final_norm(block: Block) -> Term | None:
    return next((t for t in block.after if t.kind == "norm" and t.source == {block.end: 1}), None)


def head_wiring(
    block: Block, logits: Sum, task: TaskHead, names: dict[Any, str]
) -> HeadWiring | None:
    final = final_norm(block)
    terms: list[Any] = [term for term in block.after if term is not final]
    if not task.reads_whole_text:  # A pooler may run, though nothing reads it.
        terms = [term for term in terms if term.given.ndim == 3]
    shape = " ".join(term.kind for term in terms)
    if shape not in ("linear", "linear linear", "linear norm linear"):
        return None
    *before, unembed = terms
    head = HeadWiring(names[unembed.module], task=task, **_after(logits, unembed))
    if task.reads_whole_text:
        head = replace(head, pooling=_pooling((final or block.end).made, terms[0].given))  # type: ignore[union-attr]
    if not before:
        return replace(head, feature_scale=next(iter(unembed.source.values()), 1))
    norm = names[before[1].module] if before[1:] else None
    activation = _activation(before[0].made, terms[1].given)
    return replace(head, dense=names[before[0].module], activation=activation, norm=norm)


def _after(logits: Sum, unembed: Term) -> dict[str, Any]:
    """Give the scale, bias and soft cap after the unembedding."""
    cap = None
    if [term.kind for term in logits] == ["tanh"]:
        ((term, cap),) = logits.items()
        logits = {inner: factor * cap for inner, factor in term.source.items()}
    bias = next((term.made for term in logits if term.kind == "constant"), None)
    is_last = all(term is unembed or term.kind == "constant" for term in logits)
    scale = logits.get(unembed, 1.0)
    return {"logit_scale": scale, "logit_cap": cap, "bias": bias, "is_last": is_last}


def _pooling(stream: Any, pooled: Tensor) -> Any:
    if pooled.ndim == 3:
        return "last"  # Each position is scored, and then one is chosen.
    ways = {"first": stream[:, 0], "last": stream[:, -1], "mean": stream.mean(1)}
    return min(ways, key=lambda way: _distance(ways[way], pooled))


def _activation(before: Tensor, after: Tensor) -> str:
    from transformers.activations import ACT2FN

    return min(_ACTIVATIONS, key=lambda name: _distance(ACT2FN[name](before), after))


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a.to(b) - b).float().norm()) if a.shape == b.shape else float("inf")
