"""The linearised run, from which every gradient of a model comes.

    run = linearise(host, forward, HeldLinear(), keep=sites)
    back = run.pull(direction)      # `direction` reads `run.output`
    back.inputs, back.kept          # the gradients at `run.inputs` and at `run.kept`

The rules choose the gradient: the plain one, that of the model held linear, AttnLRP's, or the
secant from another run. Under all but the first, gradient x input must add up to the output. Every
backward pass checks that sum, so a fused kernel or an unknown activation cannot go unnoticed.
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
from ...kernels.buffers import keep_freed_memory
from ...trace import Stream
from ..adapters import Host
from ..rounding import tolerance_of
from .rules import Rules


@dataclass(frozen=True)
class Pulled:
    """The gradients of one direction of a run's output."""

    inputs: Sequence[Stream]
    kept: Sequence[Tensor]
    # Gradient x input, with all inputs' positions concatenated. Secants use the input's change.
    by_position: Float[Tensor, "batch src"]
    edits: dict[str, Float[Tensor, " batch"]]  # What each of the user's hooks added.


@dataclass(frozen=True)
class LinearisedRun:
    """One forward pass, from whose output `pull` computes gradients."""

    host: Host
    rules: Rules
    inputs: Sequence[Stream]
    kept: Sequence[Tensor]  # In the order in which the model made them.
    output: Tensor
    since: "LinearisedRun | None"  # For secants, the other run.

    def detached(self) -> "LinearisedRun":
        """Return the run's values alone, which lets its graph be freed."""
        inputs = [tensor.detach() for tensor in self.inputs]
        kept = [tensor.detach() for tensor in self.kept]
        return replace(self, inputs=inputs, kept=kept, output=self.output.detach())

    def pull(self, direction: Tensor, again: bool = False) -> Pulled:
        """Return the gradients of `direction . output`. Pass `again` if another pull follows."""
        self.rules.constants.clear()
        self.rules.edits.clear()
        wanted = [*self.inputs, *self.kept]
        with with_gradients():
            gradients = torch.autograd.grad(
                self.output, wanted, direction.clone(), retain_graph=again, materialize_grads=True
            )
        at_inputs, at_kept = gradients[: len(self.inputs)], gradients[len(self.inputs) :]
        *inputs, output = (tensor.detach().float() for tensor in (*self.inputs, self.output))
        if self.since is not None:
            inputs = [
                tensor - before for tensor, before in zip(inputs, self.since.inputs, strict=True)
            ]
            output = output - self.since.output
        products = [
            (grad * tensor).sum(-1).cpu() for grad, tensor in zip(at_inputs, inputs, strict=True)
        ]
        by_position = torch.cat(products, 1)
        if self.rules.adds_up:
            self._check_sum(by_position, (direction * output).flatten(1).sum(1).cpu())
        return Pulled(at_inputs, at_kept, by_position, self._edit_totals(len(by_position)))

    def _edit_totals(self, batch: int) -> dict[str, Tensor]:
        """Return what each of the user's hooks added to each row, by the hook's name."""
        totals = defaultdict[str, Tensor](lambda: torch.zeros(batch, device="cpu").float())
        for name, parts in self.rules.edits:
            if len(parts) == batch:
                totals[name] += parts
            else:
                totals[name] += parts.sum()
        return dict(totals)

    def _check_sum(self, by_position: Tensor, expected: Float[Tensor, " batch"]) -> None:
        """Refuse the run unless gradient x input and the constants sum to `expected`."""
        constants = (constant.cpu().reshape(1) for constant in self.rules.constants)
        terms = torch.cat([by_position.flatten(), *constants, -expected])
        size = terms.abs().sum()
        if self.since is not None:
            size += len(expected)  # A difference carries the rounding of both runs' full values.
        error = terms.sum().abs()
        if not error <= 5 * max(tolerance_of(self.host.weight), self.rules.tolerance) * size:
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
        rules: the gradient rules.
        inputs: the sites where the gradients end. By default each stack's input.
        keep: other sites whose activations and gradients are wanted.
        start: takes the activation at an input, and returns the one to run from.
        since: for secants, the run that these rules have already recorded.
        kept: a list to which `forward` itself adds the activations whose gradients it wants.
    """
    if inputs is None:
        inputs = [f"{host.layers(stack)[0].block}.{stack.input}" for stack in host.wiring.stacks]
    keep_freed_memory()
    leaves: list[Tensor] = []
    if kept is None:
        kept = []

    def begin(index: int, stream: Tensor) -> Tensor | None:
        if len(leaves) > index:  # The same block is running again, as a later layer.
            return None
        leaf = stream.detach()
        if start is not None:
            leaf = start(leaf).to(stream, copy=True)  # The copy is no inference tensor.
        leaves.append(leaf.requires_grad_())
        return leaf.clone()  # Some models add to their input in place.

    def remember(activation: Tensor) -> Tensor:
        kept.append(activation)
        return activation.clone()  # The model may change its own tensor in place.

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
