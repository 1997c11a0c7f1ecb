"""A TransformerBridge: a Hugging Face model whose modules TransformerLens has wrapped."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...compat import has_processed_weights, version
from ...errors import AltiError
from ...text.positions import ModelInputs
from ..structure import weights, wiring
from ..structure.places import Linear, Place
from ..structure.wiring import AttentionWiring, StackWiring, Wiring
from . import hook_points
from .hugging_face import HuggingFace


class Bridge(HuggingFace):
    def __init__(self, model: Any) -> None:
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
            # The table's sites are hook points, which a cache holds and weight processing needs.
            if not (wiring.is_ordinary(discovered) and self._is_as_in_table(discovered)):
                return discovered
        row = hook_points.wiring_from(self, wiring.BRIDGE)
        fills_masks = type(self.inner).__name__.endswith(("MaskedLM", "PreTraining"))
        return row if row.kind != "encoder" or fills_masks else replace(row, head=None)

    def _is_as_in_table(self, discovered: Wiring) -> bool:
        if self.find("blocks") is None or discovered.head is None or discovered.head.dense:
            return False
        (usual,) = hook_points.wiring_from(self, wiring.BRIDGE).stacks

        def parts(layer: StackWiring, block: str) -> list[Any]:
            names = layer.mlp, layer.attention[0].out, layer.attention[0].branch_norm
            modules = [
                name and self.find(f"{block}.{name.removesuffix('.hook_out')}") for name in names
            ]
            return [*modules, layer.has_parallel_mlp]

        layers = enumerate(discovered.stacks[0].layers)
        return all(parts(layer, layer.block) == parts(usual, f"blocks.{k}") for k, layer in layers)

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
        self, model_inputs: ModelInputs, limit: int, ends: list[int], **options: Any
    ) -> Tensor:
        # With Hugging Face's cache, the old bridge gives other tokens.
        return super().generate(model_inputs, limit, ends, use_cache=not self._is_old)

    def gain(self, norm: Any, weight: Tensor) -> Tensor:
        offset = not weights.centres(norm) and getattr(self.model.cfg, "rmsnorm_uses_offset", False)
        return 1 + weight if getattr(norm, "uses_weight_offset", offset) else weight

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        placed = hook_points.place_at(self, place, block, name, self._linear)
        if placed is None or not name.endswith("hook_normalized"):
            return placed
        norm = str(placed.site).rpartition(".")[0]
        if any(hook.startswith(f"{norm}.") for hook in self.hooks):
            return placed
        # Unless it has a hook, the bridge computes this on the side, with no gradient.
        return replace(
            placed, site=f"{norm}.hook_in", normalise=partial(weights.normalised, self.find(norm))
        )

    def _linear(self, owner: str, point: str) -> Callable[[], Linear] | None:
        reads_stream = owner.rpartition(".")[2] in ("q", "k", "v", "in", "gate")
        return (
            partial(weights.linear, self.find(owner))
            if reads_stream and point == "hook_out"
            else None
        )

    def usual_name(self, place: str) -> str:
        point = self.survey.hooked[place]
        return next((n for n, p in self.hook_points.items() if p is point and n != place), place)

    def _is_folded(self, norm: Any) -> bool:
        gain = weights.parameter(norm, "w", "weight")
        return gain is not None and bool((gain == gain[0]).all())
