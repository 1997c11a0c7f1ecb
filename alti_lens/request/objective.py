"""The arguments that say what is explained, which every public function parses here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import AltiError
from ..text.inputs import Input
from ..text.positions import Row
from . import metrics, questions
from .argument_types import Answers, CircuitMetrics, Direction, Positions
from .questions import Objective, Question
from .request import Request


@dataclass(frozen=True, kw_only=True)
class ObjectiveArguments:
    """The arguments as `al.alti_logit` takes them: one value for all rows, or one for each."""

    answer_tokens: Answers = None
    incorrect_tokens: Answers = None
    direction: Direction | None = None
    metric: CircuitMetrics = None
    at: str | None = None
    pos: Positions = -1
    target: Input | None = None
    prefix: Input | None = None
    target_language: str | None = None

    def parse(
        self, request: Request, rows: Sequence[Row], single: bool, needs_answer: bool = True
    ) -> tuple[Request, list[Question]]:
        """Return the request with its `place` set, and a question for each row.

        Without `needs_answer`, only the position is found, unless there is a target to force.
        """
        request, metric = metrics.resolve(request, self.direction, self.metric, self.at, len(rows))
        by_name = questions.answers(self.answer_tokens, self.incorrect_tokens, self.pos)
        by_name |= {"metric": metric, "target": self.target, "prefix": self.prefix}
        parsed = []
        for arguments in questions.per_row(rows, single, **by_name):
            if needs_answer or arguments["target"] is not None or arguments["row"].reply:
                parsed.append(
                    questions.parse_question(request, **arguments, language=self.target_language)
                )
            else:
                parsed.append(_position_alone(request, arguments["row"], arguments["pos"]))
        if any(question.long_answer for question in parsed):
            request.require_one_row_under_hooks(len(rows), "Each answer is forced in its own pass")
            request = replace(request, rows_alone=True)
        return request, parsed


def _position_alone(request: Request, row: Row, pos: object) -> Question:
    """Return a question with a position and no answer, for a method that reads no logit."""
    if request.host.pools(request.place) and pos != -1:
        raise AltiError("This model predicts for the whole text. Leave pos out.")
    return Question(row, [Objective(questions.find_position(request, row, pos))])
