"""Read the calls that a torch function mode is handed: which operator, and on which tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "pow", "matmul")}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "rtruediv": "rdiv", "multiply": "mul"}


class Operator(NamedTuple):
    """`name` is the same for a function, its method, its symbol and its form in place."""

    name: str
    in_place: bool  # Whether it writes to its first argument.


def parse(func: Any) -> Operator:
    """Name the operator that `func` is. A property, such as `shape`, goes by its own name."""
    spelling = getattr(func, "__name__", "")
    if spelling == "__get__":
        return Operator(getattr(func.__self__, "__name__", ""), False)
    if spelling in _AUGMENTED:
        name, in_place = spelling[3:-2], True
    else:
        name = spelling.strip("_")
        in_place = name == "setitem" or (spelling.endswith("_") and not spelling.endswith("__"))
    return Operator(_SYNONYMS.get(name, name), in_place)


def sdpa_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give the arguments of a call to `scaled_dot_product_attention`, all by name."""
    return dict(zip(SDPA_ARGUMENTS, args, strict=False)) | dict(kwargs)


def sdpa_scores(products: Tensor, query: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Scale and mask the products of queries and keys, as that function would with `options`."""
    scores, mask = (
        products * (options.get("scale") or query.shape[-1] ** -0.5),
        options.get("attn_mask"),
    )
    if options.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    return scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)


def leaves(value: Any) -> list[Any]:
    """List all that nested lists, tuples and dicts hold."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested lists, tuples and dicts, with `function` applied to all that they hold."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)
