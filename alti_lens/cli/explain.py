"""`alti-lens explain`: one attribution."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from ..errors import AltiError
from . import options as shared


def register(commands: Any) -> None:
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
    text = shared.text(options.text)
    if not text:
        raise AltiError("The text is empty. Give a prompt to explain.")
    shared.check_output(options.out)

    if options.image and options.chat is False:
        raise AltiError("A picture goes into a chat. Leave --no-chat out.")
    options.image = shared.images(options)

    method, result = _explain(shared.load(options, for_one_call=True), text, options)
    verdict = result.hallucination(options.threshold) if method == "alti-plus" else None
    shown = result.merge() if options.words else result
    if options.out:
        shown.save(options.out)
    each = shown if isinstance(shown, Sequence) else [shown]  # a result for each entity
    if options.json:
        objects = [_as_json(method, one, result, verdict) for one in each]
        print(json.dumps(objects if each is shown else objects[0]))
        return

    from rich.console import Console

    from ..views import layouts, terminal
    from ..views.layouts import logit

    for one in each:
        picture = layouts.picture(one, "tokens")
        terms = logit.terms(one)[:1] if method == "alti-logit" else []
        terminal.show(replace(picture, panels=[*picture.panels, *terms]), Console())
    if method == "alti-logit" and logit.advice(each[0]):
        print(logit.advice(each[0]))
    if verdict:
        flag = {None: "", True: ", flagged", False: ", not flagged"}[verdict.flagged]
        print(
            f"Hallucination score {verdict.score:.3f}{flag}; "
            f"mean log-probability {verdict.logprob:.3f}"
        )


def _explain(model: Any, text: Any, options: argparse.Namespace) -> tuple[str, Any]:
    from ..api import choose
    from ..api.alti import alti
    from ..api.attribute import attribute
    from ..api.logit import alti_logit
    from ..api.plus import alti_plus
    from ..host.adapters import adapt
    from ..text.chats import asking

    host = adapt(model)
    kind, has_pair = host.kind, options.pair is not None
    has_answer = any(x is not None for x in (options.answer, options.incorrect, options.pos))
    options.chat = True if options.image else options.chat
    if options.chat is None:
        can_chat = kind == "decoder" and host.vocabulary.conventions.generates
        can_chat = can_chat and host.vocabulary.has_template
        is_continued = has_answer or options.target is not None or options.bos is not None
        is_question = text.rstrip().endswith(("?", "\uff1f"))
        is_rendered = can_chat and host.vocabulary.written_in(text) is not None
        options.chat = bool(can_chat and not is_rendered and (is_question or not is_continued))
    method = options.method or choose(
        host, has_answer, options.target is not None or options.chat, has_pair
    )
    usable = {
        "answer": method not in ("alti", "alti-plus"),
        "incorrect": method not in ("alti", "alti-plus"),
        "target": method == "alti-plus",
        "threshold": method == "alti-plus",
        "target_language": kind == "encoder-decoder",
        "source_language": kind == "encoder-decoder",
        "chat_options": options.chat,
        "pair": host.vocabulary.conventions.reads_pairs and not options.chat,
        "pos": method not in ("alti", "alti-plus"),
    }
    for name, fits in usable.items():
        if not fits and getattr(options, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise AltiError(f"{flag} has no meaning for {method} on this {kind}. Leave it out.")

    if options.pair is not None:
        text = (text, options.pair)
    elif options.chat:
        text = [asking(text, options.image)]
    common = {
        "prepend_bos": options.bos,
        "chat_options": options.chat_options,
        "paper": options.paper,
    }
    if method == "alti":
        return method, alti(model, text, **common)
    common |= {side: getattr(options, side) for side in ("source_language", "target_language")}
    if method == "alti-plus":
        limit = options.max_new_tokens
        return method, alti_plus(model, text, options.target, max_new_tokens=limit, **common)
    common["pos"] = -1 if options.pos is None else options.pos
    if method == "alti-logit":
        return method, alti_logit(model, text, options.answer, options.incorrect, **common)
    return method, attribute(
        model, text, options.answer, options.incorrect, method=method, **common
    )


def _as_json(method: str, shown: Any, result: Any, verdict: Any) -> dict[str, Any]:
    names = {
        "alti": "pos sink",
        "alti-logit": "answer incorrect pos logit probability embed bias sink mlp by_layer "
        "soft_cap",
        "alti-plus": "target_text target_tokens n_forced source prefix sink logprob",
    }.get(method, "method")
    fields = {
        name: getattr(shown, name) for name in ["str_tokens", "token_ids", "scores", *names.split()]
    }
    if shown.boxes:
        fields["boxes"] = {position: box._asdict() for position, box in shown.boxes.items()}
    if verdict:
        fields["metrics"] = {k: None if math.isnan(v) else v for k, v in result.metrics().items()}
        fields["hallucination"] = vars(verdict) | {
            "token_scores": (1 - shown.share() / (1 - shown.sink)).tolist()
        }
    fields = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in fields.items()}
    return {"method": method, **fields, "info": asdict(shown.info)}
