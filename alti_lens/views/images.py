"""Draw an image's tokens as a heatmap on that image, and not as a run of tokens in the text."""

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
# A new panel, and the matrix that maps the old panel's values to the new panel's.
Part = tuple[Panel, Float[Tensor, "old new"]]


def on_images(
    panels: list[Panel], links: list[SelectionLink]
) -> tuple[list[Panel], list[SelectionLink]]:
    """Replace each strip that holds images by its text and their heatmaps, and update the links."""
    replacements: dict[int, list[Part]] = {}
    new_panels: list[Panel] = []
    for panel in panels:
        if isinstance(panel, Strip) and any(panel.tokens.boxes):
            replacements[id(panel)] = _split_strip(panel)
            new_panels += [new_panel for new_panel, _ in replacements[id(panel)]]
        else:
            new_panels.append(panel)
    new_links = []
    for link in links:
        new_links += _relinked(link, replacements)
    return new_panels, new_links


def _relinked(link: SelectionLink, replacements: dict[int, list[Part]]) -> list[SelectionLink]:
    """Return the links that stand for `link` between the panels that replace its two ends."""
    if id(link.source) in replacements:
        # Only the text can be selected, in which a whole image is one word.
        source, to_words = replacements[id(link.source)][0]
        if link.averages:
            to_words = to_words / to_words.sum(0)
        link = replace(link, source=source, matrix=to_words.T @ link.matrix)
    if id(link.target) not in replacements:
        return [link]
    (words, to_words), *heatmaps = replacements[id(link.target)]
    links = [replace(link, target=words, matrix=link.matrix @ to_words, layers=None)]
    for heatmap, to_cells in heatmaps:
        matrix = link.matrix @ to_cells
        links.append(SelectionLink(link.source, heatmap, matrix, link.says, link.averages))
    return links


def _split_strip(strip: Strip) -> list[Part]:
    """Return a strip's text, in which each image is one word, and then a heatmap of each image."""
    tokens = strip.tokens
    image_of = {k: box.image for k, box in enumerate(tokens.boxes) if box}
    for image in range(len(tokens.images)):
        # The processor's marker tokens between an image's tiles go with that image.
        positions = [k for k, box in enumerate(tokens.boxes) if box and box.image == image]
        if positions:
            image_of |= dict.fromkeys(range(positions[0], positions[-1]), image)

    # Each text token gets a negative key of its own, so that it stays alone.
    runs = groupby(range(len(tokens)), lambda k: image_of.get(k, -1 - k))
    groups = [list(run) for _, run in runs]
    starts = tuple(group[0] for group in groups)
    names = {start: f"[image {image_of[start]}]" for start in starts if start in image_of}
    words = tokens.merged(groups, names)

    to_words = torch.block_diag(*(strip.values.new_ones(len(group), 1) for group in groups))
    values = strip.values @ to_words
    is_signed = strip.scale.low < 0
    scale = Scale.beside(values, is_signed, words.sinks)
    text = replace(strip, tokens=words, values=values, scale=scale, starts=starts)
    return [(text, to_words), *maps(tokens, strip.values, is_signed)]


def maps(tokens: Tokens, values: Float[Tensor, " src"], is_signed: bool) -> list[Part]:
    """Return a heatmap of the values on each image, with cells the size of its smallest tokens."""
    parts: list[Part] = []
    for index, image in enumerate(tokens.images):
        image_boxes = [box for box in tokens.boxes if box and box.image == index]
        if not image_boxes:
            continue
        rows = _cell_count(image.height, min(box.bottom - box.top for box in image_boxes))
        columns = _cell_count(image.width, min(box.right - box.left for box in image_boxes))
        down, across = boxes.spread(tokens.boxes, index, image, rows, columns)
        to_cells = (down[:, :, None] * across[:, None]).flatten(1)
        cells = (values @ to_cells).view(rows, columns)
        heatmap = Heatmap(
            f"Image {index}",
            cells,
            numbered(rows),
            numbered(columns),
            Scale.of(cells, is_signed),
            ("row", "column"),
            note="Each token's value, spread over its place in the image.",
            cell_name="row {row}, column {column}",
            background=image,
        )
        parts.append((heatmap, to_cells))
    return parts


def _cell_count(image_size: int, cell_size: float) -> int:
    return min(_MOST_CELLS, max(1, round(image_size / cell_size)))
