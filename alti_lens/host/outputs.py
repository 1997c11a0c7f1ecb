"""A model's own logits at one position of each row, perhaps with some activations changed."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from jaxtyping import Float
from torch import Tensor

from ..errors import AltiError
from ..text.positions import Padded
from ..trace import pick
from .adapters import Host
from .hooks import Change, intercept


def logits(
    host: Host,
    padded: Padded,
    positions: Sequence[int],
    *,
    embedding: Change | None = None,
    changes: Mapping[str, Change] = {},
    unseen: Sequence[int | None] = (),
) -> Float[Tensor, "batch d_vocab"]:
    """`changes` are by site. `unseen` is a position in each row that attention cannot see."""
    at, lookups = padded.columns([[p] for p in positions]), 0

    def on_embedding(embedded: Tensor) -> Tensor | None:
        nonlocal lookups
        lookups += 1
        return embedding(embedded) if embedding else None

    # The unembedding of the other positions is a third of the pass. Hooks expect all of them.
    if host.head.predicts == "token" and not host.hooks:
        changes = {**changes, f"{host.head.unembed}:in": lambda features: pick(features, at)}
    with host.running(), ExitStack() as hooks:
        hooks.enter_context(intercept(host.embedding, "", on_embedding))
        for site, change in changes.items():
            path, _, part = site.partition(":")
            hooks.enter_context(intercept(host.find(path), part, change))
        if any(p is not None for p in unseen):
            values = host.forward_hiding({host.kind: padded}, padded.marks(unseen))
        else:
            values = host.forward({host.kind: padded})
    assert values is not None
    if embedding and lookups != 1:
        raise AltiError(
            f"{host.name} looked its tokens up {lookups} times, so its embeddings cannot be "
            "edited. Use a method that needs no gradient or erasure."
        )
    if values.ndim == 3:
        values = values[:, 0] if values.shape[1] == 1 else pick(values, at)[:, 0]
    if not values.isfinite().all():
        raise AltiError("The model's logits hold NaN or infinity. Use float32; check its weights.")
    return values.float()
