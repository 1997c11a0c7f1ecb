"""`Place`: the activation that `at=` names, in TransformerLens's words for every kind of model."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError

Linear = tuple[Float[Tensor, "d_model width"], Float[Tensor, " width"] | None]


_BEFORE_ATTENTION = re.compile(
    r"hook_(resid_pre|in)|.*hook_([qkv]_input|attn_in|[qkv])|ln1\..*|.*attn\.[qkv]\.hook_out"
)


@dataclass(frozen=True)
class Place:
    """An activation at which an objective is read, and how to get it from a forward pass."""

    name: str  # As the user wrote it.
    site: str | None = None  # Where to hook the model. None: the unembedding's input.
    layer: int | None = None  # The index of its block, in the last stack.
    # Returns the linear layer that makes the activation from the normalised residual stream.
    linear: Callable[[], Linear] | None = None
    part: slice | list[int] | None = None  # Its columns, if the site is a fused layer.
    # If the site is a norm's input: that norm, without its gain and bias.
    normalise: Callable[[Tensor], Tensor] | None = None
    lens: bool = False  # Whether the model's head is applied to it, as in the logit lens.

    @property
    def precedes_attention(self) -> bool:
        """Whether the activation is computed before its block's self-attention mixes tokens."""
        name_in_block = self.name.partition(f".{self.layer}.")[2]
        return bool(_BEFORE_ATTENTION.fullmatch(name_in_block)) and "cross" not in name_in_block

    def require_stream(self) -> None:
        """Refuse a place that is a linear layer's output, and so not the residual stream."""
        if self.linear:
            raise AltiError(
                f"Tokens are read from the residual stream, and {self.name} is not that. Give "
                "metric= or direction=."
            )

    def of(self, activation: Tensor, shape: tuple[int, ...]) -> Float[Tensor, "batch dest width"]:
        """Return this place's activation from the site's tensor. `shape` is (batch, positions)."""
        flat = activation.reshape(*shape, -1)
        if self.normalise is not None:
            flat = self.normalise(flat.float())
        if self.part is not None:
            flat = flat[..., self.part]
        return flat
