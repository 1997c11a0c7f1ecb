"""Find the user's hooks in a model, and put our own beside them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import compat
from ...errors import AltiError

_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "torch", "alti_lens")
# Gives what the model should go on with, or None to leave it as it is.
Change = Callable[[Tensor], Tensor | None]


def intercept(module: nn.Module, part: str, change: Change, first: bool = False) -> RemovableHandle:
    """Register a change as a torch hook, so that TransformerLens's lists of hooks stay untouched.

    `part` is "in" for the module's input, "last" for the last item of its output, else "".
    """

    def changed(items: Any) -> Any:
        if isinstance(items, Tensor):
            return change(items)
        k = len(items) - 1 if part == "last" else 0
        new = change(items[k]) if isinstance(items[k], Tensor) else None
        return None if new is None else (*items[:k], new, *items[k + 1 :])

    owner = threading.get_ident()

    def hook(_module: Any, args: Any, kwargs: Any = None, output: Any = None) -> Any:
        if threading.get_ident() != owner:  # Another thread's pass through the same model.
            return None
        if part != "in":
            return changed(output)
        if args:
            return changed(args) or args, kwargs
        return args, dict(zip(kwargs, changed([*kwargs.values()]) or kwargs.values(), strict=True))

    compat.mark_as_caching(hook)
    register = module.register_forward_pre_hook if part == "in" else module.register_forward_hook
    return register(hook, prepend=first, with_kwargs=True)


@dataclass
class Survey:
    hooked: dict[str, nn.Module] = field(default_factory=dict)  # by the user, under their names
    compiled: bool = False
    checkpoints: bool = False  # whether a backward pass would run its blocks again
    # The attention modules that say they are not causal, cross-attention among them.
    looking_ahead: list[nn.Module] = field(default_factory=list)
    modules: int = 0  # a hash of which there are


def survey(*roots: nn.Module | None) -> Survey:
    """Walk over every module to find the user's hooks, and refuse active dropout."""
    if any(map(_is_users, _hooks_on(None))):
        raise AltiError(
            "A global hook is registered for all of torch's modules, and its edits cannot be "
            "followed. Remove it, or register it on the module that it is for."
        )
    result, seen, pending = Survey(), set(), [(root, "") for root in roots]
    while pending:
        module, path = pending.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        own = vars(module)
        if module.training and _drops_out(module):
            raise AltiError(
                "The model is in train mode and has dropout, so its attribution would be "
                "random. Call model.eval() first."
            )
        if _hooks_on(module) and is_hooked(module):
            result.hooked[own.get("name") or path.strip(".") or "the model"] = module
        elif "hook_" in path and is_spliced(path, module):
            result.hooked[path.strip(".")] = module
        result.checkpoints |= module.training and own.get("gradient_checkpointing") is True
        if own.get("is_causal") is False:
            result.looking_ahead.append(module)
        result.compiled |= compat.is_compiled(module)
        pending += [(child, f"{path}.{name}") for name, child in compat.children(module).items()]
    result.modules = hash(frozenset(seen))
    return result


def is_spliced(path: str, module: nn.Module) -> bool:
    """Tell whether a module, such as an SAE, has been put in a hook point's place."""
    is_point = any(cls.__name__ == "HookPoint" for cls in type(module).__mro__)
    return path.rpartition(".")[2].startswith("hook_") and not is_point


def is_hooked(module: nn.Module) -> bool:
    """Tell whether a user has a hook here.

    The libraries keep hooks of their own, which edit nothing.
    """
    for handle in vars(module).get("fwd_hooks", ()):
        # The bridge mirrors some hook points, such as those of OPT's MLP, by permanent hooks.
        home = _home(getattr(handle, "user_hook", None))
        if not (handle.is_permanent and home.startswith("transformer_lens.model_bridge")):
            return True
    return any(map(_is_users, _hooks_on(module)))


def _is_users(hook: Any) -> bool:
    return _home(hook).partition(".")[0] not in _LIBRARIES


def _hooks_on(module: nn.Module | None) -> list[Any]:
    return [*compat.hook_table(module, "in").values(), *compat.hook_table(module, "").values()]


def _home(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
