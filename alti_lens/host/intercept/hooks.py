"""Find the user's hooks in a model, and put our own beside them."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import compat
from ...errors import AltiError

_LIBRARIES = ("transformer_lens", "transformers", "accelerate", "torch", "alti_lens")
# Takes an activation, and returns its replacement, or None to leave it unchanged.
Change = Callable[[Tensor], Tensor | None]


def intercept(module: nn.Module, part: str, change: Change, first: bool = False) -> RemovableHandle:
    """Register `change` as a torch hook, which leaves TransformerLens's lists of hooks untouched.

    `part` is "in" for the module's input, "" for its output, and "last" for the last item of its
    output. With `first`, the hook runs before those that the module already has.
    """
    owner = threading.get_ident()  # Other threads' passes through the same model are left alone.

    def with_change(items: Sequence[object]) -> tuple[object, ...] | None:
        index = len(items) - 1 if part == "last" else 0
        item = items[index]
        if not isinstance(item, Tensor):
            return None
        replacement = change(item)
        if replacement is None:
            return None
        return (*items[:index], replacement, *items[index + 1 :])

    def input_hook(
        _module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if threading.get_ident() != owner:
            return None
        if args:
            return with_change(args) or args, kwargs
        values = with_change(list(kwargs.values())) or kwargs.values()
        return args, dict(zip(kwargs, values, strict=True))

    def output_hook(
        _module: nn.Module, _args: object, _kwargs: object, output: Tensor | Sequence[object]
    ) -> object:
        if threading.get_ident() != owner:
            return None
        if isinstance(output, Tensor):
            return change(output)
        return with_change(output)

    if part == "in":
        compat.mark_as_caching(input_hook)
        return module.register_forward_pre_hook(input_hook, prepend=first, with_kwargs=True)
    compat.mark_as_caching(output_hook)
    return module.register_forward_hook(output_hook, prepend=first, with_kwargs=True)


@dataclass
class Survey:
    """What one walk over a model's modules found."""

    hooked: dict[str, nn.Module] = field(default_factory=dict)  # Modules with user hooks, by name.
    compiled: bool = False
    checkpoints: bool = False  # Whether a backward pass would run the blocks again.
    # The attention modules that say they are not causal, cross-attention among them.
    looking_ahead: list[nn.Module] = field(default_factory=list)
    modules: int = 0  # A hash of the modules' identities.


def survey(*roots: nn.Module | None) -> Survey:
    """Walk over every module to find the user's hooks, and refuse active dropout."""
    if any(map(_is_user_hook, _hooks_on(None))):
        raise AltiError(
            "A global hook is registered for all of torch's modules, and its edits cannot be "
            "followed. Remove it, or register it on the module that it is for."
        )
    result = Survey()
    visited = set()
    pending = [(root, "") for root in roots]
    while pending:
        module, path = pending.pop()
        if module is None or id(module) in visited:
            continue
        visited.add(id(module))
        attributes = vars(module)
        if module.training and _has_dropout(module):
            raise AltiError(
                "The model is in train mode and has dropout, so its attribution would be "
                "random. Call model.eval() first."
            )
        if _hooks_on(module) and is_hooked(module):
            result.hooked[attributes.get("name") or path.strip(".") or "the model"] = module
        elif "hook_" in path and is_spliced(path, module):
            result.hooked[path.strip(".")] = module
        result.checkpoints |= module.training and attributes.get("gradient_checkpointing") is True
        if attributes.get("is_causal") is False:
            result.looking_ahead.append(module)
        result.compiled |= compat.is_compiled(module)
        pending += [(child, f"{path}.{name}") for name, child in compat.children(module).items()]
    result.modules = hash(frozenset(visited))
    return result


def is_spliced(path: str, module: nn.Module) -> bool:
    """Tell whether a module, such as an SAE, has been put in a hook point's place."""
    is_point = any(cls.__name__ == "HookPoint" for cls in type(module).__mro__)
    return path.rpartition(".")[2].startswith("hook_") and not is_point


def is_hooked(module: nn.Module) -> bool:
    """Tell whether the user has a hook on this module.

    The libraries keep hooks of their own, which edit nothing and do not count.
    """
    for handle in vars(module).get("fwd_hooks", ()):
        # The bridge mirrors some hook points, such as those of OPT's MLP, by permanent hooks.
        hook_module = _defining_module(getattr(handle, "user_hook", None))
        if not (handle.is_permanent and hook_module.startswith("transformer_lens.model_bridge")):
            return True
    return any(map(_is_user_hook, _hooks_on(module)))


def _is_user_hook(hook: object) -> bool:
    return _defining_module(hook).partition(".")[0] not in _LIBRARIES


def _hooks_on(module: nn.Module | None) -> list[object]:
    """Return a module's forward hooks and pre-hooks. For None, return the global ones."""
    return [*compat.hook_table(module, "in").values(), *compat.hook_table(module, "").values()]


def _defining_module(hook: object) -> str:
    """Return the name of the Python module that defines a hook, also inside a `partial`."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
