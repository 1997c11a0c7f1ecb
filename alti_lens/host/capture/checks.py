"""Hold what was rebuilt against what the model really produced."""

import functools

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vector_norm

from ...errors import AltiError

_PROBES = 4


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
    along = _probes(u.shape[-1], u.device) @ u.flatten(0, -2).T
    return along.T.reshape(*u.shape[:-1], _PROBES)


@functools.lru_cache(maxsize=32)
def _probes(width: int, device: torch.device) -> Float[Tensor, "probe width"]:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(width)
        probes = torch.randn(_PROBES, width, generator=generator, dtype=torch.float32, device="cpu")
        return (probes / _PROBES**0.5).to(device)


def size(u: Float[Tensor, "batch dest *any"]) -> Float[Tensor, "batch dest"]:
    return vector_norm(u, dim=tuple(range(2, u.ndim)))


def agrees(
    rebuilt: Float[Tensor, "batch dest *any"],
    real: Float[Tensor, "batch dest *any"],
    allowed: Float[Tensor, "batch dest"],
    mask: Bool[Tensor, "batch dest"] | None,
    where: str,
) -> bool:
    """Whether every real position is within `allowed`. Refuses NaN and infinity."""
    excess = size(rebuilt - real) - allowed
    if mask is not None:
        excess *= mask.to(excess.device)
    # NaN anywhere, in the padding too, spreads to the maximum and fails the comparison.
    if excess.max().item() <= 0:
        return True
    require_finite(where, rebuilt, real)
    return False


def require_finite(where: str, *tensors: Tensor) -> None:
    if not all(u.isfinite().all() for u in tensors):
        raise AltiError(
            f"In {where}, the activations hold NaN or infinity. Some models overflow in float16 "
            "(Pythia, T5): load the model with dtype='float32'. Otherwise check its weights and "
            "your hooks."
        )
