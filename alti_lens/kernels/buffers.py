"""What each layer would otherwise make again.

On a CPU, fresh memory costs a page fault every 4 kB. On a GPU, each operation costs a launch.
"""

import ctypes
import functools
import math
import platform
import threading
from collections.abc import Callable, Hashable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_LARGEST = 2**26  # bytes that a thread keeps for each use
_LONG = 2048  # tokens, past which a layer's page faults are small beside its work
_TRIM_EVERY = 4  # layers
_kept = threading.local()
_derived = WeakIdKeyDictionary()


def scratch(
    use: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Give a buffer with any content, which lasts until this thread's next call for the
    same `use`.
    """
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


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep the memory that a layer frees, which the next would have to fault in again.

    What we hold of each layer lies below the model's temporaries, so those end up at the top of
    the heap, which glibc hands back to the system. It keeps twice the largest block, up to 32 MB,
    that it has seen freed. So one such block is made and freed, and its pages are never touched.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def return_freed_memory(layer: int, stream: Float[Tensor, "batch pos d_model"]) -> None:
    """Hand the holes in glibc's heap back to the system, every few layers of a long input.

    What we hold of each layer lies among the model's temporaries, and the holes that those leave
    are a fifth of the peak at 4,096 tokens.
    """
    is_due = stream.is_cpu and stream.shape[1] > _LONG and layer % _TRIM_EVERY == 0
    if is_due and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def derived(u: Tensor, use: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Give what `make` gives, made once for as long as `u` lives. `u` must never change."""
    kept = _derived.setdefault(u, {})
    if use not in kept:
        with torch.inference_mode(False):
            kept[use] = make()
    return kept[use]


def moved(u: Tensor, device: torch.device) -> Tensor:
    """Give a mask or an index of ours on a device. It is copied there only once."""
    if u.device == device:
        return u
    # Only CUDA has read a copy's source by the time that the call returns.
    return derived(u, device, lambda: u.to(device, non_blocking=device.type == "cuda"))
