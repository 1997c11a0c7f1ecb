"""Runs of a decoder in which each head's query, key and value, and each MLP, has its own input.

The model needs no setting for that. Its block is run as far as the heads' outputs with what its
projections would have made of those inputs, and then once more for the MLP. Where heads share
their keys and values, the first step is repeated for each member of a group.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...trace import Stream
from ...trace.graph import AttentionInput, Graph, Outputs
from ..adapters import Host
from ..intercept.hooks import Change
from ..intercept.operators import leaves, map_leaves
from ..intercept.stopping import EarlyStop
from ..linear.rules import Rules
from ..linear.run import LinearisedRun, linearise
from ..structure.places import Place
from .reading import Layer

Read = Callable[[], Tensor]  # Runs the model, and gives the activation that the objective reads.
# Is given some receivers, the outputs of the senders so far, and which stream they read: 2 * layer
# before that layer's heads, and one more after them. It gives each receiver's input.
Feeder = Callable[[slice, Outputs, int], Float[Tensor, "batch receiver dest d_model"]]


@dataclass
class Recorded:
    """The tensors of one run. A run under some rules also has their graph."""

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
        run.linearised = self.linearised and replace(self.linearised, kept=()).detached()
        return run


class SplitModel:
    """A decoder up to a place, as a graph."""

    def __init__(self, host: Host, place: Place | None, attended: int) -> None:
        if host.hooks:
            raise AltiError(
                "A circuit runs parts of each block again, which your hooks would also edit. "
                "Remove them."
            )
        self.host, self.layers = host, [Layer(host, k) for k in range(attended)]
        self._is_rerun = False
        count, last = len(host.layers()), host.layers()[max(0, attended - 1)]
        is_inside = place is not None and place.layer is not None and not place.precedes_attention
        if is_inside and "attn" in place.name:  # type: ignore[union-attr]
            raise AltiError("A circuit's objective reads the stream or an MLP. Choose another at=.")
        # Whether the objective is read in the place of the last layer's MLP.
        self.ends_in_mlp = is_inside and place.site != f"{last.block}.{last.output}"  # type: ignore[union-attr]
        is_parallel = Layer(host, 0).wiring.has_parallel_mlp
        self.graph = Graph(
            layers=count,
            heads=host.n_heads,
            is_parallel=is_parallel,
            has_mlps=bool(last.mlp or last.has_rest),
        )
        if attended < count or self.ends_in_mlp:
            depth = self.graph.heads_of(attended).start - self.ends_in_mlp
            if self.ends_in_mlp and is_parallel:
                depth, self.layers, self.ends_in_mlp = depth - host.n_heads, self.layers[:-1], False
            self.graph = replace(self.graph, depth=depth)

    def _tap(self, site: str, change: Change, always: bool = False) -> AbstractContextManager[Any]:
        """Put a hook at a site. Unless `always`, it sleeps while a block is run again."""
        return self.host.intercept(
            site, lambda u: None if self._is_rerun and not always else change(u)
        )

    def _before(self, block: Any, act: Callable[[Tensor, Callable[[Tensor], Any]], Any]) -> Any:
        """Let `act(stream, run)` run a block on any input, and choose the input of its real run."""
        owner = threading.get_ident()

        def hook(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if threading.get_ident() != owner:
                return None
            name = None if args else next(iter(kwargs))

            def arguments(stream: Tensor) -> tuple[Any, dict[str, Any]]:
                return (args, kwargs | {name: stream}) if name else ((stream, *args[1:]), kwargs)

            def run(stream: Tensor) -> Any:
                positional, named = arguments(stream)
                return block.forward(*positional, **named)

            return arguments(act(kwargs[name] if name else args[0], run))

        return block.register_forward_pre_hook(hook, with_kwargs=True)

    def _heads(
        self, layer: Layer, run: Callable[[], Any], change: Callable[[int, int, Tensor], Any]
    ) -> Tensor:
        """Give the heads' outputs. `change(member, role, output)` may replace each projection's."""
        each: list[Tensor] = []
        stop = EarlyStop()

        def reach(z: Tensor) -> None:
            each.append(z)
            stop.now()

        for member in range(layer.group_size):
            with ExitStack() as hooks, stop:
                self._is_rerun = True
                hooks.callback(setattr, self, "_is_rerun", False)
                for role, projection in enumerate(layer.projections):
                    hooks.enter_context(
                        self._tap(projection.site, partial(change, member, role), True)
                    )
                hooks.enter_context(self._tap(layer.site(layer.attention.z), reach, True))
                run()
        by_member = [
            z.reshape(*z.shape[:2], -1, layer.group_size, layer.W_O.shape[1]) for z in each
        ]
        own = [z[..., member, :] for member, z in enumerate(by_member)]
        return torch.stack(own, -2).reshape(each[0].shape)

    @torch.no_grad()
    def record(self, read: Read) -> Recorded:
        """Run the model, without gradients."""
        run = Recorded()
        run.activation = self._recording(run, read)
        return run

    def linearise(
        self, read: Read, rules: Rules, start: Stream | None = None, since: Recorded | None = None
    ) -> Recorded:
        """Run the model under some rules of gradients, from `start` if that is given."""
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

        def show(layer: Layer, member: int, role: int, output: Tensor) -> Tensor:
            run.projected[layer.index][member].append(output)
            return output.clone()  # Some models clip it in place.

        def split(layer: Layer, stream: Tensor, again: Callable[[Tensor], Any]) -> Tensor:
            run.heads.append(self._heads(layer, partial(again, stream), partial(show, layer)))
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
                            self._tap(projection.site, partial(show, layer, 0, role))
                        )
                    hooks.enter_context(self._tap(z, run.heads.append))
                hooks.enter_context(self._tap(layer.site(layer.wiring.output), keep_stream))
                if layer.neurons:
                    hooks.enter_context(self._tap(layer.neurons, run.neurons.append))
            return read()

    def slopes(
        self, run: Recorded, slope: Tensor
    ) -> tuple[list[Tensor], list[list[Tensor]], list[Tensor]]:
        """Pull a slope at the activation back to the streams, the heads and the neurons."""
        wanted = run.streams, run.projected, run.neurons
        assert run.linearised is not None
        found = run.linearised.pull(slope).kept
        by_id = dict(zip(map(id, run.linearised.kept), found, strict=True))
        streams, projected, neurons = map_leaves(lambda u: by_id[id(u)], wanted)
        shape, at_heads = run.streams[0].shape[:2], []
        for layer, members in zip(self.layers, projected, strict=True):
            query, key, value = (
                [projection.of(outputs[role], shape) for outputs in members]
                for role, projection in enumerate(layer.projections)
            )
            # In each member's run, only its own queries have a slope.
            shared = (torch.stack(each, 3).flatten(2, 3) for each in (key, value))
            at_heads.append([torch.stack(query).sum(0), *shared])
        return streams, at_heads, neurons

    @torch.no_grad()
    def outputs(self, run: Recorded) -> tuple[Outputs, list[Stream]]:
        """Give what each sender wrote, and the stream before and after each layer's heads."""
        first = run.streams[0].float()
        outputs = first.new_zeros(len(first), len(self.graph.senders), *first.shape[1:])
        outputs[:, 0], streams = first, [first]
        for k, layer in enumerate(self.layers):
            heads, added = layer.written(run.heads[k])
            outputs[:, self.graph.heads_of(k)] = heads
            streams.append(streams[-1] + added.to(first.device))
            if k + 1 < len(run.streams):
                streams.append(run.streams[k + 1].to(first))
                outputs[:, self.graph.heads_of(k).stop] = streams[-1] - streams[-2]
        return outputs, streams

    @torch.no_grad()
    def readings(self, run: Recorded) -> list[AttentionInput]:
        return [
            layer.reading(run.streams[k].detach().float(), run.projected[k][0])
            for k, layer in enumerate(self.layers)
        ]

    @torch.no_grad()
    def with_inputs(self, read: Read, feed: Feeder) -> Tensor:
        """Run the model with an input of its own for each receiver, and give the activation."""
        graph, layers = self.graph, self.host.layers()
        state: dict[str, Any] = {}

        def begin(stream: Tensor, *_: Any) -> Tensor:
            shape = len(stream), len(graph.senders), *stream.shape[1:]
            state["outputs"] = stream.new_zeros(shape, dtype=torch.float32)
            state["outputs"][:, 0] = stream
            return stream

        def fed(index: int, stream: int, like: Tensor) -> Tensor:
            return feed(slice(index, index + 1), state["outputs"], stream)[:, 0].to(like.device)

        def enter(layer: Layer, stream: Tensor, again: Callable[[Tensor], Any]) -> Tensor:
            k, receivers = layer.index, graph.inputs_of(layer.index)
            given = feed(receivers, state["outputs"], 2 * k).to(layer.device)
            normed = layer.norm(flat := given.flatten(0, 1))(flat).view_as(given)
            # The block's own input is blank, so a projection that we failed to replace would show.
            run = partial(again, torch.zeros_like(stream))
            state["z"] = self._heads(layer, run, partial(_projected, layer, normed))
            state["outputs"][:, graph.heads_of(k)], added = layer.written(state["z"])
            is_objective = self.ends_in_mlp and layer is self.layers[-1]
            index = len(graph.receivers) - 1 if is_objective else receivers.stop
            wanted = fed(index, 2 * k + (not graph.is_parallel), added)
            # The block adds the heads' outputs itself, before or beside its MLP.
            entering = wanted if graph.is_parallel else wanted - added
            state["without_mlp"] = entering + added
            return entering.to(stream.dtype)

        def leave(layer: Layer, stream: Tensor) -> Tensor | None:
            mlp = graph.heads_of(layer.index).stop
            state["outputs"][:, mlp] = stream - state["without_mlp"]
            return objective(stream) if layer is self.layers[-1] else None

        def objective(stream: Tensor, *_: Any) -> Tensor:
            return fed(len(graph.receivers) - 1, 2 * len(self.layers), stream).to(stream.dtype)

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
    """Put into a projection's output what it would make of each head's own input."""
    projection, own = layer.projections[role], inputs[:, role::3]
    made = projection.made_from(own if role == 0 else own[:, member :: layer.group_size])
    replaced = output.reshape(*made.shape[:2], -1).clone()
    replaced[..., projection.columns] = made.flatten(2).to(replaced)
    return replaced.view(output.shape)
