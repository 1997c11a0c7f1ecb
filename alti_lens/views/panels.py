"""The plain description of a picture, which a result gives and any renderer can draw."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ..methods.routes import Edge
from ..text.tokens import Tokens
from .colours import Scale


@dataclass(frozen=True)
class Strip:
    """Running text, each token on its score's colour."""

    title: str
    tokens: Tokens
    values: Float[Tensor, " src"]
    scale: Scale


@dataclass(frozen=True)
class Heatmap:
    title: str
    values: Float[Tensor, "row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale
    axes: tuple[str, str]  # what the rows are, and the columns
    divider: int = 0  # a line before this column
    numbers: bool = False


@dataclass(frozen=True)
class Multiples:
    """Small matrices with the same axes and one scale."""

    title: str
    names: list[str]
    values: Float[Tensor, "name row column"]
    rows: list[str]
    columns: list[str]
    scale: Scale


@dataclass(frozen=True)
class Graph:
    title: str
    edges: list[Edge]
    columns: list[str]
    layers: int

    @staticmethod
    def place(node: tuple[str, int, int]) -> tuple[float, float]:
        """Across in positions, and up in layers."""
        kind, layer, position = node
        return position + 0.3 * (kind == "mlp"), layer + {"attn": 0.55, "mlp": 0.78}.get(kind, 1)


Panel = Strip | Heatmap | Multiples | Graph


@dataclass(frozen=True)
class Picture:
    panels: list[Panel]
    caption: str


def numbered(count: int) -> list[str]:
    return [str(k) for k in range(count)]


def head_map(title: str, values: Tensor, signed: bool) -> Heatmap:
    layers, heads = map(numbered, values.shape)
    return Heatmap(title, values, layers, heads, Scale.of(values, signed), ("layer", "head"))
