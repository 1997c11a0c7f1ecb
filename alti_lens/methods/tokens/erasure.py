"""Erasure: score each token by what the objective loses without it.

1. Run the input unchanged.
2. Run it once more for each token, with that token hidden from attention or its embedding zeroed.
3. Subtract each erased run's value from the unchanged run's.
"""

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

# A function that takes a batch and each row's position to erase, or None, and returns their values.
Trial = Callable[[ModelInputs, list[Question], list[int | None]], Float[Tensor, " batch"]]


def hidden(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return the probability that is lost when attention cannot see a token.

    With a metric, or with outputs that share no softmax, the score is the objective's own loss.
    """

    def trial(model_inputs: ModelInputs, batch: list[Question], erased: list[int | None]) -> Tensor:
        # Attention has to see something, so a token that is the only visible one is not hidden.
        unseen = [
            pos if _sees_several_tokens(request, question) else None
            for pos, question in zip(erased, batch, strict=True)
        ]
        logits = readings.read(request, model_inputs, batch, unseen=unseen)
        rows = zip(batch, logits, strict=True)
        return torch.stack([_probability(request, question, row) for question, row in rows])

    return _lost(request, asked, trial)


def zeroed(request: Request, asked: Sequence[Question]) -> list[Terms]:
    """Return what the objective loses when a token's embedding is zero."""

    def trial(model_inputs: ModelInputs, batch: list[Question], erased: list[int | None]) -> Tensor:
        def zero(embedded: Stream) -> Stream:
            marks = model_inputs[request.last].marks(erased).to(embedded.device)
            return embedded.masked_fill(marks[..., None], 0)

        return readings.values(request, model_inputs, batch, changes={TOKEN_EMBEDDING: zero})

    return _lost(request, asked, trial)


def _sees_several_tokens(request: Request, question: Question) -> bool:
    """Tell whether the explained position can attend to any token besides itself."""
    if request.host.causal:
        return question.first_objective.pos > 0
    return len(question.row.shown) > 1


def _probability(
    request: Request, question: Question, logits: Float[Tensor, "query width"]
) -> Float[Tensor, ""]:
    """Return the objective in terms of probabilities, where the model's outputs have them."""
    if question.is_one_side_of_contrast:  # Its value is plus or minus a log-probability.
        sign = question.first_objective.sign
        return sign * (sign * question.value(logits)).exp()
    if request.outputs_share_softmax and not question.first_objective.metric:
        return question.value(logits.softmax(-1))
    return question.value(logits)


@torch.no_grad()
def _lost(request: Request, asked: Sequence[Question], trial: Trial) -> list[Terms]:
    """Return each question's value with nothing erased, minus its value without each token."""
    repeated: list[Question] = []
    erased: list[int | None] = []
    for question in asked:
        positions = [None, *range(len(question.row.shown))]
        repeated += [question] * len(positions)
        erased += positions
    values = torch.empty(len(repeated), dtype=torch.float32, device="cpu")
    for group, model_inputs, batch in readings.batches(request, repeated, "erasing"):
        values[group] = trial(model_inputs, batch, [erased[k] for k in group]).cpu()
    by_question = values.split([len(question.row.shown) + 1 for question in asked])
    return [Terms(part[0] - part[1:]) for part in by_question]
