"""Turn one block's activations into steps, and check that they add up to the block's output."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...errors import AltiError
from ...kernels.matmul import times
from ...trace import Attention, BranchEdits, Edit, Edits, FrozenNorm, Step, Stream
from ...trace.steps import AttentionStep, EditStep, LocalStep
from ..adapters import Host
from ..rounding import tolerance_of
from ..structure import norms, weights
from ..structure.wiring import AttentionWiring, StackWiring
from . import checks, heads
from .block_activations import BlockActivations
from .norms import freeze, scale, scale_sites

S = TypeVar("S", bound=Step)


def sites(host: Host, stack: StackWiring) -> Iterator[str]:
    """Yield every site that a `BlockReader` may ask for, except the block's output."""
    names = [stack.input, stack.mlp]
    norm_names = [stack.mlp_norm]
    if stack.has_rest and stack.mlp_norm:
        names.append(f"{stack.mlp_norm}:in")
    for wiring in stack.attention:
        if wiring.pattern:
            names += [wiring.pattern, wiring.value]
        names += [wiring.z, wiring.out]
        names += [site for _, site in wiring.inside]
        norm_names += [wiring.branch_norm, wiring.norm]
    yield from (f"{stack.block}.{name}" for name in names if name)
    yield from scale_sites(host, *(f"{stack.block}.{name}" for name in norm_names if name))


def _with_parallel_mlp(step: Step, mlp_output: Stream | None) -> Step:
    """Return an attention step with the output of the MLP beside it. Other steps are unchanged."""
    if isinstance(step, AttentionStep):
        return replace(step, parallel_mlp=mlp_output)
    return step


class BlockReader(BlockActivations):
    """Reads one block as checked steps."""

    def steps(self, *, finished: bool = True) -> list[Step]:
        """Return the block's steps. If it has not `finished` running, return those so far."""
        stack = self.stack
        block_input = self.need(stack.input)
        if self.activations.live:
            self.device = block_input.device
        self.tolerance = tolerance_of(block_input, self.host.weight)
        self.start = self.stream(stack.input)
        steps, stream = self.edit_steps(self.start, stream=True)

        if not stack.attention:
            steps.append(self.step(AttentionStep, stream, stream, attention=heads.idle(stream)))
        # Mixers that run side by side make a single step.
        wirings = stack.attention[:1] if stack.has_parallel_mixers else stack.attention
        for wiring in wirings:
            if not finished and not self.has_run(wiring.out or wiring.z):
                return steps
            if stack.has_parallel_mixers:
                attention, added = self.parallel_attention()
            else:
                attention, added = self.attention(wiring)
            stream = self.append_scale(steps, stream.to(self.device), wiring.residual_scale)
            attention_steps, stream = self.sum_steps(
                AttentionStep, stream, added, wiring.norm, attention=attention
            )
            steps += attention_steps
        if not finished and not (stack.mlp and self.has_run(stack.mlp)):
            self.ledger.expect_finite(stream, self.where)
            return steps

        stream = self.append_scale(steps, stream, stack.residual_scale)
        edits, local = self.mlp_output(stream)
        if stack.has_parallel_mlp:
            steps = [_with_parallel_mlp(step, local) for step in steps]
        mlp_steps, rebuilt = self.sum_steps(
            LocalStep, stream, local, stack.mlp_norm, local=local, edits=edits
        )
        if not finished:
            return steps + mlp_steps

        real = self.stream(stack.output, edited=True)
        size = checks.size(real)
        if not stack.mlp_norm:
            # Terms that cancel leave their rounding errors behind, so they set the scale too.
            size = size + checks.size(stream)
        self.expect(
            checks.excess(rebuilt, real, self.tolerance, size, self.mask),
            "the residual, attention and MLP do not add up to the block's output",
            "The block has a scale, norm, gate or further branch that is not wired",
        )
        return [*steps, *mlp_steps[:-1], replace(mlp_steps[-1], output=real)]

    def has_run(self, name: str) -> bool:
        """Tell whether an activation of this block has been captured."""
        return self.activations.get(f"{self.block}.{name}") is not None

    def mlp_output(self, stream: Stream) -> tuple[Edits, Stream | None]:
        """Return the edits of the MLP's output, and what the MLP adds to `stream`, if any."""
        stack = self.stack
        if stack.has_rest:  # All that the block adds after its attention counts as the MLP.
            end = f"{stack.mlp_norm}:in" if stack.mlp_norm else stack.output
            return (), self.stream(end) - stream
        if not stack.mlp:
            return (), None
        factor = stack.mlp_scale or self.host.branch_scale
        scaling = FrozenNorm(gain=None if factor == 1 else factor)
        return self.follow(scaling(self.stream(stack.mlp)), norm=scaling)

    def follow(
        self, activation: Tensor, *, stream: bool = False, norm: FrozenNorm | None = None
    ) -> tuple[Edits, Tensor]:
        """Return the hook edits of an activation and their result, as `Changes.follow` does."""
        return self.activations.changes.follow(activation, self.tolerance, stream=stream, norm=norm)

    def append_scale(self, steps: list[Step], stream: Stream, factor: float) -> Stream:
        """Return the residual stream times `factor`, and append a step for it unless it is 1."""
        if factor == 1:
            return stream
        steps.append(self.norm_step(stream, FrozenNorm(gain=factor)))
        return steps[-1].output

    def edit_steps(
        self, residual: Stream, *, stream: bool = False, norm: FrozenNorm | None = None
    ) -> tuple[list[Step], Stream]:
        """Return a step for each hook edit of `residual`, and the residual stream after them."""
        edits, end = self.follow(residual, stream=stream, norm=norm)
        steps: list[Step] = []
        for edit in edits:
            output = edit.push(residual) + edit.offset
            steps.append(self.step(EditStep, residual, output, edit=edit))
            residual = output
        return steps, end

    def sum_steps(
        self,
        kind: type[Step],
        residual: Stream,
        added: Stream | None,
        norm_name: str | None,
        **fields: object,
    ) -> tuple[list[Step], Stream]:
        """Return the steps that add a branch to the residual stream, and the stream after them.

        They include the norm that follows the sum, if any, and hook edits on either side of it.
        """
        total = residual if added is None else residual + added
        edits_before_norm: list[Step] = []
        norm_input = total
        if norm_name:
            edits_before_norm, norm_input = self.edit_steps(total)
        norm = self.norm(norm_name, norm_input)
        if edits_before_norm:
            unedited_norm = self.norm(norm_name, total)
            first = self.step(kind, residual, total, unedited_norm=unedited_norm, **fields)
            steps = [first, *edits_before_norm, self.norm_step(norm_input, norm)]
        else:
            if norm_name:
                fields["total"] = total
            steps = [self.step(kind, residual, norm(norm_input), norm=norm, **fields)]
        edits_after_norm, stream = self.edit_steps(steps[-1].output, stream=True, norm=norm)
        return steps + edits_after_norm, stream

    def step(self, kind: type[S], residual: Stream, output: Stream, **fields: Any) -> S:
        """Return a step of this block."""
        return kind(
            stack=self.stack.name,
            layer=self.layer,
            residual=residual,
            output=output,
            centred=self.invariant and self.norms_centre(),
            **fields,
        )

    def norm_step(self, stream: Stream, norm: FrozenNorm) -> LocalStep:
        """Return a step that is only a norm or a scale."""
        return self.step(LocalStep, stream, norm(stream), norm=norm)

    def attention(self, wiring: AttentionWiring) -> tuple[Attention, Stream]:
        """Return the attention's factors, and what it adds to the residual stream."""
        output_layer = self.module(wiring.weights)
        factors = heads.read_factors(self, wiring)
        value, z = factors.value, factors.z
        W_O, bias = weights.projection(output_layer, factors.pattern.shape[1])

        gated = z
        if factors.gate:
            gated = factors.gate[0].push(z) + factors.gate[0].offset
        head_edits, edited_z = self.follow(gated)
        result_edits, rounding, out = self.attention_output(wiring, edited_z, W_O, bias)
        output_edits, out = self.follow(out)
        norm = self.norm(wiring.branch_norm, out)
        factor = wiring.scale or self.host.branch_scale
        if factor != 1:
            gain = 1 if norm.gain is None else norm.gain
            norm = replace(norm, gain=factor * gain)
        added_edits, added = self.follow(norm(out), norm=norm)

        value_bias = None
        if self.invariant:
            value, value_bias = heads.split_value_bias(
                self.host,
                self.stack,
                wiring,
                value,
                z.shape[2],
                is_cached=not self.activations.live,
            )
        edits = BranchEdits(
            factors.gate + head_edits, result_edits, rounding + output_edits, added_edits
        )
        attention = Attention(
            pattern=factors.pattern,
            value=value,
            W_O=W_O,
            bias=bias,
            norm=norm,
            cross=wiring.cross,
            edits=edits,
            value_bias=value_bias,
            causal=self.is_taken_as_causal(wiring),
            z=z,
            conv_tap_values=factors.conv_tap_values,
            merge_heads=wiring.mixer == "mamba",
        )
        return attention, added

    def parallel_attention(self) -> tuple[Attention, Stream]:
        """Return two mixers that run side by side as one attention, and what they add."""
        (first, first_added), (second, second_added) = map(self.attention, self.stack.attention)
        gates = sum(bool(wiring.gated or wiring.mixer) for wiring in self.stack.attention)
        if sum(map(len, (*first.edits, *second.edits))) > gates:
            raise AltiError(
                f"In {self.where}, attention and a mixer run side by side, and there neither edits "
                "nor quantised layers can be followed. Edit the stream, and load full weights."
            )
        return heads.side_by_side(first, second), first_added + second_added

    def attention_output(
        self, wiring: AttentionWiring, z: Tensor, W_O: Tensor, bias: Tensor | None
    ) -> tuple[Edits, Edits, Stream]:
        """Return the edits of the heads' results, a quantised layer's rounding, and the output."""
        b_O = 0 if bias is None else bias
        results_size = z.shape[:3].numel() * W_O.shape[-1]
        if any(
            change.before.numel() == results_size for change in self.activations.changes.waiting
        ):
            results = torch.einsum("bihe,hed->bihd", z, W_O.float())
            edits, results = self.follow(results, norm=FrozenNorm(gain=1 / self.host.branch_scale))
            if edits:
                return edits, (), results.sum(2) + b_O

        z, weight = z.flatten(2), W_O.flatten(0, 1)
        if wiring.out is None or not self.has_run(wiring.out):
            return (), (), times(z, weight).float() + b_O
        out = self.stream(wiring.out)
        layer = self.host.find(f"{self.block}.{wiring.weights}")
        if wiring.out == wiring.weights and weights.is_readable(layer) and not self.host.hooks:
            return (), (), out  # `z` is this very layer's input, so there is nothing to check.

        rebuilt = (checks.probed(weight).T @ z.flatten(0, 1).T).T.reshape(*z.shape[:2], -1)
        real = checks.probed(out if bias is None else out - bias)
        is_quantised = weights.is_quantised(layer)
        tolerance = checks.QUANTISED if is_quantised else self.tolerance
        self.expect(
            checks.excess(rebuilt, real, tolerance, checks.size(out), self.mask),
            "the attention's output is not its heads' outputs times W_O",
            "The output projection has a further term, or is not linear",
        )
        if not is_quantised:
            return (), (), out
        # An 8-bit layer also rounds its input. What that adds comes from no token.
        offset = out - z @ weight.float() - b_O
        return (), (Edit("", torch.ones_like(out[..., :1]), offset),), out

    def norm(self, name: str | None, stream: Stream) -> FrozenNorm:
        """Return a norm of this block, frozen at `stream`. For None, return the identity."""
        if name is None:
            return FrozenNorm()
        sigma = scale(self.host, self.activations, f"{self.block}.{name}")
        return freeze(self.host, self.module(name), stream, sigma)

    def norms_centre(self) -> bool:
        """Tell whether this block's norms subtract the mean, as LayerNorm does."""
        if not self.host.wiring.uses_hook_points:
            block_norms = filter(norms.is_norm, self.host.find(self.block).modules())
            return any(map(norms.centres, block_norms))
        wiring = self.stack.attention[0]
        name = wiring.input_norm or wiring.norm
        return bool(name) and weights.centres(self.host.find(f"{self.block}.{name}"))
