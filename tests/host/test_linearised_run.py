"""The one source of gradients: its rules on every family, its check, and its places."""

import gc
import weakref

import pytest
import tiny
import torch
from tiny import close

import alti_lens as al
from alti_lens.host.intercept.hooks import intercept
from alti_lens.host.linear.rules import Rules
from alti_lens.kernels import nonzero

TOKENS = tiny.ids(7).tolist()
PAIR = TOKENS, [TOKENS[0], 9, 10, *TOKENS[3:]], 5, 6


class Opaque(torch.autograd.Function):
    """Any function as one operation, with its true gradient."""

    @staticmethod
    def forward(context, function, x):
        context.function, context.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(context, gradient):
        return None, torch.autograd.functional.vjp(context.function, context.x, gradient)[1]


def fused(model, suffix):
    """Hide the steps of each module whose name has this end."""
    for name, module in model.named_modules():
        if name.endswith(suffix):
            module.forward = lambda x, own=module.forward: Opaque.apply(own, x)
    return model


@tiny.every(tiny.DECODERS, tiny.TRANSLATORS)
def test_attnlrp_passes_its_check_on_every_family(make, family):
    found = al.attribute(make(family), [TOKENS, TOKENS[:4]], 5, 6, method="attnlrp")
    close(found[0].scores, al.attribute(make(family), TOKENS, 5, 6, method="attnlrp").scores, 1e-3)


@pytest.mark.parametrize(
    "method", ["value-support", "frozen-linear", "attnlrp", "integrated-gradients"]
)
def test_a_targets_tokens_share_one_forward_pass(method):
    model, target, passes = tiny.hugging_face("gpt2"), [5, 6, 7], []
    each = [al.attribute(model, TOKENS + target[:k], target[k], method=method) for k in range(3)]
    with intercept(model.lm_head, "", passes.append):
        long, short = al.attribute(model, [TOKENS] * 2, target=[target, target[:1]], method=method)
    assert len(passes) == 1
    for found, expected in zip([*long, *short], [*each, each[0]], strict=True):
        close(found.scores[: len(expected.scores)], expected.scores, 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
def test_skipping_a_gradients_zeros_changes_no_number(family, monkeypatch):
    def explained():
        model = tiny.hugging_face(family)
        return al.attribute(model, TOKENS, 5, 6, pos=3), al.graph(model, TOKENS, 5, 6, nodes=9)

    attribution, graph = explained()
    monkeypatch.setattr(nonzero, "_SMALL", 0)
    found_attribution, found_graph = explained()
    close(found_attribution.scores, attribution.scores)
    close(found_graph._matrix, graph._matrix)
    close(found_graph._by_head, graph._by_head)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_no_run_outlives_its_call(family, is_edited, monkeypatch):
    """Python cannot collect a cycle that passes through autograd's graph, so that would leak."""
    model, alive, original = tiny.hugging_face(family), weakref.WeakSet(), Rules.__init__

    def noting(rules):
        original(rules)
        alive.add(rules)

    monkeypatch.setattr(Rules, "__init__", noting)
    with al.edit(model, {"L1N3": 2.0} if is_edited else {}):
        for method in ("value-support", "frozen-linear", "attnlrp", "gradient-norm"):
            al.attribute(model, TOKENS, 5, 6, method=method)
        al.graph(model, TOKENS, 5, 6, nodes=4, trials=1)
        al.circuit(model, *PAIR)
    gc.collect()
    assert not alive


def test_attnlrp_is_the_same_under_fused_attention():
    eager, sdpa = (tiny.hugging_face("llama", attn_implementation=how) for how in ("eager", "sdpa"))
    close(*(al.attribute(m, TOKENS, 5, 6, method="attnlrp").scores for m in (eager, sdpa)), 1e-4)


@pytest.mark.parametrize("method", ["frozen-linear", "value-support", "attnlrp"])
@pytest.mark.parametrize(("family", "suffix"), [("llama", "act_fn"), ("gpt2", "ln_2")])
def test_a_fused_activation_or_norm_is_held_linear(method, family, suffix):
    models = tiny.hugging_face(family), fused(tiny.hugging_face(family), suffix)
    close(*(al.attribute(model, TOKENS, 5, 6, method=method).scores for model in models), 1e-3)


@pytest.mark.parametrize("method", ["frozen-linear", "value-support", "attnlrp"])
def test_a_fused_mlp_is_refused(method):
    with pytest.raises(al.AltiError, match="could not be held linear, such as a fused kernel"):
        al.attribute(fused(tiny.hugging_face("llama"), ".mlp"), TOKENS, 5, 6, method=method)


def test_the_secants_of_a_fused_mlp_are_refused():
    with pytest.raises(al.AltiError, match="without a secant"):
        al.compare(fused(tiny.hugging_face("llama"), ".mlp"), *PAIR, methods="secants")


@pytest.mark.parametrize("method", ["gradient-x-input", "frozen-linear"])
def test_the_lens_of_a_masked_model_has_the_gradient_of_its_head(method):
    model, last = tiny.hugging_face("bert"), f"blocks.{tiny.LAYERS - 1}.hook_resid_post"
    lens, own = (
        al.attribute(model, TOKENS, 5, 6, pos=3, method=method, at=at) for at in (last, None)
    )
    close(lens.scores, own.scores, 1e-3)


@tiny.needs_bridge
@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
@pytest.mark.parametrize("name", ["mlp.hook_post", "hook_mlp_out", "attn.hook_z", "hook_attn_out"])
def test_a_place_of_a_plain_model_is_what_transformer_lens_caches(family, name):
    at = f"blocks.1.{name}"
    cached = tiny.bridge(family).run_with_cache(torch.tensor([TOKENS]))[1][at][0, -1].flatten()
    read = {"metric": lambda x: x[3], "at": at, "method": "frozen-linear"}
    close(al.attribute(tiny.hugging_face(family), TOKENS, **read).logit, cached[3], 1e-4)


@pytest.mark.parametrize("patching", ["noising", "denoising"])
def test_attribution_patching_has_one_definition(patching):
    model, method = tiny.hugging_face("llama"), "attribution-patching"
    compared = al.compare(model, *PAIR, methods=method, patching=patching)
    found = al.circuit(model, *PAIR, method=method, patching=patching)
    close(compared.head_scores[0], found.heads, 1e-4)
    close(found.gap, al.circuit(model, *PAIR).gap, 1e-4)


def test_by_default_a_head_is_corrupted_in_the_clean_run():
    model, recorded = tiny.hugging_face("llama"), []
    reader = model.model.layers[1].self_attn.o_proj

    def gap():
        logits = tiny.logits(model, TOKENS)[-1]
        return logits[5] - logits[6]

    with reader.register_forward_pre_hook(lambda _, z: recorded.append(z[0])):
        tiny.logits(model, PAIR[1])
    with reader.register_forward_pre_hook(
        lambda _, z: recorded[0].where(torch.arange(32) < 8, z[0])
    ):
        patched = gap()
    found = al.compare(model, *PAIR, methods="activation-patching")
    close(found.head_scores[0, 1, 0], gap() - patched, 1e-4)


@tiny.needs_bridge
@pytest.mark.parametrize("inside", ["", ".hook_sae_acts_post"])
def test_a_place_at_an_attached_sae_is_refused(pretrained, inside):
    lens = pytest.importorskip("sae_lens")
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge
    from sae_lens.saes.sae import SAEMetadata

    at = "blocks.1.hook_resid_pre"
    config = lens.StandardSAEConfig(d_in=768, d_sae=8, metadata=SAEMetadata(hook_name=at))
    model = SAETransformerBridge.boot_transformers("gpt2", device="cpu")
    with (
        model.saes(saes=[lens.StandardSAE(config)]),
        pytest.raises(al.AltiError, match="attached SAE"),
    ):
        al.attribute(model, TOKENS, metric=lambda x: x[0], at=at + inside)
