"""Bad input gets an error with a cause and a remedy, and the model stays as it was."""

import copy

import pytest
import tiny
import torch

import alti_lens as al
from alti_lens.request import memory

TOKENS = tiny.ids(8)


def state(model):
    modules = list(model.modules())
    return (
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in modules],
        [list(getattr(m, "fwd_hooks", ())) for m in modules if type(m).__name__ == "HookPoint"],
        {name: weight.flatten().tolist() for name, weight in model.named_parameters()},
        copy.copy(vars(model.cfg)),
    )


BAD = [
    (lambda m: al.alti(m, ""), "is empty. Give"),
    (lambda m: al.alti(m, []), "is empty. Give"),
    (lambda m: al.alti(m, TOKENS[:0]), "is empty. Give"),
    (lambda m: al.alti(m, [TOKENS, []]), "Row 1 of the input is empty"),
    (lambda m: al.alti(m, None), "must be text.*NoneType"),
    (lambda m: al.alti(m, TOKENS.float()), "must be text.*float"),
    (lambda m: al.alti(m, TOKENS[None, None]), "must be text"),
    (lambda m: al.alti(m, {"ids": TOKENS}), "without input_ids"),
    (lambda m: al.alti(m, "text"), "no tokenizer"),
    (lambda m: al.alti(m, "\ud800"), "not valid Unicode"),
    (lambda m: al.alti(m, tiny.ids(49)), "49 tokens.*context of 48.*shorten"),
    (lambda m: al.alti(m, [3, 61]), r"id 61, outside the vocabulary \(0 to 60\)"),
    (lambda m: al.alti(m, [3, -1]), "id -1"),
    (lambda m: al.alti(m, TOKENS, measure="l2"), "'l1' or 'l2_norm'"),
    (lambda m: al.alti(m, TOKENS, keep="all"), "'layers' or 'rollout'"),
    (lambda m: al.alti(m, TOKENS, batch_tokens=0), "at least 1"),
    (lambda m: al.alti(m, TOKENS, attention_mask=torch.ones(5)), "8 tokens, but.*has 5"),
    (lambda m: al.alti(m, TOKENS, attention_mask=torch.zeros(8)), "all zero"),
    (lambda m: al.alti(m, TOKENS, attention_mask=TOKENS), "1 for a token and 0"),
    (lambda m: al.alti(m, TOKENS, token_type_ids=torch.ones(8)), "segment"),
    (lambda m: al.alti(m, TOKENS).rollout(2, 2), "empty"),
    (lambda m: al.alti(m, TOKENS).rollout(0, 4), "outside the 3 layers"),
    (lambda m: al.alti_logit(m, TOKENS, 5, 5), "same token"),
    (lambda m: al.alti_logit(m, TOKENS, None, tiny.logits(m, TOKENS)[-1].argmax()), "same token"),
    (lambda m: al.alti_logit(m, TOKENS, [5, 6]), "could be an answer with its incorrect one"),
    (lambda m: al.alti_logit(m, TOKENS, 61), "outside the vocabulary"),
    (lambda m: al.alti_logit(m, TOKENS, 5, -1), "outside the vocabulary"),
    (lambda m: al.alti_logit(m, TOKENS, 5, pos=8), "position 8 is out of range.*-8 to 7"),
    (lambda m: al.alti_logit(m, TOKENS, 5, pos=-9), "out of range"),
    (lambda m: al.alti_logit(m, TOKENS, 5, pos=1.5), "must be a position"),
    (lambda m: al.alti_logit(m, [TOKENS] * 2, [5, 6, 7]), "3 entries for 2 inputs"),
    (lambda m: al.alti_logit(m, TOKENS, 5, target=[6]), "without them"),
    (lambda m: al.alti_logit(m, TOKENS, prefix=[6]), "encoder-decoders"),
    (lambda m: al.alti_plus(m, tiny.ids(48)), "fills the model's context"),
    (lambda m: al.alti("gpt2", TOKENS), r"al\.load\('gpt2'\)"),
]


@tiny.on_each_host
@pytest.mark.parametrize(("call", "message"), BAD)
def test_bad_input(make, call, message):
    with pytest.raises(al.AltiError, match=message):
        call(make("llama"))


@tiny.on_each_host
def test_the_model_is_as_before_after_success_and_after_errors(make):
    model, failing = make("gpt2"), []

    def users(activation, hook):
        if failing:
            raise failing[0]

    model.add_hook("blocks.1.attn.hook_z", users)
    logits = tiny.logits(model, TOKENS)
    before = state(model)
    (
        al.alti(model, TOKENS),
        al.alti_logit(model, TOKENS),
        al.alti_plus(model, TOKENS, max_new_tokens=2),
    )
    for error in (RuntimeError, KeyboardInterrupt):
        failing[:] = [error()]
        with pytest.raises(error):
            al.alti(model, TOKENS)
    failing.clear()
    assert state(model) == before
    assert torch.equal(tiny.logits(model, TOKENS), logits)


@tiny.on_each_host
@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("explain", [al.alti, al.alti_logit])
def test_nan_names_its_layer(make, layer, value, explain):
    model = make("gpt2")
    model.blocks[layer].attn.b_O.data[0] = value
    with pytest.raises(al.AltiError, match=f"layer {layer}.*NaN.*float32"):
        explain(model, TOKENS)


def test_train_mode_is_refused_only_with_dropout():
    model = tiny.hugging_face("bert").train()
    with pytest.raises(al.AltiError, match=r"train mode.*model\.eval\(\)"):
        al.alti(model, TOKENS)
    assert model.training
    calm = tiny.hugging_face("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    tiny.same_numbers(al.alti(calm.train(), TOKENS), al.alti(model.eval(), TOKENS))


@tiny.needs_bridge
def test_train_mode_on_a_bridge():
    with pytest.raises(al.AltiError, match="train mode"):
        al.alti(tiny.bridge("gpt2").train(), TOKENS)


def test_a_request_that_cannot_fit_is_refused_with_the_option_that_would(monkeypatch):
    model = tiny.hugging_face("bert", max_position_embeddings=2000, num_hidden_layers=24)
    al.load(model).forward = None
    monkeypatch.setattr(memory, "available", lambda device: 400_000_000)
    with pytest.raises(al.AltiError, match=r'about 0\.432 GB.*0\.4 GB is free.*keep="rollout"'):
        al.alti(model, tiny.ids(2000))
    monkeypatch.setattr(memory, "available", lambda device: 1_000_000)
    with pytest.raises(al.AltiError, match="Shorten the input"):
        al.alti(model, tiny.ids(2000))
