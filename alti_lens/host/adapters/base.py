"""What the rest of the package may ask of a model. Asking never changes it."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ... import compat
from ...errors import AltiError
from ...text.positions import ModelInputs
from ...text.vocabulary import Conventions, Vocabulary
from ..intercept.hooks import Change, intercept, survey
from ..structure import families, remembered, weights
from ..structure.places import Place
from ..structure.tasks import LANGUAGE_MODELLING
from ..structure.wiring import NEURON_READERS, AttentionWiring, HeadWiring, StackWiring, Wiring
from ..vision.tower import Tower

TOKEN_EMBEDDING = "the token embedding"  # As a site: its output, before positions are added.


class Host(ABC):
    """One call's view of a model. Nothing is kept between calls, so nothing goes stale."""

    name: str
    n_heads: int
    n_ctx: int | None
    embedding: Any  # The module that looks tokens up, before positions are added.
    # After the unembedding's path, the site of its input.
    unembed_input = ":in"
    # Whether a norm always uses the scale that its `hook_scale` shows, and not only once edited.
    shows_scales = False
    needs_pairs = False  # Whether it came in a pipeline that never runs it on a single text.
    tower: Tower | None = None  # For a model whose pictures can be explained.

    def __init__(self, model: Any, inner: Any, config: Any, model_type: str) -> None:
        self.model, self.config, self.model_type = model, config, model_type
        self.tokenizer = getattr(model, "tokenizer", None)
        self.processor = getattr(model, "processor", None)
        self.inner = inner  # The Hugging Face model, where there is one.
        self.family = families.family(model_type)
        if any(self.setting(a) != self.setting(str(b), b) for a, b in self.family.usual):
            self.family = replace(self.family, has_plain_ending=False, writes_in_place=True)
        self._found: dict[str, Any] = {}
        self.survey = survey(inner, model)
        self.hooks = tuple(sorted(self.survey.hooked))
        self.wiring = self._wiring()
        self.kind = self.wiring.kind
        self.task = self.wiring.head.task if self.wiring.head else LANGUAGE_MODELLING
        self._layers: dict[str, Sequence[StackWiring]] = {}

    def find(self, path: str) -> Any:
        """Give the module at a path, or None."""
        if path not in self._found:
            self._found[path] = self._walk(path)
        return self._found[path]

    def _walk(self, path: str) -> Any:
        module = self.model
        for name in filter(None, path.split(".")):
            inside = compat.children(module)
            if name == "^":
                module = inside.get("model") or module.base_model
            elif name == "~":
                module = self.inner
            else:
                module = inside.get(name)
            if module is None:
                return None
            module = compat.uncompiled(module)
        return module

    def intercept(
        self, site: str, change: Change, first: bool = False
    ) -> AbstractContextManager[object]:
        """Put a hook at a site: a module's path, with ":in" after it for the module's input."""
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

    def neurons_site(self, layer: StackWiring) -> str | None:
        """Return the site of a layer's MLP neurons, if it has one dense MLP."""
        names = ("mlp.out:in", "mlp.hook_post", *(f"{name}:in" for name in NEURON_READERS))
        sites = (f"{layer.block}.{name}" for name in names)
        return next((site for site in sites if self.find(site.partition(":")[0])), None)

    def layers(self, stack: StackWiring | None = None) -> Sequence[StackWiring]:
        """Give each layer's own wiring; by default of the stack that makes the logits."""
        stack = stack or self.wiring.stacks[-1]
        if stack.name not in self._layers:
            self._layers[stack.name] = stack.layers or [
                replace(stack, block=f"{stack.blocks}.{k}")
                for k in range(len(self.find(stack.blocks)))
            ]
        return self._layers[stack.name]

    @property
    def has_mixers(self) -> bool:
        """Tell whether some layer mixes tokens without attention."""
        layers = (layer for stack in self.wiring.stacks for layer in stack.layers)
        return any(step.mixer for layer in layers for step in layer.attention)

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.config, name, None)
        if value is None and "text_config" in vars(self.config):  # a multimodal checkpoint
            value = getattr(self.config.text_config, name, None)
        return default if value is None else value

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap a pass: admit one thread at a time, and switch off compiled code.

        Compiled code would skip our hooks.
        """
        if self.survey.checkpoints and torch.is_grad_enabled():
            raise AltiError(
                "Gradient checkpointing hides the backward pass. Call model.eval() first."
            )
        with (
            remembered.about(self.inner or self.model).lock,
            torch.compiler.set_stance("force_eager") if self.survey.compiled else nullcontext(),
        ):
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
        if self.wiring.head is None:
            raise AltiError(
                f"{type(self.inner).__name__} has no head that can be read, and is no "
                "sentence-transformers model with a known pooling, so it has no logit to explain. "
                "al.alti(model, ...) needs no head, and nor does direction= with at=."
            )
        return self.wiring.head

    def keep_embeddings_length(self) -> None:
        """Leave out an embedder's last scaling to length 1, so that its length can be explained."""
        if self.task.embeds:
            head = replace(self.head, tail=functools.partial(self.head.tail, keeps_length=True))
            self.wiring = replace(self.wiring, head=head)

    def pools(self, place: Place | None) -> bool:
        """Tell whether what is read there is a mean over all positions."""
        is_head = self.wiring.head is not None and (
            place is None or place.site is None or place.lens
        )
        return is_head and self.head.pooling == "mean"

    @functools.cached_property
    def weight(self) -> Float[Tensor, "d_vocab d_model"]:
        """The token embedding."""
        return self.embedding.W_E if hasattr(self.embedding, "W_E") else self.embedding.weight

    @property
    def device(self) -> torch.device:
        # Offloaded weights are on the meta device, and their hooks fetch the input themselves.
        return torch.device("cpu") if self.weight.is_meta else self.weight.device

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
            inside = {module for block in blocks for module in block.modules()}
            if not inside.isdisjoint(self.survey.looking_ahead):
                return True
        return self.setting("is_causal") is False

    @functools.cached_property
    def causal(self) -> bool:
        """Tell whether later positions may be left out. Each run checks that in its patterns."""
        return self.family.has_plain_ending and not self.looks_ahead

    @functools.cached_property
    def branch_scale(self) -> float:
        return float(self.setting(self.family.branch_scale, 1))

    def gain(self, norm: Any, weight: Tensor) -> Float[Tensor, " d_model"]:
        """Give what a norm with this weight multiplies by."""
        return weight

    def usual_name(self, place: str) -> str:
        """Give the name under which people know a place that holds a hook."""
        return place

    def place(self, at: str) -> Place:
        """Find the place that `at` names.

        `blocks.N` are those of the stack that makes the logits.
        """
        if at == "unembed.hook_in":
            return Place(at)
        if re.search("pattern|attn_scores", str(at)):
            raise AltiError(
                f"at={at!r} holds a number for each pair of positions, and a metric reads one "
                "position. To see why a head attends where it does, use al.qk."
            )
        layers = self.layers()
        count, inside = (
            len(layers),
            re.fullmatch(r"(?:decoder|decoder_blocks|blocks)\.(\d+)\.(.+)", str(at)),
        )
        if inside and int(inside[1]) >= count:
            raise AltiError(
                f"at={at!r} names a block that this model lacks. It has 0 to {count - 1}."
            )
        layer, name = (int(inside[1]), inside[2]) if inside else (None, str(at))
        block = "" if layer is None else f"{layers[layer].block}."
        if inside and len({one.block for one in layers}) < count:
            raise AltiError(f"This model's layers share one block, so {at!r} is no one place.")
        # Each head's own input is a copy of the block's.
        if inside and re.fullmatch(r"(attn\.)?hook_([qkv]_input|attn_in)", name):
            return Place(at, block + layers[0].input, layer)
        if (place := self._place(Place(at, layer=layer), block, name)) is None:
            raise AltiError(
                f"at={at!r} is no place in this model. Use TransformerLens's names, such as "
                "'blocks.0.hook_resid_post' or 'blocks.0.mlp.hook_pre'."
            )
        return place

    @abstractmethod
    def _place(self, place: Place, block: str, name: str) -> Place | None: ...

    def _spare_tokenizer(self) -> Any:
        return None

    def _conventions(self) -> Conventions:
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
    def _wiring(self) -> Wiring: ...

    @abstractmethod
    def forward(self, model_inputs: ModelInputs, **options: Any) -> Tensor | None:
        """Run the model as its user would, and give its logits."""

    @abstractmethod
    def forward_hiding(
        self, model_inputs: ModelInputs, hidden: Bool[Tensor, "batch src"]
    ) -> Tensor | None:
        """Run the model with tokens that keep their positions but that attention cannot see."""

    @abstractmethod
    def generate(
        self, model_inputs: ModelInputs, limit: int, ends: list[int]
    ) -> Int[Tensor, "batch dest"] | None:
        """Give the last stack's ids and their greedy continuation, if the host has a quick way."""

    @abstractmethod
    def logit_scale_and_cap(self) -> tuple[float, float | None]: ...

    @abstractmethod
    def value_bias(self, block: str, wiring: AttentionWiring) -> Float[Tensor, " d_value"] | None:
        """Give `b_V + ln1.b @ W_V`, the part of every value that weight processing moves into
        `b_O`.
        """

    @abstractmethod
    def processing(self) -> tuple[str, ...]:
        """Give the kinds of weight processing that show in the weights, by
        TransformerLens's names.
        """

    @functools.cached_property
    def hook_points(self) -> dict[str, Any]:
        """The hook points, by every name under which an ActivationCache may hold them."""
        if self.model is self.inner:
            raise AltiError("A plain Hugging Face model has no ActivationCache. Leave cache= out.")
        return dict(self.model.hook_dict)
