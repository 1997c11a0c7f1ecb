"""`help()` of a public function is short enough to read."""

import inspect
import pydoc

import pytest

import alti_lens as al

FUNCTIONS = [name for name in al.__all__ if inspect.isfunction(getattr(al, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_type_in_a_signature_is_a_long_union(name):
    signature = inspect.signature(getattr(al, name))
    annotations = [parameter.annotation for parameter in signature.parameters.values()]
    shown = map(inspect.formatannotation, [*annotations, signature.return_annotation])
    assert [text for text in shown if len(text) > 50] == []


def test_help_shows_type_aliases_by_name():
    page = pydoc.render_doc(al.alti_logit, renderer=pydoc.plaintext)
    assert "input: 'Input'" in page
    assert "collections.abc" not in page
