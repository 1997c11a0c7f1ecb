"""A Hugging Face model as it is."""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...errors import AltiError, log
from ...text.positions import ModelInputs, Padded
from ...text.vocabulary import Conventions, is_usable
from ..intercept.hooks import intercept
from ..intercept.stopping import EarlyStop
from ..loading import embedder
from ..loading.common import not_text
from ..structure import remembered, weights, wiring
from ..structure.discovery import probe
from ..structure.families import FAMILIES, VISION_FAMILIES
from ..structure.places import Place
from ..structure.wiring import AttentionWiring, HeadWiring, Wiring
from ..vision.tower import Tower
from .base import Host


class HuggingFace(Host):
    def __init__(
        self, model: Any, inner: Any = None, recipe: embedder.EmbeddingRecipe | None = None
    ) -> None:
        inner, self.recipe = inner or model, recipe
        super().__init__(model, inner, inner.config, inner.config.model_type)
        self.name = str(self.config.name_or_path or type(model).__name__)
        self.n_heads = self.wiring.heads or int(self.setting("num_attention_heads", 0))
        self.n_ctx = None if self.family.unbounded else self._context()
        self.embedding = self.find("embed") or inner.get_input_embeddings()
        if self.model_type in VISION_FAMILIES and self.kind == "decoder":
            self.tower = Tower(self, VISION_FAMILIES[self.model_type])

    def _context(self) -> int | None:
        size = self.setting("max_position_embeddings", self.setting("n_positions"))
        size = self.setting("max_seq_len") if size is None else size
        table = self.find("^.embeddings.position_embeddings")
        if size and getattr(table, "padding_idx", None) is not None:  # They start after that id.
            return int(size - table.padding_idx - 1)
        rope = self.setting("rope_parameters", self.setting("rope_scaling", {}))
        if size and rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic", "linear"):
            trained = rope.get("original_max_position_embeddings") or size
            return max(size, int(trained * (rope.get("factor") or 1)))
        return size

    def _wiring(self) -> Wiring:
        model = self.model
        if model.main_input_name != "input_ids":
            raise not_text(type(model))
        row = self._discovered()
        if row.kind == "encoder-decoder" and row.head is None:
            raise AltiError(
                f"{type(model).__name__} predicts no tokens that can be read, so it has no target "
                "to explain. Load it with AutoModelForSeq2SeqLM."
            )
        if row.head is None and self.recipe is None:
            self.recipe = embedder.recipe_of(model)
        return replace(row, head=self.recipe.head) if self.recipe else row

    def _discovered(self) -> Wiring:
        def forward(ids: Tensor, decoder: Tensor | None = None) -> Tensor | None:
            given = {} if decoder is None else {"decoder_input_ids": decoder}
            return self._logits(self.inner, None, ids, **given, **self._uncached())

        with self.running():
            return probe.discover(self.model, self.inner, self.survey, forward)

    def _uncached(self) -> dict[str, Any]:
        has_cache = self.setting("use_cache") is not None or self.setting("is_encoder_decoder")
        # In transformers 4, an encoder's task head may not take it.
        takes = {"use_cache", "kwargs"} & {*inspect.signature(type(self.inner).forward).parameters}
        return {"use_cache": False} if has_cache and takes else {}

    def _logits(
        self, model: Any, head: HeadWiring | None, ids: Tensor, **given: Any
    ) -> Tensor | None:
        """Run a model for its logits. A span's two are the last axis."""
        score, scores = compat.children(self.inner).get("score"), []

        stop = EarlyStop()

        def keep(made: Tensor) -> None:
            scores.append(made)
            stop.now()  # What follows needs a padding token, which many have not.

        with nullcontext() if score is None else intercept(score, "", keep), stop:
            output = model(ids, **given)
            if getattr(output, "start_logits", None) is not None:
                return torch.stack([output.start_logits, output.end_logits], -1)
            if head and head.task.embeds:
                return embedder.pooled(head, output[0], given.get("attention_mask"))
            return output if isinstance(output, Tensor) else getattr(output, "logits", None)
        return scores[0]

    def _conventions(self) -> Conventions:
        tokenise = self.recipe.row if self.recipe else None
        conventions = replace(super()._conventions(), tokenise=tokenise)
        # TransformerLens has a setting for it. A plain model gets what its tokenizer gives.
        if self.model is not self.inner:
            return conventions
        return replace(conventions, prepend_bos=remembered.about(self.model).prepends_bos)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap a pass. Flash and flex attention cannot be watched, so torch's own stands in."""
        with super().running(), ExitStack() as stack:
            if re.search("flash|flex", compat.attention_implementation(self.config)):
                is_capped = self.setting("attn_logit_softcapping")
                name = "sdpa" if compat.supports_sdpa(self.inner) and not is_capped else "eager"
                stack.enter_context(compat.attention_set_to(self.config, name))
            yield

    def _spare_tokenizer(self) -> Any:
        """Find the tokenizer by the model's name, for a model that does not hold one."""
        from transformers import AutoTokenizer

        name, known = self.config.name_or_path, remembered.about(self.model).tokenizers
        if name and name not in known:
            try:
                tokenizer = AutoTokenizer.from_pretrained(name)
            except Exception as error:  # Each tokenizer class fails in its own way without files.
                log.info("Found no tokenizer for %s: %r", name, error)
                tokenizer = None
            known[name] = tokenizer if is_usable(tokenizer) else None
        return known.get(name)

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        stack = self.layers()[place.layer or 0]
        if name.endswith("hook_normalized"):
            norm = self._place(place, block, name.replace("hook_normalized", "hook_out"))
            if norm is None:
                return None
            normalise = partial(weights.normalised, self.find(str(norm.site)))
            return replace(norm, site=f"{norm.site}:in", normalise=normalise)
        if not block:
            is_final = name == "ln_final.hook_out" and stack.final_norm
            return replace(place, site=stack.final_norm) if is_final else None
        taken = {
            stack.mlp,
            stack.mlp_norm,
            *(n for a in stack.attention for n in (a.norm, a.branch_norm)),
        }

        def first(role: str) -> str | None:
            known = (block + n for n in wiring.ROLES.get(role, ()) if n not in taken)
            return next((path for path in known if self.find(path) is not None), None)

        mlp_input = first("ln2.hook_out") or first("mlp.hook_pre")
        attention = next((step for step in stack.attention if not step.mixer), None)
        sites = {
            "hook_resid_pre": block + stack.input,
            "hook_resid_mid": mlp_input and f"{mlp_input}:in",
            "hook_resid_post": block + stack.output,
            "mlp.hook_post": self.neurons_site(stack),
            "hook_mlp_out": stack.mlp and block + stack.mlp,
        }
        if attention is not None:
            sites["attn.hook_z"] = block + attention.z
            sites["hook_attn_out"] = block + (attention.branch_norm or attention.weights)
        if name in sites:
            return replace(place, site=sites[name]) if sites[name] else None
        if (site := first(name)) is None:
            return None
        if name.startswith("ln"):
            return replace(place, site=site)
        linear = partial(weights.linear, self.find(site))
        return replace(
            place, site=site, linear=linear, part=self._part(site, name, linear()[0].shape[1])
        )

    def _part(self, site: str, name: str, width: int) -> slice | list[int] | None:
        """Give where a layer that makes several things at once keeps this one."""
        if site.endswith("gate_up_proj"):
            return slice(width // 2) if name == "mlp.hook_pre" else slice(width // 2, None)
        if not site.endswith(("c_attn", "qkv_proj", "query_key_value")):
            return None
        if self.model_type not in FAMILIES or self.setting("new_decoder_architecture"):
            raise AltiError(
                f"This model makes {name} in one layer with others. Use hook_resid_pre."
            )
        which, columns = "qkv".index(name[-1]), torch.arange(width, device="cpu")
        if site.endswith("query_key_value") and not self.setting("multi_query"):
            return columns.view(self.n_heads, 3, -1)[:, which].flatten().tolist()
        shared = (
            1 if self.setting("multi_query") else self.setting("num_key_value_heads", self.n_heads)
        )
        d_head = width // (self.n_heads + 2 * shared)
        return columns.split([n * d_head for n in (self.n_heads, shared, shared)])[which].tolist()

    def forward(self, model_inputs: ModelInputs, **options: Any) -> Tensor | None:
        # Without a cache, transformers 4 makes a causal mask even for modules that want none.
        if self.kind == "encoder-decoder" or not self.looks_ahead:
            options = self._uncached() | options
        ids, given = self._arguments(model_inputs)
        first = model_inputs[self.wiring.stacks[0].name]
        # Without a mask, attention takes its fastest path. Causal rows never see what follows.
        looks_back = self.kind == "decoder" and self.causal and not self.hooks
        looks_back = looks_back and not self.task.embeds  # Its pooling reads the mask.
        if first.is_full or (looks_back and first.ends.equal(first.mask.sum(1))):
            del given["attention_mask"]
        options["output_attentions"] = False
        with self._showing(first) as shown:
            return self._logits(self.model, self.wiring.head, ids, **given | shown, **options)

    def _showing(self, padded: Padded) -> AbstractContextManager[dict[str, Tensor]]:
        return self.tower.showing(padded) if self.tower else nullcontext({})

    def _arguments(self, model_inputs: ModelInputs) -> tuple[Tensor, dict[str, Tensor]]:
        first = model_inputs[self.wiring.stacks[0].name]
        given = {"attention_mask": first.mask.long(), "token_type_ids": first.types}
        if self.kind == "encoder-decoder":  # Padding on the right needs no mask in a causal stack.
            given["decoder_input_ids"] = model_inputs["decoder"].ids
        on_device = {name: u.to(self.device) for name, u in given.items() if u is not None}
        return first.ids.to(self.device), on_device

    def forward_hiding(self, model_inputs: ModelInputs, hidden: Tensor) -> Tensor | None:
        ((stack, padded),), options = model_inputs.items(), {}
        if any(sight.grids is not None for sight in padded.sights):
            raise AltiError(
                f"{self.name} counts a picture's positions by the mask, so no token can be masked. "
                'Use method="erasure-zero".'
            )
        # TransformerLens counts positions by the mask, so a hole in it would move the later ones.
        if self.kind == "decoder" and "position_ids" in signature(self.inner.forward).parameters:
            options["position_ids"] = (padded.mask.cumsum(1) - 1).to(self.device)
        return self.forward({stack: replace(padded, mask=padded.mask & ~hidden)}, **options)

    def generate(
        self, model_inputs: ModelInputs, limit: int, ends: list[int], **options: Any
    ) -> Tensor:
        from transformers import GenerationConfig

        ids, given = self._arguments(model_inputs)
        # A checkpoint's own settings may ask for beams, samples and penalties, or ban tokens, and
        # transformers fills in from them whatever is not given. So a twin runs without them.
        twin = copy.copy(self.inner)
        twin.generation_config = GenerationConfig(
            max_new_tokens=limit,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
            suppress_tokens=self.vocabulary.conventions.never_chosen or None,
            decoder_start_token_id=int(model_inputs["decoder"].ids[0, 0]),
            **options,
        )
        with self._showing(model_inputs["decoder"]) as shown:
            return twin.generate(ids, **given | shown)

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        if self.head.logit_scale is not None:
            return self.head.logit_scale, self.head.logit_cap
        # From the module: compatibility mode folds Cohere's scale, and resets it only there.
        scale = getattr(self.inner, "logit_scale", 1) / self.setting(self.family.logit_divisor, 1)
        return float(scale), self.setting(self.family.logit_cap) or None

    def value_bias(self, block: str, wiring: AttentionWiring) -> Tensor | None:
        if wiring.value_layer is None:
            return None
        layer = self.find(f"{block}.{wiring.value_layer}")
        norm = self.find(f"{block}.{wiring.input_norm}") if wiring.input_norm else None
        total = weights.output_for_no_token(layer, norm)
        if total is None or wiring.value_columns is None:
            return total
        return total[list(wiring.value_columns)]

    def processing(self) -> tuple[str, ...]:
        return ()
