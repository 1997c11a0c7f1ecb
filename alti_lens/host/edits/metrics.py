"""A user's metric as its value and its slope at the real run."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...axes import Scalars
from ...errors import AltiError
from ...trace import Metric
from .tape import Tape


def linearised(
    activation: Float[Tensor, "batch query width"], metrics: Sequence[Sequence[Metric]]
) -> tuple[Scalars, Float[Tensor, "batch query width"]]:
    """Give each metric's value and gradient.

    A row with fewer metrics than there are queries has zeros for the rest.
    """
    values, slopes = activation.new_zeros(activation.shape[:2]), torch.zeros_like(activation)
    for b, line in enumerate(metrics):
        for q, metric in enumerate(line):
            values[b, q], slopes[b, q] = _value_and_slope(metric, activation[b, q])
    return values, slopes


@torch.inference_mode(False)
def _value_and_slope(metric: Metric, activation: Tensor) -> tuple[Tensor, Tensor]:
    activation = activation.detach().clone()
    try:
        with torch.no_grad(), Tape(given := activation.clone()) as tape:
            value = metric(given)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise AltiError(
            f"The metric failed on a float32 activation of shape {list(activation.shape)} on "
            f"{activation.device} ({error}). Check it against at=."
        ) from error
    if isinstance(value, Tensor) and (place := tape.lost_on_the_way_to(value)):
        raise AltiError(
            f"The metric takes a value from its argument into {place}, where it cannot be "
            "followed. Compute it with torch alone, without .item(), .numpy() or "
            "torch.tensor([...])."
        )
    if not isinstance(value, Tensor) or value.numel() != 1 or not tape.derives(value):
        kind = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise AltiError(
            f"The metric must give one number, as a tensor that torch computes from its argument, "
            f"but gave {kind}. Leave out .item(), and sum or index a vector."
        )
    with torch.enable_grad():
        again = tape.replay(activation.requires_grad_(), value)
        (slope,) = torch.autograd.grad(again.sum(), activation, materialize_grads=True)
    if not (value.isfinite().all() and slope.isfinite().all()):
        raise AltiError("The metric or its gradient is NaN or infinite at the real run. Check it.")
    return value.reshape(()), slope


def signature(metric: Metric, like: Tensor) -> str:
    """Hash what a metric does to an activation of this shape, whatever it gives for real ones."""
    probe = torch.linspace(-1, 1, like.numel(), device=like.device, dtype=like.dtype)
    with torch.no_grad(), Tape(probe) as tape:
        metric(probe)
    return tape.signature()
