"""Run a model, or replay its cache, and hand on each block's steps as soon as it ends.

So only one block's attention patterns are alive at a time.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import AltiError
from ...text.positions import Feed
from ...trace import Columns, Readout, Step, Stream, pick
from ..adapters import Host
from ..wiring import StackWiring
from . import blocks, checks, readout
from .norms import freeze, scale, scale_sites
from .taps import Cached, Taps


class _Done(Exception):
    """Ends a forward pass once nothing more is needed from it."""


def _stop() -> None:
    raise _Done


@dataclass
class Run:
    """Gives every step to `consume`, and reads the head at `columns`, if there are any."""

    host: Host
    feed: Feed
    consume: Callable[[Step], None]
    cache: Any = None
    invariant: bool = False
    columns: Columns | None = None
    unbroken: bool = False  # refuse an edit of the stream between blocks, at `columns`
    last_mlp: bool = False  # without it and `columns`, the run ends at the last attention

    @torch.no_grad()
    def __call__(self) -> Readout | None:
        if isinstance(self.seen, Cached):
            return self.replay(self.seen)
        with self.host.running(), self.seen:
            return self.live(self.seen)

    def __post_init__(self) -> None:
        host = self.host
        self.seen = Taps(host) if self.cache is None else Cached(host, self.cache)
        self.order = [
            (stack, layer)
            for stack in host.wiring.stacks
            for layer in range(len(host.find(stack.blocks)))
        ]
        self.done, self.tolerance = 0, 0.0
        self.stream: Stream | None = None
        self.watched: Stream | None = None

    def live(self, taps: Taps) -> Readout | None:
        host = self.host
        for index, (stack, layer) in enumerate(self.order):
            block = f"{stack.blocks}.{layer}"
            # The last MLP mixes nothing. Earlier blocks have vouched for the wiring by then.
            skips_mlp = (
                index == len(self.order) - 1 > 0
                and self.columns is None
                and not self.last_mlp
                and host.family.tested
                and not host.hooks
                and len(stack.attention) == 1
            )
            for site in blocks.sites(host, block, stack):
                taps.add(site, partial(self.try_to_end, taps, block, stack) if skips_mlp else None)
            taps.add(f"{block}.{stack.output}", partial(self.end_block, taps, index))

        if self.columns is not None:
            norms = host.wiring.stacks[-1].final_norm, host.head.norm
            for site in scale_sites(host, *norms):
                taps.add(site)
            # Any other head may do more to its logits, so they are made and checked.
            taps.add(readout.input_site(host), _stop if host.has_stock_head else None)
            if host.head.predicts == "token" and not (host.has_stock_head or host.hooks):
                taps.narrow(f"{host.head.unembed}:in", self.columns)

        logits = None
        with suppress(_Done):
            logits = host.forward(self.feed)
        if self.done != len(self.order):
            self.refuse_order(self.done)
        with _full_precision(host):
            return self.read_head(logits)

    def replay(self, cache: Cached) -> Readout | None:
        if not self.host.family.tested:
            raise AltiError(
                f"{self.host.model_type} is not among the tested families, so its whole run has to "
                "be checked, and a cache does not hold all of it. Leave cache= out."
            )
        with _full_precision(self.host):
            self.check_tokens(cache)
            for index in range(len(self.order)):
                self.read_block(index)
            return self.read_head(None)

    def try_to_end(self, taps: Taps, block: str, stack: StackWiring) -> None:
        wiring = stack.attention[0]
        needed = (wiring.pattern, wiring.out or wiring.z)
        if all(taps.get(f"{block}.{site}") is not None for site in needed):
            with _full_precision(self.host):
                self.read_block(len(self.order) - 1, whole=False)
            raise _Done

    def end_block(self, taps: Taps, index: int) -> None:
        with _full_precision(self.host):
            self.read_block(index)
        taps.clear()
        if self.done == len(self.order) and self.columns is None and self.host.family.tested:
            raise _Done

    def read_block(self, index: int, *, whole: bool = True) -> None:
        if index != self.done:
            self.refuse_order(index)
        stack, layer = self.order[index]
        reader = blocks.BlockReader(self.host, self.seen, self.feed, stack, layer, self.invariant)
        steps = reader.steps(whole=whole)
        watched = self.unbroken and stack is self.host.wiring.stacks[-1]
        if watched and layer:
            self.check_unbroken(steps[0].residual, f"{reader.block}.{stack.input}")
        self.stream, self.tolerance = steps[-1].output, reader.tolerance
        if watched:
            assert self.columns is not None
            # A copy, since the next block's hooks may edit the stream in place.
            self.watched = pick(self.stream, self.columns)
            if self.host.hooks:
                self.check_unbroken(reader.stream(stack.output), f"{reader.block}.{stack.output}")
        for step in steps:
            self.consume(step)
        self.done += 1

    def read_head(self, logits: Tensor | None) -> Readout | None:
        if self.columns is None:
            return None
        stack, layer = self.order[-1]
        stream = self.stream
        assert stream is not None
        if self.unbroken and self.host.hooks:
            self.check_unbroken(stream, "the final norm's input")
        if stack.final_norm:
            sigma = scale(self.host, self.seen, stack.final_norm)
            norm = freeze(self.host, self.host.find(stack.final_norm), stream, sigma)
            self.consume(step := Step(stack.name, layer, stream, norm(stream), norm=norm))
            stream = step.output
        return readout.read(self.host, self.seen, stream, self.columns, logits, self.tolerance)

    def check_unbroken(self, after: Stream, site: str) -> None:
        assert self.watched is not None
        assert self.columns is not None
        after = pick(after, self.columns)
        if torch.equal(self.watched.to(after.device), after):
            return
        checks.require_finite(site, after)
        raise AltiError(
            f"The residual stream was edited at {site} (hook_resid_pre or hook_resid_post), at "
            "the explained position. What earlier layers wrote may no longer reach the logit, so "
            "it cannot be split. Edit heads at hook_z or MLPs at hook_mlp_out, or use al.alti, "
            "which follows this edit."
        )

    def check_tokens(self, cache: Cached) -> None:
        """A cache of another text of the same length would pass every other check."""
        given = self.feed[self.order[0][0].name]
        sites = ("embed.hook_in", "hook_embed", "embed.hook_embed")
        cached = next((u for u in map(cache.get, sites) if u is not None), None)
        if cached is None or cached.shape[:2] != given.ids.shape:
            return
        if cached.is_floating_point():
            rows = self.host.embedding.forward(given.ids.to(self.host.device))
            same = torch.isclose(rows, cached.to(rows), rtol=1e-2, atol=1e-4).all(-1).cpu()
        else:
            same = cached.cpu() == given.ids
        if not same[given.mask].all():
            raise AltiError(
                "The cache was made from other tokens than this input. Give the text or ids that "
                "went into run_with_cache, or leave cache= out."
            )

    def refuse_order(self, index: int) -> None:
        raise AltiError(
            f"Layer {self.order[index][1]} did not run exactly once and in its turn. Models that "
            "loop over or skip their blocks are not supported."
        )


def _full_precision(host: Host) -> torch.autocast:
    """The user's autocast is for the model, not for the maths."""
    return torch.autocast(host.device.type, enabled=False)
