"""The `Host` for a TransformerBridge: a Hugging Face model with TransformerLens's wrappers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ...compat import has_processed_weights, version
from ...errors import AltiError
from ...text.positions import ModelInputs
from ..structure import weights, wiring
from ..structure.places import Linear, Place
from ..structure.wiring import AttentionWiring, StackWiring, Wiring
from . import hook_points
from .hugging_face import HuggingFace

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


class Bridge(HuggingFace):
    """A TransformerBridge, read at its hook points wherever a table describes its blocks."""

    def __init__(self, model: TransformerBridge) -> None:
        super().__init__(model, vars(model)["original_model"])
        self.name = str(model.cfg.model_name or self.name)
        self.n_heads = self.wiring.heads or int(model.cfg.n_heads)
        self.unembed_input = ".hook_in" if self.wiring.uses_hook_points else ":in"
        self._is_old = version("transformer-lens") < (4, 0)
        if self._is_old and self.family.old_bridge_fails and version("transformers") >= (5, 0):
            raise AltiError(
                f"The bridge of TransformerLens 3 cannot run {self.model_type} with this "
                "transformers. Upgrade to transformer-lens 4.5, or use al.load(name), which goes "
                "round the bridge."
            )
        if self._is_old and self.family.old_bridge_differs:
            raise AltiError(
                f"The bridge of TransformerLens 3 gives {self.model_type.capitalize()} other "
                "logits than Hugging Face does. Upgrade to transformer-lens 4.5, or pass the "
                "Hugging Face model."
            )

    def _wiring(self) -> Wiring:
        if not self.family.has_plain_ending:
            discovered = self._discovered()
            # Prefer the table: its sites are hook points, which a cache holds and which weight
            # processing needs.
            if not (wiring.is_ordinary(discovered) and self._is_as_in_table(discovered)):
                return discovered
        from_table = hook_points.wiring_from(self, wiring.BRIDGE)
        fills_masks = type(self.inner).__name__.endswith(("MaskedLM", "PreTraining"))
        if from_table.kind == "encoder" and not fills_masks:
            return replace(from_table, head=None)
        return from_table

    def _is_as_in_table(self, discovered: Wiring) -> bool:
        """Tell whether discovery found the same modules in each layer as the table names."""
        if self.find("blocks") is None or discovered.head is None or discovered.head.dense:
            return False
        (from_table,) = hook_points.wiring_from(self, wiring.BRIDGE).stacks

        def structure(layer: StackWiring, block: str) -> list[object]:
            names = layer.mlp, layer.attention[0].out, layer.attention[0].branch_norm
            modules = [
                name and self.find(f"{block}.{name.removesuffix('.hook_out')}") for name in names
            ]
            return [*modules, layer.has_parallel_mlp]

        return all(
            structure(layer, layer.block) == structure(from_table, f"blocks.{k}")
            for k, layer in enumerate(discovered.stacks[0].layers)
        )

    def processing(self) -> tuple[str, ...]:
        if self.wiring.uses_hook_points:
            return hook_points.processing(self, self._is_folded)
        if has_processed_weights(self.model, default=False):
            return ("compatibility mode",)
        return ()

    def value_bias(self, block: str, wiring: AttentionWiring) -> Tensor | None:
        if self.wiring.uses_hook_points:
            return hook_points.value_bias(self, block, wiring)
        return super().value_bias(block, wiring)

    def _spare_tokenizer(self) -> None:
        return None

    def generate(
        self, model_inputs: ModelInputs, limit: int, ends: list[int], **options: object
    ) -> Tensor:
        # With the key-value cache, the bridge of TransformerLens 3 generates other tokens.
        return super().generate(model_inputs, limit, ends, use_cache=not self._is_old)

    def gain(self, norm: nn.Module, weight: Tensor) -> Tensor:
        is_rms = not weights.centres(norm)
        has_offset = is_rms and getattr(self.model.cfg, "rmsnorm_uses_offset", False)
        if getattr(norm, "uses_weight_offset", has_offset):
            return 1 + weight
        return weight

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        placed = hook_points.place_at(self, place, block, name, self._linear)
        if placed is None or not name.endswith("hook_normalized"):
            return placed
        norm = str(placed.site).rpartition(".")[0]
        if any(hook.startswith(f"{norm}.") for hook in self.hooks):
            return placed
        # Unless the norm has a hook, the bridge computes this on the side, with no gradient.
        return replace(
            placed, site=f"{norm}.hook_in", normalise=partial(weights.normalised, self.find(norm))
        )

    def _linear(self, owner: str, point: str) -> Callable[[], Linear] | None:
        """Return a function that reads the linear layer behind a hook point, if there is one."""
        reads_stream = owner.rpartition(".")[2] in ("q", "k", "v", "in", "gate")
        if reads_stream and point == "hook_out":
            return partial(weights.linear, self.find(owner))
        return None

    def usual_name(self, place: str) -> str:
        point = self.survey.hooked[place]
        for alias, other in self.hook_points.items():
            if other is point and alias != place:
                return alias
        return place

    def _is_folded(self, norm: nn.Module | None) -> bool:
        """Tell whether a norm's gain was folded into the next layer, which leaves it constant."""
        gain = weights.parameter(norm, "w", "weight")
        return gain is not None and bool((gain == gain[0]).all())
