"""ALTI+: how much each target token draws on the source, and on the target so far."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ...equations.chain import Chain
from ...errors import AltiError
from ...host.interventions.generation import generate
from ...kernels.buffers import return_freed_memory
from ...request import memory
from ...request.memory import Kept
from ...request.request import Example, Request, cpu_copy, cut, in_order
from ...results import PlusResult
from ...results.edits import ByHook
from ...results.plus import NO_LAYERS
from ...text import inputs
from ...text.positions import ModelInputs, Padded, Row
from ...text.targets import Target
from ...trace import Readout, Step
from ...trace.readout import token_logprobs
from ...trace.steps import AttentionStep, EditStep


def explain(request: Request, rows: list[Row], wanted: list[Target]) -> list[PlusResult]:
    examples = [_example(request, *pair) for pair in zip(rows, wanted, strict=True)]
    request = request.for_shares()

    results: dict[int, PlusResult] = {}
    layers = request.host.n_layers
    kept = Kept(layers, layers // 2) if request.host.kind == "encoder-decoder" else Kept(3, 0)
    for group, model_inputs in request.batches(examples, kept):
        pairs = [(rows[k], wanted[k]) for k in group]
        results |= dict(zip(group, _explain(request, model_inputs, pairs), strict=True))
    return in_order(results)


def require_generator(request: Request) -> None:
    if request.host.kind == "encoder":
        raise AltiError(
            f"{request.host.name} is an encoder, which generates no target. Use "
            "al.alti(model, text), or al.alti_logit(model, text) for its prediction."
        )


def generated(request: Request, rows: list[Row], limit: int, language: str | None) -> list[Target]:
    if request.host.kind == "decoder":
        if not request.rows_alone:
            request.require_one_row_under_hooks(len(rows), "Prompts are continued one at a time")
        groups = [[k] for k in range(len(rows))]
    else:
        lengths = [len(row.ids) for row in rows]
        groups = [list(range(len(rows)))] if request.as_given else request.group(lengths)
        if request.as_given and request.rows_alone:
            groups = [[k] for k in range(len(rows))]
    said: dict[int, Target] = {}
    for group in request.track(groups, "generating"):
        said |= zip(
            group, generate(request.host, [rows[k] for k in group], limit, language), strict=True
        )
    return in_order(said)


def _example(request: Request, row: Row, target: Target) -> Example:
    if request.host.kind == "encoder-decoder":
        return {"encoder": row, "decoder": Row(target.decoder_input)}
    # The last target token predicts nothing, but a cache of the whole text holds it.
    ids = row.ids + (target.decoder_input if request.cache is None else target.ids)
    inputs.check(request.vocabulary, ids, "The source with its target")
    return {"decoder": replace(row, ids=ids)}


def _explain(
    request: Request, model_inputs: ModelInputs, pairs: Sequence[tuple[Row, Target]]
) -> list[PlusResult]:
    translates = request.host.kind == "encoder-decoder"
    spans = [(0 if translates else len(row.shown) - 1, len(target.ids)) for row, target in pairs]
    columns = model_inputs["decoder"].columns([range(first, first + size) for first, size in spans])
    must_check = request.as_given or not request.host.causal
    chain = Chain(request.measure, request.rollout, is_output=True)
    if not translates:
        held = (
            memory.routed_bytes(request.host, *model_inputs["decoder"].ids.shape)
            * request.host.n_layers
        )
        is_roomy = memory.is_ample(request.host.device, held)
        chain.keeps = "product" if not is_roomy else "matrix" if must_check else "smaller"

    def consume(step: Step) -> None:
        if isinstance(step, EditStep):
            chain.add_edit(step)
        elif isinstance(step, AttentionStep):
            matrix = chain.add_attention(step, model_inputs[step.stack].ends)
            return_freed_memory(step.layer, step.output)
            is_own = step.stack == "decoder" and not step.attention.cross
            if is_own and must_check and matrix is not None:
                _check_causal(matrix, model_inputs["decoder"], step.layer)

    head = request.capture(model_inputs, consume, columns=columns)
    assert head is not None
    *before, width = (padded.ids.shape[1] for padded in model_inputs.values())
    with torch.no_grad(), torch.autocast(request.host.device.type, enabled=False):
        logprobs = _logprobs(head, [target.ids for _, target in pairs])
        chosen = one_hot(columns + sum(before), sum(before) + width).to(head.features)
        shares, edits = chain.route(chosen[:, None], "decoder", sum(before))

    results = []
    for b, (row, target) in enumerate(pairs):
        size, n_source = len(target.ids), len(row.shown)
        rows = shares[b, 0, :size].cpu()[
            :, torch.cat([padded.mask[b] for padded in model_inputs.values()])
        ]
        rows = pad(rows, (0, n_source + size - rows.shape[1]))
        history = target.decoder_input if translates else target.ids
        results.append(
            PlusResult(
                source=cpu_copy(rows[:, :n_source]),
                prefix=cpu_copy(rows[:, n_source:]),
                logprob=logprobs[b],
                _sink=rows[:, 0].clone() if request.has_sink else None,
                **(_layers(chain, model_inputs, b) if translates else NO_LAYERS),
                n_forced=target.forced,
                edits=ByHook({name: cpu_copy(u[b, :size]) for name, u in edits.items()}),
                _target=request.vocabulary.tokens(target.ids),
                _history=request.vocabulary.tokens(history),
                **request.about(row),
            )
        )
    return results


def _layers(chain: Chain, model_inputs: ModelInputs, b: int) -> dict[str, Any]:
    sources, targets = model_inputs["encoder"].real(b), model_inputs["decoder"].real(b)
    with_residual = pad(model_inputs["encoder"].mask[b], (0, 1), value=True)
    return {
        "encoder_self": _stack(chain.layers("encoder"), b, sources, sources),
        "decoder_self": _stack(chain.layers("decoder"), b, targets, targets),
        "cross": _stack(chain.layers("decoder", cross=True), b, targets, with_residual),
    }


def _check_causal(matrix: Tensor, padded: Padded, layer: int) -> None:
    ahead = matrix.triu(1)
    if padded.sights:  # A picture's tokens may see each other both ways.
        is_seen = (padded.ids == padded.sights[0].token_id).to(matrix.device)
        ahead = ahead.masked_fill(is_seen[:, :, None] & is_seen[:, None], 0)
    if ahead[padded.mask.to(matrix.device)].any():
        raise AltiError(
            f"In layer {layer}, a token draws on later ones, so the target is not predicted from "
            "its past. Use a causal model, and hooks that keep the causal mask."
        )


def _stack(layers: list[Tensor], b: int, dests: Any, sources: Any) -> Tensor:
    return cut(torch.stack([matrix[b].cpu() for matrix in layers]), dests, sources)


def _logprobs(head: Readout, labels: list[list[int]]) -> list[Tensor]:
    """Give the labels' log-probabilities, a few at a time, since rows of logits are wide."""
    if head.edits:
        return [cpu_copy(u) for u in map(token_logprobs, head.activation(), labels)]
    features = torch.cat([head.features[b, : len(ids)] for b, ids in enumerate(labels)])
    flat = torch.tensor([id for ids in labels for id in ids], device=features.device)
    chunks = [
        token_logprobs(replace(head, features=rows[None]).activation()[0], ids)
        for rows, ids in zip(features.split(256), flat.split(256), strict=True)
    ]
    return [cpu_copy(part) for part in torch.cat(chunks).split([len(ids) for ids in labels])]
