"""A row's result is the same by every road, and only the model that began a run ends it."""

import html
import json
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import close

import alti_lens as al
from alti_lens import cli
from alti_lens.runs.workers import Worker

TEXTS = ["The keys to the cabinet", "The dog", "A b"]
WORDS = st.lists(
    st.sampled_from(["the", "keys", "café", "東", "1,5", "it's"]), min_size=1, max_size=6
)
ANSWERS = {
    "gpt2": [" are", ".", " is"],
    "llama": [" are", ","],
    "bert_classifier": ["LABEL_0", "LABEL_2"],
}


def table(model, rows, out, **options):
    al.run(model, rows, out, progress=False, **options)
    return pandas.read_parquet(out)


@pytest.mark.parametrize("family", ANSWERS)
@settings(max_examples=8)
@given(st.lists(WORDS.map(" ".join), min_size=1, max_size=4), st.randoms(), st.booleans())
def test_a_row_is_the_same_by_every_road(small, tmp_path_factory, family, texts, chance, left):
    model, home = small(family), tmp_path_factory.mktemp("roads")
    answers = [chance.choice(ANSWERS[family]) for _ in texts]
    alone = [al.alti_logit(model, *pair) for pair in zip(texts, answers, strict=True)]
    side = {"batch_first": True, "padding_side": "left" if left else "right", "padding_value": -1}
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(w.token_ids) for w in alone], **side)
    roads = [
        al.alti_logit(model, texts, answers, batch_tokens=chance.randint(1, 40)),
        al.alti_logit(model, ids.clamp_min(0), answers, attention_mask=ids >= 0),
    ]
    scores = [[why.scores for why in road] for road in roads]
    frame = pandas.DataFrame({"text": texts, "answer": [answer.strip() for answer in answers]})
    scores.append(table(model, frame, home / "a", shard_rows=2).scores.map(list))
    frame.to_csv(home / "rows.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli.options, "load", lambda _, **__: model)
        assert cli.main(["run", str(home / "rows.csv"), "--out", str(home / "b")]) == 0
        saved = str(home / "why.safetensors")
        assert cli.main(["explain", texts[0], "--answer", answers[0], "--out", saved]) == 0
    scores += [pandas.read_parquet(home / "b").scores.map(list), [al.read(saved).scores]]
    for road in scores:
        for why, values in zip(alone, road, strict=False):
            close(why.scores, values, 1e-4)


def test_blank_and_integer_answers(small, tmp_path):
    model = small("gpt2")
    rows = [
        {"text": "The keys", "answer": 389},
        {"text": "The key", "answer": ""},
        {"text": "A", "answer": "7"},
    ]
    with pytest.raises(al.AltiError, match="digits or token ids"):
        table(model, rows, tmp_path)
    result = table(model, rows, tmp_path, verbatim=True)
    assert result.answer_token[[0, 2]].tolist() == [" are", "7"]
    assert "blank" in result.error[1]
    with pytest.raises(al.AltiError, match="holds labels"):
        al.run(model, [{"text": "a", "target": k} for k in (0, 1)], tmp_path / "labels")


def test_chats_in_a_column(small, tmp_path):
    model = small("llama")
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "🍕 here."}]
    pandas.DataFrame({"messages": [json.dumps(chat)]}).to_csv(tmp_path / "a.csv", index=False)
    for k, data in enumerate(([{"messages": chat}], [chat], tmp_path / "a.csv")):
        close(
            al.alti_plus(model, chat).scores, list(table(model, data, tmp_path / str(k)).scores[0])
        )
    assert "🍕" in html.unescape((tmp_path / "0/_report.html").read_text("utf-8"))


@settings(max_examples=6)
@given(st.integers(0, 2), st.integers(0, 3), st.sampled_from(["hook", "weight"]))
def test_a_run_resumes_only_with_the_same_hooks_and_weights(
    folder, tmp_path_factory, layer, head, change
):
    model, out = al.load(folder("gpt2"), device="cpu"), tmp_path_factory.mktemp("run")

    def without(head):
        kept = (torch.arange(4) != head)[:, None]
        return model.hooks([(f"blocks.{layer}.attn.hook_z", lambda z, hook: z * kept)])

    with without(head):
        whole = table(model, TEXTS, out, shard_rows=1)
        (out / "part-0000001.parquet").unlink()
        pandas.testing.assert_frame_equal(table(model, TEXTS, out), whole)
    if change == "weight":
        model.W_E.data[40_000 + head, -1] += 1  # A token that no row has.
    with without(head + (change == "hook")), pytest.raises(al.AltiError, match=change):
        table(model, TEXTS, out)


def old_run(name, tmp_path):
    """A copy of a run that an earlier release began, and the rows that it was given."""
    out = shutil.copytree(Path(__file__).parents[1] / "formats" / name, tmp_path / "out")
    cells = [("The keys to", "the"), ("The dog", "is"), ("Two and two is", "four")]
    return out, [{"text": text, "answer": answer} for text, answer in [*cells, cells[0]]]


@pytest.mark.parametrize("name", ["run-1-unfinished", "run-2-unfinished", "run-3-unfinished"])
def test_an_old_run_whose_numbers_have_changed_opens_and_is_not_resumed(gpt2, tmp_path, name):
    out, rows = old_run(name, tmp_path)
    before = pandas.read_parquet(out)
    with pytest.raises(al.AltiError, match=r"older release.*Use a new folder"):
        table(gpt2, rows, out)
    assert len(before)
    pandas.testing.assert_frame_equal(pandas.read_parquet(out), before)


def test_an_old_run_whose_numbers_are_the_same_resumes(gpt2, tmp_path):
    out, rows = old_run("run-3-paper-unfinished", tmp_path)
    found = table(gpt2, rows, out, paper=True)
    schemas = {tuple(pandas.read_parquet(shard).columns) for shard in out.glob("*.parquet")}
    assert len(schemas) == 1
    # The release wrote the first row, and the last is the same question.
    for column in ("scores", "logit", "bias"):
        close(torch.tensor(found[column][3]), torch.tensor(found[column][0]), 2e-3)


def test_a_large_logit_does_not_hide_changed_scores_from_a_resumed_run(gpt2, tmp_path):
    rows = [{"text": "The keys to", "answer": "the"}] * 2
    table(gpt2, rows, tmp_path, shard_rows=1)
    manifest = json.loads((tmp_path / "_manifest.json").read_text())
    manifest["probe"]["numbers"][2] += 0.05
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(al.AltiError, match="first rows got other numbers"):
        table(gpt2, rows, tmp_path)


def test_a_shard_with_damaged_pages_is_written_again(small, tmp_path):
    whole = table(small("gpt2"), TEXTS, tmp_path, shard_rows=1)
    content = (shard := tmp_path / "part-0000000.parquet").read_bytes()
    at = content.index(b"keys")
    shard.write_bytes(content[:4] + bytes(at) + content[4 + at :])
    pandas.testing.assert_frame_equal(table(small("gpt2"), TEXTS, tmp_path), whole)


def test_the_tasks_of_srun_share_a_run_and_may_end_apart(small, tmp_path, monkeypatch):
    for name, value in {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH"}.items():
        monkeypatch.setenv(name, value)
    for rank, (failed, shards) in enumerate([(None, 2), (0, 3)]):
        monkeypatch.setenv("SLURM_PROCID", str(rank))
        assert al.run(small("gpt2"), TEXTS, tmp_path, shard_rows=1).failed == failed
        assert len(list(tmp_path.glob("*.parquet"))) == shards
    monkeypatch.delenv("SLURM_STEP_ID")  # The batch script itself is one process.
    assert Worker.from_environment().count == 1


def test_progress_false_prints_nothing(small, tmp_path, capfd, monkeypatch):
    model = small("gpt2")
    monkeypatch.setattr("tqdm.std.time", iter(range(0, 10**9, 60)).__next__)  # Every delay is over.
    capfd.readouterr()
    al.compare(
        model,
        ["a b"] * 600,
        ["a c"] * 600,
        " is",
        methods=["alti", "attribution-patching"],
        progress=False,
    )
    al.compare(model, "a b", "a c", " is", progress=False)
    al.attribute(model, TEXTS, method="erasure", batch_tokens=1, progress=False)
    table(model, TEXTS, tmp_path, batch_tokens=1)
    assert capfd.readouterr().err == ""
