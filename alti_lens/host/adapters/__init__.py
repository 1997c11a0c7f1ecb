"""One interface to every way of holding a model. Only this folder knows which way it is."""

from typing import Any

from ... import compat
from ...errors import AltiError
from .base import Host
from .bridge import Bridge
from .hooked import Hooked
from .hugging_face import HuggingFace

# By name: TransformerLens 4 raises on the mere mention of HookedTransformer.
_ADAPTERS: dict[str, Any] = {
    "TransformerBridge": Bridge,
    **dict.fromkeys(("HookedTransformer", "HookedEncoder", "HookedEncoderDecoder"), Hooked),
    "PreTrainedModel": HuggingFace,
}


def adapt(model: Any) -> Host:
    model = compat.uncompiled(model)
    if any(cls.__name__ == "PeftModel" for cls in type(model).__mro__):
        return _inside_peft(model)
    for cls in type(model).__mro__:
        if cls.__name__ in _ADAPTERS:
            return _ADAPTERS[cls.__name__](model)
    remedy = f"al.load({model!r})" if isinstance(model, str) else "al.load(name)"
    raise AltiError(
        f"The first argument must be a TransformerLens model or a Hugging Face one, not a "
        f"{type(model).__name__}. Get one with {remedy}."
    )


def _inside_peft(model: Any) -> Host:
    """Adapters such as LoRA live in the model's own layers. Others need PEFT's forward pass."""
    config = model.active_peft_config
    is_routed = getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA"
    if config.is_prompt_learning or is_routed:
        raise AltiError(
            f"This {type(config).__name__} adds tokens to the input, or depends on it, so its "
            "parts belong to no token. Adapters that only change weights, such as LoRA, work."
        )
    host = adapt(model.get_base_model())
    host.holder = model
    return host


def loaded(model: Any) -> Any:
    """`model` may be a function that loads one, so that bad data is found before the wait."""
    return model() if callable(model) and not hasattr(model, "forward") else model
