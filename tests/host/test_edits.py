"""Steering, ablation, patching and splices: each is an affine map at the real run."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import close, same_numbers, total

import alti_lens as al

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformer_lens")
TOKENS = tiny.ids(8)
SITES = [
    *("blocks.0.hook_resid_pre", "blocks.1.hook_resid_pre", "blocks.1.hook_resid_mid"),
    *("blocks.1.hook_resid_post", "blocks.2.hook_resid_post", "blocks.1.hook_attn_out"),
    *("blocks.1.hook_mlp_out", "blocks.1.attn.hook_z", "blocks.1.attn.hook_result"),
    "ln_final.hook_normalized",
]


def vector(x, seed=0):
    return torch.randn(x.shape[2:], generator=torch.Generator().manual_seed(seed))


def ablated(x):
    v = vector(x) / vector(x).norm(dim=-1, keepdim=True)
    return x - (x * v).sum(-1, keepdim=True) * v


def autoencoded(x):
    weights = torch.randn(x[0, 0].numel(), 64, generator=torch.Generator().manual_seed(0)) / 6
    return ((x.flatten(2) @ weights - 0.1).relu() @ weights.T).view_as(x) + 0.2


def steered_in_place(x):
    x[:, 2:] += vector(x)


def patched(x):
    x = x.clone()
    x[:, 3] = vector(x)
    return x


EDITS = {
    "added": lambda x: x + vector(x),
    "in place": steered_in_place,
    "without a graph": torch.no_grad()(lambda x: x.detach() + vector(x)),
    "projected": ablated,
    "patched": patched,
    "scaled": lambda x: x * 0.5,
    "mean": lambda x: x.mean(1, keepdim=True).expand_as(x),
    "spliced": autoencoded,
}


def under(model, site, edit):
    if "hook_result" in site:
        model.set_use_attn_result(True)
    return model.hooks([(site, lambda x, hook: edit(x))])


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("site", SITES)
def test_under_any_edit_the_parts_sum_to_the_real_logit(make, family, site):
    if (make, family, tiny.TL[0]) == (tiny.bridge, "gemma2", 3) and "ln_final" in site:
        pytest.skip("under a hook, that bridge forgets the 1 in Gemma's gain, which is refused")
    model = make(family)
    for edit in EDITS.values():
        with under(model, site, edit):
            real = tiny.logits(model, TOKENS)[-1, 5]
            close(total(al.alti_logit(model, TOKENS, 5)), real, 2e-4)
            frozen = al.attribute(model, TOKENS, 5, method="frozen-linear")
            close(frozen.scores.sum() + frozen.bias, real, 2e-4)
            mix, out = al.alti(model, TOKENS), al.alti_plus(model, TOKENS, [5])
        close(mix.scores.sum() + mix.sink + sum(mix.edits.values()), 1.0)
        if "ln_final" not in site:
            close(out.scores, mix.scores)
            close(out.source.sum() + sum(out.edits.values(), torch.zeros(1))[0], 1.0)


@tiny.on_each_host
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_at_every_hook_a_small_edit_makes_a_small_change(make, family):
    model = make(family)
    cache = model.run_with_cache(TOKENS[None])[1]
    sites = sorted(
        name
        for name in cache
        if cache[name].is_floating_point()
        and not name.startswith(("blocks.0", "blocks.2"))
        and "rotary" not in name
    )
    clean = al.alti_logit(model, TOKENS, 5, 6), al.alti(model, TOKENS)

    @settings(max_examples=3)
    @given(st.integers(0, 99), st.booleans())
    def check(seed, from_cache):
        for site in sites:

            def nudged(x, site=site):
                start = cache[site].view_as(x) if from_cache else x
                return start * (
                    1 + 1e-4 * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
                )

            with under(model, site, nudged):
                why, mix = al.alti_logit(model, TOKENS, 5, 6), al.alti(model, TOKENS)
            assert (why.scores - clean[0].scores).abs().max() < 5e-3, site
            assert (mix.layers - clean[1].layers).abs().max() < 5e-3, site

    check()


@tiny.on_each_host
@pytest.mark.parametrize("edit", ["added", "without a graph"])
def test_an_added_vector_gets_its_own_term_and_the_tokens_keep_theirs(make, edit):
    model, probe, site = make("gpt2"), torch.randn(32), "blocks.1.hook_resid_post"
    how = {"direction": probe, "at": "blocks.2.hook_resid_pre"}
    clean = al.alti_logit(model, TOKENS, **how, paper=True)
    with under(model, site, EDITS[edit]):
        why = al.alti_logit(model, TOKENS, **how, paper=True)
    assert list(why.edits) == [site]
    close(why.edits[site], vector(torch.empty(1, 1, 32)) @ probe, 1e-4)
    close(why.bias, clean.bias + why.edits[site], 1e-4)
    close(why.scores, clean.scores)


def test_a_page_names_the_edit():
    model, path = tiny.hugging_face("gpt2"), "transformer.h.1.mlp"
    model.get_submodule(path).register_forward_hook(lambda _module, _args, x: x + vector(x))
    assert path in al.alti_logit(model, TOKENS, 5).to_html()


@tiny.on_each_host
def test_a_replaced_position_passes_on_nothing_of_its_own_token(make):
    model, site = make("gpt2"), "blocks.0.hook_resid_pre"
    with under(model, site, patched):
        results = (
            al.alti_logit(model, TOKENS, 5, paper=True),
            al.alti(model, TOKENS, paper=True),
            al.attribute(model, TOKENS, 5, method="frozen-linear", paper=True),
        )
        out, graph = (
            al.alti_plus(model, TOKENS, [5, 6], paper=True),
            al.routes(model, TOKENS, paper=True),
        )
    for result in (*results, out):
        assert (result.scores == 0).tolist() == [k == 3 for k in range(8)]
        assert result.edits[site].abs().min() > 0
    assert not graph.attention[0, :, :, 3].any()


@tiny.on_each_host
def test_a_replaced_position_gets_nothing_from_earlier_layers(make):
    model = make("gpt2")
    with under(model, "blocks.2.hook_resid_pre", patched):
        why = al.alti_logit(model, TOKENS, 5, pos=3, paper=True)
    assert not why.direct[:2].any()
    assert not why.mlp[:2].any()
    assert why.embed == 0


@tiny.on_each_host
@pytest.mark.parametrize("site", SITES)
def test_an_autoencoder_with_its_error_term_changes_nothing(make, site):
    model = make("gpt2")
    expected = al.alti_logit(model, TOKENS, 5), al.alti(model, TOKENS), al.routes(model, TOKENS)
    with under(model, site, lambda x: autoencoded(x) + (x - autoencoded(x)).detach()):
        results = al.alti_logit(model, TOKENS, 5), al.alti(model, TOKENS), al.routes(model, TOKENS)
    for result, clean in zip(results, expected, strict=True):
        same_numbers(result, clean, 1e-4)
    assert not results[0].edits


@tiny.on_each_host
@pytest.mark.parametrize("site", ["blocks.1.hook_attn_out", "blocks.1.attn.hook_result"])
def test_a_direction_projected_out_equals_weights_without_it(make, site):
    model, twin = make("llama"), make("llama")
    v = torch.nn.functional.normalize(torch.randn(32), dim=0)
    with torch.no_grad():
        for weight in (
            twin.blocks[1].attn.W_O,
            *[twin.blocks[1].attn.b_O] * (make is tiny.hooked and "out" in site),
        ):
            weight -= (weight @ v)[..., None] * v
    with under(model, site, lambda x: x - (x @ v)[..., None] * v):
        for explain in (al.alti, al.routes, lambda *a: al.alti_logit(*a, [5, 6], pos=[3, 7])[0]):
            same_numbers(explain(model, TOKENS), explain(twin, TOKENS), 1e-4)


@tiny.on_each_host
def test_what_a_hook_copies_from_another_row_or_position_is_the_edits(make):
    model, site = make("gpt2"), "blocks.1.hook_resid_pre"
    rows = [TOKENS, TOKENS.flip(0)]
    constant = model.run_with_cache(rows[1][None])[1][site][0, 5].detach()

    def from_row(x):
        x[0, 3] += x[1, 5]

    def from_constant(x):
        x[0, 3] += constant

    with under(model, site, from_row):
        why = al.alti_logit(model, rows, 5)[0]
    with under(model, site, from_constant):
        same_numbers(why, al.alti_logit(model, TOKENS, 5), 1e-4)


@pytest.mark.parametrize("edit", ["added", "in place", "projected", "patched", "spliced"])
@pytest.mark.parametrize(
    ("family", "path"),
    [
        *(
            ("bert", f"bert.encoder.layer.1{inside}")
            for inside in (
                "",
                ".attention",
                ".attention.self",
                ".attention.output.dense",
                ".output.dense",
            )
        ),
        *(
            ("t5", path)
            for path in (
                "encoder.block.1",
                "encoder.final_layer_norm",
                "decoder.block.1.layer.1",
                "decoder.block.0.layer.1.EncDecAttention",
                "lm_head",
            )
        ),
        ("bart", "model.decoder.layers.1.self_attn_layer_norm"),
    ],
)
def test_torch_hooks_on_a_plain_model(family, path, edit):
    model = tiny.hugging_face(family)

    def hook(module, args, output):
        is_tuple = isinstance(output, tuple)
        new = EDITS[edit](output[0] if is_tuple else output)
        return (new, *output[1:]) if is_tuple and new is not None else new

    model.get_submodule(path).register_forward_hook(hook)
    start, how = 1 + (family == "bart"), {} if family == "bert" else {"prefix": TOKENS[:4]}
    real = tiny.logits(model, TOKENS, None if family == "bert" else [start, *TOKENS[:4]])[3, 5]
    why = al.alti_logit(model, TOKENS, 5, pos=3, **how)
    close(total(why), real, 2e-4)
    assert list(why.edits) == [path]
    close(al.attribute(model, TOKENS, 5, pos=3, method="frozen-linear", **how).logit, real, 2e-4)


@tiny.on_each_host
def test_a_hook_runs_once_and_meets_plain_tensors(make):
    model, seen = make("gpt2"), []

    def logging(x):
        seen.append(x.numpy().copy())
        return x + 1 if len(seen) > 2 else None

    with under(model, "blocks.1.hook_resid_pre", logging):
        for _ in range(2):
            al.alti_logit(model, TOKENS), al.attribute(model, TOKENS, 5, method="frozen-linear")
    assert len(seen) == 4


@tiny.on_each_host
def test_an_edit_through_numpy_is_refused(make):
    model = make("gpt2")
    with (
        under(model, "blocks.1.hook_resid_pre", lambda x: torch.tensor(x.numpy() + 1)),
        pytest.raises(al.AltiError, match="into NumPy"),
    ):
        al.alti_logit(model, TOKENS)


STEERED = "blocks.1.hook_resid_pre"


def steered_results(model):
    """Return the results of three methods while a vector is added at `STEERED`."""
    with under(model, STEERED, EDITS["added"]):
        why, mix = al.alti_logit(model, TOKENS, 5), al.alti(model, TOKENS)
        return al.Batch([why, mix, al.alti_plus(model, TOKENS, [5, 6])])


@tiny.on_each_host
def test_edits_are_saved(make, tmp_path):
    batch = steered_results(make("gpt2"))
    batch.save(tmp_path / "edited")
    assert al.read(tmp_path / "edited") == batch


@tiny.on_each_host
def test_a_difference_from_an_unedited_run_keeps_the_edit(make):
    model = make("gpt2")
    with under(model, STEERED, EDITS["added"]):
        steered = al.alti_logit(model, TOKENS, 5)
    difference = steered - al.alti_logit(model, TOKENS, 5)
    close(difference.edits["blocks.1.hook_in"], steered.edits[STEERED])


@tiny.on_each_host
def test_merged_results_still_show_the_edit(make):
    for result in steered_results(make("gpt2")):
        assert STEERED in result.merge().to_svg()


@tiny.needs_bridge
@pytest.mark.parametrize("error_term", [False, True])
def test_a_real_sae_lens_autoencoder(error_term):
    sae_lens = pytest.importorskip("sae_lens")
    model, site = tiny.bridge("gpt2"), "blocks.1.hook_resid_pre"
    sae = tiny.randomise(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64)))
    sae.use_error_term = error_term
    features = sae.encode(model.run_with_cache(TOKENS[None])[1][site][0, -1]).detach()
    why = al.alti_logit(model, TOKENS, metric=lambda x: sae.encode(x)[features.argmax()], at=site)
    close(total(why), features.max(), 1e-4)
    clean = al.alti_logit(model, TOKENS, 5)
    with under(model, site, sae):
        why = al.alti_logit(model, TOKENS, 5)
        close(total(why), tiny.logits(model, TOKENS)[-1, 5], 1e-4)
    assert torch.allclose(why.scores, clean.scores, atol=1e-4) == error_term
