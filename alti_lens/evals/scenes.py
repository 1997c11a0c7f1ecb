"""Seeded scenes that we draw, each with a question about one thing whose place is known."""

import random
from dataclasses import dataclass
from typing import Any

from ..errors import AltiError
from ..text.boxes import Box

_SIZES = ((512, 512), (640, 480), (480, 640))
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_SHAPES = ("circle", "square", "triangle")
_WORDS = ("Horse", "Table", "River", "Apple", "Music", "Green", "House", "Water", "Light", "Book")
_CELLS = 3  # Down and across. Each thing has one to itself.


@dataclass(frozen=True)
class Scene:
    picture: Any
    question: str
    answer: str
    place: Box  # Of the thing that is asked about.


def scene(seed: int) -> Scene:
    """Draw three things. The question is about a shape's colour, or about a word among shapes."""
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise AltiError("Pictures need Pillow: pip install 'alti-lens[pictures]'") from None
    chance = random.Random(seed)
    picture = Image.new("RGB", chance.choice(_SIZES), "white")
    draw, side = ImageDraw.Draw(picture), min(picture.size) // 5
    cell_width, cell_height = (size / _CELLS for size in picture.size)
    things = [*zip(chance.sample(_SHAPES, 3), chance.sample(range(_CELLS**2), 3), strict=True)]
    word = chance.choice(_WORDS) if chance.random() < 0.5 else None
    for k, (shape, cell) in enumerate(things):
        # Small models mix up which shape has which colour, so only one of several has any.
        colour = chance.choice(_COLOURS) if word or k == len(things) - 1 else "lightgrey"
        left = cell % _CELLS * cell_width + chance.uniform(5, cell_width - 1.4 * side - 5)
        top = cell // _CELLS * cell_height + chance.uniform(5, cell_height - side - 5)
        place = Box(left, top, left + side, top + side)
        if word and k == len(things) - 1:
            draw.text((left, top), word, "black", font_size=side // 2)
            place = Box(*draw.textbbox((left, top), word, font_size=side // 2))
        elif shape == "triangle":
            corners = (left, place.bottom), (place.right, place.bottom), (left + side / 2, top)
            draw.polygon(corners, colour)
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)(place[:4], colour)
    if word:
        return Scene(picture, "Which word is written?", word, place)
    return Scene(picture, f"What color is the {shape}?", colour, place)
