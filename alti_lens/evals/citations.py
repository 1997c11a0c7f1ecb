"""The citation test: does a method find the sentences that an answer depends on?

The baseline "contextcite" is from Cohen-Wang et al. (2024), "ContextCite: Attributing Model
Generation to Context".

1. Make cases of a context, a question and an answer (citation_cases.py).
2. Delete each sentence of the context in turn. The log-probability that each statement of the
   answer loses is the truth.
3. Score the sentences with each method. `share` is the loss from deleting the method's top
   sentence, divided by the largest loss. `rank` is the rank correlation with the truth.
4. To test the support score, also swap the answer's paragraph for another. `auc` says how well the
   score tells the swapped cases from the intact ones.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError, AltiWarning, check_choice
from ..host.interventions import outputs
from ..methods import registry
from ..methods.citations import scoring
from ..methods.citations.cases import CitationCase, prepare, require_decoder
from ..request.request import Example, Request
from ..text.chats import Chat
from ..text.positions import Row
from ..trace import Step
from ..trace.steps import AttentionStep
from . import citation_cases, datasets, samples, statistics
from .scoreboard import (
    MEASURE_SUFFIXES,
    MethodChoice,
    MethodChoices,
    ScoreRow,
    Table,
    choose_methods,
    score_row,
)

_DEFAULT = (
    "removal",
    "removal-direct",
    "attnlrp",
    "contextcite",
    "attention",
    "overlap",
    "leave-one-out",
)
# ContextCite's number of random ablations, and its L1 penalty.
_ABLATIONS = 32
_PENALTY = 0.01
_CASES = 40
_LONG_CASES = 3
_MAX_NEW_TOKENS = 32  # for an answer that the model writes
# For each test of the support score, the kind of case that it compares with "swapped" cases.
_SUPPORT = {"support": "plain", "made-up": "plain", "made-up-repeated": "repeated"}


def citations(
    model: samples.ModelOrLoader,
    data: datasets.Data = None,
    *,
    methods: MethodChoices = None,
    cases: str | Iterable[str] | None = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    progress: bool = True,
) -> Table:
    """Compare each method's ranking of a context's sentences with deleting them one by one.

    Args:
        model: a decoder, or a function that loads one once the data has been checked.
        data: a JSON file in SQuAD's format, such as XQuAD's, or its folder.
        methods: those of `al.cite`; leave-one-out, contextcite, attention or overlap. Or your
            `function(model, prompt_ids, answer_ids, groups)`, which scores each group of positions.
        cases: plain, decoy, two, own, long, instruction, planted, repeated, statements or turns.
            Or support and made-up, for the ROC AUC of the support score. By default all.
        rows: "even", "odd" or a slice of the questions.
        limit: this many cases of each kind. By default 40; of long ones, never more than 3.
        progress: show a progress bar for slow work.

    Returns:
        A `Table`.

    Raises:
        AltiError: for data that is missing or cannot be read, or a model of another kind.

    >>> import json, pathlib
    >>> asked = [{"question": "Who?", "answers": [{"text": "Ann"}]}]
    >>> parts = [{"context": f"Ann has {k} cats. Bob has none.", "qas": asked} for k in range(3)]
    >>> _ = pathlib.Path("mine.json").write_text(json.dumps({"data": [{"paragraphs": parts}]}))
    >>> al.evals.citations(al.load("gpt2"), "mine.json", methods="best", cases="plain").rows[0]["n"]
    3
    """
    methods = choose_methods(
        methods, {*_DEFAULT, *registry.methods("sources")}, _DEFAULT, "removal"
    )
    known = (*citation_cases.KINDS, *_SUPPORT)
    if isinstance(cases, str):
        cases = [cases]
    kinds = [check_choice("cases", kind, known) for kind in cases or known]
    if data is None:
        raise AltiError(
            "Give questions in SQuAD's format as the data, such as xquad.en.json from "
            "github.com/google-deepmind/xquad."
        )
    paths = datasets.locate(data, ["xquad"], ["json"])
    items = [item for path in paths for item in citation_cases.read(path)]
    if limit is None:
        limit = _CASES
    indices = datasets.choose(range(len(items)), rows, limit)
    if not indices:
        raise AltiError("There is no question to evaluate. Check the file and --rows.")
    request = samples.start_request(model, paper=False)
    require_decoder(request)
    maker = _CaseMaker(request, items, indices, progress)
    ranking_kinds = [kind for kind in kinds if kind not in _SUPPORT]
    support_tests = [kind for kind in kinds if kind in _SUPPORT]

    table, notes = [], []
    measures: tuple[str, ...] = ()
    for kind in ranking_kinds:
        table += _ranking_rows(request, kind, maker, methods)
    if ranking_kinds:
        measures += ("share", "rank")
        notes.append(
            "Share: the log-probability lost by deleting the top sentence, over that of the best "
            "deletions. Rank: the mean rank correlation with all single deletions."
        )
    cite_methods = [name for name in methods if name in registry.methods("sources")]
    for test in support_tests:
        table += _support_rows(request, test, maker, cite_methods)
    if support_tests:
        measures += ("auc",)
        notes.append(
            "AUC: telling answers whose paragraph is present from those where it is swapped. In "
            "made-up, the answer echoes the question, which is among the sources."
        )
    # Every row needs the keys of every measure, also of those that its kind of case lacks.
    for row in table:
        for measure, suffix in product(measures, MEASURE_SUFFIXES):
            row.setdefault(measure + suffix, None)
    return Table("Citations", request.host.name, measures, table, [], notes)


@dataclass(frozen=True)
class _CaseMaker:
    """Makes the tokenised cases of any kind from the selected questions."""

    request: Request
    items: list[citation_cases.Item]
    indices: list[int]
    progress: bool

    def cases(
        self, kind: str, skipped: Counter[str], echo_question: bool = False
    ) -> Iterator[CitationCase]:
        """Yield the cases of one kind, and count the unusable ones in `skipped`."""
        indices = self.indices
        if kind == "long":
            indices = indices[:_LONG_CASES]
        with samples.progress_bar(len(indices), kind, self.progress) as bar:
            for index in indices:
                case = citation_cases.make(self.items, index, kind)
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore", AltiWarning)  # Answers are cut on purpose.
                        tokenised = _tokenise(self.request, case, echo_question)
                except AltiError:
                    skipped["the case is longer than the context, or has no answer"] += 1
                else:
                    yield tokenised
                bar.update()


def _tokenise(request: Request, case: citation_cases.Case, echo_question: bool) -> CitationCase:
    """Tokenise a case. Its sources are the sentences of the passages, without the question.

    With `echo_question`, the answer starts by repeating the question, and the sources are those
    that `al.cite` takes by default, which include the question. It is named as `question=`.
    """
    prompt: str | Chat = case.chat
    answer = case.answer
    if echo_question:
        answer = f"{case.question.rstrip('?')}: {answer}"
    if not getattr(request.vocabulary.tokenizer, "chat_template", None):
        prompt = "\n\n".join(message["content"] for message in case.chat) + "\nAnswer:"
        if answer:
            answer = f" {answer}"
    if echo_question:
        return prepare(
            request, prompt, answer, "sentences", limit=_MAX_NEW_TOKENS, question=case.question
        )
    passages = [*case.earlier[:1], *case.paragraphs]
    if case.system:
        passages.insert(0, case.system)
    return prepare(request, prompt, answer, passages, limit=_MAX_NEW_TOKENS, unit="sentences")


def _ranking_rows(
    request: Request, kind: str, maker: _CaseMaker, methods: dict[str, MethodChoice]
) -> list[ScoreRow]:
    """Return each method's `share` and `rank` on one kind of case."""
    skipped: Counter[str] = Counter()
    largest_losses: list[float] = []
    losses: dict[str, list[float]] = {name: [] for name in methods}
    correlations: dict[str, list[float]] = {name: [] for name in methods}
    for case in maker.cases(kind, skipped):
        truth = _scores(request, case, "delete")
        largest_losses.append(float(truth.amax(1).sum()))
        for name, method in methods.items():
            scores = truth if method == "leave-one-out" else _scores(request, case, method)
            statements = list(zip(scores.expand_as(truth), truth, strict=True))
            losses[name].append(sum(_loss_of_top_source(*pair) for pair in statements))
            by_statement = [_rank_correlation(*pair) for pair in statements]
            correlations[name].append(float(numpy.mean(by_statement)))

    rows = []
    for name in methods:
        share = statistics.bootstrap(_ratio_of_sums, losses[name], largest_losses, seed=kind)
        estimates = {"share": share, "rank": statistics.mean(correlations[name])}
        rows.append(score_row(name, kind, estimates, len(largest_losses), skipped))
    return rows


def _loss_of_top_source(scores: Float[Tensor, " source"], truth: Float[Tensor, " source"]) -> float:
    """Return the true loss from deleting the top-scored source, or the mean loss if several tie."""
    return float(truth[scores == scores.max()].mean())


def _rank_correlation(scores: Float[Tensor, " source"], truth: Float[Tensor, " source"]) -> float:
    return statistics.correlation(statistics.ranks(scores.numpy()), statistics.ranks(truth.numpy()))


def _ratio_of_sums(numerators: statistics.Array, denominators: statistics.Array) -> float:
    return numerators.sum() / denominators.sum()


def _support_rows(
    request: Request, test: str, maker: _CaseMaker, methods: list[str]
) -> list[ScoreRow]:
    """Return the ROC AUC of each method's support score, and of the mean log-probability."""
    skipped: Counter[str] = Counter()
    columns: dict[str, list[float]] = {name: [] for name in (*methods, "log-probability")}
    is_supported = []
    for kind in (_SUPPORT[test], "swapped"):
        for case in maker.cases(kind, skipped, echo_question=test != "support"):
            is_supported.append(kind != "swapped")
            for name in methods:
                columns[name].append(float(scoring.explain(request, case, name).support.min()))
            keep_all = torch.ones(1, len(case.sources.groups), dtype=torch.bool, device="cpu")
            logprob = float(_answer_logprobs(request, case, keep_all))
            columns["log-probability"].append(logprob / len(case.answer))

    labels = numpy.array(is_supported, bool)
    rows = []
    for name, column in columns.items():
        auc = statistics.bootstrap(statistics.roc_auc, column, labels, seed=test)
        rows.append(score_row(name, test, {"auc": auc}, len(labels), skipped))
    return rows


@torch.no_grad()
def _answer_logprobs(
    request: Request, case: CitationCase, kept: Bool[Tensor, "trial source"]
) -> Float[Tensor, " trial"]:
    """Return the answer's log-probability in each trial, which deletes the sources not `kept`."""
    trials: list[Example] = []
    totals = torch.zeros(len(kept), dtype=torch.float32, device="cpu")
    for keeps in kept.tolist():
        deleted: set[int] = set()
        for is_kept, positions in zip(keeps, case.sources.groups, strict=True):
            if not is_kept:
                deleted.update(positions)
        ids = [id for k, id in enumerate(case.row.ids) if k not in deleted]
        trials.append({"decoder": Row(ids)})
    for group, model_inputs in request.trials(trials, "deleting"):
        totals[group] = outputs.logprobs(request.host, model_inputs, case.answer).sum(1).cpu()
    return totals


def _scores(
    request: Request, case: CitationCase, method: MethodChoice
) -> Float[Tensor, "#statement source"]:
    """Score the sources for each statement, or for the whole answer."""
    if callable(method):
        scores = torch.as_tensor(
            method(request.host.model, case.prompt.ids, case.answer, case.sources.groups),
            device="cpu",
        )
        if scores.shape != (len(case.sources.groups),) or not scores.isfinite().all():
            raise AltiError("A method must give one finite score for each group of positions.")
        return scores.detach().float().cpu()[None]
    baselines = {"contextcite": _contextcite, "attention": _attention, "overlap": _overlap}
    if method in baselines:
        return baselines[method](request, case)[None]
    return scoring.explain(request, case, method).scores


def _contextcite(request: Request, case: CitationCase) -> Float[Tensor, " source"]:
    """Score sources by a lasso that predicts the answer's log-odds from which sources are kept."""
    draws = torch.rand(
        _ABLATIONS,
        len(case.sources.groups),
        generator=torch.Generator().manual_seed(0),
        dtype=torch.float32,
        device="cpu",
    )
    kept = draws < 0.5
    logprob = _answer_logprobs(request, case, kept).double().clamp_max(-1e-9)
    log_odds = (logprob - (-logprob.expm1()).log()) / len(case.answer)
    X = kept.double()
    spread = X.std(0, correction=0).clamp_min(1e-9)
    X = (X - X.mean(0)) / spread
    y = log_odds - log_odds.mean()
    # Proximal gradient descent (ISTA), with the step size at which it is sure to converge.
    weights = X.new_zeros(X.shape[1])
    step = len(X) / float(torch.linalg.matrix_norm(X, 2)) ** 2
    for _ in range(3000):
        moved = weights + step * X.T @ (y - X @ weights) / len(X)
        weights = torch.nn.functional.softshrink(moved, step * _PENALTY)
    return (weights / spread).float()


def _attention(request: Request, case: CitationCase) -> Float[Tensor, " source"]:
    """Score sources by the attention from the answer's positions, over all layers and heads."""
    queries = torch.arange(len(case.prompt.ids) - 1, len(case.row.ids), device="cpu")[None]
    total = torch.zeros(len(case.row.ids), dtype=torch.float32, device="cpu")

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep):
            total.add_(step.attention.pattern.at(queries).sum((0, 1, 2)).cpu())

    request.capture(case.model_inputs, consume)
    return torch.stack([total[group].sum() for group in case.sources.groups])


def _overlap(request: Request, case: CitationCase) -> Float[Tensor, " source"]:
    """Score sources by the number of distinct words that they share with the answer."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.casefold()))

    answer_words = words(" ".join(case.sentences.texts))
    return torch.tensor(
        [float(len(answer_words & words(text))) for text in case.sources.texts], device="cpu"
    )
