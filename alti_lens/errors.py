"""What alti-lens raises, warns of and logs."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral

log = logging.getLogger("alti_lens")  # Says which kernel, wiring and path ran.

_INSIDE = ("alti_lens", "torch.", "contextlib")  # modules whose frames are never the caller's
_FLAG_OF_ARGUMENT = {"prepend_bos": "bos"}  # Every other flag has its argument's name.
_is_command_line = ContextVar("is_command_line", default=False)


class AltiError(Exception):
    """A problem that the caller can act on. The message names the cause and the remedy.

    >>> al.alti(al.load("gpt2"), "")
    Traceback (most recent call last):
    alti_lens.errors.AltiError: The input is empty. Give some text or token ids.
    """


class AltiWarning(UserWarning):
    """The result is right for this run, but may not be the number that the caller expects.

    >>> import warnings
    >>> warnings.simplefilter("error", al.AltiWarning)  # to stop at the first
    """


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AltiWarning, stacklevel=level)


@contextmanager
def on_command_line() -> Iterator[None]:
    """Make the messages within this block name flags, such as `--pos`, and not arguments."""
    token = _is_command_line.set(True)
    try:
        yield
    finally:
        _is_command_line.reset(token)


def option(name: str, value: object = ...) -> str:
    """Return an option as the caller would type it, for use in a message.

    `option("dtype", "float32")` is `dtype='float32'` in Python and `--dtype float32` in a command.
    """
    if not _is_command_line.get():
        if value is ...:
            return f"{name}="
        return f"{name}={value!r}"
    flag = "--" + _FLAG_OF_ARGUMENT.get(name, name).replace("_", "-")
    if value is ... or value is True:
        return flag
    return f"{flag} {value}"


def advice(python: str, command: str) -> str:
    """Return whichever of two wordings suits the caller, where they differ in more than a name."""
    return command if _is_command_line.get() else python


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that `value` spells, or refuse. A hyphen and an underscore are the same."""
    by_spelling = {choice.replace("_", "-"): choice for choice in choices}
    if not isinstance(value, str) or value.replace("_", "-") not in by_spelling:
        known = " or ".join(map(repr, by_spelling.values()))
        raise AltiError(f"{option(name, value)} is unknown. Use {known}.")
    return by_spelling[value.replace("_", "-")]


def check_count(name: str, value: object) -> None:
    """Refuse an option's value unless it is a whole number of at least 1."""
    if not isinstance(value, Integral) or int(value) < 1:
        raise AltiError(f"{option(name, value)} must be a whole number of at least 1.")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is one of the ways in which torch or Python runs out of memory."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return type(error).__name__.endswith("MemoryError") or any(word in str(error) for word in words)
