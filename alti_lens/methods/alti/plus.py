"""ALTI+: how much each target token draws on the source, and on the target so far.

1. Run the model on the source and the target, with the target as the decoder's input.
2. Compute ALTI's matrix for every attention step: the encoder's, the decoder's and the
   cross-attention's, in which the residual is one more column.
3. Start from a one-hot row at each position that predicts a target token, and route it down the
   decoder. Each cross-attention step sends a share to the encoder's output.
4. Route those shares down the encoder. The result is `source`, and what stayed is `prefix`.

In a decoder-only model the prompt is the source, and the rows are those of ALTI's rollout.

Ferrando, Gállego, Alastruey, Escolano and Costa-jussà (2022), "Towards Opening the Black Box of
Neural Machine Translation: Source and Target Interpretations of the Transformer".
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ...equations.chain import Chain
from ...errors import AltiError, advice
from ...host.interventions.generation import generate
from ...kernels.buffers import return_freed_memory
from ...request import memory
from ...request.memory import MemoryNeeds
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
from .. import registry

_LOGIT_ROWS = 256  # How many positions' logits are made at once. Each is as wide as the vocabulary.


def explain(request: Request, rows: list[Row], wanted: list[Target]) -> list[PlusResult]:
    """Return ALTI+'s result for each source in `rows`, with its target in `wanted`."""
    examples = [_example(request, row, target) for row, target in zip(rows, wanted, strict=True)]
    request = request.for_shares()

    n_layers = request.host.n_layers
    if request.host.kind == "encoder-decoder":
        kept = MemoryNeeds(while_running=n_layers, in_result=n_layers // 2)
    else:
        kept = MemoryNeeds(while_running=3)
    results: dict[int, PlusResult] = {}
    for group, model_inputs in request.batches(examples, kept):
        pairs = [(rows[k], wanted[k]) for k in group]
        results.update(zip(group, _explain_batch(request, model_inputs, pairs), strict=True))
    return in_order(results)


def require_generator(request: Request) -> None:
    """Refuse an encoder, which has no target."""
    if request.host.kind not in registry.FUNCTIONS["alti_plus"].kinds:
        alti = advice("al.alti(model, text)", "--method alti")
        alti_logit = advice("al.alti_logit(model, text)", "--method alti-logit")
        raise AltiError(
            f"{request.host.name} is an encoder, which generates no target. Use "
            f"{alti}, or {alti_logit} for its prediction."
        )


def generated(request: Request, rows: list[Row], limit: int, language: str | None) -> list[Target]:
    """Return the model's own target for each row, of at most `limit` tokens."""
    is_decoder = request.host.kind == "decoder"
    if is_decoder and not request.rows_alone:
        request.require_one_row_under_hooks(len(rows), "Prompts are continued one at a time")
    if is_decoder or (request.keeps_user_batch and request.rows_alone):
        groups = [[k] for k in range(len(rows))]
    elif request.keeps_user_batch:
        groups = [list(range(len(rows)))]
    else:
        groups = request.group([len(row.ids) for row in rows])

    by_index: dict[int, Target] = {}
    for group in request.track(groups, "generating"):
        targets = generate(request.host, [rows[k] for k in group], limit, language)
        by_index.update(zip(group, targets, strict=True))
    return in_order(by_index)


def _example(request: Request, row: Row, target: Target) -> Example:
    """Return the input of each stack for one source and its target."""
    if request.host.kind == "encoder-decoder":
        return {"encoder": row, "decoder": Row(target.decoder_input)}
    # The last target token predicts nothing, but a cache of the whole text holds it.
    target_ids = target.decoder_input if request.cache is None else target.ids
    ids = row.ids + target_ids
    inputs.check(request.vocabulary, ids, "The source with its target")
    return {"decoder": replace(row, ids=ids)}


def _explain_batch(
    request: Request, model_inputs: ModelInputs, pairs: Sequence[tuple[Row, Target]]
) -> list[PlusResult]:
    has_encoder = request.host.kind == "encoder-decoder"
    decoder_inputs = model_inputs["decoder"]
    predicting = []  # For each row, the positions that predict its target's tokens.
    for row, target in pairs:
        first = 0 if has_encoder else len(row.shown) - 1
        predicting.append(range(first, first + len(target.ids)))
    columns = decoder_inputs.columns(predicting)

    # 1 and 2. Run the model, and compute each step's matrix.
    must_check_causality = request.keeps_user_batch or not request.host.causal
    chain = Chain(request.measure, request.rollout, is_output=True)
    if not has_encoder:
        # A decoder's result holds no matrices, so the chain may keep less than all of them.
        layer_bytes = memory.routed_bytes(request.host, *decoder_inputs.ids.shape)
        if not memory.is_ample(request.host.device, layer_bytes * request.host.n_layers):
            chain.keeps = "product"
        elif not must_check_causality:
            chain.keeps = "smaller"

    def consume(step: Step) -> None:
        if isinstance(step, EditStep):
            chain.add_edit(step)
        elif isinstance(step, AttentionStep):
            matrix = chain.add_attention(step, model_inputs[step.stack].ends)
            return_freed_memory(step.layer, step.output.shape[1], step.output.device)
            is_decoder_self = step.stack == "decoder" and not step.attention.cross
            if is_decoder_self and must_check_causality and matrix is not None:
                _check_causal(matrix, decoder_inputs, step.layer)

    head = request.capture(model_inputs, consume, columns=columns)
    assert head is not None

    # 3 and 4. Route a one-hot row from each predicting position. The encoder's columns come first.
    total_width = sum(padded.ids.shape[1] for padded in model_inputs.values())
    encoder_width = total_width - decoder_inputs.ids.shape[1]
    with torch.no_grad(), torch.autocast(request.host.device.type, enabled=False):
        logprobs = _logprobs(head, [target.ids for _, target in pairs])
        start = one_hot(columns + encoder_width, total_width).to(head.features)
        shares, edits = chain.route(start[:, None], "decoder", encoder_width)

    results = []
    for b, (row, target) in enumerate(pairs):
        n_target, n_source = len(target.ids), len(row.shown)
        is_real = torch.cat([padded.mask[b] for padded in model_inputs.values()])
        own = shares[b, 0, :n_target].cpu()[:, is_real]
        own = pad(own, (0, n_source + n_target - own.shape[1]))
        sink = None
        if request.has_sink:
            sink = own[:, 0].clone()
        history, layers = target.ids, NO_LAYERS
        if has_encoder:
            history, layers = target.decoder_input, _layer_fields(chain, model_inputs, b)
        results.append(
            PlusResult(
                source=cpu_copy(own[:, :n_source]),
                prefix=cpu_copy(own[:, n_source:]),
                logprob=logprobs[b],
                _sink=sink,
                **layers,
                n_forced=target.forced,
                edits=ByHook({name: cpu_copy(part[b, :n_target]) for name, part in edits.items()}),
                _target=request.vocabulary.tokens(target.ids),
                _history=request.vocabulary.tokens(history),
                **request.about(row),
            )
        )
    return results


def _layer_fields(chain: Chain, model_inputs: ModelInputs, b: int) -> dict[str, Any]:
    """Return the fields of `PlusResult` that hold every layer's matrices, for row `b`."""
    sources, targets = model_inputs["encoder"].real(b), model_inputs["decoder"].real(b)
    # A cross-attention matrix has one more column, for the residual.
    with_residual = [*model_inputs["encoder"].mask[b].nonzero()[:, 0].tolist(), -1]
    return {
        "encoder_self": _stack(chain.layers("encoder"), b, sources, sources),
        "decoder_self": _stack(chain.layers("decoder"), b, targets, targets),
        "cross": _stack(chain.layers("decoder", cross=True), b, targets, with_residual),
    }


def _stack(
    layers: list[Float[Tensor, "batch dest src"]],
    b: int,
    dests: slice | list[int],
    sources: slice | list[int],
) -> Float[Tensor, "layer dest src"]:
    """Stack row `b` of each layer's matrix on the CPU, and keep these rows and columns."""
    return cut(torch.stack([matrix[b].cpu() for matrix in layers]), dests, sources)


def _check_causal(matrix: Float[Tensor, "batch dest src"], padded: Padded, layer: int) -> None:
    """Refuse a decoder's matrix in which a token draws on a later one."""
    from_later = matrix.triu(1)
    if padded.sights:  # An image's tokens may see each other both ways.
        is_image = (padded.ids == padded.sights[0].token_id).to(matrix.device)
        from_later = from_later.masked_fill(is_image[:, :, None] & is_image[:, None], 0)
    if from_later[padded.mask.to(matrix.device)].any():
        raise AltiError(
            f"In layer {layer}, a token draws on later ones, so the target is not predicted from "
            "its past. Use a causal model, and hooks that keep the causal mask."
        )


def _logprobs(head: Readout, labels: list[list[int]]) -> list[Float[Tensor, " target"]]:
    """Return the log-probability of each row's labels."""
    if head.edits:
        return [cpu_copy(row) for row in map(token_logprobs, head.activation(), labels)]
    features = torch.cat([head.features[b, : len(ids)] for b, ids in enumerate(labels)])
    all_ids = torch.tensor([id for ids in labels for id in ids], device=features.device)
    chunks = [
        token_logprobs(replace(head, features=rows[None]).activation()[0], ids)
        for rows, ids in zip(features.split(_LOGIT_ROWS), all_ids.split(_LOGIT_ROWS), strict=True)
    ]
    by_row = torch.cat(chunks).split([len(ids) for ids in labels])
    return [cpu_copy(row) for row in by_row]
