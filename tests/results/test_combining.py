"""Named spans combine by name, and unlike results are warned of."""

from pathlib import Path

import numpy
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tiny import close, total

import alti_lens as al
from alti_lens.evals import statistics
from alti_lens.results import storage

MODEL = tiny.HOSTS[0]("gpt2")
TOKENS = tiny.ids(7)
VERBS = {
    "alti": al.alti,
    "logit": lambda model, ids: al.alti_logit(model, ids, 5, 6),
    "plus": lambda model, ids: al.alti_plus(model, ids, [4, 5]),
    "attribute": lambda model, ids: al.attribute(model, ids, 5, method="gradient-norm"),
}
ROW = st.integers(2, 9).flatmap(lambda n: st.permutations(range(n)))


@pytest.mark.parametrize("verb", VERBS)
@given(st.lists(ROW, min_size=2, max_size=4))
def test_named_spans_combine_by_name_at_any_place_and_length(verb, rows):
    results = [VERBS[verb](MODEL, tiny.ids(len(row), k)) for k, row in enumerate(rows)]
    merged = al.Batch(
        r.merge({"IO": row[0], "S": row[1]}) for r, row in zip(results, rows, strict=True)
    )
    mean, difference = merged.mean(), merged[0] - merged[1]
    for k, name in enumerate(("IO", "S")):
        each = torch.stack([r.scores[row[k]] for r, row in zip(results, rows, strict=True)])
        close(mean.scores[mean.str_tokens.index(name)], each.mean())
        close(difference.scores[difference.str_tokens.index(name)], each[0] - each[1])
    close(mean.scores.sum(), torch.stack([r.scores.sum() for r in results]).mean())
    close(merged.mean("scores"), mean.scores)


def test_an_encoder_decoder_keeps_its_two_sides():
    model = tiny.hugging_face("t5")
    a, b = (al.alti_logit(model, tiny.ids(n), 5, prefix=tiny.ids(n - 2)) for n in (4, 6))
    mean = al.Batch([a.merge({"x": 0, "y": -1}), b.merge({"x": 2, "y": -2})]).mean()
    assert (mean.str_tokens, mean.n_source) == (["x", "(rest)", "y", "(rest of the prefix)"], 2)
    close(total(mean), mean.logit)


def test_other_names_are_refused():
    why = al.alti_logit(MODEL, TOKENS)
    for other in (why.merge({"S": 2}), why):
        with pytest.raises(al.AltiError, match="same named spans"):
            why.merge({"IO": 1}) - other


@pytest.mark.parametrize(
    ("other", "word"),
    [
        (lambda: al.alti_logit(MODEL, TOKENS, 5, 6, measure="l2_norm"), "measure"),
        (lambda: al.alti_logit(MODEL, TOKENS, 5, 6, invariant=False), "invariant"),
        (lambda: al.alti_logit(tiny.randomise(tiny.HOSTS[0]("gpt2"), 1), TOKENS, 5, 6), "weights"),
    ],
)
def test_unlike_results_are_warned_of(other, word):
    pair = al.Batch([al.alti_logit(MODEL, TOKENS, 5, 6), other()])
    for combine in (pair.mean, lambda: pair.mean("mlp"), lambda: pair[0] - pair[1]):
        with pytest.warns(al.AltiWarning, match=word):
            combine()


@pytest.mark.parametrize(
    ("answers", "options", "word"),
    [
        ((5,), {}, "a logit\\."),
        ((5,), {"metric": "logprob"}, "a log-probability"),
        ((5, 6), {"at": "blocks.1.hook_resid_post"}, "at blocks.1"),
    ],
)
def test_results_of_different_objectives_do_not_combine(answers, options, word):
    other = al.alti_logit(MODEL, TOKENS, *answers, **options)
    pair = al.Batch([al.alti_logit(MODEL, TOKENS, 5, 6), other])
    for combine in (pair.mean, lambda: pair.mean("mlp"), lambda: pair[0] - pair[1]):
        with pytest.raises(al.AltiError, match=f"one objective.*{word}"):
            combine()


def test_the_same_rows_have_the_same_interval_everywhere():
    rows = [tiny.ids(len(TOKENS), seed) for seed in range(5)]
    batch = al.alti_logit(MODEL, rows, 5, 6)
    values = batch.stack("heads")[:, 0, 0].numpy()
    expected = stats.t.interval(0.95, 4, values.mean(), stats.sem(values))
    compared = al.compare(MODEL, rows, None, 5, 6, methods="alti_logit").intervals()
    for found in (
        batch.intervals("heads").loc[0, ["low", "high"]],
        compared.alti_logit.iloc[0],
        statistics.mean(values).interval,
    ):
        assert list(found) == pytest.approx(expected, abs=1e-3)


def test_a_span_takes_any_kind_of_whole_number():
    why = al.alti_logit(MODEL, TOKENS)
    for span in (numpy.int64(2), torch.tensor(2), torch.tensor([2]), [numpy.int32(2)]):
        assert why.merge({"peak": span}) == why.merge({"peak": 2})
    with pytest.raises(al.AltiError, match="whole-number"):
        why.merge({"peak": 1.5})
    with pytest.raises(al.AltiError, match="alti_plus"):
        al.calibrate([why, why], [0, 1])


def test_spans_that_format_1_saved_combine_by_name():
    a, b = batch = al.read(Path(__file__).parents[1] / "formats/1-spans.safetensors")
    assert batch.mean().str_tokens == ["IO", "S", "(rest)"]
    close(batch.mean().scores[0], (a.scores[2] + b.scores[4]) / 2)


def test_a_large_batch_keeps_its_header_small(tmp_path):
    batch = al.Batch([*al.alti_logit(MODEL, [TOKENS, TOKENS[:3]])] * (storage._MOST_TENSORS // 10))
    batch.save(path := tmp_path / "large.safetensors")
    assert int.from_bytes(path.read_bytes()[:8], "little") < 1000
    assert al.read(path) == batch
