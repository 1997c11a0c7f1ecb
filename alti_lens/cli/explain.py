"""`alti-lens explain`: attribute one text, and print or save the result."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..errors import AltiError, option
from . import options as shared

if TYPE_CHECKING:
    from ..host.adapters import Host
    from ..request.argument_types import Model
    from ..results import PlusResult
    from ..results.plus import Hallucination
    from ..text.inputs import Input

# The fields that `--json` prints for each method, besides the tokens and their scores.
_JSON_FIELDS = {
    "alti": "pos sink",
    "alti-logit": "answer incorrect pos logit centred_logit probability embed bias sink mlp "
    "by_layer soft_cap",
    "alti-plus": "target_text target_tokens n_forced source prefix sink logprob",
}


def register(commands: shared.Commands) -> None:
    """Add the command `explain` and its options."""
    parser = commands.add_parser(
        "explain",
        help="attribute one text",
        description="Attribute one text: by ALTI-Logit for a decoder, a task head or an --answer, "
        "by ALTI+ for a translation model or a --target, and by ALTI for an encoder.",
    )
    parser.add_argument("text", metavar="TEXT", help="the prompt or source; - reads standard input")
    parser.add_argument(
        "--answer", help='a token with its leading space, such as " are"; or a class'
    )
    parser.add_argument("--incorrect", help="a token or class whose logit is subtracted")
    parser.add_argument(
        "--target", help="a translation or answer to force (default: the model's own)"
    )
    parser.add_argument(
        "--pair", help="the second text of a pair: a passage, a context to answer from"
    )
    parser.add_argument("--pos", type=int, metavar="N", help="the position to explain, from 0")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send TEXT through the chat template (default: for a chat model, unless TEXT is no "
        "question and you say what follows it)",
    )
    shared.add_images(parser)
    shared.add_method(parser)
    parser.add_argument("--threshold", type=float, help="flag a hallucination score from here up")
    parser.add_argument("--words", action="store_true", help="merge tokens into words")
    shared.add_output(parser)
    shared.add_model(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Attribute the text, and print the result as a figure or as JSON."""
    text = shared.text(options.text)
    if not text:
        raise AltiError("The text is empty. Give a prompt to explain.")
    shared.check_output(options.out)

    if options.image and options.chat is False:
        raise AltiError("An image goes into a chat. Leave --no-chat out.")
    options.image = shared.images(options)

    method, result = _explain(shared.load(options, for_one_call=True), text, options)
    verdict = None
    if method == "alti-plus":
        verdict = result.hallucination(options.threshold)
    shown = result.merge() if options.words else result
    if options.out:
        shown.save(options.out)
    is_batch = isinstance(shown, Sequence)  # A token classifier has a result for each entity.
    items = shown if is_batch else [shown]
    if options.json:
        objects = [_as_json(method, item, result, verdict) for item in items]
        print(json.dumps(objects if is_batch else objects[0]))
        return
    _print_figures(method, items)
    if verdict:
        flag = {None: "", True: ", flagged", False: ", not flagged"}[verdict.flagged]
        print(
            f"Hallucination score {verdict.score:.3f}{flag}; "
            f"mean log-probability {verdict.logprob:.3f}"
        )


def _print_figures(method: str, results: Sequence[Any]) -> None:
    """Draw each result's token scores in the terminal, and for ALTI-Logit its other terms."""
    from rich.console import Console

    from ..views import layouts, terminal
    from ..views.layouts import logit

    for result in results:
        figure = layouts.static_figure(result, "tokens")
        if method == "alti-logit":
            figure = replace(figure, panels=[*figure.panels, logit.whole(result).spelled_out()])
        terminal.show(figure, Console())
    if method == "alti-logit" and logit.advice(results[0]):
        print(logit.advice(results[0]))


def _explain(model: Model, text: str, options: argparse.Namespace) -> tuple[str, Any]:
    """Return the name of the method that the options and the model call for, and its result."""
    from ..api import default_method_name
    from ..api.alti import alti
    from ..api.attribute import attribute
    from ..api.logit import alti_logit
    from ..api.plus import alti_plus
    from ..host.adapters import adapt
    from ..text.chats import user_message

    host = adapt(model)
    has_pair = options.pair is not None
    has_answer = any(x is not None for x in (options.answer, options.incorrect, options.pos))
    if options.image:
        options.chat = True
    elif options.chat is None:
        is_continued = has_answer or options.target is not None or options.bos is not None
        options.chat = _is_chat_by_default(host, text, is_continued)
    has_target = options.target is not None or options.chat
    method = options.method or default_method_name(host, has_answer, has_target, has_pair)
    _refuse_unused_options(host, method, options)

    input: Input = text
    if has_pair:
        input = (text, options.pair)
    elif options.chat:
        input = [user_message(text, options.image)]
    common = {
        "prepend_bos": options.bos,
        "chat_options": options.chat_options,
        "paper": options.paper,
    }
    if method == "alti":
        return method, alti(model, input, **common)
    common["source_language"] = options.source_language
    common["target_language"] = options.target_language
    if method == "alti-plus":
        common["max_new_tokens"] = options.max_new_tokens
        return method, alti_plus(model, input, options.target, **common)
    if options.pos is not None:
        common["pos"] = options.pos
    if method == "alti-logit":
        return method, alti_logit(model, input, options.answer, options.incorrect, **common)
    return method, attribute(
        model, input, options.answer, options.incorrect, method=method, **common
    )


def _is_chat_by_default(host: Host, text: str, is_continued: bool) -> bool:
    """Tell whether the text goes through the chat template when there is no `--chat`.

    `is_continued` says that the options treat the text as a prompt to continue. A question goes
    through the template even then.
    """
    vocabulary = host.vocabulary
    if not (
        host.kind == "decoder" and vocabulary.conventions.generates and vocabulary.has_template
    ):
        return False
    if vocabulary.written_in(text) is not None:  # The user has applied the template.
        return False
    is_question = text.rstrip().endswith(("?", "\uff1f"))
    return is_question or not is_continued


def _refuse_unused_options(host: Host, method: str, options: argparse.Namespace) -> None:
    """Refuse an option that this method or model would ignore."""
    explains_a_logit = method not in ("alti", "alti-plus")
    is_used = {
        "answer": explains_a_logit,
        "incorrect": explains_a_logit,
        "target": method == "alti-plus",
        "threshold": method == "alti-plus",
        "target_language": host.kind == "encoder-decoder",
        "source_language": host.kind == "encoder-decoder",
        "chat_options": options.chat,
        "pair": host.vocabulary.conventions.reads_pairs and not options.chat,
        "pos": explains_a_logit,
    }
    for name, used in is_used.items():
        if not used and getattr(options, name) is not None:
            raise AltiError(
                f"{option(name)} has no meaning for {method} on this {host.kind}. Leave it out."
            )


def _without_nan(value: float) -> float | None:
    """Return None for NaN, which JSON cannot hold."""
    if math.isnan(value):
        return None
    return value


def _as_json(
    method: str, shown: Any, unmerged: PlusResult, verdict: Hallucination | None
) -> dict[str, object]:
    """Return the JSON object of one result. `unmerged`, before `--words`, has ALTI+'s metrics."""
    names = ["str_tokens", "token_ids", "scores", *_JSON_FIELDS.get(method, "method").split()]
    fields = {}
    for name in names:
        value = getattr(shown, name)
        fields[name] = value.tolist() if hasattr(value, "tolist") else value
    if shown.boxes:
        fields["boxes"] = {position: box._asdict() for position, box in shown.boxes.items()}
    if verdict:
        fields["metrics"] = {name: _without_nan(x) for name, x in unmerged.metrics().items()}
        token_scores = 1 - shown.share() / (1 - shown.sink)
        fields["hallucination"] = vars(verdict) | {"token_scores": token_scores.tolist()}
    return {"method": method, **fields, "info": asdict(shown.info)}
