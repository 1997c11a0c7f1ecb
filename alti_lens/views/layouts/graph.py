"""What a result of `al.graph` shows."""

from collections import defaultdict
from math import copysign, isnan

from ...results.graph import Graph, NodeRow
from ...text.tokens import Tokens
from .. import text
from ..colours import Scale
from ..panels import Bars, Diagram, Heading, Line, Panel, Point, SelectionLink, Strip
from .common import Layout, excerpt, quoted

_NODES, _DRAWN, _AT_FIRST = 40, 200, 30  # The nodes and edges that a figure holds, and first shows.
_LEADING = 12  # The nodes whose strongest edges are drawn first.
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


def _leading_edges(result: Graph) -> list[tuple[int, int, float]]:
    """Return the sender, receiver and flow of the edges to draw, the most important first.

    A flow is the share of the paths into the objective that take the edge. Each leading node's
    strongest input and output come first, so that the figure shows whole paths.
    """
    influence, sizes = result._influence(), result._matrix.abs()
    tokens = [k for k, kind in enumerate(result._kinds) if kind == "token"]
    receivers = [*result._ranked()[:_NODES], len(sizes) - 1]
    senders = [*receivers, *sorted(tokens, key=lambda k: -influence[k])[:_NODES]]
    shares = sizes / sizes.sum(1, keepdim=True).clamp_min(1e-30)
    flows = (shares * influence[: len(sizes), None]).fill_diagonal_(0)[receivers][:, senders]
    pairs = []
    for k in range(min(_LEADING, len(receivers) - 1)):
        pairs += [(int(flows[:, k].argmax()), k), (k, int(flows[k].argmax()))]
    order = flows.flatten().argsort(descending=True)[:_DRAWN]
    pairs += [divmod(index, len(senders)) for index in order.tolist()]
    return [
        (senders[column], receivers[row], float(flows[row, column]))
        for row, column in dict.fromkeys(pairs)
        if flows[row, column] > 0
    ]


def _graph(result: Graph) -> list[Panel]:
    """Lay out the edges that carry most to the objective: positions across, and layers up."""
    rows, edges = result._rows, _leading_edges(result)
    objective = result.names.index("objective")
    drawn = {objective: rows[objective]} | {k: rows[k] for edge in edges for k in edge[:2]}
    columns = sorted({row.position for row in drawn.values()})
    points, lines = _points(drawn, columns), []
    # Names would cover each other, so each layer and position shows only its first node's.
    first_at = {(row.layer, row.position): k for k, row in reversed(drawn.items())}
    names = {k: text.visible(rows[k].name) for k in first_at.values() if rows[k].kind != "token"}
    largest = max((flow for *_, flow in edges), default=1.0)
    for sender, receiver, flow in edges:
        score = float(result._matrix[receiver, sender])
        weight = copysign((flow / largest) ** 0.5, score)
        label = f"{_described(rows[sender])} \u2192 {text.visible(rows[receiver].name)}"
        kind = "same position" if rows[sender].position == rows[receiver].position else "attention"
        ends = sorted((sender, receiver), key=lambda k: k not in names)
        named = tuple(names[k] for k in ends if k in names)
        lines.append(Line(tuple(points[k] for k in ends), kind, weight, label, score, named))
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
    inputs = Bars(
        "Inputs",
        labels,
        matrix[-1, senders],
        note="The objective's, until a node is selected.",
        is_ranked=True,
    )
    labels = [_described(row) for row in rows[: len(matrix)]]
    note = f"Those of {text.visible(rows[chosen[0]].name)}, until a node is selected."
    outputs = Bars("Outputs", labels, matrix[:, chosen[0]], note=note, is_ranked=True)
    links = [
        SelectionLink(nodes, inputs, matrix[chosen][:, senders], "The edges into {}"),
        SelectionLink(nodes, outputs, matrix[:, chosen].T, "The edges out of {}"),
    ]
    return [*_graph(result), *_nodes(result), nodes, inputs, outputs], links


LAYOUT = Layout(_heading, {"graph": _graph, "nodes": _nodes, "objective": _objective}, _page)
