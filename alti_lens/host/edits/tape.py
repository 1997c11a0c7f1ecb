"""Record what a user's function does to one tensor, and replay that under autograd.

The function itself runs once, on plain tensors. The replay ignores `detach` and `no_grad`, so it
shows what the output really depends on, whatever the function's own graph would say. A value that
leaves torch's functions cannot be followed. So the tape notes each such exit, and whether anything
came in afterwards that could be that value.
"""

import hashlib
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import compat
from ..intercept import operators
from ..intercept.operators import Args, Kwargs, TorchFunction, leaves, map_leaves

_ALIASES = {"detach", "requires_grad", "data"}
_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim"}
_COPIES = {"tensor", "as_tensor", "asarray", "deepcopy"}  # These cut autograd's graph.
_RANDOM = (torch.nn.functional.dropout, torch.dropout)
_EXITS = {
    **dict.fromkeys(("numpy", "array", "dlpack"), "NumPy"),
    **dict.fromkeys(("item", "tolist"), "Python's numbers"),
    "reduce_ex": "a pickle",
}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}  # These write to their running statistics.


@dataclass(frozen=True)
class _Derived:
    """A placeholder on the tape for a tensor that depends on the source."""

    id: int


class Tape(TorchFunctionMode):
    """A context that records each torch call which depends on the tensor `source`."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.source = source
        self.escape: str | None = None  # Where a value left torch, if it may have come back.
        self._left_for: str | None = None  # Where a value left, perhaps only to be logged.
        # The tensors are held, so that no other tensor reuses their ids and addresses.
        self._derived: dict[int, Tensor] = {}
        self._addresses: set[int] = set()
        self._calls: list[tuple[TorchFunction, object, object]] = []  # Function, arguments, output.
        self._is_inside = False  # Whether a call that `__torch_function__` saw is running.
        self._dispatch_mode = compat.watching_operators(self._on_operator)
        self._add(source)

    def __enter__(self) -> "Tape":
        self._dispatch_mode.__enter__()
        return super().__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        self._dispatch_mode.__exit__(kind, error, traceback)

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self._is_inside = True
        try:
            return self._record(func, args, kwargs or {})
        finally:
            self._is_inside = False

    def _record(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        """Run a call and return its output. Record it if it depends on the source."""
        name, writes = operators.parse(func)
        # `zeros_like` and its kind read only the shape of their first argument.
        reads_shape = name.endswith("_like") or name.startswith("new_")
        value_args = args[1:] if reads_shape else args
        operands = leaves((value_args, kwargs))
        if name in _METADATA:
            return func(*args, **kwargs)
        if any(map(self._shares_memory, operands)):
            self.escape = "a tensor that shares its memory"
        if self._left_for and any(map(_may_come_from_outside, operands)):
            self.escape = self._left_for
        if not any(map(self.derives, operands)):
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            return self._record_with_out(func, args, **kwargs)
        if name in _EXITS or func in (Tensor.__float__, Tensor.__complex__):
            self._left_for = _EXITS.get(name, "Python's numbers")
        elif reads_shape or (name in _COPIES and not self.derives(operands[0])):
            self.escape = f"the arguments of {name}"
        elif name in _COPIES and not isinstance(args[0], Tensor):
            self.escape = "Python's numbers"
        # A constant that is overwritten with derived values becomes derived itself.
        if writes and args and isinstance(args[0], Tensor) and not self.derives(args[0]):
            self._calls.append((torch.clone, ((args[0].clone(),), {}), args[0]))
            self._add(args[0])
        # Constants are told apart and copied now, since the function may write to them later.
        if name in _COPIES:
            taped = map_leaves(self._as_recorded, (args[:1], {}))
        else:
            taped = map_leaves(self._as_recorded, (args, kwargs))
        output = func(*args, **kwargs)
        results = [value for value in leaves(output) if _carries_gradient(value)]
        if results or writes:
            self._calls.append((func, taped, output))
            for value in results:
                self._add(value)
        return output

    def _record_with_out(
        self, func: TorchFunction, args: Args, /, out: object, **kwargs: object
    ) -> object:
        """Record a call with `out=`, which autograd refuses, as the plain call and a copy."""
        results = self._record(func, args, kwargs)
        for target, result in zip(leaves(out), leaves(results), strict=True):
            if not self.derives(target):  # Its old values are arbitrary, and would enter the hash.
                target.resize_(result.shape).zero_()
            self._record(Tensor.copy_, (target, result), {})
        return out if isinstance(out, Tensor) else type(results)(out)

    def _as_recorded(self, value: object) -> object:
        """Return an argument as the tape stores it: a placeholder, a copy or the value itself."""
        if self.derives(value):
            return _Derived(id(value))
        if isinstance(value, nn.Parameter):
            return value
        return _cloned(value)

    def _on_operator(self, arguments: object) -> None:
        """Notice code that runs torch's operators without its Python functions."""
        if not self._is_inside and any(map(self.derives, leaves(arguments))):
            self.escape = "compiled code, such as TorchScript"
        elif not self._is_inside and self._left_for:  # As `torch.from_numpy` does.
            self.escape = self._left_for

    def _add(self, value: Tensor) -> None:
        self._derived[id(value)] = value
        self._addresses.add(_address(value))

    def _shares_memory(self, value: object) -> bool:
        """Tell whether a tensor that was not recorded shares memory with one that was."""
        if not isinstance(value, Tensor) or self.derives(value):
            return False
        return _address(value) != 0 and _address(value) in self._addresses

    def derives(self, value: object) -> bool:
        """Tell whether a tensor was computed from the source."""
        return id(value) in self._derived and isinstance(value, Tensor)

    def escape_route(self, output: Tensor) -> str | None:
        """Return the route by which a value may have reached `output` unrecorded, or None."""
        if self._left_for and not self.derives(output):
            return self._left_for
        if self.escape is None and self._shares_memory(output):
            return "a tensor that shares its memory"
        return self.escape

    def replay(self, source: Tensor, output: Tensor) -> Tensor:
        """Compute `output` again, with `source` in the place of the recorded one."""
        results = {id(self.source): source.clone()}

        def argument(value: object) -> object:
            if isinstance(value, _Derived):
                return results[value.id]
            return _constant(value) if isinstance(value, Tensor) else value

        # Autograd keeps copies, so the function may write to a tensor that it has already used.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda value: value.detach().clone(), lambda value: value
        ):
            for func, taped, recorded in self._calls:
                args, kwargs = map_leaves(argument, taped)
                result = _replay_call(func, args, kwargs, recorded)
                results |= dict(zip(map(id, leaves(recorded)), leaves(result), strict=False))
        if self.derives(output):
            return results[id(output)]
        return _constant(output)

    def signature(self) -> str:
        """Hash the operations and their constants, which tells one function from another."""
        digest = hashlib.sha256()
        for func, taped, _ in self._calls:
            digest.update(operators.parse(func).name.encode())
            for value in leaves(taped):
                if isinstance(value, Tensor):
                    values = value.to(
                        torch.cfloat if value.is_complex() else torch.float
                    ).resolve_conj()
                    digest.update(values.detach().cpu().contiguous().numpy().tobytes())
                elif not isinstance(value, _Derived | torch.device):
                    digest.update(repr(value).encode())
        return digest.hexdigest()[:32]


def _replay_call(func: TorchFunction, args: Args, kwargs: Kwargs, recorded: Any) -> object:
    """Repeat one call so that autograd can follow it. `recorded` is its first output."""
    name = operators.parse(func).name
    if name in _ALIASES:
        return args[0]
    if name in _COPIES:
        return args[0].to(recorded.device, recorded.dtype, copy=True)
    if func in _RANDOM:  # Reuse the recorded random mask.
        return args[0] * (recorded.detach() / args[0].detach()).nan_to_num(0, 0, 0)
    if name in _KEEP_STATISTICS:
        args, kwargs = map_leaves(_cloned, (args, kwargs))
    return func(*args, **kwargs)


def _cloned(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _carries_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _may_come_from_outside(value: object) -> bool:
    """Tell whether an argument could carry a value back. Whole numbers have no gradient to lose."""
    return isinstance(value, float | complex) or type(value).__module__ == "numpy"


def _address(value: Tensor) -> int:
    return value.untyped_storage().data_ptr() if value.layout == torch.strided else 0


def _constant(value: Tensor) -> Tensor:
    """Return a tensor that autograd can use as a constant."""
    return value.clone() if value.is_inference() else value.detach()
