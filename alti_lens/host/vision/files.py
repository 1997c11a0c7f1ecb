"""Open a user's image, and make the small copy that a result keeps."""

from __future__ import annotations

import base64
import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import AltiError
from ...text.boxes import Image

if TYPE_CHECKING:
    import PIL.Image
    from transformers import BaseImageProcessor

MOST_PIXELS = 64_000_000
_PREVIEW = 512  # Pixels along the longer side.


def opened(source: object) -> PIL.Image.Image:
    """Return a PIL image as it is, or read a file as transformers does, rotated by its EXIF tag."""
    try:
        import PIL.Image
    except ImportError:
        raise AltiError("Images need Pillow: pip install 'alti-lens[pictures]'") from None
    from transformers.image_utils import load_image

    if isinstance(source, PIL.Image.Image):
        return _within_limit(source, "An image")
    if not isinstance(source, str | os.PathLike):
        raise AltiError(
            f"An image must be a PIL image or a file's path, not {type(source).__name__}. Write "
            '{"type": "image", "image": image}.'
        )
    name = os.fspath(source)
    if re.match(r"https?://|data:", name):
        raise AltiError(f"{name[:60]} is an address, and none is fetched. Save the image first.")
    path = os.path.expanduser(name)
    if not os.path.isfile(path):
        raise AltiError(f"There is no image {name[:200]!r}. Check its path.")
    try:
        with PIL.Image.open(Path(path)) as file:
            return load_image(_within_limit(file, name))
    except (OSError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        raise AltiError(
            f"{name} cannot be read as an image ({error}). Save it again as a JPEG or PNG of at "
            f"most {MOST_PIXELS:,} pixels."
        ) from error


def _within_limit(image: PIL.Image.Image, name: str) -> PIL.Image.Image:
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise AltiError(
            f"{name} has {image.width} x {image.height} pixels, and the limit is "
            f"{MOST_PIXELS:,}. Scale it down."
        )
    return image


def opaque(image: PIL.Image.Image, image_processor: BaseImageProcessor) -> PIL.Image.Image:
    """Return an image without its transparency, as this processor would make it.

    Some processors lay it on white. Others drop the alpha channel, and show the colours under it.
    """
    import PIL.Image

    if not image.has_transparency_data:
        return image
    clear, white = (
        image_processor(PIL.Image.new("RGBA", (64, 64), colour), return_tensors="pt").pixel_values
        for colour in ((0, 0, 0, 0), "white")
    )
    if not clear.equal(white):
        return image.convert("RGB")
    ground = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(ground, image.convert("RGBA"))


def described(image: PIL.Image.Image, is_cropped: bool = False) -> Image:
    """Return an image's size and a small JPEG preview, which is all that a result keeps."""
    thumbnail = image.convert("RGB")
    thumbnail.thumbnail((_PREVIEW, _PREVIEW))
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=85)
    preview = base64.b64encode(jpeg.getvalue()).decode()
    return Image(image.width, image.height, preview, is_cropped)
