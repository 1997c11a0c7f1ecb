"""Hooks that set neurons and features in every call of a model, also while it generates."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...errors import AltiError, warn
from ..adapters import Host
from ..intercept.hooks import Change
from .units import Activations, Node, Shape, Units

Value = float | Tensor | Callable[[Tensor], Tensor | float]


class _LayerEdits:
    """The edits of one layer's neurons, or of one dictionary's features."""

    def __init__(self, layer: int, values: Mapping[Node, Value]) -> None:
        self.layer, self.values = layer, values
        self.shape: Shape = ()
        self.start = 0  # The number of earlier positions, which a key-value cache holds.
        self.applied: set[Node] = set()

    def enter_block(self, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note which positions this call of the block computes."""
        arguments = [*args, *kwargs.values()]
        self.shape, self.start = tuple(arguments[0].shape[:2]), 0
        for argument in arguments:
            if hasattr(argument, "get_seq_length"):
                self.start = int(argument.get_seq_length(self.layer))
            elif hasattr(argument, "past_keys"):
                self.start = argument.past_keys.shape[1]

    def __call__(self, activations: Activations) -> Activations:
        edited = activations.clone()
        for node, value in self.values.items():
            columns: int | slice = slice(None)
            if node.position is not None:
                columns = node.position - self.start
                if not 0 <= columns < activations.shape[1]:
                    continue
            self.applied.add(node)
            if callable(value):
                edited[:, columns, node.unit] = value(edited[:, columns, node.unit].clone())
            else:
                edited[:, columns, node.unit] = value
        return edited


def _refuse_left_padding(_module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) > 1 and not mask[:, 0].all():
        raise AltiError(
            "This batch is padded on the left, so a node's position is another token in each row. "
            "Pad on the right, run one row at a time, or leave the position out of the name."
        )


def _as_users_hook(host: Host, site: str, change: Change) -> RemovableHandle:
    """Hook a site in such a way that our own functions follow the hook as a user's edit."""

    def on_items(items: Any) -> Any:
        if isinstance(items, torch.Tensor):
            return change(items)
        replacement = change(items[0])
        return None if replacement is None else (replacement, *items[1:])

    def hook(_module: nn.Module, *values: Any) -> Any:
        return on_items(values[-1])  # The inputs for a pre-hook, and otherwise the output.

    hook.__module__ = "al.edit"  # Hooks of this package's modules are taken to edit nothing.
    path, _, part = site.partition(":")
    if part == "in":
        return host.find(path).register_forward_pre_hook(hook)
    return host.find(path).register_forward_hook(hook)


@contextmanager
def edited(host: Host, values: Mapping[Node, Value]) -> Iterator[None]:
    """Return a context within which the model runs with these nodes changed."""
    by_prefix = defaultdict[str, dict[Node, Value]](dict)
    for node, value in values.items():
        by_prefix[node.units.prefix][node] = value
    all_edits = []
    with ExitStack() as hooks:
        for layer_values in by_prefix.values():
            units: Units = next(iter(layer_values)).units
            edits = _LayerEdits(units.layer, layer_values)
            all_edits.append(edits)
            block = host.find(host.layers()[units.layer].block)
            hooks.enter_context(
                block.register_forward_pre_hook(edits.enter_block, prepend=True, with_kwargs=True)
            )
            for site, change in units.editing(edits, partial(getattr, edits, "shape")):
                hooks.enter_context(_as_users_hook(host, site, change))
        if any(node.position is not None for node in values):
            # HookedTransformer makes its own mask, and passes it to each block.
            reader = host.inner or host.find(host.layers()[0].block)
            hooks.enter_context(
                reader.register_forward_pre_hook(_refuse_left_padding, with_kwargs=True)
            )
        yield
    for edits in all_edits:
        for node in edits.values:
            if edits.shape and node not in edits.applied:
                warn(f"No input reached {node.name}, so that edit changed nothing.")
