"""The ways out of a result. Each hands over to the module that does the work.

pandas and matplotlib load slowly, so they are imported at first use.
"""

from abc import ABC, abstractmethod
from typing import Any

from ..files import PathLike
from ..views import html, svg
from ..views.panels import Picture
from . import storage


class Shown(ABC):
    """A `view` names one part of the picture, such as "heads". By default there are all."""

    def to_html(self, view: str | None = None) -> str:
        """Self-contained HTML, which a notebook displays."""
        return html.draw(self._picture(view))

    def to_svg(self, view: str | None = None) -> str:
        return svg.draw(self._picture(view))

    def plot(self, view: str | None = None) -> Any:
        """A matplotlib figure. Save it with `.savefig("figure.pdf")`."""
        from ..views import figure

        return figure.draw(self._picture(view))

    def to_frame(self, field: str | None = None) -> Any:
        """A tidy pandas DataFrame of the main numbers, or of the named field."""
        from . import frames

        return frames.tidy(self, field)

    def save(self, path: PathLike) -> None:
        """Write safetensors that `al.read` opens without the model."""
        storage.save(self, path)

    def _repr_html_(self) -> str:
        return str(self.to_html())

    @abstractmethod
    def _picture(self, view: str | None, brief: bool = False) -> Picture:
        """`brief` keeps to the first view."""
