"""The manual's examples run, its links lead somewhere, and it names the whole API."""

import dataclasses
import re
from pathlib import Path

import pytest

import alti_lens as al

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_examples_run(page, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(al, "load", pretrained, raising=False)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")
        headings = [h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings


def test_the_reference_names_everything_public():
    names = {*al.__all__, *al.evals.__all__, *al.evals.npi.__all__} - {"__version__"}
    for cls in filter(dataclasses.is_dataclass, (getattr(al, name) for name in al.__all__)):
        names |= {name for name in (*dir(cls), *cls.__dataclass_fields__) if name[0] != "_"}
    assert names <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
