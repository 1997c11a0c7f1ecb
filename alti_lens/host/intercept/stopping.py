"""End a forward pass from inside a hook, once nothing more is needed from it."""

from typing import NoReturn


class _Stopped(Exception):
    """The exception that ends a pass. Its argument is the `EarlyStop` that raised it."""


class EarlyStop:
    """A context manager that `now()` exits at once. Nested ones catch only their own stop."""

    def now(self, *_activation: object) -> NoReturn:
        """Exit the context. The arguments are ignored, so this method can serve as a hook."""
        raise _Stopped(self)

    def __enter__(self) -> "EarlyStop":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, _Stopped) and error.args[0] is self
