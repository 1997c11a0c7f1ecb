"""The `alti-lens` command. Results go to standard output, all else to standard error."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .._version import __version__
from ..errors import AltiError, AltiWarning, on_command_line
from . import circuit, cite, evaluate, explain, graph, run


class _Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See {self.prog} --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    parser = _Parser(prog="alti-lens", description="Show how information moves between tokens.")
    parser.add_argument("--version", action="version", version=f"alti-lens {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (explain, cite, circuit, graph, run, evaluate):
        command.register(commands)
    options = parser.parse_args(arguments)

    if hasattr(sys.stdout, "reconfigure"):
        # A terminal that is not UTF-8 then shows "?", not a traceback.
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings(), on_command_line():
            warnings.simplefilter("ignore")
            warnings.simplefilter("default", AltiWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            options.run(options)
        sys.stdout.flush()
    except AltiError as error:
        _say("error", error)
        return 1
    except KeyboardInterrupt:
        _say("stopped", "interrupted")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _say(kind: str, message: object) -> None:
    """Print a warning or an error to standard error, on one line."""
    text = " ".join(str(message).splitlines())
    print(f"alti-lens: {kind}: {text}", file=sys.stderr)
