"""What is explained is this model's own value, in this thread's own run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, same_numbers, total

import alti_lens as al
from alti_lens.host import rounding
from alti_lens.request import memory

TOKENS = tiny.ids(8)


class LowRank(torch.nn.Module):
    """An adapter as peft makes them: `weight` is the base layer's."""

    def __init__(self, base, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.base, self.weight, self.bias = base, base.weight, base.bias
        shapes = (base.in_features, 2), (2, base.out_features)
        self.down, self.up = (0.3 * torch.randn(shape, generator=generator) for shape in shapes)

    def forward(self, u):
        return self.base(u) + u @ self.down @ self.up


@given(
    st.sampled_from(
        [
            ("bert", "cls.predictions.decoder"),
            ("bert", "cls.predictions.transform.dense"),
            ("bert", "bert.encoder.layer.1.attention.output.dense"),
            ("bert_classifier", "classifier"),
            ("bert_classifier", "bert.pooler.dense"),
            ("t5", "lm_head"),
        ]
    ),
    st.integers(0, 9),
)
def test_an_adapted_layer_gives_what_its_merged_weights_give(case, seed):
    family, path = case
    model, merged = tiny.hugging_face(family), tiny.hugging_face(family)
    model.set_submodule(path, adapter := LowRank(model.get_submodule(path), seed))
    layer = merged.get_submodule(path)
    layer.weight = torch.nn.Parameter(layer.weight + (adapter.down @ adapter.up).T)
    same_numbers(*(al.alti_logit(m, TOKENS, 2, 1, pos=0) for m in (model, merged)), 1e-4)


def test_a_head_that_does_more_than_its_weights_is_refused():
    model = tiny.hugging_face("bert_classifier")

    class Tempered(type(model)):
        def forward(self, *args, **options):
            output = super().forward(*args, **options)
            output.logits = output.logits.relu()
            return output

    model.__class__ = Tempered
    with pytest.raises(al.AltiError, match="logits are not"):
        al.alti_logit(model, TOKENS)
    model = tiny.hugging_face("bert")
    model.cls.predictions.decoder = torch.nn.Sequential(
        model.cls.predictions.decoder, torch.nn.ReLU()
    )
    with pytest.raises(al.AltiError, match="logits are not"):
        al.alti_logit(model, TOKENS, pos=1)


@tiny.on_each_host
def test_threads_get_their_own_results_beside_plain_passes(make):
    model, done = make("gpt2"), threading.Event()
    calls = [al.alti, al.alti_logit, lambda *a: al.attribute(*a, method="gradient-norm")]

    def pass_after_pass():
        while not done.is_set():
            tiny.logits(model, tiny.ids(8, seed=99))

    @given(st.lists(st.tuples(st.sampled_from(calls), st.integers(0, 9)), min_size=2, max_size=4))
    def check(jobs):
        alone = [call(model, tiny.ids(8, seed)) for call, seed in jobs]
        with ThreadPoolExecutor(len(jobs)) as pool:
            together = list(pool.map(lambda job: job[0](model, tiny.ids(8, job[1])), jobs))
        for a, b in zip(alone, together, strict=True):
            same_numbers(a, b)
            assert a.info == b.info

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(pass_after_pass)
        try:
            check()
        finally:
            done.set()
        other.result()


@pytest.mark.parametrize("how", ["in place", "wrapped", "forward"])
def test_a_compiled_model_is_explained_as_it_was(how):
    model = tiny.hugging_face("bert")
    expected = al.alti_logit(model, TOKENS, pos=1)
    if how == "in place":
        model.compile(backend="eager")
    elif how == "wrapped":
        model = torch.compile(model, backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    logits = tiny.logits(model, TOKENS)
    same_numbers(why := al.alti_logit(model, TOKENS, pos=1), expected)
    close(total(why), logits[1].max(), 1e-4)


def test_the_newer_tf32_switch_is_read():
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    try:
        for matmul.fp32_precision in ("tf32", "ieee"):
            assert rounding._uses_tf32() is (matmul.fp32_precision == "tf32")
    finally:
        matmul.fp32_precision = before


def test_the_hubs_commit_is_recorded(gpt2):
    assert len(al.alti(gpt2, "The").info.revision) == 40


def test_the_memory_estimate_counts_the_explained_positions(monkeypatch):
    model = tiny.hugging_face("bert", max_position_embeddings=1200)
    monkeypatch.setattr(memory, "available", lambda device: 200_000_000)
    assert al.alti_logit(model, tiny.ids(1200), pos=5).pos == 5
    with pytest.raises(al.AltiError, match="fewer positions"):
        al.alti_logit(model, tiny.ids(1200), pos=slice(None))
