"""Open a user's picture, and make the small copy that a result keeps."""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any

from ...errors import AltiError
from ...text.boxes import Image

MOST_PIXELS = 64_000_000
_PREVIEW = 512  # Pixels along the longer side.


def opened(picture: Any) -> Any:
    """Give a PIL image as it is, or read a file as transformers does, turned as its EXIF says."""
    try:
        import PIL.Image
    except ImportError:
        raise AltiError("Pictures need Pillow: pip install 'alti-lens[pictures]'") from None
    from transformers.image_utils import load_image

    if isinstance(picture, PIL.Image.Image):
        return _within_limit(picture, "A picture")
    if not isinstance(picture, str | os.PathLike):
        raise AltiError(
            f"A picture must be a PIL image or a file's path, not {type(picture).__name__}. Write "
            '{"type": "image", "image": picture}.'
        )
    if re.match(r"https?://|data:", name := os.fspath(picture)):
        raise AltiError(f"{name[:60]} is an address, and none is fetched. Save the picture first.")
    if not os.path.isfile(path := os.path.expanduser(name)):
        raise AltiError(f"There is no picture {name[:200]!r}. Check its path.")
    try:
        with PIL.Image.open(Path(path)) as file:
            return load_image(_within_limit(file, name))
    except (OSError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        raise AltiError(
            f"{name} cannot be read as a picture ({error}). Save it again as a JPEG or PNG of at "
            f"most {MOST_PIXELS:,} pixels."
        ) from error


def _within_limit(picture: Any, name: str) -> Any:
    if not 0 < picture.width * picture.height <= MOST_PIXELS:
        raise AltiError(
            f"{name} has {picture.width} x {picture.height} pixels, and the limit is "
            f"{MOST_PIXELS:,}. Scale it down."
        )
    return picture


def opaque(image: Any, image_processor: Any) -> Any:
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


def described(picture: Any, is_cropped: bool = False) -> Image:
    """Give a picture's size and its preview."""
    small, content = picture.convert("RGB"), io.BytesIO()
    small.thumbnail((_PREVIEW, _PREVIEW))
    small.save(content, "JPEG", quality=85)
    return Image(
        picture.width, picture.height, base64.b64encode(content.getvalue()).decode(), is_cropped
    )
