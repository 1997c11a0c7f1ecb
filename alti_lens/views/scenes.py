"""A picture as the plain data that `script/` draws. It offers only what it holds exactly."""

import base64
import math
from dataclasses import asdict
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from . import colours, svg, text
from .panels import (
    Bars,
    Diagram,
    FigureSpec,
    Heatmap,
    Multiples,
    Panel,
    Scatter,
    SelectionLink,
    Strip,
)

Scene = dict[str, Any]
ROOM = 2_150_000  # Bytes for the matrices of one page. As text they take a third more.
_MOST_CELLS = 6000


def can_draw(panel: Panel) -> bool:
    """Tell whether the script draws a panel. A large matrix is left to the still picture."""
    is_large = isinstance(panel, Heatmap) and panel.values.numel() > _MOST_CELLS
    return not (is_large or isinstance(panel, Multiples))


def of_picture(picture: FigureSpec, room: int = ROOM) -> Scene:
    """Describe a picture, with as many of its links as fit in `room` bytes."""
    index = {id(panel): k for k, panel in enumerate(picture.panels)}
    matrices, links, is_cut = _PackedMatrices(room), [], False
    for link in picture.links:
        if id(link.source) in index and id(link.target) in index:
            described = _link(link, index, matrices)
            links += [described] if described else []
            is_cut |= not described or (link.layers is not None and not described["layers"])
    heading = {} if picture.heading is None else asdict(picture.heading)
    return {
        "kind": "picture",
        "heading": {name: text.visible(words) for name, words in heading.items()},
        "panels": [*map(_panel, picture.panels)],
        "matrices": matrices.packed,
        "links": links,
        "caption": picture.caption,
        "cut": is_cut,
    }


def _link(link: SelectionLink, index: dict[int, int], matrices: "_PackedMatrices") -> Scene | None:
    if (whole := matrices.add([link.matrix])) is None:
        return None
    return {
        "source": index[id(link.source)],
        "target": index[id(link.target)],
        "rest": index.get(id(link.rest), -1),
        "matrix": whole[0],
        "layers": [] if link.layers is None else matrices.add(list(link.layers)) or [],
        "says": link.says,
        "averages": link.averages,
        "sink": link.has_sink,
    }


class _PackedMatrices:
    """Packs matrices for as long as they fit. One that is the transpose of another is free."""

    def __init__(self, room: int) -> None:
        self.room, self.packed = room, list[Scene]()
        self._whole: list[Tensor] = []

    def add(self, matrices: list[Float[Tensor, "row column"]]) -> list[tuple[int, bool]] | None:
        """Give each one's place and whether to transpose it, or None unless all fit."""
        for k, known in enumerate(self._whole):
            if len(matrices) == 1 and known.T.is_set_to(matrices[0]):
                return [(k, True)]
        first = matrices[0]
        is_lower = first.shape[0] == first.shape[1] and not any(u.triu(1).any() for u in matrices)
        kept = torch.ones_like(first, dtype=torch.bool)
        count = int((kept := kept.tril() if is_lower else kept).sum()) * len(matrices)
        # Half precision has more digits than a page shows, unless terms cancel or errors multiply.
        is_half = 4 * count > self.room and len(matrices) == 1 and not (first < 0).any()
        if (size := count * (2 if is_half else 4)) > self.room:
            return None
        self.room -= size
        for u in matrices:
            data = u[kept].numpy().astype("<f2" if is_half else "<f4").tobytes()
            layout = {"rows": len(u), "columns": u.shape[1], "lower": is_lower, "half": is_half}
            self.packed.append(layout | {"data": base64.b64encode(data).decode()})
        self._whole += matrices
        return [(k, False) for k in range(len(self.packed) - len(matrices), len(self.packed))]


def _numbers(values: Tensor) -> list[float | None]:
    return [None if math.isnan(u) else float(f"{u:.7g}") for u in values.flatten().tolist()]


def _panel(panel: Panel) -> Scene:
    common = {"title": panel.title, "note": getattr(panel, "note", "")}
    if isinstance(panel, Diagram):
        return common | _diagram(panel)
    common["values"] = _numbers(panel.values)
    if isinstance(panel, Scatter):
        return common | {"kind": "scatter", "labels": panel.labels, "methods": panel.methods}
    if isinstance(panel, Bars):
        return common | {"kind": "bars", "labels": panel.labels, "ranked": panel.is_ranked}
    common["signed"] = panel.scale.low < 0
    if isinstance(panel, Strip):
        return common | _strip(panel)
    assert isinstance(panel, Heatmap)
    names = (panel.cell_name.format(row=a, column=b) for a in panel.rows for b in panel.columns)
    return common | {
        "kind": "map",
        "rows": panel.rows,
        "columns": panel.columns,
        "labels": list(names),
        "axes": panel.axes,
        "numbers": panel.numbers,
        "picture": (image := panel.background) and svg.photograph(image),
        "aspect": image and image.width / image.height,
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
        "direction": "rtl" if text.is_right_to_left(tokens) else "ltr",
        "mean": strip.is_rate,
    }


def _diagram(diagram: Diagram) -> Scene:
    marks = {k: (*point, name) for k, point, name in diagram.marks()}
    lines = [asdict(line) | {"mark": marks.get(k)} for k, line in enumerate(diagram.lines)]
    return {
        "kind": "diagram",
        "lines": lines,
        "colours": {kind: colours.of_kind(kind) for kind in diagram.kinds},
        "across": diagram.across,
        "up": diagram.up,
        "axes": diagram.axes,
        "shown": diagram.shown,
    }
