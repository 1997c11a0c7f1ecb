"""What a model with a task head predicts for a row, where that is more than one logit."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..text.positions import Padded, Row
from ..text.tokens import Tokens
from .request import Request

SPAN = ["start", "end"]
_LONGEST = 30  # tokens of an extracted answer


@dataclass(frozen=True)
class Prediction:
    """Its logit is the sum of those of its picks, each a position and a class."""

    label: str
    probability: float | None
    picks: tuple[tuple[int, int], ...]


@torch.no_grad()
def _outputs(request: Request, row: Row) -> Float[Tensor, "*dest width"]:
    padded = Padded.of([row])
    with request.host.running():
        outputs = request.host.forward({request.last: padded})
    assert outputs is not None
    if not outputs.isfinite().all():
        raise AltiError("The model's output holds NaN or infinity. Use float32; check its weights.")
    return (outputs[0, padded.real(0)] if outputs.ndim == 3 else outputs[0]).float().cpu()


def span(request: Request, row: Row, text: str | None = None) -> Prediction:
    """Give the likeliest answer in the context, which is the last text; or `text`, where it is."""
    tokens, logits = request.vocabulary.tokens(row.shown), _outputs(request, row)
    context = _context(request, row)
    if not context:
        raise AltiError('The input has no context to answer from. Give ("question", "context").')
    # As in training, the first token stands for "no answer".
    places = [0, *context] if context[0] else context
    starts, ends = logits[places].softmax(0).T
    chances = (starts[:, None] * ends).triu().tril(_LONGEST - 1)
    chances[0, 1:] *= not context[0]
    if text is None:
        first, last = divmod(int(chances.argmax()), len(places))
    else:
        inside = tokens.take(context).find(text)
        first, last = (places.index(context[k]) for k in (inside[0], inside[-1]))
    label = _quoted(row, tokens, places[first], places[last]) if places[last] in context else None
    picks = (places[first], 0), (places[last], 1)
    return Prediction(label or "no answer", float(starts[first] * ends[last]), picks)


def _context(request: Request, row: Row) -> list[int]:
    """Find the positions of a pair's second text."""
    if row.origins:
        return [k for k, text in enumerate(row.origins.text_of_token) if text == 1]
    marks = {request.vocabulary.special_id(name) for name in ("cls", "sep", "bos", "eos", "pad")}
    runs = groupby(range(len(row.shown)), lambda k: row.shown[k] in marks)
    texts = [list(run) for is_mark, run in runs if not is_mark]
    return [k for text in texts[1:] for k in text]


def _quoted(row: Row, tokens: Tokens, first: int, last: int) -> str:
    """Spell tokens as the user did. Bare ids can only be decoded."""
    if row.origins:
        return row.origins.quote(first, last)
    return tokens.text(range(first, last + 1)).strip()


def entities(request: Request, row: Row, classes: list[str]) -> list[Prediction]:
    """Find the entities that the model predicts.

    A word's class is that of its first token. A text with no entity is one "O".
    """
    tokens, chances = request.vocabulary.tokens(row.shown), _outputs(request, row).softmax(-1)
    words = (row.origins or tokens).words()
    words = [word for word in words if not tokens.special[word[0]]]
    best, runs, before = chances.argmax(-1).tolist(), list[tuple[str, list[list[int]]]](), None
    for word in words:
        tag, name = re.fullmatch(r"(?:([BIELSU])-)?(.*)", classes[best[word[0]]], re.S).groups()  # type: ignore[union-attr]
        if name != "O":
            if tag in ("B", "S", "U") or name != before:
                runs.append((name, []))
            runs[-1][1].append(word)
        before = None if tag in ("E", "L", "S", "U") else name
    if not words:
        raise AltiError("The input has only special tokens. Give some text.")

    def prediction(name: str, run: list[list[int]]) -> Prediction:
        picks = tuple((word[0], best[word[0]]) for word in run)
        text = _quoted(row, tokens, run[0][0], run[-1][-1])
        chance = sum(float(chances[pick]) for pick in picks) / len(picks)
        return Prediction(f"{name}: {text}" if runs else "O: no entity", chance, picks)

    return [prediction(*run) for run in runs or [("O", words)]]


def of_vectors(request: Request, rows: tuple[Row, ...]) -> list[Callable[[Tensor], Tensor]]:
    """Make an embedder's metrics: one row's length, or for two rows half of their cosine each."""
    vectors = [_outputs(request, row) for row in rows]

    def along(direction: Tensor) -> Callable[[Tensor], Tensor]:
        def metric(vector: Tensor) -> Tensor:
            return vector @ direction.to(vector)

        metric.__name__ = "the cosine similarity" if len(rows) > 1 else "the vector's length"
        return metric

    if len(rows) == 1:
        return [along(vectors[0] / vectors[0].norm())]
    return [along(other / (2 * vectors[0].norm() * vectors[1].norm())) for other in vectors[::-1]]
