"""A model's own logits at one position of each row, with an optional edit of its embeddings."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..text import inputs
from ..text.inputs import Row
from ..trace import Stream, pick
from .adapters.base import Host
from .capture import readout

Edit = Callable[[Stream], Stream]


def embedding(host: Host) -> Any:
    """The module that looks tokens up, before positions are added."""
    if host.flavour == "plain":
        return host.inner.get_input_embeddings()
    return host.find("embed.embed") or host.find("embed")


def logits(
    host: Host,
    rows: Sequence[Row],
    positions: Sequence[int],
    edit: Edit | None = None,
    unseen: Sequence[int | None] = (),
) -> Float[Tensor, "batch d_vocab"]:
    """`unseen` is a place in each row that keeps its position, but that attention cannot see."""
    head, at = readout.wiring(host), torch.tensor(positions)[:, None]
    calls: list[None] = []

    def on_embedding(_module: Any, _args: Any, output: Tensor) -> Tensor:
        calls.append(None)
        return edit(output) if edit else output

    def narrow(_module: Any, args: Any) -> Any:
        return (pick(args[0], at), *args[1:])

    feed = inputs.pad(rows)
    hidden = torch.zeros_like(feed.mask)
    for line, place in zip(hidden, unseen, strict=False):
        if place is not None:
            line[place] = True

    def hide(_module: Any, _args: Any, scores: Tensor) -> Tensor:
        return scores.masked_fill(hidden[:, None, None].to(scores.device), -torch.inf)

    # The unembedding of the other positions is a third of the pass. Hooks expect all of them.
    narrows = head.predicts == "token" and not host.hooks
    with ExitStack() as hooks:
        hooks.enter_context(embedding(host).register_forward_hook(on_embedding))
        if narrows:
            hooks.enter_context(host.find(head.unembed).register_forward_pre_hook(narrow))
        stack = host.wiring.stacks[0]
        options = {}
        # TransformerLens counts positions by the mask, so a hole in it would move the later ones.
        if hidden.any() and host.flavour != "hooked":
            if (
                host.kind == "decoder"
                and "position_ids" in signature(host.inner.forward).parameters
            ):
                options["position_ids"] = (feed.mask.cumsum(1) - 1).to(host.device)
            feed = replace(feed, mask=feed.mask & ~hidden)
        elif hidden.any():
            for block in host.find(stack.blocks):
                hooks.enter_context(block.attn.hook_attn_scores.register_forward_hook(hide))
        found = host.forward({stack.name: feed}, **options)
    assert found is not None
    if edit and len(calls) != 1:
        raise AltiError(
            f"{host.name} looked its tokens up {len(calls)} times, so its embeddings cannot be "
            "edited. Use a method that needs no gradient or erasure."
        )
    if found.ndim == 3:
        found = found[:, 0] if found.shape[1] == 1 else pick(found, at)[:, 0]
    if not found.isfinite().all():
        raise AltiError("The model's logits hold NaN or infinity. Use float32; check its weights.")
    return found.float()
