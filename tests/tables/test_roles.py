"""Which column plays which role, and where a JSON file has its rows."""

import json

import pytest

import alti_lens as al
from alti_lens import tables
from alti_lens.evals import circuit_tasks
from alti_lens.tables import roles

ROWS = [{"clean": "a b", "answer": "c"}, {"clean": "d e", "answer": "f"}]


def read(tmp_path, content, name="task.csv", progress=False, **reading):
    (tmp_path / name).write_text(content)
    file = circuit_tasks.read(tmp_path / name, None, progress, reading)
    return [record.values for record in file.records]


@pytest.mark.parametrize(
    ("column", "role"),
    [
        *((name, "corrupted") for name in ("corrupt", "patch_prefix", "corrupted_hard")),
        *((name, "answer") for name in ("label", "Correct", "target_true", "clean_answer")),
        *((name, "incorrect") for name in ("wrong_answers", "patch_answer", "target_false")),
    ],
)
def test_a_column_that_may_be_meant_for_an_empty_role_is_refused(tmp_path, column, role):
    with pytest.raises(al.AltiError, match=f"--{role}-column {column}"):
        read(tmp_path, f"clean,{column}\na b,c d\n")


@pytest.mark.parametrize("column", ["id", "split", "template", "subject", "pair_id"])
def test_an_ordinary_column_is_carried_along(tmp_path, column):
    assert read(tmp_path, f"clean,{column}\na,b\n") == [{"clean": "a", column: "b"}]


def test_a_label_of_zeros_and_ones_is_no_answer(tmp_path):
    assert len(read(tmp_path, "clean,label\na,0\nb,1\n")) == 2


def test_a_role_can_be_said_to_have_no_column(tmp_path):
    (row,) = read(tmp_path, "clean,answer,label\na,b,c\n", columns={"answer": None})
    assert "answer" not in row


@pytest.mark.parametrize(("columns", "twin"), [({}, "b"), ({"corrupted": "corrupted_hard"}, "c")])
def test_the_harder_prompts_are_read_only_when_named(tmp_path, columns, twin):
    (row,) = read(tmp_path, "clean,corrupted,corrupted_hard\na,b,c\n", columns=columns)
    assert row["corrupted"] == twin


def test_a_missing_column_names_its_option_and_the_columns(tmp_path):
    with pytest.raises(al.AltiError, match=r"no column 'clean'; found 'prefix'.*--clean-column"):
        read(tmp_path, '{"prefix": "a"}\n{"prefix": "b"}', "task.jsonl")


def test_one_line_says_which_column_was_taken(tmp_path, capsys):
    read(tmp_path, "id,prompt,answer\n1,a,b\n", progress=True, columns={"clean": "prompt"})
    line = "Reading task.csv: clean from 'prompt', answer from 'answer'; not used: 'id'.\n"
    assert capsys.readouterr() == ("", line)


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_under_a_key(tmp_path, indent):
    document = {"labels": ["x"], "notes": [{"by": "me"}], "prompts": ROWS}
    assert read(tmp_path, json.dumps(document, indent=indent), "task.json") == ROWS


def test_rows_under_two_keys_need_a_choice(tmp_path):
    content = json.dumps({"train": ROWS[:1], "test": ROWS[1:]})
    with pytest.raises(al.AltiError, match=r"'train', 'test'.*--key"):
        read(tmp_path, content, "task.json")
    assert read(tmp_path, content, "task.json", key="test") == ROWS[1:]


def test_a_lone_chat_is_a_row_and_not_a_key(tmp_path):
    chat = [{"role": "user", "content": "a", "text": "a"}]
    (tmp_path / "a.json").write_text(json.dumps({"messages": chat}))
    (record,) = tables.read(tmp_path / "a.json", roles.layout(roles.RUN))
    assert record.values == {"text": chat}


def test_a_non_breaking_space_in_a_pair_is_warned_of(tmp_path):
    with pytest.warns(al.AltiWarning, match="line 1: the text has a non-breaking space"):
        read(tmp_path, json.dumps({"clean": "a b", "corrupted": "a\xa0c"}), "task.jsonl")
