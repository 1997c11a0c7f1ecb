"""Activations by site: tapped from a live run, or looked up in an ActivationCache.

A site is a module's path, and means that module's output. With ":in" after it, it means the
module's input, and with ":last" the last item of its output.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ... import compat
from ...errors import AltiError
from ...kernels.buffers import moved
from ...text.positions import ModelInputs
from ...trace import Columns, pick
from ..adapters import Host
from ..attention import Mixed, Watch
from ..edits.changes import Changes, HookChange, watching
from ..intercept.hooks import intercept


class Taps:
    """Our hooks on one forward pass, and the activations that they have seen."""

    live = True  # Whether the model is running, rather than read from a cache.
    narrowed = False  # Whether the unembedding was given only the explained columns.

    def __init__(self, host: Host, model_inputs: ModelInputs) -> None:
        self._host = host
        self._model_inputs = model_inputs
        self._hooks = ExitStack()
        self.changes = Changes()
        # Each site's tensor, and its values when tapped. A hook may later change it in place.
        self._tapped: dict[str, tuple[Tensor, Tensor]] = {}
        self.mixed: dict[str, Mixed] = {}  # By the attention module's path.
        self._watch = Watch(host)

    def __enter__(self) -> "Taps":
        if self._host.hooks:
            self._hooks.enter_context(watching(self._host, self._add_change))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()
        self.clear()

    def _add_change(self, change: HookChange | None, _result: Tensor) -> None:
        if change is None:
            return
        stacks = self._model_inputs.values()
        if any(padded.is_ragged and change.depends_on_padding(padded) for padded in stacks):
            raise AltiError(
                f"The rows differ in length, and your hook on {change.name} counts positions from "
                "the end or mixes them, so it would act on padding. Explain one row a call, or use "
                "al.run."
            )
        self.changes.waiting.append(change)

    def add(self, site: str, then: Callable[[], None] | None = None, copy: bool = False) -> None:
        """Keep a site's activation when the pass reaches it, and then call `then`.

        Pass `copy` if the model may later change the activation in place.
        """
        path, _, part = site.partition(":")
        module = self._host.find(path)
        if module is None:
            return

        def keep(activation: Tensor) -> None:
            values = activation
            if copy or self._host.hooks:
                values = activation.clone()
            self._tapped[site] = activation, values
            if then:
                self._watch.paused = True
                then()
                self._watch.paused = False

        self._hooks.enter_context(intercept(module, part, keep))

    def watch(self, path: str, z_site: str, shape: tuple[int, int, int]) -> None:
        """Capture the pattern and the values of the attention at `path` in `self.mixed`."""
        module, end = self._host.find(path), self._host.find(z_site.partition(":")[0])
        if module is not None and end is not None:
            report = partial(self.mixed.__setitem__, path)
            self._hooks.enter_context(self._watch.on(module, end, shape, report))

    def narrow(self, site: str, columns: Columns) -> None:
        """Pass only these columns on from a site. An earlier tap there still sees all of them."""
        path, _, part = site.partition(":")
        module = self._host.find(path)
        module = compat.original_component(module)
        self._hooks.enter_context(intercept(module, part, lambda x: pick(x, columns)))
        self.narrowed = True

    def thin(self, module: nn.Module, columns: Columns, shape: torch.Size) -> None:
        """Run a module at these columns alone. Its output is zero at the other positions."""
        is_thinned = False

        def picked(activation: Tensor) -> Tensor | None:
            nonlocal is_thinned
            # A model that splits the activation into chunks is left alone.
            is_thinned = activation.shape[:-1] == shape
            if not is_thinned:
                return None
            return pick(activation, columns)

        def spread(activation: Tensor) -> Tensor | None:
            if not is_thinned:
                return None
            index = moved(columns, activation.device)[..., None].expand_as(activation)
            return activation.new_zeros(*shape, activation.shape[-1]).scatter_(1, index, activation)

        self._hooks.enter_context(intercept(module, "in", picked))
        self._hooks.enter_context(intercept(module, "", spread, first=True))

    def get(self, site: str) -> Tensor | None:
        """Return a site's activation after the user's hooks, or None if it was not tapped."""
        if site not in self._tapped:
            return None
        _, values = self._tapped[site]
        return values

    def unedited(self, site: str) -> Tensor | None:
        """Return a site's activation before any hook changed it, here or at an earlier site."""
        if site not in self._tapped:
            return None
        return self.changes.origin(*self._tapped[site])

    def clear(self) -> None:
        self._tapped.clear()
        self.mixed.clear()
        self.changes.waiting.clear()


class Cached:
    """The activations in an ActivationCache, looked up as those of `Taps` are."""

    live = narrowed = False

    def __init__(self, host: Host, cache: object) -> None:
        entries = getattr(cache, "cache_dict", cache)
        if not isinstance(entries, Mapping):
            raise AltiError(
                f"cache= needs an ActivationCache, not a {type(cache).__name__}. Get one with "
                "`logits, cache = model.run_with_cache(input)`."
            )
        self._host = host
        self._entries = entries
        self.changes = Changes()
        self.mixed: dict[str, Mixed] = {}
        self._has_batch = getattr(cache, "has_batch_dim", True)
        # A filtered cache may hold a hook point only under one of its aliases.
        self._aliases: dict[int, list[str]] = {}
        for name, point in host.hook_points.items():
            self._aliases.setdefault(id(point), []).append(name)

    def get(self, site: str) -> Tensor | None:
        if ":" in site:
            return None
        for name in (site, *self._aliases.get(id(self._host.find(site)), ())):
            entry = self._entries.get(name)
            if isinstance(entry, Tensor):
                return entry if self._has_batch else entry[None]
        return None

    def unedited(self, site: str) -> Tensor | None:
        return self.get(site)  # A cache does not show what was edited.


Activations = Taps | Cached
