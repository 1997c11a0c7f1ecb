"""How far two computations of one value may differ by rounding alone."""

import torch
from torch import Tensor


def tolerance_of(*observed: Tensor) -> float:
    """Return the relative error that rounding can explain, in the coarsest type that took part."""
    dtypes = {tensor.dtype for tensor in observed}
    device = observed[0].device.type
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
    precision = getattr(matmul, "fp32_precision", None)
    if precision is None:
        return bool(matmul.allow_tf32)
    if precision == "none":  # Matrix products follow the global setting.
        precision = torch.backends.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32"
