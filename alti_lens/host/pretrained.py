"""Any Hugging Face model as it is, for work that needs no wiring: features, training, cloze."""

from typing import Any

from ..errors import AltiError
from . import wiring
from .load import choose_device, quiet, unloadable


def load(
    name: str, *, head: bool, device: Any = None, revision: str | None = None
) -> tuple[Any, Any, bool]:
    """The model, with its language head if asked; its tokenizer; and whether it fills masks."""
    import transformers

    device = choose_device(device)
    _, tokenizer, masked = _describe(name, revision)
    language_model = "AutoModelForMaskedLM" if masked else "AutoModelForCausalLM"
    try:
        with quiet():
            cls = getattr(transformers, language_model if head else "AutoModel")
            model, report = cls.from_pretrained(
                name, revision=revision, use_safetensors=True, output_loading_info=True
            )
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise unloadable(name, error) from error
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise AltiError(
            f"{name} has no weights for {missing[0]}, which would be random. Use a language model."
        )
    if model.config.is_encoder_decoder:
        raise AltiError(f"{name} is an encoder-decoder. Use an encoder or a decoder.")
    return model.float().eval().to(device), tokenizer, masked


def kind(name: str, revision: str | None) -> str:
    """Without loading its weights: "causal", "masked", or "unwired" for another masked family."""
    family, _, masked = _describe(name, revision)
    if not masked:
        return "causal"
    return "masked" if family in wiring.PLAIN_HEADS else "unwired"


def _describe(name: str, revision: str | None) -> tuple[str, Any, bool]:
    """The model's family, its tokenizer, and whether it fills masks."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    try:
        with quiet():
            family = AutoConfig.from_pretrained(name, revision=revision).model_type
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    except Exception as error:
        raise unloadable(name, error) from error
    # Some causal models, such as Gemma, have a mask token too.
    masked = family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and tokenizer.mask_token_id is not None
    return family, tokenizer, masked
