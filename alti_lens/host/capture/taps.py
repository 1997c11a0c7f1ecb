"""Activations by site: tapped from a live run, or looked up in an ActivationCache."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...errors import AltiError
from ..adapters.base import Host, is_hooked


class Activations(Protocol):
    live: bool

    def get(self, site: str) -> Tensor | None:
        """What the model went on with, after the user's hooks."""

    def unedited(self, site: str) -> Tensor | None:
        """What the user's hooks were given, if any are known to have run at this site."""


def scale_sites(host: Host, *norms: str | None) -> list[str]:
    wanted = host.flavour == "hooked" or host.hooks
    return [f"{norm}.hook_scale" for norm in norms if norm and wanted]


def scale(host: Host, seen: Activations, norm: str) -> Tensor | None:
    """The scale that a norm really used, or None if it is the usual function of its input."""
    site = f"{norm}.hook_scale"
    after, before = seen.get(site), seen.unedited(site)
    if host.flavour == "hooked":
        return after
    # The bridge computes this on the side, wrongly for T5, and uses it only once it is edited.
    return None if after is None or before is None or after.equal(before) else after


class Taps:
    """Torch hooks, so that TransformerLens's lists of the user's hooks are never touched."""

    live = True

    def __init__(self, host: Host) -> None:
        self._host = host
        self._handles: list[RemovableHandle] = []
        self._after: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}

    def __enter__(self) -> "Taps":
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._handles:
            handle.remove()
        self.clear()

    def add(self, site: str, then: Callable[[], None] | None = None) -> None:
        path, _, part = site.partition(":")
        module = self._host.find(path)
        if module is None:
            return

        def tap(store: dict[str, Tensor], copy: bool, then: Callable[[], None] | None) -> Any:
            def hook(_module: Any, args: Any, kwargs: Any, output: Any = None) -> None:
                found = (args or tuple(kwargs.values())) if part == "in" else output
                if isinstance(found, tuple | list):
                    found = found[-1 if part == "last" else 0]
                if isinstance(found, Tensor):
                    store[site] = found.clone() if copy else found
                if then:
                    then()

            # Spares the bridge a defensive copy of every attention pattern.
            hook._is_caching_hook = True  # type: ignore[attr-defined]
            return hook

        register = (
            module.register_forward_pre_hook if part == "in" else module.register_forward_hook
        )
        if self._host.hooks and is_hooked(module):
            # A copy, because users' hooks often edit in place.
            first = tap(self._before, True, None)
            self._handles.append(register(first, prepend=True, with_kwargs=True))
        self._handles.append(register(tap(self._after, False, then), with_kwargs=True))

    def get(self, site: str) -> Tensor | None:
        return self._after.get(site)

    def unedited(self, site: str) -> Tensor | None:
        return self._before.get(site)

    def clear(self) -> None:
        self._after.clear()
        self._before.clear()


class Cached:
    live = False

    def __init__(self, host: Host, cache: Any) -> None:
        entries = getattr(cache, "cache_dict", cache)
        if not isinstance(entries, Mapping):
            raise AltiError(
                f"cache= needs an ActivationCache, not a {type(cache).__name__}. Get one with "
                "`logits, cache = model.run_with_cache(input)`."
            )
        if host.flavour == "plain":
            raise AltiError("A plain Hugging Face model has no ActivationCache. Leave cache= out.")
        self._host, self._entries = host, entries
        self._has_batch = getattr(cache, "has_batch_dim", True)
        # A filtered cache may hold a hook point only under one of its aliases.
        self._names: dict[int, list[str]] = {}
        for name, point in host.model.hook_dict.items():
            self._names.setdefault(id(point), []).append(name)

    def get(self, site: str) -> Tensor | None:
        if ":" in site:
            return None
        for name in (site, *self._names.get(id(self._host.find(site)), ())):
            if isinstance(found := self._entries.get(name), Tensor):
                return found if self._has_batch else found[None]
        return None

    def unedited(self, site: str) -> None:
        return None
