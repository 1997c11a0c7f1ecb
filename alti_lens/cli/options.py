"""Options that several commands share."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from .. import files
from ..errors import AltiError, warn
from ..methods import registry

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENDINGS = (".svg", ".html", ".png", ".pdf", ".csv", ".safetensors")


def add_model(parser: argparse.ArgumentParser, default: str = "gpt2") -> None:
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
    names = ["best", *(name for name in registry.for_commands() if with_cite or name != "cite")]
    parser.add_argument(
        "--method",
        choices=names,
        metavar="NAME",
        type=lambda name: name.replace("_", "-"),
        help=f"{', '.join(names)} (default: the one that fits the model)",
    )
    parser.add_argument(
        "--paper", action="store_true", help="give the authors' numbers, and no BOS unless --bos"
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
    example = """the chat template's, such as '{"enable_thinking": false}'"""
    parser.add_argument("--chat-options", type=json.loads, metavar="JSON", help=example)
    own = "of the model's own output (default: 128)"
    parser.add_argument("--max-new-tokens", type=count, default=128, metavar="N", help=own)


def add_images(parser: argparse.ArgumentParser) -> None:
    about = "a picture to show the model before the text; repeat it for more"
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=about)


def images(options: argparse.Namespace) -> list[Any]:
    """Read the files of --image, so that a bad one is found before the model loads."""
    if not options.image:
        return []
    from ..host.vision import files

    return [*map(files.opened, options.image)]


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sources",
        choices=("sentences", "paragraphs", "passages", "messages", "regions"),
        help="what is cited (default: sentences, and a picture's regions); a passage is a whole "
        "file or cell",
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, not a picture")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"write {', '.join(_ENDINGS)}")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def load(options: argparse.Namespace, for_one_call: bool = False) -> Any:
    from ..host.load import by_name

    how = options.device, options.dtype, options.revision
    return by_name(options.model, *how, for_one_call=for_one_call)


def require_folder(output: Path) -> None:
    if not output.expanduser().parent.is_dir():
        raise AltiError(f"The folder {output.parent} does not exist. Make it first.")


def check_output(path: Path | None) -> None:
    if path and path.suffix.lower() not in _ENDINGS:
        raise AltiError(f"--out must end in one of {', '.join(_ENDINGS)}.")
    if path:
        require_folder(path)


def write_plot(result: Any, path: Path) -> None:
    with files.atomic(path) as draft:
        result.plot().savefig(draft, format=path.suffix[1:].lower(), dpi=200)


def text(argument: str) -> str:
    """Give the argument itself, or for - standard input, which is read as a file is."""
    if argument == "-":
        from ..tables import lines

        with lines.standard_input() as path:
            return "".join(lines.raw(path)).removesuffix("\n")
    if re.search(r"\.\w+$", argument) and os.path.isfile(argument):
        warn(f"{argument!r} is taken as the text itself. For the file, give - < {argument}.")
    return argument
