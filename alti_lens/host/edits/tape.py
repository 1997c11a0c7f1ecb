"""Record what a user's function does to one tensor, and do it again under autograd.

The function itself meets plain tensors, once. The replay ignores `detach` and `no_grad`, so it
gives what the output really depends on, whatever the function's own graph would say. A value that
leaves torch's functions cannot be followed, so the tape notes each way out, and whether
anything came in afterwards that could be that value.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import compat
from ..intercept import operators
from ..intercept.operators import leaves, map_leaves

_ALIASES = {"detach", "requires_grad", "data"}
_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim"}
_COPIES = {"tensor", "as_tensor", "asarray", "deepcopy"}  # They cut the graph.
_RANDOM = (torch.nn.functional.dropout, torch.dropout)
_WAYS_OUT = {
    **dict.fromkeys(("numpy", "array", "dlpack"), "NumPy"),
    **dict.fromkeys(("item", "tolist"), "Python's numbers"),
    "reduce_ex": "a pickle",
}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}  # They write to their constants.


@dataclass(frozen=True)
class _Derived:
    """Stands in the record for a tensor that depends on the source."""

    id: int


class Tape(TorchFunctionMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.source = source
        self.escape: str | None = None  # Where a value went that may have come back.
        self._left_for: str | None = None  # Where one went, perhaps only to be logged.
        # The tensors are held, so that their ids and addresses stay theirs.
        self._derived: dict[int, Tensor] = {}
        self._addresses: set[int] = set()
        self._calls: list[tuple[Callable[..., Any], Any, Any]] = []
        self._is_inside = False  # whether a function that we have seen is running
        self._below = compat.watching_operators(self._on_operator)
        self._add(source)

    def __enter__(self) -> "Tape":
        self._below.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._below.__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._is_inside = True
        try:
            return self._recorded(func, args, kwargs or {})
        finally:
            self._is_inside = False

    def _recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, writes = operators.parse(func)
        # `zeros_like` and its kind read only the shape of their first argument.
        reads_shape = name.endswith("_like") or name.startswith("new_")
        given = leaves((args[reads_shape:], kwargs))
        if name in _METADATA:
            return func(*args, **kwargs)
        if any(map(self._shares_memory, given)):
            self.escape = "a tensor that shares its memory"
        if self._left_for and any(map(_may_come_from_outside, given)):
            self.escape = self._left_for
        if not any(map(self.derives, given)):
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            return self._recorded_into(func, args, **kwargs)
        if name in _WAYS_OUT or func in (Tensor.__float__, Tensor.__complex__):
            self._left_for = _WAYS_OUT.get(name, "Python's numbers")
        elif reads_shape or (name in _COPIES and not self.derives(given[0])):
            self.escape = f"the arguments of {name}"
        elif name in _COPIES and not isinstance(args[0], Tensor):
            self.escape = "Python's numbers"
        if writes and args and isinstance(args[0], Tensor) and not self.derives(args[0]):
            self._calls.append((torch.clone, ((args[0].clone(),), {}), args[0]))
            self._add(args[0])
        # Constants are told apart and copied now, since the function may write to them later.
        taped = map_leaves(self._as_recorded, (args[:1], {}) if name in _COPIES else (args, kwargs))
        output = func(*args, **kwargs)
        made = [u for u in leaves(output) if _carries_gradient(u)]
        if made or writes:
            self._calls.append((func, taped, output))
            for u in made:
                self._add(u)
        return output

    def _recorded_into(self, func: Any, args: Any, /, out: Any, **kwargs: Any) -> Any:
        """Record a call with `out=`, which autograd refuses, as the plain call and a copy."""
        results = self._recorded(func, args, kwargs)
        for target, result in zip(leaves(out), leaves(results), strict=True):
            if not self.derives(target):  # Its old values may be any, and would enter the hash.
                target.resize_(result.shape).zero_()
            self._recorded(Tensor.copy_, (target, result), {})
        return out if isinstance(out, Tensor) else type(results)(out)

    def _as_recorded(self, u: Any) -> Any:
        if self.derives(u):
            return _Derived(id(u))
        return u.clone() if isinstance(u, Tensor) and not isinstance(u, nn.Parameter) else u

    def _on_operator(self, arguments: Any) -> None:
        """Notice code that runs torch's operators without its Python functions."""
        if not self._is_inside and any(map(self.derives, leaves(arguments))):
            self.escape = "compiled code, such as TorchScript"
        elif not self._is_inside and self._left_for:  # As `torch.from_numpy` does.
            self.escape = self._left_for

    def _add(self, u: Tensor) -> None:
        self._derived[id(u)] = u
        self._addresses.add(_address(u))

    def _shares_memory(self, u: Any) -> bool:
        is_other = isinstance(u, Tensor) and not self.derives(u)
        return is_other and _address(u) != 0 and _address(u) in self._addresses

    def derives(self, u: Any) -> bool:
        """Tell whether a tensor was computed from the source."""
        return id(u) in self._derived and isinstance(u, Tensor)

    def lost_on_the_way_to(self, output: Tensor) -> str | None:
        """Say where a value went that may have reached `output` out of our sight."""
        if self._left_for and not self.derives(output):
            return self._left_for
        is_aliased = self._shares_memory(output)
        return self.escape or ("a tensor that shares its memory" if is_aliased else None)

    def replay(self, source: Tensor, output: Tensor) -> Tensor:
        """Compute `output` again, with `source` in the place of the recorded one."""
        made = {id(self.source): source.clone()}

        def argument(u: Any) -> Any:
            if isinstance(u, _Derived):
                return made[u.id]
            return _constant(u) if isinstance(u, Tensor) else u

        # Autograd keeps copies, so the function may write to a tensor that it has already used.
        with torch.autograd.graph.saved_tensors_hooks(lambda u: u.detach().clone(), lambda u: u):
            for func, taped, recorded in self._calls:
                args, kwargs = map_leaves(argument, taped)
                result = _again(func, args, kwargs, recorded)
                made |= dict(zip(map(id, leaves(recorded)), leaves(result), strict=False))
        return made[id(output)] if self.derives(output) else _constant(output)

    def signature(self) -> str:
        """Hash the operations and their constants, which tells one function from another."""
        digest = hashlib.sha256()
        for func, taped, _ in self._calls:
            digest.update(operators.parse(func).name.encode())
            for u in leaves(taped):
                if isinstance(u, Tensor):
                    values = u.to(torch.cfloat if u.is_complex() else torch.float).resolve_conj()
                    digest.update(values.detach().cpu().contiguous().numpy().tobytes())
                elif not isinstance(u, _Derived | torch.device):
                    digest.update(repr(u).encode())
        return digest.hexdigest()[:32]


def _again(func: Any, args: Any, kwargs: dict[str, Any], recorded: Any) -> Any:
    name = operators.parse(func).name
    if name in _ALIASES:
        return args[0]
    if name in _COPIES:
        return args[0].to(recorded.device, recorded.dtype, copy=True)
    if func in _RANDOM:  # The same draw, as a factor.
        return args[0] * (recorded.detach() / args[0].detach()).nan_to_num(0, 0, 0)
    if name in _KEEP_STATISTICS:
        args, kwargs = map_leaves(
            lambda u: u.clone() if isinstance(u, Tensor) else u, (args, kwargs)
        )
    return func(*args, **kwargs)


def _carries_gradient(u: Any) -> bool:
    return isinstance(u, Tensor) and (u.is_floating_point() or u.is_complex())


def _may_come_from_outside(u: Any) -> bool:
    """Tell whether an argument could carry a value back. Whole numbers have no gradient to lose."""
    return isinstance(u, float | complex) or type(u).__module__ == "numpy"


def _address(u: Tensor) -> int:
    return u.untyped_storage().data_ptr() if u.layout == torch.strided else 0


def _constant(u: Tensor) -> Tensor:
    return u.clone() if u.is_inference() else u.detach()
