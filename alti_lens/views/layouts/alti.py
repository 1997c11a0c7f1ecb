"""What a result of `al.alti` shows."""

from dataclasses import replace

import torch

from ...results.alti import AltiResult
from .. import text
from ..colours import Scale
from ..panels import Heading, Heatmap, Multiples, Panel, SelectionLink
from .common import (
    Layout,
    Page,
    excerpt,
    explain_shares,
    finding,
    named_inputs,
    other_terms,
    quoted,
    scale_for,
    token_strip,
)

_MEANING = (
    "A token's share says how much of the last layer's vector there comes from that token, by ALTI "
    "through all layers. The shares sum to 1, and do not depend on any answer."
)


def _heading(result: AltiResult) -> Heading:
    subject = "the text"
    if result.pos is not None:
        subject = quoted(text.label_at(result._tokens, result.pos))
    answer = finding(result, "the largest gain" if result._is_difference else "the largest share")
    explanation, given = explain_shares(result, _MEANING), named_inputs(excerpt(result))
    return Heading(f"Which tokens is {subject} made of?", answer, "share of 1", explanation, given)


def _tokens(result: AltiResult) -> list[Panel]:
    note = "Each token's share in the last layer's vector."
    aside = result._tokens.sinks
    if result.pos is not None:
        aside = [*aside, result.pos]
    strip = token_strip(result, "Input", result.scores, False, note, other_terms(result))
    return [replace(strip, scale=Scale.beside(result.scores, result._is_difference, aside))]


def _page(result: AltiResult) -> Page:
    """Return the input, where selecting a token shows its row of the rollout."""
    (tokens,) = _tokens(result)
    link = SelectionLink(tokens, tokens, result.rollout(), "What {} is made of", averages=True)
    lacking = ["your edits"] if result.edits else []
    if result._sink is not None and not result._has_sink_column:
        lacking.insert(0, "the sink")
    if lacking:
        link = replace(link, remainder=(" and ".join(lacking), 0 if result._is_difference else 1))
    if result.layers is not None and not result.info.derived:
        layers = map(result._calibrated_layer, range(len(result.layers)))
        link = replace(link, layers=torch.stack([*layers]))
    return [tokens], [replace(link, has_sink=result._has_sink_column)]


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
