"""The plain description of an interactive view, which `script/` draws."""

import base64
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..text.tokens import Tokens
from . import text
from .panels import Strip

Scene = dict[str, Any]
ROOM = 1_600_000  # bytes for the matrices of one page; as text they take a third more


def passage(tokens: Tokens) -> dict[str, Any]:
    return {
        "pieces": text.running(tokens),
        "words": [k for k, word in enumerate(tokens.words()) for _ in word],
        "breaks": [k for k, piece in enumerate(tokens.pieces) if piece.endswith("\n")],
        "special": [k for k, special in enumerate(tokens.special) if special],
        "sinks": tokens.sinks,
        "direction": "rtl" if text.is_right_to_left(tokens) else "ltr",
    }


def numbers(values: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in values.nan_to_num(0).flatten().tolist()]


def packed(matrix: Float[Tensor, "row column"], room: int) -> dict[str, Any]:
    """Whole if it fits in `room` bytes. Otherwise the largest of each row and of each column."""

    def encoded(u: Tensor, kind: str) -> str:
        return base64.b64encode(u.numpy().astype(kind).tobytes()).decode()

    (rows, columns), sizes = matrix.shape, matrix.abs()
    shape = {"rows": rows, "columns": columns}
    if 4 * matrix.numel() <= room:
        return shape | {"values": encoded(matrix, "<f4"), "kept": 1}
    kept = sizes > 0
    if 8 * int(kept.sum()) > room:
        chosen = torch.zeros_like(kept)
        for axis, share in ((1, 0.75), (0, 0.25)):
            count = max(1, int(share * room / 8 / matrix.shape[1 - axis]))
            chosen.scatter_(axis, sizes.topk(count, axis, sorted=False).indices, True)
        kept &= chosen
    lost = float(sizes.masked_fill(kept, 0).sum())
    return shape | {
        "values": encoded(matrix[kept], "<f4"),
        "places": encoded(kept.flatten().nonzero(), "<u4"),
        "kept": 1 - lost / float(sizes.sum()) if lost else 1,
    }


def strips(panels: list[Strip], words: bool = False) -> Scene:
    return {
        "kind": "strips",
        "words": words,
        "strips": [
            {
                "title": strip.title,
                "text": passage(strip.tokens),
                "values": numbers(strip.values),
                "signed": strip.scale.low < 0,
                "mean": strip.is_rate,
                "top": strip.scale.high if strip.is_rate else 0,
            }
            for strip in panels
        ],
    }
