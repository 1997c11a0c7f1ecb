"""The linearised run, from which every gradient of a model comes.

    run = linearise(host, forward, HeldLinear(), keep=sites)
    back = run.pull(direction)      # `direction` reads `run.output`
    back.inputs, back.kept          # the gradients at `run.inputs` and at `run.kept`

The rules say what a gradient is: the plain one, that of the model held linear, AttnLRP's, or the
secant from another run. Under all but the first, gradient x input must add up to the output. Every
pull checks that, so a fused kernel or an unknown activation cannot pass unseen.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...trace import Stream
from ..adapters import Host
from ..rounding import tolerance_of
from .rules import Rules


@dataclass(frozen=True)
class Pulled:
    """The gradients of one direction of a run's output."""

    inputs: Sequence[Stream]
    kept: Sequence[Tensor]
    # Gradient x input, with the inputs' positions end to end. For secants, x their change.
    by_position: Float[Tensor, "batch src"]
    edits: dict[str, Float[Tensor, " batch"]]  # What each of the user's hooks added.


@dataclass(frozen=True)
class LinearisedRun:
    """One forward pass, whose output can be pulled back to its inputs and kept activations."""

    host: Host
    rules: Rules
    inputs: Sequence[Stream]
    kept: Sequence[Tensor]  # In the order in which the model made them.
    output: Tensor
    since: "LinearisedRun | None"  # For secants, the other run.

    def detached(self) -> "LinearisedRun":
        """Return the run's values alone, which lets its graph be freed."""
        inputs, kept = ([u.detach() for u in each] for each in (self.inputs, self.kept))
        return replace(self, inputs=inputs, kept=kept, output=self.output.detach())

    def pull(self, direction: Tensor, again: bool = False) -> Pulled:
        """Return the gradients of `direction . output`. Pass `again` if another pull follows."""
        self.rules.constants.clear()
        self.rules.edits.clear()
        wanted = [*self.inputs, *self.kept]
        with with_gradients():
            found = torch.autograd.grad(
                self.output, wanted, direction.clone(), retain_graph=again, materialize_grads=True
            )
        at_inputs, at_kept = found[: len(self.inputs)], found[len(self.inputs) :]
        *inputs, output = (u.detach().float() for u in (*self.inputs, self.output))
        if self.since is not None:
            inputs = [u - before for u, before in zip(inputs, self.since.inputs, strict=True)]
            output = output - self.since.output
        products = [(g * u).sum(-1).cpu() for g, u in zip(at_inputs, inputs, strict=True)]
        by_position = torch.cat(products, 1)
        if self.rules.adds_up:
            self._check(by_position, (direction * output).flatten(1).sum(1).cpu())
        return Pulled(at_inputs, at_kept, by_position, self._edits(len(by_position)))

    def _edits(self, batch: int) -> dict[str, Tensor]:
        totals = defaultdict[str, Tensor](lambda: torch.zeros(batch, device="cpu").float())
        for name, parts in self.rules.edits:
            totals[name] += parts if len(parts) == batch else parts.sum()
        return dict(totals)

    def _check(self, by_position: Tensor, expected: Float[Tensor, " batch"]) -> None:
        constants = (constant.cpu().reshape(1) for constant in self.rules.constants)
        terms = torch.cat([by_position.flatten(), *constants, -expected])
        # A difference of two runs carries the rounding of their whole values.
        size = terms.abs().sum() + (self.since is not None) * len(expected)
        error = terms.sum().abs()
        if not error <= 5 * tolerance_of(self.host.weight) * size:
            raise AltiError(self.rules.refusal.format(error=error))


def linearise(
    host: Host,
    forward: Callable[[], Tensor],
    rules: Rules,
    *,
    inputs: Sequence[str] | None = None,
    keep: Sequence[str] = (),
    start: Callable[[Stream], Stream] | None = None,
    since: LinearisedRun | None = None,
    kept: list[Tensor] | None = None,
) -> LinearisedRun:
    """Run the model once, and build the graph of its gradients.

    Args:
        host: the model.
        forward: runs the model, and returns the activation to differentiate.
        rules: what a gradient is.
        inputs: the sites where the gradients end. By default each stack's input.
        keep: other sites whose activations and gradients are wanted.
        start: is given the activation at an input, and returns the one to go on from.
        since: for secants, the run that these rules have already recorded.
        kept: a list to which `forward` itself adds the activations whose gradients it wants.
    """
    if inputs is None:
        inputs = [f"{host.layers(stack)[0].block}.{stack.input}" for stack in host.wiring.stacks]
    leaves: list[Tensor] = []
    kept = [] if kept is None else kept

    def begin(index: int, stream: Tensor) -> Tensor | None:
        if len(leaves) > index:  # The same block, used as a later layer.
            return None
        leaf = stream.detach()
        if start is not None:
            leaf = start(leaf).to(stream, copy=True)  # The copy is no inference tensor.
        leaves.append(leaf.requires_grad_())
        return leaf.clone()  # Some models add to their input in place.

    def remember(activation: Tensor) -> Tensor:
        kept.append(activation)
        return activation.clone()  # The model may change the tensor that it goes on with.

    with with_gradients(), host.running(), rules.on(host), ExitStack() as hooks:
        for index, site in enumerate(inputs):
            hooks.enter_context(host.intercept(site, partial(begin, index), rules.follows_hooks))
        for site in keep:
            hooks.enter_context(host.intercept(site, remember))
        output = forward()
    if not output.requires_grad:
        raise AltiError(
            "The objective does not depend on the input by any path that a gradient can follow. "
            "Choose another place for at=, or remove the hooks that replace the stream."
        )
    return LinearisedRun(host, rules, leaves, kept, output, since)


@contextmanager
def with_gradients() -> Iterator[None]:
    """Switch gradients on, also for a caller who is under `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
