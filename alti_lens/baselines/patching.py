"""Restore a clean activation in the corrupted run, and give the change in what is explained.

The tests hold these against TransformerLens's own tools, which need prompts of one length.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from ..calls.call import Call, in_order
from ..calls.memory import Kept
from ..calls.questions import Question
from ..text.positions import Padded
from .trials import contrast, logits

Circuit = tuple[Float[Tensor, "layer head"], Float[Tensor, " src"]]
# By site: the first block's input, and then each layer's heads.
Activations = dict[str, Tensor]


@torch.no_grad()
def activation(
    call: Call, clean: Sequence[Question], corrupted: Sequence[Question]
) -> list[Circuit]:
    circuits: dict[int, Circuit] = {}
    n_heads = call.host.n_heads
    for group, good, bad, asked, before in _pairs(call, clean, corrupted):
        stream, *sites = before
        # Restoring a token that is the same in both changes nothing.
        differing = (good.ids != bad.ids).any(0).nonzero()[:, 0].tolist()
        patches = [(site, 2, n_heads, head) for site in sites for head in range(n_heads)]
        patches += [(stream, 1, bad.ids.shape[1], column) for column in differing]
        values = [contrast(logits(call, bad, asked), asked)]
        for (k,) in call.track([[k] for k in range(len(patches))], "patching"):
            site, axis, parts, part = patches[k]
            changes = {site: partial(_restored, before[site], axis, parts, part)}
            values.append(contrast(logits(call, bad, asked, changes=changes), asked))
        gains = (torch.stack(values[1:], 1) - values[0][:, None]).cpu()
        heads, tokens = gains[:, : len(sites) * n_heads], torch.zeros(bad.ids.shape)
        tokens[:, differing] = gains[:, len(sites) * n_heads :]
        circuits |= {
            k: (heads[b].view(-1, n_heads), tokens[b, bad.real(b)]) for b, k in enumerate(group)
        }
    return in_order(circuits)


def _restored(clean: Tensor, axis: int, parts: int, part: int, now: Tensor) -> Tensor:
    """With one of the equal `parts` of an axis as it is in the clean run."""
    width, now = now.shape[axis] // parts, now.clone()
    now.narrow(axis, part * width, width).copy_(clean.narrow(axis, part * width, width))
    return now


@torch.inference_mode(False)
def attribution(
    call: Call, clean: Sequence[Question], corrupted: Sequence[Question]
) -> list[Circuit]:
    """Activation patching to first order: the gradient times the change in the activation."""
    circuits: dict[int, Circuit] = {}
    for group, _, bad, asked, before in _pairs(call, clean, corrupted):
        with torch.enable_grad():
            values, live = _activations(call, bad, asked)
            slopes = torch.autograd.grad(values.sum(), list(live.values()))
        stream, *layers = (
            ((before[site] - live[site]).detach() * slope).float().flatten(2).cpu()
            for site, slope in zip(live, slopes, strict=True)
        )
        axes = "layer batch dest (head d_head) -> batch layer head"
        heads, tokens = reduce(layers, axes, "sum", head=call.host.n_heads), stream.sum(-1)
        circuits |= {k: (heads[b], tokens[b, bad.real(b)]) for b, k in enumerate(group)}
    return in_order(circuits)


def _pairs(
    call: Call, clean: Sequence[Question], corrupted: Sequence[Question]
) -> Iterator[tuple[list[int], Padded, Padded, list[Question], Activations]]:
    for group, feed in call.batches([{call.last: q.row} for q in clean], Kept(0, 0)):
        asked = [corrupted[k] for k in group]
        with torch.no_grad():
            _, before = _activations(call, feed[call.last], asked)
        yield group, feed[call.last], Padded.of([q.row for q in asked]), asked, before


def _activations(call: Call, padded: Padded, asked: list[Question]) -> tuple[Tensor, Activations]:
    stack, kept = call.host.wiring.stacks[0], {}
    sites = [
        f"{stack.blocks}.{layer}.{stack.attention[0].z}" for layer in range(call.host.n_layers)
    ]

    def keep(site: str, activation: Tensor) -> Tensor:
        kept[site] = (
            activation if activation.requires_grad else activation.detach().requires_grad_()
        )
        return kept[site].clone()

    changes = {site: partial(keep, site) for site in (f"{stack.blocks}.0.{stack.input}", *sites)}
    return contrast(logits(call, padded, asked, changes=changes), asked), kept
