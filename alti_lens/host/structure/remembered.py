"""What is cached about a model between calls. It is stored beside the model, never on it."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .wiring import Wiring

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class DiscoveredWiring:
    """A wiring that discovery found, with the state of the model that it is valid for."""

    wiring: Wiring
    structure: object  # The model's modules and numeric settings.
    scalars: list[Tensor]  # The model's one-element tensors that scaled a term.
    scalar_values: list[float]  # Their values at the time.

    def is_current(self, structure: object) -> bool:
        """Tell whether the model still has the same structure and scales."""
        if structure != self.structure:
            return False
        return self.scalar_values == [float(scalar) for scalar in self.scalars]


@dataclass
class Remembered:
    """Facts that are slow to find again. A reference to the model here would keep it alive."""

    # Held during each forward pass, since our hooks are on modules that all threads share.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # The result of the last discovery.
    discovery: DiscoveredWiring | None = None
    # By the model's name: its tokenizer, or None where it has none.
    tokenizers: dict[str, PreTrainedTokenizerBase | None] = field(default_factory=dict)
    # By the model's name: its image processor, or None where it has none.
    processors: dict[str, ProcessorMixin | None] = field(default_factory=dict)
    # By the model's name: an embedder's recipe, or None where it is no embedder.
    recipes: dict[str, Any] = field(default_factory=dict)
    # For a plain model from `al.load`: whether its texts get a BOS.
    prepends_bos: bool | None = None
    # For a norm: whether it subtracts the mean.
    centres: bool | None = None


_remembered: weakref.WeakKeyDictionary[nn.Module, Remembered] = weakref.WeakKeyDictionary()


def about(module: nn.Module) -> Remembered:
    """Return what is remembered about a model, or about one of its modules."""
    return _remembered.get(module) or _remembered.setdefault(module, Remembered())
