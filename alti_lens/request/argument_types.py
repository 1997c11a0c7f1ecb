"""Short names for the types of the public functions' arguments, which `help()` shows."""

from collections.abc import Callable, Mapping, Sequence, Set
from os import PathLike
from typing import Literal, Protocol

import numpy
from numpy.typing import NDArray
from torch import Tensor, nn

from ..results.circuit import Circuit
from ..text.boxes import Box


class PipelineLike(Protocol):
    """An object that holds a model, such as a Hugging Face pipeline."""

    @property
    def model(self) -> nn.Module: ...


class Cache(Protocol):
    """Activations by hook name, such as TransformerLens's `ActivationCache`."""

    def __getitem__(self, name: str, /) -> Tensor: ...


Model = nn.Module | PipelineLike
Tokenizer = Callable[..., object]  # A Hugging Face tokenizer, or a processor that holds one.
ChatOptions = Mapping[str, object]
Labels = Sequence[object]  # A label for each token, or such a list for each row.

Array = Tensor | NDArray[numpy.generic]
Mask = Array | Sequence[int] | Sequence[Sequence[int]]
Position = int | Sequence[int] | Tensor  # One for all rows, or one for each row.
Positions = Position | slice | Sequence[Position | slice]  # A row may have several.

Answers = str | int | Array | Set[str | int] | Sequence["Answers"] | None
Direction = Array | Sequence[float] | Sequence["Direction"]
RowMetric = Callable[[Tensor], Tensor] | Literal["logprob"] | None
Metrics = RowMetric | Sequence[RowMetric]

SpanMap = Mapping[str, str | int | slice | Sequence[int]]
NamedSpans = SpanMap | Sequence[SpanMap]
Passages = Sequence[str] | Mapping[str, str | Box]
Sources = str | Passages | Sequence[Passages]

Patching = Literal["noising", "denoising"]
Ablation = Literal["counterfactual", "mean", "pooled-mean", "zero"]
CircuitMetrics = Metrics | Literal["kl"]
HeadName = str | tuple[int, int]
# A node, an edge or a path. `Circuit.top` lists edges with their scores.
EdgeName = HeadName | tuple[HeadName, ...] | tuple[str, str, float]
CircuitLike = (
    Circuit
    | Mapping[EdgeName, float]
    | Mapping[str, Sequence[EdgeName]]
    | Mapping[int, Sequence[int]]
    | Sequence[EdgeName]
    | Array
    | str
    | PathLike[str]
)
