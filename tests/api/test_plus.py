"""ALTI+ and ALTI-Logit for translation and generation, on tiny models."""

import functools

import naive
import pytest
import tiny
import torch
from tiny import close, same_numbers, total

import alti_lens as al

SOURCE, TARGET = tiny.ids(7), torch.cat([tiny.ids(4, seed=1), torch.tensor([2])])


@functools.cache
def shared_model(make, family):
    """Build a model once, for the tests that do not change it."""
    return make(family)


def decoder_input(family):
    return torch.cat([torch.tensor([1 if "t5" in family else 2]), TARGET[:-1]])


@tiny.every(tiny.TRANSLATORS)
def test_shares_agree_with_the_naive_equations(make, family):
    plain = (tiny.hugging_face if make is tiny.bridge else make)(family)
    steps = naive.translator_steps(plain, SOURCE, decoder_input(family))
    R, _ = naive.plus_rollouts(steps)

    out = al.alti_plus(make(family), SOURCE, TARGET)
    close(out.encoder_self, torch.stack([naive.matrix(step) for step in steps["encoder"]]))
    close(out.cross, torch.stack([naive.matrix(step, cross=True) for step in steps["cross"]]))
    close(torch.cat([out.source, out.prefix], 1), R[-1])
    close(out.source.sum(1) + out.prefix.sum(1), torch.ones(5))
    assert not out.prefix.triu(1).any()
    logprobs = tiny.logits(plain, SOURCE, decoder_input(family)).log_softmax(-1)
    close(out.logprob, logprobs[range(5), TARGET], 1e-4)


@tiny.every(tiny.TRANSLATORS)
def test_a_padded_batch_equals_single_runs(make, family):
    model = shared_model(make, family)
    sources, targets = [SOURCE[:3], SOURCE], [TARGET, TARGET[3:]]
    for out, *pair in zip(al.alti_plus(model, sources, targets), sources, targets, strict=True):
        same_numbers(out, al.alti_plus(model, *pair))


@tiny.every(tiny.TRANSLATORS)
def test_a_translator_generates_greedily(make, family):
    model, sources = shared_model(make, family), [SOURCE[:3], SOURCE]
    for out, source in zip(al.alti_plus(model, sources, max_new_tokens=4), sources, strict=True):
        fed = [int(decoder_input(family)[0]), *out.target_ids[:-1]]
        assert tiny.logits(model, source, fed).argmax(-1).tolist() == out.target_ids


@tiny.every(tiny.TRANSLATORS)
def test_each_target_logit_is_the_sum_of_its_parts(make, family):
    model = shared_model(make, family)
    logits = tiny.logits(model, SOURCE, decoder_input(family))
    each = al.alti_logit(model, SOURCE, target=TARGET)
    close(torch.stack([total(why) for why in each]), logits[range(5), TARGET], 1e-4)

    sources = [SOURCE, SOURCE[:2]]
    batch = al.alti_logit(model, sources, TARGET[2], prefix=[TARGET[:2], TARGET[:1]])
    close(batch[0].scores, each[2].scores[:10])
    same_numbers(batch[1], al.alti_logit(model, SOURCE[:2], TARGET[2], prefix=TARGET[:1]))


def test_a_logit_is_routed_onto_source_and_prefix():
    model = tiny.hugging_face("t5")
    steps = naive.translator_steps(model, SOURCE, decoder_input("t5"))
    R, E = naive.plus_rollouts(steps)
    seen = naive.record(model, SOURCE[None], decoder_input_ids=decoder_input("t5")[None])
    final = model.decoder.final_layer_norm
    norm = naive.frozen(final, seen[final][0][0])
    w = model.lm_head.weight[9].detach().double() * 32**-0.5
    expected = []
    for layer, (own, cross) in enumerate(zip(steps["decoder"], steps["cross"], strict=True)):
        from_source = (norm(cross.F) @ w)[:, -1].sum(0) @ E
        from_prefix = (norm(own.F) @ w)[:, -1].sum(0) @ R[layer]
        expected.append(from_prefix + torch.cat([from_source, torch.zeros(5)]))

    why = al.alti_logit(model, SOURCE, 9, prefix=TARGET[:-1], paper=True)
    close(why.by_layer, torch.stack(expected))
    assert (why.n_source, why.pos) == (7, 11)


@tiny.on_each_host
def test_a_decoder_gives_the_rollout_rows_that_predict_the_target(make):
    model, whole = shared_model(make, "llama"), torch.cat([SOURCE, TARGET])
    rows = al.alti(model, whole).rollout()[6:-1]
    out = al.alti_plus(model, SOURCE, TARGET)
    close(out.source, rows[:, :7])
    close(out.prefix, rows[:, 7:])
    close(out.share(slice(2, 4)), rows[:, 2:4].sum(1))
    close(out.logprob, tiny.logits(model, whole).log_softmax(-1)[range(6, 11), TARGET], 1e-4)


@tiny.on_each_host
def test_a_decoders_padded_batch_equals_a_single_run(make):
    model = shared_model(make, "llama")
    batch = al.alti_plus(model, [SOURCE[:2], SOURCE], [TARGET[:3], TARGET])
    same_numbers(batch[1], al.alti_plus(model, SOURCE, TARGET))


@tiny.on_each_host
def test_a_decoders_cache_gives_the_numbers_of_a_fresh_run(make):
    model = shared_model(make, "llama")
    _, cache = model.run_with_cache(torch.cat([SOURCE, TARGET])[None])
    expected = al.alti_plus(model, SOURCE, TARGET)
    same_numbers(al.alti_plus(model, SOURCE, TARGET, cache=cache), expected)


@tiny.every(tiny.DECODERS)
def test_a_decoder_generates_greedily(make, family):
    model, prompt = make(family), tiny.ids(9)
    generated = al.alti_plus(model, prompt, max_new_tokens=6).target_ids
    predicted = tiny.logits(model, prompt.tolist() + generated).argmax(-1)
    assert predicted[len(prompt) - 1 : -1].tolist() == generated


@tiny.on_each_host
def test_generation_stops_at_the_context(make):
    assert 1 <= len(al.alti_plus(make("gpt2"), tiny.ids(tiny.N_CTX - 3)).target_ids) <= 3


def test_a_forced_tag_is_labelled_and_left_out_of_the_score():
    model = tiny.hugging_face("m2m100")
    model.generation_config.forced_bos_token_id = 40
    out = al.alti_plus(model, SOURCE, max_new_tokens=3)
    assert (out.target_ids[0], out.n_forced, out.prefix_tokens[:2]) == (40, 1, ["<2>", "<40>"])
    assert out.hallucination().score == pytest.approx(1 - out.metrics()["avg_sc_wo_lang"])
    assert out.hallucination().logprob == pytest.approx(out.logprob[1:].mean().item())
    assert al.alti_plus(model, SOURCE, out.target_ids) == out


@pytest.mark.parametrize("hooked", [False, True])
def test_barts_forced_bos_is_not_said_again(hooked):
    model = tiny.hugging_face("bart")
    model.generation_config.forced_bos_token_id = 0
    model.final_logits_bias[0, 0] = 100
    if hooked:
        model.model.encoder.layers[0].register_forward_hook(lambda *_: None)
    first, *rest = al.alti_plus(model, SOURCE, max_new_tokens=3).target_ids
    logits = tiny.logits(model, SOURCE, [model.config.decoder_start_token_id, first, *rest[:-1]])
    assert (first, rest) == (0, (logits[1:, 1:].argmax(-1) + 1).tolist())


def test_stacks_of_unequal_depth():
    model = tiny.hugging_face("marian", decoder_layers=1)
    R, _ = naive.plus_rollouts(naive.translator_steps(model, SOURCE, decoder_input("marian")))
    close(al.alti_plus(model, SOURCE, TARGET).source, R[-1][:, :7])


def test_padded_target_ids_take_a_mask():
    model = tiny.hugging_face("t5")
    targets = torch.stack([TARGET, torch.cat([TARGET[:2], torch.full((3,), -100)])])
    batch = al.alti_plus(model, [SOURCE, SOURCE], targets, target_mask=targets >= 0)
    same_numbers(batch[1], al.alti_plus(model, SOURCE, TARGET[:2]))


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("t5", lambda m: al.alti(m, SOURCE), r"encoder-decoder.*al\.alti_plus"),
        ("bert", lambda m: al.alti_plus(m, SOURCE), r"is an encoder.*al\.alti\("),
        ("t5", lambda m: al.alti_plus(m, "", TARGET), "source is empty"),
        ("t5", lambda m: al.alti_plus(m, SOURCE, " "), "target is empty"),
        ("t5", lambda m: al.alti_plus(m, SOURCE, []), "target is empty"),
        ("t5", lambda m: al.alti_plus(m, [SOURCE] * 2, TARGET), "1 target.*2 source"),
        ("t5", lambda m: al.alti_plus(m, SOURCE, [5, -100]), "-100"),
        ("t5", lambda m: al.alti_plus(m, SOURCE, target_language="de"), "no language tags"),
        ("t5", lambda m: al.alti_plus(m, SOURCE, prepend_bos=True), "decoder-only"),
        ("bart", lambda m: al.alti_plus(m, SOURCE, tiny.ids(49)), "target has 49 tokens"),
    ],
)
def test_a_wrong_call_names_the_right_one(family, call, message):
    with pytest.raises(al.AltiError, match=message):
        call(tiny.hugging_face(family))


@pytest.mark.skipif(tiny.TL >= (4, 0), reason="TransformerLens 4 gets T5 right")
def test_a_host_that_gets_t5_wrong_is_refused_with_the_version_that_works():
    model = tiny.bridge("t5") if tiny.HAS_BRIDGE else tiny.hooked("t5")
    with pytest.raises(al.AltiError, match=r"Upgrade to transformer-lens \d"):
        al.alti_plus(model, SOURCE, TARGET)


def test_a_threshold_is_calibrated_on_labels():
    scores, labels = [0.1, 0.2, 0.3, 0.4, 0.6, 0.6, 0.9], [0, 1, 0, 0, 1, 1, 1]
    best = al.calibrate(scores, labels)
    assert (best.threshold, best.recall, best.precision) == (0.6, 0.75, 1.0)
    every = al.calibrate(scores, labels, recall=1)
    assert (every.threshold, every.false_alarm_rate) == (0.2, pytest.approx(2 / 3))


def test_calibration_needs_labels_of_both_kinds():
    with pytest.raises(al.AltiError, match="some of each"):
        al.calibrate([0.1, 0.2, 0.3], [0, 0, 0])
