import functools
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import alti_lens as al

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The authors' values and the public data sets, which are not part of the repository."""
    if not SHARED.is_dir():
        if os.environ.get("ALTI_LENS_REQUIRE_SHARED"):
            pytest.fail(f"{SHARED} is missing")
        pytest.skip("needs ../shared")
    return SHARED


@pytest.fixture(scope="session")
def golden(shared):
    return lambda name: json.loads((shared / "golden" / f"{name}.json").read_text())["cases"]


@pytest.fixture(scope="session")
def pretrained():
    return functools.cache(functools.partial(al.load, device="cpu"))


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("gpt2")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny random model that reads text, saved with its family's real tokenizer."""
    import tiny
    import transformers

    names = {"gpt2": "gpt2", "bert": "google-bert/bert-base-cased", "t5": "google-t5/t5-small"}
    names |= {"llama": "HuggingFaceTB/SmolLM2-135M-Instruct", "roberta": "FacebookAI/roberta-base"}

    @functools.cache
    def folder(family, **overrides):
        tokenizer = transformers.AutoTokenizer.from_pretrained(names[family.partition("_")[0]])
        ids = {f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("pad", "bos", "eos")}
        path = tmp_path_factory.mktemp(family)
        model = tiny.hugging_face(family, vocab_size=len(tokenizer), **ids, **overrides)
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def small(folder):
    return functools.cache(lambda family: al.load(folder(family), device="cpu"))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """No test writes to the user's cache, or asks a public server for data."""
    monkeypatch.setenv("ALTI_LENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ALTI_LENS_MIRROR", (tmp_path / "no-mirror").as_uri())


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"pretrained", "folder"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.pretrained)
