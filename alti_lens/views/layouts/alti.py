"""What a result of `al.alti` shows."""

from dataclasses import replace
from typing import Any

import torch

from ...results.alti import AltiResult
from .. import text
from ..panels import Bars, Heading, Heatmap, Link, Multiples, Panel, Strip
from .common import SINK_NOTE, Layout, excerpt, leader, quoted, scale_for


def _heading(result: AltiResult) -> Heading:
    subject = "the text" if result.pos is None else quoted(text.labels(result._tokens)[result.pos])
    name, share = leader(result, result.scores)
    answer = f"Mostly {name}, with a share of {share:.2f}."
    if result._is_difference:
        answer = f"{name} gains most, by {share:.2f}."
    return Heading(f"Which tokens is {subject} made of?", answer, excerpt(result), "share of 1")


def _tokens(result: AltiResult) -> list[Panel]:
    note = "Each token's share in the last layer's vector, by ALTI through all layers."
    scale = scale_for(result, result.scores, own=result.pos)
    panels: list[Panel] = [Strip("Input", result._tokens, result.scores, scale, note=note)]
    others = {} if result._sink is None else {"sink": result.sink}
    if result.edits:
        others[f"your edits at {', '.join(result.edits)}"] = torch.stack(
            [*result.edits.values()]
        ).sum()
    if others:
        note = SINK_NOTE if "sink" in others else ""
        panels.append(
            Bars(
                "No token's",
                [*map(text.visible, others)],
                torch.stack([*others.values()]),
                note=note,
            )
        )
    return panels


def _page(result: AltiResult) -> tuple[list[Panel], list[Link]]:
    panels: Any = _tokens(result)
    # A merged or subtracted row no longer says what the sink and the edits hold.
    knows_rest = len(panels) > 1 and not result.info.derived
    layers = None
    if result.layers is not None and not result.info.derived:
        layers = torch.stack([*map(result._calibrated_layer, range(len(result.layers)))])
    link = Link(
        panels[0],
        panels[0],
        result.rollout(),
        "What {} is made of",
        averages=True,
        layers=layers,
        rest=panels[-1] if knows_rest else None,
        has_sink=result._has_sink_column,
    )
    return panels, [link]


def _rollout(result: AltiResult) -> list[Panel]:
    values, names, title = (
        result.rollout(),
        text.labels(result._tokens),
        "Rolled out over all layers",
    )
    return [
        Heatmap(
            title,
            values,
            names,
            names,
            scale_for(result, values, square=True),
            ("destination", "source"),
        )
    ]


def _layers(result: AltiResult) -> list[Panel]:
    if result.layers is None:
        return []
    # The first layer is often so large that all others would be white.
    scales = sorted(
        (scale_for(result, m, square=True) for m in result.layers), key=lambda s: s.high
    )
    scale = replace(scales[len(scales) // 2], clipped=True)
    labels, names = [f"layer {k}" for k in range(len(scales))], text.labels(result._tokens)
    return [Multiples("Each layer, on the same axes", labels, result.layers, names, names, scale)]


LAYOUT = Layout(_heading, {"tokens": _tokens, "rollout": _rollout, "layers": _layers}, _page)
