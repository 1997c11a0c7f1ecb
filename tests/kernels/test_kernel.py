"""The fused kernel, the torch path and the dense equation are one function."""

import functools
import platform

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from reductions import dense, problem, proximity
from tiny import close, same_numbers

import alti_lens as al
from alti_lens.kernels import llvm, llvm_kernel, tile, tiled
from alti_lens.methods.contributions import contributions
from alti_lens.trace import Attention, Step, StoredPattern

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in (
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    )
]


@functools.cache
def with_avx2(*kind):
    return llvm_kernel.Kernel(*kind, cpu="haswell")


@given(
    sizes=st.tuples(
        st.integers(0, 99),
        st.integers(1, 3),
        st.sampled_from([1, 4, 5]),
        st.integers(1, 45),
        st.integers(1, 45),
        st.sampled_from([1, 16, 37, 530]),
        st.sampled_from([0, 3, 99]),
    ),
    measure=st.sampled_from(["l1", "l2_norm"]),
    budget=st.sampled_from([200, 3000, 2**21]),
    way=st.sampled_from(["fused", "fused without OpenMP", "fused with AVX2", "torch"]),
)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_path_equals_the_dense_equation(threads, sizes, measure, budget, way):
    arguments = problem(*sizes)
    lengths, causal = torch.full((sizes[1],), sizes[3]), sizes[6] > 0 and sizes[3] >= sizes[4]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALTI_LENS_KERNEL", way.split()[0])
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setitem(tile.CHUNK, "cpu", budget)
        patch.setitem(tiled._TILE, "cpu", budget)
        if "without" in way:
            patch.setattr(llvm, "_openmp", lambda: None)
        if "AVX2" in way and platform.machine() == "x86_64":
            patch.setattr(llvm, "kernel", with_avx2)
        raw, _ = proximity(*arguments, lengths, measure, False, causal)
    close(raw, dense(*arguments, measure), 2e-4 + 2e-6 * sizes[5])


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([0, 5, 99]))
def test_the_fused_kernel_equals_the_torch_path(seed, size, window):
    both = []
    for way in ("fused", "torch"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ALTI_LENS_KERNEL", way)
            patch.setitem(tile.CHUNK, "cpu", 3000)
            arguments = *problem(seed, 2, 4, size, size, 45, window), torch.tensor([size, size])
            both.append(proximity(*arguments, "l1", True, causal=window > 0))
    for a, b in zip(*both, strict=True):
        close(a, b, 1e-4)


@given(
    tokens=st.integers(1, 11),
    share=st.sampled_from([1, 2, 4]),
    depth=st.sampled_from([3, 16, 80, 256, 272]),
    width=st.sampled_from([16, 48, 144]),
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("make", [llvm.kernel, with_avx2][: 1 + (platform.machine() == "x86_64")])
def test_the_projection_is_a_product_or_declines(make, transposed, tokens, share, depth, width):
    value, W_O = (
        torch.randn(tokens, 4 // share, 2 * depth)[..., depth:],
        torch.randn(4, depth, width),
    )
    W_O = W_O.permute(2, 0, 1).contiguous().permute(1, 2, 0) if transposed else W_O
    room = torch.zeros(4, tokens + 1, width + 16)
    took = make(4, False).project(value, W_O, room[:, :tokens, :width])
    assert took == (depth <= 256 and not (transposed and depth == 3))
    expected = took * value.repeat_interleave(share, 1).transpose(0, 1) @ W_O
    close(room, torch.nn.functional.pad(expected, (0, 16, 0, 1)), 2e-4)


def test_the_fused_kernel_is_the_default_and_is_compiled_once():
    assert llvm.kernel(4, False, False) is not None
    assert llvm.kernel(4, False, False) is llvm.kernel(4, False, False)


def test_without_the_fused_kernel_the_torch_path_takes_over(monkeypatch):
    model = tiny.hugging_face("bert")
    expected = al.alti(model, tiny.ids(9))

    def broken(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(llvm_kernel, "Compiled", broken)
    monkeypatch.setattr(llvm, "kernel", llvm.kernel.__wrapped__)
    with pytest.warns(al.AltiWarning, match="no executable memory"):
        same_numbers(al.alti(model, tiny.ids(9)), expected)


def test_a_small_part_of_a_large_whole_keeps_its_digits():
    pattern, value, W_O, whole, scale = problem(0, 1, 4, 6, 6, 64, 0)
    arguments = pattern * 1e-4, value, W_O, whole * 1e4, scale
    raw, _ = proximity(*arguments, torch.tensor([6]), "l1", False)
    close(raw, dense(*arguments, "l1"), 1e-8)


@pytest.mark.parametrize("cross", [False, True])
def test_a_row_with_no_parts_keeps_its_own_token(cross):
    pattern, value, W_O, whole, _ = problem(0, 1, 4, 3, 3, 16, 0)
    step = Step(
        "decoder",
        0,
        0 * whole,
        whole,
        Attention(StoredPattern(0 * pattern), value, W_O, cross=cross),
    )
    expected = torch.tensor([[0.0, 0, 0, 1]] * 3) if cross else torch.eye(3)
    close(contributions(step, torch.tensor([3]), "l1")[0], expected)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-4), (torch.float16, 0.03)])
def test_a_gpu_gives_the_cpu_result(device, dtype, atol):
    rows = [tiny.ids(30), tiny.ids(9)]
    for make, family in [(tiny.HOSTS[0], "llama"), (tiny.hugging_face, "bert")]:
        model = make(family).to(dtype).to(device)
        for explain in (al.alti, lambda m, rows: al.alti_logit(m, rows, 5, pos=3)):
            for a, b in zip(explain(model, rows), explain(make(family), rows), strict=True):
                same_numbers(a, b, atol)
    out = al.alti_plus(tiny.hugging_face("bart").to(dtype).to(device), *rows)
    same_numbers(out, al.alti_plus(tiny.hugging_face("bart"), *rows), atol)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_layers_spread_over_devices():
    from accelerate import dispatch_model

    model, tokens = tiny.hugging_face("bert_classifier"), tiny.ids(12)
    expected = al.alti_logit(model, tokens, 1)
    places = {"bert.embeddings": 0, "bert.pooler": 1, "classifier": 1, "dropout": 1}
    places |= {f"bert.encoder.layer.{k}": min(k, 1) for k in range(tiny.LAYERS)}
    same_numbers(al.alti_logit(dispatch_model(model, places), tokens, 1), expected, 1e-4)
