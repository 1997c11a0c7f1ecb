"""Predictions that are made of several logits: answer spans, entities and similarities."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, advice
from ..text.positions import Padded, Row
from ..text.tokens import Tokens
from .request import Request

SPAN = ["start", "end"]  # The classes of a question answering head.
_LONGEST_SPAN = 30  # tokens of an extracted answer


@dataclass(frozen=True)
class Prediction:
    """A prediction whose logit is the sum of the logits at `picks`, each a position and a class."""

    label: str
    probability: float | None
    picks: tuple[tuple[int, int], ...]


@torch.no_grad()
def _outputs(request: Request, row: Row) -> Float[Tensor, "*dest width"]:
    """Run the model on one row, and return its head's outputs without padding."""
    padded = Padded.of([row])
    with request.host.running():
        outputs = request.host.forward({request.last: padded})
    assert outputs is not None
    if not outputs.isfinite().all():
        raise AltiError("The model's output holds NaN or infinity. Use float32; check its weights.")
    if outputs.ndim == 3:
        return outputs[0, padded.real(0)].float().cpu()
    return outputs[0].float().cpu()


def span(request: Request, row: Row, text: str | None = None) -> Prediction:
    """Return the likeliest answer span in the context, or the span that holds `text`."""
    tokens, logits = request.vocabulary.tokens(row.shown), _outputs(request, row)
    context = _context(request, row)
    if not context:
        remedy = advice('Give ("question", "context")', "Give the context with --pair")
        raise AltiError(f"The input has no context to answer from. {remedy}.")
    # As in training, the first token stands for "no answer".
    has_no_answer_token = context[0] != 0
    candidates = [0, *context] if has_no_answer_token else context
    starts, ends = logits[candidates].softmax(0).T
    if text is None:
        probabilities = (starts[:, None] * ends).triu().tril(_LONGEST_SPAN - 1)
        if has_no_answer_token:
            probabilities[0, 1:] = 0  # No longer span starts at that token.
        first, last = divmod(int(probabilities.argmax()), len(candidates))
    else:
        in_context = tokens.take(context).find(text)
        first = candidates.index(context[in_context[0]])
        last = candidates.index(context[in_context[-1]])
    start, end = candidates[first], candidates[last]
    label = ""
    if end in context:
        label = _quoted(row, tokens, start, end)
    probability = float(starts[first] * ends[last])
    return Prediction(label or "no answer", probability, ((start, 0), (end, 1)))


def _context(request: Request, row: Row) -> list[int]:
    """Return the positions of a pair's second text."""
    if row.origins:
        return [k for k, text in enumerate(row.origins.text_of_token) if text == 1]
    marks = {request.vocabulary.special_id(name) for name in ("cls", "sep", "bos", "eos", "pad")}
    runs = groupby(range(len(row.shown)), lambda k: row.shown[k] in marks)
    texts = [list(run) for is_mark, run in runs if not is_mark]
    return [k for text in texts[1:] for k in text]


def _quoted(row: Row, tokens: Tokens, first: int, last: int) -> str:
    """Return the text from token `first` to `last` as the user wrote it, or else decoded."""
    if row.origins:
        return row.origins.quote(first, last)
    return tokens.text(range(first, last + 1)).strip()


def entities(request: Request, row: Row, classes: list[str]) -> list[Prediction]:
    """Return the entities that a token classifier predicts.

    A word's class is that of its first token. A text with no entity gets one prediction, "O".
    """
    tokens = request.vocabulary.tokens(row.shown)
    probabilities = _outputs(request, row).softmax(-1)
    top_classes = probabilities.argmax(-1).tolist()
    words = [word for word in (row.origins or tokens).words() if not tokens.special[word[0]]]
    if not words:
        raise AltiError("The input has only special tokens. Give some text.")

    def prediction(label: str, members: list[list[int]]) -> Prediction:
        picks = tuple((word[0], top_classes[word[0]]) for word in members)
        probability = sum(float(probabilities[pick]) for pick in picks) / len(picks)
        return Prediction(label, probability, picks)

    predictions = []
    word_classes = [classes[top_classes[word[0]]] for word in words]
    for name, members in _join_words(words, word_classes):
        text = _quoted(row, tokens, members[0][0], members[-1][-1])
        predictions.append(prediction(f"{name}: {text}", members))
    return predictions or [prediction("O: no entity", words)]


def _join_words(words: list[list[int]], classes: list[str]) -> list[tuple[str, list[list[int]]]]:
    """Return each entity's type and words, from classes such as "B-PER" (BIO, BIOES or BILOU)."""
    joined: list[tuple[str, list[list[int]]]] = []
    open_name = None  # The type of the entity that the next word may continue.
    for word, word_class in zip(words, classes, strict=True):
        tag, name = "", word_class
        if word_class.startswith(("B-", "I-", "E-", "L-", "S-", "U-")):
            tag, name = word_class.split("-", 1)
        if name != "O":
            if tag in ("B", "S", "U") or name != open_name:
                joined.append((name, []))
            joined[-1][1].append(word)
        open_name = None if tag in ("E", "L", "S", "U") else name
    return joined


def of_vectors(request: Request, rows: tuple[Row, ...]) -> list[Callable[[Tensor], Tensor]]:
    """Return an embedder's metric for each row.

    For one row it is the embedding's length. For two rows, each gets half of their cosine.
    """
    vectors = [_outputs(request, row) for row in rows]

    def along(direction: Tensor) -> Callable[[Tensor], Tensor]:
        def metric(vector: Tensor) -> Tensor:
            return vector @ direction.to(vector)

        metric.__name__ = "the cosine similarity" if len(rows) > 1 else "the vector's length"
        return metric

    if len(rows) == 1:
        return [along(vectors[0] / vectors[0].norm())]
    first, second = vectors
    scale = 2 * first.norm() * second.norm()
    return [along(second / scale), along(first / scale)]
