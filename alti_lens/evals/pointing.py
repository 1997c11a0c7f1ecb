"""The pointing test: does a method point at the object in an image that a question is about?

The idea is the pointing game of Zhang et al. (2016), "Top-down Neural Attention by Excitation
Backprop".

1. Draw a scene with three objects, and ask about one of them (scenes.py).
2. Let the model answer. Skip the scene if the answer is wrong.
3. Score the image's tokens for the first token of the answer.
4. Count a hit if the top token overlaps the object, and likewise for the top block of tokens.
"""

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
from ..host.adapters import adapt, load_if_lazy
from ..host.interventions.generation import generate
from ..methods import registry
from ..methods.citations import scoring
from ..methods.citations.cases import CitationCase
from ..methods.tokens import attention, attribution
from ..request.questions import Objective, Question
from ..request.request import Request
from ..text import boxes, chats, inputs
from ..text.boxes import Box
from ..text.positions import Row
from ..text.sources import PromptParts
from ..text.tokens import Tokens
from . import samples, scenes, statistics
from .scoreboard import MethodChoice, MethodChoices, Table, choose_methods, score_row

_BASELINES = ("chance", "attention", "hiding")
_DEFAULT = (
    "alti-logit",
    "value-support",
    "attnlrp",
    "gradient-x-input",
    "hiding",
    "attention",
    "chance",
)
_SCENES = 60
_ANSWER_TOKENS = 4


def pointing(
    model: samples.ModelOrLoader,
    *,
    methods: MethodChoices = None,
    limit: int | None = None,
    seed: int = 0,
    chat_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Table:
    """Measure how often a method points at the object that a question about an image asks for.

    Only scenes that the model answers rightly count. The answer's first token is explained.

    Args:
        model: a model that takes images, or a function that loads one.
        methods: those of `al.attribute`; "attention", the mean of the upper half of the layers;
            "hiding", which hides each region as `cite` does; or "chance".
        limit: how many scenes to draw. By default 60.
        seed: the seed of the first scene. Each further scene adds 1.
        chat_options: such as `{"do_image_splitting": False}`, which is much quicker.
        progress: show a progress bar for slow work.

    Returns:
        A `Table` of how often the top `token` and the top `block`, one of 16, touch the object.

    Raises:
        AltiError: for a model that takes no images, or that answers no scene rightly.

    >>> model = al.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    >>> options = {"do_image_splitting": False}
    >>> al.evals.pointing(model, methods="best", limit=2, chat_options=options).measures
    ('token', 'block')
    """
    methods = choose_methods(
        methods, (*registry.methods("tokens"), *_BASELINES), _DEFAULT, "alti-logit"
    )
    if limit is None:
        limit = _SCENES
    check_count("limit", limit)
    request = Request(adapt(load_if_lazy(model))).for_logits()
    request.vocabulary.choose(None, chat_options)
    hits: dict[str, list[tuple[float, float]]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for k in replace(request, progress=progress).one_by_one(range(limit), "pointing"):
        scene = scenes.scene(seed + k)
        row = inputs.encode_single(
            request.vocabulary, [chats.user_message(scene.question, [scene.image])]
        )
        answer_ids = generate(request.host, [row], _ANSWER_TOKENS, None)[0].ids
        answer = "".join(request.vocabulary.tokens(answer_ids).pieces)
        if not answer.strip().lower().startswith(scene.answer.lower()):
            skipped["the model's answer is another"] += 1
            continue
        tokens = request.vocabulary.tokens_of(row)
        for name, method in methods.items():
            scores = _scores(request, row, answer_ids[0], tokens, method)
            token_hit, block_hit = _hits(tokens, scores, scene.place)
            if method == "hiding":
                token_hit = math.nan
            hits[name].append((token_hit, block_hit))
    if not hits:
        raise AltiError(
            "The model answers no scene rightly. Raise the limit, or try another model."
        )
    rows = []
    for name, by_scene in hits.items():
        columns = zip(("token", "block"), numpy.array(by_scene).T, strict=True)
        estimates = {measure: statistics.mean(column) for measure, column in columns}
        rows.append(score_row(name, "scenes", estimates, len(by_scene), skipped))
    notes = ["Higher is better. Hiding scores whole blocks, so it has no top token."]
    return Table("Pointing", request.host.name, ("token", "block"), rows, [], notes)


def _scores(
    request: Request, row: Row, answer: int, tokens: Tokens, method: MethodChoice
) -> Float[Tensor, " src"] | None:
    """Return each input token's score for the answer's first token, or None for "chance"."""
    if method == "chance":
        return None
    if method == "hiding":
        return _scores_by_hiding(request, row, answer, tokens)
    question = Question(row, [Objective(len(row.ids) - 1, answer)])
    if method == "attention":
        (layers,) = attention.patterns(request, [question.example(request)])
        return layers[len(layers) // 2 :, -1].mean(0)
    return attribution.score(request, [question], method)[0]


def _scores_by_hiding(
    request: Request, row: Row, answer: int, tokens: Tokens
) -> Float[Tensor, " src"]:
    """Hide each block of the image, and spread the log-probability lost over the block's tokens."""
    blocks = list(boxes.regions(tokens.boxes, tokens.images).values())
    case = CitationCase(
        row, [answer], PromptParts([""] * len(blocks), blocks), PromptParts([""], [[0]])
    )
    removal = registry.find("removal", "sources").with_options(trials="all")
    losses = scoring.score_sources(request, case, removal).by_token[0]
    scores = torch.zeros(len(tokens), dtype=torch.float32, device="cpu")
    for block, loss in zip(blocks, losses, strict=True):
        scores[block] = loss / len(block)
    return scores


def _hits(tokens: Tokens, scores: Tensor | None, target: Box) -> tuple[float, float]:
    """Return whether the top image token, and whether the top block, overlaps the target.

    Without scores, return the fraction of tokens and of blocks that do, which is the chance level.
    """
    single_tokens = [[k] for k, box in enumerate(tokens.boxes) if box]
    blocks = list(boxes.regions(tokens.boxes, tokens.images).values())

    def hit(groups: list[list[int]]) -> float:
        touches = [any(_overlaps(tokens.boxes[k], target) for k in group) for group in groups]
        if scores is None:
            return sum(touches) / len(touches)
        totals = torch.stack([scores[group].sum() for group in groups])
        return touches[int(totals.argmax())]

    return hit(single_tokens), hit(blocks)


def _overlaps(box: Box | None, target: Box) -> bool:
    assert box is not None  # Only image tokens are compared, and each of them has a box.
    horizontally = box.left < target.right and target.left < box.right
    vertically = box.top < target.bottom and target.top < box.bottom
    return horizontally and vertically
