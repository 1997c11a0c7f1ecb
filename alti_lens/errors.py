"""What alti-lens raises, warns of and logs."""

import inspect
import logging
import warnings
from collections.abc import Iterable
from numbers import Integral

log = logging.getLogger("alti_lens")  # Says which kernel, wiring and path ran.

_INSIDE = ("alti_lens", "torch.", "contextlib")  # modules whose frames are never the caller's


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


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Give the choice that `value` spells, or refuse. A hyphen and an underscore are the same."""
    by_spelling = {choice.replace("_", "-"): choice for choice in choices}
    if not isinstance(value, str) or value.replace("_", "-") not in by_spelling:
        known = " or ".join(map(repr, by_spelling.values()))
        raise AltiError(f"{name}={value!r} is unknown. Use {known}.")
    return by_spelling[value.replace("_", "-")]


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise AltiError(f"{name}={value!r} must be a whole number of at least 1.")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error is one of the ways in which torch or Python runs out of memory."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return type(error).__name__.endswith("MemoryError") or any(word in str(error) for word in words)
