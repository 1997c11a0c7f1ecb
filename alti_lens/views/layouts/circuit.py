"""What a result of `al.circuit` shows."""

from ...errors import AltiError
from ...results.circuit import Circuit, Edge
from ...trace.graph import without_place
from .. import text
from ..colours import Scale
from ..panels import Diagram, Heading, Heatmap, Line, Panel, head_map, numbered
from .common import Layout

_DRAWN, _MOST_DRAWN = 40, 300  # Edges in a static figure, and at most on a page.
_POSITION_TITLES = {
    **dict.fromkeys(("secants", "segmented-secants"), "Each position's part of the gap"),
    "activation-patching": "Causal trace: the effect of patching one position",
}
_KINDS = {"q": "query", "k": "key", "v": "value", "": "MLP or logits"}


def _strongest(result: Circuit, count: int) -> list[Edge]:
    edges = result.top(count)
    if not edges:
        raise AltiError("No edge has a score in all of these circuits. Pass each the same edges=.")
    return edges


def _is_trace_alone(result: Circuit) -> bool:
    return result.by_position is not None and not result.top(1)


def _graph(result: Circuit) -> list[Panel]:
    """Lay out the top edges, strongest first: heads across, and layers up."""
    if _is_trace_alone(result):
        return []
    graph, edges = result._graph, _strongest(result, _MOST_DRAWN)

    def place(node: str) -> tuple[float, float]:
        if node == "embed":
            return graph.heads / 2, -1
        if node == "logits":
            return graph.heads / 2, graph.layers
        layer, head = divmod(graph.sender(node) - 1, graph.heads + 1)
        if head == graph.heads:  # The MLP has the last column, a little above its layer's heads.
            return head, layer + 0.4
        return head, float(layer)

    largest, lines = abs(edges[0].score) or 1, []
    for sender, receiver, score in edges:
        start, _ = without_place(sender)
        end, _, role = without_place(receiver)[0].partition(".")
        points, label = (place(start), place(end)), f"{sender} \u2192 {receiver}"
        lines.append(Line(points, _KINDS[role], score / largest, label, score, ends=(start, end)))
    across = -0.8, graph.heads + 0.8, [*enumerate([*numbered(graph.heads), "MLP"])]
    up = -1.5, graph.layers + 0.5, [*enumerate(numbered(graph.layers))]
    note = f"Each edge's part of the gap. A dashed one lowers the {result.objective}."
    shown = min(len(edges), _DRAWN)
    return [Diagram("The strongest edges", lines, across, up, ("layer", "head"), shown, note)]


def describe_gap(result: Circuit, rows: str) -> str:
    """Say what was done to the prompts, and which way it moved the objective."""
    cause = f"Corrupting {rows}"
    if result.ablate != "counterfactual":
        cause = f"On {rows}, {result.ablate} ablation of every edge"
    return f"{cause} {'lowers' if result.gap >= 0 else 'raises'} the {result.objective}"


def _heading(result: Circuit) -> Heading:
    rows = "the prompts" if result.info.derived else f"{result.n_rows} prompt(s)"
    if result._is_difference:
        answer = f"The gaps differ by {result.gap:.2f}."
    else:
        answer = f"{describe_gap(result, rows)} by {result.gap.abs():.2f}."
    if not _is_trace_alone(result):
        (best,) = _strongest(result, 1)
        answer += f" By {result.method}, the strongest edge is {best.sender} "
        answer += f"\u2192 {best.receiver}, with {best.score:.2f}."
    unit = "share of a receiver's input" if result.method == "routes" else result.objective
    return Heading(f"Which edges carry the {result.objective}?", answer, result._prompt, unit)


def _heads(result: Circuit) -> list[Panel]:
    if result.heads.isnan().any():
        return []
    return [head_map("Each head's whole effect", result.heads, True)]


def _positions(result: Circuit) -> list[Panel]:
    if result.by_position is None:
        return []
    labels = numbered(len(result.by_position)), text.labels(result._tokens)
    title = _POSITION_TITLES.get(result.method, "A gradient's estimate for each position")
    title += ", in the residual stream before each layer"
    scale = Scale.of(result.by_position, True)
    return [Heatmap(title, result.by_position, *labels, scale, ("layer", "token"))]


LAYOUT = Layout(_heading, {"graph": _graph, "heads": _heads, "positions": _positions})
