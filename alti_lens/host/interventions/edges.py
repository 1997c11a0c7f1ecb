"""Run a decoder so that each head's query, key and value, and each MLP, has its own input.

The model needs no setting for that. Each block runs in two steps:

1. It runs as far as the heads' outputs, with each projection's output replaced by the projection
   of its own input. Where heads share keys and values, this repeats for each member of a group.
2. It runs once more, with its heads silenced, on the MLP's own input.

The user's hooks run in both steps. An edit inside a head or an MLP is a part of that node. An edit
of the residual stream between two blocks must add a constant, which belongs to no node.
"""

import threading
from collections.abc import Callable, Mapping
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
from ..rounding import tolerance_at_score, tolerance_of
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
    # Only under the user's hooks: each block's input after those hooks, each block's output before
    # them, and each MLP's output.
    block_inputs: list[Tensor] = field(default_factory=list)
    block_outputs: list[Tensor] = field(default_factory=list)
    mlps: list[Tensor] = field(default_factory=list)

    @property
    def inputs(self) -> list[Tensor]:
        """The residual stream as each layer's attention reads it, and then after the last layer."""
        return self.block_inputs + self.streams[len(self.block_inputs) :]

    @property
    def outputs(self) -> list[Tensor]:
        """The residual stream as each layer's MLP leaves it."""
        return self.block_outputs or self.streams[1:]

    def detached(self) -> "Recorded":
        """Return the run's values alone, which lets its graph be freed."""
        lists = {name: value for name, value in vars(self).items() if isinstance(value, list)}
        run = Recorded(**map_leaves(Tensor.detach, lists))
        run.activation = self.activation.detach()
        if self.linearised is not None:
            run.linearised = replace(self.linearised, kept=()).detached()
        return run


@dataclass(frozen=True)
class Activations:
    """What every node writes, in a run or in place of one. An ablated edge carries these."""

    outputs: Outputs
    streams: list[Stream]  # The residual stream before and after each attention, and at the end.
    neurons: list[Float[Tensor, "batch dest neuron"]]

    def by_token(self) -> list[Float[Tensor, "batch dest *any"]]:
        """Return all the tensors, each with its positions on the second axis."""
        return [self.outputs.transpose(1, 2), *self.streams, *self.neurons]

    @classmethod
    def of_tokens(cls, tensors: list[Tensor], n_streams: int) -> "Activations":
        """Undo `by_token`."""
        outputs, *rest = tensors
        return cls(outputs.transpose(1, 2), rest[:n_streams], rest[n_streams:])


class SplitModel:
    """A decoder as a graph of heads and MLPs, up to the place that the objective reads.

    `attended` is the number of attention layers that run before that place.
    """

    def __init__(self, host: Host, place: Place | None, attended: int) -> None:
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
        self, site: str, change: Change, always: bool = False, first: bool = False
    ) -> AbstractContextManager[object]:
        """Put a hook at a site. Unless `always`, the hook is off while a block is run again.

        With `first`, it runs before the user's hooks at that site.
        """

        def hook(activation: Tensor) -> Tensor | None:
            if self._is_rerun and not always:
                return None
            return change(activation)

        return self.host.intercept(site, hook, first)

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
                        self._tap(projection.site, partial(change, member, role), True, first=True)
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
                        keep = partial(keep_projection, layer, 0, role)
                        hooks.enter_context(self._tap(projection.site, keep, first=True))
                    hooks.enter_context(self._tap(z, run.heads.append))
                hooks.enter_context(self._tap(layer.site(layer.wiring.output), keep_stream))
                if layer.neurons:
                    hooks.enter_context(self._tap(layer.neurons, run.neurons.append))
                if self.host.hooks:
                    self._record_around_hooks(run, layer, hooks)
            return read()

    def _record_around_hooks(self, run: Recorded, layer: Layer, hooks: ExitStack) -> None:
        """Record what it takes to tell a block's own terms from those of the user's hooks."""

        def keep(kept: list[Tensor], activation: Tensor) -> None:
            kept.append(activation.detach().clone())

        wiring = layer.wiring
        hooks.enter_context(self._tap(layer.site(wiring.input), partial(keep, run.block_inputs)))
        keep_output = partial(keep, run.block_outputs)
        hooks.enter_context(self._tap(layer.site(wiring.output), keep_output, first=True))
        if wiring.mlp:
            hooks.enter_context(self._tap(layer.site(wiring.mlp), partial(keep, run.mlps)))

    @torch.no_grad()
    def require_followed_hooks(self, run: Recorded, other: Recorded) -> None:
        """Refuse hooks whose edit belongs to no node, unless it is the same in two unlike runs."""
        self.readings(run)  # This refuses an edit of what the heads read.
        outputs = self.activations(run).outputs
        tolerance = 10 * tolerance_of(self.host.weight)

        def differ(a: Tensor, b: Tensor, stream: Tensor) -> bool:
            size = stream.float().norm(dim=-1).to(a.device)
            return bool(((a - b.to(a)).norm(dim=-1) > tolerance * size).any())

        for layer, stream in zip(self.layers, run.outputs, strict=False):
            written = outputs[:, self.graph.heads_of(layer.index).stop]
            real = torch.zeros_like(written)
            if layer.wiring.mlp:
                scale = layer.wiring.mlp_scale or self.host.branch_scale
                real = scale * run.mlps[layer.index].reshape(written.shape)
            if differ(written, real, stream):
                raise AltiError(
                    f"Your hook adds something in layer {layer.index} that no head or MLP wrote, "
                    "so no edge can carry it. Edit the heads at hook_z, the MLP at its output, or "
                    "the residual stream between two blocks."
                )
        for shift, other_shift, stream in zip(
            self._shifts(run), self._shifts(other), run.inputs, strict=True
        ):
            if differ(shift, other_shift, stream):
                raise AltiError(
                    "Your hook changes the residual stream by an amount that depends on the input, "
                    "so the stream is no longer the sum of its senders. A circuit can follow an "
                    "added vector, or any edit of a head or an MLP."
                )

    def _shifts(self, run: Recorded) -> list[Stream]:
        """Return what the user's hooks add to the stream before each layer, and after the last."""
        before_hooks = [run.streams[0], *run.outputs]
        return [(a - b.to(a)).float() for a, b in zip(run.inputs, before_hooks, strict=True)]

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
    def activations(self, run: Recorded) -> Activations:
        """Return what every node wrote in a run."""
        first, inputs = run.streams[0].float(), run.inputs
        outputs = first.new_zeros(len(first), len(self.graph.senders), *first.shape[1:])
        outputs[:, 0], streams = first, [inputs[0].to(first)]
        for index, layer in enumerate(self.layers):
            heads, added = layer.written(run.heads[index])
            outputs[:, self.graph.heads_of(index)] = heads
            streams.append(streams[-1] + added.to(first.device))
            if index < len(run.outputs):
                mlp = self.graph.heads_of(index).stop
                outputs[:, mlp] = run.outputs[index].to(first) - streams[-1]
                streams.append(inputs[index + 1].to(first))
        neurons = [values.detach().reshape(*first.shape[:2], -1) for values in run.neurons]
        return Activations(outputs, [stream.detach() for stream in streams], neurons)

    @torch.no_grad()
    def zeros(self, run: Recorded) -> Activations:
        """Return the activations of a run like this one, in which every node writes zero.

        The streams still hold the heads' shared biases and what the user's hooks add.
        """
        real, shifts = self.activations(run), self._shifts(run)
        streams = [shifts[0].to(real.outputs)]
        for layer in self.layers:
            streams.append(streams[-1] + layer.constant(streams[-1]))
            if layer.index + 1 < len(shifts):
                streams.append(streams[-1] + shifts[layer.index + 1].to(real.outputs))
        neurons = [torch.zeros_like(values) for values in real.neurons]
        return Activations(real.outputs.zero_(), streams, neurons)

    @torch.no_grad()
    def readings(self, run: Recorded) -> list[AttentionInput]:
        """Return how each layer's attention reads the residual stream in this run."""
        return [
            layer.reading(run.inputs[index].detach().float(), run.projected[index][0])
            for index, layer in enumerate(self.layers)
        ]

    @torch.no_grad()
    def tolerance(self, run: Recorded) -> float:
        """Return the relative error by which two ways of computing this run may differ."""
        shape, largest_score = run.streams[0].shape[:2], 0.0
        for layer, (outputs, *_) in zip(self.layers, run.projected, strict=True):
            query, key = (
                projection.of(output, shape).float().norm(dim=-1).max()
                for projection, output in zip(layer.projections[:2], outputs, strict=False)
            )
            largest_score = max(largest_score, float(query * key) / layer.W_O.shape[1] ** 0.5)
        return max(tolerance_of(self.host.weight), tolerance_at_score(largest_score))

    @torch.no_grad()
    def with_inputs(
        self, read: Read, inputs_for: Feeder, at_neurons: Mapping[int, Change] = {}
    ) -> Tensor:
        """Run the model with a separate input for each receiver, and return the activation.

        `at_neurons` has a hook for the neurons of some layers.
        """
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
            z = self._heads(layer, run, partial(_projected, layer, normed))
            state["outputs"][:, graph.heads_of(index)], _ = layer.written(z)

            mlp_receiver = receivers.stop
            if self.ends_in_mlp and layer is self.layers[-1]:
                mlp_receiver = len(graph.receivers) - 1  # The objective.
            # With its heads silenced, the attention adds only its bias. Subtracting the heads'
            # outputs instead would leave a rounding error, which a norm can make large.
            _, bias = layer.written(torch.zeros_like(z[:1, :1]))
            if graph.is_parallel:
                block_input = input_of(mlp_receiver, 2 * index, bias)
            else:
                block_input = input_of(mlp_receiver, 2 * index + 1, bias) - bias
            state["block_input"] = block_input.to(stream.dtype)
            state["without_mlp"] = state["block_input"] + bias
            return state["block_input"].clone()

        def leave(layer: Layer, stream: Tensor) -> None:
            state["outputs"][:, graph.heads_of(layer.index).stop] = stream - state["without_mlp"]

        def objective(stream: Tensor, *_: object) -> Tensor:
            return input_of(len(graph.receivers) - 1, 2 * len(self.layers), stream).to(stream.dtype)

        with ExitStack() as hooks:

            def tap(site: str, change: Change, first: bool = False) -> None:
                hooks.enter_context(self._tap(site, change, first=first))

            hooks.enter_context(self._before(self.host.find(layers[0].block), begin))
            for layer in self.layers:
                hooks.enter_context(self._before(layer.block, partial(enter, layer)))
                if self.host.hooks:  # What they add to the stream is in the input already.
                    tap(layer.site(layer.wiring.input), lambda _: state["block_input"].clone())
                tap(layer.site(layer.attention.z), torch.zeros_like)
                tap(layer.site(layer.wiring.output), partial(leave, layer), first=True)
                if layer.neurons and layer.index in at_neurons:
                    tap(layer.neurons, at_neurons[layer.index])
            if self.layers:
                tap(self.layers[-1].site(self.layers[-1].wiring.output), objective)
            else:
                hooks.enter_context(self._before(self.host.find(layers[0].block), objective))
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
