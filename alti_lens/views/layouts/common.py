"""The `Layout` class, and the parts that several layouts share."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ...results.base import R, Result, Scored
from .. import text
from ..colours import Scale
from ..panels import Heading, Panel, SelectionLink, Strip

SINK_NOTE = "The sink is the first position, where idle heads rest whatever token stands there."
HEAD_NOTE = "L9H9 is head 9 of layer 9, and MLP0 is layer 0's MLP."
SIGN_NOTE = "Red is positive, and blue is negative."
Page = tuple[list[Panel], list[SelectionLink]]  # Panels, and what a selection in each does.


@dataclass(frozen=True)
class Layout(Generic[R]):
    """What one kind of result shows."""

    heading: Callable[[R], Heading]  # The question that it answers, and the answer in a sentence.
    views: Mapping[str, Callable[[R], list[Panel]]]  # The main one is first.
    # The interactive page. By default it has all the views, and no links.
    page: Callable[[R], Page] | None = None


def quoted(words: str) -> str:
    return f"\u201c{text.clipped(words, 60) or text.visible(words)}\u201d"


def figure(value: float | Tensor) -> str:
    """Return a number for a sentence: with two decimals, or two digits if it is small."""
    return f"{value:.2g}" if 0 < abs(float(value)) < 0.1 else f"{value:z.2f}"


def listed(names: Sequence[str]) -> str:
    """Return one name, or the names of several things that tie."""
    if len(names) == 1:
        return names[0]
    if len(names) > 3:
        names = [*names[:2], f"{len(names) - 2} more"]
    return f"each of {', '.join(names[:-1])} and {names[-1]}"


def named_inputs(
    prompt: str,
    answer: str | None = None,
    incorrect: str | None = None,
    corrupted: str | None = None,
    is_first: bool = False,
) -> dict[str, str]:
    """Return the prompts and answers that a result has, for its heading."""
    prompts = {"First prompt" if is_first else "Prompt": prompt, "Corrupted": corrupted}
    answers = {"Answer": answer, "Against": incorrect}
    given = {name: shortened(words) for name, words in prompts.items() if words}
    return given | {name: quoted(words) for name, words in answers.items() if words is not None}


def excerpt(result: Result) -> str:
    """Return the input as its user wrote it, shortened in the middle.

    A decoder's prompt ends at the explained position, since the model cannot see what follows.
    """
    tokens, image_tokens = result._tokens, result.boxes
    positions = range(len(tokens))
    if result.info.kind == "decoder" and result._read_position is not None:
        positions = positions[: result._read_position + 1]
    written = (k for k in positions if tokens.authors[k] and k not in image_tokens)
    return shortened(tokens.text(written))


def shortened(prompt: str) -> str:
    """Return a prompt on one line, without its middle if it is long."""
    words = " ".join(prompt.split())
    if len(words) <= 160:
        return words
    return f"{words[:70]} \u2026 {words[-85:]}"


def leaders(result: Scored, sign: int) -> tuple[str, float]:
    """Name the written tokens with the highest score, or the lowest for a `sign` of -1."""
    ranked = result.leaders(lowest=sign < 0)
    if not ranked:
        return "none", 0
    names, counts = [], Counter(piece.strip() for piece in result._tokens.pieces)
    for position, token, _ in ranked:
        is_repeated = counts[token.strip()] > 1
        names.append(f"{quoted(token)} ({position})" if is_repeated else quoted(token))
    return listed(names), ranked[0].score


def finding(result: Scored, what: str, sign: int = 1) -> str:
    """Say which written token has most with this sign, and which other term has more still."""
    names, score = leaders(result, sign)
    sentence = f"Of the tokens that you wrote, {what} comes from {names}: {figure(score)}."
    if sign * score <= 0:
        sentence = f"No token that you wrote has a {'positive' if sign > 0 else 'negative'} score."
    others = other_terms(result)
    largest = max(others, key=lambda name: sign * others[name], default=None)
    if largest is not None and sign * others[largest] > max(0, sign * score):
        sentence += f" More comes from {largest}: {figure(others[largest])}."
    return sentence


def explain_shares(result: Scored, meaning: str) -> str:
    """Return what a page of shares says about its numbers, its colours and any sink."""
    colours = "A stronger colour is a larger share."
    if result._is_difference:
        colours = f"Here each is one result's minus another's. {SIGN_NOTE}"
    return " ".join([meaning, colours, SINK_NOTE if "the sink" in result.terms else ""]).strip()


def other_terms(result: Scored) -> dict[str, float]:
    """Return the result's terms that belong to no input token."""
    return {name: part for name, part in result.terms.items() if name != "tokens"}


def caption(result: Result) -> str:
    """Return a line that names the model and the settings behind a result's numbers."""
    info = result.info
    notes = [info.model, info.dtype, *info.derived]
    if info.paper:
        notes.append("computed as in the papers")
    if info.measure != "l1":
        notes.append("L2 norm")
    if info.invariant:
        notes.append("the same for raw and processed weights")
    if info.weight_processing:
        notes.append("processed weights")
    if info.hooks:
        notes.append(f"{len(info.hooks)} hook(s)")
    return text.visible(" · ".join(notes))


def scale_for(result: Result, values: Tensor, signed: bool = False, square: bool = False) -> Scale:
    """Choose a colour scale for values by token, which the sinks cannot wash out."""
    return Scale.beside(values, signed or result._is_difference, result._tokens.sinks, square)


def token_strip(
    result: Result,
    title: str,
    values: Tensor,
    signed: bool,
    note: str = "",
    others: Mapping[str, float] = {},
) -> Strip:
    """Return the input's tokens, coloured by `values`. With `others`, these make up a sum."""
    scale = scale_for(result, values, signed)
    return Strip(title, result._tokens, values, scale, note=note, has_total=True, others=others)
