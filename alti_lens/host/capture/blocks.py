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
    """List every site that a BlockReader may ask for, but the block's output."""
    block, scaled = stack.block, [stack.mlp_norm]
    names = [stack.input, stack.mlp, stack.has_rest and stack.mlp_norm and f"{stack.mlp_norm}:in"]
    for wiring in stack.attention:
        names += [wiring.pattern, wiring.pattern and wiring.value, wiring.z, wiring.out]
        names += [site for _, site in wiring.inside]
        scaled += [wiring.branch_norm, wiring.norm]
    yield from (f"{block}.{name}" for name in names if name)
    yield from scale_sites(host, *(f"{block}.{norm}" for norm in scaled if norm))


def _beside(step: Step, mlp_output: Stream | None) -> Step:
    """Tell an attention step what the MLP beside it adds."""
    return replace(step, parallel_mlp=mlp_output) if isinstance(step, AttentionStep) else step


class BlockReader(BlockActivations):
    """Reads one block as checked steps."""

    def steps(self, *, whole: bool = True) -> list[Step]:
        """Give the block's steps; if it has not run `whole`, those that have."""
        self.device = self.need(self.stack.input).device if self.seen.live else self.device
        self.tolerance = tolerance_of(self.need(self.stack.input), self.host.weight)
        self.start = self.stream(self.stack.input)
        steps, stream = self.edited(self.start, stream=True)
        if not self.stack.attention:
            steps.append(self.step(AttentionStep, stream, stream, attention=heads.idle(stream)))
        for wiring in self.stack.attention[: 1 if self.stack.has_parallel_mixers else None]:
            if not whole and self.seen.get(f"{self.block}.{wiring.out or wiring.z}") is None:
                return steps
            attention, added = (
                self.parallel() if self.stack.has_parallel_mixers else self.attention(wiring)
            )
            stream = self.scaled(steps, stream.to(self.device), wiring.residual_scale)
            more, stream = self.summed(
                AttentionStep, stream, added, wiring.norm, attention=attention
            )
            steps += more
        if not whole and not (
            self.stack.mlp and self.seen.get(f"{self.block}.{self.stack.mlp}") is not None
        ):
            self.ledger.expect_finite(stream, self.where)
            return steps

        local: Stream | None = None
        edits: Edits = ()
        stream = self.scaled(steps, stream, self.stack.residual_scale)
        if self.stack.has_rest:
            norm = self.stack.mlp_norm
            local = self.stream(f"{norm}:in" if norm else self.stack.output) - stream
        elif self.stack.mlp:
            factor = self.stack.mlp_scale or self.host.branch_scale
            scale = FrozenNorm(gain=None if factor == 1 else factor)
            edits, local = self.follow(scale(self.stream(self.stack.mlp)), norm=scale)
        if self.stack.has_parallel_mlp:
            steps = [_beside(step, local) for step in steps]
        more, end = self.summed(
            LocalStep, stream, local, self.stack.mlp_norm, local=local, edits=edits
        )
        if not whole:
            return steps + more
        real = self.stream(self.stack.output, edited=True)
        # Terms that cancel leave their rounding errors behind, so they set the scale too.
        terms = checks.size(real) + (0 if self.stack.mlp_norm else checks.size(stream))
        self.expect(
            checks.excess(end, real, self.tolerance, terms, self.mask),
            "the residual, attention and MLP do not add up to the block's output",
            "The block has a scale, norm, gate or further branch that is not wired",
        )
        return [*steps, *more[:-1], replace(more[-1], output=real)]

    def follow(self, u: Tensor, **how: Any) -> tuple[Edits, Tensor]:
        return self.seen.changes.follow(u, self.tolerance, **how)

    def scaled(self, steps: list[Step], stream: Stream, factor: float) -> Stream:
        if factor != 1:
            steps.append(self.normed(stream, FrozenNorm(gain=factor)))
        return stream if factor == 1 else steps[-1].output

    def edited(self, u: Stream, **how: Any) -> tuple[list[Step], Stream]:
        """Give a step for each edit of the stream, and the stream after them."""
        edits, end = self.follow(u, **how)
        steps: list[Step] = []
        for edit in edits:
            steps.append(self.step(EditStep, u, u := edit.push(u) + edit.offset, edit=edit))
        return steps, end

    def summed(
        self,
        kind: type[Step],
        residual: Stream,
        added: Stream | None,
        norm_name: str | None,
        **parts: Any,
    ) -> tuple[list[Step], Stream]:
        """Give the step that adds a branch, with the edits round its norm; and the stream then."""
        total = residual if added is None else residual + added
        between, edited = self.edited(total) if norm_name else ([], total)
        norm = self.norm(norm_name, edited)
        if between:
            first = self.step(
                kind, residual, total, unedited_norm=self.norm(norm_name, total), **parts
            )
            steps = [first, *between, self.normed(edited, norm)]
        else:
            before_norm = total if norm_name else None
            steps = [self.step(kind, residual, norm(edited), norm=norm, total=before_norm, **parts)]
        after, stream = self.edited(steps[-1].output, stream=True, norm=norm)
        return steps + after, stream

    def step(self, kind: type[S], residual: Stream, output: Stream, **parts: Any) -> S:
        """Make a step of this block."""
        return kind(
            stack=self.stack.name,
            layer=self.layer,
            residual=residual,
            output=output,
            centred=self.invariant and self.norms_centre(),
            **parts,
        )

    def normed(self, stream: Stream, norm: FrozenNorm) -> LocalStep:
        """Make a step that is only a norm or a scale."""
        return self.step(LocalStep, stream, norm(stream), norm=norm)

    def attention(self, wiring: AttentionWiring) -> tuple[Attention, Stream]:
        """Give the attention's factors, and what it adds to the stream."""
        self.module(wiring.weights)
        mixed = heads.read_factors(self, wiring)
        pattern, value, z = mixed.pattern, mixed.value, mixed.z
        W_O, bias = weights.projection(self.module(wiring.weights), pattern.shape[1])

        of_heads, edited = self.follow(
            mixed.gate[0].push(z) + mixed.gate[0].offset if mixed.gate else z
        )
        of_results, rounding, out = self.output(wiring, edited, W_O, bias)
        of_output, out = self.follow(out)
        norm = self.norm(wiring.branch_norm, out)
        if (factor := wiring.scale or self.host.branch_scale) != 1:
            norm = replace(norm, gain=factor * (1 if norm.gain is None else norm.gain))
        of_added, added = self.follow(norm(out), norm=norm)

        shift = self.host.value_bias(self.block, wiring) if self.invariant else None
        if shift is not None:
            shift = shift.view(-1, value.shape[-1])
            count, share = z.shape[2], z.shape[2] // value.shape[2]
            shift = shift.repeat_interleave(count // len(shift), 0).to(value.device)
            if self.host.hooks or not self.seen.live:  # A zeroed value has lost its bias too.
                shift = shift * value.any(-1, keepdim=True).repeat_interleave(share, 2)
            value = (value - shift[..., ::share, :]).to(value.dtype)
        edits = BranchEdits(mixed.gate + of_heads, of_results, rounding + of_output, of_added)
        attention = Attention(
            pattern=pattern,
            value=value,
            W_O=W_O,
            bias=bias,
            norm=norm,
            cross=wiring.cross,
            edits=edits,
            value_bias=shift,
            causal=self.is_taken_as_causal(wiring),
            z=z,
            conv_tap_values=mixed.conv_tap_values,
            merge_heads=wiring.mixer == "mamba",
        )
        return attention, added

    def parallel(self) -> tuple[Attention, Stream]:
        (first, one), (second, other) = map(self.attention, self.stack.attention)
        gates = sum(bool(wiring.gated or wiring.mixer) for wiring in self.stack.attention)
        if sum(map(len, (*first.edits, *second.edits))) > gates:
            raise AltiError(
                f"In {self.where}, attention and a mixer run side by side, and there neither edits "
                "nor quantised layers can be followed. Edit the stream, and load full weights."
            )
        return heads.side_by_side(first, second), one + other

    def output(
        self, wiring: AttentionWiring, z: Tensor, W_O: Tensor, bias: Tensor | None
    ) -> tuple[Edits, Edits, Stream]:
        """Give the edits of the heads' results, a quantised layer's rounding, and the output."""
        size = z.shape[:3].numel() * W_O.shape[-1]
        if any(change.before.numel() == size for change in self.seen.changes.waiting):
            results = torch.einsum("bihe,hed->bihd", z, W_O.float())
            edits, results = self.follow(results, norm=FrozenNorm(gain=1 / self.host.branch_scale))
            if edits:
                return edits, (), results.sum(2) + (0 if bias is None else bias)
        z, weight = z.flatten(2), W_O.flatten(0, 1)
        if wiring.out is None or self.seen.get(f"{self.block}.{wiring.out}") is None:
            return (), (), times(z, weight).float() + (0 if bias is None else bias)
        out, layer = self.stream(wiring.out), self.host.find(f"{self.block}.{wiring.weights}")
        if wiring.out == wiring.weights and weights.is_readable(layer) and not self.host.hooks:
            return (), (), out  # `z` is this very layer's input.
        rebuilt = (checks.probed(weight).T @ z.flatten(0, 1).T).T.reshape(*z.shape[:2], -1)
        real = checks.probed(out if bias is None else out - bias)
        is_rounded = weights.is_quantised(layer)
        tolerance = checks.QUANTISED if is_rounded else self.tolerance
        self.expect(
            checks.excess(rebuilt, real, tolerance, checks.size(out), self.mask),
            "the attention's output is not its heads' outputs times W_O",
            "The output projection has a further term, or is not linear",
        )
        if not is_rounded:
            return (), (), out
        # An 8-bit layer also rounds its input. What that adds comes from no token.
        offset = out - z @ weight.float() - (0 if bias is None else bias)
        return (), (Edit("", torch.ones_like(out[..., :1]), offset),), out

    def norm(self, name: str | None, u: Stream) -> FrozenNorm:
        if name is None:
            return FrozenNorm()
        sigma = scale(self.host, self.seen, f"{self.block}.{name}")
        return freeze(self.host, self.module(name), u, sigma)

    def norms_centre(self) -> bool:
        if not self.host.wiring.uses_hook_points:
            inside = filter(norms.is_norm, self.host.find(self.block).modules())
            return any(map(norms.centres, inside))
        wiring = self.stack.attention[0]
        name = wiring.input_norm or wiring.norm
        return bool(name) and weights.centres(self.host.find(f"{self.block}.{name}"))
