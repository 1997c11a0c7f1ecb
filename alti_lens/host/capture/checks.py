"""Check rebuilt activations against those that the model really produced."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm

from ...errors import AltiError, option
from ...kernels.buffers import moved

Sizes = Float[Tensor, "batch dest"]
_PROBES = 4
QUANTISED = 0.1  # How far a layer that rounds its input to 8 bits may be from linear.


def probed(tensor: Float[Tensor, "*any width"]) -> Float[Tensor, "*any probe"]:
    """Project a tensor on fixed random directions, which keep its norm on average.

    Products that agree along these directions almost surely agree (Freivalds' check), so a matrix
    product is checked for the price of reading its factors.
    """
    # With the few probes as rows, BLAS is twice as fast.
    projected = _probes(tensor.shape[-1], tensor.device, tensor.dtype) @ tensor.flatten(0, -2).T
    return projected.T.float().reshape(*tensor.shape[:-1], _PROBES)


@functools.lru_cache(maxsize=32)
def _probes(width: int, device: torch.device, dtype: torch.dtype) -> Float[Tensor, "probe width"]:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(width)
        probes = torch.randn(_PROBES, width, generator=generator, dtype=torch.float32, device="cpu")
        return (probes / _PROBES**0.5).bfloat16().to(device, dtype)  # The same in every dtype.


def size(tensor: Float[Tensor, "batch dest *any"]) -> Sizes:
    """Return the L2 norm at each position."""
    return vector_norm(tensor, dim=tuple(range(2, tensor.ndim)))


def excess(
    rebuilt: Float[Tensor, "batch dest *any"],
    real: Float[Tensor, "batch dest *any"],
    tolerance: float,
    scale: Sizes,
    mask: Bool[Tensor, "batch dest"] | None = None,
) -> Sizes:
    """Return by how much the error at each real position exceeds `tolerance * scale`.

    A NaN shows in the result even if it is in the padding.
    """
    beyond = torch.sub(size(rebuilt - real), scale, alpha=tolerance)
    return without_padding(beyond, mask)


def without_padding(values: Sizes, mask: Bool[Tensor, "batch dest"] | None) -> Sizes:
    """Multiply the values at padded positions by zero, which keeps any NaN there."""
    if mask is None:
        return values
    return values * moved(mask, values.device)


def check_now(excess: Sizes, where: str) -> bool:
    """Tell whether the error is within tolerance. This waits for the device, and refuses NaN."""
    value = excess.max().item()
    if not math.isfinite(value):
        raise _not_finite(where)
    return value <= 0


def _not_finite(where: str) -> AltiError:
    return AltiError(
        f"In {where}, the activations hold NaN or infinity. Some models overflow in float16 "
        f"(Pythia, T5): load the model with {option('dtype', 'float32')}. Otherwise check its "
        "weights and your hooks."
    )


class _PendingCheck(NamedTuple):
    excess: Sizes
    where: str
    error: Callable[[], AltiError] | None
    excused: Callable[[], Sizes] | None


class Ledger:
    """Checks that stay on the device until the pass has ended, so that no block waits for one."""

    def __init__(self) -> None:
        self._entries: list[_PendingCheck] = []

    def expect(
        self,
        excess: Sizes,
        where: str,
        error: Callable[[], AltiError],
        excused: Callable[[], Sizes] | None = None,
    ) -> None:
        """Queue a check that `excess` is at most zero, or at most `excused()`.

        `excused` is called only if some excess is positive.
        """
        self._entries.append(_PendingCheck(excess, where, error, excused))

    def expect_finite(self, stream: Tensor, where: str) -> None:
        """Queue a check that the residual stream holds no NaN or infinity."""
        self._entries.append(_PendingCheck(0 * stream.sum(-1), where, None, None))

    def settle(self) -> None:
        """Run the queued checks, and raise the error of the first that fails."""
        entries, self._entries = self._entries, []
        if not entries:
            return
        device = entries[0].excess.device
        if torch.cat([entry.excess.to(device).flatten() for entry in entries]).max() <= 0:
            return
        for excess, where, error, excused in entries:
            if excused is not None:
                excess = excess - excused()
            if not check_now(excess, where) and error:
                raise error()
