"""Let Graphviz lay out a network, and read where it put the nodes and the edges."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy
from einops import rearrange
from jaxtyping import Float

from . import dot, text
from .network import Arrow, Network, Node
from .panels import Point, thickness

_MARGIN = 10  # Pixels around the drawing.
_CLEARANCE = 1.5  # The pixels that an edge keeps from a node that it does not join.
_T = numpy.linspace(0, 1, 100)
# The weights of a cubic Bézier segment's four points, at each of those steps along it.
_BERNSTEIN = numpy.stack([math.comb(3, k) * _T**k * (1 - _T) ** (3 - k) for k in range(4)], 1)


Description = dict[str, Any]  # Graphviz's JSON for a graph, a node or an edge.
Rectangle = tuple[float, float, float, float]  # Left, top, width and height.


@dataclass(frozen=True)
class Curve:
    """A drawn edge."""

    arrow: Arrow
    points: list[Point]  # A start, and three more for each cubic Bézier segment.
    head: list[Point]  # The corners of the arrowhead.


@dataclass(frozen=True)
class Placement:
    """A network after its layout, in pixels from the top left."""

    width: float
    height: float
    boxes: list[tuple[Node, Rectangle]]
    curves: list[Curve]
    streams: list[list[Point]]  # Bézier curves too.
    frames: list[Rectangle]  # Around each group, or behind every other column.
    texts: list[tuple[Point, str]]  # The centres of the groups' titles and the arrows' marks.

    @property
    def kinds(self) -> list[str]:
        return sorted({curve.arrow.kind for curve in self.curves})

    @property
    def has_unexplained_dashes(self) -> bool:
        """Whether a legend of the kinds alone would not say that a dashed edge is negative."""
        return "negative" not in self.kinds and any(c.arrow.weight < 0 for c in self.curves)

    def node_texts(self) -> Iterator[tuple[Point, str]]:
        """Yield the centre and the words of each line of text on a node."""
        for node, (left, top, width, height) in self.boxes:
            for k, line in enumerate(node.lines):
                offset = dot.LINE_HEIGHT * (k - (len(node.lines) - 1) / 2)
                yield (left + width / 2, top + height / 2 + offset), text.visible(line)


@functools.lru_cache(maxsize=32)  # A page and its still figure share a layout.
def _run(source: str, program: str) -> Description:
    import pygraphviz

    return json.loads(pygraphviz.AGraph(string=source).draw(format="json0", prog=program))


def _lay_out(graph: dot.Dot) -> tuple[Description, dict[str, Description]]:
    """Return Graphviz's description of a graph, and of each thing in it by id.

    `dot` places the nodes and draws most edges. The others go to Graphviz's router, which leads
    them around the nodes: those for which `dot` would pull nodes out of their columns, and those
    that it has drawn through a node, as happens in a crowded row.
    """
    by_name = graph.network.nodes
    between_columns = [
        id
        for id, arrow in graph.arrows.items()
        if by_name[arrow.sender].position != by_name[arrow.receiver].position
    ]
    for left_out in (between_columns, list(graph.edges)):
        layout = _run(graph.source(left_out), "dot")
        by_id = {item.get("id"): item for item in (*layout["objects"], *layout.get("edges", ()))}
        from_left = sorted(graph.nodes, key=lambda id: _numbers(by_id[id]["pos"]))
        if all(graph.nodes[a].position <= graph.nodes[b].position for a, b in pairwise(from_left)):
            break
    nodes = [by_id[id] for id in graph.nodes]
    corners = numpy.array([_corners(node) for node in nodes])
    # An edge names its ends by their indices among the objects.
    index_of = {item.get("id"): k for k, item in enumerate(layout["objects"])}
    indices = [index_of[id] for id in graph.nodes]
    to_route = [id for id in graph.edges if _is_blocked(by_id.get(id, {}), indices, corners)]
    if to_route:
        places = {node["id"]: node["pos"] for node in nodes}
        routed = _run(graph.for_router(places, to_route), "nop2")
        by_id |= {edge["id"]: edge for edge in routed["edges"]}
    return layout, by_id


def _numbers(words: str) -> list[float]:
    return [float(number) for number in words.split(",")]


def _corners(item: Description) -> list[float]:
    """Return the left, bottom, right and top of a graph, a cluster or a node. Up is positive."""
    if "bb" in item:
        return _numbers(item["bb"])
    x, y = _numbers(item["pos"])
    across, up = (dot.INCH * float(item[side]) / 2 for side in ("width", "height"))
    return [x - across, y - up, x + across, y + up]


def _sampled(edge: Description) -> Float[numpy.ndarray, "point 2"]:
    """Return many points along an edge's curve."""
    points = numpy.array([_numbers(p) for p in edge["pos"].split() if p[0] not in "es"])
    segments = numpy.stack([points[k : k + 4] for k in range(0, len(points) - 1, 3)])
    return rearrange(_BERNSTEIN @ segments, "segment t xy -> (segment t) xy")


def _is_blocked(
    edge: Description, indices: list[int], corners: Float[numpy.ndarray, "node 4"]
) -> bool:
    """Tell whether an edge has no curve yet, or one that touches a node that it does not join."""
    if "pos" not in edge:
        return True
    others = corners[[k not in (edge["tail"], edge["head"]) for k in indices]]
    curve = _sampled(edge)[:, None]
    is_within = (others[:, :2] - _CLEARANCE < curve) & (curve < others[:, 2:] + _CLEARANCE)
    return bool(is_within.all(-1).any())


def _place_titles(
    graph: dot.Dot,
    by_id: dict[str, Description],
    along_edges: list[Float[numpy.ndarray, "point 2"]],
) -> dict[str, list[float]]:
    """Return the corners of each group's title, at the first place that the fewest edges cross.

    `dot` draws edges through titles, and leading them around would tangle them. So a title moves
    along the top of its frame, or else stands just outside that frame.
    """
    titles: dict[str, list[float]] = {}
    for id, group in graph.groups.items():
        left, bottom, right, top = _corners(by_id[id])
        across, up = dot.title_width(group) / 2, dot.LINE_HEIGHT / 2
        y = _numbers(by_id[id]["lp"])[1]
        inside = numpy.linspace(left + across, right - across, 12)
        centres = [(x, y) for x in inside]
        for gap in (across, across + 10, across + 20):
            centres += product((left - gap, right + gap), numpy.linspace(y, bottom + up, 8))
        centres += product(inside, (top + up, bottom - up))
        corners = numpy.array([(x - across, y - up, x + across, y + up) for x, y in centres])
        low, high = corners[:, None, :2], corners[:, None, 2:]
        crossings = sum(((low < curve) & (curve < high)).all(-1).any(-1) for curve in along_edges)
        others = [_corners(by_id[other]) for other in (*graph.nodes, *graph.groups) if other != id]
        taken = numpy.array([*others, *titles.values()])
        is_taken = ((low < taken[:, 2:]) & (taken[:, :2] < high)).all(-1).any(-1)
        titles[id] = corners[numpy.where(is_taken, numpy.inf, crossings).argmin()].tolist()
    return titles


def to_dot(network: Network) -> str:
    """Return a network as the text of a .dot file. In columns, its nodes have fixed places."""
    graph = dot.Dot(network)
    if not network.tokens:
        return graph.source()
    _, by_id = _lay_out(dot.Dot(network, has_text=False))
    return graph.for_router({id: by_id[id]["pos"] for id in graph.nodes}, graph.edges)


def place(network: Network) -> Placement:
    """Lay out a network's shown edges with Graphviz."""
    graph = dot.Dot(network, has_text=False)
    layout, by_id = _lay_out(graph)
    along_edges = [_sampled(by_id[id]) for id in graph.edges]
    titles = _place_titles(graph, by_id, along_edges)
    # An edge or a title may lie outside of what `dot` has drawn.
    extent = [numpy.reshape([_corners(layout), *titles.values()], (-1, 2)), *along_edges]
    left, bottom = (numpy.vstack(extent).min(0).round() - _MARGIN).tolist()
    right, top = (numpy.vstack(extent).max(0).round() + _MARGIN).tolist()

    def point(words: str) -> Point:
        x, y = map(float, words.split(",")[-2:])
        return round(x - left, 1), round(top - y, 1)

    def rectangle(x0: float, y0: float, x1: float, y1: float) -> Rectangle:
        return round(x0 - left, 1), round(top - y1, 1), round(x1 - x0, 1), round(y1 - y0, 1)

    boxes = [(node, rectangle(*_corners(by_id[id]))) for id, node in graph.nodes.items()]
    curves, texts = [], []
    for id, arrow in graph.arrows.items():
        tip, *points = map(point, by_id[id]["pos"].split())  # The arrowhead's tip comes first.
        if by_id[id]["dir"] == "back":
            points.reverse()
        curves.append(Curve(arrow, points, _arrowhead(points[-1], tip, thickness(arrow.weight))))
        if arrow.mark:
            texts.append((point(by_id[id]["xlp"]), text.visible(arrow.mark)))
    stream_ids = (id for id in graph.edges if id not in graph.arrows)
    streams = [[*map(point, by_id[id]["pos"].split())] for id in stream_ids]

    frames = [rectangle(*_corners(by_id[id])) for id in graph.groups]
    for id, group in graph.groups.items():
        x, y, width, height = rectangle(*titles[id])
        texts.append(((round(x + width / 2, 1), round(y + height / 2, 1)), dot.title(group)))
    posts = [_numbers(item["pos"]) for item in layout["objects"] if item.get("class") == "post"]
    fences = sorted(x for x, y in posts if y == posts[0][1])
    frames += [rectangle(x0, bottom, x1, top) for x0, x1 in list(pairwise(fences))[::2]]
    return Placement(right - left, top - bottom, boxes, curves, streams, frames, texts)


def _arrowhead(base: Point, tip: Point, width: float) -> list[Point]:
    """Return a triangle that is wider than its edge."""
    (x, y), (dx, dy) = base, (tip[0] - base[0], tip[1] - base[1])
    scale = (2.4 + 0.6 * width) / (math.hypot(dx, dy) or 1)
    sides = [(round(x + sign * scale * dy, 1), round(y - sign * scale * dx, 1)) for sign in (1, -1)]
    return [tip, *sides]
