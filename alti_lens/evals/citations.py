"""Does a method find the sentences whose deletion costs the answer most?"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..errors import AltiError, AltiWarning, check_choice
from ..host.interventions import outputs
from ..methods import registry
from ..methods.citations import cases as citing
from ..methods.citations import scoring as cite
from ..methods.citations.cases import Answered
from ..request.request import Example, Request
from ..text.positions import Row
from ..trace import Step
from ..trace.steps import AttentionStep
from . import citation_cases, datasets, samples, statistics
from .scoreboard import Scores, Table, chosen, score_row

_DEFAULT = (
    "removal",
    "removal-direct",
    "attnlrp",
    "contextcite",
    "attention",
    "overlap",
    "leave-one-out",
)
_ABLATIONS, _PENALTY = 32, 0.01  # ContextCite's (Cohen-Wang et al. 2024)
_CASES, _LONG_CASES, _OWN_TOKENS = 40, 3, 32
# The kinds of grounded answer that each test of the support score sets against made-up ones.
_SUPPORT = {"support": "plain", "made-up": "plain", "made-up-repeated": "repeated"}


def citations(
    model: Any,
    data: datasets.Data = None,
    *,
    methods: Any = None,
    cases: str | Iterable[str] | None = None,
    rows: datasets.Rows = None,
    limit: int | None = None,
    progress: bool = True,
) -> Table:
    """Hold each method's ranking of a context's sentences against deleting them one by one.

    Args:
        model: a decoder, or a function that loads one once the data has been checked.
        data: a JSON file in SQuAD's format, such as XQuAD's, or its folder.
        methods: those of `al.cite`; leave-one-out, contextcite, attention or overlap. Or your
            `function(model, prompt_ids, answer_ids, groups)`, which scores each group of positions.
        cases: plain, decoy, two, own, long, instruction, planted, repeated, statements or turns.
            Or support and made-up, for the ROC AUC of the support score. By default all.
        rows: "even", "odd" or a slice of the questions.
        limit: this many cases of each kind. By default 40; of long ones, never more than 3.
        progress: show a bar for work that takes a while.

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
    methods = chosen(methods, {*_DEFAULT, *registry.methods("sources")}, _DEFAULT, "removal")
    known = (*citation_cases.KINDS, *_SUPPORT)
    given = [cases] if isinstance(cases, str) else cases or known
    kinds = [check_choice("cases", kind, known) for kind in given]
    if data is None:
        raise AltiError(
            "Give questions in SQuAD's format as the data, such as xquad.en.json from "
            "github.com/google-deepmind/xquad."
        )
    paths = datasets.locate(data, ["xquad"], ["json"])
    items = [item for path in paths for item in citation_cases.read(path)]
    if not (
        indices := datasets.choose(range(len(items)), rows, _CASES if limit is None else limit)
    ):
        raise AltiError("There is no question to evaluate. Check the file and --rows.")
    request = samples.begin(model, paper=False)
    citing.require_decoder(request)

    def made(kind: str, skipped: Counter[str], as_typed: bool = False) -> Iterable[Answered]:
        some = indices[: _LONG_CASES if kind == "long" else None]
        with samples.bar(len(some), kind, progress) as bar:
            for index in some:
                case = citation_cases.make(items, index, kind)
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore", AltiWarning)  # Answers are cut on purpose.
                        ready = _prepared(request, case, as_typed)
                except AltiError:
                    skipped["the case is longer than the context, or has no answer"] += 1
                else:
                    yield ready
                bar.update()

    table = [
        row
        for kind in kinds
        if kind not in _SUPPORT
        for row in _ranking(request, kind, made, methods)
    ]
    notes = [
        "Share: the log-probability lost by deleting the top sentence, over that of the best "
        "deletions. Rank: the mean rank correlation with all single deletions."
    ] * bool(table)
    measures: tuple[str, ...] = ("share", "rank") if table else ()
    if tests := [kind for kind in kinds if kind in _SUPPORT]:
        usable = [name for name in methods if name in registry.methods("sources")]
        table += [row for kind in tests for row in _support(request, kind, made, usable)]
        measures += ("auc",)
        notes.append(
            "AUC: telling answers whose paragraph is present from those where it is swapped. In "
            "made-up, the answer echoes the question, which is among the sources."
        )
    endings = ("", "_low", "_high", "_published")
    blank = {name + ending: None for name in measures for ending in endings}
    table = [row | blank | row for row in table]
    return Table("Citations", request.host.name, measures, table, [], notes)


def _prepared(request: Request, case: citation_cases.Case, as_typed: bool) -> Answered:
    """Cite the sentences of all that is not the question; or `as_typed`, the default sources."""
    has_template = getattr(request.vocabulary.tokenizer, "chat_template", None)
    prompt: Any = case.chat
    answer = case.answer
    if as_typed:
        answer = f"{case.question.rstrip('?')}: {answer}"
    if not has_template:
        prompt = "\n\n".join(message["content"] for message in prompt) + "\nAnswer:"
        answer = answer and f" {answer}"
    if as_typed:
        return citing.prepare(request, prompt, answer, "sentences", limit=_OWN_TOKENS)
    passages = [*filter(None, [case.system]), *case.earlier[:1], *case.paragraphs]
    return citing.prepare(request, prompt, answer, passages, limit=_OWN_TOKENS, unit="sentences")


def _ranking(request: Request, kind: str, made: Callable, methods: dict[str, Any]) -> list[Scores]:
    skipped: Counter[str] = Counter()
    best: list[float] = []
    lost, ranks = ({name: list[float]() for name in methods} for _ in range(2))
    for case in made(kind, skipped):
        truth = _scores(request, case, "delete")
        best.append(float(truth.amax(1).sum()))
        for name, method in methods.items():
            scores = truth if method == "leave-one-out" else _scores(request, case, method)
            pairs = list(zip(scores.expand_as(truth), truth, strict=True))
            # Ties share.
            lost[name].append(sum(float(real[own == own.max()].mean()) for own, real in pairs))
            ranked = ((statistics.ranks(u.numpy()) for u in pair) for pair in pairs)
            ranks[name].append(float(numpy.mean([statistics.correlation(*one) for one in ranked])))
    return [
        score_row(
            name,
            kind,
            {
                "share": statistics.bootstrap(
                    lambda a, b: a.sum() / b.sum(), lost[name], best, seed=kind
                ),
                "rank": statistics.mean(ranks[name]),
            },
            len(best),
            skipped,
        )
        for name in methods
    ]


def _support(request: Request, test: str, made: Callable, methods: list[str]) -> list[Scores]:
    skipped: Counter[str] = Counter()
    columns: dict[str, list[float]] = {name: [] for name in (*methods, "log-probability")}
    labels = []
    for kind in (_SUPPORT[test], "swapped"):
        for case in made(kind, skipped, as_typed=test != "support"):
            labels.append(kind != "swapped")
            for name in methods:
                columns[name].append(float(cite.explain(request, case, name).support.min()))
            every = torch.ones(1, len(case.sources.groups), dtype=torch.bool, device="cpu")
            columns["log-probability"].append(
                float(_with_only(request, case, every)) / len(case.answer)
            )
    auc = partial(statistics.bootstrap, statistics.roc_auc, seed=test)
    return [
        score_row(name, test, {"auc": auc(column, numpy.array(labels, bool))}, len(labels), skipped)
        for name, column in columns.items()
    ]


@torch.no_grad()
def _with_only(
    request: Request, case: Answered, kept: Bool[Tensor, "trial source"]
) -> Float[Tensor, " trial"]:
    """Give the answer's log-probability, once the other sources' tokens are deleted."""
    trials: list[Example] = []
    totals = torch.zeros(len(kept), dtype=torch.float32, device="cpu")
    for line in kept.tolist():
        gone = {
            k
            for stays, group in zip(line, case.sources.groups, strict=True)
            if not stays
            for k in group
        }
        trials.append({"decoder": Row([id for k, id in enumerate(case.row.ids) if k not in gone])})
    for group, model_inputs in request.trials(trials, "deleting"):
        totals[group] = outputs.logprobs(request.host, model_inputs, case.answer).sum(1).cpu()
    return totals


def _scores(request: Request, case: Answered, method: Any) -> Float[Tensor, "#statement source"]:
    """Score the sources for each statement, or for the whole answer."""
    if callable(method):
        scores = torch.as_tensor(
            method(request.host.model, case.prompt.ids, case.answer, case.sources.groups),
            device="cpu",
        )
        if scores.shape != (len(case.sources.groups),) or not scores.isfinite().all():
            raise AltiError("A method must give one finite score for each group of positions.")
        return scores.detach().float().cpu()[None]
    own = {"contextcite": _contextcite, "attention": _attention, "overlap": _overlap}
    return (
        own[method](request, case)[None]
        if method in own
        else cite.explain(request, case, method).scores
    )


def _contextcite(request: Request, case: Answered) -> Tensor:
    """Fit a lasso from random halves of the context to the answer's log-odds."""
    draws = torch.rand(
        _ABLATIONS,
        len(case.sources.groups),
        generator=torch.Generator().manual_seed(0),
        dtype=torch.float32,
        device="cpu",
    )
    logprob = _with_only(request, case, draws < 0.5).double().clamp_max(-1e-9)
    y = (logprob - (-logprob.expm1()).log()) / len(case.answer)
    X = (draws < 0.5).double()
    spread = X.std(0, correction=0).clamp_min(1e-9)
    X, y = (X - X.mean(0)) / spread, y - y.mean()
    weights, step = X.new_zeros(X.shape[1]), len(X) / float(torch.linalg.matrix_norm(X, 2)) ** 2
    for _ in range(3000):
        moved = weights + step * X.T @ (y - X @ weights) / len(X)
        weights = torch.nn.functional.softshrink(moved, step * _PENALTY)
    return (weights / spread).float()


def _attention(request: Request, case: Answered) -> Tensor:
    """Score sources by the attention from the answer's positions, over all layers and heads."""
    columns, total = (
        torch.arange(len(case.prompt.ids) - 1, len(case.row.ids), device="cpu")[None],
        torch.zeros(len(case.row.ids), dtype=torch.float32, device="cpu"),
    )

    def consume(step: Step) -> None:
        if isinstance(step, AttentionStep):
            total.add_(step.attention.pattern.at(columns).sum((0, 1, 2)).cpu())

    request.capture(case.model_inputs, consume)
    return torch.stack([total[group].sum() for group in case.sources.groups])


def _overlap(request: Request, case: Answered) -> Tensor:
    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.casefold()))

    said = words(" ".join(case.sentences.texts))
    return torch.tensor(
        [float(len(said & words(text))) for text in case.sources.texts], device="cpu"
    )
