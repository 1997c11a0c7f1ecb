"""Scores from what the objective loses when a token is gone, in one pass for each token."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ...host.adapters.base import TOKEN_EMBEDDING
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import ModelInputs
from ...trace import Stream
from .terms import Terms

# Is given a batch, and in each row the position to erase or None. It returns each row's value.
Trial = Callable[[ModelInputs, list[Question], list[int | None]], Float[Tensor, " batch"]]


def hidden(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the probability that is lost when attention cannot see a token.

    With a metric, or with outputs that share no softmax, it is that value which is lost.
    """

    def trial(model_inputs: ModelInputs, batch: list[Question], erased: list[int | None]) -> Tensor:
        # Attention has to see something, so a token that is all there is to see stays.
        others = [q.goal.pos if request.host.causal else len(q.row.shown) - 1 for q in batch]
        unseen = [pos if count else None for pos, count in zip(erased, others, strict=True)]
        rows = zip(batch, readings.read(request, model_inputs, batch, unseen=unseen), strict=True)
        return torch.stack([_probability(request, *row) for row in rows])

    return _lost(request, asked, trial)


def zeroed(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return what the objective loses when a token's embedding is zero."""

    def trial(model_inputs: ModelInputs, batch: list[Question], erased: list[int | None]) -> Tensor:
        def zero(embedded: Stream) -> Stream:
            marks = model_inputs[request.last].marks(erased).to(embedded.device)
            return embedded.masked_fill(marks[..., None], 0)

        return readings.values(request, model_inputs, batch, changes={TOKEN_EMBEDDING: zero})

    return _lost(request, asked, trial)


def _probability(
    request: Request, question: Question, logits: Float[Tensor, "query width"]
) -> Float[Tensor, ""]:
    if question.is_one_side_of_contrast:  # Its value is plus or minus a log-probability.
        sign = question.goal.sign
        return sign * (sign * question.value(logits)).exp()
    has_probability = request.competes and not question.goal.metric
    return question.value(logits.softmax(-1) if has_probability else logits)


@torch.no_grad()
def _lost(request: Request, asked: Sequence[Question], trial: Trial) -> list[Terms]:
    trials = [(q, pos) for q in asked for pos in (None, *range(len(q.row.shown)))]
    values = torch.empty(len(trials), dtype=torch.float32, device="cpu")
    for group, model_inputs, batch in readings.batches(request, [q for q, _ in trials], "erasing"):
        values[group] = trial(model_inputs, batch, [trials[k][1] for k in group]).cpu()
    by_question = values.split([len(question.row.shown) + 1 for question in asked])
    return [Terms(part[0] - part[1:]) for part in by_question]
