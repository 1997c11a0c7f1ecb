"""Every decoder family on every host, against the naive equations and the model's own logits."""

import functools

import naive
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, same_numbers, total

import alti_lens as al

TOKENS = tiny.ids(9)
WITH_CACHE = [case for case in tiny.cases(tiny.DECODERS) if case[0] is not tiny.hugging_face]


@functools.cache
def shared_model(make, family):
    """Build a model once, for the tests that do not change it."""
    return make(family)


@tiny.every(tiny.DECODERS)
def test_matrices_agree_with_the_naive_equations(make, family):
    model = shared_model(make, family)
    steps, _ = naive.decoder_steps(tiny.with_hook_points(model, family), family, TOKENS)
    for measure in ("l1", "l2_norm"):
        expected = [naive.matrix(step, measure) for step in steps]
        mix = al.alti(model, TOKENS, measure=measure, paper=True)
        close(mix.layers, torch.stack(expected))
        close(mix.rollout(), naive.rollouts(expected)[-1])
        close(mix.rollout(1, 3), expected[2] @ expected[1])
        close(mix.scores, naive.rollouts(expected)[-1][-1])


@tiny.every(tiny.DECODERS)
def test_the_parts_sum_to_the_logit(make, family):
    model = shared_model(make, family)
    why = al.alti_logit(model, TOKENS, 5, pos=6, paper=True)
    close(total(why), tiny.logits(model, TOKENS)[6, 5], 1e-4)


@tiny.every(tiny.DECODERS)
def test_the_default_answer_is_the_likeliest_token(make, family):
    model = shared_model(make, family)
    why = al.alti_logit(model, TOKENS, pos=6, paper=True)
    assert why.answer_id == tiny.logits(model, TOKENS)[6].argmax()


@tiny.every(tiny.DECODERS)
def test_logit_parts_agree_with_the_naive_equations(make, family):
    model, pos = shared_model(make, family), 6
    logits = tiny.logits(model, TOKENS)[pos]
    why = al.alti_logit(model, TOKENS, 5, 7, pos=pos, paper=True)
    before_cap = logits if why.soft_cap is None else why.soft_cap * (logits / why.soft_cap).atanh()
    close(why.logit, before_cap[5] - before_cap[7], 1e-3 if why.soft_cap else 1e-4)

    model = tiny.with_hook_points(model, family)
    steps, final = naive.decoder_steps(model, family, TOKENS)
    norm = naive.frozen(model.ln_final, final) if family != "no_norm" else lambda u: u
    scale = {"granite": 1 / 3, "cohere": 0.25}.get(family, 1)
    w = (model.W_U[:, 5] - model.W_U[:, 7]).detach().double() * scale
    direct = torch.stack([(norm(step.F) @ w)[:, pos] for step in steps])
    R = naive.rollouts([naive.matrix(step) for step in steps])
    by_layer = torch.stack([direct[k].sum(0) @ R[k] for k in range(len(steps))])
    embed = (norm(steps[0].x[:, None]) @ w)[pos, 0]
    outputs = [step.x for step in steps[1:]] + [final]
    mlp = [
        norm((out - step.y)[:, None])[pos, 0] @ w for out, step in zip(outputs, steps, strict=True)
    ]
    close(why.direct, direct)
    close(why.by_layer, by_layer)
    close(why.mlp, torch.stack(mlp))
    close(why.scores, by_layer.sum(0) + embed * (torch.arange(9) == pos))


@tiny.every(tiny.DECODERS)
def test_a_padded_batch_equals_single_runs(make, family):
    model = shared_model(make, family)
    rows = [TOKENS[:4], TOKENS, TOKENS[8:]]
    for explain in (al.alti, al.alti_logit):
        for row, result in zip(rows, explain(model, rows), strict=True):
            same_numbers(result, explain(model, row), 5e-5)


@pytest.mark.parametrize(("make", "family"), WITH_CACHE)
def test_a_cache_gives_the_numbers_of_a_fresh_run(make, family):
    model = shared_model(make, family)
    _, cache = model.run_with_cache(TOKENS[None])
    for explain in (al.alti, al.alti_logit):
        same_numbers(explain(model, TOKENS, cache=cache), explain(model, TOKENS))


@tiny.on_each_host
def test_any_batch_equals_its_rows(make):
    model = make("llama")

    @given(st.lists(st.integers(1, 14), min_size=1, max_size=5), st.integers(1, 40), st.booleans())
    def check(lengths, budget, left):
        rows = [tiny.ids(n, seed) for seed, n in enumerate(lengths)]
        side = "left" if left else "right"
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        batch = al.alti(model, ids, attention_mask=ids != 0, batch_tokens=budget)
        for row, mix in zip(rows, batch, strict=True):
            same_numbers(mix, al.alti(model, row))
            close(mix.layers.sum(-1), torch.ones(tiny.LAYERS, len(row)))
            assert mix.layers.min() >= 0
            assert not mix.layers.triu(1).any()

    check()


@tiny.on_each_host
def test_keep_rollout_gives_the_same_product(make):
    model = make("gpt2", **{"n_ctx" if make is tiny.hooked else "max_position_embeddings": 300})
    tokens = tiny.ids(300)
    whole, lean = al.alti(model, tokens), al.alti(model, tokens, keep="rollout")
    assert lean.layers is None
    close(lean.rollout(), whole.rollout(2, 3) @ whole.rollout(1, 2) @ whole.rollout(0, 1))
    close(lean.scores, whole.scores)
    with pytest.raises(al.AltiError, match="every layer"):
        lean.rollout(1)


@tiny.on_each_host
def test_many_positions_and_a_whole_target_take_one_pass(make):
    model, passes = make("gpt2"), []
    expected = [al.alti_logit(model, TOKENS, TOKENS[p + 1], 3, pos=p) for p in (4, 5, 6, 7)]
    forward = model.forward
    model.forward = lambda *args, **kwargs: passes.append(1) or forward(*args, **kwargs)
    many = al.alti_logit(model, TOKENS, TOKENS[5:], 3, pos=slice(4, 8))
    whole = al.alti_logit(model, TOKENS[:5], incorrect_tokens=3, target=TOKENS[5:])
    assert len(passes) == 2
    for one, a, b in zip(expected, many, whole, strict=True):
        same_numbers(a, one)
        close(b.scores, one.scores[:-1])
        assert (b.pos, b.answer_id) == (one.pos, one.answer_id)


@tiny.on_each_host
def test_each_row_of_a_batch_has_its_own_question(make):
    model, rows = make("gpt2"), [TOKENS, TOKENS[:5], TOKENS[2:]]
    questions = [(5, 6, 2), (None, None, -1), (8, None, 0)]
    answers, incorrect, positions = map(list, zip(*questions, strict=True))
    batch = al.alti_logit(model, rows, answers, incorrect, pos=positions)
    for why, row, (answer, other, pos) in zip(batch, rows, questions, strict=True):
        same_numbers(why, al.alti_logit(model, row, answer, other, pos=pos))


@tiny.on_each_host
@pytest.mark.parametrize(
    ("dtype", "atol"), [(torch.bfloat16, 0.2), (torch.float16, 0.03), (torch.float64, 1e-5)]
)
def test_other_precisions_give_float32_near_the_float32_result(make, dtype, atol):
    expected = al.alti(make("llama"), TOKENS)
    model = make("llama").to(dtype)
    mix, why = al.alti(model, TOKENS), al.alti_logit(model, TOKENS, 5)
    assert mix.layers.dtype == why.scores.dtype == why.bias.dtype == torch.float32
    assert mix.info.dtype == str(dtype).removeprefix("torch.")
    close(mix.layers, expected.layers, atol)
    close(total(why), tiny.logits(model, TOKENS)[-1, 5], atol)


@tiny.on_each_host
def test_inference_mode_changes_no_number(make):
    model = make("gpt2")
    with torch.inference_mode():
        why = al.alti_logit(model, TOKENS, 5)
    same_numbers(why, al.alti_logit(model, TOKENS, 5))


@tiny.on_each_host
def test_autocast_gives_float32_near_the_plain_result(make):
    model = shared_model(make, "gpt2")
    expected = al.alti_logit(model, TOKENS, 5)
    with torch.autocast("cpu", torch.bfloat16):
        why = al.alti_logit(model, TOKENS, 5)
        assert al.alti(model, TOKENS).scores.dtype == torch.float32
    close(why.scores, expected.scores, 0.1)
    assert not why.scores.requires_grad


@pytest.fixture
def untested_model(monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "stablelm", ("StableLmForCausalLM", tiny._GQA))
    return tiny.bridge("stablelm")


@tiny.needs_bridge
def test_an_untested_family_sums_to_its_logits(untested_model):
    why = al.alti_logit(untested_model, TOKENS, 5)
    close(total(why), tiny.logits(untested_model, TOKENS)[-1, 5], 1e-4)


@tiny.needs_bridge
def test_an_untested_family_with_other_logits_is_refused(untested_model):
    model = untested_model
    forward = model.original_model.forward
    model.original_model.forward = lambda *args, **options: 0.9 * forward(*args, **options).logits
    with pytest.raises(al.AltiError, match="logits are not the unembedding's output"):
        al.alti_logit(model, TOKENS, 5)


@tiny.needs_bridge
def test_a_scale_that_is_not_wired_is_refused_with_its_layer():
    model = tiny.bridge("granite")
    model.blocks[1].original_component.residual_multiplier *= 1.01
    with pytest.raises(al.AltiError, match=r"layer 1.*do not add up.*scale"):
        al.alti(model, TOKENS)
