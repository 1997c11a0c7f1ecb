"""Compile the Triton kernels for a GPU that is not there, as a call on it would.

The interpreter runs code that the compiler refuses. It is chosen when triton is imported, so this
is a script: `python gpu_code.py 90 bfloat16` prints the PTX for an H100.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from alti_lens.kernels import triton as kernels


def compiled(capability, dtype, heads=32):
    made, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    triton.JITFunction.run = lambda *a, **k: made.append(run(*a, **k | {"warmup": True}))
    work = kernels.sample(heads, dtype, torch.device("cpu"))
    mask = torch.ones(work.out.shape, dtype=torch.bool)
    for more in {}, {"allowed": (mask,)}, {"biases": ((mask.to(dtype), 1),), "causal": False}:
        kernels.reduce(replace(work, pattern=replace(work.pattern, **more)), "biases" in more)
    return made


if __name__ == "__main__":
    for kernel in compiled(int(sys.argv[1]), getattr(torch, sys.argv[2])):
        print(kernel.asm["ptx"])
