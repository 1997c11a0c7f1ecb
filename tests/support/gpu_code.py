"""Compile the Triton kernels for a GPU that is not there, as a call on it would.

The interpreter runs code that the compiler refuses. It is chosen when triton is imported, so this
is a script: `python gpu_code.py 90 bfloat16` prints the PTX for an H100.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from alti_lens.kernels import triton as kernels
from alti_lens.kernels.tile import Tile


def compiled(capability, dtype, heads=32, size=128):
    made, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    triton.JITFunction.run = lambda *a, **k: made.append(run(*a, **k | {"warmup": True}))
    for length, squares in (size, False), (1, True):  # Triton makes a constant of a 1.
        pattern = torch.zeros(1, heads, length, length, dtype=dtype)
        sent = torch.zeros(1, length, heads, size, dtype=dtype)
        whole, scale = torch.zeros(1, length, size), torch.zeros(1, length)
        kernels.reduce(Tile(pattern, sent, whole, scale, pattern[:, 0].float(), True), squares)
    return made


if __name__ == "__main__":
    for kernel in compiled(int(sys.argv[1]), getattr(torch, sys.argv[2])):
        print(kernel.asm["ptx"])
