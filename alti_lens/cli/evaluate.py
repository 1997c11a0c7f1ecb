"""`alti-lens eval`: run one of the papers' experiments, and print its table."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..errors import AltiError
from ..tables import roles
from . import options as shared
from . import reading

_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TRANSLATOR = "google/flan-t5-small"
_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Each evaluation's default model and help text.
_EVALUATIONS = {
    "evidence": ("gpt2", "the rank of the deciding word, on BLiMP and IOI"),
    "faithfulness": (_CLASSIFIER, "delete or keep the top tokens, on SST-2 or BLiMP"),
    "hallucinations": (_TRANSLATOR, "find hallucinated translations"),
    "alignment": (_TRANSLATOR, "align the words of translations"),
    "citations": (shared.CHAT_MODEL, "find the sentences that an answer needs, on SQuAD's format"),
    "circuits": ("gpt2", "test each method's top edges, on MIB's curve"),
    "pointing": (_VISION_MODEL, "find the thing asked about, in drawn scenes"),
    "shares": ("gpt2", "set a rollout beside the effect of replacing each quarter of a text"),
    "sanity": ("gpt2", "check that attributions change with the weights"),
    "npi": ("google-bert/bert-base-cased", 'six tests of knowing where "any" and "ever" fit'),
}
# The columns of each evaluation that reads a task file.
_ROLES = {
    "evidence": roles.EVIDENCE,
    "faithfulness": roles.PROMPTS,
    "sanity": roles.PROMPTS,
    "shares": roles.TEXTS,
    "circuits": roles.CIRCUIT,
    "hallucinations": roles.HALLUCINATIONS,
    "alignment": roles.ALIGNMENT,
}
# The command uses these options itself. All others are arguments of the evaluation.
_NOT_PASSED_ON = ("run", "name", "model", "revision", "device", "dtype", "json", "plot")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _counts(text: str) -> list[int]:
    return [shared.count(number) for number in _names(text)]


# The settings of an option that takes several names, with commas or by being repeated.
_NAME_LIST: dict[str, Any] = {"action": "extend", "type": _names, "metavar": "NAME"}


def register(commands: shared.Commands) -> None:
    """Add the command `eval` and its options."""
    parent = commands.add_parser("eval", help="run a paper's experiment")
    names = parent.add_subparsers(title="evaluations", dest="name", metavar="NAME", required=True)
    for name, (model, about) in _EVALUATIONS.items():
        parser = names.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        if name == "pointing":
            parser.add_argument(
                "--seed", type=int, metavar="N", help="the first scene's seed (default: 0)"
            )
            about = """such as '{"do_image_splitting": false}', which is much quicker"""
            parser.add_argument("--chat-options", type=json.loads, metavar="JSON", help=about)
        else:
            parser.add_argument(
                "--data", metavar="PATH", help="a file or folder, in place of the default"
            )
        about = "one or more, with commas; or best (default: the paper's)"
        parser.add_argument("--method", dest="methods", **_NAME_LIST, help=about)
        parser.add_argument("--limit", type=shared.count, metavar="N", help="rows of each file")
        parser.add_argument("--json", action="store_true", help="print JSON, not a table")
        parser.add_argument("--plot", type=Path, metavar="FILE", help="write .png, .pdf or .svg")
        if name == "npi":
            _add_npi(parser)
        elif name not in ("circuits", "pointing"):
            parser.add_argument("--rows", help="even, odd, or a slice such as ::3")
        if name == "citations":
            about = "such as plain, instruction, repeated or made-up (default: all)"
            parser.add_argument("--cases", **_NAME_LIST, help=about)
        if name == "shares":
            about = "the windows' lengths in tokens, with commas (default: 32,256)"
            parser.add_argument("--lengths", type=_counts, metavar="N", help=about)
        if name == "evidence":
            parser.add_argument(
                "--bos",
                dest="prepend_bos",
                action=argparse.BooleanOptionalAction,
                help="start with a BOS, which is not ranked (default: only for best)",
            )
        if model == _TRANSLATOR:
            parser.add_argument("--template", help="the model's input, with {} for the source")
            for side in ("source", "target"):
                parser.add_argument(
                    f"--{side}-language", metavar="TAG", help="for NLLB and the like"
                )
        if name == "hallucinations":
            parser.add_argument(
                "--embedder", metavar="MODEL", help="default: sentence-transformers/LaBSE"
            )
        if name == "circuits":
            about = "leave out pairs that differ in length"
            parser.add_argument("--skip-unequal", action="store_true", help=about)
        if name in _ROLES:
            reading.add(parser, _ROLES[name])
        shared.add_model(parser, model)
        parser.set_defaults(run=run)


def _add_npi(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--environment",
        dest="environments",
        **_NAME_LIST,
        help="test only these (default: all nine)",
    )
    add("--train", **_NAME_LIST, help="cola, own, others, all-but-one, all, or one environment")
    add("--train-limit", type=shared.count, metavar="N", help="training rows of each environment")
    add("--cola", metavar="PATH", help="CoLA's folder (default: beside --data, else downloaded)")
    add("--bag-of-words", action="store_true", help="max-pool the model's static embeddings")
    add("--glove", metavar="FILE", help="max-pool these word vectors instead")
    add("--finetune", action="store_true", help="train the whole encoder, not only a classifier")
    add("--seeds", type=shared.count, metavar="N", help="fine-tuning runs to average (default: 1)")
    add("--epochs", type=shared.count, metavar="N", help="the most for each run (default: 3)")
    add("--learning-rate", type=float, metavar="RATE", help="default: 2e-5")
    add("--intermediate", metavar="FILE", help="first train on sentence pairs (MNLI) or tags (CCG)")
    add("--work", metavar="DIR", help="for features and checkpoints (default: in the cache)")


def run(options: argparse.Namespace) -> None:
    """Run the evaluation, print its table, and write its figure if `--plot` asks for one."""
    if options.plot:
        if options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise AltiError("--plot must end in .png, .pdf or .svg.")
        shared.require_folder(options.plot)
        from ..views import figure  # noqa: F401  Without matplotlib, fail before the work.

    from .. import evals

    arguments = reading.take(options)
    for name, value in vars(options).items():
        if name not in _NOT_PASSED_ON and value is not None:
            arguments[name] = value
    if options.name != "npi":
        table = getattr(evals, options.name)(lambda: shared.load(options), **arguments)
    else:
        loading = {name: getattr(options, name) for name in ("device", "dtype", "revision")}
        table = evals.npi.study(options.model, **loading, **arguments)
    print(table.to_json() if options.json else table, flush=True)
    if options.plot:
        shared.write_plot(table, options.plot)
