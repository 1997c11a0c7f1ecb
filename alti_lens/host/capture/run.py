"""Run a model, or replay its cache, and pass on each block's steps as soon as the block ends.

So only one block's activations are alive at a time. A short input is the exception: its blocks are
all read at the end, which is quicker.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from ... import compat
from ...errors import AltiError
from ...text.positions import ModelInputs
from ...trace import Columns, Readout, Step, Stream
from .. import attention
from ..adapters import Host
from ..intercept.stopping import EarlyStop
from ..structure import weights
from ..structure.places import Place
from ..structure.wiring import AttentionWiring, StackWiring
from . import blocks, checks, inside, readout
from .blocks import BlockReader
from .norms import freeze, scale, scale_sites
from .taps import Activations, Cached, Taps

_SHORT = 128  # The most tokens that a short input has.


@dataclass
class Run:
    """One run of a model. Calling it passes every step to `consume`, in order.

    With `columns`, the call returns the readout of the head, or of a `place`, at those positions.
    """

    host: Host
    model_inputs: ModelInputs
    consume: Callable[[Step], None]
    cache: object = None  # An ActivationCache to replay, in the place of a live run.
    invariant: bool = False
    columns: Columns | None = None
    place: Place | None = None
    last_mlp: bool = False  # Without this or `columns`, the run may end at the last attention.
    options: Mapping[str, object] | None = None  # For the model's forward pass.
    skipped: int = 0  # How many of a live run's first blocks run without being read.

    def __post_init__(self) -> None:
        host = self.host
        self.activations: Activations
        if self.cache is None:
            self.activations = Taps(host, self.model_inputs)
        else:
            self.activations = Cached(host, self.cache)
        # Each block's wiring and its layer within its stack, in the order in which they run.
        self.order: list[tuple[StackWiring, int]] = []
        for stack in host.wiring.stacks:
            self.order += [(wiring, layer) for layer, wiring in enumerate(host.layers(stack))]
        self.ran = 0  # How many blocks have run.
        self.done = self.skipped  # How many blocks need no more reading.
        self.ledger, self.stop = checks.Ledger(), EarlyStop()
        tokens = sum(padded.ids.numel() for padded in self.model_inputs.values())
        self.is_short = tokens <= _SHORT and host.family.has_plain_ending and not host.hooks
        self.is_eager = compat.attention_implementation(host.config) == "eager"
        self.reader: BlockReader | None = None
        self.stream: Stream | None = None
        self.readout: Readout | None = None
        # The index of the block that holds the place. Later blocks do not run.
        self.place_index = None
        if self.place and self.place.layer is not None:
            self.place_index = len(self.order) - len(host.layers()) + self.place.layer
            del self.order[self.place_index + 1 :]

    def __call__(self) -> Readout | None:
        try:
            if isinstance(self.activations, Cached):
                head = self.replay(self.activations)
            else:
                with torch.no_grad(), self.host.running(), self.activations:
                    head = self.live(self.activations)
        except AltiError:
            self.ledger.settle()  # The first fault is the cause of the later ones.
            raise
        self.ledger.settle()
        return head

    def tap_blocks(self, taps: Taps) -> None:
        """Register the taps on every block."""
        host = self.host
        blocks_to_read = {stack.block for stack, _ in self.order[self.skipped :]}
        tapped = set()
        for index, (stack, _) in enumerate(self.order):
            block = stack.block
            if block in tapped:  # ALBERT's layers are all one block.
                continue
            tapped.add(block)
            if block in blocks_to_read:
                after_tap = None
                if self.may_end_at_attention(index):
                    after_tap = partial(self.try_to_end, block, stack)
                for site in blocks.sites(host, stack):
                    taps.add(site, after_tap, copy=host.family.writes_in_place)
            for wiring in stack.attention:
                # Eager attention is watched even if unread, so that it holds no whole pattern.
                if not wiring.mixer and (block in blocks_to_read or self.is_eager):
                    self.watch(taps, block, stack, wiring)
            after_block = None
            if index != self.place_index:
                after_block = partial(self.end_block, block)
            taps.add(f"{block}.{stack.output}", after_block)

    def may_end_at_attention(self, index: int) -> bool:
        """Tell whether the pass may stop before this block's MLP.

        The last MLP mixes no tokens, and earlier blocks have confirmed the wiring by then.
        """
        stack, _ = self.order[index]
        if self.columns is not None or self.last_mlp:
            return False
        return (
            index == len(self.order) - 1
            and index > 0
            and len(stack.attention) == 1
            and self.host.family.has_plain_ending
            and not self.host.hooks
            and not stack.has_parallel_mlp  # Such an MLP counts in the layer's matrix.
        )

    def live(self, taps: Taps) -> Readout | None:
        """Run the model with taps on it, and return the readout."""
        host = self.host
        self.tap_blocks(taps)
        for stack in host.wiring.stacks:
            for site in scale_sites(host, stack.final_norm):
                taps.add(site)

        if self.place and self.place.site:
            taps.add(self.place.site, self.read_place)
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
        host = self.host
        stack, _ = self.order[-1]
        shape = self.model_inputs[stack.name].ids.shape
        is_local = host.has_stock_head and host.task.has_vocabulary
        if is_local and stack.mlp and not host.wiring.uses_hook_points:
            mlp = host.find(f"{stack.block}.{stack.mlp}")
            if columns.shape[1] < 0.8 * shape[1] and all(map(weights.is_stock, mlp.modules())):
                taps.thin(mlp, columns, shape)

    def watch(self, taps: Taps, block: str, stack: StackWiring, wiring: AttentionWiring) -> None:
        """Capture an attention's pattern and values, unless its hook points will supply them."""
        batch, dests = self.model_inputs[stack.name].ids.shape
        sources = self.model_inputs["encoder"].ids.shape[1] if wiring.cross else dests
        stays_eager = attention.stays_eager(
            batch * self.host.n_heads * dests * sources, self.host.weight
        )
        if wiring.pattern and self.is_eager and (stays_eager or attention.needs_pattern(self.host)):
            return
        taps.watch(f"{block}.{wiring.module}", f"{block}.{wiring.z}", (batch, dests, sources))

    def replay(self, cache: Cached) -> Readout | None:
        """Read the steps from a cache, and return the readout."""
        if not self.host.family.has_plain_ending:
            raise AltiError(
                f"{self.host.model_type} is not among the tested families, so its whole run has "
                "to be checked, and a cache does not hold all of it. Leave cache= out."
            )
        with _full_precision(self.host), self.stop:
            self.check_tokens(cache)
            whole_blocks = len(self.order) if self.place_index is None else self.place_index
            for index in range(whole_blocks):
                self.emit(self.read_block(index))
            if self.place and self.place.site:
                self.read_place()
            return self.read_head(None)
        return self.readout

    def try_to_end(self, block: str, stack: StackWiring) -> None:
        """Read the last block and stop the pass, if its attention has finished."""
        wiring = stack.attention[0]
        has_pattern = (
            f"{block}.{wiring.module}" in self.activations.mixed
            or self.activations.get(f"{block}.{wiring.pattern}") is not None
        )
        if has_pattern and self.activations.get(f"{block}.{wiring.out or wiring.z}") is not None:
            self.catch_up()
            with _full_precision(self.host):
                self.emit(self.read_block(len(self.order) - 1, finished=False))
            self.stop.now()

    def end_block(self, block: str) -> None:
        """Note that a block has run, read it if that is due, and stop if nothing more is needed."""
        assert isinstance(self.activations, Taps)
        if self.ran == len(self.order) or block != self.order[self.ran][0].block:
            self.refuse_order(min(self.ran, len(self.order) - 1))
        self.ran += 1
        is_last = self.ran == len(self.order)
        # Reading a few tokens is mostly Python, which is much quicker while it stays in the CPU's
        # cache. So a short input's blocks are read together.
        if is_last or not self.is_short:
            self.catch_up()
            self.activations.clear()
        if is_last and self.columns is None and self.host.family.has_plain_ending:
            self.stop.now()

    def catch_up(self) -> None:
        """Read and emit every block that has run but has not been read."""
        with _full_precision(self.host):
            while self.done < self.ran:
                self.emit(self.read_block(self.done))

    def read_place(self) -> NoReturn:
        """Emit the steps that lead to the place, read the place, and stop the pass."""
        assert self.place is not None
        assert self.columns is not None
        self.catch_up()
        with _full_precision(self.host):
            if self.place_index is None:
                steps = self.end_of_stack()
            else:
                steps = self.read_block(self.place_index, finished=False)
            assert self.reader is not None
            start = self.stream if self.place_index is None else self.reader.start
            steps, self.readout = inside.read_place(
                self.reader, self.place, start, steps, self.columns
            )
            self.emit(steps)
        self.stop.now()

    def read_block(self, index: int, *, finished: bool = True) -> list[Step]:
        """Return the steps of the block at `index` in `self.order`."""
        if index != self.done:
            self.refuse_order(index)
        stack, layer = self.order[index]
        if index and not layer and self.host.hooks:
            self.emit(self.end_of_stack())
        reader = BlockReader(
            host=self.host,
            activations=self.activations,
            model_inputs=self.model_inputs,
            stack=stack,
            layer=layer,
            invariant=self.invariant,
            ledger=self.ledger,
            last=self.reader.last if self.reader else None,
        )
        steps = reader.steps(finished=finished)
        if layer and self.reader:
            self.check_stream_continues(reader)
        self.reader = reader
        self.done += 1
        return steps

    def emit(self, steps: list[Step]) -> None:
        for step in steps:
            self.consume(step)
            self.stream = step.output

    def end_of_stack(self) -> list[Step]:
        """Return the steps of the final norm and of the hook edits before and after it."""
        reader, stream = self.reader, self.stream
        assert reader is not None
        assert stream is not None
        steps, stream = reader.edit_steps(stream)
        name = reader.stack.final_norm
        if name:
            sigma = scale(self.host, self.activations, name)
            norm = freeze(self.host, self.host.find(name), stream, sigma)
            steps.append(reader.norm_step(stream, norm))
            steps += reader.edit_steps(steps[-1].output, norm=norm)[0]
        return steps

    def read_head(self, logits: Tensor | None) -> Readout | None:
        """Emit the last steps, and return the head's readout, or None without `columns`."""
        if self.columns is None:
            return None
        self.emit(self.end_of_stack())
        assert self.reader is not None
        assert self.stream is not None
        mask, tolerance = self.reader.mask, self.reader.tolerance
        head = readout.read_head(
            self.host, self.activations, self.stream, self.columns, mask, logits, tolerance
        )
        if self.place:
            return readout.features_of(head)
        return head

    def check_stream_continues(self, reader: BlockReader) -> None:
        """Queue a check that this block's input is the previous block's output."""
        assert self.stream is not None
        before = self.stream.to(reader.start.device)
        if not before.is_set_to(reader.start):
            size = checks.size(before)
            excess = checks.excess(before, reader.start, reader.tolerance, size, reader.mask)
            error = partial(reader.blame.broken, reader.stack.input)
            self.ledger.expect(excess, reader.where, error)

    def check_tokens(self, cache: Cached) -> None:
        """Refuse a cache of another text, which at the same length would pass every other check."""
        padded = self.model_inputs[self.order[0][0].name]
        sites = ("embed.hook_in", "hook_embed", "embed.hook_embed")
        cached = next((entry for entry in map(cache.get, sites) if entry is not None), None)
        if cached is None or cached.shape[:2] != padded.ids.shape:
            return
        if cached.is_floating_point():
            rows = self.host.embedding.forward(padded.ids.to(self.host.device))
            same = torch.isclose(rows, cached.to(rows), rtol=1e-2, atol=1e-4).all(-1).cpu()
        else:
            same = cached.cpu() == padded.ids
        if not same[padded.mask].all():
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
    """Switch off the user's autocast and gradients, which are meant for the model alone."""
    with torch.autocast(host.device.type, enabled=False), torch.no_grad():
        yield
