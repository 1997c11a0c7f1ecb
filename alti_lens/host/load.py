"""`al.load`: load a model with the settings under which the papers define their attributions."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import compat
from ..compat import version
from ..errors import AltiError, log, option
from .adapters import adapt
from .loading import checkpoints
from .loading.common import choose_device, loading
from .structure import remembered, wiring
from .structure.families import VISION_FAMILIES, family
from .vision.tower import load_processor

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def load(
    name_or_path: str | os.PathLike[str] | nn.Module | Pipeline,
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
        attribute. A model that takes images also has a `processor`.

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
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    for_one_call: bool = False,
) -> Any:
    """Load a model by name or folder, as `load` does.

    `for_one_call` skips two steps that pay off only over many calls: wrapping the model in
    TransformerLens, whose import takes seconds, and aligning the weights. No number changes.
    """
    device = choose_device(device)
    dtype = _choose_dtype(dtype)
    hub: checkpoints.HubOptions = {"revision": revision, "trust_remote_code": trust_remote_code}

    may_be_alias = "/" not in name and not os.path.exists(name)
    if may_be_alias and not (for_one_call and _is_cached(name)):
        name = _full_name(name) or name
    wrapped = processor = None
    with loading(name):
        model, tokenizer = checkpoints.load_checkpoint(name, dtype, hub)
        model = model.to(device)
        prepends_bos = _has_own_bos(tokenizer)  # Ask before TransformerLens changes the tokenizer.
        if not for_one_call:
            _align(model)
            if not _stays_plain(model):
                wrapped = _wrap(name, model, tokenizer, device, dtype)
        if wrapped is None:
            model.tokenizer = tokenizer
            remembered.about(model).prepends_bos = prepends_bos
        else:
            wrapped.cfg.default_prepend_bos = prepends_bos
        if model.config.model_type in VISION_FAMILIES:
            processor = load_processor(name, **hub)
    if wrapped is not None:
        model = wrapped
    if processor is not None:
        model.processor = processor
    adapt(model.eval())  # Refuse a model that cannot be explained now, not at its first use.
    return model


def _choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    """Return the dtype that a name or a dtype stands for. None means float32."""
    if dtype is None:
        return torch.float32
    if isinstance(dtype, str) and dtype in _DTYPES:
        return _DTYPES[dtype]
    if isinstance(dtype, torch.dtype) and dtype in _DTYPES.values():
        return dtype
    raise AltiError(f"{option('dtype', dtype)} is not one of {', '.join(_DTYPES)}.")


def _has_own_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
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


def _align(model: nn.Module) -> None:
    """Copy weights that lie misaligned in their file, which slows a short pass by a quarter."""
    for weight in model.parameters():
        if weight.data_ptr() % 16:
            weight.data = weight.data.clone()


def _checked(model: nn.Module, device: str | torch.device | None, dtype: Any) -> nn.Module:
    """Return a model object unchanged, if it can be explained and has this device and dtype."""
    host = adapt(model)
    has_dtype = dtype is None or _DTYPES.get(dtype, dtype) == host.weight.dtype
    if not has_dtype or (device is not None and choose_device(device) != host.device):
        raise AltiError("A model that you pass is left as it is. Move it with model.to(...) first.")
    return model


def _full_name(name: str) -> str | None:
    """Return the full name for one of TransformerLens's short names, such as gpt2-small."""
    if version("transformer-lens") >= (3, 0):
        from transformer_lens.supported_models import MODEL_ALIASES
    else:
        from transformer_lens.loading_from_pretrained import MODEL_ALIASES
    return next((full for full, short in MODEL_ALIASES.items() if name in short), None)


def _stays_plain(model: PreTrainedModel) -> bool:
    """Tell whether the installed TransformerLens lacks this model, or gets it wrong."""
    config = model.config
    entry = family(config.model_type)
    host = adapt(model)
    has_logits = host.wiring.head is not None and host.task.has_vocabulary
    if not has_logits or host.model is not model or getattr(model, "is_quantized", False):
        return True
    if entry.old_bridge_differs and (3, 0) <= version("transformer-lens") < (4, 0):
        return True
    if not host.family.has_plain_ending and (
        "text_config" in vars(config) or not wiring.is_ordinary(host.wiring)
    ):
        return True
    has_bridge = any(
        type(model).__name__.endswith(ending) and version("transformer-lens") >= since
        for ending, since in entry.bridged_since.items()
    )
    stacks_match = all(
        getattr(config, a) == getattr(config, b) for a, b in entry.bridge_needs_equal
    )
    if host.kind != "decoder":
        return not (has_bridge and stacks_match)
    # TransformerLens 2 knows a decoder only by its name on the Hub.
    return version("transformer-lens") < (3, 0) and os.path.isdir(config.name_or_path)


def _wrap(
    name: str,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    device: torch.device,
    dtype: torch.dtype,
) -> TransformerBridge | HookedTransformer | None:
    """Wrap a model in TransformerLens, or return None for a family that it does not know."""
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
