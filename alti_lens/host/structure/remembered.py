"""All that is kept about a model between calls. It is kept beside the model, never on it."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class Remembered:
    """What is slow to find out again. It must not refer to the model, which would never die."""

    # Held round each forward pass, since our hooks are on modules that all threads share.
    lock: threading.RLock = field(default_factory=threading.RLock)
    # The wiring that discovery found, with the state of the model that it holds for.
    discovery: Any = None
    # By the model's name: its tokenizer, or None where it has none.
    tokenizers: dict[str, Any] = field(default_factory=dict)
    # By the model's name: its processor of pictures, or None where it has none.
    processors: dict[str, Any] = field(default_factory=dict)
    # By the model's name: an embedder's recipe, or None where it is no embedder.
    recipes: dict[str, Any] = field(default_factory=dict)
    # For a plain model from `al.load`: whether its texts get a BOS.
    prepends_bos: bool | None = None
    # For a norm: whether it takes the mean out.
    centres: bool | None = None


_remembered: weakref.WeakKeyDictionary[nn.Module, Remembered] = weakref.WeakKeyDictionary()


def about(module: nn.Module) -> Remembered:
    """Give what is remembered about a model, or about one of its modules."""
    return _remembered.get(module) or _remembered.setdefault(module, Remembered())
