"""Draw the tokens of a picture on that picture, and not as a run of marks in the text."""

from dataclasses import replace
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from ..text import boxes
from ..text.tokens import Tokens
from .colours import Scale
from .panels import Heatmap, Panel, SelectionLink, Strip, numbered

_MOST_CELLS = 48  # Along one side.
# A new panel, and how much of each old cell goes into each of its cells.
Part = tuple[Panel, Float[Tensor, "old new"]]


def on_images(
    panels: list[Panel], links: list[SelectionLink]
) -> tuple[list[Panel], list[SelectionLink]]:
    """Replace each text that holds pictures by its words and a map of each, and link them alike."""
    parts = {
        id(one): _parts(one) for one in panels if isinstance(one, Strip) and any(one.tokens.boxes)
    }
    relinked = []
    for link in links:
        if not {id(link.source), id(link.target)} & parts.keys():
            relinked.append(link)
            continue
        source, matrix = link.source, link.matrix
        if id(source) in parts:  # Only its words can be selected, a whole picture as one of them.
            (source, into), *_ = parts[id(source)]
            matrix = (into / into.sum(0) if link.averages else into).T @ matrix
        if id(link.target) not in parts:
            relinked.append(replace(link, source=source, matrix=matrix))
            continue
        (words, into), *maps = parts[id(link.target)]
        relinked.append(
            replace(link, source=source, target=words, matrix=matrix @ into, layers=None)
        )
        relinked += [
            SelectionLink(source, one, matrix @ into, link.says, link.averages)
            for one, into in maps
        ]
    shown = [[new for new, _ in parts[id(one)]] if id(one) in parts else [one] for one in panels]
    return [panel for some in shown for panel in some], relinked


def _parts(strip: Strip) -> list[Part]:
    """Give a strip's text, in which each picture is one word, and then its pictures."""
    tokens = strip.tokens
    owner = [box and box.image for box in tokens.boxes]
    for image in range(len(tokens.images)):
        # The processor's marks between a picture's tiles go with it.
        own = [k for k, box in enumerate(tokens.boxes) if box and box.image == image]
        for k in range(min(own, default=0), max(own, default=0)):
            owner[k] = image
    runs = groupby(range(len(tokens)), lambda k: -1 - k if owner[k] is None else owner[k])
    groups = [list(run) for _, run in runs]
    names = {g[0]: f"[picture {owner[g[0]]}]" for g in groups if owner[g[0]] is not None}
    into = torch.block_diag(*(strip.values.new_ones(len(group), 1) for group in groups))
    values, words = strip.values @ into, tokens.merged(groups, names)
    is_signed = strip.scale.low < 0
    scale, starts = Scale.beside(values, is_signed, words.sinks), tuple(g[0] for g in groups)
    text = replace(strip, tokens=words, values=values, scale=scale, starts=starts)
    return [(text, into), *maps(tokens, strip.values, is_signed)]


def maps(tokens: Tokens, values: Float[Tensor, " src"], is_signed: bool) -> list[Part]:
    """Lay the tokens' values on each picture, in cells as small as its smallest tokens."""
    parts: list[Part] = []
    for index, image in enumerate(tokens.images):
        if not (own := [box for box in tokens.boxes if box and box.image == index]):
            continue
        rows, columns = (
            min(_MOST_CELLS, max(1, round(size / least)))
            for size, least in (
                (image.height, min(box.bottom - box.top for box in own)),
                (image.width, min(box.right - box.left for box in own)),
            )
        )
        down, across = boxes.spread(tokens.boxes, index, image, rows, columns)
        into = (down[:, :, None] * across[:, None]).flatten(1)
        cells = (values @ into).view(rows, columns)
        heatmap = Heatmap(
            f"Picture {index}",
            cells,
            numbered(rows),
            numbered(columns),
            Scale.of(cells, is_signed),
            ("row", "column"),
            note="Each token's value, spread over its place in the picture.",
            cell_name="row {row}, column {column}",
            background=image,
        )
        parts.append((heatmap, into))
    return parts
