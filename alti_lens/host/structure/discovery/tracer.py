"""Trace one forward pass, and record each tensor as a weighted sum of the terms added into it.

Views and casts keep a tensor's sum, and multiplying by a number scales it. A norm, a linear layer
or an attention starts a new term. So does any other operation, as a term of the kind "other".
For example, a GPT-2 block's output is traced as `{stream: 1, attention: 1, linear: 1}`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .... import compat
from ...intercept import operators
from ...intercept.operators import leaves
from .. import mixers, norms, weights

# Operators whose output has the same sum as their input.
_KEEPS = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem"),
    *("transpose", "permute", "contiguous", "clone", "detach", "dropout", "expand"),
    *("to", "type", "type_as", "float", "half", "bfloat16", "requires_grad"),
}
_SIGNS = {"add": 1, "radd": 1, "sub": -1}
# "stream" is a block's input or output. "heads" is the heads' outputs, "gated" is those after a
# gate, and "attention" is those after the output projection.
TermKind = Literal[
    "stream", "heads", "gated", "attention", "norm", "linear", "tanh", "constant", "other"
]


@dataclass(eq=False)
class Mixing:
    """One attention, or one mixer of another kind."""

    module: nn.Module
    reads: "set[Term]"  # The terms of its module's input.
    value: Tensor | None = None  # [batch * head, src, d_head], or with those two apart
    heads: int = 1
    out: nn.Module | None = None  # The output projection.
    gated: bool = False


@dataclass(eq=False)
class Term:
    """One summand of a traced tensor. Terms are compared by identity."""

    kind: TermKind
    born: int  # The number of blocks that had begun when the term was made.
    source: dict["Term", float] = field(default_factory=dict)  # The sum that it was computed from.
    module: nn.Module | None = None  # The norm or linear layer that made it.
    mixing: Mixing | None = None
    input: Tensor | None = None
    output: Tensor | None = None
    # The modules whose whole output it was, from the inside out, each with its factor.
    shown_by: list[tuple[nn.Module, float]] = field(default_factory=list)


Sum = dict[Term, float]  # Each term with its factor.


@dataclass(eq=False)
class Block:
    """One call of a transformer block: a member of a ModuleList that takes the residual stream."""

    module: nn.Module
    owner: nn.Module  # The ModuleList that holds it.
    start: Term
    mixings: list[Mixing] = field(default_factory=list)
    calls: Counter[nn.Module] = field(default_factory=Counter)
    linears: list[Term] = field(default_factory=list)  # Its linear layers, in running order.
    layer_inputs: list[Sum] = field(default_factory=list)  # Of its norms and linear layers.
    total: Sum = field(default_factory=dict)  # Its output.
    end: Term | None = None
    # The norms and linear layers that ran after it, and before the next.
    after: list[Term] = field(default_factory=list)


class _RunningLayer(NamedTuple):
    """A norm or linear layer that is running. The operators inside it are not traced."""

    module: nn.Module
    input: Tensor
    source: Sum


def _first_tensor(items: Tensor | Iterable[object] | None) -> Tensor | None:
    """Return a tensor itself, or the first of several items if that is a tensor."""
    if items is None or isinstance(items, Tensor):
        return items
    first = next(iter(items), None)
    return first if isinstance(first, Tensor) else None


class Tracer(TorchFunctionMode):
    """Records the `blocks` of a pass over `batch` rows, whose length is one of `lengths`."""

    def __init__(self, batch: int, lengths: set[int]) -> None:
        super().__init__()
        self.batch, self.lengths = batch, lengths
        self.blocks: list[Block] = []
        self.scalars: list[Tensor] = []  # The one-element tensors that scaled a sum.
        self._sums = WeakIdKeyDictionary()
        self._running: list[nn.Module] = []
        self._read: dict[nn.Module, set[Term]] = {}  # The terms of each module's input.
        self._block: Block | None = None
        self._opaque: _RunningLayer | None = None
        self._has_softmax = False

    def sum_of(self, value: object) -> Sum:
        """Return the terms of a tensor. The sum is empty for anything that was not traced."""
        if not isinstance(value, Tensor):
            return {}
        return self._sums.get(value, {})

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        """Trace every pass of the model that runs inside this context."""
        modules = list(model.modules())
        owners = {child: m for m in modules if isinstance(m, nn.ModuleList) for child in m}
        with ExitStack() as stack:
            for module in modules:
                enter = partial(self._enter, owners.get(module))
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def _term(self, tensor: Tensor, kind: TermKind, **fields: Any) -> Term:
        """Start a new term, and record that the tensor is that term alone."""
        term = Term(kind, len(self.blocks), **fields)
        self._sums[tensor] = {term: 1.0}
        return term

    def _enter(
        self,
        owner: nn.Module | None,
        module: nn.Module,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> None:
        """Note whether a module that is about to run is a block, mixer, norm or linear layer."""
        if self._opaque:
            return
        self._running.append(module)
        x = _first_tensor(args or kwargs.values())
        if x is None:
            return
        is_stream = x.ndim == 3 and len(x) == self.batch and x.shape[1] in self.lengths
        if self._block is None and owner is not None and is_stream and x.is_floating_point():
            self._opaque = _RunningLayer(module, x, {})  # Do not trace our own copy.
            copy = x.clone()
            self._opaque = None
            self._block = Block(module, owner, self._term(x, "stream", input=copy))
            self.blocks.append(self._block)
            self._has_softmax = False
        if self._block:
            self._block.calls[module] += 1
            self._read[module] = set(self.sum_of(x))
            if mixers.kind(module) and not self._mixer():
                mixing = Mixing(module, self._read[module], heads=mixers.heads(module))
                self._block.mixings.append(mixing)
        if weights.is_linear(module) or norms.is_norm(module):
            self._opaque = _RunningLayer(module, x, self.sum_of(x))

    def _mixer(self) -> Mixing | None:
        """Return the mixer that is running, if there is one."""
        if self._block is None:
            return None
        for mixing in self._block.mixings:
            if mixing.value is None and mixing.module in self._running:
                return mixing
        return None

    def _leave(
        self, module: nn.Module, _args: object, outputs: Tensor | Iterable[object] | None
    ) -> None:
        """After a module has run, record its output, and close the block if it is the block."""
        if self._opaque and self._opaque.module is not module:
            return
        output = _first_tensor(outputs)
        if self._opaque and output is not None:
            term = self._layer_term(self._opaque, output)
            if self._block:
                self._block.layer_inputs.append(self._opaque.source)
                if term.kind == "linear":
                    self._block.linears.append(term)
            elif self.blocks:
                self.blocks[-1].after.append(term)
        self._opaque = None
        self._running.pop()
        total = self.sum_of(output)
        if self._block and self._block.module is module:
            self._block.total = total
            if output is not None:
                self._block.end = self._term(output, "stream", output=output)
            self._block = None
        elif len(total) == 1:
            ((term, factor),) = total.items()
            term.shown_by.append((module, factor))

    def _layer_term(self, layer: _RunningLayer, output: Tensor) -> Term:
        """Start the term for the output of a norm or a linear layer."""
        module, x, source = layer
        new_term = partial(self._term, output, source=source, module=module, input=x, output=output)
        heads = _heads_in(source)
        mixer = self._mixer()
        if weights.is_linear(module):
            if mixer and module is mixers.projection(mixer.module):
                mixer.out = module
                return new_term("attention", mixing=mixer)
            if heads and heads.mixing and heads.mixing.out is None:
                heads.mixing.out = module
                heads.mixing.gated = heads.kind == "gated" or source[heads] != 1
                return new_term("attention", mixing=heads.mixing)
            return new_term("linear")
        if mixer:
            return new_term("other")
        norm = norms.fitted(module, x, output)
        if norm is None:
            return new_term("other")
        if heads and not norm.centres and norm.bias is None:  # It only scales the heads' outputs.
            return self._term(output, "gated", mixing=heads.mixing)
        return new_term("norm")

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Any = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self._opaque or not any(map(self.sum_of, leaves((args, kwargs)))):
            return output
        name = operators.parse(func).name
        if name == "setitem":
            self._term(args[0], "other")
        elif isinstance(output, Tensor) and output.is_floating_point():
            base = compat.base_of(output)
            if args and output is args[0] and base is not None and name not in _KEEPS:
                self._term(base, "other")  # It was changed in place, through a view.
            total = self._followed(name, [*args, *kwargs.values()], kwargs, output)
            if total:
                self._sums[output] = total
            else:
                self._start(name, args, kwargs, output)
        elif isinstance(output, tuple | list):
            for part in output:
                if isinstance(part, Tensor) and part.is_floating_point():
                    self._term(part, "other")
        return output

    def _followed(
        self, name: str, operands: list[Any], kwargs: Mapping[str, Any], output: Tensor
    ) -> Sum | None:
        """Return an operator's output as a sum of known terms, if it is one."""
        summands = operands[:2] if name in _SIGNS else operands[:1]
        if any(self.sum_of(x) and x.numel() != output.numel() for x in summands):
            return None  # A traced tensor was sliced or broadcast.
        if name in _KEEPS:
            return self.sum_of(operands[0])
        if name in _SIGNS:
            first, second = (self.sum_of(x) or self._constant(x) for x in summands)
            sign = _SIGNS[name] * kwargs.get("alpha", 1)
            return first | {term: first.get(term, 0) + sign * f for term, f in second.items()}
        if name in ("mul", "rmul"):
            left, right = operands[:2]
            return self._scaled(left, right) or self._scaled(right, left)
        if name == "div":
            return self._scaled(operands[0], operands[1], divides=True)
        return None

    def _scaled(self, x: object, scale: Tensor | float, divides: bool = False) -> Sum | None:
        """Return the sum for `x * scale` or `x / scale`, if `scale` acts as a nonzero number."""
        total = self.sum_of(x)
        if not total:
            return None
        number = self._number(scale)
        if not number:
            return None
        if divides:
            number = 1 / number
        return {term: number * factor for term, factor in total.items()}

    def _constant(self, value: Any) -> Sum:
        """Return the sum for an untraced tensor or number. The number 0 adds no term."""
        if torch.is_tensor(value) or value:
            return {Term("constant", len(self.blocks), output=value): 1.0}
        return {}

    def _number(self, scale: Tensor | float) -> float | None:
        """Return the number that `scale` acts as, if it is a constant scalar or a mask of ones."""
        if not isinstance(scale, Tensor):
            return float(scale)
        if self.sum_of(scale):
            return None
        if scale.numel() == 1:
            self.scalars.append(scale)
            return float(scale)
        is_mask = scale.shape[-1] == 1 and bool((scale == 1).all())
        return 1.0 if is_mask else None

    def _start(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: Tensor
    ) -> None:
        """Start a new term for an operator's output, and notice if the operator is attention."""
        value = None
        if name == "softmax":
            self._has_softmax = True
        elif name == "scaled_dot_product_attention":
            value = args[2] if len(args) > 2 else kwargs["value"]
        elif name in ("matmul", "bmm") and self._has_softmax and len(args) == 2:
            is_pattern = set(args[0].shape[-2:]) <= self.lengths
            if is_pattern:
                value = args[1]
        sources = [self.sum_of(arg) for arg in args]
        heads = list(filter(None, map(_heads_in, sources)))
        if value is not None and output.ndim in (3, 4) and self._block and not self._mixer():
            module, count = self._running[-1], output.shape[:-2].numel() // self.batch
            mixing = Mixing(module, self._read.get(module, set()), value, count)
            self._block.mixings.append(mixing)
            self._has_softmax = False
            self._term(output, "heads", mixing=mixing)
        elif name == "mul" and len(heads) == 1:
            self._term(output, "gated", mixing=heads[0].mixing)
        elif name == "tanh":
            self._term(output, "tanh", source=sources[0])
        else:
            self._term(output, "other")


def _heads_in(total: Sum) -> Term | None:
    """Return the term of the heads' outputs, if the sum has that term alone."""
    if len(total) != 1:
        return None
    (term,) = total
    return term if term.kind in ("heads", "gated") else None
