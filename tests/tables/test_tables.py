"""Files as people save them give the rows of a clean one, or a reason."""

import csv
import datetime
import gzip
import io
import json
import os
import zipfile

import numpy
import openpyxl
import pandas
import polars
import pytest
from hypothesis import given
from hypothesis import strategies as st

import alti_lens as al
from alti_lens.runs import source
from alti_lens.tables import roles

TEXTS = [
    "Café, s'il vous plaît; merci",
    "NA",
    "null",
    "007",
    "1e5",
    'He said "no" to',
    "two\nlines",
]
ROWS = [{"text": text, "answer": "are", "id": f"0{k}"} for k, text in enumerate(TEXTS)]


def read(data, columns=None, **options):
    layout = roles.layout(roles.RUN, columns=columns, **options)
    found = source.ShardedRows(data, layout, 3)
    try:
        return [
            row
            for k in range(len(found))
            for row in found.shard(k).drop_columns(source.FORMS).to_pylist()
        ]
    finally:
        found.close()


def delimited(rows=ROWS, header=("text", "answer", "id"), **dialect):
    writer = csv.writer(buffer := io.StringIO(), **dialect)
    writer.writerows([header, *(row.values() for row in rows)])
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited()),
        ("a.csv", delimited(delimiter=";", lineterminator="\n")),
        ("a.CSV", delimited(header=(" Text ", "ANSWER", "id"), quoting=csv.QUOTE_ALL)),
        ("a.csv", "My prompts, May\r\n,,\r\n" + delimited() + "\r\n,,\r\n"),
        ("a.csv", f"```csv\n{delimited()}```\n"),
        ("a.tsv", delimited(delimiter="\t")),
        ("a.jsonl", "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
    ],
    ids=["plain", "semicolons", "header", "title", "fence", "tabs", "json"],
)
def test_every_way_to_save_gives_the_same_rows(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read(tmp_path / name) == ROWS


def test_binary_files_and_python_objects(tmp_path):
    import datasets

    frame = pandas.DataFrame(ROWS)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    for data in (
        tmp_path / "a.parquet",
        tmp_path / "a.xlsx",
        frame,
        polars.DataFrame(ROWS),
        datasets.Dataset.from_list(ROWS),
        iter(ROWS),
    ):
        assert read(data) == ROWS


def test_a_list_of_strings_is_a_column_of_texts():
    assert read(TEXTS) == [{"text": text} for text in TEXTS]


def test_a_column_that_loses_its_role_to_another_is_kept_under_a_new_name():
    frame = pandas.DataFrame(ROWS)
    assert read(frame, {"text": "id"})[3] == {"text": "03", "answer": "are", "input_text": "007"}


@given(
    st.lists(st.text("ab ,;\"\t\n'é=", min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;"),
)
@pytest.mark.filterwarnings("ignore:.*a tab at its end")
def test_any_text_survives_a_csv(tmp_path_factory, texts, delimiter):
    path, rows = tmp_path_factory.mktemp("csv") / "a.csv", [{"text": t, "id": "1"} for t in texts]
    path.write_bytes(delimited(rows, ("text", "id"), delimiter=delimiter).encode())
    assert read(path, quotes=True) == rows
    try:
        assert read(path) == rows
    except al.AltiError as error:
        assert "--quotes" in str(error)  # noqa: PT017


@pytest.mark.parametrize("text", ["The\xa0keys", "The keys\t", "Cafe\u0301"])
def test_a_space_that_cannot_be_seen_is_kept_and_warned_of(text):
    with pytest.warns(al.AltiWarning, match="row 1: the text has a") as caught:
        assert read(["fine", text, text])[2] == {"text": text}
    assert len(caught) == 1


def test_bare_quotes_in_tsv_are_text(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('text\tid\n"Stop, he said\t1\n"Go" now\t2\n')
    assert [row["text"] for row in read(path)] == ['"Stop, he said', '"Go" now']


def test_quotes_that_may_wrap_a_tsv_cell_need_a_choice(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('text\tid\n"Stop"\t1\n')
    with pytest.raises(al.AltiError, match=r"line 2 has quotes.*--no-quotes"):
        read(path)
    assert [read(path, quotes=quotes)[0]["text"] for quotes in (True, False)] == ["Stop", '"Stop"']


@pytest.fixture
def german(tmp_path):
    """A text file with a blank line, and a Unicode line separator that ends no line."""
    path = tmp_path / "a.txt"
    path.write_text("eins, zwei\n\ndrei\u2028vier\n", "utf-8")
    return path


def test_each_filled_line_of_a_text_file_is_a_row(german):
    assert read(german) == [{"text": "eins, zwei"}, {"text": "drei\u2028vier"}]


def test_parallel_files_are_paired_by_line(german, tmp_path):
    english = tmp_path / "b.txt"
    english.write_text("one, two\n\nthree four\n")
    assert read((german, english))[1] == {"text": "drei\u2028vier", "target": "three four"}


def test_parallel_files_of_unequal_length_are_refused(german, tmp_path):
    english = tmp_path / "b.txt"
    english.write_text("one, two\n")
    with pytest.raises(al.AltiError, match=r"b\.txt ends before line 3"):
        read((german, english))


def test_a_json_number_in_a_prompt_keeps_its_spelling(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"text": 1e5}\n')))
    assert read("-") == [{"text": "1e5"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.csv",
            "prompt,answer\na,b\n",
            "no column 'text' or 'source' or 'messages'; found 'prompt'",
        ),
        ("a.csv", "text,answer\nWell, the keys,are\n", "line 2 has more cells"),
        ("a.csv", 'text,answer\n"open,are\nb,c\n', "line 2 has a quote that is not closed"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "text\n", "no rows"),
        ("a.txt", "a" * 1_000_002, "more than 1,000,000 characters"),
        ("a.txt", "text\tanswer\na\tb\n", "looks like a header"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": ["a"]}', "Store the column as text"),
        ("a.parquet", "text", "not a whole Parquet"),
        ("a.xlsx", "text", "not an xlsx file"),
        ("a.pkl", "text", "does not show its format"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_or_broken_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(al.AltiError, match=words):
        read(tmp_path / name)


def test_a_prompt_that_a_spreadsheet_made_a_date_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append([datetime.date(2024, 3, 1)])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(al.AltiError, match=r"row 2.*what was typed is lost"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.tsv", delimited(delimiter="\t")),
    ],
    ids=["array", "indented", "lines", "tabs"],
)
def test_arrays_gzip_and_standard_input(tmp_path, monkeypatch, name, content, zipped):
    content = gzip.compress(content.encode("utf-16")) if zipped else content.encode("utf-8-sig")
    (path := tmp_path / (name + ".gz" * zipped)).write_bytes(content)
    assert read(path) == ROWS
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read("-", format="tsv" if "tsv" in name else None) == ROWS
    if zipped:
        path.write_bytes(content[:-9])
        with pytest.raises(al.AltiError, match="not a whole gzip"):
            read(path)


@pytest.mark.parametrize(
    ("content", "words", "option", "texts"),
    [
        (
            "prompt,source\nA b,wiki\n",
            "line 2.*--text-column prompt",
            {"columns": {"text": "prompt"}},
            ["A b"],
        ),
        (
            "body,source,answer\nA b,wiki,c\n",
            "--source-column",
            {"columns": {"source": "source"}},
            ["wiki"],
        ),
        ("Made,today\ntext,id\nA b,1\n", "line 2.*--header-row 2", {"header_row": 2}, ["A b"]),
        (
            'text,id\n"A,1\nB 2",2\n',
            "line 2.*line 3.*--no-quotes",
            {"quotes": False},
            ['"A', 'B 2"'],
        ),
        ('text\n"A\nB 2"\n', "line 2.*--quotes", {"quotes": True}, ["A\nB 2"]),
    ],
)
def test_a_doubt_names_its_line_and_the_option_that_settles_it(
    tmp_path, content, words, option, texts
):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(al.AltiError, match=words):
        read(path)
    assert [row["text"] for row in read(path, **option)] == texts


def test_names_of_files_are_never_prompts(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.de").write_text(f"{name}\n")
    names = [str(tmp_path / f"{name}.de") for name in "ab"]
    assert read(tuple(names)) == [{"text": "a", "target": "b"}]
    for data in (names, ("no.txt", "such.txt")):
        with pytest.raises(al.AltiError, match="file"):
            read(data)


@pytest.mark.parametrize(
    "values", [[numpy.int64(7), "n/a"], [2**60 + 1, 0.5], [1, 2, 2**60 + 1, 0.5], [2**70, 1]]
)
def test_a_mixed_column_keeps_its_values(values):
    rows = read([{"text": "a", "serial": value} for value in values])
    assert [row["serial"] for row in rows] == list(map(str, values))


def test_what_no_table_can_hold_is_refused(tmp_path):
    for line, words in [
        ("[" * 300 + "]" * 300, "nested"),
        ("[" * 10**5, "nested"),
        ('1, "\\ud83d": 1', "Unicode"),
    ]:
        (path := tmp_path / "a.jsonl").write_text(f'{{"text": "a", "notes": {line}}}')
        with pytest.raises(al.AltiError, match=words):
            read(path)


def test_a_sheet_that_is_cut_off_is_refused(tmp_path):
    pandas.DataFrame(ROWS * 20).to_excel(whole := io.BytesIO(), index=False)
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -500 if "sheet1" in name else None])
    with pytest.raises(al.AltiError, match=r"cut\.xlsx is cut short"):
        read(tmp_path / "cut.xlsx")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    with pytest.raises(al.AltiError, match="TMPDIR"):
        read(TEXTS)
