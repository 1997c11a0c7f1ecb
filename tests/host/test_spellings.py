"""A hook or a metric is right or refused, however it is spelt."""

import copy
import warnings

import pandas
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import close

import alti_lens as al

TOKENS, MODEL = tiny.ids(7), tiny.hugging_face("llama")
V = torch.linspace(-1, 1, 32)
LAYER = tiny.randomise(torch.nn.Linear(32, 32))
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    SCRIPTED = torch.jit.script(LAYER)


def through_a_buffer(x):
    buffer = torch.zeros_like(x)
    buffer[...][...] = x
    return buffer


def onto_itself(x):
    x = x.clone()
    torch.add(x, LAYER(x), out=x)
    return x


def keeping_the_norm(x):
    x = x.clone()
    length = x.norm(dim=-1, keepdim=True)
    x += V
    x *= length / x.norm(dim=-1, keepdim=True)
    return x


# Each function, and its other spellings with whether they have to work.
SPELLINGS = {
    lambda x: x: {
        lambda x: x.detach().clone(): True,
        lambda x: copy.deepcopy(x.clone()): True,
        lambda x: torch.as_tensor(x).data: True,
        lambda x: torch.from_numpy(x.numpy()): False,
        lambda x: torch.tensor(x.tolist()): False,
        lambda x: torch.fft.irfft(torch.fft.rfft(x)): True,
        lambda x: (torch.complex(x, x * 0) * 1j).imag * 1.0: True,
        lambda x: torch.add(x, 0, out=torch.empty(0)): True,
        lambda x: torch.max(x[None], 0, out=(torch.empty(0), torch.empty(0).long())).values: True,
        through_a_buffer: False,
    },
    lambda x: x + LAYER(x): {
        lambda x: x.clone().add_(LAYER(x)): True,
        onto_itself: True,
        lambda x: x + SCRIPTED(x): False,
    },
    lambda x: x * x.flatten()[-1]: {
        lambda x: x * x.flatten()[-1].item(): False,
        lambda x: x * float(x.flatten()[-1]): False,
        lambda x: x * x.new_tensor([x.flatten()[-1]]): False,
    },
    lambda x: (x + V) * x.norm(dim=-1, keepdim=True) / (x + V).norm(dim=-1, keepdim=True): {
        keeping_the_norm: True
    },
}
STEPS = [(usual, odd, works) for usual, odds in SPELLINGS.items() for odd, works in odds.items()]


def edited(edit):
    def hook(_module, _inputs, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    return MODEL.model.layers[1].register_forward_hook(hook)


def as_hook(function):
    with edited(lambda x: function(x) + V):
        return al.alti_logit(MODEL, TOKENS, 5)


def as_metric(function):
    return al.alti_logit(
        MODEL, TOKENS, metric=lambda x: function(x) @ V, at="blocks.1.hook_resid_post"
    )


@pytest.mark.parametrize("explain", [as_hook, as_metric])
@settings(max_examples=60)
@given(first=st.sampled_from(STEPS), second=st.sampled_from(STEPS))
def test_two_spellings_of_one_function(explain, first, second):
    expected = explain(lambda x: second[0](first[0](x)))
    try:
        found = explain(lambda x: second[1](first[1](x)))
    except al.AltiError as error:
        assert not (first[2] and second[2]), error  # noqa: PT017
    else:
        close(found.scores, expected.scores, 1e-3 * (1 + float(expected.scores.abs().max())))


@pytest.mark.parametrize("explain", [as_hook, as_metric])
@pytest.mark.parametrize(("usual", "odd"), [step[:2] for step in STEPS if step[2]])
def test_each_spelling_that_has_to_work(explain, usual, odd):
    close(explain(odd).scores, explain(usual).scores, 1e-3)


def test_a_hooks_state_is_left_as_one_pass_leaves_it():
    ours, theirs, decaying = torch.nn.BatchNorm1d(32), torch.nn.BatchNorm1d(32), torch.ones(())

    def stateful(x):
        result = ours(x[0])[None] * decaying
        decaying.mul_(0.5)
        return result

    with edited(lambda x: theirs(x[0])[None]):
        logit = tiny.logits(MODEL, TOKENS)[-1, 5]
    with edited(stateful):
        close(tiny.total(al.alti_logit(MODEL, TOKENS, 5)), logit, 1e-4)
    close(ours.running_var, theirs.running_var)
    assert decaying == 0.5


def at_the_end(x):
    x[:, -1] += V
    return x


@pytest.mark.parametrize(
    ("edit", "works"),
    [
        (lambda x: x + V, True),
        (lambda x: torch.cat([x[:, :1] + V, x[:, 1:]], 1), True),
        (at_the_end, False),
        (lambda x: x - x.mean(1, keepdim=True), False),
    ],
)
def test_a_hook_never_acts_on_our_padding(edit, works, tmp_path):
    with edited(edit):
        alone = al.alti_logit(MODEL, TOKENS[:4], 5)
        if works:
            tiny.same_numbers(al.alti_logit(MODEL, [TOKENS, TOKENS[:4]], 5)[1], alone, 1e-4)
        else:
            with pytest.raises(al.AltiError, match="padding"):
                al.alti_logit(MODEL, [TOKENS, TOKENS[:4]], 5)


@pytest.mark.skipif(not tiny.HAS_BRIDGE, reason="a folder gets hook points only from the bridge")
def test_a_run_under_a_hook_gives_each_row_its_own_pass(folder, tmp_path):
    model, texts = al.load(folder("gpt2"), device="cpu"), ["The keys to the", "A dog"]
    with model.hooks([("blocks.1.hook_resid_pre", lambda x, hook: at_the_end(x))]):
        al.run(model, texts, tmp_path, progress=False)
        expected = al.alti_logit(model, texts[1])
    close(expected.scores, pandas.read_parquet(tmp_path).scores[1].tolist())


def test_a_run_does_not_resume_under_a_feature_that_is_also_off(small, tmp_path):
    def run(feature):
        how = {"metric": lambda x: (x - 1e3).relu()[feature], "at": "blocks.1.hook_resid_pre"}
        return al.run(small("gpt2"), ["The keys"], tmp_path, progress=False, **how)

    assert run(3).failed == run(3).failed == 0
    with pytest.raises(al.AltiError, match="another metric"):
        run(4)


def test_what_a_name_cannot_tell_is_refused_or_measured():
    register = torch.nn.modules.module.register_module_forward_hook
    with register(lambda *_: None), pytest.raises(al.AltiError, match="global hook"):
        al.alti(MODEL, TOKENS)
    with pytest.raises(al.AltiError, match="each pair of positions"):
        al.attribute(MODEL, TOKENS, metric=lambda x: x[0], at="blocks.1.attn.hook_pattern")
    model = tiny.hugging_face("llama", attn_implementation="sdpa")
    for layer in model.model.layers:
        layer.self_attn.is_causal = False
    close(al.alti_logit(model, TOKENS, 5, pos=2).logit, tiny.logits(model, TOKENS)[2, 5], 1e-4)
    assert al.alti(model, TOKENS).layers.triu(1).any()
