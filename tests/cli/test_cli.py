"""`alti-lens explain`, as a user types it."""

import json
import re
import subprocess
import sys

import pytest

import alti_lens as al
from alti_lens import cli

KEYS = ["explain", "The keys to the cabinet", "--answer", " are", "--incorrect", " is"]
TRANSLATION = ["translate English to German: Hi", "--model", "google-t5/t5-small"]


@pytest.fixture
def run(pretrained, monkeypatch, capsys):
    monkeypatch.setattr(cli.options, "load", lambda options, **_: pretrained(options.model))

    def run(*arguments):
        return cli.main([*map(str, arguments)]), *capsys.readouterr()

    return run


def test_json_is_all_that_a_real_process_prints(gpt2):
    command = [sys.executable, "-m", "alti_lens", *KEYS, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    why = al.alti_logit(gpt2, *KEYS[1::2])
    assert found["str_tokens"] == why.str_tokens
    assert found["scores"] == pytest.approx(why.scores.tolist(), abs=1e-4)


def test_the_terminal_view_has_colour_and_numbers(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    status, out, _ = run(*KEYS, "--no-bos")
    assert status == 0
    assert "\x1b[" in out
    assert all(words in out for words in ("Why “are” over “is”?", "of 3.36."))


def test_the_terminal_shows_a_lone_answer_from_the_mean_logit(run, gpt2):
    logits = gpt2(gpt2.to_tokens(KEYS[1]))[0, -1].detach()
    are = gpt2.to_single_token(" are")
    out = " ".join(run(*KEYS[:4])[1].split())
    assert f"{logits[are] - logits.mean():.2f} above the mean logit" in out
    assert f"probability is {logits.softmax(0)[are]:.3g}" in out
    assert f"Total {logits[are] - logits.mean():.2f}"[:-1] in out


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        (["Paris is in"], "alti-logit"),
        (["Paris is in", "--target", " France"], "alti-plus"),
        (
            ["dull.", "--model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
            "alti",
        ),
        (TRANSLATION, "alti-plus"),
    ],
)
def test_the_method_fits_the_model(run, arguments, method):
    found = json.loads(run("explain", *arguments, "--json", "--words")[1])
    assert found["method"] == method
    assert len(found["scores"]) == len(found["str_tokens"])


def test_a_threshold_flags_a_translation_in_json(run):
    found = json.loads(run("explain", *TRANSLATION, "--threshold", 0, "--json")[1])
    assert found["hallucination"]["flagged"] is True


def test_a_threshold_flags_a_translation_in_the_terminal(run):
    out = run("explain", *TRANSLATION, "--threshold", 0)[1]
    assert re.search(r"Hallucination score 0\.\d{3}, flagged;", out)


@pytest.mark.parametrize(
    ("suffix", "start"), [(".svg", b"<svg"), (".html", b"<!doctype"), (".png", b"\x89PNG")]
)
def test_out_writes_a_figure_in_the_format_of_its_suffix(run, tmp_path, suffix, start):
    run(*KEYS, "--out", tmp_path / f"why{suffix}")
    assert (tmp_path / f"why{suffix}").read_bytes().startswith(start)


def test_out_saves_a_result_that_can_be_read_back(run, tmp_path):
    run(*KEYS, "--out", tmp_path / "why.safetensors")
    assert al.read(tmp_path / "why.safetensors").answer == " are"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "The text is empty"),
        (["a", "--answer", " b", "--incorrect", " b"], "are the same token"),
        (["a", "--out", "a.docx"], "--out must end in one of .svg"),
        (["a", "--out", "no/such/folder/a.svg"], "does not exist"),
        (["a", "--method", "alti", "--answer", " b"], "--answer has no meaning"),
        (["a", "--model", "./no/such/model"], "Could not load"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, message):
    status, out, err = run("explain", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_help_and_import_load_nothing_heavy():
    code = """
import contextlib, sys, alti_lens.cli
with contextlib.suppress(SystemExit):
    alti_lens.cli.main(["--help"])
assert "torch" not in sys.modules
alti_lens.alti, alti_lens.alti_logit, alti_lens.read
assert not {"pandas", "matplotlib", "pyarrow", "transformer_lens", "llvmlite"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
