"""The GPU kernel, in Triton's interpreter where there is no GPU."""

import functools
import json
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
from alti_lens.kernels import reduction, work
from alti_lens.kernels.gpu import launch
from alti_lens.kernels.patterns import ComputedPattern

DEVICE, PLACE = ("cuda", "other") if torch.cuda.is_available() else ("cpu", "cpu")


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
    monkeypatch.setitem(work.CHUNK, PLACE, 2**12 if sizes[0] == 3 else 2**21)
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


@pytest.mark.parametrize(
    ("kinds", "dtype", "groups", "depth"),
    [
        ("", torch.float32, 4, 5),
        ("causal", torch.float32, 2, 40),
        ("causal", torch.float16, 1, 80),
        ("window", torch.float32, 1, 16),
        ("causal bias", torch.float32, 2, 16),
        ("bias window", torch.float32, 2, 16),
        ("causal cap", torch.float32, 2, 16),
        ("causal sinks", torch.float32, 2, 16),
    ],
)
def test_patterns_are_made_from_queries_and_keys(kinds, dtype, groups, depth, monkeypatch):
    monkeypatch.setitem(work.CHUNK, PLACE, 2**12)
    torch.manual_seed(depth)
    n, kinds = 37, kinds.split()
    _, value, W_O, whole, scale = problem(0, 2, 4, n, n, 16, 0)
    value, W_O = value.to(dtype), W_O.to(dtype)
    q, k = torch.randn(2, n, 4 + groups, depth).to(dtype).transpose(1, 2).split([4, groups], 1)
    bias, sinks, sharp = torch.randn(1, 4, 1, n), torch.randn(1, 4, 1, 1), 2 / depth**0.5
    window = torch.ones(2, 1, n, n, dtype=torch.bool).tril().triu(-3)
    window[1, :, :, :6] = False  # So the first rows see nothing.

    scores = sharp * q.double() @ k.double().repeat_interleave(4 // groups, 1).mT
    scores = 3 * scores.tanh() if "cap" in kinds else scores
    weights = (scores + 0.5 * bias * ("bias" in kinds)).exp()
    weights = weights.tril() if "causal" in kinds else weights
    weights = weights * window if "window" in kinds else weights
    totals = weights.sum(-1, keepdim=True) + ("sinks" in kinds) * sinks.exp()
    weights = (weights / totals).nan_to_num()

    q, k, bias, sinks, window, *rest = (
        u.to(DEVICE) for u in (q, k, bias, sinks, window, value, W_O, whole, scale)
    )
    pattern = ComputedPattern(
        *(q, k, sharp, 3.0 if "cap" in kinds else None),
        *(((bias, 0.5),) * ("bias" in kinds), (window,) * ("window" in kinds)),
        *("causal" in kinds, sinks if "sinks" in kinds else None),
    )
    lengths = torch.tensor([n, n])
    looks_back = "causal" in kinds or "window" in kinds
    raw, own = reduction.proximity(pattern, *rest, lengths, "l1", True, looks_back)
    expected_own = torch.einsum("bhii,bihe,hed->bid", weights, value.double(), W_O.double()) * scale
    for made, expected in (
        (raw, dense(weights, value, W_O, whole, scale, "l1")),
        (own, expected_own),
    ):
        assert (made.cpu() - expected).norm() < 10 * torch.finfo(dtype).eps * expected.norm()
    if kinds in ([], ["causal"], ["window"], ["causal", "bias"]):
        assert "totals" not in vars(pattern)  # Torch made no score.


@pytest.mark.parametrize("elements", [2**21, 2**16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nothing_is_read_that_was_not_made(dtype, elements, monkeypatch):
    """Far above the diagonal, a pattern's memory stays as it was found."""
    monkeypatch.setitem(work.CHUNK, PLACE, elements)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: torch.Tensor.new_ones(*a, **k) * torch.nan
    )
    _, value, W_O, whole, scale = problem(0, 1, 2, 200, 200, 16, 0)
    value, W_O, (q, k) = value.to(dtype), W_O.to(dtype), torch.randn(2, 1, 2, 200, 16).to(dtype)
    weights = (q.double() @ k.double().mT / 4).exp().tril()
    expected = dense(weights / weights.sum(-1, keepdim=True), value, W_O, whole, scale, "l1")
    q, k, *rest = (u.to(DEVICE) for u in (q, k, value, W_O, whole, scale))
    pattern = ComputedPattern(q, k, 0.25, causal=True)
    raw, _ = reduction.proximity(pattern, *rest, torch.tensor([200]), "l1", False, True)
    assert (raw.cpu() - expected).norm() < 10 * torch.finfo(dtype).eps * expected.norm()
    assert not raw.triu(1).any()


def test_a_whole_call_uses_it(monkeypatch):
    model, rows, calls = tiny.hugging_face("llama").to(DEVICE), [tiny.ids(9), tiny.ids(4)], []
    monkeypatch.setattr(launch, "kernel", launch.kernel.__wrapped__)
    monkeypatch.setattr(launch, "reduce", lambda *a, f=launch.reduce, **k: calls.append(f(*a, **k)))
    results = al.alti(model, rows)
    assert len(calls) == 2 * tiny.LAYERS  # with its check
    monkeypatch.setenv("ALTI_LENS_KERNEL", "torch")
    for result, expected in zip(results, al.alti(model, rows), strict=True):
        same_numbers(result, expected)


def test_a_wrong_kernel_gives_way_with_a_warning(monkeypatch):
    monkeypatch.setattr(launch, "kernel", launch.kernel.__wrapped__)
    monkeypatch.setattr(launch, "reduce", lambda work, *_: work.out.add_(1))
    arguments = problem(0, 1, 4, 9, 9, 16, 0)
    with pytest.warns(al.AltiWarning, match="differs from the torch path"):
        raw, _ = proximity(*(u.to(DEVICE) for u in arguments), torch.tensor([9]), "l1", False)
    close(raw.cpu(), dense(*arguments, "l1"), 2e-4)


def test_code_that_does_not_compile_for_these_shapes_gives_way(monkeypatch):
    def picky(work, *rest, usual=launch.reduce, **options):
        if work.W_O.shape[-1] == 24:
            raise RuntimeError("out of shared memory")
        usual(work, *rest, **options)

    monkeypatch.setattr(launch, "kernel", functools.cache(launch.kernel.__wrapped__))
    monkeypatch.setattr(launch, "reduce", picky)
    fits, too_wide = (problem(0, 1, 4, 9, 9, width, 0) for width in (16, 24))
    proximity(*(u.to(DEVICE) for u in fits), torch.tensor([9]), "l1", False)
    with pytest.warns(al.AltiWarning, match="out of shared memory"):
        raw, _ = proximity(*(u.to(DEVICE) for u in too_wide), torch.tensor([9]), "l1", False)
    close(raw.cpu(), dense(*too_wide, "l1"), 2e-4)


@pytest.mark.parametrize(
    ("capability", "dtype", "depth", "product"),
    [(90, "bfloat16", 256, "wgmma.mma_async"), (80, "float32", 512, "mma.sync")],
)
def test_it_compiles_to_tensor_core_code(capability, dtype, depth, product, tmp_path):
    script = Path(tiny.__file__).with_name("gpu_code.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, script, str(capability), dtype, str(depth)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {name for name, *_ in kernels} == {"reduce", "weigh"}
    for name, code, shared_bytes in kernels:
        assert (product in code) == (name == "reduce" or dtype != "float32")  # Exact scores.
        assert shared_bytes <= 99 * 1024  # what a consumer card gives a block
