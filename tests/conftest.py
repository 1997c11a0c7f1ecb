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
# Their tests on tiny models cover the equations, the checks and the stored formats.
QUICK = {
    f"test_{name}.py"
    for name in (
        "decoders",
        "encoders",
        "plus",
        "gated",
        "images",
        "refusals",
        "results",
        "tables",
    )
}


@pytest.fixture(scope="session")
def shared():
    """The authors' values and the public data sets, which are not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED


@pytest.fixture(scope="session")
def golden():
    """The authors' values: all of them where they are at hand, and otherwise our sample."""
    folder = SHARED / "golden" if SHARED.is_dir() else Path(__file__).parent / "golden"
    return lambda name: json.loads((folder / f"{name}.json").read_text())["cases"]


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
        elif item.path.name in QUICK and not item.get_closest_marker("pretrained"):
            item.add_marker(pytest.mark.quick)
