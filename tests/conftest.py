import functools
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import alti_lens as al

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
    return functools.cache(lambda name: al.load(name, device="cpu"))


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("gpt2")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if "pretrained" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.pretrained)
