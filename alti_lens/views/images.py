"""Draw an image's tokens as a heatmap on that image, and not as a run of tokens in the text."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from ..results.grouping import Grouping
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
        others = {name: part @ to_words for name, part in link.others.items()}
        link = replace(link, source=source, matrix=to_words.T @ link.matrix, others=others)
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
    tokens, groups = strip.tokens, Grouping.by_image(strip.tokens)
    words, is_signed = strip.grouped(groups), strip.scale.low < 0
    words = replace(words, scale=Scale.beside(words.values, is_signed, words.tokens.sinks))
    to_words = one_hot(torch.tensor(groups.of, device="cpu")).to(strip.values)
    parts: list[Part] = [(words, to_words)]
    for index in _seen(tokens):
        rows, columns = _token_grid(tokens, index)
        down, across = boxes.spread(tokens.boxes, index, tokens.images[index], rows, columns)
        to_cells = (down[:, :, None] * across[:, None]).flatten(1)
        cells = (strip.values @ to_cells).view(rows, columns)
        note = "Each token's value, spread over its place in the image."
        heatmap = _on_image(tokens, index, cells, is_signed, note)
        parts.append((replace(heatmap, has_total=True), to_cells))
    return parts


def source_maps(
    tokens: Tokens, source_of_token: Sequence[int], scores: Float[Tensor, " source"]
) -> list[Part]:
    """Return a heatmap of each image, in which a cell has the whole score of the source on it.

    The cells are the regions of `sources="regions"`, unless a source's edge runs through one.
    """
    regions = boxes.regions(tokens.boxes, tokens.images).values()
    by_region = all(len({source_of_token[k] for k in region}) == 1 for region in regions)
    parts: list[Part] = []
    for index in _seen(tokens):
        image = tokens.images[index]
        rows, columns = (boxes.REGIONS,) * 2 if by_region else _token_grid(tokens, index)
        source_at = {}
        for box, source in zip(tokens.boxes, source_of_token, strict=True):
            if box and box.image == index and source >= 0:
                row = _cell_of(box.top, box.bottom, image.height, rows)
                source_at[row * columns + _cell_of(box.left, box.right, image.width, columns)] = (
                    source
                )
        to_cells = scores.new_zeros(len(scores), rows * columns)
        to_cells[list(source_at.values()), list(source_at)] = 1
        note = "Each block has the score of the source that lies on it."
        heatmap = _on_image(tokens, index, (scores @ to_cells).view(rows, columns), True, note)
        parts.append((replace(heatmap, is_listed=False), to_cells))
    return parts


def _seen(tokens: Tokens) -> list[int]:
    """Return the indices of the images that have tokens."""
    return sorted({box.image for box in tokens.boxes if box})


def _on_image(
    tokens: Tokens, index: int, cells: Float[Tensor, "row column"], is_signed: bool, note: str
) -> Heatmap:
    rows, columns = map(numbered, cells.shape)
    return Heatmap(
        f"Image {index}",
        cells,
        rows,
        columns,
        Scale.of(cells, is_signed),
        ("row", "column"),
        note=note,
        cell_name="row {row}, column {column}",
        background=tokens.images[index],
    )


def _token_grid(tokens: Tokens, index: int) -> tuple[int, int]:
    """Return the rows and columns of a grid whose cells are the image's smallest tokens."""
    image, own = tokens.images[index], [box for box in tokens.boxes if box and box.image == index]
    rows = _cell_count(image.height, min(box.bottom - box.top for box in own))
    return rows, _cell_count(image.width, min(box.right - box.left for box in own))


def _cell_of(start: float, stop: float, size: int, count: int) -> int:
    """Return which of `count` cells holds an interval's centre, or else the nearest."""
    return min(count - 1, max(0, int(count * (start + stop) / 2 / size)))


def _cell_count(image_size: int, cell_size: float) -> int:
    return min(_MOST_CELLS, max(1, round(image_size / cell_size)))
