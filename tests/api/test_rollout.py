"""A decoder's default rollout, against the naive equations and on prompts with a known cause."""

from dataclasses import replace

import naive
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

import alti_lens as al

TOKENS = tiny.ids(9)
PARALLEL = ("pythia", "gptj", "phi", "falcon", "cohere")
EXAMPLES = [" apple: river,", " stone: cloud,", " tiger: piano,", " lemon: window,", " oak: pen,"]


def damped(matrix):
    weights = matrix * (0.25 + 0.75 * torch.eye(len(matrix)))
    return weights / weights.sum(-1, keepdim=True)


def squared(matrix):
    return matrix**2 / (matrix**2).sum(-1, keepdim=True)


def naive_layers(model, family):
    """ALTI's matrices on the raw weights. A parallel MLP joins the residual, and the whole."""
    steps, final = naive.decoder_steps(tiny.with_hook_points(model, family), family, TOKENS)
    if family in PARALLEL:
        outputs = [step.x for step in steps[1:]] + [final.double()]
        pairs = zip(steps, outputs, strict=True)
        steps = [replace(step, x=step.x + out - step.y, y=out) for step, out in pairs]
    return [naive.matrix(step) for step in steps]


@tiny.every(tiny.DECODERS)
def test_shares_are_the_product_of_the_damped_layers(make, family):
    model = make(family)
    layers = naive_layers(model, family)
    calibrated = layers if family in PARALLEL else [*map(damped, layers)]
    expected = naive.rollouts(calibrated)[-1]
    mix = al.alti(model, TOKENS, invariant=False)
    close(mix.layers, torch.stack(layers))
    close(mix.rollout(), expected)
    close(mix.rollout(1, 3), calibrated[2] @ calibrated[1])
    close(mix.scores[1:], expected[-1, 1:])
    close(al.alti(model, TOKENS, invariant=False, keep="rollout").rollout(), expected)
    out = al.alti_plus(model, TOKENS[:6], [*TOKENS[6:].tolist(), 5], invariant=False)
    close(out.source, expected[5:, :6])


@tiny.every(tiny.DECODERS)
def test_scores_are_routed_through_the_squared_layers(make, family):
    model = make(family)
    rollouts = naive.rollouts([*map(squared, naive_layers(model, family))])
    why = al.alti_logit(model, TOKENS, 5, 7, invariant=False)
    expected = torch.stack(
        [read.double() @ rollouts[k] for k, read in enumerate(why.direct.sum(1))]
    )
    close(why.by_layer[:, 1:], expected[:, 1:], 1e-4)


@pytest.mark.parametrize("family", ["llama", "pythia"])
def test_a_long_input_is_routed_like_its_stored_layers(family):
    """On a long input, a layer's matrix is made only when the scores are routed through it."""
    model, ids = tiny.hugging_face(family, max_position_embeddings=700), tiny.ids(700)
    mix, why = al.alti(model, ids), al.alti_logit(model, ids, 5, 7)
    rollouts = naive.rollouts([squared(layer.double()) for layer in mix.layers])
    expected = torch.stack(
        [read.double() @ rollouts[k] for k, read in enumerate(why.direct.sum(1))]
    )
    close(why.by_layer[:, 1:], expected[:, 1:], 1e-4)
    close(al.alti_plus(model, ids, [5]).source[0], mix.rollout()[-1], 1e-4)


def test_every_function_damps_an_edited_run_alike(tmp_path):
    model, vector = tiny.hugging_face("llama"), torch.randn(32)

    @given(st.integers(0, 2), st.integers(0, 8), st.floats(0.5, 8))
    def check(layer, position, size):
        added = size * vector * (torch.arange(9) == position)[:, None]

        def steer(_module, _inputs, output):
            return (output[0] + added, *output[1:]) if type(output) is tuple else output + added

        with model.model.layers[layer].register_forward_hook(steer):
            mix, lean = al.alti(model, TOKENS), al.alti(model, TOKENS, keep="rollout")
            out = al.alti_plus(model, TOKENS, [5])
        mix.save(tmp_path / "mix.safetensors")
        close(al.read(tmp_path / "mix.safetensors").rollout(), lean.rollout())
        close(out.source[0], mix.rollout()[-1])
        close(mix.scores.sum() + mix.sink + sum(mix.edits.values()), 1.0)

    check()


@tiny.every(tiny.ENCODERS)
def test_an_encoders_rollout_is_the_plain_product(make, family):
    mix = al.alti(make(family), TOKENS)
    close(mix.rollout(), mix.layers[2] @ mix.layers[1] @ mix.layers[0])


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_example_that_decides_is_on_top_wherever_it_stands(pretrained, name):
    spans = {str(k): text.strip() for k, text in enumerate(EXAMPLES)}
    for k, example in enumerate(EXAMPLES):
        key, value = example.rstrip(",").split(":")
        why = al.alti_logit(pretrained(name), f"Pairs:{''.join(EXAMPLES)}{key}:", value).merge(
            spans
        )
        assert next(one.token for one in why.top(20) if one.token in spans) == str(k)


def test_the_shares_are_nearer_to_the_truth_than_the_papers(gpt2, shared):
    data = shared / "data/xquad/xquad.en.first_half.json"
    table = al.evals.shares(gpt2, data, methods=["alti", "alti-paper"], lengths=[96], limit=8)
    truth, ours, papers = table.rows
    assert truth["distance"] == 0
    assert ours["distance"] < 0.8 * papers["distance"]


def test_the_true_shares_are_those_of_really_replacing_each_quarter(small, tmp_path, monkeypatch):
    model, window, other = small("gpt2"), list(range(10, 20)), list(range(50, 60))
    monkeypatch.setitem(al.evals.shares.__globals__, "_windows", lambda *_: ([window], [other]))
    (tmp_path / "texts.txt").write_text("Some words to cut into windows.\n" * 9)
    truth = al.evals.shares(model, tmp_path / "texts.txt", lengths=[10], limit=1).rows[0]

    def state(start, stop):
        ids = torch.tensor([window[:start] + other[start:stop] + window[stop:]])
        return tiny.hugging_face("gpt2", vocab_size=50257).transformer(ids)[0][0, -1].detach()

    moved = torch.stack([(state(k, k + 2) - state(0, 0)).norm() for k in (1, 3, 5, 7)])
    close(
        [truth[name] for name in ("first", "second", "third", "fourth")], moved / moved.sum(), 1e-4
    )
