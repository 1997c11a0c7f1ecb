"""Compile the fused CPU kernel for this processor, and run it on torch's own threads."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import warn
from .tile import Tile

LANES = 16


class _Compiled:
    def __init__(self, write: Callable[[int], Any], cpu: str | None) -> None:
        """`cpu` is for tests: an older processor that this one can stand in for."""
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = "" if cpu else llvm.get_host_cpu_features().flatten()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=cpu or llvm.get_host_cpu_name(), features=features, jit=True
        )
        writer = write(LANES if "+avx512f" in features.split(",") else LANES // 2)
        module = llvm.parse_assembly(str(writer.module))
        module.verify()
        # The engine owns the code, so it must live as long as the address.
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._address, self._names = self._engine.get_function_address("run"), writer.arguments

    def __call__(self, tensors: dict[str, Tensor], **values: int) -> None:
        for name, u in tensors.items():
            values[name] = u.data_ptr()
            values |= {f"{name}_{axis}": stride for axis, stride in enumerate(u.stride())}
        given = [0, *(values.get(name, 0) for name in self._names)]
        arguments = (ctypes.c_int64 * len(given))(*given)
        _run(self._address, ctypes.addressof(arguments), torch.get_num_threads())


# For code that is the same for every head count and measure.
_shared = functools.cache(_Compiled)


class Kernel:
    """`tiled.reduce` as machine code, for one head count and one measure."""

    def __init__(self, heads: int, squares: bool, cpu: str | None = None) -> None:
        from .llvm_project import DEEPEST, Project
        from .llvm_reduce import Reduce

        self._code = _Compiled(lambda lanes: Reduce(lanes, heads, squares), cpu)
        self._projection, self._deepest, self._heads = _shared(Project, cpu), DEEPEST, heads

    def project(
        self,
        value: Float[Tensor, "token group d_head"],
        W_O: Float[Tensor, "head d_head d_model"],
        sent: Float[Tensor, "head token d_model"],
    ) -> bool:
        """Fill `sent`, unless the tensors are not as the machine code assumes. Say whether."""
        (tokens, groups, _), (heads, depth, width) = value.shape, W_O.shape
        tensors = {"value": value, "weight": W_O, "sent": sent}
        fits = (
            all(u.dtype == torch.float32 and u.is_cpu for u in tensors.values())
            and (value.shape[2], sent.shape) == (depth, (heads, tokens, width))
            and value.stride(2) == sent.stride(2) == 1
            and (W_O.stride(2) == 1 or (W_O.stride(1) == 1 and depth % LANES == 0))
            and heads % groups == width % LANES == 0
            and depth <= self._deepest
        )
        if fits:
            sizes = {"tokens": tokens, "heads": heads, "depth": depth, "width": width}
            self._projection(tensors, share=heads // groups, **sizes)
        return fits

    def __call__(self, tile: Tile) -> None:
        # Machine code checks nothing, so everything that it assumes is made true here.
        batch, heads, dests, sources = tile.pattern.shape
        width, diagonal, own = tile.sent.shape[-1], tile.diagonal, tile.own
        given = {"pattern": tile.pattern.mT, "sent": tile.sent, "whole": tile.whole}
        tensors = {name: _in_rows(u) for name, u in given.items()} | {
            "scale": tile.scale,
            "out": tile.out,
        }
        if diagonal is not None and own is not None:
            tensors |= {"diagonal": diagonal.float(), "own": own}
        lengths = tile.lengths.to("cpu", torch.int64).clamp(0, dests)
        if not (
            all(u.dtype == torch.float32 and u.is_cpu for u in tensors.values())
            and heads == self._heads
            and tile.sent.shape == (batch, sources, heads, width)
            and tile.whole.shape == (batch, dests, width)
            and tile.scale.shape == (batch, dests)
            and tile.out.shape == (batch, dests, sources)
            and lengths.shape == (batch,)
            and (sources == 1 or tile.out.stride(-1) == 1)
            and (diagonal is None or diagonal.shape == (batch, sources, heads))
            and (own is None or (own.shape == (batch, sources, width) and own.stride(-1) == 1))
            and width % LANES == 0
        ):
            raise ValueError("The fused kernel got tensors that do not fit together.")

        sizes = {"batch": batch, "dests": dests, "sources": sources, "width": width}
        self._code(tensors | {"lengths": lengths}, causal=tile.causal, **sizes)


def _in_rows(u: Tensor) -> Tensor:
    """In float32, with its last axis unbroken."""
    fits = u.stride(-1) == 1 and u.dtype == torch.float32
    return u if fits else torch.empty(u.shape, dtype=torch.float32, device="cpu").copy_(u)


@functools.cache
def kernel(heads: int, squares: bool) -> Kernel | None:
    """None where the torch path has to serve."""
    try:
        return Kernel(heads, squares)
    except (ImportError, OSError, RuntimeError) as error:
        warn(
            f"The fused CPU kernel is not available ({error}). The torch path gives the same "
            "numbers more slowly. Reinstall llvmlite, or set ALTI_LENS_KERNEL=torch."
        )
        return None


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
    """Torch's OpenMP entry point. Its idle workers spin, and would slow threads of our own."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
