"""Record a decoder as a graph: what each head and MLP writes, and the gradient at what it reads.

The user's hooks run too. An edit inside a head or an MLP is a part of that node. An edit of the
residual stream between two blocks must add a constant, which belongs to no node.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from ...errors import AltiError
from ...trace import Stream
from ...trace.graph import AttentionInput, Graph, Outputs
from ..adapters import Host
from ..intercept.hooks import Change
from ..intercept.operators import leaves, map_leaves
from ..linear.rules import Rules
from ..linear.run import LinearisedRun, linearise, with_gradients
from ..rounding import tolerance_at_score, tolerance_of
from ..structure.places import Place
from .reading import ByHead, Layer
from .shortcuts import Shortcuts

Read = Callable[[], Tensor]  # Runs the model, and returns the activation that the objective reads.


@dataclass
class Recorded:
    """The activations of one run. A linearised run also keeps their autograd graph."""

    activation: Tensor = field(init=False)
    streams: list[Tensor] = field(default_factory=list)  # Before each layer, and after the last.
    heads: list[Tensor] = field(default_factory=list)
    # For each layer, the outputs of the layers that make its queries, keys and values, by site.
    projected: list[dict[str, Tensor]] = field(default_factory=list)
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

    embedding: Stream
    heads: list[ByHead]
    mlps: list[Stream]
    streams: list[Stream]  # The residual stream before and after each attention, and at the end.
    neurons: list[Float[Tensor, "batch dest neuron"]]

    def by_token(self) -> list[Float[Tensor, "batch dest *any"]]:
        """Return all the tensors in one list."""
        return leaves(vars(self))

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Activations":
        """Return activations of the same model, from tensors in the order of `by_token`."""
        remaining = iter(tensors)
        return Activations(**map_leaves(lambda _: next(remaining), vars(self)))


class Gradients(NamedTuple):
    """The objective's gradients in one run, layer by layer."""

    streams: list[Tensor]
    heads: list[list[Float[Tensor, "batch dest head d_head"]]]  # At each query, key and value.
    neurons: list[Tensor]


class SplitModel:
    """A decoder as a graph of heads and MLPs, up to the place that the objective reads.

    `attended` is the number of attention layers that run before that place.
    """

    def __init__(self, host: Host, place: Place | None, attended: int) -> None:
        self.host, self.layers = host, [Layer(host, index) for index in range(attended)]
        self.shortcuts = Shortcuts(host)
        # Whether a plain run may stand for a split run with every edge. None until one is checked.
        self.splits_exactly: bool | None = None
        self._outputs: Tensor | None = None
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

    @torch.no_grad()
    def record(self, read: Read, lean: bool = False) -> Recorded:
        """Run the model, without gradients. A `lean` run keeps no projections and no neurons."""
        run = Recorded()
        run.activation = self._recording(run, read, lean)
        return run

    def linearise(
        self, read: Read, rules: Rules, start: Stream | None = None, since: Recorded | None = None
    ) -> Recorded:
        """Run the model with gradient `rules`. `start` replaces the first block's input."""
        run, kept = Recorded(), list[Tensor]()

        def forward() -> Tensor:
            activation = self._recording(run, read)
            kept.extend(leaves((run.streams, run.projected, run.heads, run.neurons)))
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

    def _recording(self, run: Recorded, read: Read, lean: bool = False) -> Tensor:
        """Fill `run` during one pass, and return the activation that the objective reads."""

        def keep_stream(stream: Tensor) -> Tensor:
            run.streams.append(stream)
            return stream.clone()  # Some blocks add to their input in place.

        def keep_projection(index: int, site: str, output: Tensor) -> Tensor:
            run.projected[index][site] = output
            return output.clone()  # Some models clip the output in place.

        def keep_heads(z: Tensor) -> Tensor:
            if torch.is_grad_enabled() and not z.requires_grad:  # A hook has replaced the heads.
                z = z.clone().requires_grad_()
            run.heads.append(z)
            return z

        def keep_copy(kept: list[Tensor], activation: Tensor) -> None:
            kept.append(activation.detach().clone())

        with ExitStack() as hooks:

            def tap(site: str, change: Change, first: bool = False) -> None:
                hooks.enter_context(self.host.intercept(site, change, first))

            hooks.enter_context(self.shortcuts.watching())
            tap(f"{self.host.layers()[0].block}:in", keep_stream)
            for layer in self.layers:
                wiring = layer.wiring
                tap(layer.site(layer.attention.z), keep_heads)
                tap(layer.site(wiring.output), keep_stream)
                if not lean:
                    run.projected.append({})
                    for site in {projection.site for projection in layer.projections}:
                        tap(site, partial(keep_projection, layer.index, site), first=True)
                if layer.neurons and not lean:
                    tap(layer.neurons, run.neurons.append)
                if self.host.hooks:  # These tell a block's own terms from those of the hooks.
                    tap(layer.site(wiring.input), partial(keep_copy, run.block_inputs))
                    tap(layer.site(wiring.output), partial(keep_copy, run.block_outputs), True)
                if self.host.hooks and wiring.mlp:
                    tap(layer.site(wiring.mlp), partial(keep_copy, run.mlps))
            return read()

    @torch.no_grad()
    def require_followed_hooks(self, run: Recorded, other: Recorded) -> None:
        """Refuse hooks whose edit belongs to no node, unless it is the same in two unlike runs."""
        self.readings(run)  # This refuses an edit of what the heads read.
        mlps = self.activations(run).mlps
        tolerance = 10 * tolerance_of(self.host.weight)

        def differ(a: Tensor, b: Tensor, stream: Tensor) -> bool:
            size = stream.float().norm(dim=-1).to(a.device)
            return bool(((a - b.to(a)).norm(dim=-1) > tolerance * size).any())

        for layer, written, stream in zip(self.layers, mlps, run.outputs, strict=False):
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

    def pull_gradients(self, run: Recorded, gradient: Tensor) -> Gradients:
        """Pull back `gradient`, which is the objective's gradient at the run's activation."""
        assert run.linearised is not None
        has_groups = any(layer.group_size > 1 for layer in self.layers)
        gradients = run.linearised.pull(gradient, again=has_groups).kept
        by_id = dict(zip(map(id, run.linearised.kept), gradients, strict=True))
        wanted = run.streams, run.projected, run.heads, run.neurons
        streams, projected, heads, neurons = map_leaves(lambda kept: by_id[id(kept)], wanted)
        at_heads = map(partial(_at_heads, run), self.layers, projected, heads)
        return Gradients(streams, list(at_heads), neurons)

    @torch.no_grad()
    def activations(self, run: Recorded) -> Activations:
        """Return what every node wrote in a run."""
        first, inputs = run.streams[0].detach().float(), run.inputs
        heads, mlps, streams = [], [], [inputs[0].detach().to(first)]
        for index, (layer, z) in enumerate(zip(self.layers, run.heads, strict=True)):
            heads.append(layer.by_head(z).to(first.device))
            streams.append(streams[-1] + layer.added(z).to(first.device))
            if index < len(run.outputs):
                mlps.append(run.outputs[index].to(first) - streams[-1])
                streams.append(inputs[index + 1].detach().to(first))
        neurons = [values.detach().reshape(*first.shape[:2], -1) for values in run.neurons]
        return Activations(first, heads, mlps, streams, neurons)

    @torch.no_grad()
    def zeros(self, run: Recorded) -> Activations:
        """Return the activations of a run like this one, in which every node writes zero.

        The streams still hold the heads' shared biases and what the user's hooks add.
        """
        real, shifts = self.activations(run), self._shifts(run)
        streams = [shifts[0].to(real.embedding)]
        for layer in self.layers:
            streams.append(streams[-1] + layer.constant(streams[-1]))
            if layer.index + 1 < len(shifts):
                streams.append(streams[-1] + shifts[layer.index + 1].to(real.embedding))
        zeros = (tensor.new_zeros(()).expand_as(tensor) for tensor in real.by_token())
        return replace(real.with_tensors(zeros), streams=streams)

    def new_outputs(self, like: Stream) -> Outputs:
        """Return an uninitialised output for each sender. The next call reuses its memory."""
        shape = len(self.graph.senders), *like.shape
        if self._outputs is None or len(self._outputs) < math.prod(shape):
            self._outputs = like.new_empty(math.prod(shape))
        return self._outputs[: math.prod(shape)].view(shape)

    @torch.no_grad()
    def outputs(self, activations: Activations) -> Outputs:
        """Return what each sender adds to the residual stream, in the memory of `new_outputs`."""
        outputs = self.new_outputs(activations.embedding)
        outputs[0] = activations.embedding
        for layer, by_head in zip(self.layers, activations.heads, strict=True):
            heads = outputs[self.graph.heads_of(layer.index)]
            layer.write(by_head, [*range(self.graph.heads)], heads)
        for index, output in enumerate(activations.mlps):
            outputs[self.graph.heads_of(index).stop] = output
        return outputs[: self.graph.depth]

    @torch.no_grad()
    def readings(self, run: Recorded) -> list[AttentionInput]:
        """Return how each layer's attention reads the residual stream in this run."""
        return [
            layer.reading(stream.detach().float(), _projected(layer, run))
            for layer, stream in zip(self.layers, run.inputs, strict=False)
        ]

    @torch.no_grad()
    def tolerance(self, run: Recorded) -> float:
        """Return the relative error by which two ways of computing this run may differ."""
        shape, largest_score = run.streams[0].shape[:2], 0.0
        for layer in self.layers:
            outputs = _projected(layer, run)
            query, key = (
                projection.of(output, shape).float().norm(dim=-1).max()
                for projection, output in zip(layer.projections[:2], outputs, strict=False)
            )
            largest_score = max(largest_score, float(query * key) / layer.W_O.shape[1] ** 0.5)
        return max(tolerance_of(self.host.weight), tolerance_at_score(largest_score))


def _projected(layer: Layer, run: Recorded) -> list[Tensor]:
    """Return the outputs that hold a layer's queries, keys and values."""
    return [run.projected[layer.index][projection.site] for projection in layer.projections]


def _at_heads(
    run: Recorded, layer: Layer, at_projections: dict[str, Tensor], at_z: Tensor
) -> list[Tensor]:
    """Return the gradient at each head's own query, key and value."""
    shape = run.streams[0].shape[:2]
    totals = [part.of(at_projections[part.site], shape) for part in layer.projections]
    if layer.group_size == 1:
        return totals
    # A group shares its keys and values. One member's part is pulled back from its output alone.
    by_member = at_z.reshape(*shape, -1, layer.group_size, layer.W_O.shape[1])
    z, shared = run.heads[layer.index], _projected(layer, run)[1:]
    members = []
    for is_own in torch.eye(layer.group_size, dtype=at_z.dtype, device=at_z.device):
        own = (by_member * is_own[:, None]).reshape(z.shape)
        with with_gradients():
            members.append(
                torch.autograd.grad(z, shared, own, retain_graph=True, materialize_grads=True)
            )
    keys, values = (
        torch.stack([projection.of(gradient, shape) for gradient in gradients], 3).flatten(2, 3)
        for projection, *gradients in zip(layer.projections[1:], *members, strict=True)
    )
    return [totals[0], keys, values]
