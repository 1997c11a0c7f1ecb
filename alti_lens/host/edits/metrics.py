"""Linearise a user's metric: its value and its gradient at the real run."""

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
    """Return each metric's value and its gradient with respect to the activation.

    A row with fewer metrics than there are queries has zeros for the rest.
    """
    values = activation.new_zeros(activation.shape[:2])
    gradients = torch.zeros_like(activation)
    for row, row_metrics in enumerate(metrics):
        for query, metric in enumerate(row_metrics):
            values[row, query], gradients[row, query] = _value_and_gradient(
                metric, activation[row, query]
            )
    return values, gradients


@torch.no_grad()
def value_of(metric: Metric, activation: Float[Tensor, " width"]) -> Float[Tensor, ""]:
    """Return a metric's value alone. It needs no gradient, so it may be an accuracy."""
    value = _called(metric, activation.clone())
    try:
        number = torch.as_tensor(value).to(activation).reshape(())
    except (RuntimeError, TypeError, ValueError) as error:
        raise AltiError(
            f"The metric must give one number ({error}). Sum or index a vector."
        ) from error
    if not number.isfinite():
        raise AltiError("The metric is NaN or infinite in one of the runs. Check it.")
    return number


def _called(metric: Metric, activation: Tensor) -> Tensor:
    """Return what the metric returns, and turn its failure into an `AltiError`."""
    try:
        return metric(activation)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise AltiError(
            f"The metric failed on a float32 activation of shape {list(activation.shape)} on "
            f"{activation.device} ({error}). Check it against at=."
        ) from error


@torch.inference_mode(False)
def _value_and_gradient(metric: Metric, activation: Tensor) -> tuple[Tensor, Tensor]:
    activation = activation.detach().clone()
    argument = activation.clone()
    with torch.no_grad(), Tape(argument) as tape:
        value = _called(metric, argument)
    escape = tape.escape_route(value) if isinstance(value, Tensor) else None
    if escape:
        raise AltiError(
            f"The metric takes a value from its argument into {escape}, where it cannot be "
            "followed. Compute it with torch alone, without .item(), .numpy() or "
            "torch.tensor([...])."
        )
    if isinstance(value, Tensor) and value.numel() == 1 and not tape.derives(value):
        raise AltiError(
            "This method needs the metric's gradient, and the metric has none: it does not compute "
            "its number from its argument, or only by comparing. Use a smooth metric here, and an "
            "accuracy in al.evaluate_circuit."
        )
    if not isinstance(value, Tensor) or value.numel() != 1:
        kind = type(value).__name__
        if isinstance(value, Tensor):
            kind = f"shape {list(value.shape)}"
        raise AltiError(
            f"The metric must give one number, as a tensor that torch computes from its argument, "
            f"but gave {kind}. Leave out .item(), and sum or index a vector."
        )
    with torch.enable_grad():
        replayed = tape.replay(activation.requires_grad_(), value)
        (gradient,) = torch.autograd.grad(replayed.sum(), activation, materialize_grads=True)
    if not (value.isfinite().all() and gradient.isfinite().all()):
        raise AltiError("The metric or its gradient is NaN or infinite at the real run. Check it.")
    return value.reshape(()), gradient


def signature(metric: Metric, like: Tensor) -> str:
    """Return a hash of the operations that a metric applies to a tensor shaped as `like`.

    The metric runs on a fixed probe, so the hash does not depend on any real activation.
    """
    probe = torch.linspace(-1, 1, like.numel(), device=like.device, dtype=like.dtype)
    with torch.no_grad(), Tape(probe) as tape:
        metric(probe)
    return tape.signature()
