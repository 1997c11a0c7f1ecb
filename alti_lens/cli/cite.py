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
    add("question", metavar="QUESTION", help="- reads standard input")
    files = "a text file, or - for standard input; repeat it for more"
    add("--context", action="append", required=True, metavar="FILE", help=files)
    add("--answer", help="the answer to force (default: the model's own)")
    add("--system", help="a system prompt")
    shared.add_sources(parser)
    add("--method", help="removal (the default), removal-direct, or one of al.attribute's")
    add("--encoding", help="the files' (default: UTF-8 or UTF-16, else Windows-1252)")
    shared.add_generation(parser)
    shared.add_output(parser)
    shared.add_model(parser, shared.CHAT_MODEL)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from rich.console import Console

    from ..calls import citing
    from ..calls.call import Call
    from ..explain import cite
    from ..host.adapters import adapt
    from ..views import terminal

    shared.check_output(options.out)
    if [options.question, *options.context].count("-") > 1:
        raise AltiError("Standard input can be read only once. Give - for one thing.")
    question, method = shared.text(options.question), cite.choose(options.method)
    if not question.strip():
        raise AltiError("The question is empty. Give one.")
    passages = [_passage(name, options.encoding) for name in options.context]

    call = Call(adapt(shared.load(options)))
    citing.require_decoder(call)
    call.vocabulary.choose(None, options.chat_options)
    asked = question, passages, options.system, options.answer
    case = citing.retrieval(call, *asked, options.max_new_tokens, options.sources)
    cited = cite.explain(call, case, method)
    if options.out:
        cited.save(options.out)
    if options.json:
        fields = {name: getattr(cited, name) for name in ("answer", "sources", "statements")}
        fields |= {n: getattr(cited, n).tolist() for n in ("scores", "support", "logprob")}
        print(json.dumps({"method": method, **fields, "info": asdict(cited.info)}))
    else:
        terms = cited.statements, cited.sources, cited.scores, cited.support
        terminal.show_citations(*terms, cited._caption(), Console())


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
