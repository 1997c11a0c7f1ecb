"""Run the NPI study: does a model know where words such as "any" and "ever" are acceptable?

From Warstadt et al. (2019), "Investigating BERT's Knowledge of Language: Five Analysis Methods with
NPIs". grammar.py explains the terms.

1. Generate the sentences, or read the published ones (corpus.py).
2. Encode them, perhaps after fine-tuning, and train and test classifiers (classifiers.py).
3. Let the language model itself choose between the sentences of minimal pairs (cloze.py).
4. Attribute the NPI's logit to the tokens, and rank the licensor among them (attribution.py).
"""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import torch
from torch import nn

from ...errors import AltiError, check_choice, check_count, option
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
from .grammar import ENVIRONMENTS, Sentence
from .report import StudyTable
from .tuning import TrainingRecipe

METHODS = ("acceptability", "absolute-pair", "gradient-pair", "cloze", "probing", "attribution")
_MEASURES = ("matthews", "accuracy", "reciprocal_rank", "share")


def study(
    model: PathLike | nn.Module,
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
    device: str | torch.device | None = None,
    dtype: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Table:
    """Test in six ways whether a model knows where "any" and "ever" may stand (docs/npi.md).

    Args:
        model: a Hugging Face name or folder. Cloze and attribution also take a loaded model.
        data: the folder of the published set. By default, generated sentences.
        methods: acceptability, absolute-pair, gradient-pair, cloze, probing or attribution. By
            default all that fit the model.
        environments: the environments to test on.
        train: the training sets: cola, own, others, all-but-one, all, or an environment. By
            default the first five.
        limit: the number of sentences in each split of each environment.
        train_limit: the same for the training split alone.
        cola: CoLA's folder. By default beside `data`, else downloaded.
        bag_of_words: max-pool the model's static embeddings.
        glove: max-pool the vectors in this text file.
        finetune: train the whole encoder on each training set.
        seeds: the number of fine-tuning runs to average.
        epochs: the most epochs for each run.
        learning_rate: the peak learning rate of each run.
        intermediate: a file of sentence pairs or of tags, to fine-tune on first.
        work: the folder for cached features and checkpoints.
        device: as in `al.load`.
        dtype: "bfloat16" makes the classifiers' encoder several times quicker on a GPU or a recent
            CPU, by mixed precision. Cloze and attribution stay in float32.
        revision: as in `al.load`.
        progress: show a progress bar for slow work.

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
        if value is not None:
            check_count(name, value)
    if not 0 < learning_rate < 1:
        raise AltiError(f"{option('learning_rate', learning_rate)} must lie between 0 and 1.")
    half = check_choice("dtype", dtype or "float32", ("float32", "bfloat16")) == "bfloat16"
    if isinstance(model, os.PathLike):
        model = os.fspath(model)
    is_bag = bag_of_words or glove is not None
    is_tuned = finetune or intermediate is not None
    if is_bag and is_tuned:
        raise AltiError(
            "A bag of words has no encoder to tune. Leave out --finetune and --intermediate."
        )
    if seeds > 1 and not finetune:
        raise AltiError("Classifiers on frozen features do not depend on a seed. Add --finetune.")
    environments = list(dict.fromkeys(map(grammar.environment, _listed(environments))))
    corpus = Corpus(data, limit, train_limit)
    methods = _choose_methods(
        methods, model, corpus, is_bag or is_tuned, glove is not None, revision
    )
    classifier_methods = [method for method in methods if method in classifiers.METHODS]

    if data is None:
        notes = ["The sentences are generated, and model-labelled."]
    else:
        notes = [f"The sentences are from {Path(data).name}."]
    rows: list[scoreboard.ScoreRow] = []
    if classifier_methods:
        sets, splits = _training_sets(corpus, train, cola, environments, notes)
        pretask = None
        if intermediate is not None:
            pretask = pretasks.read(Path(intermediate).expanduser())
        encoder: Features
        if glove is not None:
            texts = (sentence.text for split in splits.values() for sentence in split)
            encoder = GloveBag(Path(glove).expanduser(), texts)
        else:
            assert isinstance(model, str)  # `_choose_methods` refuses a loaded model here.
            with bars(progress):
                network, tokenizer, _ = pretrained.load(
                    model, head=False, device=device, revision=revision
                )
            if is_bag:
                encoder = StaticBag(model, network, tokenizer)
            else:
                folder = Path(work).expanduser() if work else datasets.cache() / "npi-work"
                encoder = Encoder(model, network, tokenizer, folder, progress, half)
        recipes = []
        if finetune:
            recipes = [TrainingRecipe(epochs, learning_rate, seed) for seed in range(seeds)]
        with ExitStack() as stack:
            if pretask and isinstance(encoder, Encoder):
                examples, description = pretask
                recipe = TrainingRecipe(epochs, learning_rate)
                _, score = stack.enter_context(tuning.tuned(encoder, examples, recipe))
                notes.append(f"First trained on {description}; dev score {score:.3f}.")
            rows += classifiers.evaluate(
                encoder,
                lambda *key: splits[key],
                classifier_methods,
                sets,
                environments,
                recipes,
                progress,
            )
        model_name = encoder.name
        if half and not is_bag:
            notes.append("The encoder ran in mixed bfloat16.")
        if finetune:
            notes.append(f"Fine-tuned, {seeds} seed(s).")
        else:
            notes.append("Classifiers are on frozen features.")

    if "cloze" in methods:
        corpus.cloze(
            environments, with_scope=False
        )  # Report a malformed row before the model loads.
        with bars(progress):
            language_model = cloze.LanguageModel.of(model, device, revision)
        pairs = corpus.cloze(environments, with_scope=not language_model.masked)
        if not pairs:
            raise AltiError("The data has no pair for these environments. Choose others.")
        rows += cloze.cloze(language_model, pairs, progress)
        model_name = language_model.name
        del language_model  # Free its memory before attribution loads another copy.

    if "attribution" in methods:
        test_splits = [corpus.split(environment, "test") for environment in environments]
        with bars(progress):
            if isinstance(model, str):
                request = samples.start_request(load(model, device=device, revision=revision))
            else:
                request = samples.start_request(model)
        for sentences in test_splits:
            rows += attribution.attribution(request, sentences, progress)
        model_name = request.host.name
    return StudyTable("NPI licensing", model_name, _MEASURES, rows, [], notes)


def _listed(names: Sequence[str]) -> list[str]:
    """Return one name or several as a list. No names become [""], which the caller refuses."""
    if isinstance(names, str):
        return [names]
    return list(names) or [""]


def _choose_methods(
    requested: Sequence[str] | None,
    model: str | nn.Module,
    corpus: Corpus,
    has_training_options: bool,
    has_glove: bool,
    revision: str | None,
) -> list[str]:
    """Return the requested methods, or by default all that fit. Refuse one that does not fit."""
    if requested is not None:
        requested = [check_choice("method", method, METHODS) for method in _listed(requested)]
    unfit: dict[str, str] = {}  # For each method that cannot run, the end of its error message.
    if has_training_options:
        reason = "uses the language model as it is. Leave out the options for training"
        unfit |= dict.fromkeys(("cloze", "attribution"), reason)
    if corpus.path is not None and corpus.path.is_file():
        reason = "needs whole paradigms, and one file holds only pairs. Give the set's folder"
        unfit |= {method: reason for method in METHODS if method != "cloze"}
    # With GloVe the classifiers do not use the model, and cloze alone needs no classifier.
    if not has_glove and (requested is None or set(requested) - {"cloze"}):
        if not isinstance(model, str):
            reason = "trains on its own copy of the model. Give the model's name or folder"
            unfit |= dict.fromkeys(classifiers.METHODS, reason)
        elif pretrained.describe(model, revision)[0] == "causal":
            reason = "reads an encoder's first token. Use an encoder, such as bert-base-cased"
            unfit |= dict.fromkeys(classifiers.METHODS, reason)

    if requested is None:
        # If no method fits, take the first, so that its reason is reported.
        requested = [method for method in METHODS if method not in unfit] or METHODS[:1]
    for method in requested:
        if method in unfit:
            raise AltiError(f"The method {method} {unfit[method]}.")
    if set(requested) & set(classifiers.METHODS) and not importlib.util.find_spec("sklearn"):
        raise AltiError(
            "The classifiers need scikit-learn: pip install scikit-learn, or the npi extra."
        )
    return list(requested)


def _training_sets(
    corpus: Corpus,
    requested: Sequence[str] | None,
    cola: PathLike | None,
    environments: list[str],
    notes: list[str],
) -> tuple[list[str], dict[tuple[str, str], list[Sentence]]]:
    """Return the training sets' names, and the sentences of every split that they need.

    All files are read now, so that a mistake is reported before any training. If CoLA is only a
    default and cannot be downloaded, it is left out, and `notes` says so.
    """
    names = TRAINING_SETS if requested is None else _listed(requested)
    try:
        sets = [name if name in TRAINING_SETS else grammar.environment(name) for name in names]
    except AltiError as error:
        raise AltiError(f"{error} To train, {', '.join(TRAINING_SETS)} serve too.") from None
    splits = {(name, "test"): corpus.split(name, "test") for name in environments}
    if "cola" in sets:
        try:
            splits["cola", "train"], splits["cola", "dev"] = corpus.cola(cola)
        except datasets.DownloadError as error:
            if requested is not None:
                raise
            sets.remove("cola")
            notes.append(f"CoLA is left out. {error}")
    for training_set, tested in product(sets, environments):
        if training_set == "cola":
            training_set = "own"  # With CoLA, the probes learn from the tested environment.
        for trained_on in classifiers.sources(training_set, tested):
            for name, split in product(trained_on, ("train", "dev")):
                splits[name, split] = corpus.split(name, split)
    return list(dict.fromkeys(sets)), splits
