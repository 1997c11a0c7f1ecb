"""ALTI-Logit: split a logit among heads and sources, and route each share to the input tokens.

    direct[l, h, j] = read(A_hpj * v_hj @ W_O[h])
    by_layer[l]     = direct[l].sum(0) @ R_(l-1)

`read` is the answer's direction pulled back through every frozen norm that lies above.
"""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..errors import AltiError
from ..trace import FrozenNorm, Positions, Readout, Step, Stream, pick
from .plus import through_layer
from .rollout import route

Ids = Int[Tensor, "batch query"]
Scalars = Float[Tensor, "batch query"]


@dataclass(frozen=True)
class Parts:
    """In an encoder-decoder, `src` is the source and then the decoder's input."""

    direct: Float[Tensor, "batch query layer head src"]
    patched: Float[Tensor, "batch query layer head"]
    mlp: Float[Tensor, "batch query layer"]
    embed: Scalars
    bias: Scalars
    logit: Scalars


def narrow(step: Step, positions: Positions) -> Step:
    """A step with only the explained positions as destinations: all that has to be kept."""
    attention = step.attention
    if attention is not None:
        attention = replace(
            attention,
            pattern=pick(attention.pattern.transpose(1, 2), positions).transpose(1, 2),
            norm=attention.norm.at(positions),
            patched=None if attention.patched is None else pick(attention.patched, positions),
        )
    return replace(
        step,
        residual=pick(step.residual, positions),
        output=pick(step.output, positions),
        attention=attention,
        local=None if step.local is None else pick(step.local, positions),
        norm=step.norm.at(positions),
    )


def decompose(
    steps: list[Step], readout: Readout, answer: Ids, incorrect: Ids, centred: bool
) -> Parts:
    """Walk the narrowed steps backwards.

    `incorrect` is -1 for a lone logit, which `centred` measures from the mean of all logits.
    """
    w, bias = _direction(readout, answer, incorrect, centred)
    logit = _dot(w, readout.features) + bias
    scale = w.norm(dim=-1) * readout.features.norm(dim=-1) + bias.abs()

    def through(norm: FrozenNorm, w: Stream) -> Stream:
        add(w, norm.bias)
        return norm.pull(w)

    def add(w: Stream, vector: Tensor | None) -> None:
        if vector is not None:
            bias.add_((w @ vector).to(bias.device))

    w = through(readout.norm, w.to(readout.dense.weight.device) if readout.dense else w)
    if readout.dense:
        w = w * readout.dense.gate
        add(w, readout.dense.bias)
        w = w @ readout.dense.weight.T

    layers = steps[-1].layer + 1
    heads = next(step.attention for step in steps if step.attention).pattern.shape[1]
    mlp = bias.new_zeros(*bias.shape, layers)
    patched = bias.new_zeros(*bias.shape, layers, heads)
    direct: dict[bool, list[Tensor]] = {True: [], False: []}
    for step in reversed(steps):
        w = through(step.norm, w.to(step.output.device))
        if step.local is not None:
            mlp[..., step.layer] = _dot(w, step.local)
        if (attention := step.attention) is None:
            continue
        u = through(attention.norm, w)
        add(u, attention.bias)
        # batch, query, head, d_head
        reads = (attention.W_O.float().flatten(0, 1) @ u.flatten(0, 1).T).T
        reads = reads.reshape(*u.shape[:2], heads, -1)
        by_head = reads.transpose(1, 2) @ attention.value.permute(0, 2, 3, 1) * attention.pattern
        direct[attention.cross].insert(0, by_head.transpose(1, 2).to(bias.device))
        if attention.patched is not None:
            patched[:, :, step.layer] += _dot(reads, attention.patched).to(bias.device)
        if attention.value_bias is not None:
            shares = attention.pattern.sum(-1).transpose(1, 2)
            bias += (shares * _dot(reads, attention.value_bias)).sum(-1).to(bias.device)

    parts = Parts(
        direct=torch.cat([torch.stack(found, 2) for found in direct.values() if found], -1),
        patched=patched,
        mlp=mlp,
        embed=_dot(w, steps[0].residual).to(bias.device),
        bias=bias + patched.sum((-2, -1)),
        logit=logit,
    )
    _check_sum(parts, readout.tolerance * scale)
    return parts


def by_layer(
    direct: Float[Tensor, "batch query layer src"],
    own: list[Float[Tensor, "batch dest src"]],
    cross: list[Float[Tensor, "batch dest src_and_residual"]],
    encoder: list[Float[Tensor, "batch src src"]],
) -> Float[Tensor, "batch query layer src"]:
    """Route every layer's shares down together, so that each matrix is read once."""
    _, queries, layers, _ = direct.shape
    sources = encoder[0].shape[-1] if encoder else 0
    rows = direct.transpose(1, 2).flatten(1, 2).clone()
    source, prefix = rows[..., :sources], rows[..., sources:]
    for layer in reversed(range(layers - 1)):
        above = slice((layer + 1) * queries, None)
        if cross:
            prefix[:, above], taken = through_layer(prefix[:, above], own[layer], cross[layer])
            source[:, above] += taken.to(rows.device)
        else:
            prefix[:, above] = route(prefix[:, above], [own[layer]])
    if encoder:
        source.copy_(route(source, encoder))
    return rows.unflatten(1, (layers, queries)).transpose(1, 2)


def _direction(
    readout: Readout, answer: Ids, incorrect: Ids, centred: bool
) -> tuple[Stream, Scalars]:
    W_U, b_U = readout.W_U.T, readout.b_U
    answer, incorrect = answer.to(W_U.device), incorrect.to(W_U.device)

    def difference(rows: Float[Tensor, "d_vocab d"]) -> Float[Tensor, "batch query d"]:
        lone = rows.mean(0, dtype=torch.float32) if centred and (incorrect < 0).any() else 0
        other = rows[incorrect].float().where(incorrect[..., None] >= 0, lone)
        return readout.scale * (rows[answer].float() - other)

    w = difference(W_U)
    return w, w.new_zeros(answer.shape) if b_U is None else difference(b_U[:, None])[..., 0]


def _dot(u: Float[Tensor, "*any d"], v: Float[Tensor, "*#any d"]) -> Float[Tensor, "*any"]:
    return (u * v).sum(-1)


def _check_sum(parts: Parts, allowed: Scalars) -> None:
    total = parts.direct.sum((-3, -2, -1)) + parts.mlp.sum(-1) + parts.embed + parts.bias
    error = (total - parts.logit).abs()
    if not (error <= allowed).all():
        raise AltiError(
            f"The parts miss the logit by {error.max():.3g}, so the attribution would be wrong. "
            "Use float32, and check for NaN weights and for hooks that edit in place."
        )
