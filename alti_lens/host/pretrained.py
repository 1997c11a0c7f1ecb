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
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
            family = transformers.AutoConfig.from_pretrained(name, revision=revision).model_type
            masked = _fills_masks(family, tokenizer)
            kind = (
                ("AutoModelForMaskedLM" if masked else "AutoModelForCausalLM")
                if head
                else "AutoModel"
            )
            model, report = getattr(transformers, kind).from_pretrained(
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
    import transformers

    try:
        with quiet():
            family = transformers.AutoConfig.from_pretrained(name, revision=revision).model_type
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    except Exception as error:
        raise unloadable(name, error) from error
    if not _fills_masks(family, tokenizer):
        return "causal"
    return "masked" if family in wiring.PLAIN_HEADS else "unwired"


def _fills_masks(family: str, tokenizer: Any) -> bool:
    """Some causal models, such as Gemma, have a mask token too."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and tokenizer.mask_token_id is not None
