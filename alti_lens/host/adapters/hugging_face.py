"""The `Host` for a Hugging Face model, which is run unmodified and read through torch hooks."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError, advice, log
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
from ..structure.wiring import AttentionWiring, HeadWiring, StackWiring, Wiring
from ..vision.tower import Tower
from .base import Host

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class HuggingFace(Host):
    """A Hugging Face model.

    `model` is what gets called, and `inner` is the Hugging Face model inside it, if it is a bridge.
    `recipe` says how an embedder tokenises and pools.
    """

    def __init__(
        self,
        model: PreTrainedModel | TransformerBridge,
        inner: PreTrainedModel | None = None,
        recipe: embedder.EmbeddingRecipe | None = None,
    ) -> None:
        inner, self.recipe = inner or model, recipe
        super().__init__(model, inner, inner.config, inner.config.model_type)
        self.name = str(self.config.name_or_path or type(model).__name__)
        self.n_heads = self.wiring.heads or int(self.setting("num_attention_heads", 0))
        self.n_ctx = None if self.family.unbounded else self._context_length()
        self.embedding = self.find("embed") or inner.get_input_embeddings()
        if self.model_type in VISION_FAMILIES and self.kind == "decoder":
            self.tower = Tower(self, VISION_FAMILIES[self.model_type])

    def _context_length(self) -> int | None:
        """Return the largest number of positions that the model takes, if its config says."""
        size = self.setting("max_position_embeddings", self.setting("n_positions"))
        if size is None:
            size = self.setting("max_seq_len")
        table = self.find("^.embeddings.position_embeddings")
        if size and getattr(table, "padding_idx", None) is not None:
            return int(size - table.padding_idx - 1)  # Position ids start after the padding id.
        rope = self.setting("rope_parameters", self.setting("rope_scaling", {}))
        if size and rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic", "linear"):
            trained = rope.get("original_max_position_embeddings") or size
            return max(size, int(trained * (rope.get("factor") or 1)))
        return size

    def _wiring(self) -> Wiring:
        model = self.model
        if model.main_input_name != "input_ids":
            raise not_text(type(model))
        discovered = self._discovered()
        if discovered.kind == "encoder-decoder" and discovered.head is None:
            raise AltiError(
                f"{type(model).__name__} predicts no tokens that can be read, so it has no target "
                "to explain. Load it with AutoModelForSeq2SeqLM."
            )
        if discovered.head is None and self.recipe is None:
            self.recipe = embedder.recipe_of(model)
        if self.recipe:
            return replace(discovered, head=self.recipe.head)
        return discovered

    def _discovered(self) -> Wiring:
        def forward(ids: Tensor, decoder: Tensor | None = None) -> Tensor | None:
            arguments = self._uncached()
            if decoder is not None:
                arguments["decoder_input_ids"] = decoder
            return self._logits(self.inner, None, ids, **arguments)

        with self.running():
            return probe.discover(self.model, self.inner, self.survey, forward)

    def _uncached(self) -> dict[str, object]:
        """Return the arguments that switch off the key-value cache, if the model has one."""
        has_cache = self.setting("use_cache") is not None or self.setting("is_encoder_decoder")
        # In transformers 4, an encoder with a task head may not accept `use_cache`.
        parameters = signature(type(self.inner).forward).parameters
        if has_cache and ("use_cache" in parameters or "kwargs" in parameters):
            return {"use_cache": False}
        return {}

    def _logits(
        self, model: nn.Module, head: HeadWiring | None, ids: Tensor, **arguments: Any
    ) -> Tensor | None:
        """Run a model and return its logits, or an embedder's embeddings.

        A span's start and end logits are stacked on the last axis. A model with a `score` layer
        is stopped there, and that layer's output at every position is returned.
        """
        score_layer = compat.children(self.inner).get("score")
        scores = []
        stop = EarlyStop()

        def keep_scores(output: Tensor) -> None:
            scores.append(output)
            stop.now()  # The model's next step needs a padding token, which many models lack.

        with ExitStack() as hooks, stop:
            if score_layer is not None:
                hooks.enter_context(intercept(score_layer, "", keep_scores))
            output = model(ids, **arguments)
            if getattr(output, "start_logits", None) is not None:
                return torch.stack([output.start_logits, output.end_logits], -1)
            if head and head.task.embeds:
                return embedder.pooled(head, output[0], arguments.get("attention_mask"))
            if isinstance(output, Tensor):
                return output
            return getattr(output, "logits", None)
        return scores[0]

    def _conventions(self) -> Conventions:
        tokenise = self.recipe.row if self.recipe else None
        conventions = replace(super()._conventions(), tokenise=tokenise)
        # A bridge has its own BOS setting. A plain model follows `al.load`, or else its tokenizer.
        if self.model is not self.inner:
            return conventions
        return replace(conventions, prepend_bos=remembered.about(self.model).prepends_bos)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap a forward pass, and swap out flash or flex attention, which cannot be observed."""
        with super().running(), ExitStack() as stack:
            if re.search("flash|flex", compat.attention_implementation(self.config)):
                is_capped = self.setting("attn_logit_softcapping")
                name = "sdpa" if compat.supports_sdpa(self.inner) and not is_capped else "eager"
                stack.enter_context(compat.attention_set_to(self.config, name))
            yield

    def _spare_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Find the tokenizer by the model's name, for a model that does not hold one."""
        from transformers import AutoTokenizer

        name, tokenizers = self.config.name_or_path, remembered.about(self.model).tokenizers
        if name and name not in tokenizers:
            try:
                tokenizer = AutoTokenizer.from_pretrained(name)
            except Exception as error:  # Each tokenizer class fails in its own way without files.
                log.info("Found no tokenizer for %s: %r", name, error)
                tokenizer = None
            tokenizers[name] = tokenizer if is_usable(tokenizer) else None
        return tokenizers.get(name)

    def _place(self, place: Place, block: str, name: str) -> Place | None:
        layer = self.layers()[place.layer or 0]
        if name.endswith("hook_normalized"):
            norm = self._place(place, block, name.replace("hook_normalized", "hook_out"))
            if norm is None:
                return None
            normalise = partial(weights.normalised, self.find(str(norm.site)))
            return replace(norm, site=f"{norm.site}:in", normalise=normalise)
        if not block:
            if name == "ln_final.hook_out" and layer.final_norm:
                return replace(place, site=layer.final_norm)
            return None

        sites = self._sites_by_name(layer, block)
        site = sites[name] if name in sites else self._path_of_role(layer, block, name)
        if not site:
            return None
        if name in sites or name.startswith("ln"):
            return replace(place, site=site)
        linear = partial(weights.linear, self.find(site))
        width = linear()[0].shape[1]
        return replace(place, site=site, linear=linear, part=self._columns(site, name, width))

    def _sites_by_name(self, layer: StackWiring, block: str) -> dict[str, str | None]:
        """Return the sites of a block's main activations, by TransformerLens's names."""
        mlp_reader = self._path_of_role(layer, block, "ln2.hook_out")
        if mlp_reader is None:
            mlp_reader = self._path_of_role(layer, block, "mlp.hook_pre")
        sites = {
            "hook_resid_pre": block + layer.input,
            "hook_resid_mid": mlp_reader and f"{mlp_reader}:in",
            "hook_resid_post": block + layer.output,
            "mlp.hook_post": self.neurons_site(layer),
            "hook_mlp_out": layer.mlp and block + layer.mlp,
        }
        attention = next((step for step in layer.attention if not step.mixer), None)
        if attention is not None:
            sites["attn.hook_z"] = block + attention.z
            sites["hook_attn_out"] = block + (attention.branch_norm or attention.weights)
        return sites

    def _path_of_role(self, layer: StackWiring, block: str, role: str) -> str | None:
        """Return the path of the block's module that plays a role in `wiring.ROLES`, or None."""
        # Families use one name for different norms, so skip modules that have another known role.
        taken = {layer.mlp, layer.mlp_norm}
        for step in layer.attention:
            taken |= {step.norm, step.branch_norm}
        for name in wiring.ROLES.get(role, ()):
            if name not in taken and self.find(block + name) is not None:
                return block + name
        return None

    def _columns(self, site: str, name: str, width: int) -> slice | list[int] | None:
        """Return the columns that hold `name` in a fused layer's output, or None if not fused."""
        if site.endswith("gate_up_proj"):
            if name == "mlp.hook_pre":
                return slice(width // 2)
            return slice(width // 2, None)
        if not site.endswith(("c_attn", "qkv_proj", "query_key_value")):
            return None
        if self.model_type not in FAMILIES or self.setting("new_decoder_architecture"):
            raise AltiError(
                f"This model makes {name} in one layer with others. Use hook_resid_pre."
            )
        qkv_index = "qkv".index(name[-1])
        columns = torch.arange(width, device="cpu")
        if self.setting("multi_query"):
            kv_heads = 1
        elif site.endswith("query_key_value"):  # Each head's query, key and value are adjacent.
            return columns.view(self.n_heads, 3, -1)[:, qkv_index].flatten().tolist()
        else:
            kv_heads = self.setting("num_key_value_heads", self.n_heads)
        d_head = width // (self.n_heads + 2 * kv_heads)
        widths = [self.n_heads * d_head, kv_heads * d_head, kv_heads * d_head]
        return columns.split(widths)[qkv_index].tolist()

    def forward(self, model_inputs: ModelInputs, **options: object) -> Tensor | None:
        # Without a cache, transformers 4 makes a causal mask even for modules that want none.
        if self.kind == "encoder-decoder" or not self.looks_ahead:
            options = self._uncached() | options
        ids, arguments = self._arguments(model_inputs)
        batch = model_inputs[self.wiring.stacks[0].name]
        if not self._needs_mask(batch):  # Without a mask, attention takes its fastest path.
            del arguments["attention_mask"]
        options["output_attentions"] = False
        with self._showing(batch) as image_arguments:
            return self._logits(
                self.model, self.wiring.head, ids, **arguments | image_arguments, **options
            )

    def _needs_mask(self, batch: Padded) -> bool:
        """Tell whether the outputs that we read depend on the attention mask."""
        if batch.is_full:
            return False
        is_causal = self.kind == "decoder" and self.causal and not self.hooks
        if not is_causal or self.task.embeds:  # An embedder's pooling reads the mask.
            return True
        # A causal model never attends to padding on the right.
        return not batch.ends.equal(batch.mask.sum(1))

    def _showing(self, padded: Padded) -> AbstractContextManager[dict[str, Tensor]]:
        """Return a context that feeds in the batch's images, and yields the arguments for them."""
        if self.tower:
            return self.tower.showing(padded)
        return nullcontext({})

    def _arguments(self, model_inputs: ModelInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the input ids and the other tensor arguments, on the model's device."""
        batch = model_inputs[self.wiring.stacks[0].name]
        arguments = {"attention_mask": batch.mask.long(), "token_type_ids": batch.types}
        if self.kind == "encoder-decoder":  # Padding on the right needs no mask in a causal stack.
            arguments["decoder_input_ids"] = model_inputs["decoder"].ids
        on_device = {
            name: tensor.to(self.device) for name, tensor in arguments.items() if tensor is not None
        }
        return batch.ids.to(self.device), on_device

    def forward_hiding(self, model_inputs: ModelInputs, hidden: Tensor) -> Tensor | None:
        ((stack, padded),) = model_inputs.items()
        options = {}
        if any(sight.grids is not None for sight in padded.sights):
            raise AltiError(
                f"{self.name} counts an image's positions by the mask, so no token can be masked. "
                "Use " + advice('method="erasure-zero".', "--method erasure-zero.")
            )
        # TransformerLens counts positions by the mask, so a hole in it would move the later ones.
        if self.kind == "decoder" and "position_ids" in signature(self.inner.forward).parameters:
            options["position_ids"] = (padded.mask.cumsum(1) - 1).to(self.device)
        return self.forward({stack: replace(padded, mask=padded.mask & ~hidden)}, **options)

    def generate(
        self, model_inputs: ModelInputs, limit: int, ends: list[int], **options: object
    ) -> Tensor:
        from transformers import GenerationConfig

        ids, arguments = self._arguments(model_inputs)
        # A checkpoint's own settings may ask for beams, samples and penalties, or ban tokens, and
        # transformers fills in from them whatever is not given. So run a copy that lacks them.
        plain_copy = copy.copy(self.inner)
        plain_copy.generation_config = GenerationConfig(
            max_new_tokens=limit,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
            suppress_tokens=self.vocabulary.conventions.never_chosen or None,
            decoder_start_token_id=int(model_inputs["decoder"].ids[0, 0]),
            **options,
        )
        with self._showing(model_inputs["decoder"]) as image_arguments:
            return plain_copy.generate(ids, **arguments | image_arguments)

    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        if self.head.logit_scale is not None:
            return self.head.logit_scale, self.head.logit_cap
        # Read the module, not the config: compatibility mode folds Cohere's scale into the
        # weights, and resets it only on the module.
        scale = getattr(self.inner, "logit_scale", 1) / self.setting(self.family.logit_divisor, 1)
        return float(scale), self.setting(self.family.logit_cap) or None

    def value_bias(self, block: str, wiring: AttentionWiring) -> Tensor | None:
        if wiring.value_layer is None:
            return None
        layer = self.find(f"{block}.{wiring.value_layer}")
        total = weights.output_for_no_token(layer, self.input_norm(block, wiring))
        if total is None or wiring.value_columns is None:
            return total
        return total[list(wiring.value_columns)]

    def processing(self) -> tuple[str, ...]:
        return ()
