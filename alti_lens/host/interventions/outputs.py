"""Run a model, perhaps with some activations changed, and read its output at some positions."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...text.positions import ModelInputs, ragged
from ...trace import pick
from ...trace.readout import token_logprobs
from ..adapters import Host
from ..capture import readout
from ..capture.norms import freeze
from ..intercept.hooks import Change
from ..intercept.stopping import EarlyStop
from ..structure.places import Place


def activation(
    host: Host,
    model_inputs: ModelInputs,
    positions: Sequence[Sequence[int]],
    place: Place | None = None,
    *,
    changes: Mapping[str, Change] = {},
    unseen: Sequence[int | None] = (),
) -> Float[Tensor, "batch query width"]:
    """Return the logits, or a place's activation, at each row's positions.

    `changes` maps sites to hooks. `unseen` holds a position for each row, or None, that is hidden
    from attention.
    """
    padded = model_inputs[host.wiring.stacks[-1].name]
    columns, stop = padded.columns(positions), EarlyStop()
    values: Tensor | None = None

    def read_and_stop(tapped: Tensor) -> None:
        nonlocal values
        assert place is not None
        is_pooled = place.site is None and tapped.ndim == 2
        values = tapped if is_pooled else place.of(tapped, padded.ids.shape)
        stop.now()

    sites = list(changes.items())
    # Unembedding the other positions takes a third of the pass. But hooks expect every position.
    is_narrowed = not place and host.task.has_vocabulary and not host.hooks
    if place:
        sites.append((place.site or readout.input_site(host), read_and_stop))
    elif is_narrowed:
        sites.append((f"{host.head.unembed}:in", lambda features: pick(features, columns)))
    with host.running(), ExitStack() as hooks, stop:
        for site, change in sites:
            hooks.enter_context(host.intercept(site, change))
        if any(position is not None for position in unseen):
            values = host.forward_hiding(model_inputs, padded.marks(unseen))
        else:
            values = host.forward(model_inputs)
        if place:
            raise AltiError(
                f"{place.name} never ran. Switch that hook on, or choose another place."
            )
    assert values is not None
    if values.ndim == 2:
        values = values[:, None]
    elif not is_narrowed and values.shape[1] > 1:
        values = pick(values, columns)
    if not values.isfinite().all():
        raise AltiError("The model's logits hold NaN or infinity. Use float32; check its weights.")
    if place and place.lens:
        return _lens(host, place, values.float())
    return values.float()


def _lens(
    host: Host, place: Place, stream: Float[Tensor, "batch query d_model"]
) -> Float[Tensor, "batch query d_vocab"]:
    """Apply the model's head to a residual stream, as if it were the last layer's output."""
    place.require_stream()
    final_norm = host.wiring.stacks[-1].final_norm
    if final_norm and place.layer is not None:
        stream = freeze(host, host.find(final_norm), stream.detach(), None).live(stream)
    columns = ragged([list(range(stream.shape[1]))] * len(stream))
    return readout.rebuilt(host, None, stream, columns, 0).activation()


def logprobs(
    host: Host, model_inputs: ModelInputs, answer: list[int]
) -> Float[Tensor, "batch target"]:
    """Return the log-probability of each answer token.

    Each row must end with the answer, less its last token.
    """
    positions = [range(-len(answer), 0)] * len(model_inputs["decoder"].ids)
    return token_logprobs(activation(host, model_inputs, positions), answer)
