"""Find the linear maps by which a decoder's heads read and write the residual stream.

Circuits need only these maps, since the model's own modules do the rest of the work. The maps that
make queries, keys and values are checked against what the model computes with them.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn

from ...errors import AltiError
from ...trace import FrozenNorm, Stream
from ...trace.graph import ROLES, AttentionInput
from ..adapters import Host
from ..capture.norms import freeze
from ..rounding import tolerance_of
from ..structure import norms, weights
from ..structure.wiring import StackWiring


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

    def apply_by_group(self, inputs: Float[Tensor, "batch group dest d_model"]) -> Tensor:
        """Apply the projection to a separate input for each group of heads."""
        axes = "batch group dest d_model, d_model group d_head -> batch dest group d_head"
        projected = einsum(inputs, self.weight.float(), axes)
        if self.bias is None:
            return projected
        return projected + self.bias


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
        gain = weights.parameter(getattr(module, "original_component", module), "w", "weight")
        if gain is not None and gain.shape != stream.shape[-1:]:
            return False
        normed = stream
        if module is not None:
            normed = freeze(self.host, module, stream, None)(stream)
        # One position shows the norm, but a hook may edit any position.
        checked = slice(None) if self.host.hooks else slice(-1, None)
        last = normed[:, None, checked]
        for projection, output in zip(self.projections, outputs, strict=False):
            real = projection.of(output.detach(), stream.shape[:2])[:, checked].float()
            projected = projection.apply_by_group(last.expand(-1, real.shape[2], -1, -1))
            if (projected - real).norm() > 10 * tolerance_of(self.host.weight) * real.norm():
                return False
        return True

    def constant(self, like: Stream) -> Stream:
        """Return what the attention adds to the residual stream that belongs to no head."""
        heads, total = self.written(self.W_O.new_zeros(1, 1, *self.W_O.shape[:2]))
        return (total - heads.sum(1)).to(like)

    def written(self, z: Tensor) -> tuple[Float[Tensor, "batch head dest d_model"], Stream]:
        """Return what each head adds to the residual stream, and their sum with the bias."""
        by_head = z.detach().reshape(*z.shape[:2], *self.W_O.shape[:2]).float()
        axes = "batch dest head d_head, head d_head d_model -> batch head dest d_model"
        heads = einsum(by_head, self.W_O.detach().float(), axes)
        total = heads.sum(1)
        if self.bias is not None:
            total = total + self.bias.detach()
        if self.attention.branch_norm:
            module = self.host.find(self.site(self.attention.branch_norm))
            norm = freeze(self.host, module, total, None)
            if self.bias is not None:  # The normed bias is no constant, so the heads share it.
                heads = heads + self.bias.detach() / len(self.W_O)
            heads, total = norm.linear(heads.transpose(0, 1)).transpose(0, 1), norm(total)
        if self.scale == 1:
            return heads, total
        return heads * self.scale, total * self.scale
