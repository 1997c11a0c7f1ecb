"""The values that the papers' own code gives, on real models."""

import pytest
import tiny
import torch
from tiny import close

import alti_lens as al


@pytest.fixture(params=tiny.HOSTS)
def gpt2_on_each_host(request, pretrained):
    if request.param is tiny.hooked and tiny.HAS_BRIDGE:
        from transformer_lens import HookedTransformer

        return HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu")
    return pretrained("gpt2")


def test_gpt2(golden, gpt2_on_each_host):
    model = gpt2_on_each_host
    for case in golden("gpt2_alti_logit"):
        mix = al.alti(model, case["text"], paper=True)
        assert mix.token_ids == case["token_ids"]
        close(mix.layers, case["layers"], 5e-5)
        close(mix.rollout(), case["rollout"], 5e-5)

        why = al.alti_logit(model, case["text"], case["answer"], case["incorrect"], paper=True)
        for name in ("by_layer", "direct", "mlp", "embed", "bias", "logit"):
            close(getattr(why, name), case[name], 5e-4)
        alone = al.alti_logit(model, case["token_ids"], case["answer_id"], paper=True)
        for name, expected in case["answer_only"].items():
            close(getattr(alone, name), expected, 5e-4)


def test_encoders(golden, pretrained):
    for case in golden("encoder_alti"):
        model = pretrained(case["model"])
        atol = 5e-4 if "roberta" in case["model"] else 1e-4
        text = (case["text"], case["text_pair"]) if case["text_pair"] else case["text"]
        mix = al.alti(model, text)
        assert (mix.token_ids, mix.pos) == (case["token_ids"], case["explained_position"])
        close(mix.layers, case["layers"], atol)
        close(mix.scores, case["rollout"][mix.pos], atol)
        if "layers_l2_norm" in case:
            close(al.alti(model, text, measure="l2_norm").layers, case["layers_l2_norm"], atol)
        for label, logit in enumerate(case.get("class_logits", ())):
            close(tiny.total(al.alti_logit(model, text, label)), logit, 1e-3)


@tiny.needs_hooked
def test_hooked_encoder(golden, pretrained):
    from transformer_lens import HookedEncoder

    model = HookedEncoder.from_pretrained("google-bert/bert-base-uncased", device="cpu")
    for case in (case for case in golden("encoder_alti") if "google-bert" in case["model"]):
        text = (case["text"], case["text_pair"]) if case["text_pair"] else case["text"]
        close(al.alti(model, text).layers, case["layers"], 1e-4)


def test_alti_plus(golden, pretrained):
    for case in golden("alti_plus_rollout"):
        target = None if case["target_is_greedy"] else case["target_text"]
        out = al.alti_plus(pretrained(case["model"]), case["source_text"], target)
        assert (out.token_ids, out.target_ids) == (case["source_ids"], case["target_ids"])
        assert out.target_text == case["target_text"]
        for name in ("encoder_self", "decoder_self", "cross", "source", "prefix", "logprob"):
            close(getattr(out, name), torch.tensor(case[name]), 2e-4)
        assert out.metrics() == pytest.approx(case["metrics"], abs=2e-4)
