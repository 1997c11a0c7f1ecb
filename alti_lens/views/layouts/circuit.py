"""What a result of `al.circuit` shows."""

import math
import re
from functools import partial

from ...errors import AltiError
from ...results.circuit import KL_DIVERGENCE, Circuit, Edge
from ...results.circuit_test import CircuitTest
from ...trace.graph import without_place
from .. import text
from ..colours import Scale
from ..network import MOST_EDGES, Arrow, Breakdown, Network, Node, NodeDetails, Part
from ..panels import Heading, Heatmap, Panel, head_map, numbered
from .common import Layout, named_inputs

_POSITION_TITLES = {
    **dict.fromkeys(("secants", "segmented-secants"), "Each position's part of the gap"),
    "activation-patching": "Causal trace: the effect of patching one position",
}
_SCORE_MEANINGS = {
    **dict.fromkeys(("secants", "segmented-secants"), "its part of the gap"),
    "activation-patching": "the measured effect of patching it alone",
}
_KINDS = {"q": "query", "k": "key", "v": "value", "": "MLP or logits"}


def _strongest(result: Circuit, count: int) -> list[Edge]:
    edges = result.top(count)
    if not edges:
        raise AltiError("No edge has a score in all of these circuits. Pass each the same edges=.")
    return edges


def _is_trace_alone(result: Circuit) -> bool:
    return result.by_position is not None and not result.top(1)


def _is_head(node: str) -> bool:
    return bool(re.fullmatch(r"L\d+H\d+", node))


def _node_of(end: str) -> str:
    """Return the node at one end of an edge.

    A head reads at one position and writes at another, so it is one node for all positions.
    """
    name = without_place(end)[0].partition(".")[0]
    return name if _is_head(name) or name == "logits" else end


def _node(result: Circuit, name: str) -> Node:
    sender, place = without_place(name)
    lines = [text.clipped(name, 30)]
    if sender == "embed" and place and place.isdigit() and not result._tokens.names:
        lines.append(text.labels(result._tokens, 14)[int(place)])
    group = ""
    if result._groups and sender != "logits":
        group = result._groups[result._graph.sender(sender)]
    return Node(name, tuple(lines), group=group)


def _graph(result: Circuit) -> list[Panel]:
    """Return the top edges as a network, strongest first."""
    if _is_trace_alone(result):
        return []
    edges, arrows = _strongest(result, MOST_EDGES), []
    largest = abs(edges[0].score) or 1
    for sender, receiver, score in edges:
        ends = _node_of(sender), _node_of(receiver)
        name, place = without_place(receiver)
        kind, label = _KINDS[name.partition(".")[2]], f"{sender} \u2192 {receiver}"
        # Any other node's name has the position already.
        mark = f"@{text.clipped(place, 20)}" if place and all(map(_is_head, ends)) else ""
        weight = math.copysign(math.sqrt(abs(score) / largest), score)
        arrows.append(Arrow(*ends, kind, weight, label, score, mark))
    names = dict.fromkeys(name for arrow in arrows for name in (arrow.sender, arrow.receiver))
    nodes = {name: _node(result, name) for name in names}
    note = (
        "An edge's colour is the input that it enters. A thicker edge has a larger score, and a "
        "dashed edge has a negative one."
    )
    return [Network("The strongest edges", nodes, arrows, note, partial(_details, result))]


def _details(result: Circuit, node: Node) -> NodeDetails:
    name, breakdowns = node.name, []
    if without_place(name)[0] != "embed":
        edges = result.upstream(name, Breakdown.LISTED)
        parts = [Part(f"{a} \u2192 {b}", score, _node_of(a)) for a, b, score in edges]
        breakdowns.append(Breakdown("Inputs", parts, *result._count_and_sum(result._into(name))))
    if name != "logits":
        edges = result.downstream(name, Breakdown.LISTED)
        parts = [Part(f"{a} \u2192 {b}", score, _node_of(b)) for a, b, score in edges]
        breakdowns.append(Breakdown("Outputs", parts, *result._count_and_sum(result._out_of(name))))
    return NodeDetails(name, {"Group": node.group} if node.group else {}, breakdowns)


def count_prompts(result: Circuit | CircuitTest) -> str:
    return "the prompt" if result.n_rows == 1 else f"{result.n_rows} prompts"


def first_row(result: Circuit | CircuitTest) -> dict[str, str]:
    """Return the first row's prompts and answers, for a heading."""
    inputs = result._prompt, result._answer, result._incorrect, result._corrupted
    return named_inputs(*inputs, is_first=result.n_rows != 1)


def _explanation(result: Circuit) -> str:
    gap = f"the {result.objective} on the clean prompts minus that on the corrupted ones"
    if result.ablate != "counterfactual":
        gap = f"the {result.objective} minus that with every edge ablated"
    meaning = _SCORE_MEANINGS.get(result.method, "a gradient's estimate of its part of the gap")
    score = f"An edge's score is {meaning}. The gap is {gap}."
    if result.method == "routes":
        score = "An edge's score is its share of its receiver's input, whatever the answer."
    elif result.objective == KL_DIVERGENCE:
        score += " So a helpful edge has a negative score."
    if result._is_difference:
        score = f"An edge's score is one circuit's minus another's. The gap is {gap}."
    names = (
        "L9H9 is head 9 of layer 9, and L9H9.q, .k and .v are its query, key and value. MLP0 is "
        "layer 0's MLP, and embed is the embedding."
    )
    if result.places:
        names += " After an @ stands the position or span."
    if result.at:
        names += f" The node logits stands for {result.at}."
    return f"{score} {names}"


def describe_gap(result: Circuit, rows: str) -> str:
    """Say what was done to the prompts, and which way it moved the objective."""
    cause = f"Corrupting {rows}"
    if result.ablate != "counterfactual":
        cause = f"On {rows}, {result.ablate} ablation of every edge"
    return f"{cause} {'lowers' if result.gap >= 0 else 'raises'} the {result.objective}"


def _heading(result: Circuit) -> Heading:
    rows = "the prompts" if result.info.derived else count_prompts(result)
    if result._is_difference:
        answer = f"The gaps differ by {result.gap:z.2f}."
    else:
        answer = f"{describe_gap(result, rows)} by {result.gap.abs():.2f}."
    if not _is_trace_alone(result):
        (best,) = _strongest(result, 1)
        answer += f" By {result.method}, the strongest edge is {best.sender} "
        answer += f"\u2192 {best.receiver}, with {best.score:.2f}."
    unit = "share of a receiver's input" if result.method == "routes" else result.objective
    question = f"Which edges carry the {result.objective}?"
    return Heading(question, answer, unit, _explanation(result), first_row(result))


def _heads(result: Circuit) -> list[Panel]:
    if result.heads.isnan().any():
        return []
    note = "The sum of the edges that leave it. Red is positive, and blue is negative."
    return [head_map("Each head's whole effect", result.heads, True, note)]


def _positions(result: Circuit) -> list[Panel]:
    if result.by_position is None:
        return []
    labels = numbered(len(result.by_position)), text.labels(result._tokens)
    title = _POSITION_TITLES.get(result.method, "A gradient's estimate for each position")
    title += ", in the residual stream before each layer"
    scale = Scale.of(result.by_position, True)
    return [
        Heatmap(
            title,
            result.by_position,
            *labels,
            scale,
            ("layer", "token"),
            cell_name="{column}, layer {row}",
        )
    ]


LAYOUT = Layout(_heading, {"graph": _graph, "heads": _heads, "positions": _positions})
