"""Compile the fused CPU kernel for this processor, and run it on torch's own threads."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import mul
from typing import Any

from torch import Tensor

from ... import compat
from ...errors import warn


class Compiled:
    def __init__(self, write: Callable[[int], Any], cpu: str | None) -> None:
        """Compile a kernel.

        `cpu` is for tests: an older processor that this one can stand in for.
        """
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu or llvm.get_host_cpu_name(), features=features, jit=True
        )
        writer = write(16 if "+avx512f" in features.split(",") else 8)
        module = llvm.parse_assembly(str(writer.module))
        module.verify()
        # The engine owns the code, so it must live as long as the address.
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address, self.tile = self._engine.get_function_address("run"), writer.tile
        self._places, self._size = writer.places, writer.size

    def __call__(self, threads: int, **arguments: int | Tensor | tuple[Any, ...]) -> None:
        """Run the kernel.

        A tuple is a tensor and the indices at which it starts. That is quicker than slicing.
        """
        given = [0] * self._size
        for name, value in arguments.items():
            place, axes = self._places[name]
            if isinstance(value, int):
                given[place] = value
                continue
            u, *indices = value if isinstance(value, tuple) else (value,)
            strides = u.stride()
            start = u.data_ptr() + sum(map(mul, indices, strides)) * u.element_size()
            given[place : place + axes + 1] = start, *strides[:axes]
        numbers = array("q", given)
        _run(self._address, numbers.buffer_info()[0], threads)


@contextmanager
def or_slower_path() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        warn(
            f"A fused CPU kernel is not available ({error}). Another path gives the same "
            "numbers more slowly. Reinstall llvmlite, or set ALTI_LENS_KERNEL=torch."
        )


def _run(address: int, arguments: int, threads: int) -> None:
    """Call the kernel once on each thread. The calls share the work through a counter."""
    if parallel := _openmp():
        parallel(address, arguments, threads, 0)
        return
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, [arguments] * threads))


@functools.cache
def _openmp() -> Callable[..., Any] | None:
    """Find torch's OpenMP entry point. Its idle workers spin, and would slow threads of our own."""
    try:
        parallel = ctypes.CDLL(compat.torch_library_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
