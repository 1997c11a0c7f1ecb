"""Attention with a constant pattern, which is a linear map from the values to the heads' outputs.

The pattern is made a block at a time in both passes, so a long input never holds a whole one. The
values are shown for each head, since their gradient says what each head reads from each token.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...kernels.buffers import return_freed_memory
from ...kernels.patterns import ComputedPattern
from ...trace import StoredPattern
from .. import attention
from ..adapters import Host
from ..attention import Mixed, Watch
from ..structure.wiring import StackWiring
from .rules import with_gradient

# The heads of a group share their values, but each has its own gradient.
HeadValues = Float[Tensor, "batch group head_in_group src d_head"]


class FrozenAttention:
    """Freezes the pattern of each self-attention in one forward pass."""

    def __init__(self) -> None:
        # Each frozen attention's layer and values, in the order in which they ran.
        self.layers: list[StackWiring] = []
        self.values: list[HeadValues] = []
        self._n_finished = 0

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        """Return a context within which the model's self-attention is frozen."""
        watch = Watch(host)
        # Layers that share a block are hooked once.
        layers = {
            layer.block: layer for stack in host.wiring.stacks for layer in host.layers(stack)
        }
        with ExitStack() as hooks:
            for block, layer in layers.items():
                for wiring in layer.attention:
                    module = host.find(f"{block}.{wiring.module}")
                    end = host.find(f"{block}.{wiring.z}".partition(":")[0])
                    if module is None or end is None or wiring.cross or wiring.mixer:
                        continue
                    hooks.enter_context(watch.on(module, end, None, partial(self._freeze, layer)))
                    hooks.enter_context(host.intercept(f"{block}.{wiring.z}", self._count))
            yield

    def _count(self, _z: Tensor) -> None:
        self._n_finished += 1

    def _freeze(self, layer: StackWiring, mixed: Mixed) -> Tensor:
        """Return the heads' outputs, with a gradient that reaches the values alone."""
        pattern, output = mixed.pattern, mixed.output
        batch, heads, dests, _ = pattern.shape
        if isinstance(pattern, ComputedPattern) and pattern.shape.numel() < attention.SMALL:
            pattern = StoredPattern(pattern.block())
        value = mixed.value.transpose(1, 2)
        values = value[:, :, None].expand(-1, -1, heads // value.shape[1], -1, -1)
        if not values.requires_grad:  # A hook has replaced them by constants.
            values.requires_grad_()
        self.layers.append(layer)
        self.values.append(values)
        index, shape, dtype = len(self.layers), values.shape, values.dtype
        return_freed_memory(index, dests, output.device)

        def pull(gradient: Tensor) -> HeadValues:
            return_freed_memory(index, dests, gradient.device)
            at_values = pattern.pull(gradient.reshape(batch, heads, dests, -1))
            return at_values.to(dtype).reshape(shape)

        return with_gradient(values, output, pull)

    def require_every_layer(self) -> None:
        """Refuse a run in which some attention could not be taken apart."""
        if len(self.values) < self._n_finished:
            raise AltiError(f"An attention layer {attention.NO_PATTERN}")
