"""What a model itself computes at one position of each row, perhaps with activations changed."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.positions import Feed
from ...trace import pick
from ..adapters import Host
from ..capture import readout
from ..capture.norms import freeze
from ..intercept.hooks import Change, intercept
from ..intercept.stopping import EarlyStop
from ..structure.places import Place


def activation(
    host: Host,
    feed: Feed,
    positions: Sequence[int],
    place: Place | None = None,
    *,
    embedding: Change | None = None,
    changes: Mapping[str, Change] = {},
    unseen: Sequence[int | None] = (),
) -> Float[Tensor, "batch width"]:
    """Give the logits, or a place's activation.

    `changes` are by site. `unseen` is a position in each row that attention cannot see.
    """
    padded = feed[host.wiring.stacks[-1].name]
    at, lookups = padded.columns([[p] for p in positions]), 0
    values: Any = None
    stop = EarlyStop()

    def on_embedding(embedded: Tensor) -> Tensor | None:
        nonlocal lookups
        lookups += 1
        return embedding(embedded) if embedding else None

    def reach(shown: Tensor) -> None:
        nonlocal values
        assert place is not None
        values = (
            shown[:, None]
            if place.site is None and shown.ndim == 2
            else place.of(shown, padded.ids.shape)
        )
        stop.now()

    sites = list(changes.items())
    if place:
        sites.append((place.site or readout.input_site(host), reach))
    elif host.task.has_vocabulary and not host.hooks:
        # The unembedding of the other positions is a third of the pass. Hooks expect all of them.
        sites.append((f"{host.head.unembed}:in", lambda features: pick(features, at)))
    with host.running(), ExitStack() as hooks, stop:
        hooks.enter_context(intercept(host.embedding, "", on_embedding))
        for site, change in sites:
            hooks.enter_context(host.intercept(site, change))
        if any(p is not None for p in unseen):
            values = host.forward_hiding(feed, padded.marks(unseen))
        else:
            values = host.forward(feed)
        if place:
            raise AltiError(
                f"{place.name} never ran. Switch that hook on, or choose another place."
            )
    if embedding and lookups != 1:
        raise AltiError(
            f"{host.name} looked its tokens up {lookups} times, so its embeddings cannot be "
            "edited. Use a method that needs no gradient or erasure."
        )
    if values.ndim == 3:
        values = values[:, 0] if values.shape[1] == 1 else pick(values, at)[:, 0]
    if not values.isfinite().all():
        raise AltiError("The model's logits hold NaN or infinity. Use float32; check its weights.")
    return _lens(host, place, values.float()) if place and place.lens else values.float()


def _lens(
    host: Host, place: Place, stream: Float[Tensor, "batch d_model"]
) -> Float[Tensor, "batch d_vocab"]:
    place.require_stream()
    stream = stream[:, None]
    if (name := host.wiring.stacks[-1].final_norm) and place.layer is not None:
        stream = freeze(host, host.find(name), stream, None)(stream)
    columns = stream.new_zeros(len(stream), 1).long()
    return readout.rebuilt(host, None, stream, columns, 0).activation()[:, 0]


def logprobs(host: Host, feed: Feed, answer: list[int]) -> Float[Tensor, "batch target"]:
    """Give the log-probabilities of an answer whose tokens, but for the last, end each row."""
    padded = feed["decoder"]
    at = padded.columns([range(-len(answer), 0)] * len(padded.ids))
    with host.running(), ExitStack() as hooks:
        if not host.hooks:
            unembed = host.find(host.head.unembed)
            hooks.enter_context(intercept(unembed, "in", lambda features: pick(features, at)))
        logits = host.forward(feed)
    assert logits is not None
    logits = pick(logits, at) if host.hooks else logits
    return logits.float().log_softmax(-1)[:, range(len(answer)), answer]
