"""Watch what the user's hooks do to activations, and find which term of a step each one changed."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ... import compat
from ...text.positions import Padded
from ...trace import Edit, Edits, FrozenNorm
from ..adapters import Host
from ..intercept.hooks import intercept, is_spliced
from .jacobians import linearise
from .tape import Tape

# What these hooks return goes on into one branch only. The stream keeps what they were given.
_BRANCH_INPUT = re.compile(r"(hook_in|_input|hook_attn_in|hook_mlp_in)$")


@dataclass(eq=False)
class Change:
    name: str
    tape: Tape
    before: Tensor
    result: Tensor  # the very tensor that the model went on with
    after: Tensor  # its values then
    in_branch: bool
    in_place: bool
    of_input: bool  # An edit of the embeddings changes the tokens, and is no term of its own.

    def as_edit(self, like: Tensor, norm: FrozenNorm | None = None) -> tuple[Edits, Tensor]:
        """Give the change as edits in the shape of `like`; with a `norm`, after its gain
        and bias.
        """
        gain = 1 if norm is None or norm.gain is None else norm.gain
        bias = 0 if norm is None or norm.bias is None else norm.bias

        def outside(u: Tensor) -> Tensor:
            return u.to(like.device, torch.float32).reshape(like.shape) * gain + bias

        def again(u: Tensor) -> Tensor:
            inside = ((u - bias) / gain).reshape(self.before.shape).to(self.before)
            return outside(self.tape.replay(inside, self.result))

        after = outside(self.after)
        edit = linearise(
            self.name,
            again,
            outside(self.before),
            after,
            self.before.dtype,
            self.tape.lost_on_the_way_to(self.result),
        )
        return (edit,) if edit else (), after

    def depends_on_padding(self, padded: Padded) -> bool:
        """Tell whether a row would have been edited otherwise, had it been the longest."""
        batch, width = padded.mask.shape
        shape = self.before.shape
        if (
            len(shape) == 4
            and shape[2:] == (width, width)
            and re.search("pattern|scores", self.name)
        ):
            axes = [2, 3]
        elif shape[:2] == (batch, width):
            axes = [1]
        else:
            return False  # It is an activation of the other stack.

        def shortened(u: Tensor, length: int) -> Tensor:
            return reduce(lambda u, axis: u.narrow(axis, 0, length), axes, u)

        ends = padded.ends.tolist()
        for length in set(ends) - {width}:
            rows = [row for row, end in enumerate(ends) if end == length]
            before, after = (shortened(u, length) for u in (self.before, self.after))
            if _same(before[rows], after[rows]) and not _same(self.before[rows], self.after[rows]):
                return True
            try:
                alone = self.tape.replay(before, self.result)
            except IndexError:
                return True
            except RuntimeError:  # Its constants have the padded shape, so they were made for that.
                continue
            is_comparable = alone.shape == after.shape
            if is_comparable and not torch.allclose(alone[rows], after[rows], 1e-2, 1e-4, True):
                return True
        return False


@contextmanager
def watching(host: Host, report: Any, given: Any = None) -> Iterator[None]:
    """Call `report(change)` wherever the user's hooks change an activation.

    `given(activation)` may hand them another tensor. Then `report` is called in any case, and
    the model goes on with what it returns.
    """
    blocks = {
        id(m)
        for s in host.wiring.stacks
        for b in (host.find(layer.block) for layer in host.layers(s))
        for m in (b, compat.children(b).get("hook_in"))
    }
    pending: list[tuple[Tape, Tensor]] = []

    def watch(place: str, module: Any, start: str, end: str, stack: ExitStack) -> None:
        of_input = module is host.embedding or bool(
            re.search("(?<!un)embed", place + host.usual_name(place))
        )
        is_input = end == "in" or bool(_BRANCH_INPUT.search(place))

        def begin(activation: Tensor) -> Tensor | None:
            activation = activation if given is None else given(activation)
            before = activation.clone()
            pending.append((Tape(activation), before))
            pending[-1][0].__enter__()
            return None if given is None else activation

        def finish(result: Tensor) -> Tensor | None:
            tape, before = pending.pop()
            tape.__exit__(None, None, None)
            # An edit in place reaches all that shares the tensor, and so the stream.
            in_place = not _same(tape.source, before)
            in_branch = is_input and id(module) not in blocks and not in_place
            change = None
            if (
                result.shape == before.shape
                and result.is_floating_point()
                and not _same(result, before)
            ):
                name = host.usual_name(place)
                change = Change(
                    name, tape, before, result, result.clone(), in_branch, in_place, of_input
                )
            return report(change, result) if change or given else None

        stack.enter_context(intercept(module, start, begin, first=True))
        stack.enter_context(intercept(module, end, finish))

    with ExitStack() as stack:
        for place, module in host.survey.hooked.items():
            if is_spliced(place, module):
                watch(place, module, "in", "", stack)
                continue
            for part in ("in", ""):
                if compat.hook_table(module, part):
                    watch(place, module, part, part, stack)
        try:
            yield
        finally:
            while pending:  # A hook raised.
                pending.pop()[0].__exit__(None, None, None)


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Changes:
    """Those that no step has claimed yet, in the order in which they happened."""

    def __init__(self) -> None:
        self.waiting: list[Change] = []

    def origin(self, real: Tensor, value: Tensor) -> Tensor:
        """Give what `real`, which held `value`, was before the hooks that made it."""
        for change in reversed(self.waiting):
            shared = change.result.untyped_storage().data_ptr() == real.untyped_storage().data_ptr()
            if (
                shared
                and not change.of_input
                and change.after.numel() == value.numel()
                and _same(change.after.reshape(value.shape), value)
            ):
                real, value = change.tape.source, change.before.reshape(value.shape)
        return value

    def follow(
        self, u: Tensor, tolerance: float, *, stream: bool = False, norm: FrozenNorm | None = None
    ) -> tuple[Edits, Tensor]:
        """Give the edits that began with these values, and what they left.

        If `u` has just left a `norm`, hooks may also have met it before that norm's gain.
        """
        edits: tuple[Edit, ...] = ()
        for change in list(self.waiting):
            if (
                change.before.numel() != u.numel()
                or change.of_input
                or (stream and change.in_branch)
            ):
                continue
            met = change.before.to(u).reshape(u.shape)
            for through in (None, norm) if norm and norm.gain is not None else (None,):
                shown = (
                    met
                    if through is None
                    else FrozenNorm(gain=through.gain, bias=through.bias)(met)
                )
                if (shown - u).norm() <= tolerance * u.norm():
                    edit, u = change.as_edit(u, through)
                    edits += edit
                    self.waiting.remove(change)
                    break
        return edits, u
