"""Make a model's modules skip work whose result is known already, or is never read.

A hook cannot keep a module from running, so these contexts replace its `forward` for a while.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn

_WORTHWHILE = 0.85  # With more of the tokens than this, gathering them costs what it saves.


@contextmanager
def forward_replaced(module: nn.Module, replacement: Callable[..., object]) -> Iterator[None]:
    """Make this thread's calls of a module run `replacement`. The module's hooks still run.

    The module must have its class's `forward`, and no other thread may replace that meanwhile.
    """
    owner, original = threading.get_ident(), module.forward

    def forward(*args: object, **kwargs: object) -> object:
        chosen = replacement if threading.get_ident() == owner else original
        return chosen(*args, **kwargs)

    vars(module)["forward"] = forward  # A bridge would pass `setattr` on to the module it wraps.
    try:
        yield
    finally:
        del vars(module)["forward"]


def bias_only(linear: Any, x: Float[Tensor, "*any d_in"]) -> Float[Tensor, "*any d_out"]:
    """Return what a `Linear` or `Conv1D` layer outputs for zeros of the shape of `x`."""
    if linear.bias is None:
        return x.new_zeros(*x.shape[:-1], linear.out_features)
    return linear.bias.to(x).repeat(*x.shape[:-1], 1)


class SharedTokens:
    """Applies a linear layer to some tokens of a batch, and copies the outputs to the others.

    `sources` has the token whose output each token takes, as an index into the flattened batch.
    """

    def __init__(self, sources: Int[Tensor, "batch dest"]) -> None:
        self.computed, self.copies = sources.unique(return_inverse=True)

    def apply(self, linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return `linear(x)`. An input that is not laid out by row and position runs whole."""
        is_by_token = x.shape[:-1] == self.copies.shape
        if not is_by_token or len(self.computed) > _WORTHWHILE * self.copies.numel():
            return linear(x)
        outputs = linear(x.flatten(0, 1).index_select(0, self.computed.to(x.device)))
        copied = outputs.index_select(0, self.copies.flatten().to(x.device))
        return copied.unflatten(0, self.copies.shape)
