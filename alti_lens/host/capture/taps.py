"""Activations by site: tapped from a live run, or looked up in an ActivationCache.

A site is a module's path, and means that module's output. With ":in" after it, it means the
module's input, and with ":last" the last item of its output.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...errors import AltiError
from ...kernels.buffers import moved
from ...text.positions import ModelInputs
from ...trace import Columns, pick
from ..adapters import Host
from ..edits.changes import Change, Changes, watching
from ..intercept.hooks import intercept
from .attention import Mixed, Watch


class Taps:
    """Our hooks on one forward pass, and the activations that they have seen."""

    live = True  # Whether the model is running, and is not read from a cache.
    narrowed = False  # Whether the unembedding was given only the explained columns.

    def __init__(self, host: Host, model_inputs: ModelInputs) -> None:
        self._host, self._feed, self._hooks = host, model_inputs, ExitStack()
        self.changes = Changes()
        # Each site's tensor and its values, which a hook may later change in place.
        self._seen: dict[str, tuple[Tensor, Tensor]] = {}
        self.mixed: dict[str, Mixed] = {}  # by the attention's path
        self._watch = Watch(host)

    def __enter__(self) -> "Taps":
        if self._host.hooks:
            self._hooks.enter_context(watching(self._host, self._add_change))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self.clear()

    def _add_change(self, change: Change, _result: Tensor) -> None:
        if any(one.is_ragged and change.depends_on_padding(one) for one in self._feed.values()):
            raise AltiError(
                f"The rows differ in length, and your hook on {change.name} counts positions from "
                "the end or mixes them, so it would act on padding. Explain one row a call, or use "
                "al.run."
            )
        self.changes.waiting.append(change)

    def add(self, site: str, then: Callable[[], None] | None = None, copy: bool = False) -> None:
        """Keep a site's activation when the pass reaches it, and `then` call a function."""
        path, _, part = site.partition(":")
        if (module := self._host.find(path)) is None:
            return

        def keep(activation: Tensor) -> None:
            self._seen[site] = (
                activation,
                activation.clone() if copy or self._host.hooks else activation,
            )
            if then:
                self._watch.paused = True
                then()
                self._watch.paused = False

        self._hooks.enter_context(intercept(module, part, keep))

    def watch(self, path: str, z_site: str, shape: tuple[int, int, int]) -> None:
        module, end = self._host.find(path), self._host.find(z_site.partition(":")[0])
        if module is not None and end is not None:
            report = partial(self.mixed.__setitem__, path)
            self._hooks.enter_context(self._watch.on(module, end, shape, report))

    def narrow(self, site: str, columns: Columns) -> None:
        """Let the model go on with only these columns. A tap on the site still sees all."""
        path, _, part = site.partition(":")
        module = self._host.find(path)
        module = compat.children(module).get("_original_component", module)
        self._hooks.enter_context(intercept(module, part, lambda u: pick(u, columns)))
        self.narrowed = True

    def thin(self, module: Any, columns: Columns, shape: torch.Size) -> None:
        """Run a module at these columns alone. The others get zeros."""
        is_thinned = False

        def picked(u: Tensor) -> Tensor | None:
            nonlocal is_thinned
            is_thinned = u.shape[:-1] == shape  # Not where the model splits it into chunks.
            return pick(u, columns) if is_thinned else None

        def spread(u: Tensor) -> Tensor | None:
            if not is_thinned:
                return None
            index = moved(columns, u.device)[..., None].expand_as(u)
            return u.new_zeros(*shape, u.shape[-1]).scatter_(1, index, u)

        self._hooks.enter_context(intercept(module, "in", picked))
        self._hooks.enter_context(intercept(module, "", spread, first=True))

    def get(self, site: str) -> Tensor | None:
        """Give what the model went on with, after the user's hooks."""
        return self._seen[site][1] if site in self._seen else None

    def unedited(self, site: str) -> Tensor | None:
        """Give a site's activation before any hook changed it, here or where it came from."""
        return self.changes.origin(*self._seen[site]) if site in self._seen else None

    def clear(self) -> None:
        self._seen.clear()
        self.mixed.clear()
        self.changes.waiting.clear()


class Cached:
    live = narrowed = False

    def __init__(self, host: Host, cache: Any) -> None:
        entries = getattr(cache, "cache_dict", cache)
        if not isinstance(entries, Mapping):
            raise AltiError(
                f"cache= needs an ActivationCache, not a {type(cache).__name__}. Get one with "
                "`logits, cache = model.run_with_cache(input)`."
            )
        self._host, self._entries, self.changes = host, entries, Changes()
        self.mixed: dict[str, Mixed] = {}
        self._has_batch = getattr(cache, "has_batch_dim", True)
        # A filtered cache may hold a hook point only under one of its aliases.
        self._names: dict[int, list[str]] = {}
        for name, point in host.hook_points.items():
            self._names.setdefault(id(point), []).append(name)

    def get(self, site: str) -> Tensor | None:
        if ":" in site:
            return None
        for name in (site, *self._names.get(id(self._host.find(site)), ())):
            if isinstance(entry := self._entries.get(name), Tensor):
                return entry if self._has_batch else entry[None]
        return None

    def unedited(self, site: str) -> Tensor | None:
        return self.get(site)  # A cache does not show what was edited.


Activations = Taps | Cached
