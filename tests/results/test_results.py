"""Reading aids, tables and files."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, total

import alti_lens as al

TOKENS = tiny.ids(7)
KEYS = "The keys to the cabinet"
SAVED = Path(__file__).parents[1] / "formats"


@pytest.fixture(scope="module")
def model():
    return tiny.HOSTS[0]("gpt2")


@pytest.fixture(scope="module")
def results(model):
    return {
        "alti": al.alti(model, TOKENS),
        "lean": al.alti(model, TOKENS, keep="rollout"),
        "logit": al.alti_logit(model, TOKENS, 5, 6),
        "answer": al.alti_plus(model, TOKENS, [4, 5]),
        "translation": al.alti_plus(tiny.hugging_face("bart"), TOKENS, [4, 5, 2]),
        "routes": al.routes(model, TOKENS),
        "comparison": al.compare(model, TOKENS).add("mine", tokens=range(7)),
        "batches": al.alti_logit(model, [TOKENS, TOKENS[:3]], pos=slice(1, None)),
    }


@given(st.sets(st.integers(0, 6), min_size=1))
def test_in_any_span_sources_add_and_destinations_average(results, span):
    mix, why, span = results["alti"], results["logit"], sorted(span)
    merged = mix.merge({"span": span})
    k = merged.str_tokens.index("span")
    sources = [position for position in span if position]  # The sink counts for no span.
    close(merged.rollout()[k, k], mix.rollout()[span][:, sources].sum(1).mean())
    close(merged.scores.sum() + merged.sink, 1.0)
    if 0 not in span:
        close(merged.layers.sum(-1), torch.ones(3, 8 - len(span)))
    close(why.merge({"span": span}).scores[k], why.scores[span].sum())
    close(total(why.merge({"span": span})), why.logit)


@pytest.fixture(scope="module")
def tower(gpt2):
    return al.alti_logit(gpt2, "The Eiffel Tower, which isn't in 東京, is in")


def test_tokens_merge_into_words(tower):
    words = tower.merge()
    assert words.str_tokens == [
        *("<|endoftext|>", "The", " Eiffel", " Tower", ",", " which", " isn't", " in"),
        *(" 東", "京", ",", " is", " in"),
    ]
    close(words.scores[2], tower.scores[2:5].sum())


def test_a_span_is_found_whatever_its_case(tower):
    close(tower.merge({"subject": "the eiffel tower"}).scores[1], tower.scores[1:6].sum())


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ({"a": " in"}, "occurs 2 times"),
        ({"a": "Rome"}, "is not in"),
        ({"a": "Eiffel Tower", "b": "Tower"}, "share position"),
        ({"a": [99]}, "outside"),
    ],
)
def test_a_bad_span_is_refused(tower, spans, message):
    with pytest.raises(al.AltiError, match=message):
        tower.merge(spans)


def test_wordpiece_tokens_merge_into_words(pretrained):
    mix = al.alti(pretrained("google-bert/bert-base-uncased"), "Unbelievably snowboarding.")
    assert [w.strip() for w in mix.merge().str_tokens] == [
        "[CLS]",
        "unbelievably",
        "snowboarding",
        ".",
        "[SEP]",
    ]


def test_sentencepiece_tokens_merge_into_words(pretrained):
    out = al.alti_plus(pretrained("google-t5/t5-small"), "my friend", "mon ami").merge()
    assert out.target_tokens == [" mon", " ami", "</s>"]
    close(out.source.sum(1) + out.prefix.sum(1), torch.ones(3))


@pytest.fixture(scope="module")
def keys(gpt2):
    return al.alti(gpt2, KEYS)


def test_the_share_of_the_bos_is_its_entry_in_the_rollout(keys):
    assert keys.bos_share == pytest.approx(keys.rollout()[-1, 0].item())


def test_without_the_bos_the_other_shares_are_rescaled(keys):
    rest = keys.without_bos()
    assert rest.str_tokens == keys.str_tokens[1:]
    close(rest.scores, keys.scores[1:] / (1 - keys.bos_share))
    close(rest.rollout()[-1], rest.scores)


def test_without_the_bos_alti_plus_agrees_with_alti(gpt2, keys):
    close(al.alti_plus(gpt2, KEYS, " are").without_bos().source[0], keys.without_bos().scores)


def test_without_the_bos_the_parts_still_sum_to_the_logit(tower):
    close(total(tower.without_bos()), tower.logit, 1e-4)


def test_the_bos_is_dropped_only_once(keys):
    rest = keys.without_bos()
    assert rest.without_bos() is rest


@pytest.fixture(scope="module")
def pair(model):
    return al.alti(model, [TOKENS, TOKENS.roll(1)])


def test_a_difference_goes_number_by_number(pair):
    a, b = pair
    close((a - b).rollout(), a.rollout() - b.rollout())


def test_a_mean_goes_number_by_number(pair):
    a, b = pair
    close(pair.mean().rollout(), (a.rollout() + b.rollout()) / 2)


def test_a_difference_names_both_tokens_at_a_position(pair):
    assert (pair[0] - pair[1]).str_tokens[0] == f"<{TOKENS[0]}>|<{TOKENS[-1]}>"


def test_a_difference_has_no_window_of_the_rollout(pair):
    with pytest.raises(al.AltiError, match="would not mean the same"):
        (pair[0] - pair[1]).rollout(1)


def test_a_mean_over_different_answers_still_sums_to_its_logit(model):
    mean = al.alti_logit(model, [TOKENS, TOKENS.roll(1)], [5, 6]).mean()
    close(total(mean), mean.logit)
    assert (mean.answer, mean.answer_id) == ("<5>|<6>", None)


def test_a_ragged_batch_stacks_only_when_told_how(model):
    batch = al.alti_logit(model, [TOKENS, TOKENS[:3]])
    close(batch.mean("heads"), (batch[0].heads + batch[1].heads) / 2)
    assert batch.stack("by_layer", pad=torch.nan)[1].isnan().sum() == 3 * 4
    with pytest.raises(al.AltiError, match="pad="):
        batch.stack()
    with pytest.raises(al.AltiError, match="one length"):
        batch.mean()


def test_the_top_token_has_the_highest_score(results):
    why = results["logit"]
    assert why.top(1)[0] == (
        why.scores.argmax(),
        why.str_tokens[why.scores.argmax()],
        why.scores.max(),
    )


def test_a_negative_k_returns_the_lowest_heads(results):
    why = results["logit"]
    _, score = why.top_heads(-1)[0]
    assert score == why.heads.min()


def test_a_head_is_found_by_its_label(results):
    why = results["logit"]
    assert torch.equal(why.head("L2H1"), why.direct[2, 1])


def test_a_frame_has_a_column_for_each_axis(results):
    why = results["logit"]
    frame = why.to_frame("direct")
    assert list(frame) == ["layer", "head", "src", "token", "label", "score"]
    row = frame.query("label == 'L2H1' and src == 4").iloc[0]
    assert (row.score, row.token) == (why.direct[2, 1, 4], why.str_tokens[4])


def test_the_frame_of_a_translation_holds_source_and_prefix(results):
    shares = results["translation"].to_frame()
    assert shares.groupby("target").score.sum().tolist() == pytest.approx([1, 1, 1])


def test_the_frame_of_nested_batches_numbers_both_levels(results):
    assert results["batches"].to_frame().groupby(["row", "query"]).ngroups == 8


def test_every_result_has_a_frame(results):
    assert all(len(result.to_frame()) for result in results.values())


def test_every_result_reads_back_equal(results, tmp_path):
    path = tmp_path / "saved.safetensors"
    for result in [*results.values(), results["alti"].merge() - results["alti"].merge()]:
        result.save(path)
        assert al.read(path) == result
    assert al.read(path) != results["alti"]


def test_a_saved_result_is_no_larger_than_its_tensors(results, tmp_path):
    path = tmp_path / "saved.safetensors"
    results["alti"].save(path)
    header = int.from_bytes(path.read_bytes()[:8], "little") + 8
    assert (
        path.stat().st_size
        == header + results["alti"].layers.nbytes + results["alti"].scores.nbytes + 4
    )
    assert [p.name for p in tmp_path.iterdir()] == [path.name]


def test_a_file_of_format_1_opens_whole():
    mix, why, out, routes, comparison = al.read(SAVED / "1.safetensors")
    assert mix.str_tokens == ["The", " keys", " to"]
    assert (why.answer, why.info.model) == (" the", "gpt2")
    close(mix.layers.sum(-1), torch.ones(12, 3))
    close(total(why), why.logit, 1e-4)
    assert out.target_text == "Hallo"
    assert out.alignments()[0].target_word == "Hallo"
    close(routes.attention.sum((1, 3)) + routes.residual, torch.ones(12, 3))
    close(comparison.head_scores[1], why.heads, 1e-4)


def test_a_file_of_format_2_opens_with_the_numbers_that_it_was_saved_with():
    mix, why, out, routes, comparison, linear, cited = al.read(SAVED / "2.safetensors")
    close(why.scores, [-16.2828, -8.8952, -8.7026, -1.9446], 1e-4)
    assert why.info.paper
    assert why.sink == mix.sink == out.sink.sum() == 0
    assert mix.top(4)[0].position == mix.scores.argmax()
    assert len(mix.top(4)) == 4
    close(out.share(), out.source.sum(1))
    close(linear.scores.sum() + linear.bias, why.logit, 1e-3)
    assert cited.top(1)[0].source == "Bob is short."
    assert all(result.to_html(interactive=True) for result in (routes, comparison, cited))


def test_a_file_of_format_3_opens_whole():
    why, graph, test, look, seen = al.read(SAVED / "3.safetensors")
    close(why.scores, [-0.252, -0.0862, 0.3026], 1e-4)
    assert why.sink != 0
    close(graph.scores[0].sum(), graph.gap, 1e-3)
    close(test.whole - test.empty, graph.gap, 1e-3)
    close(look.score, sum(look.by_key.values()), 1e-3)
    assert seen.heatmap().shape == (60, 90)
    assert "data:image/jpeg" in seen.to_html()


def test_a_file_of_format_4_opens_whole():
    mix, placed, test, graph = al.read(SAVED / "4.safetensors")
    assert mix.info.rollout.damping == 0.25
    close(mix.rollout()[-1, 1:], mix.scores[1:])
    close(placed.scores_by_place.sum(-1), placed.scores)
    assert (test.ablate, test.invert, test.control.shape) == ("mean", True, (1,))
    close(graph.edges.query("receiver == 'objective'").score.sum(), float(graph.objective), 1e-4)


def test_a_mean_ablation_of_format_3_opens_as_the_pooled_mean_that_it_was():
    test = al.read(SAVED / "3-mean.safetensors")
    assert test.ablate == "pooled-mean"
    assert test.n_edges == (67,)


def test_shares_of_format_3_keep_the_rollout_that_they_were_saved_with():
    mix = al.read(SAVED / "3-alti.safetensors")
    close(mix.scores, [0.0, 0.1559, 0.1759, 0.0710, 0.0524, 0.3374], 1e-4)
    close(mix.rollout()[-1, 1:], mix.scores[1:])
    close(mix.rollout(2, 6)[-1], [0.0001, 0.0088, 0.0288, 0.0250, 0.0241, 0.9131], 1e-4)
    assert mix.info.bos_token == "<|endoftext|>"


def test_a_bad_file_gets_a_clear_error(results, tmp_path):
    path = tmp_path / "saved.safetensors"
    results["logit"].save(path)
    whole, tensors = (
        path.read_bytes(),
        {k: v.clone() for k, v in safetensors.torch.load_file(path).items()},
    )
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    newer = {"alti_lens": json.dumps({"format": 5})}
    for content, message in [
        (whole[:-10], "cut short"),
        (b"", "cut short"),
        (b"\x80\x04not a result", "not a saved result"),
        (safetensors.torch.save(tensors), "did not write it"),
        (safetensors.torch.save(tensors, newer), "format 5.*Upgrade"),
        (safetensors.torch.save(tensors | {"scores": torch.ones(2)}, metadata), "damaged"),
        (safetensors.torch.save({"scores": tensors["scores"]}, metadata), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(al.AltiError, match=message):
            al.read(path)


def test_a_missing_file_gets_a_clear_error(tmp_path):
    with pytest.raises(al.AltiError, match="no file"):
        al.read(tmp_path / "missing")


def test_a_failed_save_loses_nothing(results, tmp_path, monkeypatch):
    path = tmp_path / "saved.safetensors"
    results["alti"].save(path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(al.AltiError, match="No space left"):
        results["logit"].save(path)
    assert al.read(path) == results["alti"]
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_has_the_format_that_its_name_asks_for(model, tmp_path):
    why = al.alti_logit(model, TOKENS, 5, str_tokens=["=1+1", *"abcdef"])
    for ending, start in {
        "csv": "\ufeffsrc,token,score\n0,'=1+1",
        "svg": "<svg",
        "html": "<!",
    }.items():
        why.save(tmp_path / f"why.{ending}")
        assert (tmp_path / f"why.{ending}").read_text("utf-8").startswith(start)


@pytest.mark.parametrize("ending", ["pt", "GV", "gexf", "graphml", "h5", "ckpt", "jsonl"])
def test_a_format_that_we_do_not_write_is_refused(results, tmp_path, ending):
    with pytest.raises(al.AltiError, match=rf"saved as \.{ending.lower()}.*safetensors"):
        results["logit"].save(tmp_path / f"why.{ending}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["why", "run_0.5", "gpt2.large", "gpt2.xl", "a.v2", "a.L9H9"])
def test_an_ending_of_no_format_holds_the_whole_result(results, tmp_path, name):
    results["logit"].save(tmp_path / name)
    assert al.read(tmp_path / name) == results["logit"]


def test_each_result_of_a_batch_may_have_its_own_spans(model):
    batch, spans = al.alti_logit(model, [TOKENS, TOKENS[:4]], 5), [{"a": [5, 6]}, {"a": [1, 2]}]
    assert list(batch.merge(spans)) == [*map(al.LogitResult.merge, batch, spans)]
