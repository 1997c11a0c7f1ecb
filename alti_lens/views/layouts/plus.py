"""What a result of `al.alti_plus` shows."""

import torch

from ...results.plus import PlusResult
from .. import text
from ..colours import Scale
from ..panels import Heading, Heatmap, Panel, SelectionLink, Strip
from .common import SINK_NOTE, Layout, edits_strip, excerpt, leader, quoted, scale_for, token_strip


def _heading(result: PlusResult) -> Heading:
    name, share = leader(result, result.scores)
    answer = f"The source has a share of {result.scores.sum():.2f}. {name} leads: {share:.2f}."
    if result._is_difference:
        answer = f"The source's share differs by {result.scores.sum():.2f}."
    question = f"How far does {quoted(result.target_text)} rest on its source?"
    return Heading(question, answer, excerpt(result), "share of 1")


def _tokens(result: PlusResult) -> list[Panel]:
    scores, share = result.scores, result.share()
    scale = Scale.of(share, True) if result._is_difference else Scale(0, 1)
    note = "Each token's share from the source. The rest is from the answer so far"
    if result._sink is None:
        note += "."
    else:
        note += f", or the sink's. {SINK_NOTE}"
    return [
        Strip("Answer", result._target, share, scale, is_rate=True, note=note),
        token_strip(result, "Source", scores, False, "Each token's mean share in the answer."),
        *edits_strip(result, "Your edits' mean shares", scale),
    ]


def _page(result: PlusResult) -> tuple[list[Panel], list[SelectionLink]]:
    panels = _tokens(result)
    answer, source, *_ = panels
    shares = result._without_sink
    return panels, [
        SelectionLink(answer, source, shares, "Each token's share in {}", averages=True),
        SelectionLink(source, answer, shares.T, "Each token's share from {}"),
    ]


def _shares(result: PlusResult) -> list[Panel]:
    values, rows = torch.cat([result.source, result.prefix], 1), text.labels(result._target)
    rows = [f"{row} (forced)" if k < result.n_forced else row for k, row in enumerate(rows)]
    columns, axes = text.labels(result._tokens + result._history), ("target", "source | prefix")
    scale, divider = scale_for(result, values), len(result._tokens)
    return [Heatmap("Source and prefix", values, rows, columns, scale, axes, divider)]


LAYOUT = Layout(_heading, {"tokens": _tokens, "shares": _shares}, _page)
