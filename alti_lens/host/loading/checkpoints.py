"""Load a Hugging Face checkpoint or a PEFT adapter with its own class, from safetensors only."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import safetensors
import torch

from ... import compat
from ...compat import version
from ...errors import AltiError
from ...text.vocabulary import is_usable
from ..structure.families import VISION_FAMILIES
from . import embedder
from .common import not_text, pretrained

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

_PRETRAINED = ("PreTraining", "CausalLM", "MaskedLM")


class HubOptions(TypedDict):
    """The arguments that go to every `from_pretrained`."""

    revision: str | None
    trust_remote_code: bool


def load_checkpoint(
    name: str, dtype: torch.dtype, hub: HubOptions
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """Return a model and its tokenizer. An adapter that has no tokenizer gets its base model's."""
    import transformers

    dtype_argument = "dtype" if version("transformers") >= (4, 56) else "torch_dtype"
    options: dict[str, object] = {"attn_implementation": "eager", dtype_argument: dtype}
    tokenizer_sources = [name]
    adapter_path = _file(name, "adapter_config.json", hub)
    model: PreTrainedModel
    if adapter_path:
        adapter = json.loads(adapter_path.read_text("utf-8"))
        tokenizer_sources.append(adapter["base_model_name_or_path"])
        model = _adapted(name, adapter.get("task_type"), options, hub)
    else:
        model = _model(name, options, hub)
        config_path = None if os.path.isdir(name) else _file(name, "config.json", hub)
        if config_path:  # transformers 5 no longer records the commit.
            compat.record_commit(model.config, config_path.parent.name)
    embedder.recipe_of(model, hub["revision"])  # Remember the recipe while the revision is known.
    for source in tokenizer_sources:
        source_options = hub.copy()
        if source != name:
            source_options["revision"] = None  # The revision is the adapter's.
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **source_options)
        except Exception:
            if source == tokenizer_sources[-1] and not os.path.isdir(source):
                raise
            continue  # A folder may hold weights alone. Token ids still work as input.
        if is_usable(tokenizer):
            return model.eval(), tokenizer
    return model.eval(), None


def _file(name: str, file: str, hub: HubOptions) -> Path | None:
    """Return the local path of a checkpoint's file, fetched if need be. None if it has none."""
    from transformers.utils import cached_file

    if os.path.isdir(name):
        path = Path(name, file)
        return path if path.is_file() else None
    fetched = cached_file(name, file, revision=hub["revision"], **compat.missing_file_allowed())
    return Path(fetched) if fetched else None


def _model(name: str, options: dict[str, object], hub: HubOptions) -> PreTrainedModel:
    """Load a full checkpoint. Refuse an unknown family, and weights that are only pickled."""
    import transformers

    config_path = _file(name, "config.json", hub)
    stored = json.loads(config_path.read_text("utf-8")) if config_path else {}
    family = stored.get("model_type")
    runs_own_code = hub["trust_remote_code"] and "auto_map" in stored
    if stored and family not in transformers.CONFIG_MAPPING and not runs_own_code:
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
        by_part = {"": "eager", "text_config": "eager", "vision_config": "sdpa"}
        options = options | {"attn_implementation": by_part}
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


def _has_only_pickles(name: str, hub: HubOptions) -> bool:
    from transformers.utils import has_file

    def has(file: str) -> bool:
        return any(
            has_file(name, n, revision=hub["revision"]) for n in (file, f"{file}.index.json")
        )

    return has("pytorch_model.bin") and not has("model.safetensors")


def _class(name: str, config: PretrainedConfig, hub: HubOptions) -> type:
    """Return the checkpoint's own class, since any other would get a random head."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    declared = (config.architectures or [""])[0]
    family = config.model_type
    cls = getattr(transformers, declared, None) if declared else None
    bare = cls or transformers.MODEL_MAPPING.get(type(config), None)
    if getattr(bare, "main_input_name", "input_ids") != "input_ids":
        raise not_text(bare)
    # An embedder may declare the language model that it was made from.
    has_task_head = cls and "For" in declared and not declared.endswith(_PRETRAINED)
    if not has_task_head and embedder.is_embedder(name, hub["revision"]):
        if cls and declared.endswith("Model"):
            return cls
        return transformers.AutoModel
    if "For" in declared and cls and not declared.endswith("PreTraining"):
        return cls
    if getattr(config, "is_encoder_decoder", False):
        return transformers.AutoModelForSeq2SeqLM
    if family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        if declared.endswith("PreTraining") and family != "electra":  # ELECTRA fills no masks.
            return transformers.AutoModelForMaskedLM
        return cls or transformers.AutoModel
    if cls is None or family in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    return cls


def _adapted(
    name: str, task_type: str | None, options: dict[str, Any], hub: HubOptions
) -> PeftModel:
    """Load an adapter with its base model, by PEFT's own loader, and leave it unmerged."""

    try:
        import peft
    except ImportError:
        raise AltiError(f"{name} is a PEFT adapter. To load it: pip install peft") from None
    weights = _file(name, "adapter_model.safetensors", hub)
    if not weights:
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
    loader = loaders.get(task_type or "", peft.AutoPeftModel)
    model = loader.from_pretrained(name, use_safetensors=True, **options, **hub)
    model.config.name_or_path = name
    return model
