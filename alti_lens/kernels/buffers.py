"""Reuse buffers and small tensors that each layer would otherwise create again.

On a CPU, fresh memory costs a page fault every 4 kB. On a GPU, each operation costs a launch.
"""

import ctypes
import functools
import math
import platform
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_LARGEST = 2**26  # The most bytes that a thread keeps for each use.
_LONG = 2048  # Past this many tokens, a layer's page faults cost little beside its work.
_TRIM_EVERY = 4  # The number of layers between two trims of the heap.
_kept = threading.local()
_derived = WeakIdKeyDictionary()


def scratch(
    use: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Return an uninitialised tensor. This thread's next call with that `use` may overwrite it."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if not like.is_cpu or size > _LARGEST:  # Other devices have an allocator that keeps its memory.
        return like.new_empty(shape, dtype=dtype)
    buffer, view = getattr(_kept, use, (None, None))
    if view is None or view.shape != shape or view.dtype != dtype:
        with torch.inference_mode(False):
            if buffer is None or len(buffer) < size:
                buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            view = buffer[:size].view(dtype).view(shape)
        setattr(_kept, use, (buffer, view))
    return view.detach()


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep the memory that a layer frees, so that the next layer need not fault it in.

    The tensors that we keep of each layer lie below the model's temporaries. So the temporaries end
    up at the top of the heap, which glibc hands back to the system. However, glibc keeps twice the
    largest block that it has seen freed, for blocks of up to 32 MB. This function allocates and
    frees one such block, and never touches its pages.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def return_freed_memory(layer: int, n_tokens: int, device: torch.device) -> None:
    """Hand the holes in glibc's heap back to the system, every few layers of a long input.

    The tensors that we keep of each layer lie among the model's temporaries. The holes that the
    temporaries leave are a fifth of the peak memory at 4,096 tokens.
    """
    is_due = device.type == "cpu" and n_tokens > _LONG and layer % _TRIM_EVERY == 0
    if is_due and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def derived(tensor: Tensor, use: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Return `make()`, cached for as long as `tensor` lives. `tensor` must never change."""
    by_use = _derived.setdefault(tensor, {})
    if use not in by_use:
        with torch.inference_mode(False):
            by_use[use] = make()
    return by_use[use]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a constant mask or index on a device. It is copied there only once."""
    if tensor.device == device:
        return tensor
    # Only CUDA has read a copy's source by the time that the call returns.
    return derived(tensor, device, lambda: tensor.to(device, non_blocking=device.type == "cuda"))
