"""Linearise a hook as an `Edit`: its Jacobian at each position, plus a constant offset."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...trace import Columns, Edit, pick

# A replacement counts as the original activation up to a relative distance of _NEAR, and as a new
# term from _FAR on. In between it is blended, so a small edit never makes the result jump.
_NEAR, _FAR = 0.01, 0.03
Activation = Float[Tensor, "batch dest *head width"]


class _AutogradJacobian:
    """A hook's Jacobian `J`, by autograd. `push` returns `J u`, and `pull` returns `w J`."""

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
        # `w J` is linear in `w`, so its gradient with respect to `w`, along `u`, is `J u`.
        if self._transposed is None:
            w = torch.zeros_like(self.output, requires_grad=True)
            (pulled,) = torch.autograd.grad(self.output, self.input, w, create_graph=True)
            self._transposed = w, pulled
        w, pulled = self._transposed
        return torch.autograd.grad(pulled, w, u.clone(), retain_graph=True)[0]


@dataclass(frozen=True)
class _WeightedJacobian:
    """A Jacobian times a weight for each position, perhaps restricted to some `columns`."""

    jacobian: _AutogradJacobian
    weight: Float[Tensor, "batch dest *head 1"]
    columns: Columns | None = None

    def push(self, u: Tensor) -> Tensor:
        return self._apply_to_each(u, lambda full: self.weight * self.jacobian.push(full))

    def pull(self, w: Tensor) -> Tensor:
        return self._apply_to_each(w, lambda full: self.jacobian.pull(self.weight * full))

    def at(self, columns: Columns) -> "_WeightedJacobian":
        return replace(self, columns=columns.to(self.weight.device))

    def _apply_to_each(self, u: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a map of whole activations to each activation in `u`, or to each column."""
        shape = self.jacobian.input.shape
        if self.columns is None:
            return torch.stack([*map(apply, u.reshape(-1, *shape))]).view(u.shape)
        results = []
        for column, vector in zip(self.columns.T, u.unbind(1), strict=True):
            full = u.new_zeros(shape)
            full[range(len(u)), column] = vector
            results.append(pick(apply(full), column[:, None]))
        return torch.cat(results, 1)


def linearise(
    name: str,
    function: Callable[[Tensor], Tensor],
    before: Activation,
    after: Activation,
    dtype: torch.dtype,
    escape: str | None,
) -> Edit | None:
    """Return a hook's change as an affine map, or None if the change is only rounding.

    `function` replays the hook, and `dtype` is the precision in which the model ran it. `escape`
    names the route by which a value left torch, if one did.
    """
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    moved = _norm(after - before)
    if (moved <= rounding * _norm(before)).all():
        return None
    if escape:
        raise AltiError(
            f"Your hook on {name} takes a value from the activation into {escape}, where its edit "
            "cannot be followed. Compute it with torch alone, and log from a hook of its own."
        )
    jacobian = _AutogradJacobian(function, before)
    if (jacobian.output.detach() - after).norm() > 10 * rounding * after.norm():
        raise AltiError(
            f"What your hook on {name} did cannot be repeated, so it cannot be followed. Compute "
            "its result with torch, from the activation, and draw random numbers outside it."
        )

    # Random probes tell three cases apart: the hook mixes positions, it scales each position by a
    # factor, or it applies a general matrix to each position.
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(before.shape, generator=generator, dtype=torch.float32, device="cpu")
    probe = probe.to(before)
    noise = torch.rand(before.shape[:2], generator=generator, dtype=torch.float32, device="cpu")
    position_weights = (1 + noise.to(before)).view(*before.shape[:2], *[1] * (before.ndim - 2))
    pulled = jacobian.pull(probe)
    allowed = 2 * rounding * _norm(probe)
    factor = (pulled * probe).sum(-1, keepdim=True) / _norm(probe) ** 2
    is_general = False
    mixing = _norm(jacobian.pull(position_weights * probe) - position_weights * pulled)
    if (mixing > 10 * allowed).any():
        factor = _own_factors(jacobian, before, moved > 0)
    else:
        is_general = bool((_norm(pulled - factor * probe) > allowed).any())
    # Snap to whole numbers, such as 0 and 1, where rounding has moved the factor off them.
    factor = factor.round().where((factor - factor.round()).abs() < rounding, factor)

    linear_part = jacobian.push(before) if is_general else factor * before
    distance = (moved / _norm(before - linear_part)).nan_to_num(0, _FAR)
    edited = ((distance - _NEAR) / (_FAR - _NEAR)).clamp(0, 1)
    offset = after - torch.lerp(before, linear_part, edited)
    if is_general:
        return Edit(name, 1 - edited, offset, _WeightedJacobian(jacobian, edited))
    return Edit(name, 1 - edited + edited * factor, offset)


def _own_factors(jacobian: _AutogradJacobian, before: Activation, changed: Tensor) -> Tensor:
    """Measure how much of its own input each position keeps, under a hook that mixes positions."""
    factor = torch.ones_like(before[..., :1])
    for row, column in changed.flatten(2).any(-1).nonzero().tolist():
        one_position = torch.zeros_like(before)
        own = before[row, column]
        one_position[row, column] = own
        along = (jacobian.pull(one_position)[row, column] * own).sum(-1, keepdim=True)
        factor[row, column] = (along / _norm(own) ** 2).nan_to_num(0)
    return factor


def _norm(u: Tensor) -> Tensor:
    return u.norm(dim=-1, keepdim=True)
