"""Find the box that each image token covers in its image.

A family's processor has one of four layouts:

- "whole": the image is resized to one square grid of tokens.
- "crop": the same, after a crop of the centre.
- "tiles": the image is cut into tiles, each a square grid, and one more grid shows all of it.
- "grid": one grid whose rows and columns follow the image's shape.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.boxes import Box, Image

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, ProcessorMixin

_TILE = re.compile(r"<row_(\d+)_col_(\d+)>")
Area = tuple[float, float, float, float]  # Left, top, right and bottom, as fractions of the image.
WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class View:
    """One input of the vision tower: an area of image number `image`, as a row-major token grid."""

    image: int
    rows: int
    columns: int
    area: Area = WHOLE


def views(
    layout: str,
    encoding: Mapping[str, Tensor],
    token_id: int,
    processor: ProcessorMixin,
    count: int,
) -> list[View]:
    """Return the views in a processor's output, whose one row has `count` image tokens."""
    pixels = encoding["pixel_values"]
    if layout == "grid":
        side = processor.image_processor.merge_size
        grids = enumerate(encoding["image_grid_thw"].tolist())
        return [View(k, rows // side, columns // side) for k, (_, rows, columns) in grids]
    n_views = math.prod(pixels.shape[:-3])
    side = math.isqrt(count // n_views)
    if side * side * n_views != count:
        raise AltiError(
            f"The {count} tokens of these images form no square grids, so their places are not "
            "known. A vision tower that adds tokens of its own cannot be explained."
        )
    if layout != "tiles":
        return [View(k, side, side) for k in range(n_views)]
    ids = encoding["input_ids"][0].tolist()
    starts = [k for k in range(1, len(ids)) if ids[k] == token_id != ids[k - 1]]
    marks = [processor.tokenizer.decode(ids[max(0, k - 12) : k]) for k in starts]
    return list(_tiles(marks, side))


def _tiles(marks: Sequence[str], side: int) -> Iterator[View]:
    """Yield a view for each marker text. An image's tiles come first, and then the whole image."""
    image, tiles = 0, list[tuple[int, int]]()
    for mark in marks:
        tile = _TILE.fullmatch(mark[mark.rfind("<") :])
        if tile:
            tiles.append((int(tile[1]), int(tile[2])))
            continue
        rows, columns = max(tiles, default=(0, 0))
        for row, column in tiles:
            area = (column - 1) / columns, (row - 1) / rows, column / columns, row / rows
            yield View(image, side, side, area)
        yield View(image, side, side)
        image, tiles = image + 1, []


def cropped(
    image_processor: BaseImageProcessor, settings: Mapping[str, object], image: Image
) -> Area:
    """Return the area that LLaVA's processor keeps: it may pad to a square, resizes, and crops."""
    from transformers.image_processing_utils import get_size_dict

    def setting(name: str) -> Any:
        if settings.get(name) is not None:
            return settings[name]
        return getattr(image_processor, name, None)

    def lengths(name: str, is_square: bool) -> dict[str, int]:
        size = setting(name)
        if isinstance(size, int | list | tuple):
            size = get_size_dict(size, default_to_square=is_square)
        return {side: length for side, length in dict(size).items() if length}

    width, height = image.width, image.height
    if setting("do_pad") and type(image_processor).__name__.startswith("Llava"):
        width = height = max(width, height)
    elif setting("do_pad") and setting("pad_size"):
        raise AltiError("With pad_size, the tokens' places are not known. Leave it out.")
    kept = [1.0, 1.0]
    if setting("do_center_crop"):
        resized = width, height
        if setting("do_resize"):
            resized = _resized(width, height, lengths("size", bool(setting("default_to_square"))))
        crop = lengths("crop_size", True)
        kept = [crop["width"] / resized[0], crop["height"] / resized[1]]
    across, down = kept[0] * width / image.width / 2, kept[1] * height / image.height / 2
    return 0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down


def _resized(width: int, height: int, size: Mapping[str, int]) -> tuple[int, int]:
    """Return an image's width and height after a processor has resized it to `size`."""
    if size.keys() == {"width", "height"}:
        return size["width"], size["height"]
    if size.keys() != {"shortest_edge"}:
        raise AltiError(
            f"With the size {size}, the tokens' places are not known. Give only shortest_edge, or "
            "a height and a width."
        )
    shortest = min(width, height)
    return width * size["shortest_edge"] // shortest, height * size["shortest_edge"] // shortest


def boxes(view: View, image: Image) -> Iterator[Box]:
    """Yield the box of each of a view's tokens, in the image's pixels."""
    left, top, right, bottom = view.area
    xs = [image.width * (left + (right - left) * k / view.columns) for k in range(view.columns + 1)]
    ys = [image.height * (top + (bottom - top) * k / view.rows) for k in range(view.rows + 1)]
    for row in range(view.rows):
        for column in range(view.columns):
            yield Box(xs[column], ys[row], xs[column + 1], ys[row + 1], view.image)


def rebuilt(
    all_views: Sequence[View], pixels: Tensor, image_processor: BaseImageProcessor
) -> Iterator[Float[Tensor, "3 height width"]]:
    """Yield each image, put together again from a processor's pixels. Values stay normalised."""
    if pixels.ndim == 2:  # A row for each patch, in the order in which patches are merged.
        merge, side = image_processor.merge_size, image_processor.patch_size
        parts = pixels.split([view.rows * view.columns * merge**2 for view in all_views])
        for view, part in zip(all_views, parts, strict=True):
            frames = part.view(view.rows, view.columns, merge, merge, 3, -1, side, side)
            frame = frames.select(5, 0)  # A still image is repeated along the time axis.
            yield frame.permute(4, 0, 2, 5, 1, 3, 6).flatten(4).flatten(1, 3)
        return
    pairs = zip(all_views, pixels.flatten(0, -4), strict=True)
    for _, of_image in groupby(pairs, lambda pair: pair[0].image):
        *tiles, (_, whole) = of_image
        if not tiles:
            yield whole
            continue
        columns = round(1 / tiles[0][0].area[2])
        grid = torch.stack([tile for _, tile in tiles]).unflatten(0, (-1, columns))
        yield grid.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
