"""`alti-lens cite`: an answer with its sources."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import AltiError
from . import options as shared

if TYPE_CHECKING:
    from ..results import Citations


def register(commands: shared.Commands) -> None:
    """Add the command `cite` and its options."""
    parser = commands.add_parser(
        "cite",
        help="find the sources of an answer",
        description="Answer a question from a context, and score each part of the context for "
        "each sentence of the answer.",
    )
    add = parser.add_argument
    add("question", metavar="QUESTION", nargs="?", help="- reads standard input")
    files = "text files, or - for standard input"
    add("--context", action="extend", nargs="+", default=[], metavar="FILE", help=files)
    shared.add_images(parser)
    add("--answer", help="the answer to force (default: the model's own)")
    add("--incorrect", help="another answer, whose scores are subtracted")
    add("--trials", type=_trials, metavar="N", help="how many sources to delete, or all")
    add("--system", help="a system prompt")
    shared.add_sources(parser)
    add("--method", help="removal (the default), delete, removal-direct, or one of al.attribute's")
    add("--encoding", help="the files' encoding (default: UTF-8 or UTF-16, else Windows-1252)")
    shared.add_generation(parser)
    shared.add_output(parser)
    shared.add_model(parser, shared.CHAT_MODEL)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Answer the question from the context, and print each statement's sources."""
    from rich.console import Console

    from ..host.adapters import adapt
    from ..methods.citations import cases, scoring
    from ..request.request import Request
    from ..views import terminal

    shared.check_output(options.out)
    if not options.context and not options.image:
        raise AltiError("There is nothing to cite. Give --context FILE or --image FILE.")
    if options.question is None:  # --context has taken the question as its last file.
        if len(options.context) < 2:
            raise AltiError("Give a question, besides the files to cite.")
        options.question = options.context.pop()
    if [options.question, *options.context].count("-") > 1:
        raise AltiError("Standard input can be read only once. Give - for one thing.")
    question = shared.text(options.question)
    method = scoring.choose(options.method, options.trials)
    if not question.strip():
        raise AltiError("The question is empty. Give one.")
    passages = _read_passages(options.context, options.encoding)
    images = shared.images(options)

    request = Request(adapt(shared.load(options, for_one_call=True)))
    cases.require_decoder(request)
    request.vocabulary.choose(None, options.chat_options)

    def cite(answer: str | None) -> Citations:
        case = cases.retrieval(
            request,
            question,
            passages,
            answer=answer,
            images=images,
            system=options.system,
            unit=options.sources,
            limit=options.max_new_tokens,
        )
        return scoring.explain(request, case, method)

    citations = cite(options.answer)
    if options.incorrect is not None:
        citations = scoring.contrasted(citations, cite(options.incorrect))
    if options.out:
        citations.save(options.out)
    if options.json:
        texts = "method", "answer", "incorrect", "sources", "names", "statements", "steps"
        fields = {name: getattr(citations, name) for name in texts}
        numbers = "scores", "measured", "support", "logprob"
        fields |= {name: getattr(citations, name).tolist() for name in numbers}
        fields["between"] = None if citations.between is None else citations.between.tolist()
        print(json.dumps({**fields, "info": asdict(citations.info)}))
    else:
        terminal.show_citations(citations, Console())


def _trials(text: str) -> int | str:
    """Parse `--trials`, which is "all" or a count."""
    return text if text == "all" else shared.count(text)


def _read_passages(paths: list[str], encoding: str | None) -> dict[str, str]:
    """Return each file's text by the file's name, or by its path if two names are the same."""
    names = ["standard input" if path == "-" else Path(path).name for path in paths]
    if len(set(names)) < len(names):
        names = paths
    return {name: _read_passage(path, encoding) for name, path in zip(names, paths, strict=True)}


def _read_passage(name: str, encoding: str | None) -> str:
    from ..tables import lines

    if name == "-":
        with lines.standard_input() as path:
            text = "".join(lines.read_lines(path, encoding))
    else:
        path = Path(name).expanduser()
        if not path.is_file() and not path.is_fifo():
            raise AltiError(
                f"--context {name[:60]!r} is not a file. Give a text file's path, or -."
            )
        text = "".join(lines.read_lines(path, encoding))
    if not text.strip():
        raise AltiError(f"The context {name} is empty. Give some text, or leave the file out.")
    return text
