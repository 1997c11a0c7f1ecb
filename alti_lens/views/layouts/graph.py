"""What a result of `al.graph` shows."""

from collections import defaultdict
from math import isnan

import torch

from ...results.graph import Graph, NodeRow
from ...text.tokens import Tokens
from .. import text
from ..colours import Scale
from ..panels import Bars, Diagram, Heading, Line, Panel, Point, SelectionLink, Strip
from .common import Layout, excerpt, quoted

_NODES, _DRAWN, _AT_FIRST = 40, 200, 30  # The nodes and edges that a figure holds, and first shows.
_SENDERS = 300  # The most senders that a page lists for a selected node.


def _heading(result: Graph) -> Heading:
    subject = quoted(result.answer or "the objective")
    if result.incorrect is not None:
        subject += f" over {quoted(result.incorrect)}"
    answer = (
        f"Of {result.objective:.2f}, the graph's nodes write {result.explained:.2f} directly, and "
        f"the rest {result.rest:.2f}."
    )
    if not result.removed.isnan():
        count = int((~result.effects.isnan()).sum())
        answer += f" Zeroing the {count} measured nodes together removes {result.removed:.2f}."
    return Heading(f"Which nodes lead to {subject}?", answer, excerpt(result), "activation")


def _described(row: NodeRow) -> str:
    """Return a node's name with its measured effect and its label."""
    effect = "" if isnan(row.effect) else f" (effect {row.effect:.2f})"
    return text.visible(text.clipped(f"{row.name}{effect} {row.label}", 90))


def _points(rows: dict[int, NodeRow], columns: list[int]) -> dict[int, Point]:
    """Place each node at its position and layer, beside the others that stand there."""
    cells = defaultdict(list)
    for index, row in rows.items():
        cells[columns.index(row.position), row.layer].append(index)
    return {
        index: (column + 0.8 * ((k + 0.5) / len(members) - 0.5), layer)
        for (column, layer), members in cells.items()
        for k, index in enumerate(members)
    }


def _graph(result: Graph) -> list[Panel]:
    """Lay out the edges that carry most to the objective: positions across, and layers up."""
    rows, influence, matrix = result._rows, result._influence(), result._matrix
    objective = len(matrix) - 1
    tokens = [k for k, row in enumerate(rows) if row.kind == "token"]
    tokens = sorted(tokens, key=lambda k: -influence[k])[:_NODES]
    receivers = [*result._ranked()[:_NODES], objective]
    senders = [*receivers, *tokens]
    shares = matrix.abs() / matrix.abs().sum(1, keepdim=True).clamp_min(1e-30)
    flows = (shares * influence[: len(matrix), None]).fill_diagonal_(0)[receivers][:, senders]
    top = flows.flatten().topk(min(_DRAWN, int(flows.count_nonzero())))
    pairs = [divmod(index, len(senders)) for index in top.indices.tolist()]
    ends = [(senders[column], receivers[row]) for row, column in pairs]
    drawn = {index: rows[index] for pair in [(objective,), *ends] for index in pair}
    columns = sorted({row.position for row in drawn.values()})
    points, lines = _points(drawn, columns), []
    for (sender, receiver), flow in zip(ends, top.values.tolist(), strict=True):
        score, start, end = float(matrix[receiver, sender]), rows[sender], rows[receiver]
        weight = (flow / float(top.values[0])) ** 0.5 * (1 if score > 0 else -1)
        label = f"{_described(start)} \u2192 {text.visible(end.name)}"
        names = tuple(text.visible(row.name.partition("@")[0]) for row in (start, end))
        if start.kind == "token":
            names = text.visible(start.label), names[1]
        line = (points[sender], points[receiver])
        lines.append(Line(line, f"from a {start.kind}", weight, label, score, names))
    labels, n_layers = text.numbered_labels(result._tokens), rows[objective].layer
    across = -0.6, len(columns) - 0.4, [(k, labels[at]) for k, at in enumerate(columns)]
    ticks = [(-1, "tokens"), *((layer, str(layer)) for layer in range(n_layers)), (n_layers, "out")]
    note = "The edges that carry most to the objective. The rest nodes are not drawn."
    up, shown = (-1.5, n_layers + 0.5, ticks), min(len(lines), _AT_FIRST)
    return [Diagram("Graph", lines, across, up, ("layer", "token"), shown, note)]


def _nodes(result: Graph) -> list[Panel]:
    """Draw the measured effects, or the scores if no trial ran. One chart never has both."""
    rows, ranked = result._rows, result._ranked()
    measured = [k for k in ranked if not isnan(rows[k].effect)]
    title, values = "Measured effect of zeroing each node", result.effects
    if not measured:
        title, values = "Estimated score of each node", result.scores
    shown = (measured or ranked)[:20]
    if not shown:
        return _objective(result)
    labels = [_described(rows[k]._replace(effect=float("nan"))) for k in shown]
    return [Bars(title, labels, values[shown])]


def _objective(result: Graph) -> list[Panel]:
    return [Bars.largest("Edges into the objective", result.names, result._matrix[-1], 20)]


def _page(result: Graph) -> tuple[list[Panel], list[SelectionLink]]:
    rows, matrix = result._rows, result._matrix
    chosen = [*result._ranked()[:_NODES], len(matrix) - 1]
    values = result.scores[chosen].nan_to_num(0)
    names = Tokens.of_names([rows[k].name for k in chosen])
    note = "Coloured by estimated score. Select a node to see its inputs and outputs."
    nodes = Strip("Nodes", names, values, Scale.of(values, True), note=note)
    shares = matrix[chosen].abs() / matrix[chosen].abs().sum(1, keepdim=True).clamp_min(1e-30)
    senders = shares.amax(0).topk(min(_SENDERS, len(rows))).indices.tolist()
    labels = [_described(rows[k]) for k in senders]
    inputs = Bars("Inputs", labels, matrix[-1, senders], note="Of the objective.", is_ranked=True)
    labels = [_described(row) for row in rows[: len(matrix)]]
    note = f"Of {text.visible(rows[chosen[0]].name)}."
    outputs = Bars("Outputs", labels, matrix[:, chosen[0]], note=note, is_ranked=True)
    links = [
        SelectionLink(nodes, inputs, matrix[chosen][:, senders], "The edges into {}"),
        SelectionLink(nodes, outputs, torch.t(matrix[:, chosen]), "The edges out of {}"),
    ]
    return [*_graph(result), *_nodes(result), nodes, inputs, outputs], links


LAYOUT = Layout(_heading, {"graph": _graph, "nodes": _nodes, "objective": _objective}, _page)
