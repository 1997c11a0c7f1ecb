"""The methods that draw, tabulate and save a result. Other modules do the actual work.

pandas and matplotlib load slowly, so they are imported at first use.
"""

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .. import files
from ..errors import AltiError
from ..files import PathLike
from . import storage

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure
    from pandas import DataFrame

FIGURE_ENDINGS = (".html", ".htm", ".svg", ".png", ".pdf", ".dot")
# No list holds every format. But nearly all have an ending of up to four letters, so only the
# exceptions are listed: formats with other endings, and the short names of models' sizes.
_OTHER_FORMATS = re.compile(
    r"(?!(tiny|mini|base|xl|xxl)$)[a-z]{1,4}"
    r"|7z|arrow|bz2|duckdb|feather|graphml|h5|hdf5|ipynb|joblib|json[5l]|keras|latex|lz4|markdown"
    r"|mp[34]|msgpack|ndjson|parquet|pickle|sqlite3?|xhtml"
)


def views() -> ModuleType:
    """Return the module that draws. It imports the results, so it is imported at first use."""
    return importlib.import_module("..views.output", __package__)


class OutputMethods:
    """The figures, tables and files that results and batches offer."""

    def to_html(
        self, view: str | None = None, *, interactive: bool = False, k: int | None = None
    ) -> str:
        """Return the figure as self-contained HTML.

        Args:
            view: one part of the figure, such as "heads". By default all.
            interactive: add a script with which to explore the result, as a notebook does. The
                static figure then shows only where scripts do not run.
            k: how many edges a graph draws: by default up to 30, and at most 300.

        Returns:
            A string that a notebook displays.

        Raises:
            AltiError: for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.to_html("heads")[:4]
        '<div'
        """
        return views().to_html(self, view, interactive, k)

    def to_svg(self, view: str | None = None, *, k: int | None = None) -> str:
        """Return the figure as SVG.

        Args:
            view: one part of the figure, such as "heads". By default all.
            k: how many edges a graph draws: by default up to 30, and at most 300.

        Returns:
            The document's text.

        Raises:
            AltiError: for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.to_svg("tokens")[:4]
        '<svg'
        """
        return views().to_svg(self, view, k)

    def plot(
        self,
        view: str | None = None,
        *,
        ax: "Axes | None" = None,
        vmax: float | None = None,
        cmap: "Colormap | str | None" = None,
        k: int | None = None,
    ) -> "Figure":
        """Draw the figure with matplotlib.

        Args:
            view: one part of the figure, such as "heads". By default all; with `ax`, the first.
            ax: the matplotlib axes to draw in, so that figures can share a page.
            vmax: the top of the colour scale, so that figures can share one scale. A signed scale
                starts at `-vmax`.
            cmap: a matplotlib colour map, or its name.
            k: how many edges a graph draws: by default up to 30, and at most 300.

        Returns:
            A matplotlib figure.

        Raises:
            AltiError: without matplotlib, or for a view that this result does not have.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.plot("layers").savefig("layers.pdf")
        """
        return views().plot(self, view, ax, vmax, cmap, k)

    def to_frame(self, field: str | None = None) -> "DataFrame":
        """Return a tidy table: a row for each number, and a column for each of its axes.

        Args:
            field: the field to tabulate, by default the main one. "edits" returns a row for each
                of your hooks.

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

    def save(self, path: PathLike, *, k: int | None = None) -> None:
        """Write the result in the format that the file's name asks for.

        An existing file is replaced only once the new one is complete.

        Args:
            path: the file. ".csv" writes `to_frame()`, ".html" the page, and ".svg", ".png" or
                ".pdf" the figure. ".safetensors", or an ending of no format, writes the whole
                result, which `al.read` opens without the model. An ending of up to four letters
                counts as a format's, unless it is a model's size such as ".xl". ".dot" writes a
                graph for Graphviz.
            k: how many edges a graph draws: by default up to 30, and at most 300.

        Raises:
            AltiError: if the file cannot be written, or its name asks for another format.

        >>> why = al.alti_logit(al.load("gpt2"), "The keys to the cabinet", " are", " is")
        >>> why.save("why.safetensors")
        """
        ending = Path(path).suffix.lower()
        if k is not None and ending not in FIGURE_ENDINGS:
            raise AltiError(f"k= counts the edges of a figure, and {path} is none. Leave it out.")
        if ending == ".csv":
            table = self.to_frame().map(files.as_spreadsheet_text)
            # With a byte-order mark, Excel reads it as UTF-8.
            files.write(path, table.to_csv(index=False).encode("utf-8-sig"))
        elif ending in (".html", ".htm"):
            files.write(path, views().to_page(self, k))
        elif ending == ".svg":
            files.write(path, self.to_svg(k=k))
        elif ending == ".dot":
            files.write(path, views().to_dot(self, k))
        elif ending in (".png", ".pdf"):
            with files.atomic(path) as draft:
                self.plot(k=k).savefig(draft, format=ending[1:], dpi=200)
        elif _OTHER_FORMATS.fullmatch(ending[1:]):
            raise AltiError(
                f"A result cannot be saved as {ending}. Use .safetensors for all of it, .csv for "
                "its table, .html, .svg, .png or .pdf for its figure, or .dot for its graph."
            )
        else:
            storage.save(self, path)

    def _repr_html_(self) -> str:
        return str(self.to_html(interactive=True))
