"""Parse the calls that a `TorchFunctionMode` receives: which operator, on which tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A call of any torch function, as `__torch_function__` receives it.
TorchFunction = Callable[..., Any]
Args = Sequence[Any]
Kwargs = dict[str, Any]

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "matmul")}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "rtruediv": "rdiv", "multiply": "mul"}


class Operator(NamedTuple):
    """A torch operator. Its function, method, symbol and in-place variant share one `name`."""

    name: str
    in_place: bool  # Whether it writes to its first argument.


@functools.lru_cache(1024)
def parse(func: object) -> Operator:
    """Return the operator that `func` is. A property, such as `shape`, keeps its own name."""
    spelling = getattr(func, "__name__", "")
    if spelling == "__get__":
        descriptor = getattr(func, "__self__", None)
        return Operator(getattr(descriptor, "__name__", ""), False)
    if spelling in _AUGMENTED:
        name, in_place = spelling[3:-2], True
    else:
        name = spelling.strip("_")
        in_place = name == "setitem" or (spelling.endswith("_") and not spelling.endswith("__"))
    return Operator(_SYNONYMS.get(name, name), in_place)


def sdpa_arguments(args: Args, kwargs: Kwargs) -> Kwargs:
    """Return the arguments of a call to `scaled_dot_product_attention`, all by name."""
    return dict(zip(SDPA_ARGUMENTS, args, strict=False)) | dict(kwargs)


def sdpa_scores(products: Tensor, query: Tensor, options: Kwargs) -> Tensor:
    """Scale and mask query-key products as `scaled_dot_product_attention` would."""
    scale = options.get("scale") or query.shape[-1] ** -0.5
    scores = products * scale
    mask = options.get("attn_mask")
    if options.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    if mask.is_floating_point():
        return scores + mask
    return scores.masked_fill(~mask, -torch.inf)


def leaves(value: object) -> list[Any]:
    """Return the items of nested lists, tuples and dicts as one flat list."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_leaves(function: Callable[..., object], value: Any) -> Any:
    """Return a copy of nested lists, tuples and dicts, with `function` applied to each item."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)
