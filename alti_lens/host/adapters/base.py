"""`Host`: everything that the rest of the package may ask of a model.

Subclasses implement it for each library. None of its methods leaves a change on the model.
"""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError, advice
from ...text.positions import ModelInputs
from ...text.vocabulary import Conventions, Vocabulary
from ..intercept.hooks import Change, intercept, survey
from ..structure import families, remembered, weights
from ..structure.places import Place
from ..structure.tasks import LANGUAGE_MODELLING
from ..structure.wiring import NEURON_READERS, AttentionWiring, HeadWiring, StackWiring, Wiring
from ..vision.tower import Tower

if TYPE_CHECKING:
    from transformer_lens import (
        HookedEncoder,
        HookedEncoderDecoder,
        HookedTransformer,
        HookedTransformerConfig,
    )
    from transformer_lens.hook_points import HookPoint
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    HookedModel: TypeAlias = HookedTransformer | HookedEncoder | HookedEncoderDecoder

# The site of the token embedding's output, before positions are added.
TOKEN_EMBEDDING = "the token embedding"


class Host(ABC):
    """A model, seen through one interface for the length of one call.

    Each call makes a new `Host`, so what a host caches cannot go stale. A "site" names a tensor in
    the forward pass by a module's path, as structure/wiring.py explains.
    """

    name: str
    n_heads: int
    n_ctx: int | None
    embedding: Any  # The module that looks tokens up, before positions are added.
    # The suffix that turns the unembedding's path into the site of its input.
    unembed_input = ":in"
    # Whether a norm always uses the scale in its `hook_scale`, and not only after an edit.
    shows_scales = False
    needs_pairs = False  # Whether the model came in a pipeline that only runs it on text pairs.
    tower: Tower | None = None  # The vision tower, if the model's images can be explained.

    def __init__(
        self,
        model: PreTrainedModel | TransformerBridge | HookedModel,
        inner: Any,
        config: PretrainedConfig | HookedTransformerConfig,
        model_type: str,
    ) -> None:
        self.model, self.config, self.model_type = model, config, model_type
        self.tokenizer = getattr(model, "tokenizer", None)
        self.processor = getattr(model, "processor", None)
        self.inner = inner  # The Hugging Face model, where there is one.
        self.family = families.family(model_type)
        if not self._has_usual_settings():
            self.family = replace(self.family, has_plain_ending=False, writes_in_place=True)
        self._found: dict[str, nn.Module | None] = {}
        self.survey = survey(inner, model)
        self.hooks = tuple(sorted(self.survey.hooked))
        self.wiring = self._wiring()
        self.kind = self.wiring.kind
        self.task = self.wiring.head.task if self.wiring.head else LANGUAGE_MODELLING
        self._layers: dict[str, Sequence[StackWiring]] = {}

    def _has_usual_settings(self) -> bool:
        """Tell whether the config has the settings that its entry in `FAMILIES` assumes."""
        # `usual` is the name of another setting, or else the value itself.
        return all(
            self.setting(name) == self.setting(str(usual), usual)
            for name, usual in self.family.usual
        )

    def find(self, path: str) -> Any:
        """Return the module at a dotted path, or None.

        In a path, `^` is the base model below the head, and `~` is the Hugging Face model.
        """
        if path not in self._found:
            self._found[path] = self._walk(path)
        return self._found[path]

    def _walk(self, path: str) -> nn.Module | None:
        module = self.model
        for name in filter(None, path.split(".")):
            children = compat.children(module)
            if name == "^":
                module = children.get("model") or module.base_model
            elif name == "~":
                module = self.inner
            else:
                module = children.get(name)
            if module is None:
                return None
            module = compat.uncompiled(module)
        return module

    def intercept(
        self, site: str, change: Change, first: bool = False
    ) -> AbstractContextManager[object]:
        """Return a context in which `change` is hooked to a site, or to `TOKEN_EMBEDDING`.

        A site is a module's path, with ":in" after it for the module's input. With `first`, the
        hook runs before the module's other hooks.
        """
        if site == TOKEN_EMBEDDING:
            return self._intercept_embedding(change)
        path, _, part = site.partition(":")
        return intercept(self.find(path), part, change, first)

    @contextmanager
    def _intercept_embedding(self, change: Change) -> Iterator[None]:
        lookups: list[None] = []
        with (
            intercept(self.embedding, "", lambda _: lookups.append(None)),
            intercept(self.embedding, "", change),
        ):
            yield
        if len(lookups) != 1:
            raise AltiError(
                f"{self.name} looked its tokens up {len(lookups)} times, so its embeddings cannot "
                "be edited. Use a method that needs no gradient or erasure."
            )

    def input_norm(self, block: str, wiring: AttentionWiring) -> nn.Module | None:
        """Return the norm whose output an attention layer reads, if there is one."""
        if not wiring.input_norm:
            return None
        return self.find(f"{block}.{wiring.input_norm}")

    def neurons_site(self, layer: StackWiring) -> str | None:
        """Return the site of a layer's MLP neurons, if it has one dense MLP."""
        names = ("mlp.out:in", "mlp.hook_post", *(f"{name}:in" for name in NEURON_READERS))
        sites = (f"{layer.block}.{name}" for name in names)
        return next((site for site in sites if self.find(site.partition(":")[0])), None)

    def layers(self, stack: StackWiring | None = None) -> Sequence[StackWiring]:
        """Return the wiring of each layer of a stack, by default of the last stack."""
        stack = stack or self.wiring.stacks[-1]
        if stack.layers and stack.name not in self._layers:
            self._layers[stack.name] = stack.layers
        if stack.name not in self._layers:
            # A wiring from a table describes one block, and all blocks are alike.
            paths = [f"{stack.blocks}.{k}" for k in range(len(self.find(stack.blocks)))]
            self._layers[stack.name] = [replace(stack, block=path) for path in paths]
        return self._layers[stack.name]

    @property
    def has_mixers(self) -> bool:
        """Tell whether some layer mixes tokens without attention."""
        layers = (layer for stack in self.wiring.stacks for layer in stack.layers)
        return any(step.mixer for layer in layers for step in layer.attention)

    def setting(self, name: str, default: object = None) -> Any:
        """Return a value of the model's config, or `default` if it is missing or None."""
        value = getattr(self.config, name, None)
        if value is None and "text_config" in vars(self.config):  # a multimodal checkpoint
            value = getattr(self.config.text_config, name, None)
        if value is None:
            return default
        return value

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap a forward pass: admit one thread at a time, and switch off compiled code.

        Compiled code would skip our hooks.
        """
        if self.survey.checkpoints and torch.is_grad_enabled():
            raise AltiError(
                "Gradient checkpointing hides the backward pass. Call model.eval() first."
            )
        with ExitStack() as stack:
            stack.enter_context(remembered.about(self.inner or self.model).lock)
            if self.survey.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    @functools.cached_property
    def has_stock_head(self) -> bool:
        """Whether the logits are known to be the unembedding's weights times its input."""
        if not self.family.has_plain_ending or self.hooks or self.head.task.embeds:
            return False
        if not self.head.is_last:
            return False
        # Any module that holds the unembedding may do more to its output.
        names = self.head.unembed.split(".")
        holders = [self.inner, *(self.find(".".join(names[:k])) for k in range(len(names)))]
        is_stock = all(weights.is_stock(holder) for holder in holders if holder is not None)
        return is_stock and weights.is_readable(self.find(self.head.unembed))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = self.tokenizer or getattr(self.processor, "tokenizer", None)
        return Vocabulary(tokenizer or self._spare_tokenizer(), self._conventions())

    @property
    def head(self) -> HeadWiring:
        """The wiring of the model's head. Raises an `AltiError` if there is none."""
        if self.wiring.head is None:
            alti = advice("al.alti(model, ...)", "--method alti")
            raise AltiError(
                f"{type(self.inner).__name__} has no head that can be read, and is no "
                "sentence-transformers model with a known pooling, so it has no logit to explain. "
                f"{alti} needs no head, and nor does direction= with at=."
            )
        return self.wiring.head

    def keep_embeddings_length(self) -> None:
        """Leave out an embedder's last scaling to length 1, so that its length can be explained."""
        if self.task.embeds:
            head = replace(self.head, tail=functools.partial(self.head.tail, keeps_length=True))
            self.wiring = replace(self.wiring, head=head)

    def pools(self, place: Place | None) -> bool:
        """Tell whether the value that is read at `place` is a mean over all positions."""
        if self.wiring.head is None:
            return False
        uses_head = place is None or place.site is None or place.lens
        return uses_head and self.head.pooling == "mean"

    @functools.cached_property
    def weight(self) -> Float[Tensor, "d_vocab d_model"]:
        """The token embedding's matrix."""
        if hasattr(self.embedding, "W_E"):
            return self.embedding.W_E
        return self.embedding.weight

    @property
    def device(self) -> torch.device:
        """The device to put the model's inputs on."""
        # Offloaded weights are on the meta device, and their hooks fetch the input themselves.
        if self.weight.is_meta:
            return torch.device("cpu")
        return self.weight.device

    @functools.cached_property
    def is_on_one_device(self) -> bool:
        """Whether all of the model's weights are on the same device."""
        return len({weight.device for weight in (self.inner or self.model).parameters()}) == 1

    @property
    def n_layers(self) -> int:
        return sum(len(self.layers(stack)) for stack in self.wiring.stacks)

    @functools.cached_property
    def looks_ahead(self) -> bool:
        """Tell whether the last stack, or one of its modules, says that it is not causal."""
        if self.kind == "encoder" or self.setting("use_bidirectional_attention"):
            return True
        if self.kind == "decoder" and self.survey.looking_ahead:
            blocks = (self.find(layer.block) for layer in self.layers())
            modules = {module for block in blocks for module in block.modules()}
            if not modules.isdisjoint(self.survey.looking_ahead):
                return True
        return self.setting("is_causal") is False

    @functools.cached_property
    def causal(self) -> bool:
        """Whether a run may drop the later positions. Each run checks this on its patterns."""
        return self.family.has_plain_ending and not self.looks_ahead

    @functools.cached_property
    def branch_scale(self) -> float:
        """The factor on a branch's output, before it is added to the residual stream."""
        return float(self.setting(self.family.branch_scale, 1))

    def gain(self, norm: nn.Module, weight: Tensor) -> Float[Tensor, " d_model"]:
        """Return the gain of a norm with this weight. Some norms multiply by `1 + weight`."""
        return weight

    def usual_name(self, place: str) -> str:
        """Return the name that users know for the hooked module at this path."""
        return place

    def place(self, at: str) -> Place:
        """Return the `Place` that `at` names, or raise an `AltiError`.

        `blocks.N` counts the blocks of the last stack, which makes the logits.
        """
        if at == "unembed.hook_in":
            return Place(at)
        if re.search("pattern|attn_scores", str(at)):
            raise AltiError(
                f"at={at!r} holds a number for each pair of positions, and a metric reads one "
                "position. To see why a head attends where it does, use al.qk."
            )
        layers = self.layers()
        in_block = re.fullmatch(r"(?:decoder|decoder_blocks|blocks)\.(\d+)\.(.+)", str(at))
        if in_block:
            index, name, count = int(in_block[1]), in_block[2], len(layers)
            if index >= count:
                raise AltiError(
                    f"at={at!r} names a block that this model lacks. It has 0 to {count - 1}."
                )
            if len({layer.block for layer in layers}) < count:
                raise AltiError(f"This model's layers share one block, so {at!r} is no one place.")
            block = f"{layers[index].block}."
            # Each head's own input is a copy of the block's input.
            if re.fullmatch(r"(attn\.)?hook_([qkv]_input|attn_in)", name):
                return Place(at, block + layers[0].input, index)
            place = self._place(Place(at, layer=index), block, name)
        else:
            place = self._place(Place(at), "", str(at))
        if place is None:
            raise AltiError(
                f"at={at!r} is no place in this model. Use TransformerLens's names, such as "
                "'blocks.0.hook_resid_post' or 'blocks.0.mlp.hook_pre'."
            )
        return place

    @abstractmethod
    def _place(self, place: Place, block: str, name: str) -> Place | None:
        """Return `place` with its site filled in, or None if the model has no such activation.

        `block` is the block's path with a final dot, or "". `name` is the rest of `at`.
        """

    def _spare_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Return a tokenizer for a model that holds none, if one can be found."""
        return None

    def _conventions(self) -> Conventions:
        """Return what the text code needs to know about this model's inputs."""
        generation = getattr(self.inner, "generation_config", None)
        start = getattr(generation, "decoder_start_token_id", None)
        return Conventions(
            kind=self.kind,
            d_vocab=len(self.weight),
            n_ctx=self.n_ctx,
            segments=int(self.setting("type_vocab_size") or 1),
            prepend_bos=getattr(getattr(self.model, "cfg", None), "default_prepend_bos", False),
            special_ids={k: self.setting(f"{k}_token_id") for k in ("bos", "eos", "pad")},
            decoder_start=self.setting("decoder_start_token_id", start),
            forced_first=getattr(generation, "forced_bos_token_id", None),
            generates=self.wiring.head is not None and self.task.has_vocabulary,
            reads_pairs=self.kind == "encoder" or not self.task.has_vocabulary,
            needs_pairs=self.needs_pairs,
            embeds=self.task.embeds,
            vision=self.tower,
            starts_from_last_label=self.family.starts_from_last_label,
            target_opens_with_bos=self.family.target_opens_with_bos,
        )

    @abstractmethod
    def _wiring(self) -> Wiring:
        """Return the model's wiring, from a table or by discovery."""

    @abstractmethod
    def forward(self, model_inputs: ModelInputs, **options: object) -> Tensor | None:
        """Run the model as its user would, and return its logits."""

    @abstractmethod
    def forward_hiding(
        self, model_inputs: ModelInputs, hidden: Bool[Tensor, "batch src"]
    ) -> Tensor | None:
        """Run the model with tokens that keep their positions but that attention cannot see."""

    @abstractmethod
    def generate(
        self, model_inputs: ModelInputs, limit: int, ends: list[int]
    ) -> Int[Tensor, "batch dest"] | None:
        """Return the last stack's ids with a greedy continuation of at most `limit` tokens.

        Generation stops at an id in `ends`. Return None if the library has no quick way to do it.
        """

    @abstractmethod
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """Return the factor on the unembedding's output, and the logits' soft cap or None."""

    @abstractmethod
    def value_bias(self, block: str, wiring: AttentionWiring) -> Float[Tensor, " d_value"] | None:
        """Return `b_V + ln1.b @ W_V`, or None if the layer has neither bias.

        This part is the same in every token's value, and weight processing moves it into `b_O`.
        """

    @abstractmethod
    def processing(self) -> tuple[str, ...]:
        """Return TransformerLens's names for the weight processing that the weights show."""

    @functools.cached_property
    def hook_points(self) -> dict[str, HookPoint]:
        """The hook points, by every name under which an ActivationCache may hold them."""
        if self.model is self.inner:
            raise AltiError("A plain Hugging Face model has no ActivationCache. Leave cache= out.")
        return dict(self.model.hook_dict)
