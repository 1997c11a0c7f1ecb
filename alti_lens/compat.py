"""Every private name of torch and transformers that we use, each with a way to do without it.

A new release of either library can break only this file.
"""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .errors import AltiError

_ATTENTION = "_attn_implementation_internal"
_HOOK_TABLES = {"in": "_forward_pre_hooks", "": "_forward_hooks"}


@functools.cache
def version(package: str) -> tuple[int, int]:
    """Give the major and minor version of an installed package."""
    major, minor = re.findall(r"\d+", importlib.metadata.version(package))[:2]
    return int(major), int(minor)


# Modules


def children(module: nn.Module) -> Mapping[str, Any]:
    """Give a module's children by name, without the forwarding that wrappers add to `getattr`."""
    found = vars(module).get("_modules")
    return dict(module.named_children()) if found is None else found


def uncompiled(module: Any) -> Any:
    """Give the module inside `torch.compile`'s wrapper, or else the module itself."""
    return children(module).get("_orig_mod", module) if isinstance(module, nn.Module) else module


def is_compiled(module: nn.Module) -> bool:
    """Tell whether a module, or its forward pass, was compiled in place."""
    state = vars(module)
    in_place = state.get("_compiled_call_impl") is not None
    return in_place or hasattr(state.get("forward"), "_torchdynamo_orig_callable")


def hook_table(module: nn.Module | None, part: str) -> dict[int, Callable[..., Any]]:
    """Give the hooks on a module's input ("in") or output (""). For None, give the global ones."""
    name = _HOOK_TABLES[part]
    table = (
        getattr(nn.modules.module, f"_global{name}", None)
        if module is None
        else vars(module).get(name)
    )
    if table is None:  # There is no safe way round this one: hooks that we miss change the run.
        raise AltiError(
            f"Torch {torch.__version__} keeps its hooks in a place that alti-lens does not know. "
            "Upgrade alti-lens, or install an older torch."
        )
    return table


def mark_as_caching(hook: Callable[..., Any]) -> None:
    """Spare a bridge its defensive copy of each pattern that this hook sees."""
    vars(hook)["_is_caching_hook"] = True


# Tensors


def base_of(view: Tensor) -> Tensor | None:
    """Give the tensor that this one is a view of, if it is one."""
    return getattr(view, "_base", None)


def without_subclass_dispatch() -> AbstractContextManager[Any]:
    """Make a context in which a subclass of Tensor acts as a plain one."""
    older = getattr(torch._C, "DisableTorchFunction", None)
    return getattr(torch._C, "DisableTorchFunctionSubclass", older)()  # type: ignore[misc]


def cpu_attention_with_totals() -> Callable[..., tuple[Tensor, Tensor]] | None:
    """Give the fused attention that also returns each row's logsumexp, if torch has it."""
    return getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


@functools.cache
def onednn_linear() -> Callable[..., Tensor] | None:
    """Give oneDNN's matrix product, if this torch has it."""
    has_onednn = torch.backends.mkldnn.is_available()
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None) if has_onednn else None


def torch_library_path() -> str | None:
    """Give the file of torch's compiled core, which links to its OpenMP."""
    return getattr(torch._C, "__file__", None)


def watching_operators(report: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Make a context that reports the arguments of each of torch's lowest operators."""
    from torch.utils._python_dispatch import TorchDispatchMode  # Documented, despite its name.

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            report((args, kwargs))
            return func(*args, **kwargs or {})

    return Watcher()


# transformers


def attention_implementation(config: Any) -> str:
    """Name the attention that a config asks for, such as "eager" or "sdpa"."""
    return getattr(_text_config(config), "_attn_implementation", None) or "eager"


@contextmanager
def attention_set_to(config: Any, name: str) -> Iterator[None]:
    """Switch a model's attention for a while. The public setter would also log and validate."""
    settings = vars(_text_config(config))
    key = _ATTENTION if _ATTENTION in settings else "_attn_implementation"
    before, settings[key] = settings.get(key), name
    try:
        yield
    finally:
        settings[key] = before


def supports_sdpa(model: Any) -> bool:
    """Tell whether a model can use torch's fused attention."""
    return bool(getattr(model, "_supports_sdpa", False))


def commit_of(config: Any) -> str | None:
    """Give the commit on the Hub that a config was loaded from, where that is known."""
    return getattr(config, "_commit_hash", None)


def record_commit(config: Any, commit: str | None) -> None:
    """Keep the commit on the config, as transformers 4 did."""
    config._commit_hash = commit


def _text_config(config: Any) -> Any:
    return vars(config).get("text_config") or config
