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


def tolerance_at_score(largest: float) -> float:
    """Return the relative error that float32 gives a pattern whose scores are this large.

    Pythia's attention scores reach 100,000, so its own sdpa and eager logits differ by 0.03. The
    limit keeps a check as strict as it is in float16.
    """
    return min(largest * torch.finfo(torch.float32).eps, 4e-3)


def _uses_tf32() -> bool:
    # Once the newer switch is set, torch refuses to show the older one.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    if precision is None:
        return bool(matmul.allow_tf32)
    if precision == "none":  # Matrix products follow the global setting.
        precision = torch.backends.fp32_precision  # type: ignore[attr-defined]
    return precision == "tf32"
