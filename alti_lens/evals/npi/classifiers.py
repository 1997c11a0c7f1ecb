"""The four methods that train: acceptability, the two pair methods, and probing."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy

from ...errors import AltiError
from .. import samples, statistics
from ..scoreboard import Scores, score_row
from ..statistics import Array, Estimate
from . import grammar, tuning
from .encoders import Encoder, Features
from .grammar import CONTRASTS, ENVIRONMENTS, Sentence
from .tuning import Examples, TrainingRecipe

METHODS = ("acceptability", "absolute-pair", "gradient-pair", "probing")
TRAINING_SETS = ("cola", "own", "others", "all-but-one", "all")
# The sentences of an environment, or of "cola", in a split.
Splits = Callable[[str, str], list[Sentence]]
# Features to log-odds.
Classifier = Callable[[Array], Array]
Sources = tuple[str, ...]


@dataclass(frozen=True)
class _Cell:
    estimate: Estimate | None  # None where there is nothing to learn
    n: int


def sources(training_set: str, tested: str) -> list[Sources]:
    """Give what each of the classifiers whose scores are averaged learns from."""
    others = tuple(name for name in ENVIRONMENTS if name != tested)
    named: dict[str, list[Sources]] = {
        "own": [(tested,)],
        "others": [(name,) for name in others],
        "all-but-one": [others],
        "all": [ENVIRONMENTS],
    }
    return named.get(training_set, [(training_set,)])


def evaluate(
    encoder: Features,
    splits: Splits,
    methods: Sequence[str],
    training_sets: Sequence[str],
    environments: Sequence[str],
    recipes: Sequence[TrainingRecipe],
    progress: bool,
) -> list[Scores]:
    """Train and score the classifiers. With no `recipes`, the encoder stays frozen."""
    tested: dict[Sources, dict[str, None]] = {}
    for training_set in training_sets:
        for name in environments:
            for learned in sources(training_set, name):
                tested.setdefault(learned, {})[name] = None

    @cache
    def features(name: str, split: str) -> Array:
        return encoder([s.text for s in splits(name, split)])

    cells: dict[tuple[Sources, str], list[dict[tuple[str, Any], _Cell]]] = {}
    runs_of_each: list[TrainingRecipe | None] = [*recipes] or [None]
    with samples.bar(len(tested) * len(runs_of_each), "training sets", progress) as bar:
        for learned, names in tested.items():
            for recipe in runs_of_each:
                with _prepared(encoder, splits, learned, recipe) as head:
                    learner = _Learner(splits, features, head)
                    for name in names:
                        cells.setdefault((learned, name), []).append(
                            learner.test(learned, name, methods)
                        )
                if recipe:
                    features.cache_clear()
                bar.update()

    rows = []
    for training_set in training_sets:
        for name in environments:
            runs = [cells[learned, name] for learned in sources(training_set, name)]
            for key, cell in runs[0][0].items():
                by_seed = [
                    [run[seed][key].estimate for run in runs] for seed in range(len(runs[0]))
                ]
                known = ([estimate for estimate in of_seed if estimate] for of_seed in by_seed)
                seeds = [
                    statistics.average(estimates, same_rows=True)
                    for estimates in known
                    if estimates
                ]
                measure = "accuracy" if "pair" in key[0] else "matthews"
                estimates = {measure: statistics.average(seeds) if seeds else statistics.mean([])}
                skipped = Counter({} if seeds else {"the probed feature never varies": cell.n})
                more = {"train": training_set, "contrast": key[1]} | (
                    {"seeds": [e.value for e in seeds]} if recipes else {}
                )
                rows.append(
                    score_row(key[0], name, estimates, cell.n * bool(seeds), skipped, **more)
                )
    return sorted(rows, key=lambda row: METHODS.index(row["method"]))


@contextmanager
def _prepared(
    encoder: Features, splits: Splits, learned: Sources, recipe: TrainingRecipe | None
) -> Iterator[Classifier | None]:
    if recipe is None:
        yield None
        return
    assert isinstance(encoder, Encoder)
    train, dev = (
        [(s.text, int(s.acceptable)) for n in learned for s in splits(n, split)]
        for split in ("train", "dev")
    )
    with tuning.tuned(encoder, Examples(train, dev), recipe) as (head, _):
        weight, bias = (u.detach().cpu().numpy() for u in (head.weight, head.bias))
        yield lambda features: features @ (weight[1] - weight[0]) + bias[1] - bias[0]


class _Learner:
    """The classifiers on one state of the encoder."""

    def __init__(
        self, splits: Splits, features: Callable[[str, str], Array], head: Classifier | None
    ) -> None:
        self.splits, self.features, self.head = splits, features, head
        self.fitted: dict[tuple[Sources, str], Classifier | None] = {}

    def test(
        self, learned: Sources, name: str, methods: Sequence[str]
    ) -> dict[tuple[str, Any], _Cell]:
        sentences, features = self.splits(name, "test"), self.features(name, "test")
        cells: dict[tuple[str, Any], _Cell] = {}

        def matthews(odds: Array | None, field: str) -> _Cell:
            labels = numpy.array([getattr(s, field) for s in sentences])
            if odds is None or labels.all() or not labels.any():
                return _Cell(None, len(labels))
            estimate = statistics.bootstrap(statistics.correlation, odds > 0, labels, seed=name)
            return _Cell(estimate, len(labels))

        if set(methods) - {"probing"}:
            if (judge := self.head or self.classifier(learned, "acceptable")) is None:
                raise AltiError(
                    f"The training rows of {', '.join(learned)} have one label. Use more rows."
                )
            odds = judge(features)
            cells["acceptability", None] = matthews(odds, "acceptable")
            by_text = dict(zip((s.text for s in sentences), odds, strict=True))
            pairs = grammar.pairs(sentences)
            for contrast in CONTRASTS:
                if own := [
                    (by_text[p.good], by_text[p.bad]) for p in pairs if p.contrast == contrast
                ]:
                    good, bad = numpy.array(own).T
                    for method, right in (
                        ("absolute-pair", (good > 0) & (bad <= 0)),
                        ("gradient-pair", good > bad),
                    ):
                        cells[method, contrast] = _Cell(statistics.mean(right), len(own))
        if "probing" in methods:
            for field in CONTRASTS:
                # CoLA marks no features, so there the probe learns from the tested environment.
                probe = self.classifier((name,) if learned == ("cola",) else learned, field)
                cells["probing", field] = matthews(probe(features) if probe else None, field)
        return {key: cell for key, cell in cells.items() if key[0] in methods}

    def classifier(self, learned: Sources, field: str) -> Classifier | None:
        if (learned, field) not in self.fitted:

            def examples(split: str) -> tuple[Array, Array]:
                labels = [getattr(s, field) for name in learned for s in self.splits(name, split)]
                return numpy.concatenate(
                    [self.features(name, split) for name in learned]
                ), numpy.array(labels)

            self.fitted[learned, field] = fit(*examples("train"), *examples("dev"))
        return self.fitted[learned, field]


def fit(
    features: Array, labels: Array, dev_features: Array, dev_labels: Array
) -> Classifier | None:
    """Fit a logistic regression, with the penalty that does best on the dev split."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    if labels.all() or not labels.any():
        return None
    scaler = StandardScaler().fit(features)
    features, dev_features = scaler.transform(features), scaler.transform(dev_features)
    model, tried = LogisticRegression(max_iter=200, warm_start=True), []
    for freedom in (0.01, 0.1, 1.0):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.set_params(C=freedom).fit(features, labels)
        score = statistics.correlation(model.predict(dev_features), dev_labels)
        tried.append((score, model.coef_[0].copy(), float(model.intercept_[0])))
    _, weight, bias = max(tried, key=lambda entry: entry[0])
    return lambda given: scaler.transform(given) @ weight + bias
