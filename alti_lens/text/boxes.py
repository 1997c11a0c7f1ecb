"""Places in a picture, as plain data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

REGIONS = 4  # A picture is cut into so many regions down, and as many across.
_ROUNDING = 1e-6  # In pixels. A box that overlaps an image by less only touches it.


class Box(NamedTuple):
    """A rectangle in the pixels of your own picture, counted from its top left corner.

    >>> al.Box(0, 0, 100, 50).image
    0
    """

    left: float
    top: float
    right: float
    bottom: float
    image: int = 0  # Which of the input's pictures it lies in.


@dataclass(frozen=True)
class Image:
    """What a result keeps of a picture."""

    width: int
    height: int
    preview: str  # A small JPEG in base64, or "" where results of different pictures were combined.
    # Whether it is only the part that the processor kept of a picture that we never saw.
    is_cropped: bool = False


def inside(boxes: Sequence[Box | None], area: Box) -> list[int]:
    """Give the positions of the boxes whose centres lie in an area."""
    return [
        k
        for k, box in enumerate(boxes)
        if box
        and box.image == area.image
        and area.left <= (box.left + box.right) / 2 < area.right
        and area.top <= (box.top + box.bottom) / 2 < area.bottom
    ]


def around(boxes: Iterable[Box | None]) -> Box | None:
    """Give the smallest box that holds these, or None unless all lie in one picture."""
    given = list(boxes)
    real = [box for box in given if box]
    if len(real) < len(given) or len({box.image for box in real}) != 1:
        return None
    left, top, right, bottom, image = zip(*real, strict=True)
    return Box(min(left), min(top), max(right), max(bottom), image[0])


def regions(boxes: Sequence[Box | None], images: Sequence[Image]) -> dict[str, list[int]]:
    """Name the blocks of each picture, and give the positions of the tokens in each."""
    named: dict[str, list[int]] = {}
    for k, box in enumerate(boxes):
        if box:
            image = images[box.image]
            row, column = (
                min(REGIONS - 1, max(0, int(REGIONS * (start + stop) / 2 / size)))
                for start, stop, size in (
                    (box.top, box.bottom, image.height),
                    (box.left, box.right, image.width),
                )
            )
            named.setdefault(f"picture {box.image}, row {row}, column {column}", []).append(k)
    return named


def spread(
    boxes: Sequence[Box | None], index: int, image: Image, rows: int, columns: int
) -> tuple[Float[Tensor, "box row"], Float[Tensor, "box column"]]:
    """Lay a grid on a picture, and give the part of each box in each row, and in each column.

    A box that reaches into a processor's padding is spread over the part of it in the picture.
    One that lies wholly in the padding is moved to the nearest place inside, so no value is lost.
    """
    own = [box[:4] if box and box.image == index else (0, 0, 0, 0) for box in boxes]
    left, top, right, bottom = torch.tensor(own, dtype=torch.float64, device="cpu").T[..., None]

    def parts(start: Tensor, stop: Tensor, size: int, count: int) -> Tensor:
        edges = torch.linspace(0, size, count + 1, dtype=torch.float64, device="cpu")
        is_outside = stop.clamp(0, size) - start.clamp(0, size) < _ROUNDING
        shift = ((-start).clamp_min(0) - (stop - size).clamp_min(0)) * is_outside
        start, stop = start + shift, stop + shift
        overlap = (stop.minimum(edges[1:]) - start.maximum(edges[:-1])).clamp_min(0)
        return (overlap / overlap.sum(1, keepdim=True).clamp_min(1e-30)).float()

    return parts(top, bottom, image.height, rows), parts(left, right, image.width, columns)
