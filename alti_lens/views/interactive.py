"""Embed a scene and the script that draws it in HTML."""

import functools
import json
from collections.abc import Mapping
from importlib.resources import files

from .html import Html

_SCRIPTS = ("base", "cells", "text", "charts", "network", "picture", "mount")


def draw(scene: Mapping[str, object], still: str) -> Html:
    """Return the HTML of a scene. The static HTML `still` shows until the script has run."""
    style, script = _sources()
    data = json.dumps({"style": style, "scene": scene}, separators=(",", ":"), allow_nan=False)
    for character in "<>&$":  # Then no token can end the element, or pass for markup or maths.
        data = data.replace(character, f"\\u{ord(character):04x}")
    return Html(
        f'<div class="alti-lens tex2jax_ignore mathjax_ignore">{still}'
        f'<script type="application/json" class="alti-lens-scene">{data}</script>'
        f'<script>(() => {{"use strict";\n{script}}})()</script></div>'
    )


@functools.cache
def _sources() -> tuple[str, str]:
    """Return the style sheet and the joined scripts."""
    script = "".join(_read_code(f"{name}.js") for name in _SCRIPTS)
    # In ASCII, the script reads the same whatever encoding a server claims for a saved page.
    return _read_code("view.css"), script.encode("ascii", "backslashreplace").decode()


def _read_code(name: str) -> str:
    """Return a file of `script/` without indentation, empty lines or lines of only a comment."""
    source = files(__package__).joinpath("script").joinpath(name).read_text("utf-8")
    lines = (line.strip() for line in source.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not _is_comment(line))


def _is_comment(line: str) -> bool:
    if line.startswith("/*"):
        return not line.partition("*/")[2]  # Code may follow an inline type annotation.
    return line.startswith(("//", "* ", "*/"))
