"""Any Hugging Face model as it is, for work that needs no wiring: features, training, cloze."""

from typing import Any

from ...errors import AltiError
from .common import choose_device, loading, pretrained


def load(
    name: str, *, head: bool, device: Any = None, revision: str | None = None
) -> tuple[Any, Any, bool]:
    """Load a model, with its language head if asked, its tokenizer, and whether it fills masks."""
    import transformers

    device = choose_device(device)
    kind, tokenizer = describe(name, revision)
    masked = kind != "causal"
    language_model = "AutoModelForMaskedLM" if masked else "AutoModelForCausalLM"
    with loading(name):
        model = pretrained(
            getattr(transformers, language_model if head else "AutoModel"), name, revision=revision
        )
    if model.config.is_encoder_decoder:
        raise AltiError(f"{name} is an encoder-decoder. Use an encoder or a decoder.")
    return model.float().eval().to(device), tokenizer, masked


def describe(name: str, revision: str | None) -> tuple[str, Any]:
    """Give a model's kind ("causal" or "masked") and its tokenizer."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    with loading(name):
        family = AutoConfig.from_pretrained(name, revision=revision).model_type
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    # Some causal models, such as Gemma, have a mask token too.
    if family not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or tokenizer.mask_token_id is None:
        return "causal", tokenizer
    return "masked", tokenizer
