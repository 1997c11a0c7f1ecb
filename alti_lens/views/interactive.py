"""A scene with its script inlined. The still picture inside shows until the script has run."""

import functools
import json
from importlib.resources import files

from .html import Html
from .scenes import Scene

_SCRIPTS = ("base", "cells", "text", "charts", "picture", "mount")


def draw(scene: Scene, still: str) -> Html:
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
    def read(name: str) -> str:
        lines = files(__package__).joinpath("script").joinpath(name).read_text("utf-8").splitlines()
        code = (line.strip() for line in lines)
        # Without the lines that are only a comment.
        return "".join(
            f"{line}\n"
            for line in code
            if line and not line.startswith(("//", "* ", "*/")) and not _opens_comment(line)
        )

    script = "".join(read(f"{name}.js") for name in _SCRIPTS)
    # In ASCII, it reads the same whatever encoding a server claims for a saved page.
    return read("view.css"), script.encode("ascii", "backslashreplace").decode()


def _opens_comment(line: str) -> bool:
    return line.startswith("/*") and not line.partition("*/")[2]
