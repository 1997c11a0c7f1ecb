"""Results on disk: safetensors, with everything else as JSON in its metadata (docs/formats.md)."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import files
from ..errors import AltiError
from ..text.tokens import Tokens
from .info import Info

FORMAT = 1
_KEY = "alti_lens"


def save(result: Any, path: files.PathLike) -> None:
    tensors: dict[str, Tensor] = {}
    description = {"format": FORMAT, "result": _describe(result, "", tensors)}
    files.write(path, safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def load(path: files.PathLike, kinds: Mapping[str, Any]) -> Any:
    """`kinds` are the classes of results, and of "batch"."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise AltiError(f"There is no file {path}. Give the path that result.save() was given.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise AltiError(f"{path} is safetensors, but result.save() did not write it.")
            description = json.loads(text)
            if description["format"] > FORMAT:
                raise AltiError(
                    f"{path} has format {description['format']}, and this alti-lens reads up to "
                    f"{FORMAT}. Upgrade alti-lens."
                )
            return _rebuild(description["result"], "", file, kinds)
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise AltiError(
            f"{path} is cut short, damaged or not a saved result ({error}). Copy or save it again."
        ) from error


def _describe(result: Any, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if isinstance(result, Sequence) and not isinstance(result, str):
        items = [_describe(item, f"{prefix}{k}.", tensors) for k, item in enumerate(result)]
        return {"kind": "batch", "items": items}
    if (kind := getattr(result, "_KIND", None)) is None:
        raise AltiError(f"The batch holds a {type(result).__name__}. Only results can be saved.")
    stored: dict[str, Any] = {"kind": kind, "info": asdict(result.info), "tokens": {}, "values": {}}
    for field in fields(result):
        name, value = field.name.lstrip("_"), getattr(result, field.name)
        if isinstance(value, Tensor):
            tensors[prefix + name] = value.clone(memory_format=torch.contiguous_format)
        elif isinstance(value, Tokens):
            stored["tokens"][name] = vars(value)
        elif name != "info":
            stored["values"][name] = value
    return stored


def _rebuild(stored: dict[str, Any], prefix: str, file: Any, kinds: Mapping[str, Any]) -> Any:
    cls = kinds[stored["kind"]]
    if "items" in stored:
        return cls(
            _rebuild(item, f"{prefix}{k}.", file, kinds) for k, item in enumerate(stored["items"])
        )
    known = _frozen(stored["values"]) | {"info": Info(**_frozen(stored["info"]))}
    known |= {name: Tokens(**_frozen(columns)) for name, columns in stored["tokens"].items()}
    arguments = {}
    for field in fields(cls):
        name = field.name.lstrip("_")
        # A copy, so that the result does not change with the file.
        arguments[field.name] = (
            known[name] if name in known else file.get_tensor(prefix + name).clone()
        )
    result = cls(**arguments)
    result._check_axes()
    return result


def _frozen(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in dict(values).items()}
