"""Parse `direction=`, `metric=` and `at=`, which say what is read and where."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import AltiError
from ..trace import Metric
from .argument_types import CircuitMetrics, Direction
from .request import Request


def resolve(
    request: Request,
    direction: Direction | None,
    metric: CircuitMetrics,
    at: str | None,
    n_rows: int,
) -> tuple[Request, Any]:
    """Check the three arguments, and turn a direction into a metric.

    Return the request with its `place` set, and the metric: one for all rows, or a list.
    """
    if direction is not None and metric is not None:
        raise AltiError("direction=v is short for metric=lambda x: x @ v. Give one of them.")
    if direction is not None:
        vectors = _vectors(direction, n_rows)
        # A direction as wide as the residual stream reads the input of the unembedding.
        d_vocab, d_model = request.host.weight.shape
        if at is None and not request.host.task.embeds and len(vectors[0]) == d_model != d_vocab:
            at = "unembed.hook_in"
        readers = [_along(vector) for vector in vectors]
        metric = readers if len(readers) > 1 else readers[0]

    row_metrics = metric if isinstance(metric, list | tuple) else [metric]
    if not all(map(_is_metric, row_metrics)):
        raise AltiError(
            'metric= must be "logprob", a function of the activation, or a list of those. '
            'Circuits also take "kl".'
        )
    if len(set(map(callable, row_metrics))) > 1:
        raise AltiError("Give a function as every row's metric, or as none's.")
    is_function = callable(row_metrics[0])
    if not is_function:
        request.host.keep_embeddings_length()
    if at not in (None, "logits", "unembed.hook_out", "hook_unembed"):
        place = request.host.place(at)
        if is_function:
            request = replace(request, place=place)
        elif place.site:  # Inside the model, an answer's logit is read by the logit lens.
            request = replace(request, place=replace(place, lens=True))
    return request, metric


def _is_metric(value: object) -> bool:
    return value is None or callable(value) or (isinstance(value, str) and value == "logprob")


def _vectors(direction: Direction, n_rows: int) -> list[Tensor]:
    """Return the user's direction as float vectors on the CPU: one, or one for each row."""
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
    if table.ndim == 2 and len(table) == n_rows:
        return list(table)
    return [table.flatten()]


def _along(vector: Tensor) -> Metric:
    """Return the metric that takes an activation's dot product with `vector`."""

    def direction(activation: Tensor) -> Tensor:
        if activation.shape != vector.shape:
            raise AltiError(
                f"direction= has {len(vector)} numbers, and the activation that it reads has "
                f"{len(activation)}. Check at=, and give one vector for all rows or one for each."
            )
        return activation @ vector.to(activation)

    return direction
