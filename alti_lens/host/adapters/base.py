"""Look at a user's model, without changing it, and say how to read and run it."""

import functools
import importlib.metadata
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from ...errors import AltiError, warn
from .. import wiring
from ..wiring import Wiring

Flavour = Literal["hooked", "bridge", "plain"]
_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "torch")


@functools.cache
def version(package: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", importlib.metadata.version(package))[:2]
    return int(major), int(minor)


@dataclass(frozen=True)
class Padded:
    ids: Int[Tensor, "batch dest"]
    mask: Bool[Tensor, "batch dest"]
    types: Int[Tensor, "batch dest"] | None = None

    @functools.cached_property
    def ends(self) -> Int[Tensor, " batch"]:
        """One past each row's last real token."""
        return (self.mask * torch.arange(1, self.mask.shape[1] + 1)).amax(1)


# A model's input, for each of its stacks.
Feed = dict[str, Padded]


class Host:
    """One call's view of a model. Nothing is kept between calls, so nothing goes stale."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.flavour = _flavour(model)
        # The Hugging Face model and config, where there is one.
        self.inner: Any = {"hooked": None, "plain": model}.get(self.flavour, _wrapped(model))
        self.config: Any = getattr(self.inner, "config", None)
        self.cfg: Any = None if self.flavour == "plain" else model.cfg
        self.family: str = getattr(self.config, "model_type", "")
        self.wiring = self._wiring()
        self.kind = self.wiring.kind
        self.tested = self.flavour == "hooked" or self.family in wiring.TESTED
        self.hooks = self._inspect_modules()
        self._refuse_broken_host()

    def find(self, path: str) -> Any:
        """The module at a path, or None."""
        module = self.model
        for name in filter(None, path.split(".")):
            module = module.base_model if name == "^" else module._modules.get(name)
            if module is None:
                return None
        return module

    def setting(self, name: str, default: Any = None) -> Any:
        value = getattr(self.config or self.cfg, name, None)
        return default if value is None else value

    @functools.cached_property
    def name(self) -> str:
        name = getattr(self.cfg, "model_name", None) or getattr(self.config, "name_or_path", "")
        return str(name or type(self.model).__name__)

    @functools.cached_property
    def weight(self) -> Tensor:
        """The token embedding."""
        if self.flavour == "hooked":
            return self.model.W_E
        embed = self.find("embed") if self.flavour == "bridge" else None
        return (embed or self.inner.get_input_embeddings()).weight

    @property
    def d_vocab(self) -> int:
        return len(self.weight)

    @property
    def device(self) -> torch.device:
        # Offloaded weights are on the meta device, and their hooks fetch the input themselves.
        return torch.device("cpu") if self.weight.is_meta else self.weight.device

    @property
    def causal(self) -> bool:
        """Whether the last stack is known to look only backwards."""
        if self.flavour == "hooked" and self.kind == "decoder":
            return bool(self.cfg.attention_dir == "causal")
        return (
            self.kind != "encoder"
            and self.tested
            and not self.setting("use_bidirectional_attention")
        )

    @property
    def is_t5(self) -> bool:
        is_hooked_t5 = (self.flavour, self.kind) == ("hooked", "encoder-decoder")
        return is_hooked_t5 or self.family in ("t5", "mt5")

    @property
    def n_heads(self) -> int:
        return int(self.cfg.n_heads if self.cfg else self.config.num_attention_heads)

    @property
    def n_layers(self) -> int:
        return sum(len(self.find(stack.blocks)) for stack in self.wiring.stacks)

    @property
    def n_ctx(self) -> int | None:
        if self.family in ("roberta", "xlm-roberta"):  # Positions start after the padding id.
            return int(self.config.max_position_embeddings - self.config.pad_token_id - 1)
        if self.cfg:
            return int(self.cfg.n_ctx)
        return self.setting("max_position_embeddings", self.setting("n_positions"))

    def forward(self, feed: Feed, **options: Any) -> Tensor | None:
        """Run the model as its user would, and give its logits."""
        first = feed[self.wiring.stacks[0].name]
        ids, mask = first.ids.to(self.device), first.mask.to(self.device).long()
        if first.types is not None:
            options["token_type_ids"] = first.types.to(self.device)
        if self.kind == "encoder-decoder":
            # Padding on the right needs no mask in a causal stack.
            name = "decoder_input" if self.flavour == "hooked" else "decoder_input_ids"
            options[name] = feed["decoder"].ids.to(self.device)

        if self.flavour == "hooked":
            # Always a mask: without one, a tokenizer that pads on the left hides the BOS.
            name = "attention_mask" if self.kind == "decoder" else "one_zero_attention_mask"
            return self.model(ids, **{name: mask}, **options)
        if not first.mask.all():
            options["attention_mask"] = mask
        if self.kind != "encoder":
            options["use_cache"] = False
        # When asked for, every layer's pattern stays alive. Only old versions need asking.
        options["output_attentions"] = version("transformers") < (5, 0)
        output = self.model(ids, **options)
        return output if isinstance(output, Tensor) else getattr(output, "logits", None)

    def _wiring(self) -> Wiring:
        if self.flavour == "plain":
            return self._plain_wiring()
        table = wiring.HOOKED if self.flavour == "hooked" else wiring.BRIDGE
        row = wiring.ROWS.get(self.family, "pre-norm")
        if self.flavour == "hooked":
            if self.find("decoder") is not None:
                row = "t5"
            elif self.find("mlm_head") is not None:
                row = "bert"
            elif str(self.cfg.original_architecture).startswith(("Olmo2", "Olmo3")):
                row = "branch-norm"
        if self.find("blocks.0.ln1_post") is not None:
            row = "sandwich"
        found = table.get(row)
        if found is None or any(self.find(stack.blocks) is None for stack in found.stacks):
            raise AltiError(
                f"There is no wiring for {self.family or type(self.model).__name__} models: "
                "their blocks are not where a known family keeps them. See docs/models.md."
            )
        stack = found.stacks[0]
        if found.kind == "decoder":
            attn_only = getattr(self.cfg, "attn_only", False)
            stack = replace(
                stack,
                mlp=None if attn_only else stack.mlp,
                final_norm=stack.final_norm if self.find("ln_final") is not None else None,
            )
            return replace(found, stacks=(stack,))
        fills_masks = type(self.inner).__name__.endswith(("MaskedLM", "PreTraining"))
        if (found.kind, self.flavour) == ("encoder", "bridge") and not fills_masks:
            return replace(found, head=None)
        return found

    def _plain_wiring(self) -> Wiring:
        found = wiring.PLAIN.get(wiring.ROWS.get(self.family, ""))
        if found is None or getattr(self.config, "is_decoder", False):
            raise AltiError(
                f"A plain Hugging Face {type(self.model).__name__} is not wired. Load it through "
                "TransformerLens instead: model = al.load(name_or_path)."
            )
        if found.kind == "encoder":
            names = (cls.__name__.partition("For")[2] for cls in type(self.model).__mro__)
            heads = wiring.PLAIN_HEADS[self.family]
            return replace(found, head=next((heads[n] for n in names if n in heads), None))
        if self.find("lm_head") is None:
            raise AltiError(
                f"{type(self.model).__name__} predicts no tokens, so it has no target to explain. "
                "Load it with AutoModelForSeq2SeqLM."
            )
        return found

    def _inspect_modules(self) -> tuple[str, ...]:
        """Refuse active dropout, and name the places that hold a user's hook."""
        hooks, seen = [], set()
        pending = [(root, "") for root in (self.inner, self.model) if root is not None]
        while pending:
            module, path = pending.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            if module.training and _drops_out(module):
                raise AltiError(
                    "The model is in train mode and has dropout, so its attribution would be "
                    "random. Call model.eval() first."
                )
            if (module._forward_hooks or module._forward_pre_hooks) and is_hooked(module):
                hooks.append(vars(module).get("name") or path.strip(".") or "the model")
            if module._modules:
                pending += [(child, f"{path}.{name}") for name, child in module._modules.items()]
        return tuple(sorted(hooks))

    def _refuse_broken_host(self) -> None:
        old = version("transformer-lens") < (3, 9)
        if (self.flavour, self.kind) == ("hooked", "encoder-decoder") and old:
            raise AltiError(
                "In this TransformerLens, HookedEncoderDecoder lets a target token see its future. "
                "Upgrade to transformer-lens 3.9, or use al.load(name), which goes round it."
            )
        if self.flavour != "bridge" or version("transformer-lens") >= (4, 0):
            return
        if self.family in ("t5", "mt5") and version("transformers") >= (5, 0):
            raise AltiError(
                "The bridge of TransformerLens 3 cannot run T5 with this transformers. Upgrade to "
                "transformer-lens 4.5, or use al.load(name), which goes round the bridge."
            )
        if self.family.startswith("cohere"):
            warn(
                "The bridge of TransformerLens 3 gives Cohere other logits than Hugging Face "
                "does. This explains the bridge's run. Upgrade to transformer-lens 4.5."
            )


def loaded(model: Any) -> Any:
    """`model` may be a function that loads one, so that bad data is found before the wait."""
    return model() if callable(model) and not hasattr(model, "forward") else model


def is_hooked(module: nn.Module) -> bool:
    """Whether a user has a hook here. The libraries keep hooks of their own, which edit nothing."""
    for handle in vars(module).get("fwd_hooks", ()):
        # The bridge mirrors some hook points, such as those of OPT's MLP, by permanent hooks.
        home = _home(getattr(handle, "user_hook", None))
        if not (handle.is_permanent and home.startswith("transformer_lens.model_bridge")):
            return True
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(_home(hook).partition(".")[0] not in _LIBRARIES for hook in hooks)


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _wrapped(model: Any) -> Any:
    return vars(model).get("original_model")


def _flavour(model: Any) -> Flavour:
    # By name: TransformerLens 4 raises on the mere mention of HookedTransformer.
    names = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in names:
        return "bridge"
    if names & {"HookedTransformer", "HookedEncoder", "HookedEncoderDecoder"}:
        return "hooked"
    if "PreTrainedModel" in names:
        return "plain"
    remedy = f"al.load({model!r})" if isinstance(model, str) else "al.load(name)"
    raise AltiError(
        f"The first argument must be a TransformerLens model, not a {type(model).__name__}. "
        f"Get one with {remedy}."
    )
