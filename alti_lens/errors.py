"""What alti-lens raises and warns of."""

import inspect
import warnings


class AltiError(Exception):
    """A problem that the caller can act on. The message names the cause and the remedy."""


class AltiWarning(UserWarning):
    """The result is right for this run, but may not be the number that the caller expects."""


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("alti_lens", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, AltiWarning, stacklevel=level)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise AltiError(f"{name}={value!r} is unknown. Use {' or '.join(map(repr, choices))}.")
