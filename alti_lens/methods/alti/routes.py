"""Information Flow Routes: the share of every part of every step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...equations.contributions import kept_share
from ...equations.routes import attention_shares, mlp_share
from ...request.memory import Kept
from ...request.request import Request, cpu_copy, cut, in_order
from ...results import RouteResult
from ...text.positions import ModelInputs, Row
from ...trace import Step
from ...trace.steps import AttentionStep, EditStep, LocalStep


def explain(
    request: Request, rows: Sequence[Row], places: list[int], threshold: float
) -> list[RouteResult]:
    request = request.for_shares()
    results = {}
    parts = request.host.n_layers * request.host.n_heads
    for group, model_inputs in request.batches(
        [{request.last: row} for row in rows], Kept(2 * parts, parts)
    ):
        attention, residual, mlp = _shares(request, model_inputs)
        for b, k in enumerate(group):
            shown = model_inputs[request.last].real(b)
            results[k] = RouteResult(
                attention=cut(attention[b], shown, shown),
                residual=cpu_copy(residual[b, :, shown]),
                mlp=cpu_copy(mlp[b, :, shown]),
                pos=places[k],
                threshold=float(threshold),
                **request.about(rows[k]),
            )
    return in_order(results)


def _shares(request: Request, model_inputs: ModelInputs) -> list[Tensor]:
    """Give the shares of each step.

    What an edit of the stream keeps as its own is missing from the edges that leave it.
    """
    layers: list[list[Tensor]] = []
    passed: Any = None

    def consume(step: Step) -> None:
        nonlocal passed
        if isinstance(step, EditStep):
            share = kept_share(step, "l1")
            passed = share if passed is None else passed * share
        elif isinstance(step, AttentionStep):
            attention, residual = attention_shares(step, model_inputs[request.last].ends)
            attention = pad(attention, (0, 0, 0, 0, 0, request.host.n_heads - attention.shape[1]))
            if passed is not None:
                attention, residual = attention * passed[:, None, None], residual * passed
            layers.append([attention, residual, torch.zeros_like(residual)])
            passed = None
        elif isinstance(step, LocalStep) and step.local is not None:
            layers[-1][2] = mlp_share(step)

    request.capture(model_inputs, consume, last_mlp=True)
    if passed is not None:
        layers[-1][0] *= passed[:, None, :, None]
        layers[-1][1] *= passed
    return [torch.stack([u.cpu() for u in shares], 1) for shares in zip(*layers, strict=True)]
