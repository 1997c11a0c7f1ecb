"""Two scales that stay apart for colour-blind readers. The colours are ColorBrewer's."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SIGNED = ("2166ac", "67a9cf", "d1e5f0", "ffffff", "fddbc7", "ef8a62", "b2182b")
_UNSIGNED = ("ffffff", "dadaeb", "9e9ac8", "6a51a3", "3f007d")
LEVELS = 255  # Odd, so that zero has a level of its own.
INK, PAPER, RULE = "#1a1a1a", "#ffffff", "#b0b0b0"
# For kinds of line, after Okabe and Ito.
_KINDS = {"query": "#d55e00", "key": "#009e73", "value": "#0072b2", "attention": "#0072b2"}
_KINDS |= {"circuit": "#0072b2", "95% interval": "#0072b2", "MLP": "#d55e00"}


def _ramp(anchors: tuple[str, ...]) -> list[str]:
    table = torch.tensor(
        [list(bytes.fromhex(a)) for a in anchors], dtype=torch.float32, device="cpu"
    )
    ramp = torch.nn.functional.interpolate(table.T[None], LEVELS, mode="linear", align_corners=True)
    return ["#" + bytes(rgb).hex() for rgb in ramp[0].T.round().int().tolist()]


_PALETTES = {True: _ramp(_SIGNED), False: _ramp(_UNSIGNED)}


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    clipped: bool = False  # whether some values lie beyond it
    own_palette: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: Tensor, signed: bool) -> "Scale":
        top = float(values.nan_to_num(0).abs().max()) or 1.0
        return cls(-top if signed else 0.0, top)

    @classmethod
    def beside(
        cls, values: Tensor, signed: bool, aside: Sequence[int], square: bool = False
    ) -> "Scale":
        """Make a scale that the columns `aside`, and a `square` matrix's diagonal, cannot
        wash out.
        """
        whole, rest = cls.of(values, signed), values.nan_to_num(0).abs()
        rest[..., list(aside)] = 0
        if square:
            rest.diagonal(dim1=-2, dim2=-1).zero_()
        if not (rest := rest[rest > 0]).numel():
            return whole
        # A matrix has other outliers too: a causal one's first rows have few sources to share.
        rank = len(rest) - len(rest) // 25 * (values.ndim > 1)
        top = 1.25 * float(rest.kthvalue(rank).values)
        return whole if top >= whole.high else cls(-top if signed else 0.0, top, True)

    @property
    def palette(self) -> Sequence[str]:
        return self.own_palette or _PALETTES[self.low < 0]

    def levels(self, values: Tensor) -> Tensor:
        share = (values.nan_to_num(0) - self.low) / (self.high - self.low)
        return (share.clamp(0, 1) * (LEVELS - 1)).round().long()

    def colours(self, values: Tensor) -> list[str]:
        palette = self.palette
        return [palette[level] for level in self.levels(values).tolist()]


def ink(background: str) -> str:
    """Choose black or white, whichever has more contrast."""
    red, green, blue = ((channel / 255) ** 2.2 for channel in bytes.fromhex(background[1:]))
    return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 else "#ffffff"


def of_kind(kind: str) -> str:
    return _KINDS.get(kind, "#8a8a8a")
