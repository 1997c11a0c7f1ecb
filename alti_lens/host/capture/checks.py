"""Hold what was rebuilt against what the model really produced."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm

from ...errors import AltiError
from ...kernels.buffers import moved

Sizes = Float[Tensor, "batch dest"]
_PROBES = 4
QUANTISED = 0.1  # how far a layer that rounds its input to 8 bits may be from linear


def probed(u: Float[Tensor, "*any width"]) -> Float[Tensor, "*any probe"]:
    """Project `u` on fixed random directions, which keep its norm on average.

    Products that agree along them agree (Freivalds' check), so a matrix product is checked for
    the price of reading its factors.
    """
    # With the few probes as rows, BLAS is twice as fast.
    along = _probes(u.shape[-1], u.device, u.dtype) @ u.flatten(0, -2).T
    return along.T.float().reshape(*u.shape[:-1], _PROBES)


@functools.lru_cache(maxsize=32)
def _probes(width: int, device: torch.device, dtype: torch.dtype) -> Float[Tensor, "probe width"]:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(width)
        probes = torch.randn(_PROBES, width, generator=generator, dtype=torch.float32, device="cpu")
        return (probes / _PROBES**0.5).bfloat16().to(device, dtype)  # The same in every dtype.


def size(u: Float[Tensor, "batch dest *any"]) -> Sizes:
    return vector_norm(u, dim=tuple(range(2, u.ndim)))


def excess(
    rebuilt: Float[Tensor, "batch dest *any"],
    real: Float[Tensor, "batch dest *any"],
    tolerance: float,
    scale: Sizes,
    mask: Bool[Tensor, "batch dest"] | None = None,
) -> Sizes:
    """Give how far each real position is beyond `tolerance * scale`.

    NaN in the padding shows too.
    """
    beyond = torch.sub(size(rebuilt - real), scale, alpha=tolerance)
    return beyond if mask is None else beyond * moved(mask, beyond.device)


def check_now(excess: Sizes, where: str) -> bool:
    """Tell whether the error is within tolerance. This waits for the device, and refuses NaN."""
    if not math.isfinite(value := excess.max().item()):
        raise _not_finite(where)
    return value <= 0


def _not_finite(where: str) -> AltiError:
    return AltiError(
        f"In {where}, the activations hold NaN or infinity. Some models overflow in float16 "
        "(Pythia, T5): load the model with dtype='float32'. Otherwise check its weights and "
        "your hooks."
    )


class _Entry(NamedTuple):
    excess: Sizes
    where: str
    error: Callable[[], AltiError] | None
    excused: Callable[[], Sizes] | None


class Ledger:
    """Checks that stay on the device until the pass has ended, so that it never waits for one."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def expect(
        self,
        excess: Sizes,
        where: str,
        error: Callable[[], AltiError],
        excused: Callable[[], Sizes] | None = None,
    ) -> None:
        """Note that `excess` must be at most zero, or at most `excused`, which is made only if
        needed.
        """
        self._entries.append(_Entry(excess, where, error, excused))

    def expect_finite(self, stream: Tensor, where: str) -> None:
        self._entries.append(_Entry(0 * stream.sum(-1), where, None, None))

    def settle(self) -> None:
        entries, self._entries = self._entries, []
        if not entries:
            return
        device = entries[0].excess.device
        if torch.cat([entry.excess.to(device).flatten() for entry in entries]).max() <= 0:
            return
        for excess, where, error, excused in entries:
            if not check_now(excess if excused is None else excess - excused(), where) and error:
                raise error()
