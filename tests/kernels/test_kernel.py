"""The fused kernel, the torch path and the dense equation are one function."""

import functools
import math
import platform
from contextlib import contextmanager

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reductions import dense, problem, proximity
from tiny import close, same_numbers

import alti_lens as al
from alti_lens.equations.contributions import contributions
from alti_lens.kernels import cpu as cpu_kernels
from alti_lens.kernels import owners, reduction, reference, work
from alti_lens.kernels.buffers import scratch
from alti_lens.kernels.cpu import compiler, sparse
from alti_lens.kernels.cpu import dense as dense_kernel
from alti_lens.kernels.patterns import ComputedPattern
from alti_lens.trace import Attention, AttentionStep, StoredPattern, pick

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"no {name} device"))
    for name, present in (
        ("cuda", torch.cuda.is_available()),
        ("mps", torch.backends.mps.is_available()),
    )
]


@functools.cache
def with_avx2(*kind):
    return dense_kernel.Kernel(*kind, cpu="haswell")


WAYS = st.sampled_from(["fused", "fused without OpenMP", "fused with AVX2", "torch"])
BUDGETS = st.sampled_from([200, 3000, 2**21])


@contextmanager
def computing(way, threads, budget):
    """With small chunks and jobs, and with NaN in every buffer that is handed out."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ALTI_LENS_KERNEL", way.split()[0])
        patch.setattr(torch, "get_num_threads", lambda: threads)
        patch.setitem(work.CHUNK, "cpu", budget)
        patch.setitem(reference._TILE, "cpu", budget)
        patch.setattr(dense_kernel, "_FEWEST", 1)
        patch.setattr(dense_kernel, "_SENT", budget)
        for module in (dense_kernel, sparse, reduction):
            patch.setattr(module, "scratch", lambda *given: scratch(*given).fill_(torch.nan))
        if "without" in way:
            patch.setattr(compiler, "_openmp", lambda: None)
        if "AVX2" in way and platform.machine() == "x86_64":
            patch.setattr(cpu_kernels, "kernel", with_avx2)
        yield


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
    budget=BUDGETS,
    way=WAYS,
)
@pytest.mark.parametrize("threads", [1, 3])
def test_every_path_equals_the_dense_equation(threads, sizes, measure, budget, way):
    arguments = problem(*sizes)
    lengths, causal = torch.full((sizes[1],), sizes[3]), sizes[6] > 0 and sizes[3] >= sizes[4]
    with computing(way, threads, budget):
        raw, _ = proximity(*arguments, lengths, measure, False, causal)
    close(raw, dense(*arguments, measure), 2e-4 + 2e-6 * sizes[5])


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 75), min_size=1, max_size=5),
    groups=st.sampled_from([1, 2, 4]),
    depth=st.sampled_from([3, 16, 80, 272]),
    width=st.sampled_from([16, 45, 144]),
    mask=st.sampled_from(["none", "causal", "causal, but not known to be"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    setting=st.tuples(WAYS, st.sampled_from([1, 2, 7]), BUDGETS),
)
def test_queries_keys_and_weights_in_any_layout(
    lengths, groups, depth, width, mask, flags, setting
):
    (batch, n), (has_sinks, is_transposed, is_half) = (len(lengths), max(lengths)), flags
    torch.manual_seed(n)
    fused = torch.randn(batch, n, 4 + 2 * groups, depth)
    q, k, value = fused.split([4, groups, groups], 2)
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    W_O = (torch.randn(4, depth, width) / depth**0.5).bfloat16()
    W_O = W_O.permute(2, 0, 1).contiguous().permute(1, 2, 0) if is_transposed else W_O
    W_O = W_O if is_half and setting[0] != "torch" else W_O.float()
    whole, scale = torch.randn(batch, n, width), torch.rand(batch, n, 1) + 0.5
    sinks, sharp = torch.randn(1, 4, 1, 1), 4 / depth**0.5

    scores = sharp * q.double() @ k.double().repeat_interleave(4 // groups, 1).mT
    weights = scores.exp() if mask == "none" else scores.exp().tril()
    weights /= weights.sum(-1, keepdim=True) + has_sinks * sinks.exp()
    values = value.repeat_interleave(4 // groups, 2)
    expected = dense(weights, values, W_O, whole, scale, "l1")
    own = torch.einsum("bhii,bihe,hed->bid", weights.float(), values, W_O.float()) * scale

    pattern = ComputedPattern(
        q, k, sharp, causal=mask != "none", sinks=sinks if has_sinks else None
    )
    terms = pattern, value, W_O, whole, scale, torch.tensor(lengths), "l1", True, mask == "causal"
    with computing(*setting):
        raw, made = reduction.proximity(*terms)
    assert raw.isfinite().all()
    close(made, own, 2e-4)
    for row, length in enumerate(lengths):
        close(raw[row, :length], expected[row, :length], 2e-4 + 2e-5 * width)
    columns = torch.randint(n, (batch, 3))
    close(pattern.at(columns), pick(weights.transpose(1, 2), columns), 2e-5)


@contextmanager
def sparsely(band=2048, cached=2**17):
    """Short inputs too get the long ones' kernel, and no other."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_SEEN": 16, "_BAND": band, "_SENT": cached}.items():
            patch.setattr(sparse, name, value)
        patch.delattr(dense_kernel.Kernel, "_run")
        yield


@settings(max_examples=80)
@given(
    lengths=st.lists(st.integers(1, 90), min_size=2, max_size=3),
    sources=st.integers(32, 90),
    groups=st.sampled_from([1, 2, 4]),
    depths=st.sampled_from([(16, 16), (48, 32), (16, 80)]),
    width=st.sampled_from([64, 192]),
    kind=st.sampled_from(["causal", "both ways", "cross"]),
    # From where every coordinate is under its bound, to where hardly any is.
    size=st.sampled_from([0, 0.1, 3, 1000]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    setting=st.tuples(st.sampled_from(["fused", "fused with AVX2"]), st.sampled_from([1, 2])),
    room=st.tuples(st.sampled_from([5, 40, 2048]), st.sampled_from([1, 2**13, 2**17])),
)
def test_skipping_coordinates_under_a_bound_is_exact(
    lengths, sources, groups, depths, width, kind, size, flags, setting, room
):
    batch, dests = len(lengths), max(32, *lengths)
    sources, (has_sinks, is_transposed, is_half) = sources if kind == "cross" else dests, flags
    torch.manual_seed(dests + sources)
    q = torch.randn(batch, dests, 4, depths[0]).transpose(1, 2)
    k, value = torch.randn(batch, sources, groups, sum(depths)).split(depths, -1)
    value = value * torch.randn(batch, sources, 1, 1).exp()
    W_O = (torch.randn(4, depths[1], width) / 10).bfloat16().float()
    W_O = W_O.permute(2, 0, 1).contiguous().permute(1, 2, 0) if is_transposed else W_O
    whole, scale = size * torch.randn(batch, dests, width), torch.randn(batch, dests, 1).exp()
    sinks, sharp = torch.randn(1, 4, 1, 1) if has_sinks else None, 2 / depths[0] ** 0.5

    keys, values = (u.repeat_interleave(4 // groups, 2) for u in (k, value))
    weights = (sharp * q.double() @ keys.double().permute(0, 2, 3, 1)).exp()
    weights = weights.tril() if kind == "causal" else weights
    weights /= weights.sum(-1, keepdim=True) + (sinks.exp() if has_sinks else 0)
    parts = torch.einsum("bhij,bjhe,hed->bijd", weights, values.double(), W_O.double())
    parts, y = parts * scale[..., None], whole.double()[:, :, None]
    expected = (y.abs() - (y - parts).abs()).sum(-1)

    pattern = ComputedPattern(q, k.transpose(1, 2), sharp, causal=kind == "causal", sinks=sinks)
    terms = pattern, value, W_O.bfloat16() if is_half else W_O, whole, scale, torch.tensor(lengths)
    with computing(*setting, 2**21), sparsely(*room), torch.no_grad():
        raw, own = reduction.proximity(*terms, "l1", kind != "cross", kind == "causal")
    assert raw.isfinite().all()
    error = (raw - expected).abs() / (parts.abs().sum(-1) + 1e-6)
    assert all(error[row, :length].max() < 3e-5 for row, length in enumerate(lengths))
    if kind != "cross":
        torch.testing.assert_close(own, parts.diagonal(0, 1, 2).mT.float(), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "bart"])
def test_a_model_gives_the_same_numbers_with_coordinates_skipped(family, monkeypatch):
    width = "d_model" if family == "bart" else "hidden_size"
    model = tiny.hugging_face(family, attn_implementation="sdpa", **{width: 64}, head_dim=16)
    rows = [tiny.ids(45), tiny.ids(45, 1)]

    def explained():
        return al.alti_plus(model, rows, rows) if family == "bart" else al.alti(model, rows)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with sparsely():
        results = explained()
    monkeypatch.setenv("ALTI_LENS_KERNEL", "torch")
    for result, expected in zip(results, explained(), strict=True):
        same_numbers(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("knows_totals", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_the_same_columns_serve_patterns_of_any_length(causal, knows_totals, dtype):
    columns = torch.tensor([[4, 0, 4], [1, 2, 3]])
    for n in (5, 9):
        q, k = torch.randn(2, 4, n, 8).to(dtype), torch.randn(2, 2, n, 8).to(dtype)
        scores = 0.7 * q.float() @ k.float().repeat_interleave(2, 1).mT
        scores += torch.full((n, n), -torch.inf).triu(1) if causal else 0
        totals = scores.logsumexp(-1) if knows_totals else None
        rows = ComputedPattern(q, k, 0.7, causal=causal, known_totals=totals).at(columns)
        for row, chosen in enumerate(columns):
            close(rows[row], scores[row, :, chosen].softmax(-1).transpose(0, 1))


@given(
    n=st.integers(1, 300), groups=st.sampled_from([1, 2, 4]), flags=st.tuples(*[st.booleans()] * 3)
)
def test_a_patterns_diagonal(n, groups, flags):
    causal, is_biased, has_sinks = flags
    torch.manual_seed(n)
    q, k = torch.randn(2, 4, n, 8), torch.randn(2, groups, n, 8)
    bias, sinks = torch.randn(1, 4, n, n), torch.randn(1, 4, 1, 1)
    weights = (0.5 * q @ k.repeat_interleave(4 // groups, 1).mT + is_biased * bias).exp()
    weights = weights.tril() if causal else weights
    weights /= weights.sum(-1, keepdim=True) + has_sinks * sinks.exp()
    more = {"biases": ((bias, 1.0),) * is_biased, "sinks": sinks if has_sinks else None}
    close(ComputedPattern(q, k, 0.5, causal=causal, **more).diagonal(), weights.diagonal(0, 2, 3))


def test_weights_keep_their_digits_down_to_where_they_count_as_zero():
    """One source, whose weight is its score's power: 0, -0.37, ... bits."""
    bits = -0.37 * torch.arange(400.0)
    q, k = torch.zeros(1, 1, 400, 16), torch.zeros(1, 1, 1, 16)
    q[..., 0], k[..., 0] = bits, 1
    pattern = ComputedPattern(q, k, math.log(2), known_totals=torch.zeros(1, 1, 400))
    ones = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1), torch.ones(1, 400, 1)
    raw, _ = reduction.proximity(pattern, *ones, None, torch.tensor([400]), "l1", False)
    expected = bits.double().exp2() * (bits >= -80)
    torch.testing.assert_close(raw.flatten().double(), expected, rtol=3e-7, atol=0)


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.integers(0, 40), st.integers(1, 70), st.integers(0, 30)),
    groups=st.sampled_from([1, 2, 4]),
    depths=st.sampled_from([(16, 16), (48, 32), (16, 256), (8, 16), (16, 272)]),
    window=st.sampled_from([None, 1, 9]),
    extra=st.sampled_from(["nothing", "sinks", "bias", "cap", "a mask by head"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    setting=st.tuples(WAYS, st.sampled_from([1, 3]), BUDGETS),
)
def test_sums_by_owner_are_those_of_the_whole_pattern(
    sizes, groups, depths, window, extra, dtype, setting
):
    (before, queries, unowned), n = sizes, sum(sizes[:2])
    torch.manual_seed(n)
    q, k = (torch.randn(1, n, count, depths[0]).to(dtype).transpose(1, 2) for count in (4, groups))
    value = torch.randn(1, n, groups, depths[1]).to(dtype)
    reads = torch.randn(1, queries, 4, depths[1]) / depths[1] ** 0.5
    owned = torch.randint(5, (max(1, n - unowned),))
    near = torch.ones(1, 1, n, n, dtype=torch.bool).triu(-(window or n))
    by_head = (torch.rand(1, 4, n, n) < 0.7) | torch.eye(n, dtype=torch.bool)
    sinks, bias = torch.randn(1, 4, 1, 1), torch.randn(1, 4, n, n)

    scores = 0.3 * q.double() @ k.double().repeat_interleave(4 // groups, 1).mT
    weights = (2 * scores.tanh() if extra == "cap" else scores + (extra == "bias") * bias).exp()
    weights = weights.tril() * near * (by_head if extra == "a mask by head" else 1)
    weights /= weights.sum(-1, keepdim=True) + (extra == "sinks") * sinks.exp()
    weights = weights[0, :, before:].float()
    values = value[0].float().repeat_interleave(4 // groups, 1)
    edges = weights * torch.einsum("ihe,jhe->hij", reads[0], values)
    expected = torch.stack([weights, edges])[..., : len(owned)] @ torch.eye(5)[owned]

    pattern = ComputedPattern(
        *(q, k, 0.3, 2.0 if extra == "cap" else None),
        biases=((bias, 1.0),) * (extra == "bias"),
        allowed=(near,) * bool(window) + (by_head,) * (extra == "a mask by head"),
        causal=True,
        sinks=sinks if extra == "sinks" else None,
    ).rows(torch.arange(before, n)[None])
    attention = Attention(pattern=pattern, value=value, W_O=torch.empty(4, depths[1], 0))
    with computing(*setting):
        sums = torch.full((2, 4, 5, queries), torch.nan)
        for band, part in owners.sums_by_group(attention.pattern, attention.sent, reads, owned, 5):
            sums[..., band] = part
    close(sums, expected.mT, 2e-5)


def test_the_fused_kernel_is_the_default_and_is_compiled_once():
    assert cpu_kernels.kernel(4, False, False) is not None
    assert cpu_kernels.kernel(4, False, False) is cpu_kernels.kernel(4, False, False)


def test_without_the_fused_kernel_the_torch_path_takes_over(monkeypatch):
    model = tiny.hugging_face("bert")
    expected = al.alti(model, tiny.ids(9))

    def broken(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(dense_kernel, "Compiled", broken)
    monkeypatch.setattr(cpu_kernels, "kernel", cpu_kernels.kernel.__wrapped__)
    with pytest.warns(al.AltiWarning, match="no executable memory"):
        same_numbers(al.alti(model, tiny.ids(9)), expected)


def test_without_the_long_inputs_kernel_the_dense_one_takes_over(monkeypatch):
    model = tiny.hugging_face("llama", attn_implementation="sdpa", hidden_size=64, head_dim=16)
    expected = al.alti(model, tiny.ids(45))

    def broken(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(sparse, "_SEEN", 16)
    monkeypatch.setattr(sparse, "Compiled", broken)
    monkeypatch.setattr(cpu_kernels, "kernel", functools.cache(cpu_kernels.kernel.__wrapped__))
    with pytest.warns(al.AltiWarning, match="no executable memory"):
        same_numbers(al.alti(model, tiny.ids(45)), expected)


def test_a_small_part_of_a_large_whole_keeps_its_digits():
    pattern, value, W_O, whole, scale = problem(0, 1, 4, 6, 6, 64, 0)
    arguments = pattern * 1e-4, value, W_O, whole * 1e4, scale
    raw, _ = proximity(*arguments, torch.tensor([6]), "l1", False)
    close(raw, dense(*arguments, "l1"), 1e-8)


@pytest.mark.parametrize("cross", [False, True])
def test_a_row_with_no_parts_keeps_its_own_token(cross):
    pattern, value, W_O, whole, _ = problem(0, 1, 4, 3, 3, 16, 0)
    step = AttentionStep(
        stack="decoder",
        layer=0,
        residual=0 * whole,
        output=whole,
        attention=Attention(pattern=StoredPattern(0 * pattern), value=value, W_O=W_O, cross=cross),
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
