"""Patterns made on demand are those of eager attention, and are never whole."""

import threading
from unittest import mock

import pytest
import tiny
import torch
import transformers
from tiny import close, same_numbers
from torch.utils._python_dispatch import TorchDispatchMode

import alti_lens as al
from alti_lens.host import attention
from alti_lens.host.adapters import adapt
from alti_lens.host.capture import taps
from alti_lens.host.intercept import lazy
from alti_lens.host.intercept.operators import leaves
from alti_lens.host.linear.held_linear import HeldLinear
from alti_lens.kernels import buffers, patterns, work
from alti_lens.kernels.cpu import dense
from alti_lens.request import memory
from alti_lens.request.request import Request
from alti_lens.text.positions import Padded, Row
from alti_lens.trace import pick

ROWS = [tiny.ids(19), tiny.ids(7, 1)]


@pytest.fixture
def on_demand(monkeypatch):
    """Call it to treat every input as a long one."""

    def switch():
        monkeypatch.setattr(attention, "SMALL", 0)
        monkeypatch.setitem(work.CHUNK, "cpu", 700)
        monkeypatch.setattr(dense, "_FEWEST", 1)

    return switch


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        self.names.append(func.__name__)
        for u in filter(torch.is_tensor, leaves(output)):
            self.largest = max(self.largest, u.untyped_storage().nbytes())
        return output


def explained(model, family, rows=ROWS):
    if family in tiny.TRANSLATORS:
        return al.alti_plus(model, rows, rows[::-1])
    return [*al.alti(model, rows), *al.alti_logit(model, rows, 5, 7, pos=4)]


def from_stored(model, family, rows=ROWS):
    """From the patterns that the model's own eager code makes."""
    with mock.patch.object(attention, "stays_eager", return_value=True):
        return explained(model, family, rows)


def all_same(results, expected, atol=1e-4):
    for result, other in zip(results, expected, strict=True):
        same_numbers(result, other, atol)


@tiny.every(tiny.DECODERS, tiny.ENCODERS, tiny.TRANSLATORS)
def test_eager_attention_is_never_computed(make, family, on_demand, monkeypatch):
    model = make(family)
    expected = from_stored(model, family)
    monkeypatch.setattr(lazy, "computed", None)
    monkeypatch.setattr(attention, "computed", None)
    all_same(explained(model, family), expected)
    on_demand()
    all_same(explained(model, family), expected)


@pytest.mark.parametrize("family", tiny.DECODERS | tiny.ENCODERS | tiny.TRANSLATORS)
def test_sdpa_gives_the_numbers_of_eager_attention(family, on_demand):
    uncapped = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    eager = tiny.hugging_face(family, **uncapped)
    if not eager._supports_sdpa:
        pytest.skip("this family has no sdpa")
    expected = from_stored(eager, family)
    model = tiny.hugging_face(family, attn_implementation="sdpa", **uncapped)
    all_same(explained(model, family), expected)
    on_demand()
    all_same(explained(model, family), expected)
    assert model.config._attn_implementation == "sdpa"


@tiny.every(tiny.DECODERS)
def test_the_gradient_through_bands_of_a_pattern_is_autograds(make, family, on_demand, monkeypatch):
    model = make(family)
    with mock.patch.object(HeldLinear, "freezes_patterns", False):
        expected = al.attribute(model, ROWS, 5, 7, method="frozen-linear")
    on_demand()
    monkeypatch.setitem(patterns._ELEMENTS, "cpu", 700)
    all_same(al.attribute(model, ROWS, 5, 7, method="frozen-linear"), expected)


@pytest.mark.parametrize("kind", ["eager", "sdpa"])
def test_attribute_makes_no_whole_pattern(kind, on_demand, monkeypatch):
    model = tiny.hugging_face("llama", attn_implementation=kind, max_position_embeddings=300)
    on_demand()
    monkeypatch.setitem(patterns._ELEMENTS, "cpu", 2**14)
    monkeypatch.setattr(buffers, "_LARGEST", 0)
    buffers.keep_freed_memory()
    with Operations() as operations:
        al.attribute(model, tiny.ids(300), 5, 7)
    one_head = 4 * 300**2  # The model's own mask has this size.
    assert operations.largest <= one_head


@pytest.mark.parametrize("kind", ["eager", "sdpa"])
def test_what_all_keys_share_costs_no_digits(kind):
    model = tiny.hugging_face("gpt2", attn_implementation=kind)
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.view(3, -1)[:2] *= 1000
    all_same(explained(model, "gpt2"), explained(model.double(), "gpt2"))


@tiny.needs_bridge
@pytest.mark.parametrize("family", ["opt", "gpt2", "llama", "bert"])
def test_a_bridge_with_sdpa(family):
    model = tiny.bridge(family)
    expected = from_stored(model, family)
    model.original_model.config._attn_implementation = "sdpa"
    all_same(explained(model, family), expected)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_flash_attention_is_stood_in_for_and_put_back(family):
    model = tiny.hugging_face(family)
    expected = from_stored(model, family)
    model.config._attn_implementation_internal = "flash_attention_2"
    all_same(explained(model, family), expected)
    assert model.config._attn_implementation == "flash_attention_2"


def test_flash_attention_is_put_back_after_an_error():
    model = tiny.hugging_face("llama")
    model.config._attn_implementation_internal = "flash_attention_2"
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        al.alti_logit(model, ROWS[0])
    assert model.config._attn_implementation == "flash_attention_2"


def with_attention(function):
    transformers.AttentionInterface.register("custom", function)
    model = tiny.hugging_face("llama", num_key_value_heads=4)
    model.config._attn_implementation_internal = "custom"
    return model


def test_an_unusual_step_computes_the_pattern_after_all(on_demand):
    def clipped(module, q, k, v, mask, **_):
        scores = (q @ k.mT).clamp(max=0.5) + torch.full([q.shape[2]] * 2, -torch.inf).triu(1)
        pattern = scores.softmax(-1)
        pattern[:, 0] *= 0.5
        return (pattern @ v).transpose(1, 2), None

    model = with_attention(clipped)
    expected = from_stored(model, "llama", ROWS[:1])
    on_demand()
    results = explained(model, "llama", ROWS[:1])
    all_same(results, expected)
    logits = tiny.logits(model, ROWS[0])[4]
    close(tiny.total(results[1]), logits[5] - logits[7], 1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q, k, v: (q @ k.mT).relu() @ v, "no layers of softmax"),
        (
            lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v) ** 3,
            "one linear",
        ),
    ],
)
def test_other_attention_is_refused(function, message, on_demand):
    model = with_attention(lambda _, q, k, v, *a, **b: (function(q, k, v).transpose(1, 2), None))
    for _ in range(2):
        with pytest.raises(al.AltiError, match=message):
            al.alti(model, ROWS[0])
        on_demand()


@tiny.on_each_host
def test_a_hook_gets_the_real_pattern_inside_and_outside_the_call(make, on_demand):
    model, seen = make("llama"), []
    on_demand()
    model.add_hook("blocks.1.attn.hook_pattern", lambda pattern, hook: seen.append(pattern))
    al.alti_logit(model, ROWS[0])
    tiny.logits(model, ROWS[0])
    assert [type(pattern) for pattern in seen] == [torch.Tensor] * 2
    close(*seen)


def test_a_pattern_that_a_hook_keeps_has_its_values(on_demand):
    model, seen = tiny.hugging_face("llama"), []
    model.model.layers[1].self_attn.register_forward_hook(lambda m, a, out: seen.append(out[1]))
    tiny.logits(model, ROWS[0])
    on_demand()
    al.alti_logit(model, ROWS[0])
    close(seen[1].clone(), seen[0])


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_no_tensor_is_as_large_as_a_pattern(kind, monkeypatch):
    monkeypatch.setattr(buffers, "_kept", threading.local())  # Not what other tests left.
    size = {"max_position_embeddings": 1024, "num_attention_heads": 8}
    model = tiny.hugging_face("llama", attn_implementation=kind, **size)
    with Operations() as seen:
        al.alti_logit(model, tiny.ids(1024))
        model_inputs = {"decoder": Padded.of([Row(tiny.ids(1024).tolist())])}
        Request(adapt(model)).capture(model_inputs, lambda _: None, skipped=1)
    assert seen.largest <= 4 * 8 * 1024**2 / 3


@tiny.every(tiny.DECODERS)
def test_skipped_blocks_leave_the_later_steps_as_they_are(make, family):
    call, whole, later = Request(adapt(make(family))), [], []
    model_inputs = {"decoder": Padded.of([Row(ROWS[0].tolist())])}
    call.capture(model_inputs, whole.append)
    call.capture(model_inputs, later.append, skipped=1)
    for step, expected in zip(later, [step for step in whole if step.layer], strict=True):
        close(step.output, expected.output, 1e-4)


def test_the_pass_never_waits_for_the_device():
    counts = []
    for layers in (2, 5):
        model = tiny.hugging_face("llama", attn_implementation="sdpa", num_hidden_layers=layers)
        al.load(model)  # Discovery waits, once.
        with Operations() as seen:
            al.alti_logit(model, ROWS, 5)
        counts.append(
            sum(name.startswith(("_local_scalar", "equal", "nonzero")) for name in seen.names)
        )
    assert counts[0] == counts[1]


def test_a_long_input_holds_no_matrices(on_demand, monkeypatch):
    from alti_lens.equations import chain

    model = tiny.hugging_face("llama", max_position_embeddings=200)
    tokens, held = tiny.ids(200), []

    def both():
        return al.alti_logit(model, tokens, 5), al.alti_plus(model, tokens[:190], tokens[190:])

    def route(self, *arguments, inner=chain.Chain.route):
        held.append(sum(link.weights is not None for link in self.links["decoder"]))
        return inner(self, *arguments)

    expected = both()
    on_demand()
    monkeypatch.setattr(chain.Chain, "route", route)
    all_same(both(), expected)
    monkeypatch.setattr(memory, "is_ample", lambda *_: False)
    all_same(both(), expected)
    assert held == [0, 0, 0, 1]


@pytest.mark.parametrize("long", [False, True])
def test_bfloat16_is_near_float32(long, on_demand):
    model = tiny.hugging_face("llama", attn_implementation="sdpa").bfloat16()
    if long:
        on_demand()
    mix = al.alti(model, ROWS[0])
    close(mix.layers, al.alti(model.float(), ROWS[0]).layers, 0.06)


def test_a_plain_decoder_gets_the_bos_that_its_tokenizer_gives(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder("gpt2"))
    assert al.alti(model, "The keys").str_tokens == ["The", " keys"]
    model.tokenizer = transformers.AutoTokenizer.from_pretrained(folder("gpt2"), add_bos_token=True)
    assert al.alti(model, "The keys").token_ids == model.tokenizer("The keys").input_ids


@tiny.needs_bridge
@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen2", "opt"])
def test_the_invariant_form_is_the_same_without_a_bridge(family):
    models = tiny.hugging_face(family), tiny.bridge(family)
    same_numbers(*(al.alti_logit(model, ROWS[0], 5, invariant=True) for model in models))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "mixtral", "falcon", "bert"])
def test_the_last_mlp_runs_only_where_it_is_read(family, monkeypatch):
    model, rows, thinned = tiny.hugging_face(family), [tiny.ids(19), tiny.ids(7, 1)], []
    monkeypatch.setattr(taps, "pick", lambda *given: thinned.append(given) or pick(*given))
    whys = al.alti_logit(model, rows, 5, pos=4)
    assert len(thinned) == 1
    for why, row in zip(whys, rows, strict=True):
        close(tiny.total(why), tiny.logits(model, row)[4, 5], 1e-4)


def test_a_last_mlp_that_mixes_tokens_is_refused():
    class Mixing(torch.nn.Module):
        def forward(self, u):
            return u.cumsum(1)

    model = tiny.hugging_face("llama")
    model.model.layers[-1].mlp.act_fn = Mixing()
    with pytest.raises(al.AltiError, match="layer 2, tokens also mix"):
        al.alti_logit(model, ROWS[0], 5)


def test_fused_attention_gets_unbroken_rows_of_a_permuted_bias():
    """Torch 2.6 reads a mask's last axis as if its stride were 1."""
    name = "_scaled_dot_product_flash_attention_for_cpu"
    with mock.patch.object(torch, name, wraps=getattr(torch, name)) as fused:
        al.alti_plus(tiny.hugging_face("t5"), tiny.ids(7), tiny.ids(5))
    masks = [call.kwargs["attn_mask"] for call in fused.call_args_list]
    assert {mask.stride(-1) for mask in masks if mask is not None} == {1}
