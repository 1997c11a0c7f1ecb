"""Run a model, or replay its cache, and hand on each block's steps as soon as it ends.

So only one block's activations are alive at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ... import compat
from ...errors import AltiError
from ...text.positions import ModelInputs
from ...trace import Columns, Readout, Step, Stream
from ..adapters import Host
from ..intercept.stopping import EarlyStop
from ..structure import weights
from ..structure.places import Place
from ..structure.wiring import AttentionWiring, StackWiring
from . import attention, blocks, checks, inside, readout
from .blocks import BlockReader
from .norms import freeze, scale, scale_sites
from .taps import Cached, Taps

_SHORT = 128  # tokens


@dataclass
class Run:
    """Gives every step to `consume`. With `columns`, it reads the head or a `place` at those."""

    host: Host
    model_inputs: ModelInputs
    consume: Callable[[Step], None]
    cache: Any = None
    invariant: bool = False
    columns: Columns | None = None
    place: Place | None = None
    last_mlp: bool = False  # without it and `columns`, the run ends at the last attention
    options: dict[str, Any] | None = None  # for the model's forward pass
    skipped: int = 0  # of a live run's first blocks: they run, and are not read

    def __post_init__(self) -> None:
        host = self.host
        self.seen = (
            Taps(host, self.model_inputs) if self.cache is None else Cached(host, self.cache)
        )
        self.order = [(one, k) for s in host.wiring.stacks for k, one in enumerate(host.layers(s))]
        self.ran, self.done = 0, self.skipped  # blocks run, and blocks that need no more reading
        self.ledger, self.stop = checks.Ledger(), EarlyStop()
        tokens = sum(padded.ids.numel() for padded in self.model_inputs.values())
        self.is_short = tokens <= _SHORT and host.family.has_plain_ending and not host.hooks
        self.is_eager = compat.attention_implementation(host.config) == "eager"
        self.reader: BlockReader | None = None
        self.stream: Stream | None = None
        self.readout: Readout | None = None
        # The block that holds the place. Those above it do not run.
        self.place_index = None
        if self.place and self.place.layer is not None:
            self.place_index = len(self.order) - len(host.layers()) + self.place.layer
            del self.order[self.place_index + 1 :]

    def __call__(self) -> Readout | None:
        try:
            if isinstance(self.seen, Cached):
                head = self.replay(self.seen)
            else:
                with torch.no_grad(), self.host.running(), self.seen:
                    head = self.live(self.seen)
        except AltiError:
            self.ledger.settle()  # The first fault is the cause of the later ones.
            raise
        self.ledger.settle()
        return head

    def live(self, taps: Taps) -> Readout | None:
        host = self.host
        tapped, read = set(), {stack.block for stack, _ in self.order[self.skipped :]}
        for index, (stack, _) in enumerate(self.order):
            if (block := stack.block) in tapped:  # ALBERT's layers are all one block.
                continue
            tapped.add(block)
            # The last MLP mixes nothing. Earlier blocks have vouched for the wiring by then.
            may_end = index == len(self.order) - 1 > 0 and len(stack.attention) == 1
            may_end = may_end and host.family.has_plain_ending and not host.hooks
            may_end = may_end and not stack.has_parallel_mlp  # That MLP counts in the matrix.
            early = partial(self.try_to_end, block, stack)
            for site in blocks.sites(host, stack) if block in read else ():
                wanted = self.columns is not None or self.last_mlp
                taps.add(
                    site,
                    early if may_end and not wanted else None,
                    copy=host.family.writes_in_place,
                )
            for wiring in stack.attention:
                # Unread, eager attention is still watched, so that it holds no whole pattern.
                if not wiring.mixer and (block in read or self.is_eager):
                    self.watch(taps, block, stack, wiring)
            ends = None if index == self.place_index else partial(self.end_block, block)
            taps.add(f"{block}.{stack.output}", ends)
        for stack in host.wiring.stacks:
            for site in scale_sites(host, stack.final_norm):
                taps.add(site)

        if self.place and self.place.site:
            taps.add(self.place.site, self.reach)
        elif self.columns is not None and host.head.unembed:
            for site in scale_sites(host, host.head.norm):
                taps.add(site)
            # Any other head may do more to its logits, so they are made and checked.
            taps.add(readout.input_site(host), self.stop.now if host.has_stock_head else None)
            if host.task.has_vocabulary and not (host.has_stock_head or host.hooks):
                taps.narrow(f"{host.head.unembed}:in", self.columns)
            self.spare_last_mlp(taps, self.columns)

        logits = None
        with self.stop:
            logits = host.forward(self.model_inputs, **self.options or {})
        if self.place and self.place.site and self.readout is None:
            raise AltiError(
                f"{self.place.name} never ran. Switch that hook on, or choose another place."
            )
        if self.done != len(self.order):
            self.refuse_order(self.ran)
        with _full_precision(host):
            return self.readout or self.read_head(logits)

    def spare_last_mlp(self, taps: Taps, columns: Columns) -> None:
        """Run the last MLP only at the explained columns, since a stock head reads no others."""
        host, (stack, _) = self.host, self.order[-1]
        shape = self.model_inputs[stack.name].ids.shape
        is_local = host.has_stock_head and host.task.has_vocabulary
        if is_local and stack.mlp and not host.wiring.uses_hook_points:
            mlp = host.find(f"{stack.block}.{stack.mlp}")
            if columns.shape[1] < 0.8 * shape[1] and all(map(weights.is_stock, mlp.modules())):
                taps.thin(mlp, columns, shape)

    def watch(self, taps: Taps, block: str, stack: StackWiring, wiring: AttentionWiring) -> None:
        batch, dests = self.model_inputs[stack.name].ids.shape
        sources = self.model_inputs["encoder"].ids.shape[1] if wiring.cross else dests
        stays = attention.stays_eager(batch * self.host.n_heads * dests * sources, self.host.weight)
        if not (wiring.pattern and self.is_eager and (stays or attention.needs_pattern(self.host))):
            taps.watch(f"{block}.{wiring.module}", f"{block}.{wiring.z}", (batch, dests, sources))

    def replay(self, cache: Cached) -> Readout | None:
        if not self.host.family.has_plain_ending:
            raise AltiError(
                f"{self.host.model_type} is not among the tested families, so its whole run has "
                "to be checked, and a cache does not hold all of it. Leave cache= out."
            )
        with _full_precision(self.host), self.stop:
            self.check_tokens(cache)
            for index in range(len(self.order) if self.place_index is None else self.place_index):
                self.emit(self.read_block(index))
            if self.place and self.place.site:
                self.reach()
            return self.read_head(None)
        return self.readout

    def try_to_end(self, block: str, stack: StackWiring) -> None:
        wiring = stack.attention[0]
        has_pattern = (
            f"{block}.{wiring.module}" in self.seen.mixed
            or self.seen.get(f"{block}.{wiring.pattern}") is not None
        )
        if has_pattern and self.seen.get(f"{block}.{wiring.out or wiring.z}") is not None:
            self.catch_up()
            with _full_precision(self.host):
                self.emit(self.read_block(len(self.order) - 1, whole=False))
            self.stop.now()

    def end_block(self, block: str) -> None:
        assert isinstance(self.seen, Taps)
        if self.ran == len(self.order) or block != self.order[self.ran][0].block:
            self.refuse_order(min(self.ran, len(self.order) - 1))
        self.ran += 1
        # Reading a few tokens is mostly Python, which is much quicker while it is in the cache.
        if self.ran == len(self.order) or not self.is_short:
            self.catch_up()
            self.seen.clear()
        if (
            self.ran == len(self.order)
            and self.columns is None
            and self.host.family.has_plain_ending
        ):
            self.stop.now()

    def catch_up(self) -> None:
        with _full_precision(self.host):
            while self.done < self.ran:
                self.emit(self.read_block(self.done))

    def reach(self) -> NoReturn:
        """Hand on the steps that lead to the place, read it, and stop the pass."""
        assert self.place is not None
        assert self.columns is not None
        self.catch_up()
        with _full_precision(self.host):
            if self.place_index is None:
                steps = self.end_of_stack()
            else:
                steps = self.read_block(self.place_index, whole=False)
            assert self.reader is not None
            start = self.stream if self.place_index is None else self.reader.start
            steps, self.readout = inside.read_place(
                self.reader, self.place, start, steps, self.columns
            )
            self.emit(steps)
        self.stop.now()

    def read_block(self, index: int, *, whole: bool = True) -> list[Step]:
        if index != self.done:
            self.refuse_order(index)
        stack, layer = self.order[index]
        if index and not layer and self.host.hooks:
            self.emit(self.end_of_stack())
        reader = BlockReader(
            host=self.host,
            seen=self.seen,
            model_inputs=self.model_inputs,
            stack=stack,
            layer=layer,
            invariant=self.invariant,
            ledger=self.ledger,
            last=self.reader.last if self.reader else None,
        )
        steps = reader.steps(whole=whole)
        if layer and self.reader:
            self.check_unbroken(reader)
        self.reader = reader
        self.done += 1
        return steps

    def emit(self, steps: list[Step]) -> None:
        for step in steps:
            self.consume(step)
            self.stream = step.output

    def end_of_stack(self) -> list[Step]:
        """Give the final norm, with the edits before and after it."""
        reader, stream = self.reader, self.stream
        assert reader is not None
        assert stream is not None
        steps, stream = reader.edited(stream)
        if name := reader.stack.final_norm:
            norm = freeze(
                self.host, self.host.find(name), stream, scale(self.host, self.seen, name)
            )
            steps.append(reader.normed(stream, norm))
            steps += reader.edited(steps[-1].output, norm=norm)[0]
        return steps

    def read_head(self, logits: Tensor | None) -> Readout | None:
        if self.columns is None:
            return None
        self.emit(self.end_of_stack())
        assert self.reader is not None
        assert self.stream is not None
        terms = self.columns, self.reader.mask, logits, self.reader.tolerance
        head = readout.read_head(self.host, self.seen, self.stream, *terms)
        return readout.features_of(head) if self.place else head

    def check_unbroken(self, reader: BlockReader) -> None:
        assert self.stream is not None
        before = self.stream.to(reader.start.device)
        if not before.is_set_to(reader.start):
            allowed = reader.tolerance, checks.size(before)
            error = partial(reader.blame.broken, reader.stack.input)
            self.ledger.expect(
                checks.excess(before, reader.start, *allowed, reader.mask), reader.where, error
            )

    def check_tokens(self, cache: Cached) -> None:
        """Refuse a cache of another text, which at the same length would pass every other check."""
        given = self.model_inputs[self.order[0][0].name]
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


@contextmanager
def _full_precision(host: Host) -> Iterator[None]:
    """Switch off the user's autocast and gradients, which are for the model and not for
    the maths.
    """
    with torch.autocast(host.device.type, enabled=False), torch.no_grad():
        yield
