"""Where in a run an objective is read: `at=`, by TransformerLens's names on every host."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError

Linear = tuple[Float[Tensor, "d_model width"], Float[Tensor, " width"] | None]


@dataclass(frozen=True)
class Place:
    name: str
    site: str | None = None  # where the model shows it. None: the unembedding's input.
    layer: int | None = None  # the block that holds it, in the last stack
    # The layer that makes it from the normalised stream, if it is not that stream itself.
    linear: Callable[[], Linear] | None = None
    part: slice | list[int] | None = None  # of a layer that makes several things at once
    # Where the site is a norm's input: that norm without its gain and bias.
    normalise: Callable[[Tensor], Tensor] | None = None
    lens: bool = False  # whether the model's head is applied to it

    @property
    def precedes_attention(self) -> bool:
        inside = self.name.partition(f".{self.layer}.")[2]
        return (
            bool(
                re.fullmatch(
                    r"hook_(resid_pre|in)|.*hook_([qkv]_input|attn_in|[qkv])|ln1\..*|.*attn\.[qkv]\.hook_out",
                    inside,
                )
            )
            and "cross" not in inside
        )

    def require_stream(self) -> None:
        if self.linear:
            raise AltiError(
                f"Tokens are read from the residual stream, and {self.name} is not that. Give "
                "metric= or direction=."
            )

    def of(self, activation: Tensor, shape: tuple[int, ...]) -> Float[Tensor, "batch dest width"]:
        """Give the site's activation, flat for each position."""
        flat = activation.reshape(*shape, -1)
        flat = flat if self.normalise is None else self.normalise(flat.float())
        return flat if self.part is None else flat[..., self.part]
