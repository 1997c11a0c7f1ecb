"""A Hugging Face checkpoint or PEFT folder as a model of its own class, or the reason why not."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors

from ... import compat
from ...compat import version
from ...errors import AltiError
from ...text.vocabulary import is_usable
from ..structure.families import VISION_FAMILIES
from . import embedder
from .common import not_text, pretrained

_PRETRAINED = ("PreTraining", "CausalLM", "MaskedLM")


def load_checkpoint(name: str, dtype: Any, hub: dict[str, Any]) -> tuple[Any, Any]:
    """Load a model and its tokenizer."""
    import transformers

    precision = {"dtype" if version("transformers") >= (4, 56) else "torch_dtype": dtype}
    options, names = {"attn_implementation": "eager", **precision}, [name]
    if path := _file(name, "adapter_config.json", hub):
        adapter = json.loads(Path(path).read_text("utf-8"))
        names.append(adapter["base_model_name_or_path"])
        model = _adapted(name, adapter, options, hub)
    else:
        model = _model(name, options, hub)
        if not os.path.isdir(name):  # transformers 5 no longer records the commit.
            compat.record_commit(model.config, Path(_file(name, "config.json", hub)).parent.name)
    embedder.recipe_of(model, hub["revision"])
    for source in names:
        try:
            own = hub if source == name else hub | {"revision": None}
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **own)
        except Exception:
            if source == names[-1] and not os.path.isdir(source):
                raise
            continue  # A folder may hold weights alone. Ids still work.
        if is_usable(tokenizer):
            return model.eval(), tokenizer
    return model.eval(), None


def _file(name: str, file: str, hub: dict[str, Any]) -> Any:
    from transformers.utils import cached_file

    if os.path.isdir(name):
        return (path := Path(name, file)).is_file() and path
    return cached_file(name, file, revision=hub["revision"], **compat.missing_file_allowed())


def _model(name: str, options: dict[str, Any], hub: dict[str, Any]) -> Any:
    import transformers

    stored = (
        json.loads(Path(path).read_text("utf-8"))
        if (path := _file(name, "config.json", hub))
        else {}
    )
    family = stored.get("model_type")
    if (
        stored
        and family not in transformers.CONFIG_MAPPING
        and not (hub["trust_remote_code"] and "auto_map" in stored)
    ):
        remedy = "Upgrade transformers"
        if "auto_map" in stored:
            remedy += ", or pass trust_remote_code=True to run its own code"
        raise AltiError(
            f"{name} is of the family {family!r}, which transformers {transformers.__version__} "
            f"does not know. {remedy}."
        )
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    if "vision_config" in vars(config) and config.model_type in VISION_FAMILIES:
        # The tower's patterns are never read, and eager attention would hold them all.
        each = {"": "eager", "text_config": "eager", "vision_config": "sdpa"}
        options = options | {"attn_implementation": each}
    try:
        return pretrained(_class(name, config, hub), name, **options, **hub)
    except OSError as error:
        if not _has_only_pickles(name, hub):
            raise
        raise AltiError(
            f"{name} has only .bin weights, and no safetensors. Those are pickles, which can run "
            "code, so they are not read. If you trust them, load the model with transformers and "
            "pass that."
        ) from error


def _has_only_pickles(name: str, hub: dict[str, Any]) -> bool:
    from transformers.utils import has_file

    def has(file: str) -> bool:
        return any(
            has_file(name, n, revision=hub["revision"]) for n in (file, f"{file}.index.json")
        )

    return has("pytorch_model.bin") and not has("model.safetensors")


def _class(name: str, config: Any, hub: dict[str, Any]) -> Any:
    """Choose the checkpoint's own class, since any other would get a random head."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    declared, family = (config.architectures or [""])[0], config.model_type
    cls = getattr(transformers, declared, None) if declared else None
    bare = cls or transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(bare, "main_input_name", "input_ids") != "input_ids":
        raise not_text(bare)
    # An embedder may declare the language model that it was made from.
    has_task_head = cls and "For" in declared and not declared.endswith(_PRETRAINED)
    if not has_task_head and embedder.is_embedder(name, hub["revision"]):
        return cls if declared.endswith("Model") and cls else transformers.AutoModel
    if "For" in declared and cls and not declared.endswith("PreTraining"):
        return cls
    if getattr(config, "is_encoder_decoder", False):
        return transformers.AutoModelForSeq2SeqLM
    if family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        fills_masks = declared.endswith("PreTraining") and family != "electra"
        return transformers.AutoModelForMaskedLM if fills_masks else cls or transformers.AutoModel
    is_causal = family in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoModelForCausalLM if is_causal or cls is None else cls


def _adapted(
    name: str, adapter: dict[str, Any], options: dict[str, Any], hub: dict[str, Any]
) -> Any:
    """Load an adapter with its base model, by PEFT's own loader, and leave it unmerged."""

    try:
        import peft
    except ImportError:
        raise AltiError(f"{name} is a PEFT adapter. To load it: pip install peft") from None
    if not (weights := _file(name, "adapter_model.safetensors", hub)):
        raise AltiError(
            f"{name} has no adapter_model.safetensors, and .bin weights are pickles, which are not "
            "read. Save the adapter with safe_serialization=True."
        )
    loaders = {
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
        "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
        "TOKEN_CLS": peft.AutoPeftModelForTokenClassification,
        "QUESTION_ANS": peft.AutoPeftModelForQuestionAnswering,
        "FEATURE_EXTRACTION": peft.AutoPeftModelForFeatureExtraction,
    }
    # An adapter's folder does not say how many classes its head has, but its weights do.
    with safetensors.safe_open(weights, "pt") as file:
        ends = ("classifier.weight", "score.weight", "classifier.out_proj.weight")
        for key in (key for key in file.keys() if key.endswith(ends)):  # noqa: SIM118
            options = options | {"num_labels": file.get_slice(key).get_shape()[0]}
    loader = loaders.get(adapter.get("task_type") or "", peft.AutoPeftModel)
    model = loader.from_pretrained(name, use_safetensors=True, **options, **hub)
    model.config.name_or_path = name
    return model
