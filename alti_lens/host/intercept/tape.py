"""Record what a user's function does to one tensor, and do it again under autograd.

The function itself meets plain tensors, once. The replay ignores `detach` and `no_grad`, so it
gives what the output really depends on, whatever the function's own graph would say.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import operators
from .operators import leaves, map_leaves

_ALIASES = (Tensor.detach, torch.detach, Tensor.detach_, Tensor.requires_grad_, Tensor.data.__get__)  # type: ignore[attr-defined]
_RANDOM = (torch.nn.functional.dropout, torch.dropout)
_WAYS_OUT = (Tensor.numpy, Tensor.__array__, Tensor.tolist)


class Tape(TorchFunctionMode):
    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.source, self.left_torch = source, False
        # The tensors are held, so that their ids stay theirs.
        self._derived = {id(source): source}
        self._calls: list[tuple[Callable[..., Any], Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, writes) = kwargs or {}, operators.parse(func)
        given = leaves((args, kwargs))
        # `zeros_like` and its kind read only the shape.
        if name.endswith("_like") or name.startswith("new_") or not any(map(self.derives, given)):
            return func(*args, **kwargs)
        self.left_torch |= func in _WAYS_OUT
        if writes and args and isinstance(args[0], Tensor) and not self.derives(args[0]):
            self._calls.append((torch.clone, ((args[0].clone(),), {}), args[0]))
            self._derived[id(args[0])] = args[0]
        # Constants are told apart now: one may be written to, and so derived, later.
        taped = map_leaves(lambda u: _Derived(id(u)) if self.derives(u) else u, (args, kwargs))
        output = func(*args, **kwargs)
        made = [u for u in leaves(output) if isinstance(u, Tensor) and u.is_floating_point()]
        if made or writes:
            self._calls.append((func, taped, output))
            self._derived |= {id(u): u for u in made}
        return output

    def derives(self, u: Any) -> bool:
        return id(u) in self._derived and isinstance(u, Tensor)

    def replay(self, source: Tensor, output: Tensor) -> Tensor:
        """`output`, as a function of `source` in the place of the recorded one."""
        made = {id(self.source): source.clone()}

        def argument(u: Any) -> Any:
            if isinstance(u, _Derived):
                return made[u.id]
            return _constant(u) if isinstance(u, Tensor) else u

        for func, taped, recorded in self._calls:
            args, kwargs = map_leaves(argument, taped)
            if func in _ALIASES:
                result = args[0]
            elif func in _RANDOM:  # The same draw, as a factor.
                result = args[0] * (recorded.detach() / args[0].detach()).nan_to_num(0, 0, 0)
            else:
                result = func(*args, **kwargs)
            made |= dict(zip(map(id, leaves(recorded)), leaves(result), strict=False))
        return made[id(output)] if self.derives(output) else _constant(output)


class _Derived:
    def __init__(self, id: int) -> None:
        self.id = id


def _constant(u: Tensor) -> Tensor:
    return u.clone() if u.is_inference() else u.detach()
