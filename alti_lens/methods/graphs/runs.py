"""Linearised runs that record the units, and that may cut the gradient where units write."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...errors import AltiError
from ...host.interventions.units import Activations, Units
from ...host.linear import run as linear
from ...host.linear.rules import Rules
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import Padded

TOKENS = "tokens"  # The key of the first block's input, beside the units' prefixes.


@dataclass
class Recorded:
    """What one run recorded. Units are keyed by their prefix, in the order in which they ran."""

    activations: dict[str, Activations] = field(default_factory=dict)
    written: dict[str, Tensor] = field(default_factory=dict)
    heads: dict[str, Tensor] = field(default_factory=dict)  # `hook_z`, by the layer's index.


def record(
    request: Request,
    question: Question,
    all_units: Sequence[Units],
    rules: Rules,
    cut: Literal["nothing", "units", "units and heads"],
) -> tuple[linear.LinearisedRun, Recorded]:
    """Run one question. The model continues from a new leaf wherever the gradient is cut."""
    host, recorded = request.host, Recorded()
    model_inputs = {request.last: Padded.of([question.row])}
    shape = 1, len(question.row.ids)
    kept: list[Tensor] = []

    def read(units: Units, x: Tensor) -> None:
        if units.prefix in recorded.activations:
            raise AltiError(
                f"Layer {units.layer} ran twice, so its neurons have no one name. Use al.attribute."
            )
        with torch.set_grad_enabled(cut == "units"):
            recorded.activations[units.prefix] = units.encode(x, shape)

    def write(units: Units, written: Tensor) -> Tensor:
        if units.prefix not in recorded.activations:
            raise AltiError(
                f"{units.read.name} did not run before the place that {units.prefix} writes to. "
                "Switch that hook on, or check the dictionary's places."
            )
        if cut != "nothing":
            written = written.detach().requires_grad_()
        recorded.written[units.prefix] = written
        kept.append(written)
        return written.clone()  # The model may change its own tensor in place.

    def watch_heads(index: int, z: Tensor) -> Tensor:
        recorded.heads[str(index)] = z
        if cut == "units and heads":
            z = z.detach().requires_grad_()
        return z.clone()

    def forward() -> Tensor:
        # Fused attention has no batched backward pass, and no second derivative.
        with ExitStack() as hooks, sdpa_kernel(SDPBackend.MATH):
            for index, layer in enumerate(host.layers()):
                site = f"{layer.block}.{layer.attention[0].z}"
                hooks.enter_context(host.intercept(site, partial(watch_heads, index), True))
            for units in all_units:
                hooks.enter_context(host.intercept(str(units.read.site), partial(read, units)))
                # Neurons write before the user's hooks, which then count as edits of the output.
                is_first = units.dictionary is None
                hooks.enter_context(host.intercept(units.write, partial(write, units), is_first))
            return readings.read(request, model_inputs, [question])

    run = linear.linearise(host, forward, rules, kept=kept)
    last_layer = len(host.layers())
    if request.place and request.place.layer is not None:
        last_layer = request.place.layer
    for units in all_units:
        if units.layer < last_layer and units.prefix not in recorded.written:
            raise AltiError(
                f"The {units.kind}s of layer {units.layer} never ran where they are read, perhaps "
                "because of a fused kernel or a mixture of experts. Use al.circuit."
            )
    return run, recorded


def by_position(tensor: Tensor, length: int) -> Float[Tensor, "any dest width"]:
    """Return a stack of one site's tensors in float32, whatever shape the model gives them."""
    return tensor.detach().float().reshape(len(tensor), length, -1)
