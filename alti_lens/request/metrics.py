"""`direction=`, `metric=` and `at=`: what is read, and where."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import AltiError
from ..trace import Metric
from .request import Request


def resolve(
    request: Request, direction: Any, metric: Any, at: str | None, rows: int
) -> tuple[Request, Any]:
    """Return the request with its place, and the metric: one for all rows, or a list."""
    if direction is not None and metric is not None:
        raise AltiError("direction=v is short for metric=lambda x: x @ v. Give one of them.")
    if direction is not None:
        vectors = _vectors(direction, rows)
        # As wide as the stream, it reads what the unembedding reads.
        d_vocab, d_model = request.host.weight.shape
        if at is None and not request.host.task.embeds and len(vectors[0]) == d_model != d_vocab:
            at = "unembed.hook_in"
        metric = [*map(_along, vectors)] if len(vectors) > 1 else _along(vectors[0])
    each = metric if isinstance(metric, list | tuple) else [metric]
    if not all(callable(m) or m is None or (isinstance(m, str) and m == "logprob") for m in each):
        raise AltiError(
            'metric= must be "logprob", a function of the activation, or a list of those.'
        )
    if len({callable(m) for m in each}) > 1:
        raise AltiError("Give a function as every row's metric, or as none's.")
    if not callable(each[0]):
        request.host.keep_embeddings_length()
    if at not in (None, "logits", "unembed.hook_out", "hook_unembed"):
        place = request.host.place(at)
        if callable(each[0]):
            request = replace(request, place=place)
        elif place.site:  # Tokens are read at a place by the logit lens.
            request = replace(request, place=replace(place, lens=True))
    return request, metric


def _vectors(direction: Any, rows: int) -> list[Tensor]:
    try:
        if isinstance(direction, list | tuple):
            direction = torch.stack(
                [torch.as_tensor(item, device="cpu").detach().cpu() for item in direction]
            )
        table = torch.as_tensor(direction, device="cpu").detach().float()
    except (TypeError, ValueError, RuntimeError) as error:
        raise AltiError(
            f"direction= must be a vector, or one for each row ({error}). For a probe, give "
            "its weight."
        ) from error
    return list(table) if table.ndim == 2 and len(table) == rows else [table.flatten()]


def _along(vector: Tensor) -> Metric:
    def direction(activation: Tensor) -> Tensor:
        if activation.shape != vector.shape:
            raise AltiError(
                f"direction= has {len(vector)} numbers, and the activation that it reads has "
                f"{len(activation)}. Check at=, and give one vector for all rows or one for each."
            )
        return activation @ vector.to(activation)

    return direction
