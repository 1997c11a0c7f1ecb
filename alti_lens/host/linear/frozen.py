"""Hold a whole model linear at its real run, with the user's hooks as their edits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ...trace import Edit
from ..adapters import Host
from ..edits.changes import Change, watching
from .held_linear import HeldLinear, by_ratio
from .rules import gelus_as_wholes, is_live, with_gradient


class Frozen(HeldLinear):
    """The rules of `HeldLinear`, for a model with hooks and with activations of its own."""

    def __init__(self, patterns: bool = False) -> None:
        super().__init__(patterns)
        self.edits: list[tuple[str, Tensor]] = []  # What each edit added, by row.

    @contextmanager
    def on(self, host: Host) -> Iterator[None]:
        """Hold the model linear during the forward pass inside.

        The user's hooks meet plain tensors, and count as their edits.
        """
        lent: list[Tensor] = []

        def given(activation: Tensor) -> Tensor:
            self.paused = True
            lent.append(activation)
            return activation.detach().clone()

        def report(change: Change | None, result: Tensor) -> Tensor:
            source = lent.pop()
            try:
                return source if change is None else self._edited(source, change)
            finally:
                self.paused = bool(lent)

        with ExitStack() as stack:
            model = host.inner or host.model
            stack.enter_context(gelus_as_wholes(model, lambda _, *both: by_ratio(*both)))
            if host.hooks:
                stack.enter_context(watching(host, report, given))
            with self:
                yield

    def _edited(self, source: Tensor, change: Change) -> Tensor:
        output = change.after
        if is_live(source) and "scores" not in change.name:
            like = source if source.ndim > 2 else source[None]
            with torch.no_grad():
                edits, _ = change.as_edit(like.detach().float())
            output = with_gradient(source, output, lambda g: self._pull(edits, g, like))
        # An edit in place reaches all that shares the tensor.
        return source.copy_(output) if change.in_place else output

    def _pull(self, edits: tuple[Edit, ...], gradient: Tensor, like: Tensor) -> Tensor:
        w = gradient.float().reshape(like.shape)
        for edit in edits:
            self.edits.append((edit.name, (w * edit.offset).flatten(1).sum(1).cpu()))
            self.constants.append(self.edits[-1][1].sum())
            w = edit.pull(w)
        return w.to(gradient.dtype).reshape(gradient.shape)
