"""What a result of `al.routes` shows."""

from itertools import islice

import torch

from ...equations.routes import RouteEdge
from ...results.routes import RouteResult
from .. import text
from ..panels import Diagram, Heading, Line, Panel, SelectionLink, head_map, numbered
from .common import Layout, excerpt, quoted

_COLUMNS, _DRAWN = 40, 500  # The most tokens, and the most edges, in a figure.
_AT_FIRST = 40  # The edges that a figure shows until a reader asks for more.


def _heads_of(result: RouteResult, edge: RouteEdge) -> str:
    """Name the heads that carry most of an attention edge, with their parts."""
    (*_, src), (_, layer, dest) = edge.start, edge.end
    parts = result.attention[layer, :, dest, src].tolist()
    order = sorted(range(len(parts)), key=lambda head: -parts[head])[:3]
    leading = [h for h in order if h == order[0] or parts[h] > 0.15 * edge.weight]
    return ", ".join(f"L{layer}H{h} {parts[h] / edge.weight:.0%}" for h in leading)


def _leading_edges(result: RouteResult) -> list[RouteEdge]:
    """Return the attention edges between different positions, most important first.

    Edges from a decoder's sink come last, and before them edges of layer 0. Within those groups,
    edges into the prediction lead. Ties go by how much of the prediction flows through the edge.
    """
    reach, flows = torch.zeros_like(result.residual[0]), list[list[float]]()
    reach[result.pos] = 1
    from_top = zip(result.attention.sum(1).flip(0), result.residual.flip(0), strict=True)
    for attention, residual in from_top:
        flows.insert(0, reach.tolist())
        reach = reach @ attention + reach * residual
    moving = [e for e in result.edges() if e.kind == "attention" and e.start[2] != e.end[2]]
    has_sink = not result.info.paper and result.info.kind == "decoder"

    def rank(edge: RouteEdge) -> tuple[bool, bool, bool, float]:
        (*_, src), (_, layer, dest) = edge.start, edge.end
        flow = flows[layer][dest] * edge.weight
        return has_sink and src == 0, layer == 0, dest != result.pos, -flow

    return sorted(moving, key=rank)


def _heading(result: RouteResult) -> Heading:
    labels = text.labels(result._tokens)
    question = f"By which heads does information reach {quoted(labels[result.pos])}?"
    edges = [] if result._is_difference else _leading_edges(result)
    if result._is_difference:
        answer = "The map shows how each head's share there differs between the two."
    elif edges:
        head, source = _heads_of(result, edges[0]).split()[0], quoted(labels[edges[0].start[2]])
        answer = f"Most passes from {source} through {head}: {edges[0].weight:.2f} of its step."
    else:
        answer = f"No edge from another token has a share above {result.threshold:g}."
    return Heading(question, answer, excerpt(result), "share of a step")


def _graph(result: RouteResult) -> list[Panel]:
    """Lay out the leading edges: tokens across, and layers up."""
    if result._is_difference:
        return []
    ranked, labels = _leading_edges(result), text.numbered_labels(result._tokens)
    ends = dict.fromkeys([result.pos, *(node[2] for edge in ranked for node in edge[:2])])
    column = {position: k for k, position in enumerate(sorted(islice(ends, _COLUMNS)))}
    shown = [e for e in ranked if e.start[2] in column and e.end[2] in column][:_DRAWN]
    lines, heaviest = [], max((edge.weight for edge in shown), default=1.0)
    for edge in shown:
        (*_, src), (_, layer, dest), heads = edge.start, edge.end, _heads_of(result, edge)
        points = (column[src], layer - 0.5), (column[dest], layer + 0.5)
        label, mark = f"{labels[src]} \u2192 {labels[dest]}: {heads}", heads.split()[0]
        thickness = edge.weight / heaviest
        lines.append(Line(points, "attention", thickness, label, edge.weight, mark=mark))
    count = str(len(ranked))
    if len(shown) < len(ranked):
        count = f"{len(shown)} of the {count}"
    title = f"Routes: {count} edges between tokens with a share above {result.threshold:g}"
    across = -0.5, len(column) - 0.5, [(k, labels[at]) for at, k in column.items()]
    up = -0.7, len(result.mlp) - 0.3, [*enumerate(numbered(len(result.mlp)))]
    note = "Edges into the prediction come first. Each is named for its leading head."
    return [Diagram(title, lines, across, up, ("layer", "token"), min(len(lines), _AT_FIRST), note)]


def _heads(result: RouteResult) -> list[Panel]:
    if result._is_difference:
        shares = result.attention[:, :, result.pos].sum(-1)
        return [head_map("Each head's share at the prediction", shares, True)]
    note = "Each head's parts, summed over the graph's edges."
    return [head_map("Heads", result.heads, False, note)]


def _page(result: RouteResult) -> tuple[list[Panel], list[SelectionLink]]:
    if result._is_difference:
        return _heads(result), []
    # `heads` sums over all tokens, and so is led by layer 0, which mixes each with itself.
    others = torch.arange(len(result._tokens), device="cpu") != result.pos
    others[0] &= result.info.paper or result.info.kind != "decoder"
    carried = result.attention[:, :, result.pos, others].sum(-1)
    note = "Each head's share of its step at the prediction, from other tokens than the sink."
    return [*_graph(result), head_map("Heads at the prediction", carried, False, note)], []


LAYOUT = Layout(_heading, {"graph": _graph, "heads": _heads}, _page)
