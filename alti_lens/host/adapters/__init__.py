"""One interface, `Host`, to every kind of model object that a user may pass.

`adapt` unwraps pipelines, PEFT wrappers and embedders, and picks the adapter for the model inside.
No code outside this folder needs to know which kind the model is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import compat
from ...errors import AltiError
from ..loading import embedder
from .base import Host
from .bridge import Bridge
from .hooked import Hooked
from .hugging_face import HuggingFace

if TYPE_CHECKING:
    from peft import PeftModel
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import Pipeline

# Classes are matched by name, since TransformerLens 4 raises when HookedTransformer is imported.
_ADAPTERS: dict[str, Callable[..., Host]] = {
    "TransformerBridge": Bridge,
    **dict.fromkeys(("HookedTransformer", "HookedEncoder", "HookedEncoderDecoder"), Hooked),
    "PreTrainedModel": HuggingFace,
}
# Pipelines that only tokenise a text, a pair or a chat.
_PLAIN_PIPELINES = {
    *("TextGeneration", "Text2TextGeneration", "ImageTextToText", "AnyToAny", "FillMask"),
    *("TextClassification", "TokenClassification", "ZeroShotClassification"),
    *("QuestionAnswering", "FeatureExtraction"),
}
_CHANGE_THE_INPUT = ("prefix", "tools", "documents", "tokenizer_encode_kwargs")


def adapt(model: object, tokenizer: object = None) -> Host:
    """Return a `Host` for a model, or for the model inside a pipeline, wrapper or embedder."""
    host = _unwrapped(compat.uncompiled(model))
    if tokenizer is not None:
        host.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        if hasattr(tokenizer, "image_processor"):
            host.processor = tokenizer
        if not hasattr(host.tokenizer, "convert_ids_to_tokens"):
            raise AltiError(
                f"tokenizer= is a {type(tokenizer).__name__}. Give one from "
                "transformers.AutoTokenizer.from_pretrained(name)."
            )
    return host


def _unwrapped(model: Any) -> Host:
    """Return the adapter that fits the object's class, or refuse the object."""
    class_names = [cls.__name__ for cls in type(model).__mro__]
    if "PeftModel" in class_names:
        return _inside_peft(model)
    if "Pipeline" in class_names:
        _check_pipeline(model)
        host = _inside_holder(model)
        host.needs_pairs = "ZeroShotClassificationPipeline" in class_names
        return host
    if "CrossEncoder" in class_names:
        return _inside_holder(model)
    if "SentenceTransformer" in class_names:
        return _inside_embedder(model)
    for class_name in class_names:
        if class_name in _ADAPTERS:
            return _ADAPTERS[class_name](model)
    remedy = f"al.load({model!r})" if isinstance(model, str) else "al.load(name)"
    raise AltiError(
        f"The first argument must be a TransformerLens model or a Hugging Face one, not a "
        f"{type(model).__name__}. Get one with {remedy}."
    )


def _inside_holder(holder: Pipeline | CrossEncoder) -> Host:
    """Adapt the model of a pipeline or cross-encoder, with its processor or tokenizer."""
    processor = getattr(holder, "processor", None)
    if hasattr(processor, "image_processor"):
        return adapt(holder.model, processor)
    return adapt(holder.model, holder.tokenizer)


def _check_pipeline(pipeline: Pipeline) -> None:
    """Refuse a pipeline that would run its model on another input than the one given."""
    remedy = "Pass its .model, with tokenizer=, and the whole input that the model is to read."
    owner = next(cls for cls in type(pipeline).__mro__ if "preprocess" in vars(cls))
    if owner.__name__.removesuffix("Pipeline") not in _PLAIN_PIPELINES:
        raise AltiError(f"{owner.__name__} builds its model's input in a way of its own. {remedy}")
    settings = {"prefix": getattr(pipeline, "prefix", None), **compat.pipeline_settings(pipeline)}
    for name in _CHANGE_THE_INPUT:
        if settings.get(name):
            raise AltiError(f"This pipeline adds {name}={settings[name]!r} to its input. {remedy}")


def _inside_embedder(model: SentenceTransformer) -> Host:
    recipe = embedder.EmbeddingRecipe(model)
    host = HuggingFace(model[0].auto_model, recipe=recipe)
    host.tokenizer = model.tokenizer
    return host


def _inside_peft(model: PeftModel) -> Host:
    """Adapt the model inside a PEFT wrapper.

    Adapters such as LoRA live in the model's own layers. Others need PEFT's forward pass.
    """
    config = model.active_peft_config
    is_routed = getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA"
    if config.is_prompt_learning or is_routed:
        raise AltiError(
            f"This {type(config).__name__} adds tokens to the input, or depends on it, so its "
            "parts belong to no token. Adapters that only change weights, such as LoRA, work."
        )
    host = adapt(model.get_base_model())
    host.tokenizer = getattr(model, "tokenizer", None) or host.tokenizer
    host.processor = getattr(model, "processor", None) or host.processor
    return host


def load_if_lazy(model: Any) -> Any:
    """Return `model`, or call it if it is a function that loads the model.

    Such a function lets a caller check its data before it pays for the loading.
    """
    is_model = hasattr(model, "forward") or hasattr(model, "model")
    if callable(model) and not is_model:
        return model()
    return model
