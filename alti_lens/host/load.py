"""Load a model in the state in which its attribution is the papers'."""

import os
from typing import Any

import torch

from .. import compat
from ..compat import version
from ..errors import AltiError, log
from .adapters import adapt
from .loading import checkpoints
from .loading.common import choose_device, loading
from .structure import remembered, wiring
from .structure.families import VISION_FAMILIES, family
from .vision.tower import load_processor

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load(
    name_or_path: Any,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a Hugging Face model by name or folder, ready to be explained.

    It has its own head, eager attention and unprocessed weights, and is in eval mode. A decoder's
    texts get a BOS if the tokenizer adds one, or if that token separates documents, as in GPT-2.

    Args:
        name_or_path: a name on the Hub, one of TransformerLens's short names, or a folder, which
            may hold a PEFT adapter. A model object is checked, and returned as it is.
        device: by default CUDA, else the CPU. Ask for "mps" by name.
        dtype: float32 by default. Half precision moves ALTI, by up to 0.44 on Pythia.
        revision: a branch, tag or commit on the Hub.
        trust_remote_code: let the checkpoint's own code run.

    Returns:
        A `TransformerBridge` where TransformerLens has a sound one, a `HookedTransformer` for a
        decoder on TransformerLens 2, and otherwise the Hugging Face model with a `tokenizer`
        attribute. A model that sees pictures also has a `processor`.

    Raises:
        AltiError: if it cannot be fetched, has no safetensors weights, or cannot be explained.

    >>> al.load("gpt2").cfg.n_layers
    12
    """
    if not isinstance(name_or_path, str | os.PathLike):
        return _checked(name_or_path, device, dtype)
    return by_name(os.fspath(name_or_path), device, dtype, revision, trust_remote_code)


def by_name(
    name: str,
    device: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    for_one_call: bool = False,
) -> Any:
    """Load a model. `for_one_call` leaves out what pays only later, and changes no number.

    That is TransformerLens, whose import takes seconds, and a quicker copy of the weights.
    """
    device = choose_device(device)
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype or torch.float32
    if dtype not in _DTYPES.values():
        raise AltiError(f"dtype={dtype!r} is not one of {', '.join(_DTYPES)}.")
    hub = {"revision": revision, "trust_remote_code": trust_remote_code}

    if "/" not in name and not os.path.exists(name) and not (for_one_call and _is_cached(name)):
        name = _alias(name) or name
    with loading(name):
        model, tokenizer = checkpoints.load_checkpoint(name, dtype, hub)
        model, wrapped = model.to(device), None
        prepends_bos = _has_own_bos(tokenizer)  # Before TransformerLens changes the tokenizer.
        if not for_one_call:
            _align(model)
            wrapped = None if _stays_plain(model) else _wrap(name, model, tokenizer, device, dtype)
        if wrapped is None:
            model.tokenizer = tokenizer
            remembered.about(model).prepends_bos = prepends_bos
        else:
            wrapped.cfg.default_prepend_bos = prepends_bos
        processor = (
            load_processor(name, **hub) if model.config.model_type in VISION_FAMILIES else None
        )
    model = model if wrapped is None else wrapped
    if processor is not None:
        model.processor = processor
    adapt(model.eval())  # An unwired model is refused now, not at its first use.
    return model


def _has_own_bos(tokenizer: Any) -> bool:
    """Tell whether the model's texts began with its BOS in training.

    They did if the tokenizer adds it, or if it also ends a text and so separates documents, as in
    GPT-2. Any other BOS may be a chat's marker, which changes what a plain text means.
    """
    bos = getattr(tokenizer, "bos_token_id", None)
    return bos is not None and bos in (tokenizer.eos_token_id, *tokenizer("a")["input_ids"][:1])


def _is_cached(name: str) -> bool:
    """Tell whether a model of this very name has been fetched, so that it is no short name."""
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, "config.json"), str)


def _align(model: Any) -> None:
    """Copy weights that lie misaligned in their file, which slows a short pass by a quarter."""
    for weight in model.parameters():
        if weight.data_ptr() % 16:
            weight.data = weight.data.clone()


def _checked(model: Any, device: Any, dtype: Any) -> Any:
    host = adapt(model)
    has_dtype = dtype is None or _DTYPES.get(dtype, dtype) == host.weight.dtype
    if not has_dtype or (device is not None and choose_device(device) != host.device):
        raise AltiError("A model that you pass is left as it is. Move it with model.to(...) first.")
    return model


def _alias(name: str) -> str | None:
    """Give the full name for one of TransformerLens's short names, such as gpt2-small."""
    if version("transformer-lens") >= (3, 0):
        from transformer_lens.supported_models import MODEL_ALIASES
    else:
        from transformer_lens.loading_from_pretrained import MODEL_ALIASES
    return next((full for full, short in MODEL_ALIASES.items() if name in short), None)


def _stays_plain(model: Any) -> bool:
    """Tell whether the installed TransformerLens lacks this model, or gets it wrong."""
    config, known, host = model.config, family(model.config.model_type), adapt(model)
    has_logits = host.wiring.head is not None and host.task.has_vocabulary
    if not has_logits or host.model is not model or getattr(model, "is_quantized", False):
        return True
    if known.old_bridge_differs and (3, 0) <= version("transformer-lens") < (4, 0):
        return True
    if not host.family.has_plain_ending and (
        "text_config" in vars(config) or not wiring.is_ordinary(host.wiring)
    ):
        return True
    bridged = any(
        type(model).__name__.endswith(ending) and version("transformer-lens") >= since
        for ending, since in known.bridged_since.items()
    )
    alike = all(getattr(config, a) == getattr(config, b) for a, b in known.bridge_needs_equal)
    if host.kind != "decoder":
        return not (bridged and alike)
    # TransformerLens 2 knows a decoder only by its name on the Hub.
    return version("transformer-lens") < (3, 0) and os.path.isdir(config.name_or_path)


def _wrap(name: str, model: Any, tokenizer: Any, device: torch.device, dtype: Any) -> Any:
    """Wrap a model in TransformerLens, or give None for a family that it does not know."""
    try:
        if version("transformer-lens") >= (3, 9):
            from transformer_lens.model_bridge.sources import build_bridge_from_module

            return build_bridge_from_module(
                model,
                type(model).__name__,
                hf_config=model.config,
                tokenizer=tokenizer,
                device=device,
                model_name=name,
            )
        from transformer_lens import HookedTransformer

        hooked = HookedTransformer.from_pretrained_no_processing(
            name, hf_model=model, tokenizer=tokenizer, device=str(device), dtype=dtype
        )
        compat.record_commit(hooked.cfg, compat.commit_of(model.config))
        hooked.generation_config = model.generation_config  # It names the tokens that end a text.
        return hooked
    except (ValueError, NotImplementedError) as reason:
        log.info("%s stays a Hugging Face model: %r", name, reason)
        return None
