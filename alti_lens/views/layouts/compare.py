"""What a result of `al.compare` shows."""

from itertools import combinations
from typing import TYPE_CHECKING

import torch

from ...results.compare import Comparison, Unit
from ...results.grouping import head_labels
from .. import text
from ..colours import Scale
from ..panels import Heading, Heatmap, Panel, Scatter, head_map
from .common import HEAD_NOTE, SIGN_NOTE, Layout, Page, excerpt, named_inputs

if TYPE_CHECKING:
    import pandas

_LEADING = {"heads": 10, "tokens": 3}  # How many count as the largest, in an overlap.
_OUTLIERS = 6


def _heads(result: Comparison) -> list[Panel]:
    table = result.table("heads")
    if table.empty:  # Its methods score only tokens.
        return []
    sizes = table.abs() / table.abs().max().clip(lower=1e-30)
    table = table[sizes.max(axis=1).rank(method="first", ascending=False) <= 20]
    return _side_by_side(result, "The leading heads", "heads", table, [*table.index])


def _tokens(result: Comparison) -> list[Panel]:
    table, names = result.table("tokens"), text.labels(result._tokens)
    return _side_by_side(result, "Tokens", "tokens", table, names)


def _side_by_side(
    result: Comparison, title: str, unit: Unit, table: "pandas.DataFrame", names: list[str]
) -> list[Panel]:
    """Return heatmaps of the methods' scores, rank correlations and overlaps."""
    methods, k = [*map(text.visible, table.columns)], _leading(result, unit)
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
    units: list[Unit] = ["heads", "tokens"]
    answers = [_agreement(result, unit) for unit in units if len(result.table(unit).columns) > 1]
    explanation = (
        "Each method has its own unit, so only the order and the proportions of its scores count. "
        "Two methods agree if they share over half of the heads or tokens to which they give the "
        "largest magnitudes. If one has fewer scores that are not zero, both lists are cut to that "
        f"length. {SIGN_NOTE} {HEAD_NOTE}"
    )
    if result._explains:
        explanation = f"The objective is {result._explains}. {explanation}"
    prompt, rows = result._prompt or excerpt(result), result._head_rows
    is_first = bool(result._prompt) and rows is not None and rows.shape[1] > 1
    given = named_inputs(prompt, result._answer, result._incorrect, result._corrupted, is_first)
    question = "Do the methods agree on the heads and tokens that matter?"
    answer = " ".join(answers) or "There is only one method."
    return Heading(question, answer, "each method's own", explanation, given)


def _leading(result: Comparison, unit: Unit) -> int:
    """Return how many heads or tokens count as the largest: at most half, or all would overlap."""
    return max(1, min(_LEADING[unit], len(result.table(unit)) // 2))


def _agreement(result: Comparison, unit: Unit) -> str:
    """Say how many pairs of methods share most of their largest scores, and name the extremes."""
    k = _leading(result, unit)
    table = result.overlap(unit, k).fillna(0)
    shared = {f"{a} and {b}": table.loc[a, b] for a, b in combinations(table.columns, 2)}
    count = sum(fraction > 0.5 for fraction in shared.values())
    verdict = {0: "no", len(shared): "yes"}.get(count, "partly")
    largest = f"{k} largest {unit}" if k > 1 else f"largest of the {unit}"
    opening = f"On the {largest}, {verdict}"
    least, most = min(shared, key=shared.__getitem__), max(shared, key=shared.__getitem__)
    if len(shared) == 1:
        return f"{opening}: {least} share {shared[least]:.0%}."
    counted = f"{opening}: {count} of {len(shared)} pairs agree."
    if shared[least] == shared[most]:
        return f"{counted} Each pair's overlap is {shared[most]:.0%}."
    return (
        f"{counted} The overlap runs from {shared[least]:.0%} ({least}) to {shared[most]:.0%} "
        f"({most})."
    )


def _scatter(result: Comparison, unit: Unit, labels: list[str]) -> Scatter:
    table = result.table(unit)

    def outliers(first: str, second: str) -> list[tuple[int, float]]:
        apart = result.outliers(first, second, unit, _OUTLIERS)
        return list(zip(table.index.get_indexer(apart.index).tolist(), apart.tolist(), strict=True))

    note = (
        "The named points differ most between the two, with each method scaled to its largest "
        "score. Against a method that has no negative score, magnitudes are compared."
    )
    return Scatter(
        f"Two methods' scores for the {unit}",
        labels,
        [*map(text.visible, table.columns)],
        torch.tensor(table.to_numpy().T, device="cpu"),
        [[outliers(first, second) for second in table] for first in table],
        note,
    )


def _page(result: Comparison) -> Page:
    tokens = [_scatter(result, "tokens", text.numbered_labels(result._tokens)), _tokens(result)[2]]
    head_maps = []
    for method, scores in zip(result.methods, result.head_scores, strict=True):
        if not scores.isnan().all():
            head_maps.append(head_map(f"Heads by {text.visible(method)}", scores, True))
    if not head_maps:
        return tokens, []
    _, correlations, overlaps = _heads(result)
    scatter = _scatter(result, "heads", head_labels(*result.head_scores.shape[1:]))
    return [scatter, overlaps, correlations, *tokens, *head_maps], []


LAYOUT = Layout(_heading, {"heads": _heads, "tokens": _tokens}, _page)
