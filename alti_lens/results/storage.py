"""Save and load results. A file is safetensors, with all but the tensors as JSON in its metadata.

docs/formats.md describes the format.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import files
from ..equations.rollout import Rollout
from ..errors import AltiError
from ..text.boxes import Box, Image
from ..text.tokens import Tokens
from .edits import ByHook
from .info import Info

FORMAT = 4
_KEY = "alti_lens"
# A safetensors header holds at most 100 MB. Past these, names and text move into tensors.
_MOST_TENSORS, _MOST_TEXT = 10_000, 10_000_000


def save(result: object, path: files.PathLike) -> None:
    tensors: dict[str, Tensor] = {}
    description: dict[str, object] = {"result": _describe(result, "", tensors)}
    if len(tensors) > _MOST_TENSORS or len(json.dumps(description)) > _MOST_TEXT:
        description["shapes"] = {name: list(tensor.shape) for name, tensor in tensors.items()}
        tensors = {
            "numbers": torch.cat([tensor.flatten() for tensor in tensors.values()]),
            "text": torch.frombuffer(
                bytearray(json.dumps(description).encode()), dtype=torch.uint8
            ),
        }
        description = {"packed": True}
    files.write(
        path, safetensors.torch.save(tensors, {_KEY: json.dumps({"format": FORMAT, **description})})
    )


def load(path: files.PathLike, kinds: Mapping[str, type]) -> Any:
    """Open a saved result. `kinds` maps each stored kind, and "batch", to its class."""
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
            get_tensor = file.get_tensor
            if description.get("packed"):
                description = json.loads(get_tensor("text").numpy().tobytes())
                get_tensor = _unpacked(get_tensor("numbers"), description["shapes"]).__getitem__
            return _rebuild(description["result"], "", get_tensor, kinds)
    except (
        safetensors.SafetensorError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
    ) as error:
        raise AltiError(
            f"{path} is cut short, damaged or not a saved result ({error}). Copy or save it again."
        ) from error


def _describe(result: Any, prefix: str, tensors: dict[str, Tensor]) -> dict[str, object]:
    """Return the JSON description of a result, and add its tensors to `tensors` under `prefix`."""
    if isinstance(result, Sequence) and not isinstance(result, str):
        items = [_describe(item, f"{prefix}{k}.", tensors) for k, item in enumerate(result)]
        return {"kind": "batch", "items": items}
    kind = getattr(result, "_KIND", None)
    if kind is None:
        raise AltiError(f"The batch holds a {type(result).__name__}. Only results can be saved.")
    stored = {"kind": kind, "info": asdict(result.info), "tokens": {}, "values": {}}
    for field in fields(result):
        name, value = field.name.lstrip("_"), getattr(result, field.name)
        if isinstance(value, Tensor):
            tensors[prefix + name] = value.clone(memory_format=torch.contiguous_format)
            if field.default is not MISSING:  # Format 1 lacks these.
                stored.setdefault("optional", []).append(name)
        elif isinstance(value, Tokens):
            stored["tokens"][name] = vars(value) | {"images": [*map(asdict, value.images)]}
        elif name == "edits":
            stored["edits"] = list(value)
            for k, contribution in enumerate(value.values()):
                tensors[f"{prefix}edits.{k}"] = contribution.clone()
        elif name != "info":
            stored["values"][name] = value
    return stored


def _rebuild(
    stored: dict[str, Any],
    prefix: str,
    get_tensor: Callable[[str], Tensor],
    kinds: Mapping[str, type],
) -> Any:
    """Rebuild a result or a batch from what `_describe` returned."""
    cls = kinds[stored["kind"]]
    if "items" in stored:
        return cls(
            _rebuild(item, f"{prefix}{k}.", get_tensor, kinds)
            for k, item in enumerate(stored["items"])
        )
    known = _frozen(stored["values"])
    known |= {name: _tokens(**_frozen(columns)) for name, columns in stored["tokens"].items()}
    known["info"] = _info(stored["info"], known["tokens"])
    if "rollout" not in stored["info"] and known.get("ablate") == "mean":
        known["ablate"] = "pooled-mean"  # Before format 4, this was the only mean.
    edits = enumerate(stored.get("edits", ()))
    known["edits"] = ByHook({name: get_tensor(f"{prefix}edits.{k}").clone() for k, name in edits})
    arguments = {}
    for field in fields(cls):
        name = field.name.lstrip("_")
        if name in known:
            arguments[field.name] = known[name]
        elif field.default is MISSING or name in stored.get("optional", ()):
            # A copy, so that the result does not change with the file.
            arguments[field.name] = get_tensor(prefix + name).clone()
    result = cls(**arguments)
    result._check_axes()
    return result


def _info(stored: dict[str, Any], tokens: Tokens) -> Info:
    """Rebuild a result's settings. Before format 4, they had no rollout and no BOS token."""
    settings = _frozen(stored)
    settings.setdefault("bos_token", tokens.strings[0] if stored["bos"] else None)
    settings["rollout"] = Rollout(**stored.get("rollout", {}))
    return Info(**settings)


def _frozen(values: dict[str, Any]) -> dict[str, Any]:
    """Turn JSON's lists back into the tuples that results hold."""
    return {k: tuple(v) if isinstance(v, list) else v for k, v in dict(values).items()}


def _unpacked(numbers: Tensor, shapes: dict[str, list[int]]) -> dict[str, Tensor]:
    """Split a packed file's one flat tensor into its named tensors."""
    parts = numbers.split([math.prod(shape) for shape in shapes.values()])
    return {
        name: tensor.view(shape)
        for (name, shape), tensor in zip(shapes.items(), parts, strict=True)
    }


def _tokens(**columns: Any) -> Tokens:
    """Rebuild tokens from their stored columns, and fill in those that old formats lack."""
    if "named" not in columns:
        # Format 1 does not mark named spans. But a merged word is its own text, and a name is
        # not, unless no space came before it. A result has only the one kind or the other.
        rows = list(zip(columns["ids"], columns["strings"], columns["pieces"], strict=True))
        has_names = any(
            id < 0 and piece == f" {string}" and "|" not in string for id, string, piece in rows
        )
        columns["named"] = tuple(has_names and id < 0 for id, *_ in rows)
    columns["boxes"] = tuple(box and Box(*box) for box in columns.get("boxes", ()))
    columns["images"] = tuple(Image(**image) for image in columns.get("images", ()))
    return Tokens(**columns)
