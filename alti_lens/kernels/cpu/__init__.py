"""The fused CPU kernels, which llvmlite compiles for the processor at hand."""

import functools
from collections.abc import Callable

from ..buffers import keep_freed_memory
from ..work import Work
from .compiler import or_slower_path


@functools.cache
def kernel(heads: int, squares: bool, bfloat16: bool) -> Callable[[Work], None] | None:
    """Return the compiled kernel, or warn and return None if llvmlite cannot compile it."""
    keep_freed_memory()
    with or_slower_path():
        from .dense import Kernel

        return Kernel(heads, squares, bfloat16)
    return None
