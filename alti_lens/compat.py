"""Every private name of torch, transformers and TransformerLens that alti-lens uses.

Most have a fallback. When a new release drops a private name, only this file has to change.
"""

import functools
import importlib.metadata
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .errors import AltiError

_T = TypeVar("_T")
_ATTENTION = "_attn_implementation_internal"
_HOOK_TABLES = {"in": "_forward_pre_hooks", "": "_forward_hooks"}


@functools.cache
def version(package: str) -> tuple[int, int]:
    """Return the major and minor version of an installed package."""
    major, minor = re.findall(r"\d+", importlib.metadata.version(package))[:2]
    return int(major), int(minor)


# Modules


def children(module: nn.Module) -> Mapping[str, Any]:
    """Return a module's children by name, without the forwarding that wrappers add to `getattr`."""
    table = vars(module).get("_modules")
    if table is None:
        return dict(module.named_children())
    return table


def uncompiled(module: _T) -> _T | nn.Module:
    """Return the module inside `torch.compile`'s wrapper, or else the argument itself."""
    if isinstance(module, nn.Module):
        return children(module).get("_orig_mod", module)
    return module


def is_compiled(module: nn.Module) -> bool:
    """Tell whether a module, or its forward pass, was compiled in place."""
    state = vars(module)
    in_place = state.get("_compiled_call_impl") is not None
    return in_place or hasattr(state.get("forward"), "_torchdynamo_orig_callable")


def hook_table(module: nn.Module | None, part: str) -> dict[int, Callable[..., object]]:
    """Return the hooks on a module's input ("in") or output (""). None means the global hooks."""
    name = _HOOK_TABLES[part]
    if module is None:
        table = getattr(nn.modules.module, f"_global{name}", None)
    else:
        table = vars(module).get(name)
    if table is None:  # This has no safe fallback: a hook that we miss would change the run.
        raise AltiError(
            f"Torch {torch.__version__} keeps its hooks in a place that alti-lens does not know. "
            "Upgrade alti-lens, or install an older torch."
        )
    return table


# Tensors


def base_of(view: Tensor) -> Tensor | None:
    """Return the tensor that `view` is a view of, or None if it is no view."""
    return getattr(view, "_base", None)


def without_subclass_dispatch() -> AbstractContextManager[object]:
    """Return a context in which a subclass of Tensor acts as a plain Tensor."""
    older = getattr(torch._C, "DisableTorchFunction", None)
    return getattr(torch._C, "DisableTorchFunctionSubclass", older)()  # type: ignore[misc]


def cpu_attention_with_totals() -> Callable[..., tuple[Tensor, Tensor]] | None:
    """Return the fused attention that also outputs each row's logsumexp, if torch has it."""
    return getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


@functools.cache
def onednn_linear() -> Callable[..., Tensor] | None:
    """Return oneDNN's matrix product, if this build of torch has it."""
    if not torch.backends.mkldnn.is_available():
        return None
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def torch_library_path() -> str | None:
    """Return the path of torch's compiled core, which links to torch's OpenMP."""
    return getattr(torch._C, "__file__", None)


def watching_operators(report: Callable[[object], None]) -> AbstractContextManager[object]:
    """Return a context that calls `report((args, kwargs))` before each low-level torch operator."""
    from torch.utils._python_dispatch import TorchDispatchMode  # Documented, despite its name.

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self,
            func: Callable[..., object],
            _: object,
            args: tuple[object, ...] = (),
            kwargs: Mapping[str, object] | None = None,
        ) -> object:
            report((args, kwargs))
            return func(*args, **kwargs or {})

    return Watcher()


# transformers


def attention_implementation(config: object) -> str:
    """Return the attention that a config asks for, such as "eager" or "sdpa"."""
    return getattr(_text_config(config), "_attn_implementation", None) or "eager"


@contextmanager
def attention_set_to(config: object, name: str) -> Iterator[None]:
    """Switch a model's attention for a while. The public setter would also log and validate."""
    settings = vars(_text_config(config))
    key = _ATTENTION if _ATTENTION in settings else "_attn_implementation"
    before = settings.get(key)
    settings[key] = name
    try:
        yield
    finally:
        settings[key] = before


def supports_sdpa(model: object) -> bool:
    """Tell whether a model can use torch's fused attention."""
    return bool(getattr(model, "_supports_sdpa", False))


def commit_of(config: object) -> str | None:
    """Return the commit on the Hub that a config was loaded from, if it is known."""
    return getattr(config, "_commit_hash", None)


def record_commit(config: Any, commit: str | None) -> None:
    """Keep the commit on the config, as transformers 4 did."""
    config._commit_hash = commit


def missing_file_allowed() -> dict[str, bool]:
    """Return the keyword that makes `cached_file` return None for a file that does not exist."""
    return {"_raise_exceptions_for_missing_entries": False}


def pipeline_settings(pipeline: object) -> dict[str, object]:
    """Return the options with which a pipeline prepares its input."""
    return vars(pipeline)["_preprocess_params"]


def _text_config(config: object) -> object:
    return vars(config).get("text_config") or config


# TransformerLens


def mark_as_caching(hook: Callable[..., object]) -> None:
    """Mark a hook as read-only, so that a bridge does not copy each pattern that the hook sees."""
    vars(hook)["_is_caching_hook"] = True


def has_processed_weights(model: object, *, default: bool) -> bool:
    """Tell whether a bridge has processed its weights. Return `default` if it keeps no record."""
    return bool(getattr(model, "_weights_processed", default))


def original_component(module: nn.Module) -> nn.Module:
    """Return the Hugging Face module inside a bridge's wrapper, or else the module itself."""
    return children(module).get("_original_component", module)


def unrepeated(parameter_name: str) -> str:
    """Return the name under which grouped-query attention keeps a parameter, such as `W_K`.

    The public name shows a copy in which each group's weights are repeated for every head.
    """
    return f"_{parameter_name}"
