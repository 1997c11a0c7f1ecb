"""Information Flow Routes: the share of every head, residual and MLP in every position's vector.

1. Run the model once.
2. Share each attention step's output among its (head, source) parts and the residual, by ALTI's
   proximity.
3. Share each MLP step's output between the MLP and the residual in the same way.
4. Keep the edges above the threshold that lead to the prediction. `RouteResult` does this step.

Ferrando and Voita (2024), "Information Flow Routes: Automatically Interpreting Language Models at
Scale".
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ...equations.contributions import kept_share
from ...equations.routes import attention_shares, mlp_share
from ...request.memory import MemoryNeeds
from ...request.request import Request, cpu_copy, cut, in_order
from ...results import RouteResult
from ...text.positions import ModelInputs, Row
from ...trace import Step
from ...trace.steps import AttentionStep, EditStep, LocalStep


def explain(
    request: Request, rows: Sequence[Row], places: list[int], threshold: float
) -> list[RouteResult]:
    """Return the routes of each row to its position in `places`."""
    request = request.for_shares()
    total_heads = request.host.n_layers * request.host.n_heads
    kept = MemoryNeeds(while_running=2 * total_heads, in_result=total_heads)
    results = {}
    for group, model_inputs in request.batches([{request.last: row} for row in rows], kept):
        attention, residual, mlp = _shares(request, model_inputs)
        for b, k in enumerate(group):
            real = model_inputs[request.last].real(b)
            results[k] = RouteResult(
                attention=cut(attention[b], real, real),
                residual=cpu_copy(residual[b, :, real]),
                mlp=cpu_copy(mlp[b, :, real]),
                pos=places[k],
                threshold=float(threshold),
                **request.about(rows[k]),
            )
    return in_order(results)


def _shares(request: Request, model_inputs: ModelInputs) -> list[Tensor]:
    """Return the shares of the heads, of attention's residual and of the MLPs, stacked by layer.

    The share that goes to an edit of the residual stream is missing from the edges that leave it.
    """
    by_head: list[Tensor] = []
    by_residual: list[Tensor] = []
    by_mlp: list[Tensor] = []
    # The share of each position that edits have let pass since the last attention step.
    passed: Float[Tensor, "batch dest"] | None = None

    def consume(step: Step) -> None:
        nonlocal passed
        if isinstance(step, EditStep):
            share = kept_share(step, "l1")
            if passed is not None:
                share = passed * share
            passed = share
        elif isinstance(step, AttentionStep):
            attention, residual = attention_shares(step, model_inputs[request.last].ends)
            missing_heads = request.host.n_heads - attention.shape[1]
            attention = pad(attention, (0, 0, 0, 0, 0, missing_heads))
            if passed is not None:
                attention = attention * passed[:, None, None]
                residual = residual * passed
                passed = None
            by_head.append(attention)
            by_residual.append(residual)
            by_mlp.append(torch.zeros_like(residual))  # The layer may have no MLP.
        elif isinstance(step, LocalStep) and step.local is not None:
            by_mlp[-1] = mlp_share(step)

    request.capture(model_inputs, consume, last_mlp=True)
    if passed is not None:  # Edits after the last attention step are folded into that step.
        by_head[-1] *= passed[:, None, :, None]
        by_residual[-1] *= passed
    return [
        torch.stack([layer.cpu() for layer in layers], 1)
        for layers in (by_head, by_residual, by_mlp)
    ]
