"""Each command explains the task that is in its file."""

import json

import pandas
import pytest
from tiny import close

import alti_lens as al
from alti_lens import cli

CLEAN = ["The keys to the cabinet", "The dog near the cars"]
CORRUPTED = ["The key to the cabinet", "The dogs near the cars"]
GOOD, BAD = [" are", " is"], [" is", " are"]
PAIRS = {"clean": CLEAN, "corrupted": CORRUPTED, "answer": GOOD, "incorrect": BAD}
IDS = {"answer": [389, 318], "incorrect": [318, 389]}  # The same words, in GPT-2's vocabulary.
SPELLINGS = {
    "trailing spaces": ({"clean": [f"{text} " for text in CLEAN], "answer": ["are", "is"]}, []),
    "ids": (IDS, ["--ids"]),
    "named ids": ({"right_id": IDS["answer"]}, ["--answer-column", "right_id"]),
    "lists": ({"answer": [[word] for word in GOOD]}, []),
}


@pytest.fixture
def command(small, tmp_path, monkeypatch, capsys):
    """Run a command on a CSV of these columns, and return its output and standard error."""
    monkeypatch.setattr(cli.options, "load", lambda _, **__: small("gpt2"))

    def command(words, columns, *options):
        pandas.DataFrame(columns).to_csv(tmp_path / "task.csv", index=False)
        cli.main([*words.split(), str(tmp_path / "task.csv"), *map(str, options)])
        return capsys.readouterr()

    return command


def table(model, rows, out, **options):
    al.run(model, rows, out, progress=False, **options)
    return pandas.read_parquet(out)


@pytest.mark.parametrize(("cells", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_circuit_reads_each_spelling_of_a_task(command, small, cells, options):
    found = json.loads(command("circuit", PAIRS | cells, "--json", *options).out)
    close(al.circuit(small("gpt2"), CLEAN, CORRUPTED, GOOD, BAD).gap, found["gap"])


@pytest.mark.parametrize(("cells", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_run_reads_each_spelling_of_a_task(command, small, tmp_path, cells, options):
    command("run", PAIRS | cells, "--text-column", "clean", "--out", tmp_path / "out", *options)
    expected = al.alti_logit(small("gpt2"), CLEAN, GOOD, BAD).stack("logit")
    close(expected, pandas.read_parquet(tmp_path / "out").logit.tolist())


@pytest.mark.parametrize(("cells", "options"), SPELLINGS.values(), ids=SPELLINGS)
def test_eval_reads_each_spelling_of_a_task(command, cells, options):
    flags = "--text-column", "clean", "--method", "logit", "--json"
    plain = command("eval faithfulness --data", PAIRS, *flags).out
    assert command("eval faithfulness --data", PAIRS | cells, *flags, *options).out == plain
    assert json.loads(plain)["rows"][0]["n"] == 2


def test_numbers_that_may_be_ids_or_digits_are_refused(command):
    assert "--ids for ids, or --no-ids" in command("circuit", PAIRS | IDS).err


def test_a_stray_cell_does_not_turn_ids_into_digits(command, tmp_path):
    rows = {"text": ["a", "b", "c"], "answer": [389, "n/a", 318]}
    assert "digits or token ids" in command("run", rows, "--out", tmp_path / "out").err


@pytest.mark.parametrize(("digits", "options"), [(4, []), (389, ["--no-ids"])])
def test_digits_in_a_csv(command, tmp_path, digits, options):
    command("run", {"text": ["It is"], "answer": [digits]}, "--out", tmp_path / "out", *options)
    assert pandas.read_parquet(tmp_path / "out").answer_token[0] == f" {digits}"


def test_unequal_pairs_are_counted_and_can_be_skipped(command, small):
    odd = PAIRS | {"corrupted": [CORRUPTED[0], "The dogs"]}
    refusal = command("circuit", odd).err
    assert "1 of 2 pairs" in refusal
    assert "--skip-unequal" in refusal
    found = json.loads(command("circuit", odd, "--json", "--skip-unequal").out)
    assert (found["rows"], found["skipped"]) == (1, 1)
    close(al.circuit(small("gpt2"), CLEAN[0], CORRUPTED[0], GOOD[0], BAD[0]).gap, found["gap"])


def test_eval_circuits_counts_unequal_pairs(command):
    rows = {name: [*cells, cells[0]] for name, cells in PAIRS.items()}
    rows["corrupted"][2] = "The dogs"
    flags = "--method", "secants", "--skip-unequal", "--json"
    assert "differ in length" in command("eval circuits --data", rows, *flags).out


def test_greater_than_is_known_under_another_column_name(command, small):
    prompts = "From 1352 to 13", "From 1301 to 13"
    rows = {"clean": prompts[:1], "corrupted": prompts[1:], "label": [52]}
    found = json.loads(command("circuit", rows, "--answer-column", "label", "--json").out)
    model = small("gpt2")
    years = [model.tokenizer.encode(f"{k:02d}", add_special_tokens=False)[0] for k in range(100)]
    chances = [model(text)[0, -1].detach().softmax(0)[years] for text in prompts]
    clean, corrupted = (p[53:].sum() - p[:53].sum() for p in chances)
    close(clean - corrupted, found["gap"], 1e-7)


def test_verbatim_keeps_a_trailing_space(small, tmp_path):
    found = table(small("gpt2"), [{"text": "It ", "answer": "is"}], tmp_path, verbatim=True)
    assert (found.str_tokens[0][-1], found.answer_token[0]) == (" ", "is")


def test_a_prompt_keeps_its_space_before_an_id_without_one(small, tmp_path):
    found = table(small("gpt2"), [{"text": "It ", "answer": 271}], tmp_path, ids=True)
    assert (found.str_tokens[0][-1], found.answer_token[0]) == (" ", "is")


@pytest.mark.parametrize("column", ["correct", "target", "label"])
def test_a_run_does_not_drop_an_answer_of_another_name(small, tmp_path, column):
    with pytest.raises(al.AltiError, match=f"--answer-column {column}"):
        table(small("gpt2"), [{"text": "It", column: "is"}], tmp_path, method="alti-logit")


def test_a_classifiers_label_is_carried_along(small, tmp_path):
    rows = [{"text": "fine", "label": "positive"}]
    found = table(small("bert_classifier"), rows, tmp_path, method="alti-logit")
    assert found.label[0] == "positive"


@pytest.mark.parametrize("method", ["alti-logit", "best", "gradient-x-input", "attention-rollout"])
def test_a_run_explains_a_chats_whole_reply(small, tmp_path, method):
    model = small("llama")
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "In Rome"}]
    parts = al.attribute(model, chat, method=method)
    assert len(parts) > 1
    found = table(model, [chat], tmp_path, method=method)
    close(parts.stack().sum(0), found.scores[0].tolist(), 1e-3)


def test_a_run_does_not_mix_two_readings_of_a_trailing_space(small, tmp_path):
    table(small("gpt2"), ["It "], tmp_path)
    manifest = json.loads((tmp_path / "_manifest.json").read_text())
    del manifest["reading"]
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(al.AltiError, match="older release read in another way"):
        table(small("gpt2"), ["It "], tmp_path)


def test_circuit_writes_a_dot_file_with_the_edges_asked_for(command, tmp_path):
    command("circuit", PAIRS, "--out", tmp_path / "circuit.dot", "--edges", 12)
    assert (tmp_path / "circuit.dot").read_text().count(" -> ") == 12


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--edges", 301, "--out", "a.svg"], "at most 300 edges"),
        (["--edges", 5], "--out graph.svg"),
    ],
)
def test_edges_that_cannot_be_drawn_are_refused_before_the_work(command, options, cause):
    assert cause in command("circuit", {"unknown": CLEAN}, *options).err
