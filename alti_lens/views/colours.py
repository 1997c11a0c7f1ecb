"""Two scales that stay apart for colour-blind readers. The colours are ColorBrewer's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

_SIGNED = ("2166ac", "67a9cf", "d1e5f0", "ffffff", "fddbc7", "ef8a62", "b2182b")
_UNSIGNED = ("ffffff", "dadaeb", "9e9ac8", "6a51a3", "3f007d")
LEVELS = 255  # Odd, so that zero has a level of its own.
INK, PAPER, RULE, BAND = "#1a1a1a", "#ffffff", "#b0b0b0", "#f3f3f3"
# For kinds of line, after Okabe and Ito.
_LINE_COLOURS = {"query": "#d55e00", "key": "#009e73", "value": "#0072b2", "attention": "#0072b2"}
_LINE_COLOURS |= {"circuit": "#0072b2", "95% interval": "#0072b2", "random circuit": "#d55e00"}
_LINE_COLOURS |= {"positive": "#d55e00", "negative": "#0072b2"}


def _interpolate(anchors: tuple[str, ...]) -> list[str]:
    """Return `LEVELS` colours that run evenly through the anchors."""
    table = torch.tensor(
        [list(bytes.fromhex(a)) for a in anchors], dtype=torch.float32, device="cpu"
    )
    ramp = torch.nn.functional.interpolate(table.T[None], LEVELS, mode="linear", align_corners=True)
    return ["#" + bytes(rgb).hex() for rgb in ramp[0].T.round().int().tolist()]


_PALETTES = {True: _interpolate(_SIGNED), False: _interpolate(_UNSIGNED)}


@dataclass(frozen=True)
class Scale:
    """A map from numbers to colours. A scale with a negative `low` is centred on zero."""

    low: float
    high: float
    clipped: bool = False  # whether some values lie beyond the scale
    own_palette: tuple[str, ...] = ()

    @classmethod
    def up_to(cls, top: float, signed: bool, clipped: bool = False) -> "Scale":
        """Return the scale that ends at `top`, and starts at `-top` if signed or else at 0."""
        return cls(-top if signed else 0.0, top, clipped)

    @classmethod
    def of(cls, values: Float[Tensor, "..."], signed: bool) -> "Scale":
        """Return the scale that covers all the values."""
        return cls.up_to(float(values.nan_to_num(0).abs().max()) or 1.0, signed)

    @classmethod
    def beside(
        cls, values: Float[Tensor, "..."], signed: bool, aside: Sequence[int], square: bool = False
    ) -> "Scale":
        """Return a scale that ignores the columns `aside`, and the diagonal if `square`.

        Those entries are often so large that all the others would be white.
        """
        full_scale = cls.of(values, signed)
        sizes = values.nan_to_num(0).abs()
        sizes[..., list(aside)] = 0
        if square:
            sizes.diagonal(dim1=-2, dim2=-1).zero_()
        sizes = sizes[sizes > 0]
        if not sizes.numel():
            return full_scale
        rank = len(sizes)
        if values.ndim > 1:
            # Ignore the largest 4% too: a causal matrix's first rows have few sources to share.
            rank -= len(sizes) // 25
        top = 1.25 * float(sizes.kthvalue(rank).values)
        if top >= full_scale.high:
            return full_scale
        return cls.up_to(top, signed, clipped=True)

    @property
    def palette(self) -> Sequence[str]:
        return self.own_palette or _PALETTES[self.low < 0]

    def levels(self, values: Float[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
        """Return each value's index in the palette."""
        share = (values.nan_to_num(0) - self.low) / (self.high - self.low)
        return (share.clamp(0, 1) * (LEVELS - 1)).round().long()

    def colours(self, values: Float[Tensor, " value"]) -> list[str]:
        palette = self.palette
        return [palette[level] for level in self.levels(values).tolist()]


def ink(background: str) -> str:
    """Choose black or white, whichever has more contrast."""
    red, green, blue = ((channel / 255) ** 2.2 for channel in bytes.fromhex(background[1:]))
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000000" if luminance > 0.179 else "#ffffff"


def of_kind(kind: str) -> str:
    """Return the colour of a kind of line."""
    return _LINE_COLOURS.get(kind, "#8a8a8a")
