"""A linearised run that records the units, and whose gradient can be cut where they write."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...host.interventions.units import Activations, Units
from ...host.linear import run as linear
from ...host.linear.rules import Rules, with_gradient
from ...request import readings
from ...request.questions import Question
from ...request.request import Request
from ...text.positions import Padded

TOKENS = "tokens"  # The key of the first block's input, beside the units' prefixes.


class Cut:
    """Places in a run at which backward passes can be stopped for a while."""

    def __init__(self) -> None:
        self._is_active = False

    def place(self, x: Tensor) -> Tensor:
        """Return `x` as a new tensor, whose gradient goes no further while the cut is active."""
        if not x.requires_grad:  # A hook has made it a constant.
            return x.detach().requires_grad_()
        return with_gradient(x, x, lambda gradient: None if self._is_active else gradient)

    @contextmanager
    def active(self) -> Iterator[None]:
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False


@dataclass(frozen=True)
class Recorded:
    """One question's run. Units are keyed by their prefix, in the order in which they ran."""

    question: Question
    run: linear.LinearisedRun
    activations: dict[str, Activations]
    written: dict[str, Tensor]  # What the tokens, and then all units, write.
    at_units: Cut
    at_heads: Cut


def record(
    request: Request, question: Question, all_units: Sequence[Units], rules: Rules
) -> Recorded:
    """Run one question under these rules."""
    host, at_units, at_heads = request.host, Cut(), Cut()
    model_inputs = {request.last: Padded.of([question.row])}
    shape = 1, len(question.row.ids)
    activations: dict[str, Activations] = {}
    written: dict[str, Tensor] = {}
    kept: list[Tensor] = []

    def read(units: Units, x: Tensor) -> None:
        if units.prefix in activations:
            raise AltiError(
                f"Layer {units.layer} ran twice, so its neurons have no one name. Use al.attribute."
            )
        with torch.set_grad_enabled(rules.adds_up):  # Only edges need the activations' gradients.
            activations[units.prefix] = units.encode(x, shape)

    def write(units: Units, output: Tensor) -> Tensor:
        if units.prefix not in activations:
            raise AltiError(
                f"{units.read.name} did not run before the place that {units.prefix} writes to. "
                "Switch that hook on, or check the dictionary's places."
            )
        written[units.prefix] = at_units.place(output)
        kept.append(written[units.prefix])
        return written[units.prefix].clone()  # The model may change its own tensor in place.

    def forward() -> Tensor:
        with ExitStack() as hooks:
            for layer in host.layers():
                site = f"{layer.block}.{layer.attention[0].z}"
                hooks.enter_context(host.intercept(site, lambda z: at_heads.place(z).clone(), True))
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
        if units.layer < last_layer and units.prefix not in written:
            raise AltiError(
                f"The {units.kind}s of layer {units.layer} never ran where they are read, perhaps "
                "because of a fused kernel or a mixture of experts. Use al.circuit."
            )
    written = {TOKENS: run.inputs[0], **written}
    return Recorded(question, run, activations, written, at_units, at_heads)


def by_position(tensor: Tensor, length: int) -> Float[Tensor, "any dest width"]:
    """Return a stack of one site's tensors in float32, whatever shape the model gives them."""
    return tensor.detach().float().reshape(len(tensor), length, -1)
