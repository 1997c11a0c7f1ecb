"""One interface to every way of holding a model. Only this folder knows which way it is."""

from typing import Any

from ...errors import AltiError
from .base import Host
from .bridge import Bridge
from .hooked import Hooked
from .plain import Plain

# By name: TransformerLens 4 raises on the mere mention of HookedTransformer.
_ADAPTERS: dict[str, Any] = {
    "TransformerBridge": Bridge,
    **dict.fromkeys(("HookedTransformer", "HookedEncoder", "HookedEncoderDecoder"), Hooked),
    "PreTrainedModel": Plain,
}


def adapt(model: Any) -> Host:
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    for cls in type(model).__mro__:
        if cls.__name__ in _ADAPTERS:
            return _ADAPTERS[cls.__name__](model)
    remedy = f"al.load({model!r})" if isinstance(model, str) else "al.load(name)"
    raise AltiError(
        f"The first argument must be a TransformerLens model, not a {type(model).__name__}. "
        f"Get one with {remedy}."
    )


def loaded(model: Any) -> Any:
    """`model` may be a function that loads one, so that bad data is found before the wait."""
    return model() if callable(model) and not hasattr(model, "forward") else model
