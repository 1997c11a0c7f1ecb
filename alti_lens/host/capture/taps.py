"""Activations by site: tapped from a live run, or looked up in an ActivationCache."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...errors import AltiError
from ...trace import Columns, pick
from ..adapters import Host
from ..hooks import intercept, is_hooked


class Taps:
    """Torch hooks, so that TransformerLens's lists of the user's hooks are never touched."""

    live = True
    narrowed = False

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
        if (module := self._host.find(path)) is None:
            return

        def before(activation: Tensor) -> None:
            self._before[site] = activation.clone()  # Users' hooks often edit in place.

        def after(activation: Tensor) -> None:
            self._after[site] = activation
            if then:
                then()

        if self._host.hooks and is_hooked(module):
            self._handles.append(intercept(module, part, before, first=True))
        self._handles.append(intercept(module, part, after))

    def narrow(self, site: str, columns: Columns) -> None:
        """Let the model go on with only these columns. A tap on the site still sees all."""
        path, _, part = site.partition(":")
        module = self._host.find(path)
        module = module._modules.get("_original_component", module)
        self._handles.append(intercept(module, part, lambda u: pick(u, columns)))
        self.narrowed = True

    def get(self, site: str) -> Tensor | None:
        """What the model went on with, after the user's hooks."""
        return self._after.get(site)

    def unedited(self, site: str) -> Tensor | None:
        """What the user's hooks were given, if any are known to have run at this site."""
        return self._before.get(site)

    def clear(self) -> None:
        self._after.clear()
        self._before.clear()


class Cached:
    live = narrowed = False

    def __init__(self, host: Host, cache: Any) -> None:
        entries = getattr(cache, "cache_dict", cache)
        if not isinstance(entries, Mapping):
            raise AltiError(
                f"cache= needs an ActivationCache, not a {type(cache).__name__}. Get one with "
                "`logits, cache = model.run_with_cache(input)`."
            )
        self._host, self._entries = host, entries
        self._has_batch = getattr(cache, "has_batch_dim", True)
        # A filtered cache may hold a hook point only under one of its aliases.
        self._names: dict[int, list[str]] = {}
        for name, point in host.hook_points().items():
            self._names.setdefault(id(point), []).append(name)

    def get(self, site: str) -> Tensor | None:
        if ":" in site:
            return None
        for name in (site, *self._names.get(id(self._host.find(site)), ())):
            if isinstance(entry := self._entries.get(name), Tensor):
                return entry if self._has_batch else entry[None]
        return None

    def unedited(self, site: str) -> None:
        return None


Activations = Taps | Cached
