"""What a result of `al.compare` shows."""

from typing import TYPE_CHECKING

import torch

from ...results.compare import Comparison, Unit
from ...results.grouping import head_labels
from .. import text
from ..colours import Scale
from ..panels import Heading, Heatmap, Panel, Scatter, SelectionLink, head_map
from .common import Layout, excerpt

if TYPE_CHECKING:
    import pandas


def _heads(result: Comparison) -> list[Panel]:
    table = result.table("heads")
    if table.empty:  # Its methods score only tokens.
        return []
    sizes = table.abs() / table.abs().max().clip(lower=1e-30)
    table = table[sizes.max(axis=1).rank(method="first", ascending=False) <= 20]
    return _side_by_side(result, "The leading heads", "heads", table, [*table.index], 10)


def _tokens(result: Comparison) -> list[Panel]:
    table, names = result.table("tokens"), text.labels(result._tokens)
    return _side_by_side(result, "Tokens", "tokens", table, names, min(3, len(names)))


def _side_by_side(
    result: Comparison, title: str, unit: Unit, table: "pandas.DataFrame", names: list[str], k: int
) -> list[Panel]:
    """Return heatmaps of the methods' scores, rank correlations and top-`k` overlaps."""
    methods = [*map(text.visible, table.columns)]
    values = torch.tensor(table.to_numpy().T, device="cpu")
    values /= values.nan_to_num(0).abs().amax(1, keepdim=True).clamp_min(1e-30)
    title += ", each method scaled to its largest score"
    panels: list[Panel] = [Heatmap(title, values, methods, names, Scale(-1, 1), ("", unit))]
    for name, frame in (
        (f"Rank correlation over all {unit}", result.correlations(unit)),
        (f"Overlap of the {k} largest {unit}", result.overlap(unit, k)),
    ):
        grid = torch.tensor(frame.to_numpy(), device="cpu")
        panels.append(Heatmap(name, grid, methods, methods, Scale(-1, 1), ("", ""), numbers=True))
    return panels


def _heading(result: Comparison) -> Heading:
    leaders = result.table("heads").abs().idxmax()
    heads = ", ".join(f"{head} by {method}" for method, head in leaders.items())
    answer = "These methods score only tokens."
    if heads:
        answer = f"The largest head is {heads}."
    question = "Do the methods agree on the heads and tokens that matter?"
    return Heading(question, answer, excerpt(result), "each method's own")


def _page(result: Comparison) -> tuple[list[Panel], list[SelectionLink]]:
    panels: list[Panel] = []
    for unit, labels, scores in (
        ("heads", head_labels(*result.head_scores.shape[1:]), result.head_scores.flatten(1)),
        ("tokens", text.numbered_labels(result._tokens), result.token_scores),
    ):
        scored = [k for k, row in enumerate(scores) if not row.isnan().all()]
        methods = [text.visible(result.methods[k]) for k in scored]
        title = f"Two methods' scores for the {unit}"
        panels.append(Scatter(title, labels, methods, scores[scored]))
    head_scatter, token_scatter = panels
    head_maps = []
    for method, scores in zip(result.methods, result.head_scores, strict=True):
        if not scores.isnan().all():
            head_maps.append(head_map(f"Heads by {text.visible(method)}", scores, True))
    if not head_maps:
        return [token_scatter], []
    _, correlations, _ = _heads(result)
    return [head_scatter, correlations, *head_maps, token_scatter], []


LAYOUT = Layout(_heading, {"heads": _heads, "tokens": _tokens}, _page)
