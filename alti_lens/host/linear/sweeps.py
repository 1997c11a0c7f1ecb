"""Carry many directions through one linearised run at once, backward or forward.

`torch.vmap` turns the directions into one batch, so the model's forward pass is not repeated.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.data import default_collate

from ...errors import AltiError
from ..rounding import tolerance_of
from .run import LinearisedRun, with_gradients

Key = TypeVar("Key")


class Pulls(NamedTuple, Generic[Key]):
    """The gradients of several directions. A tensor that no gradient reaches has no entry."""

    gradients: dict[Key, Tensor]  # Each has the directions on a new first axis.
    constants: Float[Tensor, " direction"]  # What the biases add.
    edits: Float[Tensor, " direction"]  # What the user's hooks add.


def _gradients(
    output: Tensor, wanted: Mapping[Key, Tensor], direction: Tensor
) -> dict[Key, Tensor]:
    gradients = torch.autograd.grad(
        output, [*wanted.values()], direction, retain_graph=True, allow_unused=True
    )
    return {key: grad for key, grad in zip(wanted, gradients, strict=True) if grad is not None}


def _for_each(run: LinearisedRun, function: Callable[[Tensor], Any], directions: Tensor) -> Any:
    """Return the function's outputs for each direction, stacked."""
    with with_gradients():
        if run.host.is_on_one_device:
            return torch.vmap(function)(directions)
        # Autograd cannot pass a batched gradient from one device to another.
        return default_collate([function(direction) for direction in directions])


def pull_each(
    run: LinearisedRun,
    output: Tensor,
    directions: Tensor,
    leaves: Mapping[Key, Tensor],
    watched: Mapping[Key, Tensor],
) -> Pulls[Key]:
    """Return the gradients of each `direction . output` at the leaves and the watched tensors.

    Gradient x leaf and the constants must sum to that product, or the run is refused.
    """
    rules, zero = run.rules, torch.zeros((), dtype=torch.float32, device="cpu")

    def pull(direction: Tensor) -> tuple[dict[Key, Tensor], Tensor, Tensor]:
        rules.constants.clear()
        rules.edits.clear()
        gradients = _gradients(output, {**leaves, **watched}, direction)
        constants = torch.stack([zero, *(constant.cpu() for constant in rules.constants)])
        return gradients, constants, sum((parts.sum() for _, parts in rules.edits), zero)

    gradients, constants, edits = _for_each(run, pull, directions)
    terms = [constants, -_products(directions, output).sum(1, keepdim=True)]
    terms += [_products(gradients[key], leaf) for key, leaf in leaves.items() if key in gradients]
    table = torch.cat(terms, 1)
    if not _sums_to_zero(run, table):
        error = table.sum(1).abs().max()
        raise AltiError(
            f"A node's edges miss its activation by {error:.3g}, so the model or a "
            "dictionary has a step that could not be held linear, such as a fused kernel. Use "
            "al.circuit or al.alti_logit."
        )
    return Pulls(gradients, constants.sum(1) - edits, edits)


def _sums_to_zero(run: LinearisedRun, table: Float[Tensor, "direction term"]) -> bool:
    allowed = 5 * tolerance_of(run.host.weight) * table.abs().sum(1)
    return bool((table.sum(1).abs() <= allowed).all())


def _products(gradients: Tensor, value: Tensor) -> Float[Tensor, "direction term"]:
    """Return gradient x value, summed over the last axis."""
    products = (gradients.float() * value.detach().float()).sum(-1)
    return products.reshape(len(gradients), -1).cpu()


class Pusher(Generic[Key]):
    """Carries changes of a run's leaves forward, to some of its activations.

    A pull is linear in its direction, so the gradient of a pull is the forward map.
    """

    def __init__(
        self, run: LinearisedRun, leaves: Mapping[Key, Tensor], outputs: Mapping[Key, Tensor]
    ) -> None:
        self.run = run
        generator = torch.Generator().manual_seed(0)
        self.probes = {
            key: torch.randn(output.shape, generator=generator, device="cpu").to(output)
            for key, output in outputs.items()
        }
        with with_gradients():
            pulled = torch.autograd.grad(
                [*outputs.values()],
                [*leaves.values()],
                [probe.requires_grad_() for probe in self.probes.values()],
                create_graph=True,
                allow_unused=True,
            )
        self.pulled = dict(zip(leaves, pulled, strict=True))

    def push_each(self, leaf: Key, changes: Tensor) -> dict[Key, Tensor]:
        """Return what each change of one leaf does to the outputs that depend on that leaf."""
        pulled = self.pulled[leaf]
        if pulled is None:
            return {}
        changes = changes.reshape(-1, *pulled.shape).to(pulled)
        pushed = _for_each(self.run, partial(_gradients, pulled, self.probes), changes)
        # The forward map must be the transpose of the backward one.
        terms = [_products(change, self.probes[key]) for key, change in pushed.items()]
        table = torch.cat([*terms, -_products(changes, pulled)], 1)
        if not _sums_to_zero(self.run, table):
            raise heads_refusal()
        return pushed


def heads_refusal() -> AltiError:
    """Return the error for edges that the heads' parts do not add up to."""
    return AltiError(
        "The heads' parts do not sum to the edges. A hook, or a step of the model, moves "
        "information in a way that cannot be given to a head. Pass heads=False."
    )
