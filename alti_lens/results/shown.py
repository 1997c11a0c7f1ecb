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
    """Pictures, tables and files."""

    def to_html(self, view: str | None = None) -> str:
        """The picture as self-contained HTML.

        Args:
            view: one part of the picture, such as "heads". By default all.

        Returns:
            A string that a notebook displays.

        Raises:
            AltiError: for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.to_html("heads")[:4]
        '<div'
        """
        return html.draw(self._picture(view))

    def to_svg(self, view: str | None = None) -> str:
        """The picture as SVG.

        Args:
            view: one part of the picture, such as "heads". By default all.

        Returns:
            The document's text.

        Raises:
            AltiError: for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.to_svg("tokens")[:4]
        '<svg'
        """
        return svg.draw(self._picture(view))

    def plot(self, view: str | None = None) -> Any:
        """The picture for print.

        Args:
            view: one part of the picture, such as "heads". By default all.

        Returns:
            A matplotlib figure.

        Raises:
            AltiError: without matplotlib, or for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.plot("layers").savefig("layers.pdf")
        """
        from ..views import figure

        return figure.draw(self._picture(view))

    def to_frame(self, field: str | None = None) -> Any:
        """A tidy table: a row for each number, and a column for each of its axes.

        Args:
            field: by default the main one.

        Returns:
            A pandas DataFrame.

        Raises:
            AltiError: for a field that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> list(why.to_frame())
        ['src', 'token', 'score']
        """
        from . import frames

        return frames.tidy(self, field)

    def save(self, path: PathLike) -> None:
        """Write safetensors that `al.read` opens without the model.

        Args:
            path: the file.

        Returns:
            Nothing. An older file is replaced only once the new one is whole.

        Raises:
            AltiError: if the file cannot be written.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.save("why.safetensors")
        """
        storage.save(self, path)

    def _repr_html_(self) -> str:
        return str(self.to_html())

    @abstractmethod
    def _picture(self, view: str | None, brief: bool = False) -> Picture:
        """`brief` keeps to the first view."""
