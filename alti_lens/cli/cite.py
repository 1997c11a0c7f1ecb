"""`alti-lens cite`: an answer with its sources."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import AltiError
from . import options as shared


def register(commands: Any) -> None:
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
    add("--trials", type=_trials, metavar="N", help="how many sources to measure, or all")
    add("--system", help="a system prompt")
    shared.add_sources(parser)
    add("--method", help="removal (the default), delete, removal-direct, or one of al.attribute's")
    add("--encoding", help="the files' (default: UTF-8 or UTF-16, else Windows-1252)")
    shared.add_generation(parser)
    shared.add_output(parser)
    shared.add_model(parser, shared.CHAT_MODEL)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from rich.console import Console

    from ..host.adapters import adapt
    from ..methods.citations import cases
    from ..methods.citations import scoring as cite
    from ..request.request import Request
    from ..views import terminal

    shared.check_output(options.out)
    if not options.context and not options.image:
        raise AltiError("There is nothing to cite. Give --context FILE or --image FILE.")
    if options.question is None:  # It stands after the files.
        if len(options.context) < 2:
            raise AltiError("Give a question, besides the files to cite.")
        options.question = options.context.pop()
    if [options.question, *options.context].count("-") > 1:
        raise AltiError("Standard input can be read only once. Give - for one thing.")
    question, method = shared.text(options.question), cite.choose(options.method, options.trials)
    if not question.strip():
        raise AltiError("The question is empty. Give one.")
    names = ["standard input" if name == "-" else Path(name).name for name in options.context]
    names = names if len(set(names)) == len(names) else options.context
    files = zip(names, options.context, strict=True)
    passages = {name: _passage(path, options.encoding) for name, path in files}

    images = shared.images(options)

    request = Request(adapt(shared.load(options, for_one_call=True)))
    cases.require_decoder(request)
    request.vocabulary.choose(None, options.chat_options)
    how = {"system": options.system, "unit": options.sources, "limit": options.max_new_tokens}

    def cited_for(answer: str | None) -> Any:
        case = cases.retrieval(request, question, passages, answer=answer, images=images, **how)
        return cite.explain(request, case, method)

    cited = cited_for(options.answer)
    if options.incorrect is not None:
        cited = cite.contrasted(cited, cited_for(options.incorrect))
    if options.out:
        cited.save(options.out)
    if options.json:
        texts = "method", "answer", "incorrect", "sources", "names", "statements"
        fields = {name: getattr(cited, name) for name in texts}
        numbers = "scores", "measured", "support", "logprob"
        fields |= {name: getattr(cited, name).tolist() for name in numbers}
        print(json.dumps({**fields, "info": asdict(cited.info)}))
    else:
        terminal.show_citations(cited, Console())


def _trials(text: str) -> int | str:
    return text if text == "all" else shared.count(text)


def _passage(name: str, encoding: str | None) -> str:
    from ..tables import lines

    if name == "-":
        with lines.standard_input() as path:
            text = "".join(lines.raw(path, encoding))
    elif (path := Path(name).expanduser()).is_file() or path.is_fifo():
        text = "".join(lines.raw(path, encoding))
    else:
        raise AltiError(f"--context {name[:60]!r} is not a file. Give a text file's path, or -.")
    if not text.strip():
        raise AltiError(f"The context {name} is empty. Give some text, or leave the file out.")
    return text
