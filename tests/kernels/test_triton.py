"""The GPU kernel, in Triton's interpreter where there is no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import tiny
import torch
from reductions import dense, problem, proximity
from tiny import close, same_numbers

import alti_lens as al
from alti_lens.kernels import tile, triton

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _with_triton(monkeypatch):
    monkeypatch.setenv("ALTI_LENS_KERNEL", "triton")
    if not os.environ.get("ALTI_LENS_REQUIRE_TRITON"):
        pytest.importorskip("triton")
        if DEVICE == "cpu" and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
            pytest.skip("Triton's interpreter fails with this numpy")


@pytest.mark.parametrize("measure", ["l1", "l2_norm"])
@pytest.mark.parametrize(
    "sizes",
    [
        (0, 2, 4, 9, 9, 37, 99),
        (1, 1, 20, 70, 70, 80, 99),
        (2, 1, 1, 5, 67, 16, 0),
        (3, 1, 5, 70, 70, 16, 3),
    ],
)
def test_it_equals_the_dense_equation(sizes, measure, monkeypatch):
    monkeypatch.setitem(tile.CHUNK, "cpu", 2**12 if sizes[0] == 3 else 2**21)
    arguments, lengths = problem(*sizes), torch.full((sizes[1],), sizes[3])
    raw, _ = proximity(*(u.to(DEVICE) for u in arguments), lengths, measure, False, sizes[6] > 0)
    close(raw.cpu(), dense(*arguments, measure), 5e-4)


def test_half_precision_factors_get_float32_sums():
    pattern, value, W_O, whole, scale = problem(0, 1, 4, 9, 9, 256, 0)
    arguments = pattern.half(), value.half(), W_O.half(), whole, scale
    raw, _ = proximity(*(u.to(DEVICE) for u in arguments), torch.tensor([9]), "l1", False)
    expected = dense(*arguments, "l1")
    assert raw.dtype == torch.float32
    assert (raw.cpu() - expected).norm() < 2e-4 * expected.norm()


def test_a_whole_call_uses_it(monkeypatch):
    model, rows, calls = tiny.hugging_face("llama").to(DEVICE), [tiny.ids(9), tiny.ids(4)], []
    monkeypatch.setattr(triton, "kernel", triton.kernel.__wrapped__)
    monkeypatch.setattr(triton, "reduce", lambda *a, f=triton.reduce, **k: calls.append(f(*a, **k)))
    results = al.alti(model, rows)
    assert len(calls) == 2 * tiny.LAYERS  # with its check
    monkeypatch.setenv("ALTI_LENS_KERNEL", "torch")
    for result, expected in zip(results, al.alti(model, rows), strict=True):
        same_numbers(result, expected)


def test_a_wrong_kernel_gives_way_with_a_warning(monkeypatch):
    monkeypatch.setattr(triton, "kernel", triton.kernel.__wrapped__)
    monkeypatch.setattr(triton, "reduce", lambda tile, squares: tile.out.add_(1))
    arguments = problem(0, 1, 4, 9, 9, 16, 0)
    with pytest.warns(al.AltiWarning, match="differs from the torch path"):
        raw, _ = proximity(*(u.to(DEVICE) for u in arguments), torch.tensor([9]), "l1", False)
    close(raw.cpu(), dense(*arguments, "l1"), 2e-4)


@pytest.mark.parametrize(
    ("capability", "dtype", "product"),
    [(90, "bfloat16", "wgmma.mma_async"), (80, "float32", "mma.sync")],
)
def test_it_compiles_to_tensor_core_code(capability, dtype, product, tmp_path):
    script = Path(tiny.__file__).with_name("gpu_code.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, script, str(capability), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = done.stdout.split(".entry")[1:]
    assert kernels
    assert all(product in code for code in kernels)
