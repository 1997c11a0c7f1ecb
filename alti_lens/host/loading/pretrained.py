"""Load any Hugging Face model for work that needs no attribution: features, training, cloze."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ...errors import AltiError
from .common import choose_device, loading, pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load(
    name: str, *, head: bool, device: str | torch.device | None = None, revision: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, bool]:
    """Return a float32 model, its tokenizer, and whether it is a masked language model.

    With `head`, the model includes its language-modelling head.
    """
    import transformers

    device = choose_device(device)
    kind, tokenizer = describe(name, revision)
    masked = kind != "causal"
    if not head:
        class_name = "AutoModel"
    elif masked:
        class_name = "AutoModelForMaskedLM"
    else:
        class_name = "AutoModelForCausalLM"
    with loading(name):
        model = pretrained(getattr(transformers, class_name), name, revision=revision)
    if model.config.is_encoder_decoder:
        raise AltiError(f"{name} is an encoder-decoder. Use an encoder or a decoder.")
    return model.float().eval().to(device), tokenizer, masked


def describe(name: str, revision: str | None) -> tuple[str, PreTrainedTokenizerBase]:
    """Return a model's kind ("causal" or "masked") and its tokenizer."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    with loading(name):
        family = AutoConfig.from_pretrained(name, revision=revision).model_type
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    # Some causal models, such as Gemma, have a mask token too.
    if family not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or tokenizer.mask_token_id is None:
        return "causal", tokenizer
    return "masked", tokenizer
