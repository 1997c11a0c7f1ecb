"""Follow one forward pass, and keep each tensor as a sum of the terms that it was added up from.

Views and casts keep a sum, and numbers scale it. A norm, a linear layer or an attention starts a
new term, and so does anything else, as a term of which nothing is known.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .... import compat
from ...intercept import operators
from ...intercept.operators import leaves
from .. import mixers, norms, weights

_KEEPS = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem"),
    *("transpose", "permute", "contiguous", "clone", "detach", "dropout", "expand"),
    *("to", "type", "type_as", "float", "half", "bfloat16", "requires_grad"),
}
_SIGNS = {"add": 1, "radd": 1, "sub": -1}
Kind = Literal[
    "stream", "heads", "gated", "attention", "norm", "linear", "tanh", "constant", "other"
]


@dataclass(eq=False)
class Mixing:
    """One attention, or one mixer of another kind."""

    module: nn.Module
    reads: "set[Term]"
    value: Tensor | None = None  # [batch * head, src, d_head], or with those two apart
    heads: int = 1
    out: nn.Module | None = None  # the projection that takes the heads' outputs
    gated: bool = False


@dataclass(eq=False)
class Term:
    kind: Kind
    born: int  # how many blocks had begun
    source: dict["Term", float] = field(default_factory=dict)
    module: nn.Module | None = None
    mixing: Mixing | None = None
    given: Tensor | None = None
    made: Tensor | None = None
    # The modules whose whole output it was, from the inside out, each with its factor.
    shown_by: list[tuple[nn.Module, float]] = field(default_factory=list)


Sum = dict[Term, float]


@dataclass(eq=False)
class Block:
    module: nn.Module
    owner: nn.Module  # the list that holds it
    start: Term
    mixings: list[Mixing] = field(default_factory=list)
    calls: Counter[nn.Module] = field(default_factory=Counter)
    linears: list[Term] = field(default_factory=list)  # Its linear layers, as they ran.
    layer_inputs: list[Sum] = field(default_factory=list)  # Of its norms and linear layers.
    total: Sum = field(default_factory=dict)
    end: Term | None = None
    # The norms and linear layers that ran after it, and before the next.
    after: list[Term] = field(default_factory=list)


def first_tensor(items: Any) -> Tensor | None:
    first = items if isinstance(items, Tensor | None) else next(iter(items), None)
    return first if isinstance(first, Tensor) else None


class Tracer(TorchFunctionMode):
    def __init__(self, batch: int, lengths: set[int]) -> None:
        super().__init__()
        self.batch, self.lengths = batch, lengths
        self.blocks: list[Block] = []
        self.scalars: list[Tensor] = []  # that scaled a sum
        self._sums = WeakIdKeyDictionary()
        self._running: list[nn.Module] = []
        self._read: dict[nn.Module, set[Term]] = {}  # what each was given
        self._block: Block | None = None
        self._opaque: tuple[nn.Module, Tensor, Sum] | None = None
        self._has_softmax = False

    def sum_of(self, u: Any) -> Sum:
        return self._sums.get(u, {}) if isinstance(u, Tensor) else {}

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        modules = list(model.modules())
        owners = {child: m for m in modules if isinstance(m, nn.ModuleList) for child in m}
        with ExitStack() as stack:
            for module in modules:
                enter = partial(self._enter, owners.get(module))
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                yield

    def _term(self, u: Tensor, kind: Kind, **known: Any) -> Term:
        self._sums[u] = {(term := Term(kind, len(self.blocks), **known)): 1.0}
        return term

    def _enter(self, owner: Any, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._opaque:
            return
        self._running.append(module)
        if (u := first_tensor(args or kwargs.values())) is None:
            return
        is_stream = u.ndim == 3 and len(u) == self.batch and u.shape[1] in self.lengths
        if self._block is None and owner is not None and is_stream and u.is_floating_point():
            self._opaque = module, u, {}  # The copy is no step of the model's.
            given, self._opaque = u.clone(), None
            self._block = Block(module, owner, self._term(u, "stream", given=given))
            self.blocks.append(self._block)
            self._has_softmax = False
        if self._block:
            self._block.calls[module] += 1
            self._read[module] = set(self.sum_of(u))
            if mixers.kind(module) and not self._mixer():
                self._block.mixings.append(
                    Mixing(module, self._read[module], heads=mixers.heads(module))
                )
        if weights.is_linear(module) or norms.is_norm(module):
            self._opaque = module, u, self.sum_of(u)

    def _mixer(self) -> Mixing | None:
        """Give the mixer that is running, if one is."""
        known = self._block.mixings if self._block else []
        return next((m for m in known if m.value is None and m.module in self._running), None)

    def _leave(self, module: nn.Module, _args: Any, output: Any) -> None:
        if self._opaque and self._opaque[0] is not module:
            return
        u = first_tensor(output)
        if self._opaque and u is not None:
            term = self._layer(*self._opaque, u)
            if self._block:
                self._block.layer_inputs.append(self._opaque[2])
            if self._block and term.kind == "linear":
                self._block.linears.append(term)
            if self.blocks and not self._block:
                self.blocks[-1].after.append(term)
        self._opaque = None
        self._running.pop()
        if self._block and self._block.module is module:
            self._block.total = self.sum_of(u)
            self._block.end = None if u is None else self._term(u, "stream", made=u)
            self._block = None
        elif len(total := self.sum_of(u)) == 1:
            ((term, factor),) = total.items()
            term.shown_by.append((module, factor))

    def _layer(self, module: nn.Module, given: Tensor, source: Sum, made: Tensor) -> Term:
        known: Any = {"source": source, "module": module, "given": given, "made": made}
        heads, mixer = _heads_in(source), self._mixer()
        if weights.is_linear(module):
            if mixer and module is mixers.projection(mixer.module):
                mixer.out = module
                return self._term(made, "attention", mixing=mixer, **known)
            if heads and heads.mixing and heads.mixing.out is None:
                heads.mixing.out = module
                heads.mixing.gated = heads.kind == "gated" or source[heads] != 1
                return self._term(made, "attention", mixing=heads.mixing, **known)
            return self._term(made, "linear", **known)
        form = None if mixer else norms.fitted(module, given, made)
        if form and heads and not form.centres and form.bias is None:
            return self._term(made, "gated", mixing=heads.mixing)
        return self._term(made, "norm" if form else "other", **known)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
            if total := self._followed(name, [*args, *kwargs.values()], kwargs, output):
                self._sums[output] = total
            else:
                self._start(name, args, kwargs, output)
        elif isinstance(output, tuple | list):
            for part in output:
                if isinstance(part, Tensor) and part.is_floating_point():
                    self._term(part, "other")
        return output

    def _followed(self, name: str, given: list[Any], kwargs: Any, output: Tensor) -> Sum | None:
        """Give the output as a sum of known terms, if it is one."""
        if any(
            self.sum_of(u) and u.numel() != output.numel() for u in given[: 1 + (name in _SIGNS)]
        ):
            return None
        if name in _KEEPS:
            return self.sum_of(given[0])
        if name in _SIGNS:
            first, second = (self.sum_of(u) or self._constant(u) for u in given[:2])
            sign = _SIGNS[name] * kwargs.get("alpha", 1)
            return first | {term: first.get(term, 0) + sign * f for term, f in second.items()}
        if name in ("mul", "rmul", "div"):
            for u, other in (given[:2], given[1::-1])[: 1 + (name != "div")]:
                if self.sum_of(u) and (factor := self._number(other)):
                    factor = 1 / factor if name == "div" else factor
                    return {term: factor * f for term, f in self.sum_of(u).items()}
        return None

    def _constant(self, u: Any) -> Sum:
        return {Term("constant", len(self.blocks), made=u): 1.0} if torch.is_tensor(u) or u else {}

    def _number(self, u: Any) -> float | None:
        if not isinstance(u, Tensor):
            return float(u)
        if self.sum_of(u):
            return None
        if u.numel() == 1:
            self.scalars.append(u)
            return float(u)
        is_mask = u.shape[-1] == 1 and bool((u == 1).all())
        return 1.0 if is_mask else None

    def _start(self, name: str, args: Any, kwargs: Any, output: Tensor) -> None:
        value = None
        if name == "softmax":
            self._has_softmax = True
        elif name == "scaled_dot_product_attention":
            value = args[2] if len(args) > 2 else kwargs["value"]
        elif name in ("matmul", "bmm") and self._has_softmax and len(args) == 2:
            value = args[1] if {*args[0].shape[-2:]} <= self.lengths else None
        sources = [self.sum_of(u) for u in args]
        heads = [term for total in sources if (term := _heads_in(total))]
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
    """Give the heads' outputs, if the sum is nothing else."""
    return next((t for t in total if t.kind in ("heads", "gated") and len(total) == 1), None)
