"""Options that several commands share."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from .. import files
from ..errors import AltiError, warn
from ..methods import registry

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

    from ..request.argument_types import Model

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OUTPUT_SUFFIXES = (".svg", ".html", ".png", ".pdf", ".csv", ".safetensors")
_GRAPH_SUFFIXES = (*_OUTPUT_SUFFIXES, ".dot")

Commands: TypeAlias = "argparse._SubParsersAction[Any]"  # What `add_subparsers` returns.


class HasPlot(Protocol):
    def plot(self) -> Figure: ...


def add_model(parser: argparse.ArgumentParser, default: str = "gpt2") -> None:
    """Add the options that choose and load the model."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default=default, help=f"a Hub name or a folder (default: {default})"
    )
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument("--device", help="such as cpu or cuda:0 (default: the best there is)")
    group.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32"
    )


def add_method(parser: argparse.ArgumentParser, with_cite: bool = False) -> None:
    """Add the options that choose the attribution method and how the model reads its input."""
    names = ["best", *registry.for_commands()]
    if not with_cite:
        names = [name for name in names if name != "cite"]
    parser.add_argument(
        "--method",
        choices=names,
        metavar="NAME",
        type=with_hyphens,
        help=f"{', '.join(names)} (default: the one that fits the model)",
    )
    parser.add_argument(
        "--paper",
        action="store_true",
        help="reproduce the authors' numbers, and no BOS unless --bos",
    )
    parser.add_argument(
        "--bos",
        action=argparse.BooleanOptionalAction,
        help="start a decoder's text with a BOS (default: as the model does)",
    )
    parser.add_argument("--source-language", metavar="TAG", help="such as deu_Latn for NLLB")
    parser.add_argument("--target-language", metavar="TAG", help="such as eng_Latn")
    add_generation(parser)


def add_generation(parser: argparse.ArgumentParser) -> None:
    example = """arguments for the chat template, such as '{"enable_thinking": false}'"""
    parser.add_argument("--chat-options", type=json.loads, metavar="JSON", help=example)
    about = "the most tokens that the model generates (default: 128)"
    parser.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help=about)


def add_images(parser: argparse.ArgumentParser) -> None:
    about = "an image to show the model before the text; repeat it for more"
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=about)


def images(options: argparse.Namespace) -> list[Image]:
    """Read the files of --image, so that a bad one is found before the model loads."""
    if not options.image:
        return []
    from ..host.vision import files

    return [files.opened(path) for path in options.image]


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sources",
        choices=("sentences", "paragraphs", "passages", "messages", "regions"),
        help="what is cited (default: sentences, and an image's regions); a passage is a whole "
        "file or cell",
    )


def add_output(parser: argparse.ArgumentParser, suffixes: Sequence[str] = _OUTPUT_SUFFIXES) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, not a figure")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"write {', '.join(suffixes)}")


def add_graph_output(parser: argparse.ArgumentParser) -> None:
    """Add the output options of a command whose result is drawn as a graph."""
    add_output(parser, _GRAPH_SUFFIXES)
    about = "edges that the figure of --out draws (default: up to 30; at most 300)"
    parser.add_argument("--edges", type=count, metavar="N", help=about)


def with_hyphens(name: str) -> str:
    return name.replace("_", "-")


def count(text: str) -> int:
    """Parse an option that must be a whole number of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def load(options: argparse.Namespace, for_one_call: bool = False) -> Model:
    """Load the model that the options name. `for_one_call` skips set-up that only pays later."""
    from ..host.load import by_name

    return by_name(
        options.model, options.device, options.dtype, options.revision, for_one_call=for_one_call
    )


def require_folder(output: Path) -> None:
    """Refuse an output file whose folder does not exist, before any work is done."""
    if not output.expanduser().parent.is_dir():
        raise AltiError(f"The folder {output.parent} does not exist. Make it first.")


def check_output(path: Path | None, suffixes: Sequence[str] = _OUTPUT_SUFFIXES) -> None:
    """Refuse an `--out` that has an unknown suffix or no folder, before any work is done."""
    if not path:
        return
    if path.suffix.lower() not in suffixes:
        raise AltiError(f"--out must end in one of {', '.join(suffixes)}.")
    require_folder(path)


def check_graph_output(options: argparse.Namespace) -> None:
    """Refuse a graph's `--out` or `--edges` that cannot be written, before any work is done."""
    from ..results.shown import FIGURE_ENDINGS
    from ..views.network import check_edges

    check_output(options.out, _GRAPH_SUFFIXES)
    if options.edges is None:
        return
    check_edges(options.edges)
    if not options.out or options.out.suffix.lower() not in FIGURE_ENDINGS:
        raise AltiError("--edges counts the edges of a figure. Name one, as in --out graph.svg.")


def write_plot(result: HasPlot, path: Path) -> None:
    with files.atomic(path) as draft:
        result.plot().savefig(draft, format=path.suffix[1:].lower(), dpi=200)


def text(argument: str) -> str:
    """Return the argument itself. For "-", return standard input, decoded as a file is."""
    if argument == "-":
        from ..tables import lines

        with lines.standard_input() as path:
            return "".join(lines.read_lines(path)).removesuffix("\n")
    if re.search(r"\.\w+$", argument) and os.path.isfile(argument):
        warn(f"{argument!r} is taken as the text itself. For the file, give - < {argument}.")
    return argument
