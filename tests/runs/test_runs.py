"""`al.run`: the table, its failures, and real processes that are killed."""

import csv
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pandas
import polars
import psutil
import pytest
import torch
from tiny import close

import alti_lens as al
from alti_lens import cli
from alti_lens.evals.sanity import shuffled
from alti_lens.runs import explainer, source
from alti_lens.runs import folder as folders
from alti_lens.tables import roles

ROWS = [
    {"text": "The keys to the cabinet", "answer": "are", "incorrect": " is", "note": "=1+1"},
    {"text": "", "answer": "are", "note": "empty"},
    {"text": "a " * 60, "answer": "are"},
    {"text": "It was", "answer": "so", "incorrect": ""},
    {"text": "<script>alert(1)</script> Dear ", "answer": "John", "scores": 7},
    {"text": "Well", "answer": ","},
    {"text": "The top prediction"},
]


@pytest.fixture(scope="module")
def summary(small, tmp_path_factory):
    """The summary of a finished run over ROWS. Its CSV export lies beside the folder."""
    out = tmp_path_factory.mktemp("run") / "out"
    return al.run(
        small("gpt2"), ROWS, out, shard_rows=3, matrices=True, csv=out.with_suffix(".csv")
    )


@pytest.fixture(scope="module")
def table(summary):
    return pandas.read_parquet(summary.out)


def test_the_summary_counts_rows_and_failures(summary):
    assert (summary.rows, summary.failed) == (7, 3)


def test_the_table_holds_the_numbers_of_a_single_call(small, table):
    why = al.alti_logit(small("gpt2"), ROWS[0]["text"], " are", " is")
    close(table.scores[0].tolist(), why.scores)
    close(table.by_layer[0][1].tolist(), why.by_layer[1])


def test_rows_keep_their_order(table):
    assert table.row.tolist() == list(range(7))


def test_a_word_gets_its_leading_space_and_a_comma_does_not(table):
    assert table.answer_token[[0, 4, 5]].tolist() == [" are", " John", ","]


def test_a_row_without_an_answer_explains_the_top_prediction(small, table):
    assert table.answer_token[6] == al.alti_logit(small("gpt2"), ROWS[6]["text"]).answer


def test_a_column_of_the_user_with_one_of_our_names_is_renamed(table):
    assert table.input_scores[4] == 7


@pytest.mark.parametrize(("row", "reason"), [(1, "empty"), (2, "context"), (3, "blank")])
def test_a_failed_row_holds_its_reason(table, row, reason):
    assert reason in table.error[row]


def test_polars_reads_the_folder(summary):
    assert polars.read_parquet(summary.out / "*.parquet")["row"].to_list() == list(range(7))


def test_duckdb_reads_the_folder(summary):
    assert duckdb.read_parquet(str(summary.out / "*.parquet")).count("error").fetchall() == [(3,)]


def test_the_csv_export_keeps_a_formula_as_text(summary):
    with summary.out.with_suffix(".csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["note"] == "'=1+1"


def test_the_report_holds_only_its_own_two_scripts(summary):
    assert (summary.out / "_report.html").read_text("utf-8").count("<script") == 2


def test_the_summary_file_names_the_highest_row(summary, table):
    stored = json.loads((summary.out / "_summary.json").read_text())
    assert stored["highest_rows"][0] == table.centred_logit.fillna(table.logit).idxmax()


def test_a_classifier_gets_alti(small, tmp_path):
    al.run(small("bert_classifier"), ["a fine film", "dull"], tmp_path / "a", matrices=True)
    close(
        pandas.read_parquet(tmp_path / "a").scores[1].tolist(),
        al.alti(small("bert_classifier"), "dull").scores,
    )


def test_a_translator_gets_alti_plus_on_the_target(small, tmp_path):
    pairs = [{"source": "Das Haus", "target": "The house"}, {"source": "Ja", "target": ""}]
    assert al.run(small("t5"), pairs, tmp_path / "b").failed == 1
    expected = al.alti_plus(small("t5"), "Das Haus", "The house").hallucination().score
    close(pandas.read_parquet(tmp_path / "b").hallucination[0], expected)


def test_a_translator_without_a_target_generates_one(small, tmp_path):
    al.run(small("t5"), ["Das Haus"], tmp_path / "c", max_new_tokens=3)
    generated = al.alti_plus(small("t5"), "Das Haus", max_new_tokens=3)
    assert pandas.read_parquet(tmp_path / "c").target_text[0] == generated.target_text


def test_a_batch_that_runs_out_of_memory_is_split(small, tmp_path, monkeypatch):
    real = explainer.logit.explain

    def tight(request, questions):
        if sum(len(question.row.ids) for question in questions) > 9:
            raise torch.OutOfMemoryError
        return real(request, questions)

    monkeypatch.setattr(explainer.logit, "explain", tight)
    al.run(small("gpt2"), ["a b c"] * 6 + ["a " * 12], tmp_path)
    assert pandas.read_parquet(tmp_path).error.notna().tolist() == [False] * 6 + [True]


def test_other_input_settings_weights_or_files_are_refused(small, tmp_path):
    model, out = small("gpt2"), tmp_path / "out"
    al.run(model, ["a", "b"], out)
    with pytest.raises(al.AltiError, match="other input"):
        al.run(model, ["a", "c"], out)
    with pytest.raises(al.AltiError, match="matrices False, not True"):
        al.run(model, ["a", "b"], out, matrices=True)
    with shuffled([model]), pytest.raises(al.AltiError, match="weights"):
        al.run(model, ["a", "b"], out)
    with pytest.raises(al.AltiError, match="holds other files"):
        al.run(model, ["a", "b"], tmp_path)
    assert al.run(model, ["a", "b"], out).failed == 0


def test_a_folder_of_format_1_opens_and_is_recognised():
    path = Path(__file__).parents[1] / "formats/run-1"
    assert (
        folders.Folder(path).manifest()["input"]["fingerprint"]
        == source.ShardedRows(["a", "b c"], roles.layout(roles.RUN), 512).fingerprint
    )
    assert pandas.read_parquet(path).text.tolist() == ["a", "b c"]


@pytest.fixture(scope="module")
def job(folder, tmp_path_factory):
    """A command without its --out, and the table of one unbroken process."""
    home, chance = tmp_path_factory.mktemp("job"), random.Random(0)
    texts = (
        " ".join(chance.choices(["the", "keys", "are", "lost"], k=chance.randint(1, 9)))
        for _ in range(600)
    )
    (home / "rows.csv").write_text("text,answer\n" + "".join(f"{text},is\n" for text in texts))
    command = [
        "run",
        str(home / "rows.csv"),
        "--model",
        folder("gpt2"),
        "--shard-rows",
        "4",
        "--device",
        "cpu",
    ]
    assert cli.main([*command, "--out", str(home / "out")]) == 0
    return command, pandas.read_parquet(home / "out")


def same(out, expected):
    pandas.testing.assert_frame_equal(pandas.read_parquet(out), expected, atol=1e-5)


def shards(out):
    return len(list(out.glob("*.parquet")))


def launch(command, out, workers=1):
    engine = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={workers}",
        "-m",
    ]
    line = [sys.executable, "-m", *engine * (workers > 1), "alti_lens", *command, "--out", str(out)]
    return subprocess.Popen(line, env=os.environ | {"OMP_NUM_THREADS": "1"})


def wait_for_work(process, out):
    before = shards(out)
    while shards(out) < before + 3:
        assert process.poll() is None
        time.sleep(0.005)


def test_two_torchrun_workers_give_the_same_table(job, tmp_path):
    assert launch(job[0], tmp_path, 2).wait() == 0
    assert len(list(tmp_path.glob("_locks/*.run"))) == 2
    same(tmp_path, job[1])


def test_a_run_resumes_after_kills_and_a_second_run_is_refused(job, tmp_path, capsys):
    command, expected = job
    for stop in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        with launch(command, tmp_path) as process:
            wait_for_work(process, tmp_path)
            time.sleep(random.uniform(0, 0.1))
            process.send_signal(signal.SIGSTOP)
            status = cli.main([*command, "--out", str(tmp_path)])
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
        assert (status, "Another run" in capsys.readouterr().err) == (1, True)
        assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert shards(tmp_path) < 150
    assert cli.main([*command, "--out", str(tmp_path)]) == 0
    same(tmp_path, expected)


def test_one_process_finishes_what_a_dead_worker_left(job, tmp_path):
    command, expected = job
    with launch(command, tmp_path, 2) as process:
        wait_for_work(process, tmp_path)
        psutil.Process(process.pid).children()[0].kill()
    assert process.returncode != 0
    assert shards(tmp_path) < 150
    assert cli.main([*command, "--out", str(tmp_path)]) == 0
    same(tmp_path, expected)


def test_a_full_disk_loses_nothing(job, tmp_path, monkeypatch, capsys):
    command, real = [*job[0], "--out", str(tmp_path)], folders.pq.write_table

    def filling(table, path, **options):
        if shards(tmp_path) == 5:
            path.write_bytes(b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(table, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(folders.pq, "write_table", filling)
        assert cli.main(command) == 1
    assert "No space left" in capsys.readouterr().err
    same(tmp_path, job[1][:20])
    shutil.copy(__file__, tmp_path / "part-0000001.parquet")  # Damaged by a bad copy.
    assert cli.main(command) == 0
    same(tmp_path, job[1])
