"""What a result of `al.alti` shows."""

from dataclasses import replace

import torch

from ...results.alti import AltiResult
from .. import text
from ..colours import Scale
from ..panels import Bars, Heading, Heatmap, Multiples, Panel, SelectionLink, Strip
from .common import SINK_NOTE, Layout, excerpt, leader, quoted, scale_for


def _heading(result: AltiResult) -> Heading:
    subject = "the text"
    if result.pos is not None:
        subject = quoted(text.labels(result._tokens)[result.pos])
    name, share = leader(result, result.scores)
    answer = f"Mostly {name}, with a share of {share:.2f}."
    if result._is_difference:
        answer = f"{name} gains most, by {share:.2f}."
    return Heading(f"Which tokens is {subject} made of?", answer, excerpt(result), "share of 1")


def _tokens(result: AltiResult) -> list[Panel]:
    """Return the input with its shares, and bars for the shares of the sink and of any edits."""
    note = "Each token's share in the last layer's vector, by ALTI through all layers."
    aside = result._tokens.sinks
    if result.pos is not None:
        aside = [*aside, result.pos]
    scale = Scale.beside(result.scores, result._is_difference, aside)
    panels: list[Panel] = [Strip("Input", result._tokens, result.scores, scale, note=note)]
    others = {}
    if result._sink is not None:
        others["sink"] = result.sink
    if result.edits:
        name = text.visible(f"your edits at {', '.join(result.edits)}")
        others[name] = torch.stack([*result.edits.values()]).sum()
    if others:
        note = SINK_NOTE if "sink" in others else ""
        panels.append(Bars("No token's", list(others), torch.stack([*others.values()]), note=note))
    return panels


def _page(result: AltiResult) -> tuple[list[Panel], list[SelectionLink]]:
    """Return the panels of `_tokens`, where selecting a token shows its row of the rollout."""
    panels = _tokens(result)
    tokens, *others = panels
    link = SelectionLink(tokens, tokens, result.rollout(), "What {} is made of", averages=True)
    # A merged or subtracted row no longer says what the sink and the edits hold.
    if others and not result.info.derived:
        link = replace(link, rest=others[0])
    if result.layers is not None and not result.info.derived:
        layers = map(result._calibrated_layer, range(len(result.layers)))
        link = replace(link, layers=torch.stack([*layers]))
    return panels, [replace(link, has_sink=result._has_sink_column)]


def _rollout(result: AltiResult) -> list[Panel]:
    values, names = result.rollout(), text.labels(result._tokens)
    scale, axes = scale_for(result, values, square=True), ("destination", "source")
    return [Heatmap("Rolled out over all layers", values, names, names, scale, axes)]


def _layers(result: AltiResult) -> list[Panel]:
    if result.layers is None:
        return []
    # The first layer is often so large that all others would be white, so use the median scale.
    scales = [scale_for(result, matrix, square=True) for matrix in result.layers]
    scale = replace(sorted(scales, key=lambda scale: scale.high)[len(scales) // 2], clipped=True)
    labels, names = [f"layer {k}" for k in range(len(scales))], text.labels(result._tokens)
    return [Multiples("Each layer, on the same axes", labels, result.layers, names, names, scale)]


LAYOUT = Layout(_heading, {"tokens": _tokens, "rollout": _rollout, "layers": _layers}, _page)
