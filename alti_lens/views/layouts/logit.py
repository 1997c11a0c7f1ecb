"""What a result of `al.alti_logit` shows."""

from dataclasses import replace

import torch

from ...results.logit import LogitResult
from .. import text
from ..panels import Bars, Heading, Heatmap, Panel, SelectionLink, head_map, numbered
from . import objective
from .common import (
    HEAD_NOTE,
    SINK_NOTE,
    Layout,
    Page,
    excerpt,
    figure,
    named_inputs,
    quoted,
    scale_for,
    token_strip,
)


def _heading(result: LogitResult) -> Heading:
    value, unit = float(result.logit), objective.unit(result)
    question = f"Why {objective.subject(result, objective.is_contrast(result) and value < 0)}?"
    meaning = f"A score is a part of the {unit}, by ALTI-Logit."
    opening, source = objective.verdict(result, value)
    if result.centred_logit is not None:
        unit, value = "centred logit", float(result.centred_logit)
        meaning += " The logit is centred: the mean logit, which a softmax ignores, is taken off."
        opening = _from_mean(result, value)
        source = objective.extreme(result, -1 if value < 0 else 1)
        if value < 0 and not result._is_difference:
            question = f"Why not {objective.subject(result)}?"
    if result.probability is not None and not result._is_difference:
        of_answer = f" of {quoted(result.answer)}" if result.incorrect else ""
        mean = "mean " if "mean" in result.info.derived else ""
        opening += f" The {mean}probability{of_answer} is {result.probability:.3g}."
    explanation = f"{meaning} {objective.colours(result)} {HEAD_NOTE}"
    given = named_inputs(excerpt(result), result.answer, result.incorrect)
    return Heading(question, f"{opening} {source}", unit, explanation, given)


def _from_mean(result: LogitResult, value: float) -> str:
    """Say how far a lone logit lies from the mean logit."""
    cap = ", before the soft cap" if result.soft_cap else ""
    if result._is_difference:
        return f"The centred logit differs by {figure(value)}{cap}."
    logit = "Its logit lies" if result.from_answer is None else "In all, its tokens' logits lie"
    return f"{logit} {figure(abs(value))} {'below' if value < 0 else 'above'} the mean logit{cap}."


def _tokens(result: LogitResult) -> list[Panel]:
    note = (
        "What the heads add by reading each position, routed: traced back through the lower "
        "layers to the input tokens that this position was made of."
    )
    return [token_strip(result, "Input", result.scores, True, note)]


def whole(result: LogitResult) -> Bars:
    """Return bars of the terms that sum to the objective."""
    notes = ["Biases are constants that belong to no token."]
    if "the sink" in result.terms:
        notes.append(SINK_NOTE)
    return Bars.of_terms("The whole", result.terms, " ".join([*notes, advice(result)]).strip())


def _terms(result: LogitResult) -> list[Panel]:
    mlps = [f"MLP{layer}" for layer in range(len(result.mlp))]
    note = "What each MLP writes directly towards the answer."
    return [whole(result), Bars("Each MLP", mlps, result.mlp, None, note, True, has_total=True)]


def advice(result: LogitResult) -> str:
    """Return a hint at another method if the MLPs outweigh the tokens and half of the logit."""
    terms = result.terms
    if abs(terms["MLPs"]) <= max(abs(terms["tokens"]), abs(sum(terms.values())) / 2):
        return ""
    return 'MLPs outweigh the tokens. al.attribute(..., method="frozen-linear") traces them too.'


def _layers(result: LogitResult) -> list[Panel]:
    title, values = "Each layer's attention, routed to the input", result.by_layer
    labels, axes = (numbered(len(values)), text.labels(result._tokens)), ("layer", "input token")
    return [Heatmap(title, values, *labels, scale_for(result, values, True), axes, result.n_source)]


def _heads(result: LogitResult) -> list[Panel]:
    note = "What each head writes directly towards the answer."
    if result._mixes_heads:
        return []
    if result.n_source:
        source, output = (
            side.sum(-1) for side in result.direct.tensor_split([result.n_source], -1)
        )
        maps = [
            head_map("Cross-attention heads", source, True, f"{note} These read the source."),
            head_map("Self-attention heads", output, True, f"{note} These read the output so far."),
        ]
    else:
        maps = [head_map("Heads", result.heads, True, note)]
    return [replace(heads, has_total=True) for heads in maps]


def _page(result: LogitResult) -> Page:
    """Link the tokens to the layers and heads that read them."""
    (tokens,), maps = _tokens(result), _heads(result)
    embedding = result.scores - result.by_layer.sum(0)
    is_source = torch.arange(len(result._tokens), device="cpu") < result.n_source
    sides = [is_source, ~is_source] if result.n_source else [~is_source]
    links = []
    for heads, side in zip(maps, sides, strict=False):
        assert isinstance(heads, Heatmap)
        direct = (result.direct * side).flatten(0, 1)
        of_head = {"from no input token": heads.values.flatten() - direct.sum(1)}
        of_token = {"the embedding": embedding, "moved by routing": result.scores - result.unrouted}
        if result.n_source:
            of_head, of_token["the other heads"] = {}, result.direct.sum((0, 1)) * ~side
        says = "What {} reads from each position, not routed"
        links.append(SelectionLink(heads, tokens, direct, says, others=of_head))
        says = "What each head reads from {}, not routed"
        links.append(SelectionLink(tokens, heads, direct.T, says, others=of_token))
    by_layer = torch.cat([embedding[None], result.by_layer])
    names = ["embedding", *(f"layer {k}" for k in range(len(result.by_layer)))]
    note = "The tokens' scores, by the layer that read them."
    layers = Bars("By layer", names, by_layer.sum(1), None, note, True, has_total=True)
    says = "The score of {}, by the layer that read it"
    links.append(SelectionLink(tokens, layers, by_layer.T, says))
    return [tokens, *maps, *_terms(result), layers], links


LAYOUT = Layout(
    _heading, {"tokens": _tokens, "terms": _terms, "layers": _layers, "heads": _heads}, _page
)
