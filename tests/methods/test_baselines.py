"""`al.attribute`, against each method's definition on the plain Hugging Face model."""

import re
from itertools import product

import pytest
import tiny
import torch
import transformers
from tiny import close

import alti_lens as al
from alti_lens.equations.support import MLP_WEIGHT
from alti_lens.methods import registry

IDS = tiny.ids(7)


def logit(model, embedded):
    logits = model(inputs_embeds=embedded[None]).logits[0, -1]
    return logits[5] - logits[9]


@tiny.needs_bridge
@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
def test_gradients_and_erasure_follow_their_definitions(family):
    model, plain = tiny.bridge(family), tiny.hugging_face(family)
    embedded = plain.get_input_embeddings()(IDS).detach().requires_grad_()
    whole = logit(plain, embedded)
    (slope,) = torch.autograd.grad(whole, embedded)
    erased = [logit(plain, embedded * (torch.arange(7) != k)[:, None]) for k in range(7)]
    expected = {
        "gradient-norm": slope.abs().sum(1),
        "gradient-x-input": (slope * embedded).sum(1),
        "erasure-zero": whole - torch.stack(erased),
    }
    for method, scores in expected.items():
        close(al.attribute(model, IDS, 5, 9, method=method).scores, scores.detach(), 2e-4)


def test_erasure_hides_a_token_as_hugging_faces_mask_does(gpt2):
    plain = transformers.AutoModelForCausalLM.from_pretrained("gpt2", attn_implementation="eager")
    ids, (are, is_) = torch.tensor([464, 8251, 284, 262, 13447]), (389, 318)
    masks = torch.cat([torch.ones(1, 5), 1 - torch.eye(5)]).long()
    found = plain(ids.expand(6, 5), attention_mask=masks).logits[:, -1].softmax(-1).detach()
    gaps = found[:, are] - found[:, is_]
    close(al.attribute(gpt2, ids, are, is_, method="erasure").scores, gaps[0] - gaps[1:], 1e-4)


@tiny.needs_bridge
def test_integrated_gradients_sum_to_the_change_in_the_logit():
    plain = tiny.hugging_face("gpt2")
    embedded = plain.get_input_embeddings()(IDS)
    found = al.attribute(
        tiny.bridge("gpt2"), IDS, 5, 9, method="integrated-gradients-signed", steps=128
    )
    close(found.scores.sum(), (logit(plain, embedded) - logit(plain, 0 * embedded)).detach(), 1e-3)


def test_a_classifier_integrates_from_masks(small):
    model = small("bert_classifier")
    found = al.attribute(
        model, "a fine film", 1, 2, method="integrated-gradients-signed", steps=128
    )
    full, blank = (
        tiny.logits(model, model.tokenizer(text)["input_ids"])
        for text in ("a fine film", "[MASK] [MASK] [MASK]")
    )
    close(found.scores.sum(), full[1] - full[2] - blank[1] + blank[2], 1e-3)
    assert found.scores[0] == found.scores[-1] == 0


@pytest.mark.parametrize("family", tiny.CLASSIFIERS)
def test_without_biases_the_frozen_linear_split_sums_to_the_logit(family):
    model = tiny.hugging_face(family)
    for name, weight in model.named_parameters():
        weight.data *= not name.endswith("bias")
    rows = [IDS, IDS[:3]]
    for found, row in zip(
        al.attribute(model, rows, 0, 2, method="frozen-linear"), rows, strict=True
    ):
        logits = tiny.logits(model, row)
        close(found.scores.sum(), logits[0] - logits[2], 1e-4)


@tiny.every(tiny.DECODERS, tiny.ENCODERS, tiny.TRANSLATORS)
def test_frozen_linear_needs_no_bias_term_in_a_model_without_biases(make, family):
    model = make(family)
    decoder = [1 if "t5" in family else 2] if family in tiny.TRANSLATORS else None
    exact = al.attribute(model, IDS, 5, pos=0 if decoder else 4, method="frozen-linear", paper=True)
    close(
        exact.scores.sum() + exact.bias,
        tiny.logits(model, IDS, decoder)[0 if decoder else 4, 5],
        1e-4,
    )
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if (
            re.search(r"(bias|\.b|\._?b_\w+)$", name)
            and weight.is_floating_point()
            and weight.ndim < 3
        ):
            weight.data.zero_()
    if family != "gpt_oss":  # Its experts add 1 to a branch.
        close(
            al.attribute(
                model, IDS, 5, pos=0 if decoder else 4, method="frozen-linear", paper=True
            ).bias,
            0.0,
            1e-4,
        )


def test_frozen_linear_is_the_model_run_with_its_gates_held():
    model = tiny.hugging_face("bert_classifier", attn_implementation="sdpa")
    plain, held = tiny.hugging_face("bert_classifier"), {}

    def hold(module, args, output):
        if isinstance(module, torch.nn.LayerNorm):
            sigma = held.setdefault(module, (args[0].var(-1, False, True) + module.eps).sqrt())
            return (args[0] - args[0].mean(-1, True)) / sigma * module.weight + module.bias
        if hasattr(module, "value"):
            values = module.value(args[0]).view(1, 7, 4, 8).transpose(1, 2)
            return (held.setdefault(module, output[1]) @ values).transpose(1, 2).flatten(2), None
        return args[0] * held.setdefault(module, output / args[0])

    for name, module in plain.bert.named_modules():
        if not name.startswith("embeddings") and name.endswith(
            ("LayerNorm", "self", "act_fn", "activation")
        ):
            module.register_forward_hook(hold)

    def logit(kept):
        with plain.bert.embeddings.register_forward_hook(lambda *a: a[2] * kept[:, None]):
            return tiny.logits(plain, IDS, output_attentions=True)[1]

    whole = logit(torch.ones(7))
    result = al.attribute(model, IDS, 1, method="frozen-linear", paper=True)
    close(result.scores, torch.stack([whole - logit(1 - row) for row in torch.eye(7)]), 1e-4)
    close(result.bias, logit(torch.zeros(7)), 1e-4)


def test_a_step_that_cannot_be_held_linear_is_refused():
    model = tiny.hugging_face("bert_classifier")
    model.bert.encoder.layer[1].intermediate.intermediate_act_fn = torch.nn.Softsign()
    model.bert.encoder.layer[1].intermediate.intermediate_act_fn.forward = torch.sin
    with pytest.raises(al.AltiError, match="could not be held linear"):
        al.attribute(model, IDS, method="frozen-linear")


def test_frozen_linear_finds_the_year_that_the_mlps_compare(gpt2):
    firsts = []
    for noun, year in product(("war", "trip"), (1732, 1817, 1164, 1585, 1349, 1623)):
        later, earlier = (
            {f"{k:02}" for k in ks} for ks in (range(year % 100 + 1, 100), range(2, year % 100 + 1))
        )
        text = f"The {noun} lasted from the year {year} to the year {year // 100}"
        result = al.attribute(gpt2, text, later, earlier, method="frozen-linear")
        firsts.append(result.top(1)[0].token == str(year)[2:])
    assert sum(firsts) >= 0.75 * len(firsts)


def test_attention_rollout_follows_its_definition():
    model = tiny.hugging_face("bert_classifier")
    product = torch.eye(7)
    for pattern in model(IDS[None], output_attentions=True).attentions:
        product = (pattern[0].mean(0) + torch.eye(7)) / 2 @ product
    close(al.attribute(model, IDS, method="attention-rollout").scores, product[0].detach())


@tiny.on_each_host
def test_the_alti_methods_are_the_main_calls(make):
    model = make("gpt2")
    why, mix = al.alti_logit(model, IDS, 5, 9, pos=4, paper=True), al.alti(model, IDS, paper=True)
    routes = [torch.eye(7)] * 2 + [mix.rollout(1, stop) for stop in (2, 3)]
    support = why.embed * torch.eye(7)[4]
    for k in range(3):
        support += (why.direct[k].sum(0) @ routes[k]).relu()
        support += (MLP_WEIGHT * why.mlp[k] * routes[k + 1][4]).relu()
    expected = {
        "alti": mix.rollout()[4],
        "l2-norm": al.alti(model, IDS, measure="l2_norm", paper=True).rollout()[4],
        "alti-logit": why.scores,
        "logit": why.unrouted,
        "alti-logit-support": support,
    }
    for method, scores in expected.items():
        close(al.attribute(model, IDS, 5, 9, method=method, pos=4, paper=True).scores, scores)


@tiny.on_each_host
@pytest.mark.parametrize("method", [m for m in registry.methods("tokens") if m != "random"])
def test_a_batch_equals_its_rows_and_leaves_the_model_alone(make, method):
    model, rows = make("gpt2"), [IDS, IDS[:3], IDS[2:]]
    options = {"steps": 4} if "integrated" in method else {}
    with torch.inference_mode():
        batch = al.attribute(model, rows, method=method, **options)
    for found, row in zip(batch, rows, strict=True):
        top = int(tiny.logits(model, row)[-1].argmax())
        close(found.scores, al.attribute(model, row, top, method=method, **options).scores, 2e-4)
    assert all(weight.grad is None for weight in model.parameters())
    assert al.alti(model, IDS).info.hooks == ()


@tiny.every(tiny.DECODERS)
def test_every_family_can_be_differentiated_and_erased(make, family):
    model, rows = make(family), [IDS, IDS[:1]]
    for method in ("gradient-x-input", "erasure"):
        for found, row in zip(al.attribute(model, rows, 5, method=method), rows, strict=True):
            close(found.scores, al.attribute(model, row, 5, method=method).scores, 2e-4)
    assert al.attribute(model, IDS, 5, method="erasure").scores[-4:].ne(0).all()


@tiny.on_each_host
def test_gradients_follow_the_users_hooks(make):
    model = make("gpt2")
    silenced = [(f"blocks.{k}.attn.hook_z", lambda z, hook: z * 0) for k in range(3)]
    with model.hooks(silenced):
        scores = al.attribute(model, IDS, 5, method="gradient-norm").scores
    assert scores[:-1].sum() == 0 < scores[-1]


@pytest.fixture(scope="module")
def tiny_gpt2():
    return tiny.HOSTS[0]("gpt2")


@pytest.fixture(scope="module")
def by_own_method(tiny_gpt2):
    return al.attribute(tiny_gpt2, IDS, 5, method=lambda model, ids, answer, _: ids * answer)


def test_a_users_function_gets_the_ids_and_the_answer(by_own_method):
    close(by_own_method.scores, IDS * 5)


def test_a_users_result_is_saved_and_read_back_equal(by_own_method, tmp_path):
    by_own_method.save(tmp_path / "result")
    assert al.read(tmp_path / "result") == by_own_method


def test_a_users_scores_are_in_the_table(by_own_method):
    assert by_own_method.to_frame().score.tolist() == (IDS * 5).tolist()


def test_the_name_of_a_users_function_is_escaped_in_html(by_own_method):
    assert "&lt;lambda&gt;" in by_own_method.to_html()


def test_a_users_function_that_returns_too_few_scores_is_refused(tiny_gpt2):
    with pytest.raises(al.AltiError, match="one finite score for each of the 7"):
        al.attribute(tiny_gpt2, IDS, method=lambda *_: [1.0])


def test_an_unknown_method_is_refused_with_the_known_ones(tiny_gpt2):
    with pytest.raises(al.AltiError, match="'gradient-norm'"):
        al.attribute(tiny_gpt2, IDS, method="gradient")
