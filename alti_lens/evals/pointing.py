"""Does a method point at the thing in a picture that the question is about?"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError, check_count
from ..host.adapters import adapt, loaded
from ..host.interventions.generation import generate
from ..methods import registry
from ..methods.citations import scoring as cite
from ..methods.citations.cases import Answered
from ..methods.tokens import attention
from ..methods.tokens import attribution as attribute
from ..request.questions import Objective, Question
from ..request.request import Request
from ..text import boxes, chats, inputs
from ..text.boxes import Box
from ..text.sources import PromptParts
from ..text.tokens import Tokens
from . import scenes, statistics
from .scoreboard import Table, chosen, score_row

_OWN = ("chance", "attention", "hiding")
_DEFAULT = ("alti-logit", "value-support", "attnlrp", "gradient-x-input", *_OWN[::-1])
_SCENES, _ANSWER_TOKENS = 60, 4


def pointing(
    model: Any,
    *,
    methods: Any = None,
    limit: int | None = None,
    seed: int = 0,
    chat_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Table:
    """Ask about drawn scenes, and see whether a method's top token and top region touch the thing.

    Only scenes that the model answers rightly count. The answer's first token is explained.

    Args:
        model: a model that sees pictures, or a function that loads one.
        methods: those of `al.attribute`; "attention", the mean of the upper half of the layers;
            "hiding", which hides each region as `cite` does; or "chance".
        limit: how many scenes to draw. By default 60.
        seed: the first scene's. The others follow on.
        chat_options: such as `{"do_image_splitting": False}`, which is much quicker.
        progress: show a bar for work that takes a while.

    Returns:
        A `Table` of how often the top `token` and the top `block`, one of 16, touch the thing.

    Raises:
        AltiError: for a model that sees no pictures, or that answers no scene rightly.

    >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    >>> whole = {"do_image_splitting": False}
    >>> al.evals.pointing(model, methods="best", limit=2, chat_options=whole).measures
    ('token', 'block')
    """
    methods = chosen(methods, (*registry.methods("tokens"), *_OWN), _DEFAULT, "alti-logit")
    check_count("limit", limit := _SCENES if limit is None else limit)
    request = Request(adapt(loaded(model))).for_logits()
    request.vocabulary.choose(None, chat_options)
    hits: dict[str, list[tuple[float, float]]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for k in replace(request, progress=progress).one_by_one(range(limit), "pointing"):
        scene = scenes.scene(seed + k)
        row = inputs.one(request.vocabulary, [chats.asking(scene.question, [scene.picture])])
        said = generate(request.host, [row], _ANSWER_TOKENS, None)[0].ids
        if (
            not "".join(request.vocabulary.tokens(said).pieces)
            .strip()
            .lower()
            .startswith(scene.answer.lower())
        ):
            skipped["the model's answer is another"] += 1
            continue
        question, tokens = (
            Question(row, [Objective(len(row.ids) - 1, said[0])]),
            request.vocabulary.tokens_of(row),
        )
        for name, method in methods.items():
            scores = None if method == "chance" else _scores(request, question, tokens, method)
            token, block = _hits(tokens, scores, scene.place)
            hits[name].append((math.nan if method == "hiding" else token, block))
    if not hits:
        raise AltiError(
            "The model answers no scene rightly. Raise the limit, or try another model."
        )
    rows = []
    for name, found in hits.items():
        columns = zip(("token", "block"), numpy.array(found).T, strict=True)
        estimates = {measure: statistics.mean(column) for measure, column in columns}
        rows.append(score_row(name, "scenes", estimates, len(found), skipped))
    notes = ["Higher is better. Hiding scores whole blocks, so it has no top token."]
    return Table("Pointing", request.host.name, ("token", "block"), rows, [], notes)


def _scores(
    request: Request, question: Question, tokens: Tokens, method: Any
) -> Float[Tensor, " src"]:
    if method == "attention":
        (layers,) = attention.patterns(request, [question.example(request)])
        return layers[len(layers) // 2 :, -1].mean(0)
    if method != "hiding":
        return attribute.score(request, [question], method)[0]
    groups = list(boxes.regions(tokens.boxes, tokens.images).values())
    answer: Any = question.goal.answer
    case = Answered(
        question.row, [answer], PromptParts([""] * len(groups), groups), PromptParts([""], [[0]])
    )
    scores = torch.zeros(len(tokens), dtype=torch.float32, device="cpu")
    lost = cite.scored(
        request, case, registry.find("removal", "sources").with_options(trials="all")
    ).by_token[0]
    for group, value in zip(groups, lost, strict=True):
        scores[group] = value / len(group)
    return scores


def _hits(tokens: Tokens, scores: Tensor | None, place: Box) -> tuple[float, float]:
    """Tell whether the top token and the top block touch a place. Without scores, how many do."""
    singles = [[k] for k, box in enumerate(tokens.boxes) if box]
    blocks = list(boxes.regions(tokens.boxes, tokens.images).values())

    def hit(groups: list[list[int]]) -> float:
        touches = [any(_overlap(tokens.boxes[k], place) for k in group) for group in groups]
        if scores is None:
            return sum(touches) / len(touches)
        return touches[int(torch.stack([scores[group].sum() for group in groups]).argmax())]

    return hit(singles), hit(blocks)


def _overlap(one: Any, other: Box) -> bool:
    across = one.left < other.right and other.left < one.right
    return across and one.top < other.bottom and other.top < one.bottom
