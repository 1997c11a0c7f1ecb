"""Draw seeded scenes, each with a question about one object whose position is known."""

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import AltiError
from ..text.boxes import Box

if TYPE_CHECKING:
    import PIL.Image

_SIZES = ((512, 512), (640, 480), (480, 640))
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_SHAPES = ("circle", "square", "triangle")
_WORDS = ("Horse", "Table", "River", "Apple", "Music", "Green", "House", "Water", "Light", "Book")
_CELLS = 3  # The grid has this many rows and columns. Each object has a cell to itself.


@dataclass(frozen=True)
class Scene:
    image: "PIL.Image.Image"
    question: str
    answer: str
    place: Box  # The bounding box of the object that the question is about.


def scene(seed: int) -> Scene:
    """Draw three objects, and ask about the last: a shape's colour, or a word among shapes."""
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise AltiError("Images need Pillow: pip install 'alti-lens[pictures]'") from None
    rng = random.Random(seed)
    image = Image.new("RGB", rng.choice(_SIZES), "white")
    draw = ImageDraw.Draw(image)
    side = min(image.size) // 5
    cell_width, cell_height = (size / _CELLS for size in image.size)
    shapes = rng.sample(_SHAPES, 3)
    cells = rng.sample(range(_CELLS**2), 3)
    word = None
    if rng.random() < 0.5:
        word = rng.choice(_WORDS)
    for shape, cell in zip(shapes, cells, strict=True):
        is_target = cell == cells[-1]
        # Small models mix up which shape has which colour. So when the question is about a colour,
        # the other shapes are grey.
        colour = "lightgrey"
        if word or is_target:
            colour = rng.choice(_COLOURS)
        left = cell % _CELLS * cell_width + rng.uniform(5, cell_width - 1.4 * side - 5)
        top = cell // _CELLS * cell_height + rng.uniform(5, cell_height - side - 5)
        box = Box(left, top, left + side, top + side)
        if word and is_target:
            draw.text((left, top), word, "black", font_size=side // 2)
            box = Box(*draw.textbbox((left, top), word, font_size=side // 2))
        elif shape == "triangle":
            corners = (left, box.bottom), (box.right, box.bottom), (left + side / 2, top)
            draw.polygon(corners, colour)
        elif shape == "circle":
            draw.ellipse(box[:4], colour)
        else:
            draw.rectangle(box[:4], colour)
    if word:
        return Scene(image, "Which word is written?", word, box)
    return Scene(image, f"What color is the {shape}?", colour, box)
