"""The ways out of a result. Each hands over to the module that does the work.

They import it late: results know nothing of drawing, and pandas and matplotlib load slowly.
"""

from typing import Any

from ..files import PathLike


class Shown:
    """A `view` names one part of the picture, such as "heads". By default there are all."""

    def to_html(self, view: str | None = None) -> str:
        """Self-contained HTML, which a notebook displays."""
        from ..views import html

        return html.draw(self, view)

    def to_svg(self, view: str | None = None) -> str:
        from ..views import svg

        return svg.draw(self, view)

    def plot(self, view: str | None = None) -> Any:
        """A matplotlib figure. Save it with `.savefig("figure.pdf")`."""
        from ..views import figure

        return figure.draw(self, view)

    def to_frame(self, field: str | None = None) -> Any:
        """A tidy pandas DataFrame of the main numbers, or of the named field."""
        from . import frames

        return frames.tidy(self, field)

    def save(self, path: PathLike) -> None:
        """Write safetensors that `al.read` opens without the model."""
        from . import storage

        storage.save(self, path)

    def _repr_html_(self) -> str:
        return str(self.to_html())
