"""What a result of `al.alti_plus` shows."""

import torch

from ...results.plus import PlusResult
from .. import text
from ..colours import Scale
from ..panels import Heading, Heatmap, Panel, SelectionLink, Strip
from .common import (
    Layout,
    Page,
    excerpt,
    explain_shares,
    figure,
    finding,
    named_inputs,
    other_terms,
    quoted,
    scale_for,
    token_strip,
)

_MEANING = (
    "A share says how much of the vector that predicts a token of the answer comes from a token of "
    "the source, by ALTI+. With the shares of the answer's earlier tokens, they sum to 1."
)


def _heading(result: PlusResult) -> Heading:
    share = figure(result.terms["tokens"])
    answer = f"The source has a mean share of {share}. {finding(result, 'the largest share')}"
    if result._is_difference:
        answer = f"The source's share differs by {share}. {finding(result, 'the largest gain')}"
    question = f"How far does {quoted(result.target_text)} rest on its source?"
    given = named_inputs(excerpt(result), result.target_text)
    return Heading(question, answer, "share of 1", explain_shares(result, _MEANING), given)


def _tokens(result: PlusResult) -> list[Panel]:
    share = result.share()
    scale = Scale.of(share, True) if result._is_difference else Scale(0, 1)
    note = "Each token's mean share in the answer."
    return [
        Strip("Answer", result._target, share, scale, True, "Each token's share from the source."),
        token_strip(result, "Source", result.scores, False, note, other_terms(result)),
    ]


def _page(result: PlusResult) -> Page:
    answer, source = _tokens(result)
    shares, others = result._without_sink, result._other_shares
    return [answer, source], [
        SelectionLink(answer, source, shares, "Each token's share in {}", True, others=others),
        SelectionLink(source, answer, shares.T, "Each token's share from {}", has_total=False),
    ]


def _shares(result: PlusResult) -> list[Panel]:
    values, rows = torch.cat([result.source, result.prefix], 1), text.labels(result._target)
    rows = [f"{row} (forced)" if k < result.n_forced else row for k, row in enumerate(rows)]
    columns, axes = text.labels(result._tokens + result._history), ("target", "source | prefix")
    scale, divider = scale_for(result, values), len(result._tokens)
    return [Heatmap("Source and prefix", values, rows, columns, scale, axes, divider)]


LAYOUT = Layout(_heading, {"tokens": _tokens, "shares": _shares}, _page)
