"""The manual's examples run, its links lead somewhere, and it names the whole API."""

import dataclasses
import doctest
import inspect
import re
import runpy
import types
from pathlib import Path

import pytest

import alti_lens as al

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_examples_run_and_print_what_is_shown(page, pretrained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(al, "load", pretrained, raising=False)
    names = {}
    example = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
    for block, shown in re.findall(example, page.read_text("utf-8"), re.DOTALL):
        exec(block, names)
        printed = capsys.readouterr().out
        assert not shown or printed.split() == shown.split()
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8", errors="replace")
        titles = re.findall(r"(?m)^#+ (.*)", text)
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in headings


def test_the_tables_of_models_are_those_of_the_registry():
    text = (ROOT / "docs/models.md").read_text("utf-8")
    assert runpy.run_path(str(ROOT / "docs/tables.py"))["updated"](text) == text


def test_the_reference_names_everything_public():
    names = {*al.__all__, *al.evals.__all__, *al.evals.npi.__all__} - {"__version__"}
    for cls in filter(dataclasses.is_dataclass, (getattr(al, name) for name in al.__all__)):
        names |= {name for name in (*dir(cls), *cls.__dataclass_fields__) if name[0] != "_"}
    assert names <= set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))


def public():
    """Every public function and class, and the classes' methods and properties."""
    things = {}
    for module in (al, al.evals, al.evals.npi):
        for thing in filter(callable, (getattr(module, name) for name in module.__all__)):
            things[thing.__name__] = thing
            ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("alti_")]
            for cls in ours:
                for name, member in vars(cls).items():
                    if name[0] != "_" and isinstance(member, property | types.FunctionType):
                        things[f"{cls.__name__}.{name}"] = member
    return things


@pytest.mark.parametrize("name", public())
def test_a_public_docstring_is_whole_and_its_example_runs(name, pretrained, tmp_path, monkeypatch):
    thing = public()[name]
    text = inspect.getdoc(thing)
    if inspect.isfunction(thing):
        arguments = [name for name in inspect.signature(thing).parameters if name != "self"]
        described = re.split(r"\n(?=\S)", text.partition("Args:")[2])[0]
        assert re.findall(r"(?m)^    (\w+): ", described) == arguments
    is_top_level_function = inspect.isfunction(thing) and "." not in name
    if is_top_level_function:
        assert "Returns:" in text
        assert "Raises:" in text or not arguments
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(al, "load", pretrained, raising=False)
    example = doctest.DocTestParser().get_doctest(text, {"al": al}, name, None, 0)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted or not is_top_level_function
    assert not outcome.failed
