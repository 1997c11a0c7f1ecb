"""What a result of `al.routes` shows."""

import math
from functools import partial

from ...equations.routes import RouteEdge
from ...results.routes import RouteResult
from .. import text
from ..network import (
    EDGES_AT_FIRST,
    MOST_EDGES,
    SIZES,
    Arrow,
    Breakdown,
    Network,
    Node,
    NodeDetails,
    Part,
)
from ..panels import Heading, Panel, head_map
from .common import Layout, Page, excerpt, named_inputs, quoted

_EXPLANATION = (
    "A step is one layer's attention at one token. The shares of its heads and of the residual "
    "stream sum to 1, and do not depend on any answer. L9H9 is head 9 of layer 9."
)


def _heading(result: RouteResult) -> Heading:
    labels = [text.label_at(result._tokens, k) for k in range(len(result._tokens))]
    question = f"By which heads does information reach {quoted(labels[result.pos])}?"
    answer = "The map shows how each head's share there differs between the two."
    if not result._is_difference:
        answer = _finding(result, labels)
    return Heading(question, answer, "share of a step", _EXPLANATION, named_inputs(excerpt(result)))


def _finding(result: RouteResult, labels: list[str]) -> str:
    """Name the strongest edge into the prediction, and its leading head's own share."""
    others = "another token (the sink aside)" if result._has_sink else "another token"
    edges = [edge for edge, _ in result._between_tokens() if edge.end[2] == result.pos]
    if not edges:
        return f"No edge into it from {others} has a share above {result.threshold:g}."
    edge = max(edges, key=lambda edge: edge.weight)
    head, share = next(iter(result.heads_of(edge).items()))
    return (
        f"The strongest edge from {others} comes from {quoted(labels[edge.start[2]])}, in layer "
        f"{edge.end[1]}. Its share of that step is {edge.weight:.2f}, of which {head} carries "
        f"{share:.2f}."
    )


def _name(layer: int, position: int) -> str:
    """Return the name of the residual stream after a layer. Layer -1 is the embedding."""
    return f"L{layer}@{position}" if layer >= 0 else f"token@{position}"


def _arrow(result: RouteResult, edge: RouteEdge, labels: list[str], heaviest: float) -> Arrow:
    (*_, src), (_, layer, dest) = edge.start, edge.end
    head, share = next(iter(result.heads_of(edge).items()))
    label = f"{labels[src]} \u2192 {labels[dest]}, layer {layer} ({head}: {share:.2f})"
    mark = head if layer else ""  # Layer 0 has most of the edges, and no room for their names.
    ends = _name(layer - 1, src), _name(layer, dest)
    return Arrow(*ends, "attention", edge.weight / heaviest, label, edge.weight, mark)


def _cuts(result: RouteResult, thresholds: list[float]) -> dict[int, str]:
    """Return the numbers of edges that some thresholds leave, each with its threshold in words.

    `thresholds` are those at which the edges leave the graph, from the highest down.
    """
    cuts = {}
    for size in SIZES:
        cut = result.threshold
        if size < len(thresholds):
            cut = math.ceil(1000 * thresholds[size]) / 1000
        count = sum(threshold > cut for threshold in thresholds)
        if count:
            cuts[count] = f"shares above {cut:g}"
    return cuts


def _graph(result: RouteResult) -> list[Panel]:
    """Return the edges between tokens as a network. Those that a high threshold keeps are first."""
    if result._is_difference:
        return []
    ranked, labels = result._between_tokens(), text.numbered_labels(result._tokens)
    edges = [edge for edge, _ in ranked[:MOST_EDGES]]
    heaviest = max((edge.weight for edge in edges), default=1.0)
    arrows = [_arrow(result, edge, labels, heaviest) for edge in edges]

    top = len(result.mlp) - 1, result.pos
    receivers = {top, *(edge.end[1:] for edge in edges)}
    words = text.labels(result._tokens, 14)
    nodes, tokens = {}, {}
    for layer, at in receivers | {edge.start[1:] for edge in edges}:
        nodes[_name(layer, at)] = Node(_name(layer, at), (f"L{layer}",), layer=layer, position=at)
        tokens[at] = Node(_name(-1, at), (words[at], str(at)), layer=-1, position=at)
    nodes |= {token.name: token for token in tokens.values()}

    cuts = _cuts(result, [threshold for _, threshold in ranked])
    near_default = (count for count in cuts if count <= EDGES_AT_FIRST)
    note = (
        "A box is a token's residual stream after that layer. An edge is all of a layer's heads "
        "together, and above layer 0 it is named for the leading one. A thicker edge "
        "has a larger share."
    )
    if result._has_sink:
        note += " Edges from the sink, which is the first position, are not drawn."
    network = Network(
        "Routes between tokens",
        nodes,
        arrows,
        note,
        partial(_details, result, labels),
        shown=max(near_default, default=EDGES_AT_FIRST),
        tokens=tokens,
        has_streams=True,
        always=(_name(*top),),
        cuts=cuts,
    )
    return [network]


def _by_head(result: RouteResult, labels: list[str], node: Node, title: str) -> Breakdown:
    """Return the "Inputs" of a node's own attention step, or its "Outputs" to the next layer's."""
    at = node.position
    if title == "Inputs":
        step, other_layer, word = node.layer, node.layer - 1, "from"
        shares = result.attention[step, :, at]
    else:
        step, other_layer, word = node.layer + 1, node.layer + 1, "to"
        shares = result.attention[step, :, :, at]
    residual = float(result.residual[step, at])
    parts = [Part("The residual stream", residual, _name(other_layer, at))]
    count = int(shares.count_nonzero())
    largest = shares.flatten().topk(min(Breakdown.LISTED - 1, count))
    for index, share in zip(largest.indices.tolist(), largest.values.tolist(), strict=True):
        head, other = divmod(index, len(labels))
        label = f"L{step}H{head} {word} {labels[other]}"
        parts.append(Part(label, share, _name(other_layer, other)))
    return Breakdown(title, parts, count + 1, float(shares.sum()) + residual)


def _details(result: RouteResult, labels: list[str], node: Node) -> NodeDetails:
    title, facts, breakdowns = labels[node.position], {}, []
    if node.layer >= 0:
        title = f"Layer {node.layer} at {title}"
        facts["The MLP's share of its own step"] = f"{result.mlp[node.layer, node.position]:.3f}"
        breakdowns.append(_by_head(result, labels, node, "Inputs"))
    if node.layer + 1 < len(result.mlp):
        breakdowns.append(_by_head(result, labels, node, "Outputs"))
    return NodeDetails(title, facts, breakdowns)


def _heads(result: RouteResult) -> list[Panel]:
    if result._is_difference:
        shares = result.attention[:, :, result.pos].sum(-1)
        return [head_map("Each head's share at the prediction", shares, True)]
    note = "Each head's parts, summed over the graph's edges."
    return [head_map("Heads", result.heads, False, note)]


def _page(result: RouteResult) -> Page:
    if result._is_difference:
        return _heads(result), []
    # `heads` sums over all tokens, and so is led by layer 0, which mixes each with itself.
    carried = result._from_other_tokens
    note = "Each head's share of its step at the prediction, from other tokens than the sink."
    return [*_graph(result), head_map("Heads at the prediction", carried, False, note)], []


LAYOUT = Layout(_heading, {"graph": _graph, "heads": _heads}, _page)
