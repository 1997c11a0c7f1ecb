"""Record what the user's hooks do to activations, and match each edit to a term of a step."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ... import compat
from ...text.positions import Padded
from ...trace import Edits, FrozenNorm
from ..adapters import Host
from ..intercept.hooks import intercept, is_spliced
from .jacobians import linearise
from .tape import Tape

# The result of these hooks goes into one branch only. The residual stream keeps their input.
_BRANCH_INPUT = re.compile(r"(hook_in|_input|hook_attn_in|hook_mlp_in)$")


@dataclass(eq=False)
class HookChange:
    """One change that the user's hooks made to an activation."""

    name: str
    tape: Tape
    before: Tensor
    result: Tensor  # The very tensor that the model continued with.
    after: Tensor  # A copy of `result`, which the model may later change in place.
    in_branch: bool  # Whether only one branch, and not the residual stream, sees the change.
    in_place: bool
    of_input: bool  # An edit of the embeddings changes the tokens, and is no term of its own.

    def as_edit(self, like: Tensor, norm: FrozenNorm | None = None) -> tuple[Edits, Tensor]:
        """Return the change as at most one edit, and its result, both in the shape of `like`.

        With a `norm`, both are expressed after that norm's gain and bias.
        """
        gain = 1 if norm is None or norm.gain is None else norm.gain
        bias = 0 if norm is None or norm.bias is None else norm.bias

        def with_gain(activation: Tensor) -> Tensor:
            return activation.to(like.device, torch.float32).reshape(like.shape) * gain + bias

        def replay(activation: Tensor) -> Tensor:
            hook_input = ((activation - bias) / gain).reshape(self.before.shape).to(self.before)
            return with_gain(self.tape.replay(hook_input, self.result))

        before, after = with_gain(self.before), with_gain(self.after)
        escape = self.tape.escape_route(self.result)
        edit = linearise(self.name, replay, before, after, self.before.dtype, escape)
        if edit is None:
            return (), after
        return (edit,), after

    def depends_on_padding(self, padded: Padded) -> bool:
        """Tell whether the hook would have edited some row differently without its padding."""
        batch, width = padded.mask.shape
        shape = self.before.shape
        if shape[2:] == (width, width) and re.search("pattern|scores", self.name):
            position_axes = [2, 3]
        elif shape[:2] == (batch, width):
            position_axes = [1]
        else:
            return False  # The activation belongs to the other stack.

        def shortened(activation: Tensor, length: int) -> Tensor:
            for axis in position_axes:
                activation = activation.narrow(axis, 0, length)
            return activation

        ends = padded.ends.tolist()
        for length in set(ends) - {width}:
            rows = [row for row, end in enumerate(ends) if end == length]
            before, after = shortened(self.before, length), shortened(self.after, length)
            if _same(before[rows], after[rows]) and not _same(self.before[rows], self.after[rows]):
                return True  # The hook edited only the padding.
            try:
                unpadded = self.tape.replay(before, self.result)
            except IndexError:
                return True
            except RuntimeError:  # The hook's constants were made for the padded shape.
                continue
            if unpadded.shape != after.shape:
                continue
            if not torch.allclose(
                unpadded[rows], after[rows], rtol=1e-2, atol=1e-4, equal_nan=True
            ):
                return True
        return False


@contextmanager
def watching(
    host: Host,
    report: Callable[[HookChange | None, Tensor], Tensor | None],
    substitute: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """Call `report(change, result)` after the user's hooks have run at a site.

    `change` is None if the hooks changed nothing. If `report` returns a tensor, the model continues
    with it. `substitute(activation)` may return another tensor for the hooks to work on.
    """
    block_entries = set()  # The ids of the modules whose input is the residual stream itself.
    for stack in host.wiring.stacks:
        for layer in host.layers(stack):
            block = host.find(layer.block)
            block_entries |= {id(block), id(compat.children(block).get("hook_in"))}
    pending: list[tuple[Tape, Tensor]] = []

    def watch(place: str, module: nn.Module, start: str, end: str, hooks: ExitStack) -> None:
        is_named_embedding = bool(re.search("(?<!un)embed", place + host.usual_name(place)))
        of_input = module is host.embedding or is_named_embedding
        is_input = end == "in" or bool(_BRANCH_INPUT.search(place))

        def begin(activation: Tensor) -> Tensor | None:
            replacement = None
            if substitute is not None:
                activation = replacement = substitute(activation)
            before = activation.clone()
            tape = Tape(activation)
            pending.append((tape, before))
            tape.__enter__()
            return replacement

        def finish(result: Tensor) -> Tensor | None:
            tape, before = pending.pop()
            tape.__exit__(None, None, None)
            # An edit in place reaches all that shares the tensor, including the residual stream.
            in_place = not _same(tape.source, before)
            in_branch = is_input and id(module) not in block_entries and not in_place
            is_comparable = result.shape == before.shape and result.is_floating_point()
            change = None
            if is_comparable and not _same(result, before):
                name = host.usual_name(place)
                change = HookChange(
                    name, tape, before, result, result.clone(), in_branch, in_place, of_input
                )
            return report(change, result)

        hooks.enter_context(intercept(module, start, begin, first=True))
        hooks.enter_context(intercept(module, end, finish))

    with ExitStack() as hooks:
        for place, module in host.survey.hooked.items():
            if is_spliced(place, module):
                watch(place, module, "in", "", hooks)
                continue
            for part in ("in", ""):
                if compat.hook_table(module, part):
                    watch(place, module, part, part, hooks)
        try:
            yield
        finally:
            while pending:  # A hook raised, so its tape is still recording.
                tape, _ = pending.pop()
                tape.__exit__(None, None, None)


def _same(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors are equal, where NaN equals NaN."""
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Changes:
    """Hook edits not yet matched to a step, oldest first."""

    def __init__(self) -> None:
        self.waiting: list[HookChange] = []

    def origin(self, tensor: Tensor, values: Tensor) -> Tensor:
        """Return an activation as it was before the hooks that produced it.

        `tensor` is the model's own tensor, and `values` is what it held when it was tapped.
        """
        for change in reversed(self.waiting):
            address = tensor.untyped_storage().data_ptr()
            if (
                change.result.untyped_storage().data_ptr() == address
                and not change.of_input
                and change.after.numel() == values.numel()
                and _same(change.after.reshape(values.shape), values)
            ):
                tensor, values = change.tape.source, change.before.reshape(values.shape)
        return values

    def follow(
        self,
        activation: Tensor,
        tolerance: float,
        *,
        stream: bool = False,
        norm: FrozenNorm | None = None,
    ) -> tuple[Edits, Tensor]:
        """Claim the chain of edits that starts at `activation`. Return them and their result.

        With `stream`, edits that reach only one branch are skipped. If `activation` is the output
        of a `norm`, hooks that saw it before that norm's gain and bias match too.
        """
        norms: list[FrozenNorm | None] = [None]
        if norm is not None and norm.gain is not None:
            norms.append(norm)
        edits: Edits = ()
        for change in list(self.waiting):
            if change.of_input or (stream and change.in_branch):
                continue
            if change.before.numel() != activation.numel():
                continue
            hook_input = change.before.to(activation).reshape(activation.shape)
            for later_norm in norms:
                candidate = hook_input
                if later_norm is not None:
                    candidate = FrozenNorm(gain=later_norm.gain, bias=later_norm.bias)(hook_input)
                if (candidate - activation).norm() <= tolerance * activation.norm():
                    new_edits, activation = change.as_edit(activation, later_norm)
                    edits += new_edits
                    self.waiting.remove(change)
                    break
        return edits, activation
