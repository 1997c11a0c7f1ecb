"""Inside an experiment: users' hooks, caches and processed weights."""

import pytest
import tiny
import torch
from tiny import close, same_numbers, total

import alti_lens as al

TOKENS = tiny.ids(8)
Z = "blocks.1.attn.hook_z"


def on_head(edit, head=2, where=slice(None)):
    def hook(z, hook):
        z[:, where, head] = edit(z[:, where, head])
        return z

    return hook


def double(activation, hook):
    return activation * 2


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize("factor", [0, 0.5, -2])
def test_a_scaled_head_equals_a_model_with_scaled_weights(make, family, factor):
    model, twin = make(family), make(family)
    with torch.no_grad():
        twin.blocks[1].attn.W_O[2] *= factor
    with model.hooks([(Z, on_head(lambda z: z * factor))]):
        mix, why = al.alti(model, TOKENS), al.alti_logit(model, TOKENS, 5)
    same_numbers(mix, al.alti(twin, TOKENS))
    same_numbers(why, al.alti_logit(twin, TOKENS, 5))


@tiny.on_each_host
def test_a_result_records_only_the_hooks_of_its_own_run(make):
    model = make("gpt2")
    with model.hooks([(Z, double)]):
        assert len(al.alti_logit(model, TOKENS, 5).info.hooks) == 1
    assert not al.alti(model, TOKENS).info.hooks


@tiny.on_each_host
def test_a_head_replaced_by_a_constant_equals_a_model_with_that_bias(make):
    model, twin = make("gpt2"), make("gpt2")
    constant = torch.randn(8)
    with torch.no_grad():
        attention = twin.blocks[1].attn
        attention.b_O.add_(constant @ attention.W_O[2])
        attention.W_O[2] = 0
    with model.hooks([(Z, on_head(lambda z: constant))]):
        mix, why = al.alti(model, TOKENS), al.alti_logit(model, TOKENS, 5)
        close(total(why), tiny.logits(model, TOKENS)[-1, 5], 1e-4)
    same_numbers(mix, al.alti(twin, TOKENS))
    expected = al.alti_logit(twin, TOKENS, 5)
    close(why.scores, expected.scores)
    close(why.bias, expected.bias)
    assert why.patched.nonzero().tolist() == [[1, 2]]


@tiny.on_each_host
def test_a_head_patched_at_one_position_keeps_its_sources_elsewhere(make):
    model = make("gpt2")
    clean = al.alti(model, TOKENS)
    with model.hooks([(Z, on_head(torch.ones_like, where=5))]):
        changed = (al.alti(model, TOKENS).layers[1] - clean.layers[1]).abs().amax(1) > 1e-5
    assert changed.nonzero().tolist() == [[5]]


@tiny.on_each_host
@pytest.mark.parametrize(
    "site",
    ["hook_embed", "blocks.0.hook_resid_pre", "ln_final.hook_scale", "blocks.1.hook_mlp_out"]
    + [f"blocks.1.attn.hook_{name}" for name in ("q", "v", "attn_scores", "pattern")],
)
def test_other_edits_are_followed(make, site):
    model = make("gpt2")
    clean = al.alti_logit(model, TOKENS, 5)
    with model.hooks([(site, double)]):
        why = al.alti_logit(model, TOKENS, 5)
        close(total(why), tiny.logits(model, TOKENS)[-1, 5], 1e-4)
    assert abs(why.logit - clean.logit) > 1e-3


@tiny.needs_bridge
@pytest.mark.filterwarnings("ignore:A hook on")
def test_a_pattern_edit_that_the_model_ignores_is_refused():
    model = tiny.bridge("gptj")
    hooks = [("blocks.0.attn.hook_pattern", double)]
    with model.hooks(hooks), pytest.raises(al.AltiError, match="ignores an edit there"):
        al.alti(model, TOKENS)


def test_a_torch_hook_on_a_plain_model_is_followed():
    model, twin = tiny.hugging_face("distilbert"), tiny.hugging_face("distilbert")
    keep = (torch.arange(32) >= 8).float()
    twin.distilbert.transformer.layer[1].attention.out_lin.weight.data *= keep
    projection = model.distilbert.transformer.layer[1].attention.out_lin
    projection.register_forward_pre_hook(lambda module, args: (args[0] * keep,))
    same_numbers(al.alti(model, TOKENS), al.alti(twin, TOKENS))


@tiny.on_each_host
def test_hooks_meet_the_batch_in_the_order_and_shape_given(make):
    model = make("gpt2")

    def zero_first_row(z, hook):
        z[0] = 0

    with model.hooks([(Z, zero_first_row)]):
        short, long = al.alti(model, [TOKENS[:3], TOKENS], batch_tokens=1)
    close(short.layers[1], torch.eye(3))
    same_numbers(long, al.alti(model, TOKENS))


@tiny.on_each_host
def test_left_padding_is_refused_under_a_hook(make):
    model = make("gpt2")
    with model.hooks([(Z, double)]), pytest.raises(al.AltiError, match="Pad on the right"):
        al.alti(model, TOKENS, attention_mask=torch.arange(8) > 1)


@tiny.on_each_host
def test_a_cache_runs_no_forward_pass(make):
    model = make("gpt2")
    expected = al.alti_logit(model, TOKENS)
    cache = model.run_with_cache(TOKENS[None], remove_batch_dim=True)[1]
    model.forward = model.blocks[0].forward = None
    same_numbers(al.alti_logit(model, TOKENS, cache=cache), expected)


@tiny.on_each_host
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cache_of_a_padded_batch(make, side):
    model, rows = make("llama"), [TOKENS[:3], TOKENS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    cache = model.run_with_cache(ids, attention_mask=mask)[1]
    for why, row in zip(
        al.alti_logit(model, ids, attention_mask=mask, cache=cache), rows, strict=True
    ):
        same_numbers(why, al.alti_logit(model, row))


@tiny.on_each_host
def test_a_cache_made_without_the_mask_is_refused(make):
    model, rows = make("llama"), [TOKENS[:3], TOKENS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    cache = model.run_with_cache(ids)[1]
    with pytest.raises(al.AltiError, match="attend to the padding"):
        al.alti(model, ids, attention_mask=(ids != 0).long(), cache=cache)


@tiny.on_each_host
def test_a_cache_with_a_zeroed_head_equals_the_live_run(make):
    model = make("gpt2")
    with model.hooks([(Z, on_head(torch.zeros_like))]):
        expected, zeroed = al.alti(model, TOKENS), model.run_with_cache(TOKENS[None])[1]
    same_numbers(al.alti(model, TOKENS, cache=zeroed), expected)


@tiny.on_each_host
def test_a_cache_with_a_replaced_head_is_refused(make):
    model = make("gpt2")
    with model.hooks([(Z, on_head(torch.ones_like))]):
        replaced = model.run_with_cache(TOKENS[None])[1]
    with pytest.raises(al.AltiError, match=r"layer 1.*with model\.hooks"):
        al.alti(model, TOKENS, cache=replaced)


@tiny.on_each_host
def test_a_cache_that_does_not_fit_is_refused(make):
    model = make("gpt2")
    cache = model.run_with_cache(TOKENS[None])[1]
    partial = model.run_with_cache(TOKENS[None], names_filter=lambda n: "pattern" not in n)[1]
    other = tiny.randomise(make("gpt2"), seed=1).run_with_cache(TOKENS[None])[1]
    for tokens, given, message in [
        (TOKENS, partial, r"lacks blocks\.0\.attn\.hook_pattern"),
        (TOKENS[:5], cache, "does not fit an input of 1 x 5"),
        (TOKENS.flip(0), cache, "other tokens"),
        (TOKENS, other, "another model|other tokens"),
        (TOKENS, (None, cache), "needs an ActivationCache"),
    ]:
        with pytest.raises(al.AltiError, match=message):
            al.alti(model, tokens, cache=given)


def processed(make, family, **flags):
    model = make(family)
    if make is tiny.hooked:
        model.process_weights_(**flags)
    else:
        model.enable_compatibility_mode(disable_warnings=True, **flags)
    return model


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
def test_processed_weights_are_recorded_and_change_the_raw_numbers(make, family):
    model = processed(make, family)
    mix = al.alti(model, TOKENS, invariant=False)
    assert {"center_writing_weights", "fold_value_biases"} <= set(mix.info.weight_processing)
    assert (mix.layers - al.alti(make(family), TOKENS, paper=True).layers).abs().max() > 0.01


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
def test_the_papers_numbers_are_refused_on_processed_weights(make, family):
    model = processed(make, family)
    for function in (al.alti, al.alti_logit, al.routes):
        with pytest.raises(al.AltiError, match="papers' numbers"):
            function(model, TOKENS, paper=True)


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama"])
@pytest.mark.parametrize("off", [None, "center_writing_weights", "fold_value_biases"])
def test_the_invariant_form_is_the_same_under_every_processing(make, family, off):
    flags = {off: False} if off else {}
    if make is tiny.hooked and off == "fold_value_biases":
        flags = {"center_unembed": False}  # process_weights_ has no such flag there.
    raw, model = make(family), processed(make, family, **flags)
    same_numbers(al.alti(raw, TOKENS), al.alti(model, TOKENS), 1e-4)
    probe = {"direction": torch.randn(32), "at": "blocks.2.hook_resid_pre"}
    for how in ({"answer_tokens": 5}, {"metric": lambda logits: logits[5]}, probe):
        one, other = (al.alti_logit(m, TOKENS, **how) for m in (raw, model))
        for name in ("scores", "direct", "mlp", "sink"):
            close(getattr(one, name), getattr(other, name), 1e-4)
    for method in ("best", "frozen-linear", "attnlrp", "alti-logit-support"):
        close(*(al.attribute(m, TOKENS, 5, method=method).scores for m in (raw, model)), 1e-4)
    why, logits = al.alti_logit(raw, TOKENS, 5, 6, invariant=True), tiny.logits(raw, TOKENS)[-1]
    close(total(why), logits[5] - logits[6], 1e-4)
