"""A hook's function as an `Edit`: its Jacobian at each position, and what that leaves."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...trace import Columns, Edit, pick

# What is put in an activation's place counts as that activation up to the first of these
# distances from it, and as no part of it from the second on. So a small change is never a jump.
_NEAR, _FAR = 0.01, 0.03
Activation = Float[Tensor, "batch dest *head width"]


class _Graph:
    """A hook's Jacobian `J`, by autograd. `push` gives `J u`, and `pull` gives `w J`."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, function: Callable[[Tensor], Tensor], before: Activation) -> None:
        self.input = before.clone().requires_grad_()
        self.output = function(self.input)
        self._transposed: tuple[Tensor, Tensor] | None = None

    @torch.inference_mode(False)
    def pull(self, w: Activation) -> Activation:
        if not self.output.requires_grad:
            return torch.zeros_like(w)
        return torch.autograd.grad(
            self.output, self.input, w.clone(), retain_graph=True, materialize_grads=True
        )[0]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def push(self, u: Activation) -> Activation:
        # The gradient is linear in what is pulled, so its own gradient pushes.
        if self._transposed is None:
            w = torch.zeros_like(self.output, requires_grad=True)
            self._transposed = (
                w,
                torch.autograd.grad(self.output, self.input, w, create_graph=True)[0],
            )
        w, pulled = self._transposed
        return torch.autograd.grad(pulled, w, u.clone(), retain_graph=True)[0]


@dataclass(frozen=True)
class _Weighted:
    graph: _Graph
    weight: Float[Tensor, "batch dest *head 1"]
    columns: Columns | None = None

    def push(self, u: Tensor) -> Tensor:
        return self._each(u, lambda whole: self.weight * self.graph.push(whole))

    def pull(self, w: Tensor) -> Tensor:
        return self._each(w, lambda whole: self.graph.pull(self.weight * whole))

    def at(self, columns: Columns) -> "_Weighted":
        return replace(self, columns=columns.to(self.weight.device))

    def _each(self, u: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
        shape = self.graph.input.shape
        if self.columns is None:
            return torch.stack([*map(apply, u.reshape(-1, *shape))]).view(u.shape)
        results = []
        for column, one in zip(self.columns.T, u.unbind(1), strict=True):
            whole = u.new_zeros(shape)
            whole[range(len(u)), column] = one
            results.append(pick(apply(whole), column[:, None]))
        return torch.cat(results, 1)


def linearise(
    name: str,
    function: Callable[[Tensor], Tensor],
    before: Activation,
    after: Activation,
    dtype: torch.dtype,
    escape: str | None,
) -> Edit | None:
    """Describe a hook's change as an affine map, or give None if it is no more than rounding."""
    rounding, moved = max(torch.finfo(dtype).eps, 1e-5), _size(after - before)
    if (moved <= rounding * _size(before)).all():
        return None
    if escape:
        raise AltiError(
            f"Your hook on {name} takes a value from the activation into {escape}, where its edit "
            "cannot be followed. Compute it with torch alone, and log from a hook of its own."
        )
    graph = _Graph(function, before)
    if (graph.output.detach() - after).norm() > 10 * rounding * after.norm():
        raise AltiError(
            f"What your hook on {name} did cannot be repeated, so it cannot be followed. Compute "
            "its result with torch, from the activation, and draw random numbers outside it."
        )
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(before.shape, generator=generator, dtype=torch.float32, device="cpu").to(
        before
    )
    by_place = 1 + torch.rand(
        before.shape[:2], generator=generator, dtype=torch.float32, device="cpu"
    ).to(before)
    by_place = by_place.view(*before.shape[:2], *[1] * (before.ndim - 2))
    pulled, allowed = graph.pull(probe), 2 * rounding * _size(probe)
    factor = (pulled * probe).sum(-1, keepdim=True) / _size(probe) ** 2
    is_general = False
    if (_size(graph.pull(by_place * probe) - by_place * pulled) > 10 * allowed).any():
        factor = _own_factors(graph, before, moved > 0)
    else:
        is_general = bool((_size(pulled - factor * probe) > allowed).any())
    # Exactly 1 and 0, where rounding has moved them.
    factor = factor.round().where((factor - factor.round()).abs() < rounding, factor)

    kept = graph.push(before) if is_general else factor * before
    distance = (moved / _size(before - kept)).nan_to_num(0, _FAR)
    edited = ((distance - _NEAR) / (_FAR - _NEAR)).clamp(0, 1)
    offset = after - torch.lerp(before, kept, edited)
    if is_general:
        return Edit(name, 1 - edited, offset, _Weighted(graph, edited))
    return Edit(name, 1 - edited + edited * factor, offset)


def _own_factors(graph: _Graph, before: Activation, changed: Tensor) -> Tensor:
    """Measure how much of its own input each position keeps, under a hook that mixes positions."""
    factor = torch.ones_like(before[..., :1])
    for row, column in changed.flatten(2).any(-1).nonzero().tolist():
        alone = torch.zeros_like(before)
        own = alone[row, column] = before[row, column]
        along = (graph.pull(alone)[row, column] * own).sum(-1, keepdim=True)
        factor[row, column] = (along / _size(own) ** 2).nan_to_num(0)
    return factor


def _size(u: Tensor) -> Tensor:
    return u.norm(dim=-1, keepdim=True)
