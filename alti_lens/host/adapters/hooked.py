"""The `Host` for HookedTransformer and its relatives, in TransformerLens 2 and 3."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...compat import unrepeated, version
from ...errors import AltiError
from ...text.positions import ModelInputs
from ...text.vocabulary import Conventions
from ..intercept.hooks import intercept
from ..structure import wiring
from ..structure.places import Linear, Place
from ..structure.weights import parameter, vector
from ..structure.wiring import AttentionWiring, Wiring
from . import hook_points
from .base import Host

if TYPE_CHECKING:
    from .base import HookedModel


def _similar_family(model: HookedModel) -> str:
    """Return the family whose blocks have the same shape as this model's.

    TransformerLens runs every family on one implementation, so nothing else about it counts.
    """
    if hasattr(model, "decoder"):
        return "t5"
    if hasattr(model, "mlm_head"):
        return "bert"
    if str(model.cfg.original_architecture).startswith(("Olmo2", "Olmo3")):
        return "olmo2"  # Its norms follow the branches.
    return "gpt2"


class Hooked(Host):
    """A HookedTransformer, HookedEncoder or HookedEncoderDecoder."""

    shows_scales = True

    def __init__(self, model: HookedModel) -> None:
        super().__init__(model, None, model.cfg, _similar_family(model))
        self.name = str(model.cfg.model_name or type(model).__name__)
        self.n_heads = int(model.cfg.n_heads)
        self.n_ctx = None if self.kind == "encoder-decoder" else int(model.cfg.n_ctx)
        self.embedding = self.find("embed.embed") or self.find("embed")
        if self.kind == "encoder-decoder" and version("transformer-lens") < (3, 9):
            raise AltiError(
                "In this TransformerLens, HookedEncoderDecoder lets a target token see its future. "
                "Upgrade to transformer-lens 3.9, or use al.load(name), which goes round it."
            )

    def _wiring(self) -> Wiring:
        return hook_points.wiring_from(self, wiring.HOOKED)

    def value_bias(self, block: str, wiring: AttentionWiring) -> Tensor | None:
        return hook_points.value_bias(self, block, wiring)

    def processing(self) -> tuple[str, ...]:
        return hook_points.processing(self, lambda norm: type(norm).__name__.endswith("Pre"))

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        return hook_points.place_at(self, place, block, name, self._linear)

    def _conventions(self) -> Conventions:
        segments = 2 if self.kind == "encoder" else 1
        start = self.setting("decoder_start_token_id", 0)
        return replace(super()._conventions(), segments=segments, decoder_start=start)

    def _weight_names(self, name: str) -> list[str]:
        """Return the names under which an attention may keep the weight that its hooks show."""
        if self.setting("ungroup_grouped_query_attention"):  # Each head has its own key and value.
            return [name]
        return [unrepeated(name), name]

    def _linear(self, owner: str, point: str) -> Callable[[], Linear] | None:
        """Return a function that reads the linear layer behind a hook point, if there is one."""
        module = self.find(owner)
        if point in ("hook_q", "hook_k", "hook_v"):
            letter = point[-1].upper()
            W, b = (parameter(module, *self._weight_names(f"{kind}_{letter}")) for kind in "Wb")
            assert W is not None

            def flat_over_heads() -> Linear:
                weight = W.transpose(0, 1).flatten(1)
                if b is None:
                    return weight, None
                return weight, b.float().flatten()

            return flat_over_heads
        if point == "hook_pre" and hasattr(module, "W_gate"):
            return lambda: (module.W_gate, None)
        if point == "hook_pre" and hasattr(module, "W_in"):
            return lambda: (module.W_in, vector(module, "b_in"))
        if point == "hook_pre_linear" and hasattr(module, "W_in"):
            return lambda: (module.W_in, None)
        return None

    @property
    def causal(self) -> bool:
        if self.kind == "decoder":
            return self.config.attention_dir == "causal"
        return super().causal

    def forward(self, model_inputs: ModelInputs, **options: object) -> Tensor:
        batch = model_inputs[self.wiring.stacks[0].name]
        # Always pass a mask. Without one, a tokenizer that pads on the left hides the BOS.
        mask_argument = "attention_mask" if self.kind == "decoder" else "one_zero_attention_mask"
        options[mask_argument] = batch.mask.to(self.device).long()
        if batch.types is not None:
            options["token_type_ids"] = batch.types.to(self.device)
        if self.kind == "encoder-decoder":
            options["decoder_input"] = model_inputs["decoder"].ids.to(self.device)
        return self.model(batch.ids.to(self.device), **options)

    def forward_hiding(self, model_inputs: ModelInputs, hidden: Tensor) -> Tensor:
        def hide(scores: Tensor) -> Tensor:
            return scores.masked_fill(hidden[:, None, None].to(scores.device), -torch.inf)

        # TransformerLens counts positions by the mask, so a hole in it would shift later tokens.
        with ExitStack() as hooks:
            for block in self.model.blocks:
                hooks.enter_context(intercept(block.attn.hook_attn_scores, "", hide))
            return self.forward(model_inputs)

    def generate(self, model_inputs: ModelInputs, limit: int, ends: list[int]) -> Tensor | None:
        prompt = model_inputs["decoder"]
        if self.kind != "decoder" or not (self.vocabulary.optional and prompt.mask.all()):
            return None
        stop = {"eos_token_id": ends} if ends else {"stop_at_eos": False}
        ids = prompt.ids.to(self.device)
        return self.model.generate(ids, limit, do_sample=False, verbose=False, **stop)

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        cap = self.setting("output_logits_soft_cap", 0)
        if cap > 0:
            return 1.0, float(cap)
        return 1.0, None
