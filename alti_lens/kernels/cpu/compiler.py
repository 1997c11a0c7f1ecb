"""Compile the fused CPU kernel for this processor, and run it on torch's own threads."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import mul
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ... import compat
from ...errors import warn

if TYPE_CHECKING:  # It imports llvmlite.
    from .writer import Writer


class Compiled:
    """A kernel in machine code, which can be called with tensors."""

    def __init__(self, write: Callable[[int], "Writer"], cpu: str | None) -> None:
        """Compile the code of `write(lanes)`, where `lanes` is the number of floats in a vector.

        `cpu` is for tests: it names an older processor whose code this one can run.
        """
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu or llvm.get_host_cpu_name(), features=features, jit=True
        )
        has_avx512 = "+avx512f" in features.split(",")
        writer = write(16 if has_avx512 else 8)
        module = llvm.parse_assembly(str(writer.module))
        module.verify()
        # The engine owns the code, so it must live as long as the address.
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address = self._engine.get_function_address("run")
        self.tile = writer.tile
        self._places, self._size = writer.places, writer.size

    def __call__(self, threads: int, **arguments: int | Tensor | tuple[Any, ...]) -> None:
        """Run the kernel on `threads` threads.

        Pass `(tensor, *indices)` for a tensor that starts at those indices. That is quicker than
        slicing it.
        """
        slots = [0] * self._size
        for name, value in arguments.items():
            place, axes = self._places[name]
            if isinstance(value, int):
                slots[place] = value
                continue
            if not isinstance(value, tuple):
                value = (value,)
            tensor, *indices = value
            strides = tensor.stride()
            start = tensor.data_ptr() + sum(map(mul, indices, strides)) * tensor.element_size()
            slots[place : place + axes + 1] = start, *strides[:axes]
        numbers = array("q", slots)
        _run(self._address, numbers.buffer_info()[0], threads)


@contextmanager
def or_slower_path() -> Iterator[None]:
    """Turn a failure to import llvmlite or to compile into a warning."""
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        warn(
            f"A fused CPU kernel is not available ({error}). Another path gives the same "
            "numbers more slowly. Reinstall llvmlite, or set ALTI_LENS_KERNEL=torch."
        )


def _run(address: int, arguments: int, threads: int) -> None:
    """Call the kernel once on each thread. The calls share the work through a counter."""
    parallel = _openmp()
    if parallel is not None:
        parallel(address, arguments, threads, 0)
        return
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, [arguments] * threads))


@functools.cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """Return the entry point of torch's OpenMP, if it has one.

    Its idle workers spin, and would slow down threads of our own.
    """
    try:
        parallel = ctypes.CDLL(compat.torch_library_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
