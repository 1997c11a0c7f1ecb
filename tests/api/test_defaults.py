"""The default book-keeping: what belongs to no token is booked to none."""

import json

import naive
import pandas
import pytest
import tiny
import torch
from tiny import close, total

import alti_lens as al
from alti_lens import cli
from alti_lens.equations.value_support import OWN_WEIGHT

TOKENS = tiny.ids(7)
WITH_BOS = [0, *TOKENS.tolist()]
IOI = "When Mary and John went to the store, John gave a drink to"


def by_hand(model):
    """Process a GPT-2's weights as TransformerLens does, with no code of its or ours."""
    with torch.no_grad():
        model.lm_head.weight = torch.nn.Parameter(
            model.lm_head.weight - model.lm_head.weight.mean(0)
        )
        for block in model.transformer.h:
            attention = block.attn
            constant = (attention.c_attn.bias + block.ln_1.bias @ attention.c_attn.weight)[64:]
            attention.c_attn.bias[64:] -= constant
            attention.c_proj.bias += constant @ attention.c_proj.weight
            for writer in (attention.c_proj, block.mlp.c_proj):
                writer.weight -= writer.weight.mean(-1, keepdim=True)
                writer.bias -= writer.bias.mean()
        for table in (model.transformer.wte, model.transformer.wpe):
            table.weight -= table.weight.mean(-1, keepdim=True)
    return model


@pytest.mark.parametrize("ids", [TOKENS.tolist(), WITH_BOS])
def test_the_default_is_the_papers_form_on_processed_weights_with_the_sink_apart(ids):
    model, processed = tiny.hugging_face("gpt2"), by_hand(tiny.hugging_face("gpt2"))
    why, expected = al.alti_logit(model, ids, 5), al.alti_logit(processed, ids, 5, paper=True)
    close(why.unrouted[1:], expected.unrouted[1:], 1e-4)
    close(why.mlp, expected.mlp, 1e-4)
    close(why.scores[0], 0.0 if ids[0] == 0 else expected.unrouted[0], 1e-4)
    close(why.scores.sum() + why.sink, expected.scores.sum(), 1e-4)
    close(total(why), tiny.logits(model, ids)[-1, 5], 1e-4)
    close(why.logit, total(why), 1e-4)
    close(al.alti(model, ids).layers, al.alti(processed, ids, paper=True).layers, 1e-4)


@tiny.every(tiny.DECODERS)
def test_heads_stay_what_each_head_wrote(make, family):
    model = make(family)
    why, raw = (al.alti_logit(model, WITH_BOS, 5, 6, paper=paper) for paper in (False, True))
    close(why.heads, raw.heads, 1e-4)
    close(total(why), total(raw), 1e-4)


def test_the_first_position_counts_for_no_span():
    model = tiny.hugging_face("llama")
    out, rows = al.alti_plus(model, TOKENS, [5, 6]), al.alti(model, [*TOKENS, 5]).rollout()[-2:]
    close(out.sink, rows[:, 0])
    close(out.share([0, 1]), rows[:, 1])
    close(out.merge({"start": [0, 1]}).share([0]), rows[:, 1])
    close(out.share() + out.sink + out.prefix.sum(1), [1.0, 1.0])
    mix = al.alti(model, TOKENS)
    close(mix.merge({"start": [0, 1]}).scores[0], mix.rollout()[-1, 1])


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_value_support_is_its_equation(family):
    """By the gradient of a plain model whose patterns, norms and gates are held by hand."""
    model, values = tiny.hugging_face(family, num_key_value_heads=4), []
    found = al.attribute(model, TOKENS, 5, 6)
    assert found.method == "value-support"
    own = al.attribute(model, TOKENS, 5, 6, method="frozen-linear").scores[-1]
    blocks = model.transformer.h if family == "gpt2" else model.model.layers
    for block in blocks:
        layer = block.attn.c_attn if family == "gpt2" else block.self_attn.v_proj
        constant = layer(block.ln_1.bias)[64:].detach() if family == "gpt2" else 0
        layer.register_forward_hook(lambda _, __, output, c=constant: values.append((output, c)))
    with naive.held_linear(model):
        logits = model(TOKENS[None]).logits[0, -1]
    gradients = torch.autograd.grad(logits[5] - logits[6], [output for output, _ in values])
    squares = torch.zeros(7)
    for (output, constant), gradient in zip(values, gradients, strict=True):
        sent = (output[0, :, -32:].detach() - constant) * gradient[0, :, -32:]
        squares += sent.view(7, 4, 8).sum(-1).relu().square().sum(-1)
    squares[-1] += (OWN_WEIGHT * own.relu()) ** 2
    close(found.scores, squares.sqrt(), 1e-4)


@tiny.every(tiny.DECODERS)
def test_the_default_attribution_is_the_same_in_a_batch(make, family):
    model = make(family)
    batch = al.attribute(model, [TOKENS, TOKENS[:4]], 5)
    close(batch[1].scores, al.attribute(model, TOKENS[:4], 5).scores, 1e-4)
    assert batch[0].scores.any()


def test_a_tokens_estimate_is_its_real_patch():
    model, corrupted = tiny.hugging_face("llama"), TOKENS.clone()
    corrupted[5] = 9
    methods = ["attribution_patching", "activation_patching"]
    estimate, real = al.compare(model, TOKENS, corrupted, 5, 6, methods=methods).token_scores
    close(estimate, real, 0.1 * float(real.abs().max()))


@pytest.mark.parametrize("name", ["alti_logit", "attribute"])
def test_on_gpt2_the_plainest_call_names_the_right_token(gpt2, name):
    assert getattr(al, name)(gpt2, IOI, " Mary").top(1)[0].token == " Mary"


def test_the_bos_is_not_ranked(gpt2):
    assert "<|endoftext|>" not in [ranked.token for ranked in al.alti(gpt2, IOI).top(99)]


def test_the_papers_form_adds_no_bos(gpt2):
    assert not al.alti(gpt2, IOI, paper=True).info.bos


each_method = pytest.mark.parametrize(
    ("method", "paper"), [("alti-logit", True), ("best", False), ("attnlrp", False)]
)


@each_method
def test_a_run_has_the_scores_of_attribute(small, tmp_path, method, paper):
    model, rows = small("gpt2"), [{"text": "The keys to", "answer": "the"}]
    expected = al.attribute(model, "The keys to", " the", method=method, paper=paper)
    al.run(model, rows, tmp_path, method=method, paper=paper, progress=False)
    close(expected.scores, pandas.read_parquet(tmp_path).scores[0].tolist(), 1e-4)


@each_method
def test_the_command_prints_the_scores_of_attribute(small, folder, capsys, method, paper):
    expected = al.attribute(small("gpt2"), "The keys to", " the", method=method, paper=paper)
    flags = ["--answer", " the", "--method", method, "--json"]
    if paper:
        flags.append("--paper")
    assert cli.main(["explain", "The keys to", "--model", folder("gpt2"), *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    close(expected.scores, printed["scores"], 1e-4)
    assert printed["info"]["paper"] == paper


@each_method
def test_the_page_says_whether_the_numbers_are_the_papers(small, method, paper):
    found = al.attribute(small("gpt2"), "The keys to", " the", method=method, paper=paper)
    assert ("papers" in found.to_html()) == paper
