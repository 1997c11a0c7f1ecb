"""A model on a GPU gives the numbers that it gives on a CPU.

Without a GPU, tensors deny being on the CPU, so that at least our code for other devices runs.
"""

import copy
import warnings

import architectures
import pandas
import pytest
import tiny
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from tiny import close, same_numbers

import alti_lens as al
from alti_lens.host import attention
from alti_lens.kernels import work
from alti_lens.methods import registry

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformer_lens")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"
ROWS = [tiny.ids(19), tiny.ids(7, 1)]
LONG = [tiny.ids(n, k) for k, n in enumerate((700, 333) if torch.cuda.is_available() else (90, 43))]
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "max_position_embeddings": 700}


@pytest.fixture
def on_gpu(monkeypatch):
    """Call it after the CPU's results are made."""

    def move(model):
        if torch.cuda.is_available():
            return model.to(GPU)
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        return model

    return move


def explained(model, rows=ROWS):
    if getattr(getattr(model, "original_model", model).config, "is_encoder_decoder", False):
        return al.alti_plus(model, rows, rows[::-1])
    return [*al.alti(model, rows), *al.alti_logit(model, rows, 5, 7, pos=4)]


def all_same(results, expected, atol=2e-4):
    """It also holds the results to the CPU."""
    for result, other in zip(results, expected, strict=True):
        same_numbers(result, other, atol)


def wide(family="llama", **options):
    """With weights of the usual size, since `tiny`'s would make every pattern one-hot here."""
    model = tiny.hugging_face(family, **WIDE | options)
    for weight in model.parameters():
        weight.data *= 0.25 if weight.ndim > 1 else 1
    return model


@pytest.mark.parametrize(
    "make", [tiny.hugging_face, pytest.param(tiny.bridge, marks=tiny.needs_bridge)]
)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_each_host(make, family, on_gpu):
    model = make(family)
    all_same(explained(model), explained(on_gpu(model)))


@pytest.mark.parametrize("kind", ["eager", "sdpa"])
@pytest.mark.parametrize("family", tiny.DECODERS | tiny.ENCODERS | tiny.TRANSLATORS)
def test_patterns_on_demand(family, kind, monkeypatch, on_gpu):
    uncapped = {"attn_logit_softcapping": None} if (family, kind) == ("gemma2", "sdpa") else {}
    eager = tiny.hugging_face(family, **uncapped)
    if kind == "sdpa" and not eager._supports_sdpa:
        pytest.skip("this family has no sdpa")
    expected = explained(eager)
    monkeypatch.setattr(attention, "SMALL", 0)
    monkeypatch.setitem(work.CHUNK, "other", 1000)
    model = tiny.hugging_face(family, attn_implementation=kind, **uncapped)
    all_same(explained(on_gpu(model)), expected)


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2", "lfm2", "deepseek_v3", "gemma4_text"])
def test_discovered_families(name, on_gpu):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    model = architectures.build("decoder", name)
    all_same(explained(model), explained(on_gpu(model)), 2e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "bert"])
@pytest.mark.parametrize("kind", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_long_inputs_in_each_dtype(family, kind, dtype, monkeypatch, on_gpu):
    monkeypatch.setitem(work.CHUNK, "other", 2**20)
    model = wide(family, attn_implementation=kind).to(dtype)
    exact = copy.deepcopy(model).float()
    allowed = max(1e-4, 10 * torch.finfo(dtype).eps)
    mixes, whole = al.alti(exact, LONG), al.alti_logit(exact, LONG[0], 5, 7, pos=-11).by_layer
    for mix, expected in zip(al.alti(on_gpu(model), LONG), mixes, strict=True):
        assert (mix.layers - expected.layers).abs().sum(-1).mean() < allowed
        assert family == "bert" or not mix.layers.triu(1).any()
        assert family != "mistral" or not mix.layers.tril(-4).any()
    why = al.alti_logit(model, LONG[0], 5, 7, pos=-11)
    assert (why.by_layer - whole).norm() < allowed * whole.norm()


@pytest.mark.parametrize(
    "method",
    registry.methods("tokens"),
)
def test_each_method(method, on_gpu):
    model = tiny.hugging_face("llama", attn_implementation="sdpa")
    expected = al.attribute(model, ROWS, 5, 7, method=method)
    all_same(al.attribute(on_gpu(model), ROWS, 5, 7, method=method), expected, 1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: al.routes(model, ROWS),
        lambda model: [al.compare(model, ROWS[0], tiny.ids(19, 2), 5, 7)],
        lambda model: al.alti_plus(model, ROWS, max_new_tokens=4),
        lambda model: al.alti(model, ROWS, keep="rollout", measure="l2_norm", invariant=True),
        lambda model: al.alti_logit(model, ROWS[0], target=[5, 6, 7], metric="logprob"),
        lambda model: al.alti_logit(
            model, ROWS, direction=torch.ones(32), at="blocks.1.hook_resid_post"
        ),
    ],
)
def test_each_verb(call, on_gpu):
    model = tiny.hugging_face("llama", attn_implementation="sdpa")
    all_same(call(model), call(on_gpu(model)))


@pytest.mark.parametrize("method", ["removal", "removal-direct", "attnlrp"])
def test_citations(method, folder, on_gpu):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder("llama"))
    asked = "Ann is tall. Bob is short. Cy is here.", " Bob is short."
    expected = al.cite(model, *asked, method=method)
    all_same([al.cite(on_gpu(model), *asked, method=method)], [expected], 1e-3)


@needs_gpu
def test_a_run(folder, tmp_path):
    pandas.DataFrame({"text": ["The keys", "A key to the cabinet"]}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    tables = []
    for k, device in enumerate(("cpu", GPU)):
        al.run(al.load(folder("gpt2"), device=device), tmp_path / "rows.csv", tmp_path / str(k))
        tables.append(pandas.read_parquet(tmp_path / str(k)))
    for made, expected in zip(*(table.scores for table in tables), strict=True):
        close(torch.tensor(made).float(), torch.tensor(expected), 2e-4)


@pytest.mark.parametrize(
    "edit", [lambda u: u + 1, lambda u: u - u.mean(-1, keepdim=True), lambda u: u.flip(-1).relu()]
)
def test_edits(edit, on_gpu):
    model = tiny.hugging_face("llama", attn_implementation="sdpa")
    model.model.layers[0].register_forward_hook(lambda _, __, out: edit(out))
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, u: edit(u[0]))
    all_same(explained(model), explained(on_gpu(model)))


@needs_gpu
def test_layers_on_two_devices():
    model = wide(attn_implementation="sdpa", num_hidden_layers=4)

    def results():
        return *explained(model, LONG), al.alti_plus(model, LONG[0][:690], LONG[0][690:])

    expected, inner = results(), model.model
    parts = inner.embed_tokens, inner.rotary_emb, *inner.layers, inner.norm, model.lm_head
    for part, device in zip(parts, [GPU] * 3 + ["cpu", GPU] + ["cpu"] * 3, strict=True):
        add_hook_to_module(part.to(device), AlignDevicesHook(device))  # as a device map does
    all_same(results(), expected)


@pytest.mark.parametrize("mode", ["autocast", "tf32", "inference", "default device"])
@needs_gpu
def test_torchs_modes(mode, request):
    model = wide(attn_implementation="sdpa")
    expected = explained(model, LONG)
    if mode == "tf32":
        torch.set_float32_matmul_precision("high")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    contexts = {
        "autocast": torch.autocast(GPU, torch.bfloat16),
        "default device": torch.device(GPU),
    }
    model.to(GPU)
    with contexts.get(mode, torch.inference_mode(mode == "inference")):
        results = explained(model, LONG)
    all_same(results, expected, {"autocast": 0.1, "tf32": 0.01}.get(mode, 2e-4))


@pytest.mark.parametrize("kind", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "bert"])
@needs_gpu
def test_no_layer_waits_for_the_device(family, kind):
    counts = []
    for layers in (2, 2, 5):  # The first call also checks the kernel.
        model = wide(family, attn_implementation=kind, num_hidden_layers=layers).to(GPU)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                explained(model, LONG)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchronizing" in str(warning.message) for warning in seen))
    assert 0 < counts[1] == counts[2]
