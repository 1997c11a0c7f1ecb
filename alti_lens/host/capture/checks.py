"""Hold what was rebuilt against what the model really produced."""

import functools
import math
from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm

from ...errors import AltiError
from ...scratch import moved

_PROBES = 4
QUANTISED = 0.1  # how far a layer that rounds its input to 8 bits may be from linear


def tolerance(*observed: Tensor) -> float:
    """The relative error that rounding can explain, in the coarsest type that took part."""
    dtypes = {u.dtype for u in observed}
    if torch.bfloat16 in dtypes:
        return 2e-2
    if torch.float16 in dtypes or (observed[0].is_cuda and _uses_tf32()):
        return 4e-3
    return 1e-4


def _uses_tf32() -> bool:
    # Once the newer switch is set, torch refuses to show the older one.
    matmul = torch.backends.cuda.matmul
    if (precision := getattr(matmul, "fp32_precision", None)) is None:
        return bool(matmul.allow_tf32)
    return (torch.backends.fp32_precision if precision == "none" else precision) == "tf32"  # type: ignore[attr-defined]


def probed(u: Float[Tensor, "*any width"]) -> Float[Tensor, "*any probe"]:
    """`u` along fixed random directions, which keep its norm on average.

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


def size(u: Float[Tensor, "batch dest *any"]) -> Float[Tensor, "batch dest"]:
    return vector_norm(u, dim=tuple(range(2, u.ndim)))


def excess(
    rebuilt: Float[Tensor, "batch dest *any"],
    real: Float[Tensor, "batch dest *any"],
    allowed: Float[Tensor, "batch dest"],
    mask: Bool[Tensor, "batch dest"] | None = None,
) -> Float[Tensor, ""]:
    """How far the worst real position is beyond `allowed`. NaN, in the padding too, spreads."""
    beyond = size(rebuilt - real) - allowed
    return (beyond if mask is None else beyond * moved(mask, beyond.device)).max()


def holds(excess: Float[Tensor, ""], where: str) -> bool:
    """At once. Refuses NaN and infinity."""
    if not math.isfinite(value := excess.item()):
        raise _not_finite(where)
    return value <= 0


def _not_finite(where: str) -> AltiError:
    return AltiError(
        f"In {where}, the activations hold NaN or infinity. Some models overflow in float16 "
        "(Pythia, T5): load the model with dtype='float32'. Otherwise check its weights and "
        "your hooks."
    )


class Ledger:
    """Checks that stay on the device until the pass has ended, so that it never waits for one."""

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, str, Callable[[], AltiError] | None]] = []

    def expect(
        self, excess: Float[Tensor, ""], where: str, error: Callable[[], AltiError] | None = None
    ) -> None:
        """`excess` must be finite; and with an `error`, at most zero."""
        self._entries.append((excess, where, error))

    def settle(self) -> None:
        entries, self._entries = self._entries, []
        if not entries:
            return
        values = torch.stack([excess.to(entries[0][0]) for excess, *_ in entries]).tolist()
        for value, (_, where, error) in zip(values, entries, strict=True):
            if not math.isfinite(value):
                raise _not_finite(where)
            if error and value > 0:
                raise error()
