"""The four methods of Warstadt et al. (2019) that train a classifier on sentence vectors.

1. Train an acceptability classifier on each training set: a logistic regression on frozen features,
   or the head of a fine-tuned encoder.
2. acceptability: the Matthews correlation of its predictions on an environment's test sentences.
3. absolute-pair: how often it classifies both sentences of a minimal pair correctly.
4. gradient-pair: how often it scores the acceptable sentence higher. "Gradient" means graded here.
5. probing: train a further classifier for each feature (NPI, licensor, scope), scored as in step 2.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy

from ...errors import AltiError
from .. import samples, statistics
from ..scoreboard import ScoreRow, score_row
from ..statistics import Array, Estimate
from . import grammar, tuning
from .encoders import Encoder, Features
from .grammar import CONTRASTS, ENVIRONMENTS, Sentence
from .tuning import Examples, TrainingRecipe

METHODS = ("acceptability", "absolute-pair", "gradient-pair", "probing")
TRAINING_SETS = ("cola", "own", "others", "all-but-one", "all")
# Takes an environment (or "cola") and a split, and returns the sentences.
Splits = Callable[[str, str], list[Sentence]]
# Takes features, and returns log-odds.
Classifier = Callable[[Array], Array]
# The environments (or "cola") that one classifier is trained on.
Sources = tuple[str, ...]


@dataclass(frozen=True)
class _Cell:
    """One score, and the number of test items behind it."""

    estimate: Estimate | None  # None where there is nothing to learn
    n: int


# One classifier's scores on one environment, by (method, contrast).
_Cells = dict[tuple[str, str | None], _Cell]


def sources(training_set: str, tested: str) -> list[Sources]:
    """Return the sources of each classifier of a training set. Only "others" has several."""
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
) -> list[ScoreRow]:
    """Train and score the classifiers. With no `recipes`, the encoder stays frozen."""
    # Training sets can share a classifier. Train each once, and test it wherever it is needed.
    tested_on: dict[Sources, dict[str, None]] = {}  # The inner dictionary is an ordered set.
    for training_set, name in product(training_sets, environments):
        for trained_on in sources(training_set, name):
            tested_on.setdefault(trained_on, {})[name] = None

    @cache
    def features(name: str, split: str) -> Array:
        return encoder([sentence.text for sentence in splits(name, split)])

    results: dict[tuple[Sources, str], list[_Cells]] = {}  # The list has one entry for each seed.
    runs: list[TrainingRecipe | None] = [*recipes] or [None]
    with samples.progress_bar(len(tested_on) * len(runs), "training sets", progress) as bar:
        for (trained_on, names), recipe in product(tested_on.items(), runs):
            with _fine_tuned_head(encoder, splits, trained_on, recipe) as head:
                learner = _Learner(splits, features, head)
                for name in names:
                    cells = learner.test(trained_on, name, methods)
                    results.setdefault((trained_on, name), []).append(cells)
            if recipe:
                features.cache_clear()  # The next run has other weights.
            bar.update()

    rows = []
    for training_set, name in product(training_sets, environments):
        by_classifier = [results[trained_on, name] for trained_on in sources(training_set, name)]
        rows += _averaged_rows(training_set, name, by_classifier, list_seeds=bool(recipes))
    return sorted(rows, key=lambda row: METHODS.index(row["method"]))


def _averaged_rows(
    training_set: str, environment: str, by_classifier: list[list[_Cells]], list_seeds: bool
) -> list[ScoreRow]:
    """Return a row for each method and contrast, averaged over classifiers and then over seeds."""
    rows = []
    for (method, contrast), first_cell in by_classifier[0][0].items():
        by_seed = []
        for same_seed in zip(*by_classifier, strict=True):
            estimates = [cells[method, contrast].estimate for cells in same_seed]
            defined = [estimate for estimate in estimates if estimate]
            if defined:
                by_seed.append(statistics.average(defined, same_rows=True))

        if by_seed:
            mean, n, skipped = statistics.average(by_seed), first_cell.n, {}
        else:
            mean, n = Estimate(math.nan), 0
            skipped = {"the probed feature never varies": first_cell.n}
        extra: dict[str, object] = {"train": training_set, "contrast": contrast}
        if list_seeds:
            extra["seeds"] = [estimate.value for estimate in by_seed]
        measure = "accuracy" if "pair" in method else "matthews"
        rows.append(score_row(method, environment, {measure: mean}, n, skipped, (), **extra))
    return rows


@contextmanager
def _fine_tuned_head(
    encoder: Features, splits: Splits, trained_on: Sources, recipe: TrainingRecipe | None
) -> Iterator[Classifier | None]:
    """Fine-tune the encoder for a `with` block, and yield its head, or None without a recipe."""
    if recipe is None:
        yield None
        return
    assert isinstance(encoder, Encoder)

    def examples(split: str) -> list[tuple[str, int]]:
        sentences = [sentence for name in trained_on for sentence in splits(name, split)]
        return [(sentence.text, int(sentence.acceptable)) for sentence in sentences]

    with tuning.tuned(encoder, Examples(examples("train"), examples("dev")), recipe) as (head, _):
        weight = head.weight.detach().cpu().numpy()
        bias = head.bias.detach().cpu().numpy()
        yield lambda features: features @ (weight[1] - weight[0]) + bias[1] - bias[0]


class _Learner:
    """Fits and tests classifiers on the features that the encoder's current weights give."""

    def __init__(
        self, splits: Splits, features: Callable[[str, str], Array], head: Classifier | None
    ) -> None:
        self.splits, self.features, self.head = splits, features, head
        self.fitted: dict[tuple[Sources, str], Classifier | None] = {}

    def test(self, trained_on: Sources, environment: str, methods: Sequence[str]) -> _Cells:
        """Return the methods' scores on an environment's test split."""
        sentences = self.splits(environment, "test")
        features = self.features(environment, "test")
        cells: _Cells = {}

        def matthews(classifier_odds: Array | None, field: str) -> _Cell:
            labels = numpy.array([getattr(sentence, field) for sentence in sentences])
            if classifier_odds is None or labels.all() or not labels.any():
                return _Cell(None, len(labels))
            # On booleans, Pearson's correlation is the Matthews correlation.
            estimate = statistics.bootstrap(
                statistics.correlation, classifier_odds > 0, labels, seed=environment
            )
            return _Cell(estimate, len(labels))

        if set(methods) - {"probing"}:
            judge = self.head or self.classifier(trained_on, "acceptable")
            if judge is None:
                raise AltiError(
                    f"The training rows of {', '.join(trained_on)} have one label. Use more rows."
                )
            log_odds = judge(features)
            cells["acceptability", None] = matthews(log_odds, "acceptable")
            cells |= _pair_cells(sentences, log_odds)
        if "probing" in methods:
            if trained_on == ("cola",):
                # CoLA marks no features, so the probes learn from the tested environment.
                trained_on = (environment,)
            for field in CONTRASTS:
                probe = self.classifier(trained_on, field)
                cells["probing", field] = matthews(probe(features) if probe else None, field)
        return {key: cell for key, cell in cells.items() if key[0] in methods}

    def classifier(self, trained_on: Sources, field: str) -> Classifier | None:
        """Return the classifier that predicts a field of `Sentence`, fitting it on first use."""
        if (trained_on, field) not in self.fitted:
            train = self._examples(trained_on, field, "train")
            dev = self._examples(trained_on, field, "dev")
            self.fitted[trained_on, field] = fit(*train, *dev)
        return self.fitted[trained_on, field]

    def _examples(self, names: Sources, field: str, split: str) -> tuple[Array, Array]:
        """Return the features and the labels of one split of some environments."""
        sentences = [sentence for name in names for sentence in self.splits(name, split)]
        features = numpy.concatenate([self.features(name, split) for name in names])
        return features, numpy.array([getattr(sentence, field) for sentence in sentences])


def _pair_cells(sentences: list[Sentence], log_odds: Array) -> _Cells:
    """Return the accuracy of both pair methods, for each contrast that has minimal pairs."""
    by_text = dict(zip((sentence.text for sentence in sentences), log_odds, strict=True))
    all_pairs = grammar.pairs(sentences)
    cells: _Cells = {}
    for contrast in CONTRASTS:
        pairs = [pair for pair in all_pairs if pair.contrast == contrast]
        if not pairs:
            continue
        good = numpy.array([by_text[pair.good] for pair in pairs])
        bad = numpy.array([by_text[pair.bad] for pair in pairs])
        both_right = (good > 0) & (bad <= 0)
        cells["absolute-pair", contrast] = _Cell(statistics.mean(both_right), len(pairs))
        cells["gradient-pair", contrast] = _Cell(statistics.mean(good > bad), len(pairs))
    return cells


def fit(
    features: Array, labels: Array, dev_features: Array, dev_labels: Array
) -> Classifier | None:
    """Fit a logistic regression, with the penalty that does best on the dev split.

    Return None if all training labels are equal.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    if labels.all() or not labels.any():
        return None
    scaler = StandardScaler().fit(features)
    features, dev_features = scaler.transform(features), scaler.transform(dev_features)
    model = LogisticRegression(max_iter=200, warm_start=True)
    tried = []
    for inverse_penalty in (0.01, 0.1, 1.0):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.set_params(C=inverse_penalty).fit(features, labels)
        score = statistics.correlation(model.predict(dev_features), dev_labels)
        tried.append((score, model.coef_[0].copy(), float(model.intercept_[0])))
    _, weight, bias = max(tried, key=lambda entry: entry[0])
    return lambda new_features: scaler.transform(new_features) @ weight + bias
