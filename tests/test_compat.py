"""Private names of other libraries stand in compat.py, and nowhere else in the package."""

import ast
import re
from pathlib import Path

import pytest

import alti_lens

PACKAGE = Path(alti_lens.__file__).parent
# NamedTuple's methods are public, despite their underscore.
NAMED_TUPLE = {"_asdict", "_replace", "_fields"}
# Our own pieces of the names of columns, methods, files and folders.
NAME_PIECES = {"_low", "_high", "_published", "_error", "_below_", "_column", "_like"}
NAME_PIECES |= {"_manifest", "_report", "_summary"}


def defined_names(tree):
    """Yield the names of a module's functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def used_names(tree):
    """Yield every attribute, keyword, import and string that may name something elsewhere."""
    formatted = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    endings = {piece for string in formatted for piece in string.values}
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.alias(name=name)
                | ast.ImportFrom(module=str(name))
            ):
                yield from name.split(".")
            case ast.Constant(value=str(text)) if node not in endings:
                if re.fullmatch(r"[\w.]+", text):
                    yield from text.split(".")


def foreign_names(tree, ours):
    """Return the private names that a module uses and that are not among `ours`."""
    private = {name for name in used_names(tree) if re.match("_[a-zA-Z]", name)}
    return private - ours


def test_only_compat_uses_private_names_of_other_libraries():
    paths = [path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "compat.py"]
    trees = {path: ast.parse(path.read_text("utf-8")) for path in paths}
    ours = NAMED_TUPLE | NAME_PIECES | {path.stem for path in paths}
    for tree in trees.values():
        ours.update(defined_names(tree))

    found = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path, tree in trees.items()
        for name in foreign_names(tree, ours)
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "model._hidden",
        "model._hidden = 1",
        "getattr(model, '_hidden', None)",
        "vars(model)['_hidden']",
        "load(name, _hidden=False)",
        "load(name, **{'_hidden': False})",
        "import torch._hidden",
        "from torch._hidden import thing",
        "from torch import _hidden",
    ],
)
def test_a_private_name_is_found_however_it_is_written(source):
    tree = ast.parse(source)
    assert foreign_names(tree, set(defined_names(tree))) == {"_hidden"}


def test_our_own_private_names_are_allowed():
    tree = ast.parse("self._cache = {}\nother._cache.clear()")
    assert foreign_names(tree, set(defined_names(tree))) == set()
