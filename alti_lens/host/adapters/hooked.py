"""HookedTransformer, HookedEncoder and HookedEncoderDecoder, of TransformerLens 2 and 3."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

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


class Hooked(Host):
    shows_scales = True

    def __init__(self, model: Any) -> None:
        # Every family runs on one implementation here, so only the shape of its blocks counts.
        has_branch_norms = str(model.cfg.original_architecture).startswith(("Olmo2", "Olmo3"))
        like = "olmo2" if has_branch_norms else "gpt2"
        like = "t5" if hasattr(model, "decoder") else "bert" if hasattr(model, "mlm_head") else like
        super().__init__(model, None, model.cfg, like)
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
        segments, start = 1 + (self.kind == "encoder"), self.setting("decoder_start_token_id", 0)
        return replace(super()._conventions(), segments=segments, decoder_start=start)

    def _linear(self, owner: str, point: str) -> Callable[[], Linear] | None:
        module = self.find(owner)
        if point in ("hook_q", "hook_k", "hook_v"):
            letter = point[-1].upper()
            W = parameter(module, unrepeated(f"W_{letter}"), f"W_{letter}")
            b = parameter(module, unrepeated(f"b_{letter}"), f"b_{letter}")
            assert W is not None
            return lambda: (
                W.transpose(0, 1).flatten(1),
                None if b is None else b.float().flatten(),
            )
        if point == "hook_pre" and hasattr(module, "W_gate"):
            return lambda: (module.W_gate, None)
        if point in ("hook_pre", "hook_pre_linear") and hasattr(module, "W_in"):
            return lambda: (module.W_in, vector(module, "b_in") if point == "hook_pre" else None)
        return None

    @property
    def causal(self) -> bool:
        return self.config.attention_dir == "causal" if self.kind == "decoder" else super().causal

    def forward(self, model_inputs: ModelInputs, **options: Any) -> Tensor:
        first = model_inputs[self.wiring.stacks[0].name]
        # Always a mask: without one, a tokenizer that pads on the left hides the BOS.
        mask = "attention_mask" if self.kind == "decoder" else "one_zero_attention_mask"
        options[mask] = first.mask.to(self.device).long()
        if first.types is not None:
            options["token_type_ids"] = first.types.to(self.device)
        if self.kind == "encoder-decoder":
            options["decoder_input"] = model_inputs["decoder"].ids.to(self.device)
        return self.model(first.ids.to(self.device), **options)

    def forward_hiding(self, model_inputs: ModelInputs, hidden: Tensor) -> Tensor:
        def hide(scores: Tensor) -> Tensor:
            return scores.masked_fill(hidden[:, None, None].to(scores.device), -torch.inf)

        # Positions are counted by the mask, so a hole in it would move the later ones.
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
        return 1.0, float(cap) if cap > 0 else None
