"""How far two computations of one value may differ by rounding alone."""

import torch
from torch import Tensor


def tolerance_of(*observed: Tensor) -> float:
    """Give the relative error that rounding can explain, in the coarsest type that took part."""
    dtypes, device = {u.dtype for u in observed}, observed[0].device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.add(torch.get_autocast_dtype(device))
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
