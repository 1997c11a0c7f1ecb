"""Compile the Triton kernels for a GPU that is not there, as a call on it would.

The interpreter runs code that the compiler refuses. It is chosen when triton is imported, so this
is a script: `python gpu_code.py 90 bfloat16 128` prints the code for an H100 and heads of 128.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from alti_lens.kernels.gpu import launch as kernels


def compiled(capability, dtype, depth, heads=32):
    made, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    triton.JITFunction.run = lambda *a, **k: made.append(run(*a, **k | {"warmup": True}))
    for causal, mask in (True, None), (True, torch.bool), (False, dtype):
        keys, cpu = kernels.Keys(1, depth, causal, mask), torch.device("cpu")
        variant = kernels.Variant((heads, 8, 1024), dtype, cpu, causal, not causal, keys)
        kernels.reduce(variant.sample(), variant.squares)
    return made


if __name__ == "__main__":
    made = compiled(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
    print(json.dumps([(kernel.name, kernel.asm["ptx"], kernel.metadata.shared) for kernel in made]))
