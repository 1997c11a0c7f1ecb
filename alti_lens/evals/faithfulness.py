"""The faithfulness test: does the prediction depend on the tokens that a method ranks first?

From Ferrando et al. (2022), "Measuring the Mixing of Contextual Information in the Transformer".

1. A method scores each token of a text. Special tokens are never ranked or deleted.
2. Delete the top 1, 5, 10, 20 and 50% of the tokens, and record the answer's probability each time.
   The mean drop is the comprehensiveness.
3. Keep only those tokens instead. The mean drop is the sufficiency.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import numpy
import torch
from torch import Tensor

from ..errors import AltiError
from ..host.interventions import outputs
from ..methods import choice, registry
from ..request.questions import Answer, Objective, Question
from ..request.request import Request
from ..tables import roles
from ..text.positions import Row
from . import datasets, ranking, samples, statistics
from .scoreboard import MethodChoices, Table, choose_methods, score_row
from .statistics import Array

PERCENTS = (0, 1, 5, 10, 20, 50)
_MEASURES = ("comprehensiveness", "sufficiency")
_PUBLISHED = {
    "alti": (0.332, 0.034),
    "integrated-gradients": (0.295, 0.048),
    "gradient-norm": (0.230, 0.066),
    "attention-rollout": (0.152, 0.147),
}
# The answer's probability for each input tried so far, by (token ids, answer, incorrect answer).
_Probabilities = dict[tuple[tuple[int, ...], Answer, Answer], float]


def faithfulness(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    progress: bool = True,
    **reading: Unpack[roles.ReadOptions],
) -> Table:
    r"""Measure comprehensiveness (higher is better), sufficiency (lower) and their curves.

    Args:
        model: a model, or a function that loads one once the data has been checked.
        data: a file or folder with a column text, and for a language model perhaps answer and
            incorrect. By default SST-2 for a classifier, and BLiMP for a decoder.
        methods: those of `al.attribute`, or "best". By default the paper's.
        rows: "even", "odd" or a slice of each file's rows.
        limit: at most this many rows of each file.
        progress: report the role of each column, and show a progress bar.
        reading: `columns`, `format` and the other options of `al.run` for reading a file.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read or has no usable row, or a model of another kind.

    >>> from pathlib import Path
    >>> _ = Path("mine.csv").write_text("text,answer\nThe keys,are")
    >>> al.evals.faithfulness(al.load("gpt2"), "mine.csv", methods="alti").measures
    ('comprehensiveness', 'sufficiency')
    """
    # Check the names now, so that a mistake is reported before the model loads.
    choose_methods(methods, registry.methods("tokens"), (), "")
    request, subsets = load_subsets(model, data, rows, limit, progress, reading)
    if request.host.kind == "decoder":
        default = ["alti-logit", "logit", "erasure", "gradient-norm"]
        public = []
    else:
        default = list(_PUBLISHED)
        paths = datasets.locate(data, ["sst2"])
        public = [path.stem for path in paths if path.stem == "test" and datasets.is_public(path)]
    best = choice.best_for_tokens(request.host)
    methods = choose_methods(methods, registry.methods("tokens"), [*default, "random"], best)
    probabilities: _Probabilities = {}  # Shared, since methods often delete the same tokens.

    def judge(subset: samples.Subset, start: int, scores: list[Tensor]) -> list[Array]:
        questions = subset.questions[start : start + len(scores)]
        return list(_curves(request, questions, scores, probabilities))

    table, summary = [], []
    for name, method in methods.items():
        by_subset = []
        judged = ranking.judge_method(request, name, method, subsets, judge, 128, progress)
        for subset, values in judged:
            curves = numpy.reshape(values, (-1, 2, len(PERCENTS)))
            estimates = {
                measure: statistics.mean(drops)
                for measure, drops in zip(_MEASURES, _mean_drops(curves), strict=True)
            }
            published: Sequence[float] = ()
            if subset.name in public and request.paper:
                published = _PUBLISHED.get(name, ())
            row = score_row(name, subset.name, estimates, len(curves), subset.skipped, published)
            for k, kind in enumerate(("deletion", "insertion")):
                means = curves[:, k].mean(0).tolist() if values else []
                row[f"{kind}_curve"] = dict(zip(map(str, PERCENTS), means, strict=False))
            table.append(row)
            by_subset.append((subset, estimates))
        summary += ranking.mean_rows(name, by_subset)

    notes = ["Higher comprehensiveness and lower sufficiency are better."]
    if any(row["published"] for row in table):
        notes.append("Published figures are for DistilBERT on SST-2 (Ferrando et al. 2022).")
    table.sort(key=lambda row: [subset.name for subset in subsets].index(row["subset"]))
    return Table("Faithfulness", request.host.name, _MEASURES, table, summary, notes)


def load_subsets(
    model: samples.ModelOrLoader,
    data: datasets.Data,
    rows: datasets.Rows,
    limit: int | None,
    progress: bool,
    reading: roles.ReadOptions,
) -> tuple[Request, list[samples.Subset]]:
    """Load the model, and make questions of the data or of the public set that suits the model."""
    if data is not None:
        datasets.locate(data, ("sst2", "blimp"))  # Report a wrong path before the model loads.
    request = samples.start_request(model)
    if request.host.kind == "encoder-decoder" or request.host.task.picks_positions:
        raise AltiError("This test is for sentence classifiers, decoders and masked models.")
    public_set, bos = "sst2", None
    if request.host.kind == "decoder":
        public_set = "blimp"
        bos = True  # With a BOS, a decoder still has an input when every word is deleted.
        request = replace(request, paper=False)  # The paper tests only classifiers.
    paths = datasets.locate(data, [public_set])
    files = samples.read_texts(paths, roles.PROMPTS, rows, limit, progress, reading)
    subsets = [samples.make_subset(request, name, file, bos) for name, file in files.items()]
    samples.require_rows(subsets)
    return request, subsets


def _curves(
    request: Request,
    questions: Sequence[Question],
    scores: Sequence[Tensor],
    probabilities: _Probabilities,
) -> Array:
    """Return the answer's probability, with the shape [question, deleting or keeping, percent].

    Only the inputs that `probabilities` lacks are run, and they are added to it.
    """
    trials = []
    for question, token_scores in zip(questions, scores, strict=True):
        ids = question.row.ids
        special = request.vocabulary.tokens(ids).special
        by_score = token_scores.argsort(descending=True, stable=True).tolist()
        order = [k for k in by_score if not special[k]]
        counts = [-(-percent * len(order) // 100) for percent in PERCENTS]  # Rounded up.
        top_tokens = [set(order[:count]) for count in counts]
        other_tokens = [set(order[count:]) for count in counts]
        for deleted in top_tokens + other_tokens:
            kept = tuple(id for k, id in enumerate(ids) if k not in deleted)
            trials.append(
                (kept, question.first_objective.answer, question.first_objective.incorrect)
            )

    new_trials = [trial for trial in dict.fromkeys(trials) if trial not in probabilities]
    rows = [Row(list(ids)) for ids, *_ in new_trials]
    has_classes = not request.host.task.has_vocabulary
    for group, model_inputs in request.trials([{request.last: row} for row in rows], "deleting"):
        if has_classes:
            positions = [[0] for _ in group]
        else:
            positions = [[request.prediction(rows[k].ids)] for k in group]
        with torch.no_grad():
            batch = outputs.activation(request.host, model_inputs, positions)[:, 0]
        for k, logits in zip(group, batch, strict=True):
            _, answer, incorrect = new_trials[k]
            if incorrect is None or has_classes:
                probability = logits.softmax(0)[list(Objective(0, answer).terms)].sum()
            else:  # The probability of the answer when the incorrect one is the only alternative.
                probability = Objective(0, answer, incorrect)(logits).sigmoid()
            probabilities[new_trials[k]] = float(probability)
    curves = numpy.array([probabilities[trial] for trial in trials])
    return curves.reshape(len(questions), 2, len(PERCENTS))


def _mean_drops(curves: Array) -> tuple[Array, Array]:
    """Return each question's comprehensiveness and sufficiency.

    As the authors do, make each curve monotonic first, and divide the sum of five drops by six.
    """
    intact = curves[:, 0, :1]
    deleted = numpy.minimum.accumulate(curves[:, 0], 1)
    kept = numpy.maximum.accumulate(curves[:, 1], 1)
    return (intact - deleted[:, 1:]).sum(1) / 6, (intact - kept[:, 1:]).sum(1) / 6
