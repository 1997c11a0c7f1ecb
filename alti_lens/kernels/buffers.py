"""What each layer would otherwise make again.

On a CPU, fresh memory costs a page fault every 4 kB. On a GPU, each operation costs a launch.
"""

import ctypes
import math
import platform
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_LARGEST = 2**26  # bytes that a thread keeps for each use
_TRIM_EVERY = 4  # layers; what is returned has to be faulted in again
_kept = threading.local()


def scratch(
    use: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """It holds anything, and only until this thread's next call for the same `use`."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if not like.is_cpu or size > _LARGEST:  # Other devices have an allocator that keeps its memory.
        return like.new_empty(shape, dtype=dtype)
    buffer, last = getattr(_kept, use, (None, None))
    if last is None or last.shape != shape or last.dtype != dtype:
        with torch.inference_mode(False):
            if buffer is None or len(buffer) < size:
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            last = buffer[:size].view(dtype).view(shape)
        setattr(_kept, use, (buffer, last))
    return last.detach()


def derived(u: Tensor, use: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Made once, and kept on `u`, which must be a tensor of ours that never changes."""
    kept = vars(u).setdefault("derived", {})
    if use not in kept:
        with torch.inference_mode(False):
            kept[use] = make()
    return kept[use]


def moved(u: Tensor, device: torch.device) -> Tensor:
    """A mask or an index of ours, which goes to each device once and without a wait."""
    if u.device == device:
        return u
    return derived(u, device, lambda: u.to(device, non_blocking=u.is_cpu))


def return_free_memory(layer: int, device: torch.device) -> None:
    """Tensors that outlive their layer leave holes in the heap, which glibc would keep."""
    if layer % _TRIM_EVERY == 0 and device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
