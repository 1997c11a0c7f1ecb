"""Choose a method for a model, and refuse one that is not defined for it."""

from ..errors import AltiError
from ..host.adapters import Host
from . import registry
from .registry import Method, Unit

_WITH_ARTICLE = {"decoder": "a decoder", "encoder": "an encoder"}


def best_for_tokens(host: Host) -> str:
    """Return the name of the method that did best on this kind of model (docs/evaluation.md)."""
    if host.kind == "encoder":
        return "frozen-linear"
    has_plain_layers = all(len(layer.attention) == 1 for layer in host.layers())
    if host.kind == "decoder" and has_plain_layers and not host.has_mixers:
        return "value-support"
    return "alti-logit"


def require_usable(host: Host, method: Method, unit: Unit) -> None:
    """Refuse a method that is not defined for this model, and name those that are."""
    if _supports(method, host):
        return
    if host.kind in method.kinds:
        cause = "has layers that mix tokens without attention"
    else:
        cause = f"is {_WITH_ARTICLE.get(host.kind, 'an encoder-decoder')}"
    usable = (name for name, other in registry.methods(unit).items() if _supports(other, host))
    raise AltiError(
        f"{host.name} {cause}, and {method.name} is not defined for that. Use one of the methods "
        f"{', '.join(usable)}."
    )


def _supports(method: Method, host: Host) -> bool:
    return host.kind in method.kinds and (method.takes_mixers or not host.has_mixers)
