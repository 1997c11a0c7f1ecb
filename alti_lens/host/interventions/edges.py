"""Run a decoder so that each head's query, key and value, and each MLP, has its own input.

The model needs no setting for that. Each block runs in two steps:

1. It runs as far as the heads' outputs, with each projection's output replaced by the projection
   of its own input. Where heads share keys and values, this repeats for each member of a group.
2. It runs once more, with those heads' outputs, for the MLP.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...errors import AltiError
from ...trace import Stream
from ...trace.graph import AttentionInput, Graph, Outputs
from ..adapters import Host
from ..intercept.hooks import Change
from ..intercept.operators import Args, Kwargs, leaves, map_leaves
from ..intercept.stopping import EarlyStop
from ..linear.rules import Rules
from ..linear.run import LinearisedRun, linearise
from ..structure.places import Place
from .reading import Layer

Read = Callable[[], Tensor]  # Runs the model, and returns the activation that the objective reads.
RunBlock = Callable[[Tensor], object]  # Runs a block on a residual stream.
# Returns each receiver's input. It takes the receivers, the senders' outputs so far, and the index
# of the residual stream that they read: 2 * layer before that layer's heads, and one more after.
Feeder = Callable[[slice, Outputs, int], Float[Tensor, "batch receiver dest d_model"]]


@dataclass
class Recorded:
    """The activations of one run. A linearised run also keeps their autograd graph."""

    activation: Tensor = field(init=False)
    streams: list[Tensor] = field(default_factory=list)  # Before each layer, and after the last.
    heads: list[Tensor] = field(default_factory=list)
    # For each layer and each member of a group: the outputs of its three projections.
    projected: list[list[list[Tensor]]] = field(default_factory=list)
    neurons: list[Tensor] = field(default_factory=list)
    linearised: LinearisedRun | None = None

    def detached(self) -> "Recorded":
        """Return the run's values alone, which lets its graph be freed."""
        parts = map_leaves(Tensor.detach, (self.streams, self.heads, self.projected, self.neurons))
        run = Recorded(*parts)
        run.activation = self.activation.detach()
        if self.linearised is not None:
            run.linearised = replace(self.linearised, kept=()).detached()
        return run


class SplitModel:
    """A decoder as a graph of heads and MLPs, up to the place that the objective reads.

    `attended` is the number of attention layers that run before that place.
    """

    def __init__(self, host: Host, place: Place | None, attended: int) -> None:
        if host.hooks:
            raise AltiError(
                "A circuit runs parts of each block again, which your hooks would also edit. "
                "Remove them."
            )
        self.host, self.layers = host, [Layer(host, index) for index in range(attended)]
        self._is_rerun = False
        n_layers = len(host.layers())
        last = host.layers()[max(0, attended - 1)]
        # Whether the objective is read inside the last layer's MLP, and takes that MLP's place.
        self.ends_in_mlp = False
        if place is not None and place.layer is not None and not place.precedes_attention:
            if "attn" in place.name:
                raise AltiError(
                    "A circuit's objective reads the stream or an MLP. Choose another at=."
                )
            self.ends_in_mlp = place.site != f"{last.block}.{last.output}"
        is_parallel = Layer(host, 0).wiring.has_parallel_mlp
        self.graph = Graph(
            layers=n_layers,
            heads=host.n_heads,
            is_parallel=is_parallel,
            has_mlps=bool(last.mlp or last.has_rest),
        )
        if attended < n_layers or self.ends_in_mlp:
            depth = self.graph.heads_of(attended).start
            if self.ends_in_mlp:
                depth -= 1
            if self.ends_in_mlp and is_parallel:  # A parallel MLP does not read its layer's heads.
                depth -= host.n_heads
                self.layers = self.layers[:-1]
                self.ends_in_mlp = False
            self.graph = replace(self.graph, depth=depth)

    def _tap(
        self, site: str, change: Change, always: bool = False
    ) -> AbstractContextManager[object]:
        """Put a hook at a site. Unless `always`, the hook is off while a block is run again."""

        def hook(activation: Tensor) -> Tensor | None:
            if self._is_rerun and not always:
                return None
            return change(activation)

        return self.host.intercept(site, hook)

    def _before(
        self, block: nn.Module, act: Callable[[Tensor, RunBlock], Tensor]
    ) -> RemovableHandle:
        """Call `act(stream, run)` before a block runs, and make its result the block's input.

        `act` can call `run` to run the block on any other input first.
        """
        owner = threading.get_ident()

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
                return block.forward(*positional, **named)

            stream = (*args, *kwargs.values())[0]
            return arguments(act(stream, run))

        return block.register_forward_pre_hook(hook, with_kwargs=True)

    def _heads(
        self, layer: Layer, run: Callable[[], object], change: Callable[[int, int, Tensor], Tensor]
    ) -> Tensor:
        """Run a block as far as its heads' outputs, once for each member of a group.

        Return those outputs. `change(member, role, output)` replaces each projection's output.
        """
        member_outputs: list[Tensor] = []
        stop = EarlyStop()

        def keep_and_stop(z: Tensor) -> None:
            member_outputs.append(z)
            stop.now()

        for member in range(layer.group_size):
            with ExitStack() as hooks, stop:
                self._is_rerun = True
                hooks.callback(setattr, self, "_is_rerun", False)
                for role, projection in enumerate(layer.projections):
                    hooks.enter_context(
                        self._tap(projection.site, partial(change, member, role), True)
                    )
                hooks.enter_context(self._tap(layer.site(layer.attention.z), keep_and_stop, True))
                run()
        by_member = [
            z.reshape(*z.shape[:2], -1, layer.group_size, layer.W_O.shape[1])
            for z in member_outputs
        ]
        own = [z[..., member, :] for member, z in enumerate(by_member)]
        return torch.stack(own, -2).reshape(member_outputs[0].shape)

    @torch.no_grad()
    def record(self, read: Read) -> Recorded:
        """Run the model, without gradients."""
        run = Recorded()
        run.activation = self._recording(run, read)
        return run

    def linearise(
        self, read: Read, rules: Rules, start: Stream | None = None, since: Recorded | None = None
    ) -> Recorded:
        """Run the model with gradient `rules`. `start` replaces the first block's input."""
        run, kept = Recorded(), list[Tensor]()

        def forward() -> Tensor:
            activation = self._recording(run, read)
            kept.extend(leaves((run.streams, run.projected, run.neurons)))
            return activation

        run.linearised = linearise(
            self.host,
            forward,
            rules,
            inputs=[f"{self.host.layers()[0].block}:in"],
            start=None if start is None else lambda _: start,
            since=None if since is None else since.linearised,
            kept=kept,
        )
        run.activation = run.linearised.output.detach()
        return run

    def _recording(self, run: Recorded, read: Read) -> Tensor:
        """Fill `run` during one pass, and return the activation that the objective reads."""

        def keep_stream(stream: Tensor) -> Tensor:
            run.streams.append(stream)
            return stream.clone()  # Some blocks add to their input in place.

        def keep_projection(layer: Layer, member: int, role: int, output: Tensor) -> Tensor:
            run.projected[layer.index][member].append(output)
            return output.clone()  # Some models clip the output in place.

        def split(layer: Layer, stream: Tensor, run_block: RunBlock) -> Tensor:
            run.heads.append(
                self._heads(layer, partial(run_block, stream), partial(keep_projection, layer))
            )
            return stream

        with ExitStack() as hooks:
            first = self.host.find(self.host.layers()[0].block)
            hooks.enter_context(self._before(first, lambda stream, _: keep_stream(stream)))
            for layer in self.layers:
                run.projected.append([[] for _ in range(layer.group_size)])
                z = layer.site(layer.attention.z)
                if layer.group_size > 1 and torch.is_grad_enabled():
                    hooks.enter_context(self._before(layer.block, partial(split, layer)))
                    hooks.enter_context(self._tap(z, lambda _: run.heads[-1]))
                else:
                    for role, projection in enumerate(layer.projections):
                        hooks.enter_context(
                            self._tap(projection.site, partial(keep_projection, layer, 0, role))
                        )
                    hooks.enter_context(self._tap(z, run.heads.append))
                hooks.enter_context(self._tap(layer.site(layer.wiring.output), keep_stream))
                if layer.neurons:
                    hooks.enter_context(self._tap(layer.neurons, run.neurons.append))
            return read()

    def pull_gradients(
        self, run: Recorded, gradient: Tensor
    ) -> tuple[list[Tensor], list[list[Tensor]], list[Tensor]]:
        """Return the gradients at the residual streams, the projections and the neurons.

        `gradient` is the objective's gradient at the run's activation.
        """
        wanted = run.streams, run.projected, run.neurons
        assert run.linearised is not None
        gradients = run.linearised.pull(gradient).kept
        by_id = dict(zip(map(id, run.linearised.kept), gradients, strict=True))
        streams, projected, neurons = map_leaves(lambda tensor: by_id[id(tensor)], wanted)
        shape = run.streams[0].shape[:2]
        at_heads = []
        for layer, members in zip(self.layers, projected, strict=True):
            query, key, value = (
                [projection.of(outputs[role], shape) for outputs in members]
                for role, projection in enumerate(layer.projections)
            )
            # In each member's run, only that member's queries have a gradient.
            shared = (torch.stack(part, 3).flatten(2, 3) for part in (key, value))
            at_heads.append([torch.stack(query).sum(0), *shared])
        return streams, at_heads, neurons

    @torch.no_grad()
    def outputs(self, run: Recorded) -> tuple[Outputs, list[Stream]]:
        """Return each sender's output, and the residual stream before and after each attention."""
        first = run.streams[0].float()
        outputs = first.new_zeros(len(first), len(self.graph.senders), *first.shape[1:])
        outputs[:, 0], streams = first, [first]
        for index, layer in enumerate(self.layers):
            heads, added = layer.written(run.heads[index])
            outputs[:, self.graph.heads_of(index)] = heads
            streams.append(streams[-1] + added.to(first.device))
            if index + 1 < len(run.streams):
                streams.append(run.streams[index + 1].to(first))
                outputs[:, self.graph.heads_of(index).stop] = streams[-1] - streams[-2]
        return outputs, streams

    @torch.no_grad()
    def readings(self, run: Recorded) -> list[AttentionInput]:
        """Return how each layer's attention reads the residual stream in this run."""
        return [
            layer.reading(run.streams[index].detach().float(), run.projected[index][0])
            for index, layer in enumerate(self.layers)
        ]

    @torch.no_grad()
    def with_inputs(self, read: Read, inputs_for: Feeder) -> Tensor:
        """Run the model with a separate input for each receiver, and return the activation."""
        graph, layers = self.graph, self.host.layers()
        state: dict[str, Tensor] = {}  # What the hooks below pass to one another.

        def begin(stream: Tensor, *_: object) -> Tensor:
            shape = len(stream), len(graph.senders), *stream.shape[1:]
            state["outputs"] = stream.new_zeros(shape, dtype=torch.float32)
            state["outputs"][:, 0] = stream
            return stream

        def input_of(receiver: int, stream_index: int, like: Tensor) -> Tensor:
            inputs = inputs_for(slice(receiver, receiver + 1), state["outputs"], stream_index)
            return inputs[:, 0].to(like.device)

        def enter(layer: Layer, stream: Tensor, run_block: RunBlock) -> Tensor:
            index, receivers = layer.index, graph.inputs_of(layer.index)
            inputs = inputs_for(receivers, state["outputs"], 2 * index).to(layer.device)
            flat = inputs.flatten(0, 1)
            normed = layer.norm(flat)(flat).view_as(inputs)
            # The block's own input is blank, so a projection that we failed to replace would show.
            run = partial(run_block, torch.zeros_like(stream))
            state["z"] = self._heads(layer, run, partial(_projected, layer, normed))
            state["outputs"][:, graph.heads_of(index)], added = layer.written(state["z"])

            mlp_receiver = receivers.stop
            if self.ends_in_mlp and layer is self.layers[-1]:
                mlp_receiver = len(graph.receivers) - 1  # The objective.
            # The block adds the heads' outputs itself, beside or before its MLP.
            if graph.is_parallel:
                block_input = input_of(mlp_receiver, 2 * index, added)
            else:
                block_input = input_of(mlp_receiver, 2 * index + 1, added) - added
            state["without_mlp"] = block_input + added
            return block_input.to(stream.dtype)

        def leave(layer: Layer, stream: Tensor) -> Tensor | None:
            mlp = graph.heads_of(layer.index).stop
            state["outputs"][:, mlp] = stream - state["without_mlp"]
            if layer is self.layers[-1]:
                return objective(stream)
            return None

        def objective(stream: Tensor, *_: object) -> Tensor:
            return input_of(len(graph.receivers) - 1, 2 * len(self.layers), stream).to(stream.dtype)

        with ExitStack() as hooks:
            hooks.enter_context(self._before(self.host.find(layers[0].block), begin))
            if not self.layers:
                hooks.enter_context(self._before(self.host.find(layers[0].block), objective))
            for layer in self.layers:
                hooks.enter_context(self._before(layer.block, partial(enter, layer)))
                hooks.enter_context(self._tap(layer.site(layer.attention.z), lambda _: state["z"]))
                hooks.enter_context(
                    self._tap(layer.site(layer.wiring.output), partial(leave, layer))
                )
            return read()


def _projected(layer: Layer, inputs: Tensor, member: int, role: int, output: Tensor) -> Tensor:
    """Return a layer's output, with one projection computed from each head's own input."""
    projection = layer.projections[role]
    own = inputs[:, role::3]
    if role != 0:  # A group shares its keys and values, so this run computes those of one member.
        own = own[:, member :: layer.group_size]
    replacement = projection.apply_by_group(own)
    replaced = output.reshape(*replacement.shape[:2], -1).clone()
    replaced[..., projection.columns] = replacement.flatten(2).to(replaced)
    return replaced.view(output.shape)
