"""Compile the Triton kernels for a GPU that is not there, as a call on it would.

The interpreter runs code that the compiler refuses. It is chosen when triton is imported, so this
is a script: `python gpu_code.py 90 bfloat16 128` prints the code for an H100 and heads of 128.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from alti_lens.kernels import triton as kernels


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
    work = kernels.sample(heads, dtype, torch.device("cpu"))
    query, key = (u.new_zeros(*u.shape[:3], depth) for u in (work.pattern.query, work.pattern.key))
    mask = torch.ones(work.out.shape, dtype=torch.bool)
    for more in {}, {"allowed": (mask,)}, {"biases": ((mask.to(dtype), 1),), "causal": False}:
        pattern = replace(work.pattern, query=query, key=key, **more)
        kernels.reduce(replace(work, pattern=pattern), "biases" in more)
    return made


if __name__ == "__main__":
    made = compiled(int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3]))
    print(json.dumps([(kernel.name, kernel.asm["ptx"], kernel.metadata.shared) for kernel in made]))
