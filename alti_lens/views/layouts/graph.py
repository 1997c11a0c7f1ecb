"""What a result of `al.graph` shows."""

from collections.abc import Sequence
from functools import partial
from math import copysign, isnan

from ...results.graph import UNITS, Graph, NodeRow
from .. import text
from ..network import MOST_EDGES, Arrow, Breakdown, Network, Node, NodeDetails, Part
from ..panels import Bars, Heading, Panel
from .common import Layout, Page, excerpt, named_inputs, quoted

_NODES = 40  # The most neurons and features in a figure, and the most tokens.
_LEADING = 10  # The nodes whose strongest edges are drawn first.
_INTO_OBJECTIVE = 3  # The strongest edges into the objective, which come before all others.
_AT_FIRST = 20  # Its nodes are wide, and with more edges it would not fit a screen.
_MEMBERS = 4  # The most members that a group's box lists.
_ROUNDING = 1e-5  # An edge below this fraction of the largest is rounding error.
_UNIT = "for an edge, its receiver's activation"
_EXPLANATION = (
    "L10N1085@6 is neuron 1085 of layer 10's MLP at position 6. An F marks a dictionary's feature, "
    "and L10N*@6 is the rest of that layer and position. An edge is the part of its receiver's "
    "activation that its sender gives it. A node's effect is measured: it is what the objective "
    "loses when that node alone is zero."
)


def _heading(result: Graph) -> Heading:
    subject = quoted(result.answer or "the objective")
    if result.incorrect is not None:
        subject += f" over {quoted(result.incorrect)}"
    verb = "differs by" if result._is_difference else "is"
    answer = (
        f"The {result._explains.objective} {verb} {result.objective:z.2f}. Of that, the graph's "
        f"nodes write {result.explained:z.2f} directly, "
        f"the tokens {result._into_objective('token'):z.2f}, and the rest {result.rest:z.2f}."
    )
    is_contrast = result.incorrect is not None and not (result.at or result.metric == "function")
    if is_contrast and result.objective < 0 and not result._is_difference:
        answer = f"The model prefers {quoted(result.incorrect or '')}. {answer}"
    if not result.removed.isnan():
        # A group has no effect of its own, so the count would miss its measured members.
        measured = "all" if result._groups else f"the {len(result._measured)}"
        answer += f" Zeroing {measured} measured nodes together removes {result.removed:z.2f}."
    explanation = f"The objective is {result._explains}. {_EXPLANATION}"
    if result._is_difference:
        explanation += " Here each number is one graph's minus another's."
    given = named_inputs(excerpt(result), result.answer, result.incorrect)
    return Heading(f"Which nodes lead to {subject}?", answer, _UNIT, explanation, given)


def _leading_edges(result: Graph) -> list[tuple[int, int, float]]:
    """Return the sender, receiver and flow of the edges to draw, the most important first.

    A flow is the share of the paths into the objective that take the edge. Each leading node's
    strongest input and output come early, so that the figure shows whole paths.
    """
    influence, sizes = result._influence(), result._matrix.abs()
    sizes = sizes.where(sizes > _ROUNDING * sizes.max(), 0)
    tokens = [k for k, kind in enumerate(result._kinds) if kind == "token"]
    if result.info.bos:  # It is the same in every prompt, so its edges are like biases.
        tokens = [k for k in tokens if result._positions[k]]
    leading = list(dict.fromkeys([*result._groups, *result._ranked()]))
    receivers = [*leading[:_NODES], len(sizes) - 1]
    senders = [*receivers, *sorted(tokens, key=lambda k: -influence[k])[:_NODES]]
    shares = sizes / sizes.sum(1, keepdim=True).clamp_min(1e-30)
    flows = (shares * influence[: len(sizes), None]).fill_diagonal_(0)[receivers][:, senders]
    into_objective = flows[-1].argsort(descending=True)[:_INTO_OBJECTIVE].tolist()
    pairs = [(len(receivers) - 1, column) for column in into_objective]
    for k in range(min(_LEADING, len(receivers) - 1)):
        pairs += [(int(flows[:, k].argmax()), k), (k, int(flows[k].argmax()))]
    order = flows.flatten().argsort(descending=True)[:MOST_EDGES]
    pairs += [divmod(index, len(senders)) for index in order.tolist()]
    return [
        (senders[column], receivers[row], float(flows[row, column]))
        for row, column in dict.fromkeys(pairs)
        if flows[row, column] > 0
    ]


def _node(
    row: NodeRow, words: list[str], answers: list[str], largest_effect: float, is_group: bool
) -> Node:
    """Return a node with a few words under its name: its token, its effect or its members."""
    name = text.clipped(row.name, 30)
    if row.kind == "token":
        lines = [words[row.position], str(row.position)]
    elif row.kind == "objective":
        lines = [name, *answers]
    elif is_group and row.unit < 0:
        members = row.label.split(", ")
        lines = [name, *(text.clipped(member, 30) for member in members[:_MEMBERS])]
        if len(members) > _MEMBERS:
            lines.append(f"and {len(members) - _MEMBERS} more")
    else:
        lines = [name, "" if isnan(row.effect) else f"effect {row.effect:.2f}"]
    shade = 0.0 if isnan(row.effect) else row.effect / largest_effect
    layer = -1 if row.kind == "token" else row.layer
    shown = tuple(filter(None, lines))
    return Node(row.name, shown, shade, is_group=is_group, layer=layer, position=row.position)


def _graph(result: Graph) -> list[Panel]:
    """Return the edges that carry most to the objective as a network, with a column by position."""
    rows, edges = result._rows, _leading_edges(result)[:MOST_EDGES]
    largest, arrows = max((flow for *_, flow in edges), default=1.0), []
    for sender, receiver, flow in edges:
        score = float(result._matrix[receiver, sender])
        ends = rows[sender].name, rows[receiver].name
        kind, weight = "positive" if score > 0 else "negative", (flow / largest) ** 0.5
        arrows.append(Arrow(*ends, kind, copysign(weight, score), " \u2192 ".join(ends), score))
    words = text.labels(result._tokens, 14)
    largest_effect = float(result.effects.nan_to_num(0).abs().max()) or 1.0
    groups, answers = result._groups, [text.clipped(result.answer or "", 20)]
    if result.incorrect is not None:
        answers.append(f"over {text.clipped(result.incorrect, 20)}")
    nodes = {
        row.name: _node(row, words, answers, largest_effect, k in groups)
        for k, row in enumerate(rows)
        if row.kind != "rest"
    }
    tokens = {row.position: nodes[row.name] for row in rows if row.kind == "token"}
    note = (
        "Positions go across, and layers up. A thicker edge carries more of the paths into the "
        "objective. A redder node has a larger measured effect, and a blue one a negative effect. "
        "The rest nodes and a BOS token are not drawn."
    )
    describe = partial(_details, result, {row.name: row for row in rows}, words)
    return [
        Network("Graph", nodes, arrows, note, describe, _AT_FIRST, tokens, always=("objective",))
    ]


def _details(result: Graph, rows: dict[str, NodeRow], words: list[str], node: Node) -> NodeDetails:
    row, facts, breakdowns = rows[node.name], {}, []

    def breakdown(title: str, names: Sequence[str], scores: Sequence[float]) -> Breakdown:
        parts = []
        for name, score in zip(names[: Breakdown.LISTED], scores, strict=False):
            label = name
            if rows[name].kind == "token":
                label += f" {quoted(words[rows[name].position])}"
            parts.append(Part(label, score, name))
        return Breakdown(title, parts, len(names), sum(scores))

    if row.kind == "token":
        facts["Token"] = words[row.position]
    else:
        facts["Activation"] = f"{row.activation:.3f}"
        edges = result.upstream(row.name)
        breakdowns.append(breakdown("Inputs", edges.sender.tolist(), edges.score.tolist()))
    if row.kind in UNITS:
        facts["Measured effect"] = "not measured" if isnan(row.effect) else f"{row.effect:.3f}"
        facts["Estimated score"] = f"{row.score:.3f}"
        facts["Label"] = row.label or "none"
    if row.kind != "objective":
        edges = result.downstream(row.name)
        breakdowns.append(breakdown("Outputs", edges.receiver.tolist(), edges.score.tolist()))
    return NodeDetails(row.name, facts, breakdowns)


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
    labels = [text.clipped(f"{rows[k].name} {rows[k].label}", 90) for k in shown]
    return [Bars(title, labels, values[shown])]


def _objective(result: Graph) -> list[Panel]:
    return [Bars.largest("Edges into the objective", result.names, result._matrix[-1], 20)]


def _page(result: Graph) -> Page:
    return [*_graph(result), *_nodes(result)], []


LAYOUT = Layout(_heading, {"graph": _graph, "nodes": _nodes, "objective": _objective}, _page)
