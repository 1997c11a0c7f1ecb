"""Find the linear maps by which a decoder's heads read and write the residual stream.

Circuits need only these maps, since the model's own modules do the rest of the work. The maps that
make queries, keys and values are checked against what the model computes with them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ...errors import AltiError
from ...kernels.by_head import products
from ...trace import FrozenNorm, Stream
from ...trace.graph import ROLES, AttentionInput, Outputs
from ..adapters import Host
from ..capture.norms import freeze
from ..rounding import tolerance_of
from ..structure import norms, weights
from ..structure.wiring import StackWiring

# What each head writes, in the smallest form in which that is linear. See `Layer.by_head`.
ByHead = Float[Tensor, "batch dest head width"]


def refusal(host: Host, reason: str) -> AltiError:
    """Return the error for a model that circuits do not support."""
    return AltiError(
        f"{host.name} cannot be split into a graph of heads: {reason}. al.compare and "
        "al.alti_logit still score its heads."
    )


@dataclass(frozen=True)
class Projection:
    """The linear map that makes queries, keys or values. It may be part of a fused layer."""

    site: str
    columns: slice | list[int]  # The part of the layer's output that is this projection.
    weight: Float[Tensor, "d_model group d_head"]
    bias: Float[Tensor, "group d_head"] | None

    def of(self, output: Tensor, shape: torch.Size) -> Float[Tensor, "batch dest group d_head"]:
        """Take this projection out of the layer's output, or out of its gradient."""
        return output.reshape(*shape, -1)[..., self.columns].unflatten(-1, self.weight.shape[1:])

    def replaced(
        self, groups: list[int], values: Float[Tensor, "batch dest group d_head"], output: Tensor
    ) -> Tensor:
        """Return the layer's output, with `values` as this projection's output for `groups`."""
        replaced = output.reshape(*values.shape[:2], -1).clone()
        own = self.of(replaced, values.shape[:2])
        own[:, :, groups] = values.to(own)
        if isinstance(self.columns, list):  # Then `own` is no view.
            replaced[..., self.columns] = own.flatten(2)
        return replaced.view(output.shape)

    def apply(self, normed: Stream) -> Float[Tensor, "batch dest group d_head"]:
        """Apply the projection to one input."""
        projected = (normed @ self.weight.flatten(1).float()).unflatten(-1, self.weight.shape[1:])
        return projected if self.bias is None else projected + self.bias

    def apply_to_each(
        self, inputs: Float[Tensor, "input token d_model"], groups: list[int]
    ) -> Float[Tensor, "token input d_head"]:
        """Apply to each input the part of the projection that belongs to its entry in `groups`."""
        projected = inputs.new_empty(*inputs.shape[:2], self.weight.shape[2])
        products(inputs, self.weight.transpose(0, 1), groups, out=projected)
        if self.bias is not None:
            projected += self.bias[groups, None]
        return projected.transpose(0, 1)


class Layer:
    """One block of a pre-norm decoder."""

    def __init__(self, host: Host, index: int) -> None:
        self.host, self.index = host, index
        self.wiring: StackWiring = host.layers()[index]
        if host.kind != "decoder" or host.has_mixers or not host.wiring.is_even:
            raise refusal(host, "it is no decoder whose layers all have the same softmax heads")
        (self.attention,) = self.wiring.attention
        if self.attention.norm or self.wiring.mlp_norm or self.attention.residual_scale != 1:
            raise refusal(host, "a norm or a scale stands on its residual stream")
        if self.attention.gated:
            raise refusal(host, "a gate on its heads reads the residual stream, and is no receiver")
        self.block = host.find(self.wiring.block)
        self.attention_module = host.find(self.site(self.attention.module))
        out = host.find(self.site(self.attention.weights))
        self.W_O, self.bias = weights.projection(out, host.n_heads)
        # A device map moves a block's input here only once the block runs.
        self.device = self.W_O.device
        self.projections = [self._projection(role) for role in ROLES]
        self.group_size = host.n_heads // self.projections[1].weight.shape[1]
        self.neurons = host.neurons_site(self.wiring)
        # The norm before the projections, if any. It is found by trial at first use.
        self._norm: nn.Module | None = None
        self._is_norm_known = False

    def site(self, name: str) -> str:
        return f"{self.wiring.block}.{name}"

    def _projection(self, role: str) -> Projection:
        try:
            place = self.host.place(f"blocks.{self.index}.attn.hook_{role}")
        except AltiError as error:
            raise refusal(self.host, "its queries, keys and values were not found") from error
        if place.linear is None or place.site is None:
            raise refusal(self.host, "its queries, keys and values come from no linear layers")
        columns = slice(None) if place.part is None else place.part
        if isinstance(columns, list) and columns == [*range(columns[0], columns[-1] + 1)]:
            columns = slice(columns[0], columns[-1] + 1)  # A slice copies no weights.
        weight, bias = place.linear()
        weight = weight.detach()[..., columns]
        d_head = self.W_O.shape[1]
        if weight.shape[1] % d_head or (role == "q" and weight.shape[1] != d_head * len(self.W_O)):
            raise refusal(self.host, "its queries and values differ in width")
        if bias is not None:
            bias = bias.detach()[columns].view(-1, d_head)
        return Projection(place.site, columns, weight.unflatten(1, (-1, d_head)), bias)

    @functools.cached_property
    def scale(self) -> float:
        return self.attention.scale or self.host.branch_scale

    def norm(self, stream: Stream) -> FrozenNorm:
        """Return the norm before the projections, frozen at `stream`. Call `reading` first."""
        if self._norm is None:
            return FrozenNorm()
        return freeze(self.host, self._norm, stream, None)

    def reading(self, stream: Stream, outputs: Sequence[Tensor]) -> AttentionInput:
        """Return how the attention reads `stream`: its norm and its projections' weights.

        The first call finds the norm, as the one that reproduces the projections' real `outputs`.
        """
        stream = stream.to(self.device)
        if not self._is_norm_known or self.host.hooks:
            candidates = [*filter(norms.is_norm, self.block.modules()), None]
            fitting = [norm for norm in candidates if self._norm_fits(norm, stream, outputs)]
            if not fitting:
                reason = "its queries are no linear map of the normalised stream"
                if self.host.hooks:
                    reason += ", perhaps since your hook edits the attention's input"
                raise refusal(self.host, reason)
            self._norm, self._is_norm_known = fitting[0], True
        maps = tuple(projection.weight for projection in self.projections)
        return AttentionInput(stream=stream, norm=self.norm(stream), weights=maps)

    def _norm_fits(
        self, module: nn.Module | None, stream: Stream, outputs: Sequence[Tensor]
    ) -> bool:
        """Tell whether this norm, or no norm, reproduces the projections' `outputs`."""
        gain = _gain(module)
        if gain is not None and gain.shape != stream.shape[-1:]:
            return False
        normed = stream
        if module is not None:
            normed = freeze(self.host, module, stream, None)(stream)
        # One position shows the norm, but a hook may edit any position.
        checked = slice(None) if self.host.hooks else slice(-1, None)
        for projection, output in zip(self.projections, outputs, strict=False):
            real = projection.of(output.detach(), stream.shape[:2])[:, checked].float()
            projected = projection.apply(normed[:, checked])
            if (projected - real).norm() > 10 * tolerance_of(self.host.weight) * real.norm():
                return False
        return True

    @functools.cached_property
    def has_coupled_heads(self) -> bool:
        """Whether a norm over several heads makes each one's output depend on the others."""
        if self.attention.branch_norm:
            return True
        inner_norms = filter(norms.is_norm, self.attention_module.modules())
        gains = map(_gain, inner_norms)
        return any(gain is None or gain.shape != self.W_O.shape[1:2] for gain in gains)

    @functools.cached_property
    def silent(self) -> Stream:
        """What the attention adds to the residual stream if all its heads output zero."""
        return self.added(self.W_O.new_zeros(1, 1, *self.W_O.shape[:2]))

    def constant(self, like: Stream) -> Stream:
        """Return what the attention adds to the residual stream that belongs to no head."""
        if not self.attention.branch_norm:
            return self.silent.to(like)
        heads = self.by_head(self.W_O.new_zeros(1, 1, *self.W_O.shape[:2]))
        return (self.silent - heads.sum(2)).to(like)

    def added(self, z: Tensor) -> Stream:
        """Return what the attention adds to the residual stream, given its heads' outputs."""
        total = self._projected_out(z)
        return self._branch_norm(total)(total) * self.scale

    def by_head(self, z: Tensor) -> ByHead:
        """Return each head's output in a form that can be averaged, and that `write` takes.

        That is `z` itself, unless a norm follows. Then it is what the head adds to the stream.
        """
        by_head = z.detach().reshape(*z.shape[:2], *self.W_O.shape[:2]).float()
        if not self.attention.branch_norm:
            return by_head
        heads = by_head.movedim(2, 0).flatten(1, 2) @ self.W_O.detach().float()
        if self.bias is not None:  # The normed bias is no constant, so the heads share it.
            heads += self.bias.detach() / len(self.W_O)
        norm = self._branch_norm(self._projected_out(z))
        return norm.linear(heads.unflatten(1, z.shape[:2])).movedim(0, 2) * self.scale

    def write(self, by_head: ByHead, heads: list[int], outputs: Outputs) -> None:
        """Fill `outputs` with what each of `heads` adds to the residual stream."""
        chosen = by_head.movedim(2, 0)[heads]
        if self.attention.branch_norm:
            outputs.copy_(chosen)
        else:
            scaled = chosen.flatten(1, 2) * self.scale
            products(scaled, self.W_O.detach(), heads, out=outputs.flatten(1, 2))

    def _projected_out(self, z: Tensor) -> Stream:
        total = z.detach().flatten(2).float() @ self.W_O.detach().flatten(0, 1).float()
        return total if self.bias is None else total + self.bias.detach()

    def _branch_norm(self, total: Stream) -> FrozenNorm:
        if not self.attention.branch_norm:
            return FrozenNorm()
        return freeze(self.host, self.host.find(self.site(self.attention.branch_norm)), total, None)


def _gain(norm: nn.Module | None) -> Tensor | None:
    return weights.parameter(getattr(norm, "original_component", norm), "w", "weight")
