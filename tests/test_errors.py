"""Messages name an option as the caller would type it."""

import pytest

from alti_lens import errors


@pytest.mark.parametrize(
    ("arguments", "in_python", "in_a_command"),
    [
        (["pos"], "pos=", "--pos"),
        (["dtype", "float32"], "dtype='float32'", "--dtype float32"),
        (["batch_tokens", 1], "batch_tokens=1", "--batch-tokens 1"),
        (["paper", True], "paper=True", "--paper"),
        (["prepend_bos"], "prepend_bos=", "--bos"),
    ],
)
def test_an_option_is_spelled_for_its_caller(arguments, in_python, in_a_command):
    with errors.on_command_line():
        assert errors.option(*arguments) == in_a_command
    assert errors.option(*arguments) == in_python
