"""ALTI-Logit: split a logit among heads and sources, and route each share to the input tokens.

    direct[l, h, j] = read(A_hpj * v_hj @ W_O[h])
    by_layer[l]     = direct[l].sum(0) @ R_(l-1)

`read` is the answer's direction pulled back through every frozen norm that lies above.
"""

from dataclasses import dataclass, replace

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..trace import Columns, Edit, Objective, Step, StoredPattern, pick
from .objectives import along
from .plus import through_layer
from .rollout import route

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


def narrow(step: Step, columns: Columns) -> Step:
    """A step with only the explained columns as destinations: all that has to be kept."""
    attention = step.attention
    if attention is not None:
        rows = rearrange(
            attention.pattern.at(columns), "batch query head src -> batch head query src"
        )
        edit = attention.edit and Edit(*(pick(u, columns) for u in vars(attention.edit).values()))
        norm = attention.norm.at(columns)
        attention = replace(attention, pattern=StoredPattern(rows), norm=norm, edit=edit)
    return replace(
        step,
        residual=pick(step.residual, columns),
        output=pick(step.output, columns),
        attention=attention,
        local=None if step.local is None else pick(step.local, columns),
        norm=step.norm.at(columns),
    )


def decompose(steps: list[Step], objective: Objective) -> Parts:
    """Walk the narrowed steps backwards."""
    w, bias = objective.direction, objective.remainder.clone()
    layers = steps[-1].layer + 1
    heads = next(step.attention for step in steps if step.attention).pattern.shape[1]
    mlp = bias.new_zeros(*bias.shape, layers)
    patched = bias.new_zeros(*bias.shape, layers, heads)
    direct: dict[bool, list[Tensor]] = {True: [], False: []}
    for step in reversed(steps):
        w = w.to(step.output.device)
        bias += along(w, step.norm.bias).to(bias)
        w = step.norm.pull(w)
        mlp[..., step.layer] += along(w, step.local).to(bias)
        if (attention := step.attention) is None:
            continue
        u, pattern = attention.norm.pull(w), attention.pattern.block()
        bias += (along(w, attention.norm.bias) + along(u, attention.bias)).to(bias)
        reads = einsum(
            attention.W_O.float(),
            u,
            "head d_head d_model, batch query d_model -> batch query head d_head",
        )
        sent = einsum(
            reads,
            attention.value,
            "batch query head d_head, batch src head d_head -> batch head query src",
        )
        direct[attention.cross].insert(0, (pattern * sent).to(bias))
        if attention.edit:
            patched[:, :, step.layer] += along(reads, attention.edit.offset).to(bias)
        if attention.value_bias is not None:
            moved = along(reads, attention.value_bias)
            bias += einsum(
                pattern, moved, "batch head query src, batch query head -> batch query"
            ).to(bias)

    axes = "layer batch head query src -> batch query layer head src"
    parts = Parts(
        direct=torch.cat([rearrange(side, axes) for side in direct.values() if side], -1),
        patched=patched,
        mlp=mlp,
        embed=along(w, steps[0].residual).to(bias),
        bias=bias + patched.sum((-2, -1)),
        logit=objective.value,
    )
    _check_sum(parts, objective.rounding)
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
    rows = rearrange(direct, "batch query layer src -> batch (layer query) src").clone()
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
    return rearrange(rows, "batch (layer query) src -> batch query layer src", layer=layers)


def _check_sum(parts: Parts, allowed: Scalars) -> None:
    total = parts.direct.sum((-3, -2, -1)) + parts.mlp.sum(-1) + parts.embed + parts.bias
    error = (total - parts.logit).abs()
    if not (error <= allowed).all():
        raise AltiError(
            f"The parts miss the logit by {error.max():.3g}, so the attribution would be wrong. "
            "Use float32, and check for NaN weights and for hooks that edit in place."
        )
