"""Turn a figure into a scene, which is the JSON data that the scripts in `script/` draw.

A matrix that does not fit on the page is left out with its interaction, and never shrunk.
"""

import base64
import math
from dataclasses import asdict

import torch
from jaxtyping import Float
from torch import Tensor

from . import colours, graphviz, svg, text
from .network import Network, NodeDetails
from .panels import (
    Bars,
    Diagram,
    FigureSpec,
    Heading,
    Heatmap,
    Multiples,
    Panel,
    Scatter,
    SelectionLink,
    Strip,
    thickness,
)

Scene = dict[str, object]  # JSON, whose fields are described in the scripts' type comments.
ROOM = 2_150_000  # Bytes for the matrices of one page. As text they take a third more.
_MOST_CELLS = 6000
# With fewer bytes, as in a long batch, a network is laid out at one size only.
_ROOM_FOR_SIZES = ROOM // 4


def can_draw(panel: Panel) -> bool:
    """Tell whether the script draws a panel. Large matrices and multiples are only static."""
    is_large = isinstance(panel, Heatmap) and panel.values.numel() > _MOST_CELLS
    return not (is_large or isinstance(panel, Multiples))


def of_figure(spec: FigureSpec, room: int = ROOM) -> Scene:
    """Return a figure's scene, with as many of its links as fit in `room` bytes."""
    index = {id(panel): k for k, panel in enumerate(spec.panels)}
    matrices = _PackedMatrices(room)
    links = []
    is_cut = False
    for link in spec.links:
        if id(link.source) not in index or id(link.target) not in index:
            continue
        described = _link(link, index, matrices)
        if described is None:
            is_cut = True
            continue
        links.append(described)
        if link.layers is not None and not described["layers"]:
            is_cut = True
    return {
        "kind": "picture",
        "heading": of_heading(spec.heading) if spec.heading else {},
        "panels": [_panel(panel, room) for panel in spec.panels],
        "matrices": matrices.packed,
        "links": links,
        "caption": spec.caption,
        "cut": is_cut,
    }


def of_heading(heading: Heading) -> Scene:
    fields = asdict(heading)
    given = {name: text.visible(words) for name, words in fields.pop("given").items()}
    return {name: text.visible(words) for name, words in fields.items()} | {"given": given}


def _link(link: SelectionLink, index: dict[int, int], matrices: "_PackedMatrices") -> Scene | None:
    """Return a link's data, or None if its matrix does not fit."""
    references = matrices.add([link.matrix])
    if references is None:
        return None
    layers = None
    if link.layers is not None:
        layers = matrices.add(list(link.layers))
    return {
        "source": index[id(link.source)],
        "target": index[id(link.target)],
        "matrix": references[0],
        "layers": layers or [],
        "says": link.says,
        "averages": link.averages,
        "sums": link.has_total,
        "others": [(text.visible(name), _numbers(part)) for name, part in link.others.items()],
        "sink": link.has_sink,
        "remainder": link.remainder,
    }


class _PackedMatrices:
    """Encodes matrices until `room` bytes are used. The transpose of an earlier matrix is free."""

    def __init__(self, room: int) -> None:
        self.room, self.packed = room, list[Scene]()
        self._originals: list[Tensor] = []

    def add(self, matrices: list[Float[Tensor, "row column"]]) -> list[tuple[int, bool]] | None:
        """Return each matrix's index and whether to transpose it, or None unless all fit."""
        for k, known in enumerate(self._originals):
            if len(matrices) == 1 and known.T.is_set_to(matrices[0]):
                return [(k, True)]
        first = matrices[0]
        is_lower = first.shape[0] == first.shape[1] and not any(
            matrix.triu(1).any() for matrix in matrices
        )
        kept = torch.ones_like(first, dtype=torch.bool)
        if is_lower:
            kept = kept.tril()
        count = int(kept.sum()) * len(matrices)
        # Half precision has more digits than a page shows, unless terms cancel or errors multiply.
        is_half = 4 * count > self.room and len(matrices) == 1 and not (first < 0).any()
        value_bytes = 2 if is_half else 4
        size = count * value_bytes
        if size > self.room:
            return None
        self.room -= size
        for matrix in matrices:
            data = matrix[kept].numpy().astype(f"<f{value_bytes}").tobytes()
            layout = {
                "rows": len(matrix),
                "columns": matrix.shape[1],
                "lower": is_lower,
                "half": is_half,
            }
            self.packed.append(layout | {"data": base64.b64encode(data).decode()})
        self._originals += matrices
        return [(k, False) for k in range(len(self.packed) - len(matrices), len(self.packed))]


def _numbers(values: Tensor) -> list[float | None]:
    """Return values for JSON, with seven digits, and with None for NaN."""
    return [
        None if math.isnan(value) else float(f"{value:.7g}") for value in values.flatten().tolist()
    ]


def _panel(panel: Panel, room: int) -> Scene:
    common: Scene = {"title": panel.title, "note": getattr(panel, "note", "")}
    if isinstance(panel, Diagram):
        return common | _diagram(panel)
    if isinstance(panel, Network):
        return common | _network(panel, room)
    common["values"] = _numbers(panel.values)
    if isinstance(panel, Scatter):
        common |= {"labels": panel.labels, "methods": panel.methods, "outliers": panel.outliers}
        return common | {"kind": "scatter"}
    assert not isinstance(panel, Multiples)
    common["sums"] = panel.has_total
    others = {} if isinstance(panel, Heatmap) else panel.others
    common["others"] = [(text.visible(name), part) for name, part in others.items()]
    if isinstance(panel, Bars):
        return common | {"kind": "bars", "labels": panel.labels, "ranked": panel.is_ranked}
    common["signed"] = panel.scale.low < 0
    if isinstance(panel, Strip):
        return common | _strip(panel)
    names = (panel.cell_name.format(row=a, column=b) for a in panel.rows for b in panel.columns)
    address, aspect = None, None
    if panel.background:
        address = svg.preview_url(panel.background)
        aspect = panel.background.width / panel.background.height
    return common | {
        "kind": "map",
        "rows": panel.rows,
        "columns": panel.columns,
        "labels": list(names),
        "axes": panel.axes,
        "numbers": panel.numbers,
        "listed": panel.is_listed and not panel.numbers,
        "picture": address,
        "aspect": aspect,
    }


def _strip(strip: Strip) -> Scene:
    tokens = strip.tokens
    return {
        "kind": "text",
        "pieces": text.running(tokens),
        "words": [k for k, word in enumerate(tokens.words()) for _ in word],
        "breaks": [k for k, piece in enumerate(tokens.pieces) if piece.endswith("\n")],
        "special": [k for k, special in enumerate(tokens.special) if special],
        "sinks": tokens.sinks,
        "starts": strip.starts,
        "direction": text.direction(tokens),
        "mean": strip.is_rate,
    }


def _diagram(diagram: Diagram) -> Scene:
    return {
        "kind": "diagram",
        "lines": [*map(asdict, diagram.lines)],
        "colours": {kind: colours.of_kind(kind) for kind in diagram.kinds},
        "across": diagram.across,
        "up": diagram.up,
        "axes": diagram.axes,
    }


def _network(network: Network, room: int) -> Scene:
    """Return a network with its layout at each size that the slider offers."""
    first = min(network.shown, len(network.arrows))
    sizes = network.sizes if room >= _ROOM_FOR_SIZES else [first]
    largest = network.with_edges(sizes[-1])
    nodes, arrows = largest.drawn_nodes(), network.arrows[: sizes[-1]]
    index = {node.name: k for k, node in enumerate(nodes)}
    return {
        "kind": "network",
        "nodes": [
            {
                "lines": [*map(text.visible, node.lines)],
                "shade": round(node.shade, 3),
                "group": node.is_group,
            }
            | _details(network.describe(node), index)
            for node in nodes
        ],
        "arrows": [
            {
                "ends": (index[arrow.sender], index[arrow.receiver]),
                "kind": arrow.kind,
                "width": round(thickness(arrow.weight), 1),
                "dashed": arrow.weight < 0,
                "label": text.visible(arrow.label),
                "value": arrow.value,
            }
            for arrow in arrows
        ],
        "colours": {arrow.kind: colours.of_kind(arrow.kind) for arrow in arrows},
        "layouts": [_placement(network.with_edges(size), index) for size in sizes],
        "first": sizes.index(first),
    }


def _details(details: NodeDetails, index: dict[str, int]) -> Scene:
    breakdowns = [
        {
            "title": breakdown.title,
            "parts": [
                (text.visible(label), float(f"{value:.7g}"), index.get(node, -1))
                for label, value, node in breakdown.parts
            ],
            "count": breakdown.count,
            "total": breakdown.total,
        }
        for breakdown in details.breakdowns
    ]
    facts = {name: text.visible(words) for name, words in details.facts.items()}
    return {"name": text.visible(details.title), "facts": facts, "breakdowns": breakdowns}


def _placement(network: Network, index: dict[str, int]) -> Scene:
    placed = graphviz.place(network)
    return {
        "size": (placed.width, placed.height),
        "cut": network.cuts.get(network.shown, ""),
        "boxes": [(index[node.name], box) for node, box in placed.boxes],
        "curves": [(svg.path(one.points, "C"), svg.path(one.head, "L")) for one in placed.curves],
        "streams": [svg.path(stream, "C") for stream in placed.streams],
        "frames": placed.frames,
        "texts": placed.texts,
    }
