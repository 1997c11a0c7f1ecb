"""What a result of `al.alti_logit` shows."""

import torch

from ...results.logit import LogitResult
from .. import text
from ..panels import Bars, Heading, Heatmap, Panel, SelectionLink, head_map, numbered
from .common import SINK_NOTE, Layout, excerpt, leader, quoted, scale_for, token_strip


def _heading(result: LogitResult) -> Heading:
    subject = quoted(result.answer)
    if result.incorrect:
        subject += f" over {quoted(result.incorrect)}"
    unit = result._explains.objective
    if result.metric == "function":
        subject, unit = result.answer, "value"
    if result.at:
        subject += f" at {result.at}"
    name, score = leader(result, result.scores)
    total = f"{unit} of {result.logit:.2f}"
    if result.soft_cap:
        total += " before the soft cap"
    answer = f"Of the tokens, {name} adds most: {score:.2f}, to a {total}."
    if result.probability is not None and not result._is_difference:
        answer += f" The probability is {result.probability:.3g}."
    return Heading(f"Why {subject}?", answer, excerpt(result), unit)


def _tokens(result: LogitResult) -> list[Panel]:
    note = (
        "What the heads add by reading each position, routed: traced back through the lower "
        "layers to the input tokens that this position was made of."
    )
    return [token_strip(result, "Input", result.scores, True, note)]


def terms(result: LogitResult) -> list[Panel]:
    """Return bars of the terms that sum to the logit, and bars of each MLP's term."""
    parts = {"tokens": result.scores.sum(), "MLPs": result.mlp.sum()}
    parts |= {f"your edit at {text.visible(name)}": part for name, part in result.edits.items()}
    notes = []
    if result._sink is not None:
        parts["sink"] = result.sink
        notes.append(SINK_NOTE)
    biases = result.bias - sum(result.edits.values()) - result.sink
    if result.from_answer is not None:
        parts["the answer's earlier tokens"] = result.from_answer
        biases = biases - result.from_answer
    parts |= {"biases": biases, "= all": result.logit}
    note = " ".join([*notes, "Biases are constants that belong to no token.", advice(result)])
    mlps = [f"MLP{layer}" for layer in range(len(result.mlp))]
    return [
        Bars("The whole", list(parts), torch.stack([*parts.values()]), note=note.strip()),
        Bars("Each MLP", mlps, result.mlp, is_ranked=True),
    ]


def advice(result: LogitResult) -> str:
    """Return a hint at another method if the MLPs outweigh the tokens and half of the logit."""
    if result.mlp.sum().abs() <= max(result.scores.sum().abs(), result.logit.abs() / 2):
        return ""
    return 'MLPs hold most of it. al.attribute(..., method="frozen-linear") traces them too.'


def _layers(result: LogitResult) -> list[Panel]:
    title, values = "Each layer's attention, routed to the input", result.by_layer
    labels, axes = (numbered(len(values)), text.labels(result._tokens)), ("layer", "input token")
    return [Heatmap(title, values, *labels, scale_for(result, values, True), axes, result.n_source)]


def _heads(result: LogitResult) -> list[Panel]:
    note = "What each head writes directly towards the answer."
    if result._mixes_heads:
        return []
    if not result.n_source:
        return [head_map("Heads", result.heads, True, note)]
    cross_attention, self_attention = (
        side.sum(-1) for side in result.direct.tensor_split([result.n_source], -1)
    )
    return [
        head_map("Cross-attention heads", cross_attention, True, f"{note} These read the source."),
        head_map(
            "Self-attention heads", self_attention, True, f"{note} These read the output so far."
        ),
    ]


def _page(result: LogitResult) -> tuple[list[Panel], list[SelectionLink]]:
    """Link the tokens to the layers and heads that read them."""
    (tokens,), maps = _tokens(result), _heads(result)
    by_layer = torch.cat([(result.scores - result.by_layer.sum(0))[None], result.by_layer])
    names = ["embedding", *(f"layer {k}" for k in range(len(result.by_layer)))]
    note = "The tokens' scores, by the layer that read them."
    layers = Bars("By layer", names, by_layer.sum(1), note=note)
    links = [
        SelectionLink(tokens, layers, by_layer.T, "The score of {}, by the layer that read it")
    ]
    is_source = torch.arange(len(result._tokens), device="cpu") < result.n_source
    sides = [is_source, ~is_source] if result.n_source else [~is_source]
    for heads, side in zip(maps, sides, strict=False):
        direct = (result.direct * side).flatten(0, 1)
        links.append(
            SelectionLink(heads, tokens, direct, "What {} reads from each position, not routed")
        )
        links.append(
            SelectionLink(tokens, heads, direct.T, "What each head reads from {}, not routed")
        )
    return [tokens, *maps, *terms(result), layers], links


LAYOUT = Layout(
    _heading, {"tokens": _tokens, "terms": terms, "layers": _layers, "heads": _heads}, _page
)
