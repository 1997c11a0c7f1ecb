"""The arguments that say what is explained, which every function parses here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import AltiError
from ..text.positions import Row
from . import metrics, questions
from .questions import Objective, Question
from .request import Request


@dataclass(frozen=True, kw_only=True)
class ObjectiveArguments:
    """As the user gave them to `al.alti_logit`: each is one value for all rows, or one for each."""

    answer_tokens: Any = None
    incorrect_tokens: Any = None
    direction: Any = None
    metric: Any = None
    at: str | None = None
    pos: Any = -1
    target: Any = None
    prefix: Any = None
    target_language: str | None = None

    def parse(
        self, request: Request, rows: Sequence[Row], single: bool, needs_answer: bool = True
    ) -> tuple[Request, list[Question]]:
        """Return the request with its place, and each row's question.

        Without `needs_answer`, the model's head is not asked unless a target has to be forced.
        """
        request, metric = metrics.resolve(request, self.direction, self.metric, self.at, len(rows))
        given = questions.answers(self.answer_tokens, self.incorrect_tokens, self.pos)
        given |= {"metric": metric, "target": self.target, "prefix": self.prefix}
        asked = []
        for line in questions.per_row(rows, single, **given):
            if needs_answer or line["target"] is not None or line["row"].reply:
                asked.append(questions.ask(request, **line, language=self.target_language))
            else:
                asked.append(_position_alone(request, line["row"], line["pos"]))
        if any(question.long_answer for question in asked):
            request.require_one_row_under_hooks(len(rows), "Each answer is forced in its own pass")
            request = replace(request, rows_alone=True)
        return request, asked


def _position_alone(request: Request, row: Row, pos: Any) -> Question:
    if request.host.pools(request.place) and pos != -1:
        raise AltiError("This model predicts for the whole text. Leave pos out.")
    return Question(row, [Objective(questions.place(request, row, pos))])
