"""Run a decoder so that each head's query, key and value, and each MLP, has its own input.

The model needs no setting for that. Each block runs in two steps:

1. It runs as far as the heads' outputs, with each projection's output replaced by the projection
   of its own input. Where heads share keys and values, this repeats for each member of a group.
2. It runs once more, with its heads silenced, on the MLP's own input.

A step is left out if none of its nodes has to run. The user's hooks run in both steps.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import zip_longest
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...trace import Stream
from ...trace.graph import ROLES, Outputs
from ..intercept.hooks import Change
from ..intercept.operators import Args, Kwargs
from ..intercept.stopping import EarlyStop
from .edges import Activations, Read, SplitModel
from .reading import Layer, Projection

RunBlock = Callable[[Tensor], object]  # Runs a block on a residual stream.
_CPU_TOKENS = 256  # The most tokens whose heads' inputs a CPU holds at once.


class Feeder(Protocol):
    """A function that returns some receivers' inputs, at some tokens of the flattened batch."""

    def __call__(
        self,
        senders: list[int],  # Those that have run.
        receivers: list[int],
        tokens: slice,
        change: Float[Tensor, "sender token d_model"],  # Their outputs minus the baseline's.
        stream: Float[Tensor, "token d_model"],  # The baseline's, where the receivers read it.
    ) -> Float[Tensor, "receiver token d_model"]: ...


class SplitRun:
    """One pass in which only the `running` senders run. The others write their `baseline`."""

    def __init__(
        self, model: SplitModel, baseline: Activations, running: list[bool], inputs_for: Feeder
    ) -> None:
        self.model, self.baseline = model, baseline
        self.running, self.inputs_for = running, inputs_for
        self._senders: list[int] = []  # Those that have run, in the order of `_changes`.
        self._changes = model.new_outputs(baseline.embedding)
        self._is_first_step = False
        self._block_input = baseline.embedding  # The input of the current block's second step.

    @torch.no_grad()
    def __call__(self, read: Read, at_neurons: Mapping[int, Change]) -> Tensor:
        """Run the model, and return the activation. `at_neurons` has hooks for some layers."""
        model, layers = self.model, self.model.layers
        first_block = model.host.find(model.host.layers()[0].block)
        with ExitStack() as hooks:
            hooks.enter_context(model.host.running())
            hooks.enter_context(_before(first_block, self._begin))
            for layer in layers:
                hooks.enter_context(_before(layer.block, partial(self._enter, layer)))
                if self._runs_mlp(layer):
                    self._hook_second_step(layer, at_neurons, hooks)
            if layers:
                output = layers[-1].site(layers[-1].wiring.output)
                hooks.enter_context(self._tap(output, self._objective))
            else:
                hooks.enter_context(_before(first_block, self._objective))

            # The projections' outputs are replaced, and the output projection reads only zeros.
            unread = [layer.attention_module for layer in layers]
            if layers and not self._runs_mlp(layers[-1]):
                unread[-1] = layers[-1].block  # It must still run, for its output to be replaced.
            hooks.enter_context(model.shortcuts.without_products(unread))
            idle = [layer.index for layer in layers[:-1] if not self._runs_mlp(layer)]
            hooks.enter_context(model.shortcuts.without_blocks(idle))
            return read()

    def _tap(
        self, site: str, change: Change, first: bool = False
    ) -> AbstractContextManager[object]:
        """Put a hook at a site, which is off during a block's first step."""

        def hook(activation: Tensor) -> Tensor | None:
            return None if self._is_first_step else change(activation)

        return self.model.host.intercept(site, hook, first)

    def _hook_second_step(
        self, layer: Layer, at_neurons: Mapping[int, Change], hooks: ExitStack
    ) -> None:
        def tap(name: str, change: Change, first: bool = False) -> None:
            hooks.enter_context(self._tap(layer.site(name), change, first))

        if self.model.host.hooks:  # What they add to the stream is in the input already.
            tap(layer.wiring.input, lambda _: self._block_input.clone())
        tap(layer.attention.z, torch.zeros_like)
        tap(layer.wiring.output, partial(self._leave, layer), first=True)
        if layer.neurons and layer.index in at_neurons:
            hooks.enter_context(self._tap(layer.neurons, at_neurons[layer.index]))

    def _holds_objective(self, layer: Layer) -> bool:
        return self.model.ends_in_mlp and layer is self.model.layers[-1]

    def _runs_mlp(self, layer: Layer) -> bool:
        mlp = self.model.graph.heads_of(layer.index).stop
        return self.running[mlp] or self._holds_objective(layer)

    def _room_for(self, senders: list[int]) -> Outputs:
        """Note that these senders have run, and return where their changes are to be written."""
        self._senders += senders
        return self._changes[len(self._senders) - len(senders) : len(self._senders)]

    def _inputs(self, receivers: list[int], stream_index: int, tokens: slice) -> Tensor:
        changes = self._changes[: len(self._senders)].flatten(1, 2)[:, tokens]
        stream = self.baseline.streams[stream_index].flatten(0, 1)[tokens]
        return self.inputs_for(self._senders, receivers, tokens, changes, stream)

    def _input(self, receiver: int, stream_index: int) -> Stream:
        return self._inputs([receiver], stream_index, slice(None)).view_as(self.baseline.embedding)

    def _begin(self, stream: Tensor, _run_block: RunBlock) -> Tensor:
        self._room_for([0]).copy_(stream).sub_(self.baseline.embedding)
        return stream

    def _enter(self, layer: Layer, stream: Tensor, run_block: RunBlock) -> Tensor:
        """Run a block's first step, and return the input of its second."""
        graph, index = self.model.graph, layer.index
        senders = graph.heads_of(index)
        heads = [head for head, runs in enumerate(self.running[senders]) if runs]
        if heads:
            # The block's own input is blank, so a projection that we failed to replace would show.
            z = self._heads(layer, heads, partial(run_block, torch.zeros_like(stream)))
            change = layer.by_head(z).to(self._changes) - self.baseline.heads[index]
            layer.write(change, heads, self._room_for([senders.start + head for head in heads]))
        if not self._runs_mlp(layer):
            return stream

        receiver = graph.inputs_of(index).stop
        if self._holds_objective(layer):
            receiver = len(graph.receivers) - 1
        # With its heads silenced, the attention adds only its bias. Subtracting the heads' outputs
        # instead would leave a rounding error, which a norm can make large.
        if graph.is_parallel:
            block_input = self._input(receiver, 2 * index).to(layer.device)
        else:
            block_input = self._input(receiver, 2 * index + 1).to(layer.device) - layer.silent
        self._block_input = block_input.to(stream.dtype)
        return self._block_input.clone()

    def _projected(self, layer: Layer, heads: list[int]) -> list[Tensor]:
        """Return the queries, keys and values of `heads`, each made from its own input."""
        first, n_roles = self.model.graph.inputs_of(layer.index).start, len(ROLES)
        receivers = [first + n_roles * head + role for role in range(n_roles) for head in heads]
        groups = [head // layer.group_size for head in heads]
        owners = heads, groups, groups
        shape = self.baseline.embedding.shape[:2]
        step = _CPU_TOKENS if self._changes.is_cpu else shape.numel()
        chunks = []
        for start in range(0, shape.numel(), step):
            inputs = self._inputs(receivers, 2 * layer.index, slice(start, start + step))
            inputs = inputs.to(layer.device)
            by_role = layer.norm(inputs)(inputs).chunk(n_roles)
            chunks.append([*map(Projection.apply_to_each, layer.projections, by_role, owners)])
        return [torch.cat(parts).unflatten(0, shape) for parts in zip(*chunks, strict=True)]

    def _heads(self, layer: Layer, heads: list[int], run: Callable[[], object]) -> Tensor:
        """Return a layer's `hook_z`, in which each of `heads` has read its own three inputs."""
        queries, keys, values = self._projected(layer, heads)
        groups = [head // layer.group_size for head in heads]
        # A group has room for one key and one value, so its heads take turns.
        members = defaultdict[int, list[int]](list)
        for k, group in enumerate(groups):
            members[group].append(k)
        z = queries.new_zeros(*queries.shape[:2], *layer.W_O.shape[:2])
        for turn in zip_longest(*members.values()):
            own = [k for k in turn if k is not None]
            own_groups, own_heads = [groups[k] for k in own], [heads[k] for k in own]
            parts = (heads, queries), (own_groups, keys[:, :, own]), (own_groups, values[:, :, own])
            attended = self._attend(layer, parts, run).reshape(z.shape)
            z[:, :, own_heads] = attended[:, :, own_heads].float()
        return z

    def _attend(
        self, layer: Layer, parts: tuple[tuple[list[int], Tensor], ...], run: Callable[[], object]
    ) -> Tensor:
        """Run a block as far as `hook_z`, with these parts of its projections' outputs replaced."""
        host, stop = self.model.host, EarlyStop()
        kept: list[Tensor] = []

        def keep_and_stop(z: Tensor) -> None:
            kept.append(z)
            stop.now()

        with ExitStack() as hooks, stop:
            self._is_first_step = True
            hooks.callback(setattr, self, "_is_first_step", False)
            for projection, part in zip(layer.projections, parts, strict=True):
                replace = partial(projection.replaced, *part)
                hooks.enter_context(host.intercept(projection.site, replace, first=True))
            hooks.enter_context(host.intercept(layer.site(layer.attention.z), keep_and_stop))
            run()
        return kept[0]

    def _leave(self, layer: Layer, stream: Tensor) -> None:
        output = stream - (self._block_input + layer.silent)
        mlp = self.model.graph.heads_of(layer.index).stop
        self._room_for([mlp]).copy_(output).sub_(self.baseline.mlps[layer.index])

    def _objective(self, stream: Tensor, *_: object) -> Tensor:
        receiver = len(self.model.graph.receivers) - 1
        return self._input(receiver, 2 * len(self.model.layers)).to(stream)


def _before(block: nn.Module, act: Callable[[Tensor, RunBlock], Tensor]) -> RemovableHandle:
    """Call `act(stream, run)` before a block runs, and make its result the block's input.

    `act` can call `run` to run the block on any other input first.
    """
    owner, forward = threading.get_ident(), block.forward

    def hook(
        _module: nn.Module, args: Args, kwargs: Kwargs
    ) -> tuple[tuple[object, ...], Kwargs] | None:
        if threading.get_ident() != owner:
            return None

        # The residual stream is the block's first argument, by position or by name.
        def arguments(stream: Tensor) -> tuple[tuple[object, ...], Kwargs]:
            if args:
                return (stream, *args[1:]), kwargs
            return (), kwargs | {next(iter(kwargs)): stream}

        def run(stream: Tensor) -> object:
            positional, named = arguments(stream)
            return forward(*positional, **named)

        stream = (*args, *kwargs.values())[0]
        return arguments(act(stream, run))

    return block.register_forward_pre_hook(hook, with_kwargs=True)
