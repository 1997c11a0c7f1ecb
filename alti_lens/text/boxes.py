"""Rectangles in an input image, which say where each image token came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

REGIONS = 4  # An image is cut into so many regions down, and as many across.
_ROUNDING = 1e-6  # In pixels. A box that overlaps an image by less only touches it.


class Box(NamedTuple):
    """A rectangle in the pixels of your own image, counted from its top left corner.

    >>> al.Box(0, 0, 100, 50).image
    0
    """

    left: float
    top: float
    right: float
    bottom: float
    image: int = 0  # Which of the input's images it lies in.


@dataclass(frozen=True)
class Image:
    """The size and preview that a result keeps of an input image."""

    width: int
    height: int
    preview: str  # A small JPEG in base64, or "" where results of different images were combined.
    # Whether this is only the processor's crop of an original that alti-lens was never given.
    is_cropped: bool = False


def inside(boxes: Sequence[Box | None], area: Box) -> list[int]:
    """Return the positions of the boxes whose centres lie in `area`."""
    return [
        k
        for k, box in enumerate(boxes)
        if box
        and box.image == area.image
        and area.left <= (box.left + box.right) / 2 < area.right
        and area.top <= (box.top + box.bottom) / 2 < area.bottom
    ]


def around(boxes: Iterable[Box | None]) -> Box | None:
    """Return the smallest box that holds all `boxes`, or None unless all lie in one image."""
    entries = list(boxes)
    present = [box for box in entries if box]
    if len(present) < len(entries) or len({box.image for box in present}) != 1:
        return None
    left, top, right, bottom, image = zip(*present, strict=True)
    return Box(min(left), min(top), max(right), max(bottom), image[0])


def regions(boxes: Sequence[Box | None], images: Sequence[Image]) -> dict[str, list[int]]:
    """Cut each image into a grid, and return the positions of each region's tokens by its name."""
    positions: dict[str, list[int]] = {}
    for k, box in enumerate(boxes):
        if box:
            image = images[box.image]
            row = _region_index(box.top, box.bottom, image.height)
            column = _region_index(box.left, box.right, image.width)
            positions.setdefault(f"picture {box.image}, row {row}, column {column}", []).append(k)
    return positions


def _region_index(start: float, stop: float, size: int) -> int:
    """Return the region that holds an interval's centre along one axis, or else the nearest."""
    index = int(REGIONS * (start + stop) / 2 / size)
    return min(REGIONS - 1, max(0, index))


def spread(
    boxes: Sequence[Box | None], index: int, image: Image, rows: int, columns: int
) -> tuple[Float[Tensor, "box row"], Float[Tensor, "box column"]]:
    """Lay a grid on image `index`, and return each box's fraction in each row and in each column.

    A box that reaches into a processor's padding is spread over its part inside the image.
    A box that lies wholly in the padding is moved to the nearest place inside, so no value is lost.
    """
    corners = [box[:4] if box and box.image == index else (0, 0, 0, 0) for box in boxes]
    left, top, right, bottom = torch.tensor(corners, dtype=torch.float64, device="cpu").T[..., None]

    def fractions(start: Tensor, stop: Tensor, size: int, count: int) -> Tensor:
        edges = torch.linspace(0, size, count + 1, dtype=torch.float64, device="cpu")
        is_outside = stop.clamp(0, size) - start.clamp(0, size) < _ROUNDING
        shift = ((-start).clamp_min(0) - (stop - size).clamp_min(0)) * is_outside
        start, stop = start + shift, stop + shift
        overlap = (stop.minimum(edges[1:]) - start.maximum(edges[:-1])).clamp_min(0)
        return (overlap / overlap.sum(1, keepdim=True).clamp_min(1e-30)).float()

    return fractions(top, bottom, image.height, rows), fractions(left, right, image.width, columns)
