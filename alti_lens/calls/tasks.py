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
from .call import Call

SPAN = ["start", "end"]
_LONGEST = 30  # tokens of an extracted answer


@dataclass(frozen=True)
class Prediction:
    """Its logit is the sum of those of its picks, each a position and a class."""

    label: str
    probability: float | None
    picks: tuple[tuple[int, int], ...]


@torch.no_grad()
def _outputs(call: Call, row: Row) -> Float[Tensor, "*dest width"]:
    padded = Padded.of([row])
    with call.host.running():
        outputs = call.host.forward({call.last: padded})
    assert outputs is not None
    if not outputs.isfinite().all():
        raise AltiError("The model's output holds NaN or infinity. Use float32; check its weights.")
    return (outputs[0, padded.real(0)] if outputs.ndim == 3 else outputs[0]).float().cpu()


def span(call: Call, row: Row, text: str | None = None) -> Prediction:
    """The likeliest answer in the context, which is the last text; or `text`, where it is."""
    tokens, logits = call.vocabulary.tokens(row.shown), _outputs(call, row)
    marks = {call.vocabulary.special_id(name) for name in ("cls", "sep", "bos", "eos", "pad")}
    runs = groupby(range(len(tokens)), lambda k: tokens.ids[k] in marks)
    context = [[], *(list(run) for is_mark, run in runs if not is_mark)][-1]
    if row.types and not row.hidden:
        context = [k for k in context if row.types[k]]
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
    label = (
        tokens.text(places[first : last + 1]).strip() if places[last] in context else "no answer"
    )
    picks = (places[first], 0), (places[last], 1)
    return Prediction(label, float(starts[first] * ends[last]), picks)


def entities(call: Call, row: Row, classes: list[str]) -> list[Prediction]:
    """A word's class is that of its first token. A text with no entity is one "O"."""
    tokens, chances = call.vocabulary.tokens(row.shown), _outputs(call, row).softmax(-1)
    unknown = call.vocabulary.special_id("unk")
    words = [w for w in tokens.words() if not tokens.special[w[0]] or tokens.ids[w[0]] == unknown]
    best, runs, before = chances.argmax(-1).tolist(), list[tuple[str, list[list[int]]]](), None
    for word in words:
        tag, name = re.fullmatch(r"(?:([BIELSU])-)?(.*)", classes[best[word[0]]], re.S).groups()  # type: ignore[union-attr]
        if name != "O":
            if tag not in ("I", "E", "L") or name != before:
                runs.append((name, []))
            runs[-1][1].append(word)
        before = name
    if not words:
        raise AltiError("The input has only special tokens. Give some text.")

    def prediction(name: str, run: list[list[int]]) -> Prediction:
        picks = tuple((word[0], best[word[0]]) for word in run)
        text = tokens.text(k for word in run for k in word).strip()
        chance = sum(float(chances[pick]) for pick in picks) / len(picks)
        return Prediction(f"{name}: {text}" if runs else "O: no entity", chance, picks)

    return [prediction(*run) for run in runs or [("O", words)]]


def of_vectors(call: Call, rows: tuple[Row, ...]) -> list[Callable[[Tensor], Tensor]]:
    """For one row, its vector's length. For two, half of their cosine each, at frozen lengths."""
    vectors = [_outputs(call, row) for row in rows]

    def along(direction: Tensor) -> Callable[[Tensor], Tensor]:
        def metric(vector: Tensor) -> Tensor:
            return vector @ direction.to(vector)

        metric.__name__ = "the cosine similarity" if len(rows) > 1 else "the vector's length"
        return metric

    if len(rows) == 1:
        return [along(vectors[0] / vectors[0].norm())]
    return [along(other / (2 * vectors[0].norm() * vectors[1].norm())) for other in vectors[::-1]]
