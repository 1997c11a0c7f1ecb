"""The study as one call."""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

from ...errors import AltiError, check_choice, check_count
from ...files import PathLike
from ...host.load import load
from ...host.loading import pretrained
from ...host.loading.common import bars
from .. import datasets, samples, scoreboard
from ..scoreboard import Table
from . import attribution, classifiers, cloze, grammar, pretasks, tuning
from .classifiers import TRAINING_SETS
from .corpus import Corpus
from .encoders import Encoder, Features, GloveBag, StaticBag
from .grammar import ENVIRONMENTS, SPLITS, Sentence
from .report import StudyTable
from .tuning import TrainingRecipe

METHODS = ("acceptability", "absolute-pair", "gradient-pair", "cloze", "probing", "attribution")
_MEASURES = ("matthews", "accuracy", "reciprocal_rank", "share")


def study(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Sequence[str] | None = None,
    environments: Sequence[str] = ENVIRONMENTS,
    train: Sequence[str] | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    cola: PathLike | None = None,
    bag_of_words: bool = False,
    glove: PathLike | None = None,
    finetune: bool = False,
    seeds: int = 1,
    epochs: int = 3,
    learning_rate: float = 2e-5,
    intermediate: PathLike | None = None,
    work: PathLike | None = None,
    device: Any = None,
    dtype: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Table:
    """Ask in six ways whether a model knows where "any" and "ever" may stand (docs/npi.md).

    Args:
        model: a Hugging Face name or folder. Cloze and attribution also take a loaded model.
        data: the folder of the published set. By default, generated sentences.
        methods: acceptability, absolute-pair, gradient-pair, cloze, probing or attribution. By
            default all that fit the model.
        environments: those to test on.
        train: cola, own, others, all-but-one, all, or an environment. By default the first five.
        limit: sentences of each split of each environment.
        train_limit: the same for the training split alone.
        cola: CoLA's folder. By default beside `data`, else downloaded.
        bag_of_words: max-pool the model's static embeddings.
        glove: max-pool the vectors in this text file.
        finetune: train the whole encoder on each training set.
        seeds: how many such runs to average.
        epochs: the most for each of them.
        learning_rate: their peak rate.
        intermediate: a file of sentence pairs or of tags, to fine-tune on first.
        work: the folder for cached features and checkpoints.
        device: as in `al.load`.
        dtype: "bfloat16" makes the classifiers' encoder several times quicker on a GPU or a recent
            CPU, by mixed precision. Cloze and attribution stay in float32.
        revision: as in `al.load`.
        progress: show a bar for work that takes a while.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that cannot be read, or a method that does not fit the model.

    >>> table = al.evals.npi.study("gpt2", methods=["cloze"], environments=["only"], limit=8)
    >>> [row["contrast"] for row in table.rows]
    ['npi', 'licensor', 'scope']
    """
    counts = {"limit": limit, "train_limit": train_limit, "seeds": seeds, "epochs": epochs}
    for name, value in counts.items():
        check_count(name, 1 if value is None else value)
    if not 0 < learning_rate < 1:
        raise AltiError(f"learning_rate={learning_rate} must lie between 0 and 1.")
    half = check_choice("dtype", dtype or "float32", ("float32", "bfloat16")) == "bfloat16"
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    is_bag, is_tuned = bag_of_words or glove is not None, finetune or intermediate is not None
    if is_bag and is_tuned:
        raise AltiError(
            "A bag of words has no encoder to tune. Leave out --finetune and --intermediate."
        )
    if seeds > 1 and not finetune:
        raise AltiError("Classifiers on frozen features do not depend on a seed. Add --finetune.")
    environments = list(dict.fromkeys(map(grammar.environment, _listed(environments))))
    corpus, loading = Corpus(data, limit, train_limit), {"device": device, "revision": revision}
    wanted = _methods(methods, model, corpus, is_bag or is_tuned, glove is not None, revision)
    trained = [method for method in wanted if method in classifiers.METHODS]

    generated = "generated, and model-labelled"
    origin = f"The sentences are {generated if data is None else f'from {Path(data).name}'}."
    rows: list[scoreboard.Scores] = []
    notes, name = [origin], model
    if trained:
        sets, splits = _training_sets(corpus, train, cola, environments, notes)
        task = None if intermediate is None else pretasks.read(Path(intermediate).expanduser())
        recipe = TrainingRecipe(epochs, learning_rate)
        with ExitStack() as stack:
            encoder: Features
            if glove is not None:
                encoder = GloveBag(
                    Path(glove).expanduser(), (s.text for split in splits.values() for s in split)
                )
            else:
                with bars(progress):
                    inner, tokenizer, _ = pretrained.load(model, head=False, **loading)
                folder = Path(work).expanduser() if work else datasets.cache() / "npi-work"
                parts = model, inner, tokenizer
                encoder = StaticBag(*parts) if is_bag else Encoder(*parts, folder, progress, half)
            if task and isinstance(encoder, Encoder):
                _, score = stack.enter_context(tuning.tuned(encoder, task[0], recipe))
                notes.append(f"First trained on {task[1]}; dev score {score:.3f}.")
            recipes = [
                TrainingRecipe(epochs, learning_rate, seed) for seed in range(seeds * finetune)
            ]
            rows += classifiers.evaluate(
                encoder, lambda *key: splits[key], trained, sets, environments, recipes, progress
            )
        name = encoder.name
        notes += ["The encoder ran in mixed bfloat16."] * (half and not is_bag)
        notes.append(
            f"Fine-tuned, {seeds} seed(s)." if finetune else "Classifiers are on frozen features."
        )
    if "cloze" in wanted:
        corpus.cloze(environments, False)  # A malformed row should not wait for the model.
        with bars(progress):
            language_model = cloze.LanguageModel.of(model, **loading)
        if not (pairs := corpus.cloze(environments, not language_model.masked)):
            raise AltiError("The data has no pair for these environments. Choose others.")
        rows += cloze.cloze(language_model, pairs, progress)
        name = language_model.name
        del language_model
    if "attribution" in wanted:
        tests = [corpus.split(environment, "test") for environment in environments]
        with bars(progress):
            request = samples.begin(load(model, **loading) if isinstance(model, str) else model)
        rows += [row for test in tests for row in attribution.attribution(request, test, progress)]
        name = request.host.name
    return StudyTable("NPI licensing", name, _MEASURES, rows, [], notes)


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names) or [""]


def _methods(
    given: Sequence[str] | None,
    model: Any,
    corpus: Corpus,
    trains: bool,
    has_glove: bool,
    revision: str | None,
) -> list[str]:
    if given is not None:
        given = [check_choice("method", method, METHODS) for method in _listed(given)]
    unfit: dict[str, str] = {}
    if trains:
        why = "uses the language model as it is. Leave out the options for training"
        unfit |= dict.fromkeys(("cloze", "attribution"), why)
    if corpus.path is not None and corpus.path.is_file():
        why = "needs whole paradigms, and one file holds only pairs. Give the set's folder"
        unfit |= {method: why for method in METHODS if method != "cloze"}
    if given is None or set(given) - {"cloze"}:
        kind = "glove" if has_glove else "loaded"
        if isinstance(model, str) and not has_glove:
            kind = pretrained.describe(model, revision)[0]
        why = {
            "loaded": "trains on its own copy of the model. Give the model's name or folder",
            "causal": "reads an encoder's first token. Use an encoder, such as bert-base-cased",
        }.get(kind, "")
        unfit |= dict.fromkeys(classifiers.METHODS if why else (), why)
    wanted = list(given or [m for m in METHODS if m not in unfit] or METHODS[:1])
    for method in wanted:
        if method in unfit:
            raise AltiError(f"The method {method} {unfit[method]}.")
    if set(wanted) & set(classifiers.METHODS) and not importlib.util.find_spec("sklearn"):
        raise AltiError(
            "The classifiers need scikit-learn: pip install scikit-learn, or the npi extra."
        )
    return wanted


def _training_sets(
    corpus: Corpus,
    given: Sequence[str] | None,
    cola: PathLike | None,
    environments: list[str],
    notes: list[str],
) -> tuple[list[str], dict[tuple[str, str], list[Sentence]]]:
    """Give the sets' names, and every split that they need, read before any work begins."""
    try:
        sets = [
            s if s in TRAINING_SETS else grammar.environment(s)
            for s in _listed(TRAINING_SETS if given is None else given)
        ]
    except AltiError as error:
        raise AltiError(f"{error} To train, {', '.join(TRAINING_SETS)} serve too.") from None
    splits = {(name, "test"): corpus.split(name, "test") for name in environments}
    if "cola" in sets:
        try:
            splits["cola", "train"], splits["cola", "dev"] = corpus.cola(cola)
        except datasets.DownloadError as error:
            if given is not None:
                raise
            sets.remove("cola")
            notes.append(f"CoLA is left out. {error}")
    for training_set, tested in product(sets, environments):
        for learned in classifiers.sources(
            "own" if training_set == "cola" else training_set, tested
        ):
            splits |= {key: corpus.split(*key) for key in product(learned, SPLITS[:2])}
    return list(dict.fromkeys(sets)), splits
