"""Leave out the parts of a pass that an intervention cannot change, or that nothing reads.

That is only sound if each block passes nothing but the residual stream to the next. So a model runs
whole unless it is of a tested family, its blocks are the library's own, and it has no user's hook.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from ...kernels import skipping
from ..adapters import Host
from ..structure import weights


class Shortcuts:
    """The contexts in which a model skips work. They do nothing unless `are_sound`."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._blocks = [host.find(layer.block) for layer in host.layers()]
        self._n_outputs: int | None = None  # The length of a block's tuple, or 0 for a tensor.
        self._linears = functools.cache(_linears_in)

    @functools.cached_property
    def are_sound(self) -> bool:
        if self.host.hooks or not self.host.family.has_plain_ending:
            return False
        modules = (module for block in self._blocks for module in block.modules())
        with self.host.running():  # Another thread's shortcuts would look like a user's code.
            return all(map(weights.is_stock, modules))

    def watching(self) -> AbstractContextManager[object]:
        """Return a context in which a pass shows what a block returns, for `without_blocks`."""

        def note(_block: nn.Module, _args: object, output: Sized) -> None:
            self._n_outputs = 0 if isinstance(output, Tensor) else len(output)

        return self._blocks[0].register_forward_hook(note)

    def without_blocks(self, indices: Iterable[int]) -> AbstractContextManager[object]:
        """Return a context in which these blocks return their input."""

        def skip(*args: object, **kwargs: object) -> object:
            assert self._n_outputs is not None
            stream = (*args, *kwargs.values())[0]
            if not self._n_outputs:
                return stream
            return stream, *[None] * (self._n_outputs - 1)

        return self._replacing((self._blocks[index], skip) for index in indices)

    def without_products(self, modules: Iterable[nn.Module]) -> AbstractContextManager[object]:
        """Return a context in which the linear layers in these modules take their input as zero."""
        linears = (linear for module in modules for linear in self._linears(module))
        return self._replacing((linear, partial(skipping.bias_only, linear)) for linear in linears)

    def sharing_tokens(
        self, indices: Iterable[int], tokens: Callable[[], skipping.SharedTokens]
    ) -> AbstractContextManager[object]:
        """Return a context in which these blocks' linear layers share the current `tokens`."""

        def shared(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return tokens().apply(forward, x)

        linears = (linear for index in indices for linear in self._linears(self._blocks[index]))
        return self._replacing((linear, partial(shared, linear.forward)) for linear in linears)

    @contextmanager
    def _replacing(
        self, forwards: Iterable[tuple[nn.Module, Callable[..., object]]]
    ) -> Iterator[None]:
        with self.host.running(), ExitStack() as stack:
            if self.are_sound:
                for module, forward in dict(forwards).items():  # Layers may share a module.
                    stack.enter_context(skipping.forward_replaced(module, forward))
            yield


def _linears_in(module: nn.Module) -> list[nn.Module]:
    return [inner for inner in module.modules() if type(inner).__name__ in ("Linear", "Conv1D")]
