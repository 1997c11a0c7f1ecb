"""Screening translations with `run`."""

import json

import pandas
import pytest
import torch
from tiny import close

import alti_lens as al
from alti_lens import cli
from alti_lens.equations import screening
from alti_lens.evals.statistics import roc_auc

FLAN, PREFIX = "google/flan-t5-small", "translate German to English:"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = [
    {"source": "Das Haus ist klein.", "target": "The house is small.", "bad": 0},
    {"source": "Der Hund schläft.", "target": "Please book your room online.", "bad": "1"},
    {"source": "Wir essen Brot.", "target": "We eat we eat we eat we eat we eat.", "bad": True},
    {"source": "Ich lese ein Buch und trinke Kaffee.", "target": "I read a book.", "bad": None},
    {"source": f"{PREFIX} Das Haus ist klein.", "target": "The house is small.", "bad": 0},
    {"source": "", "target": "Nothing.", "bad": 1},
]


def test_the_columns_are_the_single_calls_without_the_instruction(pretrained, tmp_path):
    model = pretrained(FLAN)
    assert al.run(model, ROWS, tmp_path, prefix=PREFIX, shard_rows=4).failed == 1
    table = pandas.read_parquet(tmp_path)
    out = al.alti_plus(model, f"{PREFIX} {ROWS[0]['source']}", ROWS[0]["target"])
    for k in (0, 4):
        close(table.coverage[k], out.coverage(ROWS[0]["source"]), 1e-4)
        close(table.hallucination[k], 1 - (out.share() - out.share(PREFIX)).mean(), 1e-4)
    assert table.flagged.isna().all()
    assert set(table.suspicion.nlargest(2).index) == {1, 2}
    assert table.repetition[2] > 0.5 > table.repetition[1]
    assert table.omission_score[3] > table.omission_score[0]
    unused = dict(zip(table.source_words[3], table.word_omission[3], strict=True))
    assert min(unused["trinke"], unused["Kaffee."]) > max(unused["Ich"], unused["Buch"])


def test_labels_choose_a_threshold_and_another_needs_no_new_pass(pretrained, tmp_path):
    def run(**options):
        al.run(pretrained(FLAN), ROWS, tmp_path, prefix=PREFIX, columns={"label": "bad"}, **options)
        return pandas.read_parquet(tmp_path), json.loads((tmp_path / "_summary.json").read_text())

    table, summary = run(shard_rows=2)
    assert table.flagged[[0, 1, 2, 4]].tolist() == [False, True, True, False]
    assert (summary["recall"], summary["precision"], summary["labelled"]) == (1, 1, 4)
    again, summary = run(threshold=0)
    assert again.flagged[:5].all()
    assert again.suspicion.equals(table.suspicion)
    assert (summary["flagged"], summary["precision"]) == (5, 0.5)


def test_the_command_gives_evals_score_and_prints_the_worst(pretrained, tmp_path, capsys):
    files = [tmp_path / "a.de", tmp_path / "a.en"]
    for path, side in zip(files, ("source", "target"), strict=True):
        path.write_text("".join(f"{row[side]}\n" for row in ROWS[:4]), "utf-8")
    options = ["--model", FLAN, "--prefix", PREFIX, "--embedder", EMBEDDER, "--threshold", "0.5"]
    assert cli.main(["run", *map(str, files), "--out", str(tmp_path / "out"), *options]) == 0
    table, printed = pandas.read_parquet(tmp_path / "out"), capsys.readouterr().out
    assert printed.startswith(f"Row {table.suspicion.idxmax()}: suspicion")
    assert all(row["target"] in printed for row in ROWS[:4])
    assert f"{(table.suspicion >= 0.5).sum()} row(s) flagged" in printed
    embedder = pretrained(EMBEDDER)
    cosine = al.alti_logit(embedder, (ROWS[0]["source"], ROWS[0]["target"])).logit
    close(table.similarity[0], cosine, 1e-4)
    close(table.suspicion[0], 1 - max(cosine, 0) * table.coverage[0] ** 0.15, 1e-4)


def test_a_decoder_is_flagged_by_its_sources_share(small, tmp_path):
    rows = [row | {"suspicion": "mine", "word_omission": 3} for row in ROWS[:3]]
    al.run(small("gpt2"), rows, tmp_path, prefix="German:", threshold=0.5)
    table = pandas.read_parquet(tmp_path)
    assert table.flagged.tolist() == (table.hallucination >= 0.5).tolist()
    assert set(table.suspicion) == {"mine"}


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (ROWS, {"threshold": 80}, "from 0 to 1"),
        (ROWS, {"prefix": PREFIX, "method": "alti"}, "for the method alti-plus"),
        (ROWS, {"columns": {"label": "wrong"}}, "no column 'wrong'"),
        (ROWS[:1], {"columns": {"label": "bad"}}, "some labels must be 1"),
        ([ROWS[0] | {"bad": "maybe"}], {"columns": {"label": "bad"}}, "row 0: label is 'maybe'"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(rows, options, words, tmp_path):
    with pytest.raises(al.AltiError, match=words):
        al.run(lambda: pytest.fail("loaded"), rows, tmp_path, **options)


def test_a_word_that_no_token_draws_on_is_wholly_omitted():
    cross = torch.tensor([[0.2, 0, 0, 0], [0, 0.1, 0, 0]]).expand(4, -1, -1)
    close(screening.omissions(cross, [[0], [1, 2], [3]]), [0, 0.5, 1])
    assert screening.repetition([1, 2, 1, 2, 1]) == 0.5


def test_the_corpus(pretrained, shared, tmp_path):
    corpus = pandas.read_csv(next((shared / "data/hallucinations").glob("*.csv")))[1::24]
    columns = {"source": "src", "target": "mt"}
    al.run(pretrained(FLAN), corpus, tmp_path, prefix=PREFIX, columns=columns)
    table = pandas.read_parquet(tmp_path)
    bad = table[["repetitions", "strong-unsupport", "full-unsupport"]].any(axis=1)
    assert roc_auc(table.suspicion.values, bad.values) > 0.85
    assert roc_auc(table.omission_score.values, table.omission.values == 1) > 0.75
