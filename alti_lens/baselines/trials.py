"""What the model itself answers to questions, in runs that a baseline may have changed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..calls.call import Call, in_order
from ..calls.questions import Question, answered
from ..host import outputs
from ..text.positions import Padded


def logits(
    call: Call, padded: Padded, asked: Sequence[Question], **change: Any
) -> Float[Tensor, "batch d_vocab"]:
    return outputs.logits(call.host, padded, [q.goal.pos for q in asked], **change)


def contrast(values: Float[Tensor, "batch d_vocab"], asked: Sequence[Question]) -> Tensor:
    goals, rows = [question.goal for question in asked], range(len(asked))
    answers = values[rows, [goal.answer or 0 for goal in goals]]
    others = values[rows, [goal.incorrect or 0 for goal in goals]]
    return answers - others * values.new_tensor([goal.incorrect is not None for goal in goals])


@torch.no_grad()
def with_answers(call: Call, asked: Sequence[Question], runner_up: bool = False) -> list[Question]:
    """Where a question has no answer, the model's likeliest; perhaps against its next."""
    filled = dict(enumerate(asked))
    blank = [k for k, question in filled.items() if question.goal.answer is None]
    for group, padded in call.trials([asked[k].row for k in blank], "predicting"):
        values = logits(call, padded, [asked[blank[k]] for k in group])
        for k, (top, *rest) in zip(
            group, values.topk(min(2, values.shape[1]))[1].tolist(), strict=True
        ):
            goal = asked[blank[k]].goal
            goal = replace(goal, incorrect=rest[0]) if runner_up and rest else goal
            filled[blank[k]] = replace(asked[blank[k]], goals=[answered(call, goal, top)])
    return in_order(filled)
