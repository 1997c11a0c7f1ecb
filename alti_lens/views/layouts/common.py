"""The `Layout` class, and the parts that several layouts share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic

import torch
from jaxtyping import Float
from torch import Tensor

from ...results.base import R, Result, Scored
from ...text.tokens import Tokens
from .. import text
from ..colours import Scale
from ..images import on_images
from ..panels import Heading, Panel, SelectionLink, Strip

SINK_NOTE = "The sink is the first position, where idle heads rest whatever token stands there."


@dataclass(frozen=True)
class Layout(Generic[R]):
    """What one kind of result shows."""

    heading: Callable[[R], Heading]  # The question that it answers, and the answer in a sentence.
    views: Mapping[str, Callable[[R], list[Panel]]]  # The main one is first.
    # The interactive page's panels, and what a selection in each does. By default, all the views.
    page: Callable[[R], tuple[list[Panel], list[SelectionLink]]] | None = None


def quoted(words: str) -> str:
    return f"\u201c{text.clipped(words, 60) or text.visible(words)}\u201d"


def named_answers(answer: str | None, incorrect: str | None) -> dict[str, str]:
    """Return the answers that a result has, for its heading."""
    answers = {"Answer": answer, "Against": incorrect}
    return {name: quoted(words) for name, words in answers.items() if words is not None}


def excerpt(result: Result) -> str:
    """Return the input as its user wrote it, shortened in the middle."""
    tokens, image_tokens = result._tokens, result.boxes
    written = (k for k in range(len(tokens)) if tokens.authors[k] and k not in image_tokens)
    return shortened(tokens.text(written))


def shortened(prompt: str) -> str:
    """Return a prompt on one line, without its middle if it is long."""
    words = " ".join(prompt.split())
    if len(words) <= 160:
        return words
    return f"{words[:70]} \u2026 {words[-85:]}"


def leader(result: Result, scores: Float[Tensor, " src"]) -> tuple[str, float]:
    """Return the written character, token or whole image that scores most, with its score."""
    (words, *_), _ = on_images([Strip("", result._tokens, scores, Scale(0, 1))], [])
    assert isinstance(words, Strip)
    words = words.by_character()
    written = [k for k, author in enumerate(words.tokens.authors) if author] or [0]
    best = max(written, key=lambda k: float(words.values[k]))
    return quoted(words.tokens.pieces[best]), float(words.values[best])


def caption(result: Result) -> str:
    """Return a line that names the model and the settings behind a result's numbers."""
    info = result.info
    notes = [info.model, info.dtype, *info.derived]
    if info.paper:
        notes.append("computed as in the papers")
    if info.measure != "l1":
        notes.append("L2 norm")
    if info.invariant:
        notes.append("independent of weight processing")
    if info.weight_processing:
        notes.append("processed weights")
    if info.hooks:
        notes.append(f"{len(info.hooks)} hook(s)")
    return text.visible(" · ".join(notes))


def scale_for(result: Result, values: Tensor, signed: bool = False, square: bool = False) -> Scale:
    """Choose a colour scale for values by token, which the sinks cannot wash out."""
    return Scale.beside(values, signed or result._is_difference, result._tokens.sinks, square)


def token_strip(result: Result, title: str, values: Tensor, signed: bool, note: str = "") -> Strip:
    """Return the input's tokens, coloured by `values`."""
    return Strip(title, result._tokens, values, scale_for(result, values, signed), note=note)


def edits_strip(result: Scored, title: str, scale: Scale) -> list[Panel]:
    """Return a strip with the mean score of each of the user's edits, if there are any."""
    if not result.edits:
        return []
    parts = torch.stack([part.mean() for part in result.edits.values()])
    return [Strip(title, Tokens.of_names(list(result.edits)), parts, scale)]
